//! Goes over an output before anything is written: is every element there, and what must be read for it?

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::{HashMap, HashMapExt};
use rayon::prelude::*;
use reslice_core::{DType, Error, OutputFile, Rank, Result, Segment, Tensor};
use reslice_store::{ChecksumId, Source};

use crate::copy::source_id;
use crate::lower::outline_up_to_replicas;
use crate::siblings::siblings;
use crate::{Choice, Computation, Intake, StridedCopy, Taken, Work, in_parallel, lower, outline};

/// A segment that is computed from over this many times its size is cut into tasks by what it reads.
const LEAST_REDUCTION: u64 = 64;
/// A smaller segment leaves no footprints. To read its bytes twice costs less than to keep track of them.
const LEAST_SIBLING: u64 = 64;

/// Output files of which every element is known to have a source.
pub struct Plan {
    /// In the order given.
    pub files: Vec<FilePlan>,
    /// The sources' checksums that must hold before these files are committed.
    pub due: Vec<Taken>,
}

/// One output file, and what it needs.
pub struct FilePlan {
    /// The description.
    pub file: OutputFile,
    /// The source ranks that it needs. Those that are read only to check a replica are not among them.
    pub ranks: BTreeSet<Rank>,
    /// How many bytes it takes from files.
    pub bytes_read: u64,
    /// How many of those no checksum vouches for: there is none, or the job reads under half of what it covers.
    pub bytes_unchecked: u64,
    replicas: ReplicaPlan,
    /// The checksums that are due, of those that it reads from under.
    due: Vec<ChecksumId>,
    /// Where each segment starts, and last where the file ends.
    pub offsets: Vec<u64>,
    sources: HashMap<usize, Arc<dyn Source>>,
    pub(crate) footprints: Vec<Footprint>,
    /// The segments that are transposed on the way.
    pub(crate) transposed: BTreeSet<usize>,
    /// The segments that are computed from far more bytes than they have, such as scales, and how many those are.
    pub(crate) reductions: HashMap<usize, u64>,
}

/// Which replicas a file reads, and which it compares them with.
struct ReplicaPlan {
    choice: Choice,
    /// Whose turn it is to be compared, for each segment up to the last that has replicas.
    turns: Vec<u32>,
    only_needed_ranks: bool,
}

impl ReplicaPlan {
    fn new(reads: &mut Reads, file: &OutputFile, index: usize, only_needed_ranks: bool) -> Self {
        // The ranks' files take the same turns, so that they share their reads. Other files may have one tensor each.
        let first_turn = if file.rank.is_some() { 0 } else { index as u32 };
        // Counted apart for each number of holders, or a model's regular pattern could skip some holders for ever.
        let mut next_turns = HashMap::new();
        let mut turns = Vec::new();
        for (segment, holders) in reads.replicated.drain(..) {
            let turn = next_turns.entry(holders).or_insert(first_turn);
            turns.resize(segment + 1, *turn);
            *turn += 1;
        }
        let choice = Choice::covering(
            std::mem::take(&mut reads.replica_groups),
            file.rank.unwrap_or(0) as usize,
        );
        Self {
            choice,
            turns,
            only_needed_ranks,
        }
    }

