//! Checks the sources' checksums from the bytes that a job reads anyway, in whatever order it reads them.
//!
//! Each read is summed at once, while it is in the processor's cache, and joined with the runs of summed bytes on
//! either side. What the job leaves out is read at its end.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use reslice_core::{Allow, Covered, Error, Result};
use reslice_plan::Taken;
use reslice_store::{ChecksumId, Source};
use smallvec::SmallVec;

use crate::Executor;
use crate::checksums::join;
use crate::executor::{lock, room};

/// The most separate runs that are kept, in about 10 MiB. A transpose has one for each row until it is done. Beyond
/// that, scattered bytes are not summed, and are read again at the end.
const RUN_LIMIT: usize = 1 << 18;

/// How far each checksum that is due has been summed.
#[derive(Default)]
pub(crate) struct Tallies<'a> {
    due: &'a [Taken],
    /// One for each of those.
    tallies: Vec<Mutex<Tally>>,
    /// Their indices, in the order of the checksums' ids.
    sorted: Vec<usize>,
    /// The runs that all tallies hold.
    run_count: AtomicUsize,
}

#[derive(Default)]
struct Tally {
    /// The bytes from the start that are summed. Most records are read in order, and need no more than this.
    head: Run,
    /// The runs beyond it, by where they start. No two touch.
    later: BTreeMap<u64, Run>,
}

#[derive(Clone, Copy, Default)]
struct Run {
    len: u64,
    crc32: u32,
}

impl<'a> Tallies<'a> {
    pub(crate) fn new(due: &'a [Taken]) -> Self {
        let mut sorted: Vec<usize> = (0..due.len()).collect();
        sorted.sort_unstable_by_key(|&index| due[index].checksum.id());
        Self {
            due,
            tallies: due.iter().map(|_| Mutex::default()).collect(),
            sorted,
            run_count: AtomicUsize::new(0),
        }
    }

    /// Takes in `bytes`, which were read from `offset` of `source`.
    pub(crate) fn add(&self, source: &dyn Source, offset: u64, bytes: &[u8]) {
        for Covered {
            range,
            checksum,
            position,
        } in Covered::within(source, offset..offset + bytes.len() as u64)
        {
            if let Some(tally) = self.of(checksum.id()) {
                let covered =
                    &bytes[(range.start - offset) as usize..(range.end - offset) as usize];
                self.sum(tally, position, covered, RUN_LIMIT);
            }
        }
    }

    /// Sums those of `bytes` that are new to `tally`. No lock is held meanwhile, since threads share large records.
    fn sum(&self, tally: &Mutex<Tally>, position: u64, bytes: &[u8], run_limit: usize) {
        let mut gaps = lock(tally).gaps(position..position + bytes.len() as u64);
        while let Some(gap) = gaps.pop() {
            let crc32 = crc32fast::hash(
                &bytes[(gap.start - position) as usize..(gap.end - position) as usize],
            );
            let mut tally = lock(tally);
            let gaps_now = tally.gaps(gap.clone());
            if gaps_now.first() != Some(&gap) {
                // Another thread has summed some of it meanwhile.
                gaps.extend(gaps_now);
                continue;
            }
            let runs_before = tally.later.len();
            let has_room = self.run_count.load(Ordering::Relaxed) < run_limit;
            tally.insert(
                gap.start,
                Run {
                    len: gap.end - gap.start,
                    crc32,
                },
                has_room,
            );
            if tally.later.len() != runs_before {
                self.run_count
                    .fetch_add(tally.later.len(), Ordering::Relaxed);
                self.run_count.fetch_sub(runs_before, Ordering::Relaxed);
            }
        }
    }

    /// The tally of a checksum, if that is due.
    fn of(&self, id: ChecksumId) -> Option<&Mutex<Tally>> {
        let id_of = |&index: &usize| self.due[index].checksum.id();
        let place = self.sorted.binary_search_by_key(&id, id_of).ok()?;
        Some(&self.tallies[self.sorted[place]])
    }

    fn all(&self) -> impl Iterator<Item = (&Taken, &Mutex<Tally>)> {
        self.due.iter().zip(&self.tallies)
    }

    /// The checksums that do not hold, once all is summed.
    fn faults(&self) -> impl Iterator<Item = Error> {
        self.all().filter_map(|(taken, tally)| {
            let actual = lock(tally).head.crc32;
            if actual == taken.checksum.numbers().crc32 {
                return None;
            }
            let checksum = taken.checksum.get();
            let reason = checksum.mismatch(actual)?;
            let fault = Error::damaged(checksum.span.name(), format!("it is damaged: {reason}"));
            Some(fault.in_tensor(taken.tensor.as_deref().unwrap_or_default()))
        })
    }
}

