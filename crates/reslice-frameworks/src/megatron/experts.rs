//! The two ways in which a rank's file names its experts.
//!
//! Sequential experts are `experts.local_experts.3.linear_fc1.weight`. With `moe_grouped_gemm` and Transformer Engine
//! the same tensor is `experts.linear_fc1.weight3` (`TEGroupedMLP` in megatron-core 0.19's `moe/experts.py`). A
//! checkpoint that was read always has the sequential names.

use reslice_core::{Entry, Error, Result, Setting, message};
use reslice_plan::edit::shapes;

use super::args::Args;
use super::names::Numbered;
use crate::common::support::decimal;
use crate::common::tensor_parallel::Param;

/// The sequential name of a grouped expert's tensor.
pub(super) fn sequential_name(name: &str) -> Option<String> {
    let (block, rest) = name.split_once(".experts.")?;
    let (module, leaf) = rest
        .split_once('.')
        .filter(|(module, _)| matches!(*module, "linear_fc1" | "linear_fc2"))?;
    let kind = ["weight", "bias"]
        .into_iter()
        .find(|kind| leaf.starts_with(kind))?;
    let number: u32 = decimal(&leaf[kind.len()..])?;
    Some(format!(
        "{block}.experts.local_experts.{number}.{module}.{kind}"
    ))
}

/// Whether one tensor holds several experts: `weight1` before release 0.17, or under `moe_single_grouped_weight`.
pub(super) fn is_packed(name: &str) -> bool {
    let packed = [
        "weight1",
        "weight2",
        "linear_fc1.weight",
        "linear_fc2.weight",
        "linear_fc1.bias",
        "linear_fc2.bias",
    ];
    name.split_once(".experts.")
        .is_some_and(|(_, rest)| packed.contains(&rest))
}

/// The experts in a [packed](is_packed) tensor of a rank that has `count` of them, if that is what `packed` is.
///
/// `weight1` is stored as `[h, count * 2f]` but is `[count, h, 2f]`, and `weight2` is `[count, f, h]`. Each expert is
/// transposed (`GroupedMLP` in megatron-core 0.16.1's `moe/experts.py`).
pub(super) fn unpack(packed: &Entry, count: u64) -> Result<Option<Vec<Entry>>> {
    let Some((block, rest)) = packed.name.split_once(".experts.") else {
        return Ok(None);
    };
    let transposed = |rows: u64, columns: u64| {
        let stack = packed.tensor.reshape(vec![count, rows, columns])?;
        stack.permute(vec![0, 2, 1])
    };
    let (name, stack) = match (rest, packed.tensor.shape()) {
        ("weight1", &[hidden, all]) if all.checked_rem(count) == Some(0) => {
            ("linear_fc1.weight", transposed(hidden, all / count)?)
        }
        ("weight2", &[all, hidden]) if all.checked_rem(count) == Some(0) => {
            ("linear_fc2.weight", transposed(all / count, hidden)?)
        }
        ("linear_fc1.weight" | "linear_fc2.weight", &[length, _, _])
        | ("linear_fc1.bias" | "linear_fc2.bias", &[length, _])
            if length == count =>
        {
            (rest, packed.tensor.clone())
        }
        _ => return Ok(None),
    };
    let entry = |(number, tensor)| {
        let name = format!("{block}.experts.local_experts.{number}.{name}");
        Entry::new(name, tensor, packed.role.clone())
    };
    let experts = shapes::unstack(&stack, 0)?;
    Ok(Some(experts.into_iter().enumerate().map(entry).collect()))
}

/// Whether the output's experts get grouped names: as `chosen`, or else as the source's files or its `args` have them.
pub(super) fn are_grouped(
    chosen: Option<bool>,
    in_files: Option<bool>,
    args: &Args,
) -> Result<bool> {
    let is_local = args
        .text("transformer_impl")
        .is_some_and(|it| it == "local");
    if chosen == Some(true) && is_local {
        return Err(Error::invalid(message!(
            "{} needs Transformer Engine, but the model has the names of `transformer_impl` local",
            Setting::MoeGroupedGemm
        )));
    }
    if let Some(are_grouped) = chosen.or(in_files) {
        return Ok(are_grouped);
    }
    if args.is_on("moe_grouped_gemm") && (is_local || args.is_on("moe_use_legacy_grouped_gemm")) {
        return Err(Error::unsupported(message!(
            "the source's job had grouped experts without Transformer Engine's. Before release 0.17 such a job wants \
             them packed in weight1 and weight2, which reslice does not write; choose the new job's experts with \
             {}=false or {}",
            Setting::MoeGroupedGemm,
            Setting::MoeGroupedGemm
        )));
    }
    Ok(args.is_on("moe_grouped_gemm"))
}

/// Gives the experts among `params` the job's names and order. The optimizer's state goes by that order.
pub(super) fn arrange(params: &mut [Param], are_grouped: bool) {
    fn block(param: &Param) -> Option<&str> {
        Numbered::expert(&param.local).map(|expert| expert.before)
    }
    for run in params.chunk_by_mut(|a, b| block(a).is_some() && block(a) == block(b)) {
        run.sort_by_key(|param| {
            let expert = Numbered::expert(&param.local)?;
            let is_second = expert.rest.starts_with("linear_fc2.");
            // Grouped, every linear_fc1 comes before any linear_fc2.
            Some((are_grouped && is_second, expert.number, is_second))
        });
    }
    if !are_grouped {
        return;
    }
    for param in params {
        if let Some(Numbered {
            before,
            number,
            rest,
        }) = Numbered::expert(&param.local)
        {
            param.local = format!(
                "{}{rest}{number}",
                before.trim_end_matches("local_experts.")
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Args, are_grouped};

    #[test]
    fn a_torch_dist_save_goes_by_its_args() {
        let job = |engine: &str| {
            Args::new(vec![
                ("moe_grouped_gemm", true.into()),
                ("transformer_impl", engine.into()),
            ])
        };
        assert!(are_grouped(None, None, &job("transformer_engine")).unwrap());
        assert!(!are_grouped(None, Some(false), &job("transformer_engine")).unwrap());
        assert!(
            are_grouped(None, None, &job("local"))
                .unwrap_err()
                .to_string()
                .contains("`moe_grouped_gemm`=false")
        );
        assert!(!are_grouped(Some(false), None, &job("local")).unwrap());
    }
}
