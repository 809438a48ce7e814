//! Sharing work out among workers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// For each of `sizes`, the worker that gets it, so that the `workers` get about equal sums.
///
/// The largest goes first, each to the least loaded worker. Every worker computes the same answer.
///
/// ```
/// assert_eq!(reslice_plan::shares(&[5, 9, 4, 1], 2), [1, 0, 1, 0]);
/// ```
pub fn shares(sizes: &[u64], workers: usize) -> Vec<usize> {
    let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
    largest_first.sort_by_key(|&index| Reverse(sizes[index]));
    let mut loads: BinaryHeap<_> = (0..workers.min(sizes.len()))
        .map(|worker| Reverse((0u64, worker)))
        .collect();
    let mut owners = vec![0; sizes.len()];
    for index in largest_first {
        if let Some(mut lightest) = loads.peek_mut() {
            let Reverse((load, worker)) = &mut *lightest;
            *load = load.saturating_add(sizes[index]);
            owners[index] = *worker;
        }
    }
    owners
}
