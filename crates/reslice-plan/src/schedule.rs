//! Cuts output files into blocks, and orders the blocks so that each source byte is read once.
//!
//! The eight column cuts of a tensor go to eight files. Filled one after another, each would read the whole tensor
//! for an eighth of it. So such *siblings* advance together: a task holds the same rows of all eight.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;
use reslice_core::Segment;

use crate::FilePlan;
use crate::siblings::{Place, siblings};

/// The most bytes by which a block grows so as to end with a tensor's [grain](reslice_core::Tensor::grain).
const GRAIN_LIMIT: u64 = 4 << 20;

/// A range of an output file. It never cuts an element or a checksum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// The file's index in the plan.
    pub file: usize,
    /// Its bytes.
    pub range: Range<u64>,
}

/// How large tasks are, and how many files they go to at a time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sizes {
    /// Bytes in a plain task.
    pub block: u64,
    /// Bytes in a task of many siblings, or of a transposed tensor, whose reads or writes would else be tiny.
    pub large_block: u64,
    /// The most files that advance together.
    pub files_at_once: usize,
    /// How many tasks in a row go to different files, where there are so many. A kernel lets one thread at a time
    /// write to a file.
    pub lanes: usize,
}

impl Sizes {
    /// Tasks of `block` bytes, for one file after another.
    pub fn of_block(block: u64) -> Self {
        Self {
            block,
            large_block: block,
            files_at_once: 1,
            lanes: 1,
        }
    }
}

/// The tasks of a plan, each a few blocks that are filled together. Each file's blocks come from first to last.
///
/// No task touches file `k` before every task of file `k - files_at_once` has come.
pub struct Schedule<'a> {
    files: &'a [FilePlan],
    sizes: Sizes,
    /// The first file that has no stretches yet.
    next_file: usize,
    /// The stretches of this wave that have not begun.
    waiting: VecDeque<Stretch>,
    /// Those that have, and take turns. No two share a file.
    lanes: VecDeque<Stretch>,
}

enum Stretch {
    /// What is left of a range of one file.
    Alone(Block),
    /// Segments, each cut into `of` parts, and the parts that are left.
    Together {
        members: Vec<Place>,
        parts: Range<u64>,
        of: u64,
    },
}

impl Stretch {
    fn files(&self) -> impl Iterator<Item = usize> {
        let (alone, members) = match self {
            Self::Alone(block) => (Some(block.file), &[][..]),
            Self::Together { members, .. } => (None, &members[..]),
        };
        alone
            .into_iter()
            .chain(members.iter().map(|&(file, _)| file))
    }

    fn shares_a_file_with(&self, other: &Self) -> bool {
        self.files()
            .any(|file| other.files().any(|theirs| theirs == file))
    }
}

impl<'a> Schedule<'a> {
    /// The tasks that write `files`.
    pub fn new(files: &'a [FilePlan], sizes: Sizes) -> Self {
        let [files_at_once, lanes] = [sizes.files_at_once, sizes.lanes].map(|count| count.max(1));
        let block = sizes.block.max(1);
        let sizes = Sizes {
            block,
            large_block: sizes.large_block.max(block),
            files_at_once,
            lanes,
        };
        Self {
            files,
            sizes,
            next_file: 0,
            waiting: VecDeque::new(),
            lanes: VecDeque::new(),
        }
    }

    fn next_stretch(&mut self) -> Option<Stretch> {
        if self.lanes.is_empty() && self.waiting.is_empty() && self.next_file < self.files.len() {
            let wave = self.next_file
                ..self
                    .next_file
                    .saturating_add(self.sizes.files_at_once)
                    .min(self.files.len());
            self.next_file = wave.end;
            self.waiting = Wave::stretches(self.files, wave, self.sizes).into();
        }
        let has_room = |next: &mut Stretch| {
            self.lanes.len() < self.sizes.lanes
                && !self.lanes.iter().any(|lane| lane.shares_a_file_with(next))
        };
        self.waiting
            .pop_front_if(has_room)
            .or_else(|| self.lanes.pop_front())
    }
}

impl Iterator for Schedule<'_> {
    type Item = Vec<Block>;

    fn next(&mut self) -> Option<Vec<Block>> {
        match self.next_stretch()? {
            Stretch::Alone(Block { file, range }) => {
                // Blocks end on multiples of their size, which suits the page cache.
                let wish = (range.start / self.sizes.block + 1) * self.sizes.block;
                let end = if wish < range.end {
                    cut_at(&self.files[file], wish)
                } else {
                    range.end
                };
                self.lanes
                    .extend((end < range.end).then_some(Stretch::Alone(Block {
                        file,
                        range: end..range.end,
                    })));
                Some(vec![Block {
                    file,
                    range: range.start..end,
                }])
            }
            Stretch::Together { members, parts, of } => {
                let block = |&(file, segment): &Place| {
                    let edge = |part| fraction(&self.files[file], segment, part, of);
                    Block {
                        file,
                        range: edge(parts.start)..edge(parts.start + 1),
                    }
                };
                let blocks = members
                    .iter()
                    .map(block)
                    .filter(|block| !block.range.is_empty())
                    .collect();
                let parts = parts.start + 1..parts.end;
                self.lanes
                    .extend((!parts.is_empty()).then_some(Stretch::Together {
                        members,
                        parts,
                        of,
                    }));
                Some(blocks)
            }
        }
    }
}

