//! Goes over an output before anything is written: is every element there, and what must be read for it?

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use reslice_core::{Error, OutputFile, Rank, Result, Segment};
use reslice_store::Source;

use crate::copy::source_id;
use crate::lower::lower_up_to_replicas;
use crate::siblings::siblings;
use crate::{Choice, StridedCopy, Work, in_parallel, lower};

/// Output files of which every element is known to have a source.
pub struct Plan {
    /// In the order given.
    pub files: Vec<FilePlan>,
}

/// One output file, and what it needs.
pub struct FilePlan {
    /// The description.
    pub file: OutputFile,
    /// The source ranks that it reads.
    pub ranks: BTreeSet<Rank>,
    /// How many bytes it takes from files.
    pub bytes_read: u64,
    /// Which replicas it reads.
    pub choice: Choice,
    /// Where each segment starts, and last where the file ends.
    pub offsets: Vec<u64>,
    sources: HashMap<usize, Arc<dyn Source>>,
    pub(crate) footprints: Vec<Footprint>,
    /// The segments that are transposed on the way.
    pub(crate) transposed: BTreeSet<usize>,
}

/// A range of a source that a segment takes bytes from. Segments whose footprints overlap are best filled together.
pub(crate) struct Footprint {
    pub(crate) segment: usize,
    pub(crate) source: usize,
    pub(crate) range: Range<u64>,
}

impl Plan {
    /// Lowers every tensor of `files` once, which opens the sources that they need, until `stop` is set.
    pub fn new(files: Vec<OutputFile>, stop: &AtomicBool) -> Result<Self> {
        let plans: Vec<_> = files.into_par_iter().map(|file| FilePlan::new(file, stop)).collect();
        Ok(Self { files: plans.into_iter().collect::<Result<_>>()? })
    }

    /// The same files in batches of at least `least_bytes`, cut only where no source would then be read twice.
    pub fn into_batches(self, least_bytes: u64) -> Vec<Self> {
        let mut last_sibling: Vec<usize> = (0..self.files.len()).collect();
        for family in siblings(&self.files, 0..self.files.len(), least_bytes / 256) {
            if let [(first, _), .., (last, _)] = family[..] {
                last_sibling[first] = last_sibling[first].max(last);
            }
        }
        let (mut batches, mut files, mut bytes, mut open_until) = (Vec::new(), Vec::new(), 0, 0);
        for (index, file) in self.files.into_iter().enumerate() {
            (bytes, open_until) = (bytes + file.byte_len(), open_until.max(last_sibling[index]));
            files.push(file);
            if index + 1 == last_sibling.len() || (bytes >= least_bytes && index == open_until) {
                batches.push(Self { files: std::mem::take(&mut files) });
                bytes = 0;
            }
        }
        batches
    }

    /// Every source that is read, once.
    pub fn sources(&self) -> Vec<Arc<dyn Source>> {
        let distinct: HashMap<_, _> = self.files.iter().flat_map(|file| &file.sources).collect();
        distinct.into_values().cloned().collect()
    }
}

impl FilePlan {
    fn new(file: OutputFile, stop: &AtomicBool) -> Result<Self> {
        let mut offsets = vec![0u64];
        for segment in &file.segments {
            let end = offsets[offsets.len() - 1].checked_add(segment.byte_len());
            offsets.push(end.ok_or_else(|| Error::Limit(format!("{} would have over 2^64 bytes", file.path)))?);
        }
        let (mut reads, mut choice) = (survey(&file.segments, None, stop)?, Choice::default());
        if !reads.replica_groups.is_empty() {
            choice = Choice::covering(reads.replica_groups, file.rank.unwrap_or(0) as usize);
            reads = survey(&file.segments, Some(&choice), stop)?;
        }
        let Reads { ranks, bytes, sources, footprints, transposed, .. } = reads;
        Ok(Self { file, ranks, bytes_read: bytes, choice, offsets, sources, footprints, transposed })
    }

