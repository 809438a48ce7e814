//! Writes the files of a plan.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use reslice_core::{Error, Notes, Result, Segment};
use reslice_plan::{Block, FilePlan, Plan, Schedule, Sizes, Work};
use reslice_store::{Destination, Sink};

use crate::Executor;
use crate::checksums::Checksums;
use crate::executor::{lock, refuse_overflow, room};
use crate::fill::Filler;
use crate::tally::Tallies;

/// The most files that advance together. More would make each write tiny.
const FILES_AT_ONCE: usize = 64;
/// A block of tiny pieces is filled in several goes, or its copies would take far more memory than its bytes.
const COPIES_AT_ONCE: usize = 1 << 15;
/// A comparison has few versions as a rule, but a list of copies for each. A computation is much the same.
const COPIES_IN_A_COMPARISON: usize = 16;

impl Executor {
    /// Writes every file of `plan`, and then makes sure that no source changed meanwhile, and that the checksums hold
    /// which are [due](Plan::due).
    pub fn write(&self, plan: &Plan, destination: &dyn Destination) -> Result<()> {
        let files_at_once = destination.files_at_once().clamp(1, FILES_AT_ONCE);
        let mut sizes = Sizes::of_block(self.settings.block_size);
        sizes.large_block = self.large_block();
        sizes.files_at_once = files_at_once;
        // An upload holds buffers while it is open, and gains nothing from taking turns.
        sizes.lanes = if destination.in_order() {
            1
        } else {
            self.settings.threads
        };
        let job = Job::new(&plan.files, destination, files_at_once)?;
        let meter = self.meter(plan.files.iter().map(FilePlan::byte_len).sum());
        let tallies = Tallies::new(&plan.due);
        let written = self.run(
            Schedule::new(&plan.files, sizes),
            || (self.filler(&tallies), Vec::new()),
            |(filler, buffer), blocks| {
                let buffer = room(
                    buffer,
                    blocks
                        .iter()
                        .map(|block| block.range.end - block.range.start)
                        .sum(),
                );
                job.run(&blocks, filler, buffer, &self.settings.notes)
                    .inspect_err(|_| job.give_up())?;
                meter(buffer.len() as u64);
                Ok(())
            },
        );
        self.finish(written, &tallies, &plan.sources())
    }
}

struct Job<'a> {
    files: &'a [FilePlan],
    checksums: Vec<Checksums>,
    destination: &'a dyn Destination,
    files_at_once: usize,
    board: Mutex<Board>,
    changed: Condvar,
}

/// How far the files are.
struct Board {
    files: Vec<FileState>,
    given_up: bool,
}

#[derive(Default)]
struct FileState {
    stage: Stage,
    written: u64,
    /// Checksum segments that were written before their value was known.
    late_checksums: Vec<usize>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Absent,
    Opening,
    Open(Arc<dyn Sink>),
    Finished,
}

impl<'a> Job<'a> {
    fn new(
        files: &'a [FilePlan],
        destination: &'a dyn Destination,
        files_at_once: usize,
    ) -> Result<Self> {
        let board = Mutex::new(Board {
            files: files.iter().map(|_| FileState::default()).collect(),
            given_up: false,
        });
        let checksums = files.iter().map(Checksums::new).collect::<Result<_>>()?;
        Ok(Self {
            files,
            checksums,
            destination,
            files_at_once,
            board,
            changed: Condvar::new(),
        })
    }

    fn run(
        &self,
        blocks: &[Block],
        filler: &mut Filler,
        buffer: &mut [u8],
        notes: &Notes,
    ) -> Result<()> {
        let mut work = Work::default();
        let mut differences = Vec::new();
        // Where each segment starts in the buffer, and its name.
        let mut names = Vec::new();
        let mut at = 0;
        for block in blocks {
            let file = &self.files[block.file];
            for (index, part) in parts(file, &block.range) {
                let len = (part.end - part.start) as usize;
                let segment = &file.file.segments[index];
                if let Segment::Literal(bytes) = segment {
                    buffer[at..at + len]
                        .copy_from_slice(&bytes[part.start as usize..part.end as usize]);
                }
                work.append(file.lower(index, part)?, at as u64);
                names.push((at as u64, segment.name().map_or("", |name| name)));
                at += len;
                let nested = work.comparisons.len() + work.computations.len();
                if work.copies.len() + COPIES_IN_A_COMPARISON * nested >= COPIES_AT_ONCE {
                    differences.extend(filler.fill_work(std::mem::take(&mut work), buffer)?);
                }
            }
        }
        differences.extend(filler.fill_work(work, buffer)?);
        let name_at = |offset| names[names.partition_point(|&(start, _)| start <= offset) - 1].1;
        for difference in differences {
            let name = name_at(difference.offset);
            difference.refuse(name, notes)?;
        }
        for offset in filler.overflows.drain(..) {
            refuse_overflow(name_at(offset), notes)?;
        }
        let mut rest = buffer;
        for block in blocks {
            let bytes;
            (bytes, rest) = rest.split_at_mut((block.range.end - block.range.start) as usize);
            self.put(block, bytes)?;
        }
        Ok(())
    }