    fn choice_for(&self, segment: usize) -> Choice {
        let turn = self.turns.get(segment).map_or(0, |&turn| turn as usize);
        match self.only_needed_ranks {
            true => self.choice.comparing_one_preferred(turn),
            false => self.choice.comparing_one(turn),
        }
    }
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
        Self::survey(files, false, stop)
    }

    /// As [`new`](Self::new), but opens no rank's file only to compare a replica with it.
    pub fn from_needed_ranks(files: Vec<OutputFile>, stop: &AtomicBool) -> Result<Self> {
        Self::survey(files, true, stop)
    }

    fn survey(files: Vec<OutputFile>, only_needed_ranks: bool, stop: &AtomicBool) -> Result<Self> {
        let survey = Survey {
            only_needed_ranks,
            has_siblings: files.len() > 1,
            stop,
        };
        let plan = |(index, file)| FilePlan::new(file, index, survey);
        let plans: Vec<_> = files.into_par_iter().enumerate().map(plan).collect();
        let mut files = Vec::with_capacity(plans.len());
        let mut intake = Intake::default();
        // For each file, the place of each of its checksums in the intake, and the bytes that it takes from under it.
        let mut shares: Vec<Vec<(usize, u64)>> = Vec::with_capacity(plans.len());
        for plan in plans {
            let (file, taken) = plan?;
            files.push(file);
            shares.push(intake.add_all(taken));
        }
        let mut due = intake.into_vec();
        for (file, share) in files.iter_mut().zip(shares) {
            file.due.reserve_exact(share.len());
            for (place, bytes) in share {
                if due[place].is_due() {
                    file.due.push(due[place].checksum.id());
                    file.bytes_unchecked = file.bytes_unchecked.saturating_sub(bytes);
                }
            }
        }
        due.retain(Taken::is_due);
        Ok(Self { files, due })
    }

    /// The same files in batches of at least `least_bytes`, cut only where no source would then be read twice.
    ///
    /// A checksum is due with the first batch that reads from under it, so that no damaged file is ever committed.
    pub fn into_batches(self, least_bytes: u64) -> Vec<Self> {
        let mut last_sibling: Vec<usize> = (0..self.files.len()).collect();
        for family in siblings(&self.files, 0..self.files.len(), least_bytes / 256) {
            if let [(first, _), .., (last, _)] = family[..] {
                last_sibling[first] = last_sibling[first].max(last);
            }
        }
        let mut unclaimed: HashMap<_, _> = self
            .due
            .into_iter()
            .map(|taken| (taken.checksum.id(), taken))
            .collect();
        let mut due = Vec::new();
        let mut batches = Vec::new();
        let mut files = Vec::new();
        let mut bytes = 0;
        let mut open_until = 0;
        for (index, file) in self.files.into_iter().enumerate() {
            for id in &file.due {
                due.extend(unclaimed.remove(id));
            }
            bytes += file.byte_len();
            open_until = open_until.max(last_sibling[index]);
            files.push(file);
            if index + 1 == last_sibling.len() || (bytes >= least_bytes && index == open_until) {
                batches.push(Self {
                    files: std::mem::take(&mut files),
                    due: std::mem::take(&mut due),
                });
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
    /// The plan, and what it takes from under each checksum.
    fn new(file: OutputFile, index: usize, survey: Survey) -> Result<(Self, Vec<Taken>)> {
        let mut offsets = Vec::with_capacity(file.segments.len() + 1);
        offsets.push(0u64);
        for segment in &file.segments {
            let end = offsets[offsets.len() - 1].checked_add(segment.byte_len());
            offsets.push(end.ok_or_else(|| {
                Error::limit(format!("{} would have over 2^64 bytes", file.path))
            })?);
        }
        let mut reads = survey.reads(&file.segments, None)?;
        let replicas = ReplicaPlan::new(&mut reads, &file, index, survey.only_needed_ranks);
        if !replicas.turns.is_empty() {
            reads = survey.reads(&file.segments, Some(&replicas))?;
        }
        let Reads {
            ranks,
            bytes,
            sources,
            footprints,
            transposed,
            reductions,
            intake,
            ..
        } = reads;
        let plan = Self {
            file,
            ranks,
            bytes_read: bytes,
            bytes_unchecked: bytes,
            replicas,
            due: Vec::new(),
            offsets,
            sources,
            footprints,
            transposed,
            reductions,
        };
        Ok((plan, intake.into_vec()))
    }

    /// The work that puts the bytes `part` of segment `index` at the start of a buffer. A literal and a checksum
    /// take none.
    pub fn lower(&self, index: usize, part: Range<u64>) -> Result<Work> {
        let segment = &self.file.segments[index];
        let Some(tensor) = elements_of(segment)? else {
            return Ok(Work::default());
        };
        let size = tensor.dtype().size();
        let work = lower(
            &tensor,
            part.start / size..part.end / size,
            &self.replicas.choice_for(index),
        );
        work.map_err(|error| error.in_tensor(name_of(segment)))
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
    reductions: HashMap<usize, u64>,
    intake: Intake,
    replica_groups: BTreeSet<Vec<Rank>>,
    /// The segments that have replicas, in order, each with the most holders that any of its pieces has.
    replicated: Vec<(usize, usize)>,
}

/// What holds for all files of a plan.
#[derive(Clone, Copy)]
struct Survey<'a> {
    only_needed_ranks: bool,
    /// Siblings are in different files, so a single file needs no footprints.
    has_siblings: bool,
    stop: &'a AtomicBool,
}

impl Survey<'_> {
    /// Without `replicas`, those are only listed. The error is that of the first segment that has one.
    fn reads(self, segments: &[Segment], replicas: Option<&ReplicaPlan>) -> Result<Reads> {
        let share = segments
            .len()
            .div_ceil(8 * rayon::current_num_threads())
            .max(1);
        let shares: Vec<_> = segments.chunks(share).enumerate().collect();
        let survey_share = |&(number, segments): &(usize, &[Segment])| {
            let mut reads = Reads::default();
            for (index, segment) in (number * share..).zip(segments) {
                if self.stop.load(Ordering::Relaxed) {
                    return Err(Error::Interrupted);
                }
                reads.add_segment(index, segment, replicas)?;
                if !self.has_siblings {
                    reads.footprints.clear();
                }
            }
            // All shares are held until the last is done.
            reads.intake.shrink();
            Ok(reads)
        };
        in_parallel(&shares, survey_share)
            .into_iter()
            .try_fold(Reads::default(), |all, more| Ok(all.joined(more?)))
    }
}

/// The elements of `segment`, if it is read from somewhere.
fn elements_of(segment: &Segment) -> Result<Option<Tensor>> {
    match segment {
        Segment::Copied(span) => {
            Tensor::stored(span.clone(), DType::U8, vec![span.len()]).map(Some)
        }
        _ => segment.elements(),
    }
}

fn name_of(segment: &Segment) -> &str {
    segment.name().map_or("", |name| name)
}

impl Reads {
    fn add_segment(
        &mut self,
        index: usize,
        segment: &Segment,
        replicas: Option<&ReplicaPlan>,
    ) -> Result<()> {
        let Some(tensor) = elements_of(segment)? else {
            return Ok(());
        };
        let mut groups = BTreeSet::new();
        let work = match replicas {
            Some(replicas) => outline(&tensor, &replicas.choice_for(index)),
            None => outline_up_to_replicas(&tensor, &mut groups),
        };
        let work = work.map_err(|error| error.in_tensor(name_of(segment)))?;
        self.replicated.extend(
            groups
                .iter()
                .map(Vec::len)
                .max()
                .map(|holders| (index, holders)),
        );
        self.replica_groups.extend(groups);
        work.for_each_copy(&mut |copy| {
            self.ranks.extend(copy.rank);
            self.add_source(&copy.source, copy.source_len());
            self.intake.add_copy(copy, segment.name());
        });
        match segment {
            // Even an empty file is a source, which must not be written over.
            Segment::Copied(span) => self.add_source(span.source(), 0),
            _ => self.add_footprints(index, segment.byte_len(), &work),
        }
        Ok(())
    }

    fn add_footprints(&mut self, segment: usize, len: u64, work: &Work) {
        let copies = work.used_copies();
        // Neighbours in a cut share the piece at one end or the other.
        let ends = copies
            .first()
            .into_iter()
            .chain(copies.iter().skip(1).last())
            .copied();
        let footprint = |copy: &StridedCopy| Footprint {
            segment,
            source: copy.source_id(),
            range: copy.source_range(),
        };
        if len >= LEAST_SIBLING {
            self.footprints.extend(
                ends.filter(|copy| copy.extents.iter().any(|extent| extent.from > 0))
                    .map(footprint),
            );
        }
        let computations = || work.computations.iter();
        let placements = computations().flat_map(|computation| &computation.placements);
        if copies.into_iter().chain(placements).any(is_transposing) {
            self.transposed.insert(segment);
        }
        let input_len: u64 = computations().map(Computation::input_len).sum();
        let result_len: u64 = computations().map(Computation::result_len).sum();
        if input_len / LEAST_REDUCTION > result_len {
            self.reductions.insert(segment, input_len);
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
        self.reductions.extend(more.reductions);
        self.intake.add_all(more.intake.into_vec());
        self.replica_groups.extend(more.replica_groups);
        self.replicated.extend(more.replicated);
        self
    }
}

/// Whether the first rows of the output already need bytes from all over the source.
fn is_transposing(copy: &StridedCopy) -> bool {
    copy.extents
        .split_first()
        .is_some_and(|(outer, inner)| outer.from > 0 && inner.iter().any(|e| e.from > outer.from))
}
