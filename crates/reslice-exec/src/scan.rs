//! Reads tensors block by block without writing them: for statistics, comparisons and checksums.

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use reslice_core::{DType, Error, Notes, Result, Span, Tensor};
use reslice_plan::{Choice, Work, in_parallel, lower, outline};
use reslice_store::{Lent, Source};

use crate::Executor;
use crate::executor::{lock, room};
use crate::fill::{Filler, LEAST_MAPPED};
use crate::in_order::InOrder;
use crate::tally::Tallies;

/// A scan may cover this many bytes, and [`EXPANSION_LIMIT`] more for each byte of its sources.
const FREE_BYTES: u64 = 8 << 30;
const EXPANSION_LIMIT: u64 = 1024;

/// What a scan makes of blocks.
pub trait Summary: Sync {
    /// What is known of some adjacent elements.
    type Part: Send;

    /// Sums up `blocks`: the same elements of each tensor of row `row`, from element `first` on.
    fn of(&self, row: usize, first: u64, blocks: &[&[u8]]) -> Self::Part;

    /// Joins two parts, of which `after` starts where `before` ends.
    fn join(&self, before: Self::Part, after: Self::Part) -> Self::Part;
}

type Sources = Mutex<HashMap<usize, Arc<dyn Source>>>;

impl Executor {
    /// Sums up each row of tensors, which have one number of elements and are read side by side.
    ///
    /// A row without elements gives `None`. One that cannot be read gives its error, and the others go on.
    pub fn scan<S: Summary>(
        &self,
        rows: &[Vec<Tensor>],
        choice: &Choice,
        summary: &S,
    ) -> Result<Vec<Result<Option<S::Part>>>> {
        let sources = Sources::default();
        let counts = self.install(|| in_parallel(rows, |row| open(row, choice, &sources)));
        let sources: Vec<_> = lock(&sources).values().cloned().collect();
        let readable = || {
            rows.iter()
                .zip(&counts)
                .enumerate()
                .filter_map(|(index, (row, count))| Some((index, row, *count.as_ref().ok()?)))
        };
        let total = readable()
            .flat_map(|(_, row, _)| row)
            .map(Tensor::byte_len)
            .fold(0, u64::saturating_add);
        let stored = sources
            .iter()
            .map(|source| source.size())
            .fold(0, u64::saturating_add);
        if total
            > stored
                .saturating_mul(EXPANSION_LIMIT)
                .saturating_add(FREE_BYTES)
        {
            return Err(Error::limit(format!(
                "{stored} stored bytes stand for {total} bytes of tensors"
            )));
        }

        let results: Vec<_> = rows
            .iter()
            .map(|_| Mutex::new(InOrder::<Result<S::Part>>::starting_at(0)))
            .collect();
        let tasks = readable().flat_map(|(index, row, count)| {
            let widest = row
                .iter()
                .map(|tensor| tensor.dtype().size())
                .max()
                .unwrap_or(1);
            let per_block = (self.settings.block_size / widest).max(1);
            (0..count)
                .step_by(per_block as usize)
                .map(move |first| (index, first..count.min(first + per_block)))
        });
        let meter = self.meter(total);
        let tallies = Tallies::default();
        // Whoever compares all replicas wants to hear of each difference.
        let notes = Some(&self.settings.notes).filter(|_| !choice.compares_all());
        self.run(
            tasks,
            || (self.filler(&tallies), Vec::new()),
            |(filler, buffers), (index, elements): (usize, Range<u64>)| {
                let part = with_blocks(
                    &rows[index],
                    &elements,
                    choice,
                    notes,
                    filler,
                    buffers,
                    |blocks| {
                        meter(blocks.iter().map(|block| block.len() as u64).sum());
                        summary.of(index, elements.start, blocks)
                    },
                );
                lock(&results[index]).add(elements, part, |before, after| {
                    Ok(summary.join(before?, after?))
                });
                Ok(())
            },
        )?;
        self.install(|| in_parallel(&sources, |source| source.check_unchanged()))
            .into_iter()
            .collect::<Result<(), _>>()?;
        Ok(counts
            .into_iter()
            .zip(&results)
            .map(|(count, result)| count.and_then(|_| lock(result).joined.take().transpose()))
            .collect())
    }