    /// The file's size.
    pub fn byte_len(&self) -> u64 {
        self.offsets.last().copied().unwrap_or(0)
    }

    /// The index of the segment that holds byte `offset`.
    pub fn segment_at(&self, offset: u64) -> usize {
        self.offsets.partition_point(|&start| start <= offset) - 1
    }

    /// The bytes of the file that segment `index` fills.
    pub fn range_of(&self, index: usize) -> Range<u64> {
        self.offsets[index]..self.offsets[index + 1]
    }
}

#[derive(Default)]
struct Reads {
    ranks: BTreeSet<Rank>,
    bytes: u64,
    sources: HashMap<usize, Arc<dyn Source>>,
    footprints: Vec<Footprint>,
    transposed: BTreeSet<usize>,
    replica_groups: BTreeSet<Vec<Rank>>,
}

/// Without a `choice`, replicas are only listed. The error is that of the first segment that has one.
fn survey(segments: &[Segment], choice: Option<&Choice>, stop: &AtomicBool) -> Result<Reads> {
    let share = segments.len().div_ceil(8 * rayon::current_num_threads()).max(1);
    let shares: Vec<_> = segments.chunks(share).enumerate().collect();
    let survey_share = |&(number, segments): &(usize, &[Segment])| {
        let mut reads = Reads::default();
        for (index, segment) in (number * share..).zip(segments) {
            if stop.load(Ordering::Relaxed) {
                return Err(Error::Interrupted);
            }
            reads.add_segment(index, segment, choice)?;
        }
        Ok(reads)
    };
    in_parallel(&shares, survey_share).into_iter().try_fold(Reads::default(), |all, more| Ok(all.joined(more?)))
}

impl Reads {
    fn add_segment(&mut self, index: usize, segment: &Segment, choice: Option<&Choice>) -> Result<()> {
        match segment {
            Segment::Tensor { name, tensor } => {
                let work = match choice {
                    Some(choice) => lower(tensor, 0..tensor.element_count(), choice),
                    None => lower_up_to_replicas(tensor, &mut self.replica_groups),
                };
                self.add_work(index, &work.map_err(|error| error.in_tensor(name))?);
            }
            Segment::Copied(span) => self.add_source(span.source(), span.len()),
            Segment::Literal(_) | Segment::Crc32 { .. } => {}
        }
        Ok(())
    }

    fn add_work(&mut self, segment: usize, work: &Work) {
        work.for_each_copy(&mut |copy| {
            self.ranks.extend(copy.rank);
            self.add_source(&copy.source, copy.source_len());
        });
        // Neighbours in a cut share the piece at one end or the other.
        let ends = work.copies.first().into_iter().chain(work.copies.iter().skip(1).last());
        let footprint =
            |copy: &StridedCopy| Footprint { segment, source: copy.source_id(), range: copy.source_range() };
        self.footprints.extend(ends.filter(|copy| copy.extents.iter().any(|extent| extent.from > 0)).map(footprint));
        if work.copies.iter().any(is_transposing) {
            self.transposed.insert(segment);
        }
    }

    fn add_source(&mut self, source: &Arc<dyn Source>, bytes: u64) {
        // A file is checked once, however many records it has.
        let source = source.whole().unwrap_or(source);
        let id = source_id(source);
        if self.sources.contains_key(&id) || source.location().is_some() {
            self.sources.entry(id).or_insert_with(|| source.clone());
            self.bytes = self.bytes.saturating_add(bytes);
        }
    }

    fn joined(mut self, more: Self) -> Self {
        self.ranks.extend(more.ranks);
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.sources.extend(more.sources);
        self.footprints.extend(more.footprints);
        self.transposed.extend(more.transposed);
        self.replica_groups.extend(more.replica_groups);
        self
    }
}

/// Whether the first rows of the output already need bytes from all over the source.
fn is_transposing(copy: &StridedCopy) -> bool {
    copy.extents.split_first().is_some_and(|(outer, inner)| outer.from > 0 && inner.iter().any(|e| e.from > outer.from))
}
