//! The optimizer state of FSDP1's flat parameters, for another number of shards (`fsdp/_flat_param.py`, torch 2.13).
//!
//! Each wrapped module has one flat parameter: its weights end to end, padded with zeros to equal slices. The order
//! within it does not depend on the ranks, so only its length without the padding is needed. No file records that,
//! but it is the size of a module, or else of all that the other flat parameters leave over.

use std::collections::{BTreeSet, HashMap};

use reslice_conventions::names::join;
use reslice_core::{Error, Key, Result, Setting, Tensor, message};
use reslice_plan::edit::has_token_rows;

use super::mesh::Mesh;
use crate::common::support::in_parallel;
use crate::fsdp::files::{Kind, RankFiles};
use crate::fsdp::holding::{RankState, Share};
use crate::fsdp::merge::WholeTensor;

/// Each moment by its path, with the padding that `new` needs.
pub(super) fn moments(
    files: &RankFiles,
    weights: &[WholeTensor],
    old: Mesh,
    new: Mesh,
) -> Result<HashMap<Vec<Key>, Tensor>> {
    let refusal = |why: &str| {
        Error::unsupported(message!(
            "{} holds FSDP1's slices of flat parameters, {why}; {} takes the weights alone",
            files.file_of(Kind::Optimizer, 0),
            Setting::State.to("model")
        ))
    };
    let joined = joined(files, old)?.ok_or_else(|| {
        refusal("which are not of one length on all ranks, as with use_orig_params")
    })?;

    // A path is `state`, the parameter's number and a key.
    let mut padded = HashMap::new();
    for (path, moment) in &joined {
        padded.insert(path[1].clone(), moment.element_count());
    }
    let lengths = new_lengths(&padded, weights, old, new)
        .ok_or_else(|| refusal("whose lengths do not show which modules the job wraps"))?;

    let mut moments = HashMap::new();
    for (path, moment) in joined {
        let len = lengths[&path[1]];
        let kept = len.min(moment.element_count());
        let parts = vec![
            moment.narrow(0, 0..kept)?,
            Tensor::zeros(moment.dtype(), vec![len - kept])?,
        ];
        moments.insert(path, Tensor::concat(parts, 0)?);
    }
    Ok(moments)
}

/// The slices of the first replica, end to end. `None` unless all ranks have the same tensors of one dimension.
fn joined(files: &RankFiles, mesh: Mesh) -> Result<Option<HashMap<Vec<Key>, Tensor>>> {
    let mut holders = files.present(Kind::Optimizer);
    holders.truncate(mesh.shards as usize);
    let mut slices = HashMap::<Vec<Key>, Vec<Tensor>>::new();
    for tensors in in_parallel(&holders, |(_, file)| {
        RankState::open(file).map(|state| state.tensors)
    }) {
        for (path, holding) in tensors? {
            if let Share::Whole(slice) = holding.share?
                && slice.ndim() > 0
            {
                slices.entry(path).or_default().push(slice);
            }
        }
    }
    let mut joined = HashMap::new();
    for (path, slices) in slices {
        let len = slices[0].element_count();
        let is_even = slices.iter().all(|slice| slice.shape() == [len]);
        if !is_even || slices.len() != holders.len() || path.len() != 3 {
            return Ok(None);
        }
        joined.insert(path, Tensor::concat(slices, 0)?);
    }
    Ok(Some(joined))
}