    /// The CRC-32 of each span.
    pub fn crc32(&self, spans: &[Span]) -> Result<Vec<Result<u32>>> {
        let row = |span: &Span| {
            Ok(vec![Tensor::stored(
                span.clone(),
                DType::U8,
                vec![span.len()],
            )?])
        };
        let sums = self.scan(
            &spans.iter().map(row).collect::<Result<Vec<_>>>()?,
            &Choice::default(),
            &Crc32,
        )?;
        Ok(sums
            .into_iter()
            .map(|sum| Ok(sum?.map_or(0, |(crc, _)| crc)))
            .collect())
    }
}

/// Opens all that `row` needs, and gives the number of elements in each of its tensors.
fn open(row: &[Tensor], choice: &Choice, sources: &Sources) -> Result<u64> {
    let count = row.first().map_or(0, Tensor::element_count);
    for tensor in row {
        if tensor.element_count() != count {
            return Err(Error::mismatch(format!(
                "{} and {tensor} cannot be read side by side",
                row[0]
            )));
        }
        let work = outline(tensor, choice)?;
        let mut sources = lock(sources);
        work.for_each_copy(&mut |copy| {
            sources
                .entry(copy.source_id())
                .or_insert_with(|| copy.source.clone());
        });
    }
    Ok(count)
}

/// Calls `visit` with `elements` of each tensor: lent without a copy where they lie in one run of a mapped file.
fn with_blocks<R>(
    row: &[Tensor],
    elements: &Range<u64>,
    choice: &Choice,
    notes: Option<&Notes>,
    filler: &mut Filler,
    buffers: &mut Vec<Vec<u8>>,
    visit: impl FnOnce(&[&[u8]]) -> R,
) -> Result<R> {
    let mut works = row
        .iter()
        .map(|tensor| lower(tensor, elements.clone(), choice))
        .collect::<Result<Vec<_>>>()?;
    buffers.resize_with(buffers.len().max(row.len()), Vec::new);
    let mut blocks = Vec::with_capacity(row.len());
    for ((tensor, work), buffer) in row.iter().zip(&mut works).zip(buffers) {
        let len = (elements.end - elements.start) * tensor.dtype().size();
        let comparisons = take(&mut work.comparisons);
        let computations = take(&mut work.computations);
        let lent = match work.copies.as_slice() {
            [only]
                if filler.map
                    && only.is_plain()
                    && only.source_len() == len
                    && len >= LEAST_MAPPED =>
            {
                only.source.lend(only.offset, len as usize)
            }
            _ => None,
        };
        blocks.push(match lent {
            Some(lent) => lent,
            None => {
                let block = room(buffer, len);
                let work = Work {
                    copies: work.copies.clone(),
                    comparisons,
                    computations,
                };
                for difference in filler.fill_work(work, block)? {
                    match notes {
                        Some(notes) => difference.refuse("", notes)?,
                        None => return Err(difference.error),
                    }
                }
                // A scan shows infinities, and refuses none.
                filler.overflows.clear();
                Lent::Memory(block)
            }
        });
    }
    Ok(visit(
        &blocks.iter().map(|block| &**block).collect::<Vec<_>>(),
    ))
}

struct Crc32;

impl Summary for Crc32 {
    type Part = (u32, u64);

    fn of(&self, _row: usize, _first: u64, blocks: &[&[u8]]) -> Self::Part {
        (crc32fast::hash(blocks[0]), blocks[0].len() as u64)
    }

    fn join(&self, before: Self::Part, after: Self::Part) -> Self::Part {
        crate::checksums::join(before, after)
    }
}
