//! The ways in which a rank's file names its experts.
//!
//! Sequential experts are `experts.local_experts.3.linear_fc1.weight`. With `moe_grouped_gemm` and Transformer Engine
//! the same tensor is `experts.linear_fc1.weight3` (`TEGroupedMLP` in megatron-core 0.19's `moe/experts.py`). A
//! checkpoint that was read always has the sequential names.

use std::collections::HashMap;

use reslice_core::{Checkpoint, Error, Result, Setting, Tensor, message};
use reslice_plan::edit::{derived, is_scalar_state, shapes, subject};

use super::args::Args;
use super::names::Numbered;
use crate::common::support::decimal;
use crate::common::tensor_parallel::Param;

/// How a job holds the experts of one rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ExpertForm {
    Sequential,
    Grouped,
    /// In `weight1` and `weight2`.
    Packed,
}

impl ExpertForm {
    /// The form that `args` ask for, in a release that has all three.
    pub(super) fn of_job(args: &Args) -> Self {
        let is_local = args
            .text("transformer_impl")
            .is_some_and(|it| it == "local");
        match args.is_on("moe_grouped_gemm") {
            false => Self::Sequential,
            true if is_local || args.is_on("moe_use_legacy_grouped_gemm") => Self::Packed,
            true => Self::Grouped,
        }
    }
}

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

/// The experts in a [packed](is_packed) tensor of a rank that has `count` of them, if that is what `packed` is, and
/// the end of their names.
///
/// `weight1` is stored as `[h, count * 2f]` but is `[count, h, 2f]`, and `weight2` is `[count, f, h]`. Each expert is
/// transposed (`GroupedMLP` in megatron-core 0.16.1's `moe/experts.py`).
pub(super) fn unpack_tensor<'a>(
    name: &'a str,
    packed: &Tensor,
    count: u64,
) -> Result<Option<(&'a str, Vec<Tensor>)>> {
    let Some((_, rest)) = name.split_once(".experts.") else {
        return Ok(None);
    };
    let transposed = |rows: u64, columns: u64| {
        let stack = packed.reshape(vec![count, rows, columns])?;
        stack.permute(vec![0, 2, 1])
    };
    let (leaf, stack) = match (rest, packed.shape()) {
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
            (rest, packed.clone())
        }
        _ => return Ok(None),
    };
    Ok(Some((leaf, shapes::unstack(&stack, 0)?)))
}

/// Gives each of a rank's `count` experts tensors of its own. The optimizer's state and groups follow.
pub(super) fn unpack(rank: &mut Checkpoint, count: u64) -> Result<()> {
    // Weights come before their state.
    let mut successors = HashMap::<String, Vec<String>>::new();
    for entry in std::mem::take(&mut rank.entries) {
        let name = subject(&entry);
        if let Some(experts) = successors.get(name).filter(|_| is_scalar_state(&entry)) {
            let copy = |expert: &String| derived(&entry, expert, entry.tensor.clone());
            rank.entries.extend(experts.iter().map(copy));
            continue;
        }
        let unpacked = unpack_tensor(name, &entry.tensor, count);
        let Some((leaf, tensors)) = unpacked.map_err(|error| error.in_tensor(&entry.name))? else {
            rank.entries.push(entry);
            continue;
        };
        let (block, _) = name.split_once(".experts.").unwrap_or_default();
        let mut experts = Vec::new();
        for (number, tensor) in tensors.into_iter().enumerate() {
            let expert = format!("{block}.experts.local_experts.{number}.{leaf}");
            rank.entries.push(derived(&entry, &expert, tensor));
            experts.push(expert);
        }
        successors.insert(name.into(), experts);
    }
    rank.extras.training.follow(&successors);
    Ok(())
}

/// `experts`, which are the same weight of each expert of a rank, as `weight1` or `weight2`.
///
/// The entries keep the names of the first expert's.
fn pack(experts: &[Param]) -> Result<Param> {
    let mut packed = experts[0].clone();
    let (block, _) = experts[0].local.split_once(".experts.").unwrap_or_default();
    let is_first = packed.local.ends_with(".linear_fc1.weight");
    packed.local = format!("{block}.experts.weight{}", if is_first { 1 } else { 2 });
    let join = |tensors: Vec<Tensor>| {
        let stack = shapes::stack(&tensors)?.permute(vec![0, 2, 1])?;
        let count = stack.len_of(0)?;
        let rows = stack.len_of(1)?;
        let columns = stack.len_of(2)?;
        match is_first {
            true => stack.reshape(vec![rows, count * columns]),
            false => stack.reshape(vec![count * rows, columns]),
        }
    };
    packed.weight.tensor = join(experts.iter().map(|it| it.weight.tensor.clone()).collect())?;
    for (index, entry) in packed.state.iter_mut().enumerate() {
        if !is_scalar_state(entry) {
            let state = experts.iter().filter_map(|expert| expert.state.get(index));
            entry.tensor = join(state.map(|it| it.tensor.clone()).collect())?;
        }
    }
    Ok(packed)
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
    if ExpertForm::of_job(args) == ExpertForm::Packed {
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

/// Gives the experts among a rank's `params` the job's names and order. The optimizer's state goes by that order.
pub(super) fn arrange(mut params: Vec<Param>, form: ExpertForm) -> Result<Vec<Param>> {
    fn module(param: &Param) -> Option<(&str, &str)> {
        Numbered::expert(&param.local).map(|expert| (expert.before, expert.rest))
    }
    fn block(param: &Param) -> Option<&str> {
        module(param).map(|(block, _)| block)
    }
    for run in params.chunk_by_mut(|a, b| block(a).is_some() && block(a) == block(b)) {
        run.sort_by_key(|param| {
            let expert = Numbered::expert(&param.local)?;
            let is_second = expert.rest.starts_with("linear_fc2.");
            // Grouped or packed, every linear_fc1 comes before any linear_fc2.
            let is_later = is_second && form != ExpertForm::Sequential;
            Some((is_later, expert.number, is_second))
        });
    }
    match form {
        ExpertForm::Sequential => Ok(params),
        ExpertForm::Grouped => {
            for param in &mut params {
                if let Some(expert) = Numbered::expert(&param.local) {
                    let block = expert.before.trim_end_matches("local_experts.");
                    param.local = format!("{block}{}{}", expert.rest, expert.number);
                }
            }
            Ok(params)
        }
        ExpertForm::Packed => {
            let mut packed = Vec::new();
            for run in params.chunk_by(|a, b| module(a).is_some() && module(a) == module(b)) {
                match module(&run[0]) {
                    Some((_, rest)) if rest.ends_with(".weight") => packed.push(pack(run)?),
                    _ => packed.extend_from_slice(run),
                }
            }
            Ok(packed)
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