    fn put(&self, block: &Block, bytes: &mut [u8]) -> Result<()> {
        let file = &self.files[block.file];
        let checksums = &self.checksums[block.file];
        checksums.add(block.range.start, bytes);
        let sink = self.sink_in_turn(block)?;
        // Where blocks go in order, every earlier one has been summed by now, so no checksum has to wait.
        let mut late_checksums = Vec::new();
        for (index, _) in parts(file, &block.range)
            .filter(|&(index, _)| matches!(file.file.segments[index], Segment::Crc32 { .. }))
        {
            match checksums.encoded(file, index) {
                Some(crc) => bytes[(file.offsets[index] - block.range.start) as usize..]
                    [..crc.len()]
                    .copy_from_slice(&crc),
                None => late_checksums.push(index),
            }
        }
        if !bytes.is_empty() {
            sink.write_at(block.range.start, bytes)?;
        }
        let left_at_the_end = self.update(block.file, |state| {
            state.written += bytes.len() as u64;
            state.late_checksums.extend(late_checksums);
            (state.written == file.byte_len()).then(|| std::mem::take(&mut state.late_checksums))
        });
        if let Some(late_checksums) = left_at_the_end {
            for index in late_checksums {
                let unsummed = || {
                    Error::invalid(format!(
                        "a checksum of {:?} was never summed",
                        file.file.path
                    ))
                };
                sink.write_at(
                    file.offsets[index],
                    &checksums.encoded(file, index).ok_or_else(unsummed)?,
                )?;
            }
            sink.finish()?;
            self.update(block.file, |state| state.stage = Stage::Finished);
        }
        Ok(())
    }

    /// Waits until `block` may be written. All that it waits for was handed out earlier, so this cannot deadlock.
    fn sink_in_turn(&self, block: &Block) -> Result<Arc<dyn Sink>> {
        let mut board = self.wait_until(|files| {
            let state = &files[block.file];
            let earlier = block
                .file
                .checked_sub(self.files_at_once)
                .map(|index| &files[index].stage);
            matches!(earlier, None | Some(Stage::Finished))
                && !matches!(state.stage, Stage::Opening)
                && (!self.destination.in_order() || state.written == block.range.start)
        })?;
        if let Stage::Open(sink) = &board.files[block.file].stage {
            return Ok(sink.clone());
        }
        board.files[block.file].stage = Stage::Opening;
        drop(board);
        let file = &self.files[block.file];
        tracing::debug!(path = file.file.path, bytes = file.byte_len(), "writing");
        let sink: Arc<dyn Sink> = self
            .destination
            .create(&file.file.path, file.byte_len())?
            .into();
        self.update(block.file, |state| state.stage = Stage::Open(sink.clone()));
        Ok(sink)
    }

    fn wait_until(&self, ready: impl Fn(&[FileState]) -> bool) -> Result<MutexGuard<'_, Board>> {
        let board = self.changed.wait_while(lock(&self.board), |board| {
            !board.given_up && !ready(&board.files)
        });
        Some(board.unwrap_or_else(PoisonError::into_inner))
            .filter(|board| !board.given_up)
            .ok_or(Error::Interrupted)
    }

    fn update<R>(&self, file: usize, change: impl FnOnce(&mut FileState) -> R) -> R {
        let result = change(&mut lock(&self.board).files[file]);
        self.changed.notify_all();
        result
    }

    fn give_up(&self) {
        lock(&self.board).given_up = true;
        self.changed.notify_all();
    }
}

/// The segments that have bytes in `range` of the file, and which of their bytes those are.
fn parts(file: &FilePlan, range: &Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
    let segments = (file.segment_at(range.start)..file.file.segments.len())
        .map(|index| (index, file.range_of(index)));
    segments
        .take_while(|(_, whole)| whole.start < range.end)
        .filter(|(_, whole)| !whole.is_empty())
        .map(|(index, whole)| {
            (
                index,
                range.start.max(whole.start) - whole.start..range.end.min(whole.end) - whole.start,
            )
        })
}
