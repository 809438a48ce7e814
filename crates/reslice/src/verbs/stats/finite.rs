//! Whether training has broken the numbers of a save.

use reslice_core::{Entry, Error, Result, Role};

use super::{TensorStats, measure};
use crate::context::Context;

/// The smallest tensors are read first, up to this many bytes. In a dead run they settle the matter.
const SAMPLE_BYTES: u64 = 16 << 20;
/// torch's observers start at +inf and -inf (`ao/quantization/observer.py`, torch 2.13).
const OBSERVED_RANGES: [&str; 2] = ["min_val", "max_val"];

/// What reading a save has shown.
pub(in crate::verbs) enum Verdict {
    /// No tensor is broken. These are the statistics of all.
    Finite(Vec<TensorStats>),
    /// One broken tensor. There may be more.
    Broken(Box<TensorStats>),
}

/// Reads `entries` until one is broken, and warns of the infinities that do not count.
pub(in crate::verbs) fn judge(context: &Context, entries: &[Entry]) -> Result<Verdict> {
    let sample = smallest(entries);
    if sample.len() < entries.len()
        && let Some(broken) = first_broken(&measure(context, &sample)?)
    {
        return Ok(broken);
    }
    let tensors = measure(context, entries)?;
    let mut excused = tensors.iter().filter(|tensor| tensor.inf_on_purpose);
    if let Some(first) = excused.next() {
        let others = match excused.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        context.notes.warn(format!(
            "the infinities in {}{others} look intended, as in a mask, and are not counted as errors",
            first.name
        ));
    }
    Ok(first_broken(&tensors).unwrap_or(Verdict::Finite(tensors)))
}

/// Whether the smallest of `entries` are broken. That costs little whatever the size of the model.
pub(in crate::verbs) fn has_broken_sample(context: &Context, entries: &[Entry]) -> Result<bool> {
    Ok(first_broken(&measure(context, &smallest(entries))?).is_some())
}

fn first_broken(tensors: &[TensorStats]) -> Option<Verdict> {
    let broken = tensors.iter().find(|tensor| tensor.is_broken())?;
    Some(Verdict::Broken(Box::new(broken.clone())))
}

fn smallest(entries: &[Entry]) -> Vec<Entry> {
    let mut by_size: Vec<_> = entries.iter().collect();
    by_size.sort_by_key(|entry| entry.tensor.byte_len());
    let mut bytes = 0u64;
    let fits = |entry: &&Entry| {
        bytes = bytes.saturating_add(entry.tensor.byte_len());
        bytes <= SAMPLE_BYTES
    };
    by_size.into_iter().take_while(fits).cloned().collect()
}

/// Whether `error` shows the save itself to be damaged, so that another may be taken in its place.
///
/// A store that fails, or a strategy that is not given, says nothing against a save.
pub(in crate::verbs) fn is_fault_of_save(error: &Error) -> bool {
    !error.is_transient()
        && matches!(
            error.root_cause(),
            Error::Store(_) | Error::Damaged { .. } | Error::Incomplete(_) | Error::Mismatch(_)
        )
}

/// Whether a sound job would have saved the infinities of `entry`. `has_plus_inf` is false if all are negative.
///
/// Most saves do not tell a buffer from a weight, so its name and its other values have to.
pub(super) fn has_inf_on_purpose(entry: &Entry, stats: &TensorStats, has_plus_inf: bool) -> bool {
    if stats.inf == 0 || stats.nan > 0 {
        return false;
    }
    // Such as the best loss so far, in Lightning's callbacks.
    if entry.role == Role::Other {
        return true;
    }
    let is_trained = entry.parameter.is_some_and(|parameter| !parameter.frozen);
    if !entry.role.is_model() || is_trained {
        return false;
    }
    let own_name = entry.name.rsplit('.').next().unwrap_or_default();
    let is_otherwise_zero = stats.min == Some(0.0) && stats.max == Some(0.0);
    let is_like_mask = entry.role == Role::Buffer
        || own_name.contains("mask")
        || (is_otherwise_zero && stats.shape.len() >= 2);
    OBSERVED_RANGES.contains(&own_name) || (is_like_mask && !has_plus_inf)
}
