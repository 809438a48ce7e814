//! Where a strategy and the ranks' files disagree.

use std::collections::{HashMap, HashSet};

use reslice_conventions::mindspore::{self as convention, GRADIENTS};
use reslice_core::{Allow, DType, Error, Notes, Result, Role, Setting, State, Tensor, message};
use reslice_layout::{Listed, Strategy};

use super::saved_whole;
use crate::common::support::some_of;
use crate::mindspore::ranks::Ranks;
use crate::mindspore::strategy::cuts;

/// How many elements of two pieces are compared, to notice that they are one and the same whole tensor.
const SAMPLE_LEN: u64 = 1024;

/// Of the listed tensors that no file has, those that the model needs, each as an error to select.
///
/// Strategies also list gradients and counters, and the state of an optimizer that was not saved.
pub(super) fn unsaved(
    names: &[&str],
    strategy: &Strategy,
    state: State,
    notes: &Notes,
) -> Result<Vec<(String, Tensor)>> {
    let all: HashSet<&str> = names.iter().copied().collect();
    let mut missing = Vec::new();
    let mut unsaved_state = Vec::new();
    for &name in names {
        match convention::role(name, |of| strategy.get(of).is_some()) {
            role if !state.wants(&role) => {}
            Role::Weight => missing.push(name),
            Role::State { key, .. } if key == GRADIENTS => {}
            Role::State { of, .. } if all.contains(of.as_str()) => missing.push(name),
            _ => unsaved_state.push(name),
        }
    }
    if !unsaved_state.is_empty() {
        notes.warn(format!(
            "the strategy lists optimizer state that the job did not save: {}",
            some_of(&unsaved_state)
        ));
    }
    if missing.is_empty() {
        return Ok(Vec::new());
    }
    let fault = Error::incomplete(format!(
        "the strategy lists tensors that no file has, as when a stage's files are lost: {}",
        some_of(&missing)
    ));
    let Err(refusal) = notes.refuse(Allow::Missing, fault) else {
        return Ok(Vec::new());
    };
    let refused = Tensor::refused(DType::F32, Vec::new(), refusal);
    Ok(missing
        .into_iter()
        .map(|name| (name.to_owned(), refused.clone()))
        .collect())
}

/// A strategy that was written without the optimizer does not list the moments, though each rank has only its piece.
pub(super) fn refuse_unlisted_pieces(tensors: &mut [(String, Tensor)], strategy: &Strategy) {
    let sound_and_cut = tensors
        .iter()
        .filter(|(name, tensor)| tensor.refusal().is_none() && cuts(strategy, name));
    let whole_shapes: HashMap<String, Vec<u64>> = sound_and_cut
        .map(|(name, tensor)| (name.clone(), tensor.shape().into()))
        .collect();
    for (name, tensor) in tensors
        .iter_mut()
        .filter(|(name, _)| strategy.get(name).is_none())
    {
        let Role::State { of, .. } = convention::role(name, |of| cuts(strategy, of)) else {
            continue;
        };
        let is_whole = whole_shapes
            .get(&of)
            .is_some_and(|shape| shape == tensor.shape());
        if is_whole || tensor.ndim() == 0 || tensor.refusal().is_some() {
            continue;
        }
        let why = Error::unsupported(message!(
            "each rank has only a piece of it, since the strategy cuts {of}, but the strategy does not list it; give \
             one that was saved with only_trainable_params=False, or {}",
            Setting::State.to("model")
        ));
        *tensor = Tensor::refused(tensor.dtype(), tensor.shape().into(), why);
    }
}

/// Fails if ranks that should hold different blocks hold the same elements, for every tensor that is cut.
pub(super) fn check_pieces_differ(ranks: &Ranks, strategy: &Strategy) -> Result<()> {
    let mut example = None;
    for Listed { name, layouts, .. } in strategy.tensors() {
        let Some((stage, layout)) = layouts.first().filter(|(_, layout)| !layout.is_whole()) else {
            continue;
        };
        let mut holders = ranks
            .sound(strategy.ranks_of(*stage))
            .filter(|(_, file)| file.has(name));
        let Some((rank, first)) = holders.next() else {
            continue;
        };
        let block = layout.block_of(rank);
        let Some((_, second)) = holders.find(|(other, _)| layout.block_of(*other) != block) else {
            continue;
        };
        let (Some(a), Some(b)) = (first.tensor(name)?, second.tensor(name)?) else {
            continue;
        };
        if a.refusal().is_some() || b.refusal().is_some() || layout.whole_shape(a.shape()).is_err()
        {
            continue;
        }
        let bytes = sample(&a)?;
        if a.shape() != b.shape() || bytes != sample(&b)? {
            return Ok(());
        }
        // The pieces of a tensor of zeros or ones are equal too.
        let mut elements = bytes.chunks(a.dtype().size() as usize);
        let first_element = elements.next();
        if elements.any(|element| Some(element) != first_element) {
            example.get_or_insert(name);
        }
    }
    let Some(name) = example else { return Ok(()) };
    Err(Error::mismatch(message!(
        "the ranks hold equal pieces of every tensor that the strategy cuts, such as {name}: {}",
        saved_whole()
    )))
}

fn sample(piece: &Tensor) -> Result<Vec<u8>> {
    let start = piece.element_count().saturating_sub(SAMPLE_LEN) / 2;
    reslice_exec::read(
        &piece
            .flatten()?
            .narrow(0, start..piece.element_count().min(start + SAMPLE_LEN))?,
    )
}
