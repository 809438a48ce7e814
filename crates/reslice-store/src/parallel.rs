//! Overlaps calls that mostly wait, such as syncs and requests.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Result;

const THREADS: usize = 16;

/// Calls `work` on each item, and begins no more after a failure.
pub(crate) fn each<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let failure = OnceLock::new();
    let drain = || {
        while failure.get().is_none()
            && let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed))
        {
            if let Err(error) = work(item) {
                failure.get_or_init(|| error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..items.len().min(THREADS) {
            // If no thread can be had, this one does all the work.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Like [`each`], and returns the results in the order of the items.
pub(crate) fn map<T: Sync, U: Send + Sync>(
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let slots: Vec<_> = items.iter().map(|item| (item, OnceLock::new())).collect();
    each(&slots, |(item, slot)| {
        work(item).map(|result| drop(slot.set(result)))
    })?;
    Ok(slots
        .into_iter()
        .filter_map(|(_, slot)| slot.into_inner())
        .collect())
}
