//! Opening many files at once.

use rayon::prelude::*;

/// `work` done to each item, in the items' order, on the threads of the current job.
///
/// A job on a remote store has as many threads as it may have reads in flight. Do not call this while holding a
/// lock or initialising a `OnceLock` that `work` on another item, or a neighbouring task, may want.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    items.par_iter().map(&work).collect()
}
