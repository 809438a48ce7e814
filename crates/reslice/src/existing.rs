//! Whether a file that is there already is the one that this job would write.

use reslice_core::{DType, Location, OutputFile, Result, Segment, Span, Tensor};
use reslice_exec::Summary;
use reslice_plan::{Choice, in_parallel};

use crate::job::Job;

/// The most segments of a file that are sampled, and the elements in a sample.
const SAMPLED_SEGMENTS: usize = 256;
const SAMPLE_LEN: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Existing {
    Absent,
    Different,
    Same,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Thoroughness {
    Size,
    /// Two steps of one run have equal sizes, but differ in nearly every tensor.
    Samples,
    Whole,
}

impl Job<'_> {
    /// What `target` has for each of `files`.
    pub(crate) fn existing(
        &self,
        files: &[OutputFile],
        target: &Location,
        thoroughness: Thoroughness,
    ) -> Result<Vec<Existing>> {
        let look = |file: &OutputFile| {
            let place = target.join(&file.path);
            Ok(match place.stat()? {
                None => (Existing::Absent, Vec::new()),
                Some(stat) if stat.is_folder || stat.len != file.byte_len() => (Existing::Different, Vec::new()),
                Some(_) if thoroughness == Thoroughness::Size => (Existing::Same, Vec::new()),
                Some(_) => (Existing::Same, pairs(file, &place.open()?, thoroughness)?),
            })
        };
        let (mut states, rows): (Vec<_>, Vec<_>) = in_parallel(files, look).into_iter().collect::<Result<_>>()?;
        let owners: Vec<usize> =
            rows.iter().enumerate().flat_map(|(file, rows)| std::iter::repeat_n(file, rows.len())).collect();
        for (file, equal) in owners.into_iter().zip(self.executor.scan(&rows.concat(), &Choice::default(), &Equal)?) {
            if equal? == Some(false) {
                states[file] = Existing::Different;
            }
        }
        Ok(states)
    }
}

/// Parts of `file` as described, each beside the bytes that `found` has in their place.
fn pairs(file: &OutputFile, found: &Span, thoroughness: Thoroughness) -> Result<Vec<Vec<Tensor>>> {
    let (mut pairs, mut offset) = (Vec::new(), 0);
    let bytes = |span: Span| Tensor::stored(span.clone(), DType::U8, vec![span.len()]);
    for segment in &file.segments {
        let described = match segment {
            Segment::Tensor { tensor, .. } => Some(tensor.flatten()?),
            Segment::Copied(span) => Some(bytes(span.clone())?),
            Segment::Literal(literal) if offset == 0 || thoroughness == Thoroughness::Whole => {
                Some(bytes(Span::memory("header", literal.clone()))?)
            }
            Segment::Literal(_) | Segment::Crc32 { .. } => None,
        };
        if let Some(described) = described {
            let there = Tensor::stored(
                found.slice(offset, segment.byte_len())?,
                described.dtype(),
                described.shape().to_vec(),
            )?;
            pairs.push(vec![described, there]);
        }
        offset += segment.byte_len();
    }
    if thoroughness == Thoroughness::Whole {
        return Ok(pairs);
    }
    let middle = |tensor: &Tensor| {
        let (count, start) = (tensor.element_count(), tensor.element_count().saturating_sub(SAMPLE_LEN) / 2);
        tensor.narrow(0, start..count.min(start + SAMPLE_LEN))
    };
    let sampled = pairs.iter().step_by(pairs.len().div_ceil(SAMPLED_SEGMENTS).max(1));
    sampled.map(|pair| pair.iter().map(middle).collect()).collect()
}

struct Equal;

impl Summary for Equal {
    type Part = bool;

    fn of(&self, _row: usize, _first: u64, blocks: &[&[u8]]) -> bool {
        blocks[0] == blocks[1]
    }

    fn join(&self, before: bool, after: bool) -> bool {
        before && after
    }
}
