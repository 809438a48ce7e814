//! Joins results that arrive out of order.

use std::ops::Range;

/// The results for adjacent ranges, joined from first to last whatever the order in which they come.
pub(crate) struct InOrder<T> {
    /// Where the joined ranges end.
    pub(crate) end: u64,
    pub(crate) joined: Option<T>,
    /// No more than there are threads, unless one of them lags.
    early: Vec<(Range<u64>, T)>,
}

impl<T> InOrder<T> {
    pub(crate) fn starting_at(start: u64) -> Self {
        Self {
            end: start,
            joined: None,
            early: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, range: Range<u64>, result: T, join: impl Fn(T, T) -> T) {
        let mut next = Some((range, result));
        while let Some((range, result)) = next.take_if(|(range, _)| range.start == self.end) {
            self.end = range.end;
            self.joined = Some(match self.joined.take() {
                Some(before) => join(before, result),
                None => result,
            });
            next = self
                .early
                .iter()
                .position(|(range, _)| range.start == self.end)
                .map(|at| self.early.swap_remove(at));
        }
        self.early.extend(next);
    }
}
