//! Fills a buffer from its copies, with few reads and no byte read twice.

use std::ops::Range;

use reslice_core::Result;
use reslice_plan::{Extent, StridedCopy};

use crate::elementwise::transform;
use crate::executor::room;
use crate::gather::{for_each_position, gather_columns};
use crate::tally::Tallies;

/// Below this many bytes a read is cheaper than a mapping.
pub(crate) const LEAST_MAPPED: u64 = 256 << 10;
/// A copy whose rows have at most this many bytes is a narrow column.
const NARROW: u64 = 512;
/// Lies between columns in the read buffer, so that their rows do not compete for one place in the cache.
const COLUMN_GAP: u64 = 64;

/// What one read costs, in bytes that could have been read instead.
struct Costs {
    /// Neighbours with a gap of at most this are read as one...
    gap: u64,
    /// ...unless both are at least this long.
    worth_a_read: u64,
    /// The rows of one copy are read one by one if they lie further apart than this.
    row_gap: u64,
}

const LOCAL: Costs = Costs {
    gap: 4 << 10,
    worth_a_read: 16 << 10,
    row_gap: 4 << 10,
};
const REMOTE: Costs = Costs {
    gap: 32 << 10,
    worth_a_read: u64::MAX,
    row_gap: 512 << 10,
};

fn costs(copy: &StridedCopy) -> &'static Costs {
    if copy.source.is_remote() {
        &REMOTE
    } else {
        &LOCAL
    }
}

/// One thread's scratch space.
pub(crate) struct Filler<'a> {
    /// How much of a source one copy may span before it is cut.
    window: u64,
    pub(crate) map: bool,
    /// Gets every byte that is read.
    tallies: &'a Tallies<'a>,
    read: Vec<u8>,
    elements: [Vec<u8>; 2],
    /// Buffers in which to compare copies, and to compute.
    pub(crate) spare: Vec<Vec<u8>>,
    /// Where in the buffer the copies start whose cast to fp16 overflowed. The caller takes them out.
    pub(crate) overflows: Vec<u64>,
}

impl<'a> Filler<'a> {
    pub(crate) fn new(window: u64, map: bool, tallies: &'a Tallies) -> Self {
        Self {
            window: window.max(16),
            map,
            tallies,
            read: Vec::new(),
            elements: Default::default(),
            spare: Vec::new(),
            overflows: Vec::new(),
        }
    }

    pub(crate) fn fill(&mut self, copies: Vec<StridedCopy>, out: &mut [u8]) -> Result<()> {
        let mut small = Vec::with_capacity(copies.len());
        copies
            .into_iter()
            .for_each(|copy| self.cut(copy, &mut small));
        small.sort_unstable_by_key(|copy| (copy.source_id(), copy.offset));
        let mut rest = small.as_slice();
        // Reads that feed narrow columns wait for each other, and how many bytes they have.
        let mut waiting = Vec::new();
        let mut waiting_len = 0;
        while !rest.is_empty() {
            let (count, range) = self.neighbours(rest);
            let copies;
            (copies, rest) = rest.split_at(count);
            let is_dense = |copy| is_narrow_column(copy) || copy.is_plain();
            if !(copies.iter().any(is_narrow_column) && copies.iter().all(is_dense)) {
                self.fill_from(copies, range, out)?;
                continue;
            }
            waiting_len += length(&range);
            waiting.push((copies, range));
            if waiting_len >= self.window {
                self.fill_columns(&std::mem::take(&mut waiting), out)?;
                waiting_len = 0;
            }
        }
        self.fill_columns(&waiting, out)
    }

    /// Does all `reads`, each a range with the copies that it serves, and only then places the narrow columns among them.
    fn fill_columns(
        &mut self,
        reads: &[(&[StridedCopy], Range<u64>)],
        out: &mut [u8],
    ) -> Result<()> {
        let room_for = |range: &Range<u64>| length(range) + COLUMN_GAP;
        let read = room(
            &mut self.read,
            reads.iter().map(|(_, range)| room_for(range)).sum(),
        );
        let mut columns = Vec::new();
        let mut start = 0;
        for (copies, range) in reads {
            let source = &copies[0].source;
            let bytes = &mut read[start..][..length(range) as usize];
            source.read_at(range.start, bytes)?;
            self.tallies.add(&**source, range.start, bytes);
            for copy in *copies {
                let from = (copy.offset - range.start) as usize;
                let to = copy.out as usize;
                if copy.is_plain() {
                    let len = copy.source_len() as usize;
                    out[to..][..len].copy_from_slice(&bytes[from..][..len]);
                } else {
                    columns.push((copy.extents[0], (start + from, to)));
                }
            }
            start += room_for(range) as usize;
        }
        columns.sort_unstable_by_key(|&(rows, (_, to))| (rows.len, rows.from, rows.to, to));
        for alike in columns.chunk_by(|a, b| a.0 == b.0) {
            let starts: Vec<_> = alike.iter().map(|&(_, starts)| starts).collect();
            gather_columns(&starts, alike[0].0, read, out);
        }
        Ok(())
    }

    /// Cuts `copy` until each part spans no more than a window of its source.
    fn cut(&self, copy: StridedCopy, parts: &mut Vec<StridedCopy>) {
        let widest = copy
            .extents
            .iter()
            .copied()
            .enumerate()
            .max_by_key(|(_, extent)| extent.from);
        let Some((index, extent)) =
            widest.filter(|_| length(&copy.source_range()) > self.window && !copy.is_plain())
        else {
            return parts.push(copy);
        };
        let per_part = match (self.window / extent.from).clamp(1, extent.len - 1) {
            few @ ..32 => few,
            // A transpose is fastest in whole tiles.
            many => many / 16 * 16,
        };
        for first in (0..extent.len).step_by(per_part as usize) {
            let mut part = copy.clone();
            part.offset = copy.offset + first * extent.from;
            part.out = copy.out + first * extent.to;
            part.extents[index].len = per_part.min(extent.len - first);
            part.extents.retain(|extent| extent.len > 1);
            self.cut(part, parts);
        }
    }