/// Each flat parameter's length with the new padding, from its length with the old. `None` if there is any doubt.
fn new_lengths(
    padded: &HashMap<Key, u64>,
    weights: &[WholeTensor],
    old: Mesh,
    new: Mesh,
) -> Option<HashMap<Key, u64>> {
    let sizes = Sizes::of(weights);
    let fitting = |candidates: &BTreeSet<u64>, len: u64| -> Vec<u64> {
        let shortest = len.saturating_sub(u64::from(old.shards) - 1);
        candidates.range(shortest..=len).copied().collect()
    };
    let repadded = |candidates: &[u64]| {
        let pad = |len: &u64| len.next_multiple_of(new.shards.into());
        let lengths: BTreeSet<u64> = candidates.iter().map(pad).collect();
        lengths.first().copied().filter(|_| lengths.len() == 1)
    };

    // `parameters()` gives the root's flat parameter first.
    let root = Key::Index(0);
    let mut lengths = HashMap::new();
    let mut left_over = Some(sizes.total);
    for (id, &len) in padded.iter().filter(|(id, _)| **id != root) {
        let candidates = fitting(&sizes.modules, len);
        lengths.insert(id.clone(), repadded(&candidates)?);
        left_over = match candidates[..] {
            [only] => left_over.and_then(|left| left.checked_sub(only)),
            _ => None,
        };
    }
    if let Some(&len) = padded.get(&root) {
        // The state dict has a tied head a second time.
        let without_head = left_over.and_then(|left| left.checked_sub(sizes.head));
        let rests = left_over.into_iter().chain(without_head).collect();
        let mut candidates = fitting(&rests, len);
        if candidates.is_empty() {
            candidates = fitting(&sizes.modules, len);
        }
        lengths.insert(root, repadded(&candidates)?);
    }
    Some(lengths)
}

/// Numbers of elements in a model's parameters, which are its sharded tensors.
#[derive(Default)]
struct Sizes {
    total: u64,
    /// Those of its modules.
    modules: BTreeSet<u64>,
    /// That of the last weight with a row for each token.
    head: u64,
}

impl Sizes {
    fn of(weights: &[WholeTensor]) -> Self {
        let mut sizes = Self::default();
        let mut modules = HashMap::<String, u64>::new();
        for weight in weights.iter().filter(|weight| weight.is_sharded) {
            let name = join(&weight.path);
            let count = weight.tensor.element_count();
            sizes.total = sizes.total.saturating_add(count);
            if has_token_rows(&name) && weight.tensor.ndim() == 2 {
                sizes.head = count;
            }
            for (dot, _) in name.match_indices('.') {
                let size = modules.entry(name[..dot].into()).or_default();
                *size = size.saturating_add(count);
            }
        }
        sizes.modules = modules.into_values().collect();
        sizes
    }
}

#[cfg(test)]
mod tests {
    use reslice_core::DType;

    use super::*;

    /// The new lengths of flat parameters that have these lengths on 4 ranks, for 3 ranks.
    fn on_three_ranks(weights: &[(&str, u64)], padded: &[u64]) -> Option<Vec<u64>> {
        let weight = |&(name, rows): &(&str, u64)| WholeTensor {
            path: vec![Key::Name(name.into())],
            tensor: Tensor::zeros(DType::F32, vec![rows, 1]).unwrap(),
            is_sharded: true,
        };
        let weights: Vec<_> = weights.iter().map(weight).collect();
        let ids = || (0..padded.len() as i64).map(Key::Index);
        let padded = ids().zip(padded.iter().copied()).collect();
        let lengths = new_lengths(&padded, &weights, Mesh::flat(4), Mesh::flat(3))?;
        Some(ids().map(|id| lengths[&id]).collect())
    }

    const MODEL: [(&str, u64); 5] = [
        ("model.embed_tokens.weight", 50),
        ("model.layers.0.a.weight", 10),
        ("model.layers.0.b.weight", 11),
        ("model.norm.weight", 7),
        ("lm_head.weight", 50),
    ];

    #[test]
    fn the_root_has_what_the_layers_leave_with_or_without_a_tied_head() {
        assert_eq!(on_three_ranks(&MODEL, &[108, 24]), Some(vec![108, 21]));
        assert_eq!(on_three_ranks(&MODEL, &[60, 24]), Some(vec![57, 21]));
    }

    #[test]
    fn a_length_that_fits_no_module_or_two_is_refused() {
        assert_eq!(on_three_ranks(&MODEL, &[108, 32]), None);
        let two = [("a.weight", 21), ("b.weight", 22), ("c", 4)];
        assert_eq!(on_three_ranks(&two, &[4, 24, 24]), None);
    }
}