impl Tally {
    /// The parts of `range` that are not summed.
    fn gaps(&self, range: Range<u64>) -> SmallVec<[Range<u64>; 2]> {
        let mut gaps = SmallVec::new();
        let mut at = range.start.max(self.summed_end_before(range.start));
        for (&start, run) in self.later.range(range.clone()) {
            if at < start {
                gaps.push(at..start);
            }
            at = start + run.len;
        }
        if at < range.end {
            gaps.push(at..range.end);
        }
        gaps
    }

    /// Where the last run that starts before `position` ends.
    fn summed_end_before(&self, position: u64) -> u64 {
        self.later
            .range(..position)
            .next_back()
            .map_or(self.head.len, |(start, run)| start + run.len)
    }

    /// Adds a run that overlaps no other. Without `has_room`, it is kept only if it touches one.
    fn insert(&mut self, start: u64, run: Run, has_room: bool) {
        let next = self.later.remove(&(start + run.len));
        let run = next.map_or(run, |next| run.followed_by(next));
        if self.summed_end_before(start) == start {
            let before = self
                .later
                .range_mut(..start)
                .next_back()
                .map_or(&mut self.head, |(_, run)| run);
            *before = before.followed_by(run);
        } else if has_room || next.is_some() {
            self.later.insert(start, run);
        }
        if self.later.is_empty() {
            // An emptied map keeps its node, and a job may have a million tallies.
            self.later = BTreeMap::new();
        }
    }
}

impl Run {
    fn followed_by(self, next: Self) -> Self {
        let (crc32, len) = join((self.crc32, self.len), (next.crc32, next.len));
        Self { len, crc32 }
    }
}

impl Executor {
    /// Reads and sums what the job left out of each checksum.
    pub(crate) fn complete(&self, tallies: &Tallies) -> Result<()> {
        let block = self.settings.block_size;
        let blocks = tallies.all().flat_map(|(taken, tally)| {
            let gaps = lock(tally).gaps(0..taken.checksum.numbers().len);
            let cut = move |gap: Range<u64>| {
                gap.clone()
                    .step_by(block as usize)
                    .map(move |start| (taken, tally, start..gap.end.min(start + block)))
            };
            gaps.into_iter().flat_map(cut)
        });
        let mut blocks = blocks.peekable();
        if blocks.peek().is_none() {
            return Ok(());
        }
        self.run(blocks, Vec::new, |buffer, (taken, tally, range)| {
            let bytes = room(buffer, range.end - range.start);
            taken.checksum.get().span.read_at(range.start, bytes)?;
            tallies.sum(tally, range.start, bytes, usize::MAX);
            Ok(())
        })
    }

    /// Fails for the first of the [completed](Self::complete) checksums that does not hold, unless that is allowed.
    pub(crate) fn refuse_damage(&self, tallies: &Tallies) -> Result<()> {
        tallies
            .faults()
            .try_for_each(|fault| self.settings.notes.refuse(Allow::Damaged, fault))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_reads_in_any_order_give_the_sum_of_the_whole_within_the_limit_on_runs() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let bytes: Vec<u8> = (0..random.usize(1..400)).map(|_| random.u8(..)).collect();
            let tallies = Tallies::default();
            let tally = Mutex::default();
            let limit = random.usize(..6);
            for _ in 0..40 {
                let start = random.usize(..bytes.len());
                let end = bytes.len().min(start + random.usize(1..20));
                tallies.sum(&tally, start as u64, &bytes[start..end], limit);
                assert!(lock(&tally).later.len() <= limit, "seed {seed}");
            }
            let gaps = lock(&tally).gaps(0..bytes.len() as u64);
            for gap in gaps.into_iter().rev() {
                tallies.sum(
                    &tally,
                    gap.start,
                    &bytes[gap.start as usize..gap.end as usize],
                    usize::MAX,
                );
            }
            let head = lock(&tally).head;
            assert_eq!(
                (head.len, head.crc32),
                (bytes.len() as u64, crc32fast::hash(&bytes)),
                "seed {seed}"
            );
            assert_eq!(tallies.run_count.into_inner(), 0, "seed {seed}");
        }
    }
}