/// The first place at or after `offset` where the file may be cut.
fn cut_at(file: &FilePlan, offset: u64) -> u64 {
    let index = file.segment_at(offset);
    let segment = &file.file.segments[index];
    // The plan has had the elements of each segment, so they cannot fail now.
    let unit = match (segment, segment.elements()) {
        (_, Ok(Some(tensor))) => match tensor.grain() * tensor.dtype().size() {
            grain @ ..=GRAIN_LIMIT => grain,
            _ => tensor.dtype().size(),
        },
        (Segment::Crc32 { .. }, _) => segment.byte_len(),
        _ => 1,
    };
    let Range { start, end } = file.range_of(index);
    end.min(start + (offset - start).next_multiple_of(unit))
}

/// Where part `part` of `of` starts in a tensor's segment: between rows, if there are enough of them.
fn fraction(file: &FilePlan, segment: usize, part: u64, of: u64) -> u64 {
    let range = file.range_of(segment);
    let Ok(Some(tensor)) = file.file.segments[segment].elements() else {
        return range.start;
    };
    let row = tensor
        .shape()
        .last()
        .copied()
        .filter(|&row| tensor.element_count() / row >= of)
        .unwrap_or(1);
    let units = u128::from(tensor.element_count() / row) * u128::from(part) / u128::from(of);
    range.start + units as u64 * row * tensor.dtype().size()
}

/// Orders the stretches of files that may be open together.
struct Wave<'a> {
    files: &'a [FilePlan],
    sizes: Sizes,
    families: Vec<Vec<Place>>,
    family_of: HashMap<Place, usize>,
    /// For each file, the first segment not yet looked at, and the first byte not yet in a stretch.
    progress: HashMap<usize, (usize, u64)>,
    /// Files that wait at a segment for its siblings to catch up.
    waiting: Vec<usize>,
    stretches: Vec<Stretch>,
}

impl<'a> Wave<'a> {
    fn stretches(files: &'a [FilePlan], wave: Range<usize>, sizes: Sizes) -> Vec<Stretch> {
        let families = siblings(files, wave.clone(), sizes.block / 64);
        let family_of = families
            .iter()
            .enumerate()
            .flat_map(|(id, all)| all.iter().map(move |&place| (place, id)))
            .collect();
        let progress = wave.clone().map(|file| (file, (0, 0))).collect();
        let mut this = Self {
            files,
            sizes,
            families,
            family_of,
            progress,
            waiting: Vec::new(),
            stretches: Vec::new(),
        };
        for file in wave {
            this.advance(file, files[file].file.segments.len());
            match files[file].byte_len() {
                // An empty file needs a task too, or it would never be made.
                0 => this
                    .stretches
                    .push(Stretch::Alone(Block { file, range: 0..0 })),
                end => this.catch_up(file, end),
            }
        }
        this.stretches
    }

    /// Goes over the segments of `file` before `until`.
    fn advance(&mut self, file: usize, until: usize) {
        self.waiting.push(file);
        while let Some(segment) = Some(self.progress[&file].0).filter(|&segment| segment < until) {
            let members = self.gather((file, segment));
            let len = |&(file, segment): &Place| self.files[file].file.segments[segment].byte_len();
            let total: u64 = members.iter().map(len).sum();
            let transposed =
                self.files[file].transposed.contains(&segment) && total > self.sizes.block;
            let reduced_from = self.files[file].reductions.get(&segment).copied();
            let reduced_from = reduced_from.filter(|&bytes| bytes > self.sizes.block);
            if members.len() == 1 && !transposed && reduced_from.is_none() {
                self.progress
                    .entry(file)
                    .and_modify(|progress| progress.0 += 1);
                continue;
            }
            for &(file, segment) in &members {
                let range = self.files[file].range_of(segment);
                self.catch_up(file, range.start);
                self.progress.insert(file, (segment + 1, range.end));
            }
            let task = if transposed {
                u64::MAX
            } else {
                self.sizes
                    .block
                    .saturating_mul(members.len() as u64)
                    .div_ceil(2)
            };
            let of = match reduced_from {
                Some(bytes) => bytes.div_ceil(self.sizes.large_block),
                None => total.div_ceil(task.min(self.sizes.large_block)),
            };
            self.stretches.push(Stretch::Together {
                members,
                parts: 0..of,
                of,
            });
        }
        self.waiting.pop();
    }

    /// `place`, and those of its siblings whose files can be brought up to them.
    fn gather(&mut self, place: Place) -> Vec<Place> {
        let family = self
            .family_of
            .get(&place)
            .map(|&id| self.families[id].clone())
            .unwrap_or_default();
        let mut members = vec![place];
        for (file, segment) in family {
            if !self.waiting.contains(&file) && self.progress[&file].0 <= segment {
                self.advance(file, segment);
                self.waiting.push(file);
                members.push((file, segment));
            }
        }
        self.waiting
            .truncate(self.waiting.len() + 1 - members.len());
        members
    }

    /// Makes a stretch of the bytes of `file` that were passed over, up to `end`.
    fn catch_up(&mut self, file: usize, end: u64) {
        let range = self.progress[&file].1..end;
        self.stretches
            .extend((!range.is_empty()).then_some(Stretch::Alone(Block { file, range })));
    }
}