    /// How many of the first `copies` are best served by one read, and the range of that read.
    fn neighbours(&self, copies: &[StridedCopy]) -> (usize, Range<u64>) {
        let costs = costs(&copies[0]);
        let mut range = copies[0].source_range();
        let count = copies.array_windows().take_while(|[last, next]| {
            let last_range = last.source_range();
            let next_range = next.source_range();
            let is_near = next_range.start <= range.end + costs.gap
                && length(&last_range).max(length(&next_range)) < costs.worth_a_read;
            let end = range.end.max(next_range.end);
            let joins = last.source_id() == next.source_id()
                && (next_range.start < range.end || is_near)
                && end - range.start <= self.window + self.window / 2;
            range.end = if joins { end } else { range.end };
            joins
        });
        (count.count() + 1, range)
    }

    fn fill_from(
        &mut self,
        copies: &[StridedCopy],
        range: Range<u64>,
        out: &mut [u8],
    ) -> Result<()> {
        let source = &copies[0].source;
        let len = length(&range);
        if is_one_run(copies) {
            let bytes = &mut out[copies[0].out as usize..][..len as usize];
            source.read_at(range.start, bytes)?;
            self.tallies.add(&**source, range.start, bytes);
            return Ok(());
        }
        let wanted: u64 = copies.iter().map(StridedCopy::source_len).sum();
        let is_sparse = wanted <= len / 2;
        if is_sparse && copies.iter().all(|copy| row_len(copy).is_some()) {
            return copies
                .iter()
                .try_for_each(|copy| self.fill_by_rows(copy, out));
        }
        // Mapping pays only where it spares most of a read: a cast of bytes that were read is the faster one.
        let lent = if self.map && is_sparse && len >= LEAST_MAPPED {
            source.lend(range.start, len as usize)
        } else {
            None
        };
        let bytes = match &lent {
            Some(lent) => lent,
            None => {
                let bytes = room(&mut self.read, len);
                source.read_at(range.start, bytes)?;
                &*bytes
            }
        };
        self.tallies.add(&**source, range.start, bytes);
        for copy in copies {
            let source = &bytes[(copy.offset - range.start) as usize..];
            if transform(
                copy,
                source,
                &mut out[copy.out as usize..],
                &mut self.elements,
            ) {
                self.overflows.push(copy.out);
            }
        }
        Ok(())
    }

    /// Does `copy` from `source`, which starts with its first element and is in memory already.
    pub(crate) fn place(&mut self, copy: &StridedCopy, source: &[u8], out: &mut [u8]) {
        if transform(
            copy,
            source,
            &mut out[copy.out as usize..],
            &mut self.elements,
        ) {
            self.overflows.push(copy.out);
        }
    }

    /// Reads only the rows of a sparse copy, and packs them.
    fn fill_by_rows(&mut self, copy: &StridedCopy, out: &mut [u8]) -> Result<()> {
        let row = row_len(copy).unwrap_or_else(|| length(&copy.source_range()));
        let mut packed = copy.clone();
        let mut rows = Vec::new();
        let mut len = row;
        for extent in packed
            .extents
            .iter_mut()
            .rev()
            .filter(|extent| extent.from > row)
        {
            rows.push(Extent { to: len, ..*extent });
            extent.from = len;
            len *= extent.len;
        }
        rows.reverse();
        let bytes = room(&mut self.read, len);
        let mut result = Ok(());
        for_each_position(&rows, &mut |from, to| {
            if result.is_ok() {
                let offset = copy.offset + from as u64;
                let row = &mut bytes[to..to + row as usize];
                result = copy
                    .source
                    .read_at(offset, row)
                    .map(|()| self.tallies.add(&*copy.source, offset, row));
            }
        });
        result?;
        if transform(
            &packed,
            bytes,
            &mut out[copy.out as usize..],
            &mut self.elements,
        ) {
            self.overflows.push(copy.out);
        }
        Ok(())
    }
}

/// Whether `copy` spreads a run of its source, unchanged, over short rows of the buffer, as a rank's columns are.
fn is_narrow_column(copy: &StridedCopy) -> bool {
    let size = copy.dtype.size();
    let [rows, run] = copy.extents[..] else {
        return false;
    };
    let is_dense = (run.from, run.to, rows.from) == (size, size, run.len * size);
    is_dense && copy.steps.is_empty() && rows.from <= NARROW
}

/// Whether `copies` go through unchanged, and follow each other in the source as they do in the buffer.
fn is_one_run(copies: &[StridedCopy]) -> bool {
    copies.iter().all(StridedCopy::is_plain)
        && copies.array_windows().all(|[last, next]| {
            let len = last.source_len();
            (last.offset + len, last.out + len) == (next.offset, next.out)
        })
}

/// The bytes in each of the separate runs that `copy` reads, if they lie far apart.
fn row_len(copy: &StridedCopy) -> Option<u64> {
    let mut extents = copy.extents.clone();
    extents.sort_unstable_by_key(|extent| extent.from);
    let mut row = copy.dtype.size();
    for extent in extents {
        if extent.from > row + costs(copy).row_gap {
            return Some(row);
        }
        row += (extent.len - 1) * extent.from;
    }
    None
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}
