//! The CRC-32s of one output file, summed block by block.

use std::ops::Range;
use std::sync::Mutex;

use crc32fast::Hasher;
use reslice_core::{CrcEncoding, Error, Result, Segment};
use reslice_plan::FilePlan;

use crate::executor::lock;
use crate::in_order::InOrder;

pub(crate) struct Checksums {
    /// The summed byte ranges, in order and apart.
    sums: Vec<(Range<u64>, Mutex<InOrder<Part>>)>,
}

/// The CRC of some bytes, and their number.
type Part = (u32, u64);

impl Checksums {
    pub(crate) fn new(plan: &FilePlan) -> Result<Self> {
        let unsound = || {
            Error::invalid(format!(
                "the checksums described for {:?} are unsound",
                plan.file.path
            ))
        };
        let segments = &plan.file.segments;
        let mut ranges = Vec::new();
        for (index, segment) in segments.iter().enumerate() {
            if let Segment::Crc32 { of, .. } = segment {
                let summed = segments[..index].get(of.clone()).ok_or_else(unsound)?;
                if summed
                    .iter()
                    .any(|segment| matches!(segment, Segment::Crc32 { .. }))
                {
                    return Err(unsound());
                }
                ranges.push(plan.offsets[of.start]..plan.offsets[of.end]);
            }
        }
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| (range.start, range.end));
        ranges.dedup();
        if ranges.array_windows().any(|[a, b]| b.start < a.end) {
            return Err(unsound());
        }
        Ok(Self {
            sums: ranges
                .into_iter()
                .map(|range| (range.clone(), Mutex::new(InOrder::starting_at(range.start))))
                .collect(),
        })
    }

    /// Takes in the file's bytes from `offset`.
    pub(crate) fn add(&self, offset: u64, bytes: &[u8]) {
        let end = offset + bytes.len() as u64;
        let first = self.sums.partition_point(|(range, _)| range.end <= offset);
        for (range, sum) in self.sums[first..]
            .iter()
            .take_while(|(range, _)| range.start < end)
        {
            let part = range.start.max(offset)..range.end.min(end);
            let crc = crc32fast::hash(
                &bytes[(part.start - offset) as usize..(part.end - offset) as usize],
            );
            lock(sum).add(part.clone(), (crc, part.end - part.start), join);
        }
    }

    /// The bytes of segment `index`, if it is a checksum and all that it sums has been added.
    pub(crate) fn encoded(&self, plan: &FilePlan, index: usize) -> Option<[u8; 4]> {
        let Segment::Crc32 { of, encoding } = &plan.file.segments[index] else {
            return None;
        };
        let range = plan.offsets[of.start]..plan.offsets[of.end];
        if range.is_empty() {
            return Some([0; 4]);
        }
        let sum = lock(
            &self.sums[self
                .sums
                .partition_point(|(other, _)| other.start < range.start)]
            .1,
        );
        let (crc, _) = sum.joined.filter(|_| sum.end == range.end)?;
        Some(match encoding {
            CrcEncoding::LittleEndian => crc.to_le_bytes(),
            CrcEncoding::BigEndian => crc.to_be_bytes(),
        })
    }
}

pub(crate) fn join((before, before_len): Part, (after, after_len): Part) -> Part {
    // To combine takes as long as to sum kilobytes, and most records are read at one go.
    if before_len == 0 {
        return (after, after_len);
    }
    let mut sum = Hasher::new_with_initial_len(before, before_len);
    sum.combine(&Hasher::new_with_initial_len(after, after_len));
    (sum.finalize(), before_len + after_len)
}
