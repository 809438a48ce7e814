//! Reads elements that lie in several places from each of them, and keeps the first.

use std::mem::take;
use std::sync::Arc;

use reslice_core::{Allow, Error, Notes, Result};
use reslice_plan::{Comparison, Work};
use reslice_store::Source;

use crate::executor::room;
use crate::fill::Filler;

/// Copies that must match, and do not.
pub(crate) struct Difference {
    /// Where in the buffer their elements start.
    pub(crate) offset: u64,
    pub(crate) error: Error,
    is_damage: bool,
}

impl Difference {
    /// Fails, unless the copies of the tensor `name` are damaged and the caller allows that.
    pub(crate) fn refuse(self, name: &str, notes: &Notes) -> Result<()> {
        let error = self.error.in_tensor(name);
        if self.is_damage {
            notes.refuse(Allow::Damaged, error)
        } else {
            Err(error)
        }
    }
}

impl Filler<'_> {
    /// Does all of `work`, and tells which of its copies differ.
    pub(crate) fn fill_work(&mut self, work: Work, out: &mut [u8]) -> Result<Vec<Difference>> {
        self.fill(work.copies, out)?;
        let mut differences = Vec::new();
        for computation in work.computations {
            differences.extend(self.compute(computation, out)?);
        }
        if work.comparisons.is_empty() {
            return Ok(differences);
        }
        let mut first = self.spare.pop().unwrap_or_default();
        let mut other = self.spare.pop().unwrap_or_default();
        let batch = Batch::new(work.comparisons);
        let len = batch.byte_len;
        let compared = self.compare(batch, room(&mut first, len), room(&mut other, len), out);
        self.spare.extend([other, first]);
        differences.extend(compared?);
        Ok(differences)
    }

    /// The nth versions of all comparisons are filled together, so that those which lie in between each other, such
    /// as the column cuts of one tensor, share their reads.
    fn compare(
        &mut self,
        mut batch: Batch,
        first: &mut [u8],
        other: &mut [u8],
        out: &mut [u8],
    ) -> Result<Vec<Difference>> {
        let mut overflows = take(&mut self.overflows);
        let (work, first_sources) = batch.take_version(0);
        let mut differences = self.fill_work(work, first)?;
        overflows.extend(
            self.overflows
                .drain(..)
                .map(|offset| batch.place_of(offset)),
        );
        for version in 1..batch.most_versions() {
            let (work, sources) = batch.take_version(version);
            differences.extend(self.fill_work(work, other)?);
            for (index, (start, comparison)) in batch.comparisons.iter().enumerate() {
                let range = *start as usize..(start + comparison.byte_len) as usize;
                if version < comparison.versions.len() && first[range.clone()] != other[range] {
                    let [a, b] = [&first_sources, &sources]
                        .map(|all| all[index].as_deref().map_or("", Source::name));
                    let copies = if a == b {
                        format!("two copies in {a}")
                    } else {
                        format!("{a} and {b}")
                    };
                    let error = comparison
                        .complaint
                        .error(format_args!("{copies} disagree"));
                    differences.push(Difference {
                        offset: *start,
                        error,
                        is_damage: comparison.complaint.is_damage(),
                    });
                }
            }
        }
        self.overflows = overflows;
        for (start, comparison) in &batch.comparisons {
            self.place(&comparison.placement, &first[*start as usize..], out);
        }
        for difference in &mut differences {
            difference.offset = batch.place_of(difference.offset);
        }
        differences.sort_by_key(|difference| difference.offset);
        Ok(differences)
    }
}

/// Comparisons that share one scratch buffer.
struct Batch {
    /// Each with where it starts in the scratch buffer.
    comparisons: Vec<(u64, Comparison)>,
    byte_len: u64,
}

impl Batch {
    fn new(comparisons: Vec<Comparison>) -> Self {
        let mut batch = Self {
            comparisons: Vec::with_capacity(comparisons.len()),
            byte_len: 0,
        };
        for comparison in comparisons {
            let start = batch.byte_len;
            batch.byte_len += comparison.byte_len;
            batch.comparisons.push((start, comparison));
        }
        batch
    }

    fn most_versions(&self) -> usize {
        self.comparisons
            .iter()
            .map(|(_, comparison)| comparison.versions.len())
            .max()
            .unwrap_or(0)
    }

    /// The work that fills the scratch buffer with one version of each comparison, and a source to name for each.
    fn take_version(&mut self, version: usize) -> (Work, Vec<Option<Arc<dyn Source>>>) {
        let mut all = Work::default();
        let mut sources = Vec::with_capacity(self.comparisons.len());
        for (start, comparison) in &mut self.comparisons {
            let work = comparison
                .versions
                .get_mut(version)
                .map(take)
                .unwrap_or_default();
            sources.push(first_source(&work));
            all.append(work, *start);
        }
        (all, sources)
    }

    /// Where the comparison that has byte `offset` of the scratch buffer starts in the real one.
    fn place_of(&self, offset: u64) -> u64 {
        let index = self
            .comparisons
            .partition_point(|(start, _)| *start <= offset)
            - 1;
        self.comparisons[index].1.placement.out
    }
}

fn first_source(work: &Work) -> Option<Arc<dyn Source>> {
    match (work.copies.first(), work.comparisons.first()) {
        (Some(copy), _) => Some(copy.source.clone()),
        (None, Some(comparison)) => first_source(comparison.versions.first()?),
        (None, None) => first_source(&work.computations.first()?.reads),
    }
}
