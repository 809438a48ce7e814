//! Writes the files of a plan.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use reslice_core::{DType, Error, Notes, Result, Segment, Tensor};
use reslice_plan::{Block, FilePlan, Plan, Schedule, Sizes, lower};
use reslice_store::{Destination, Sink};

use crate::Executor;
use crate::checksums::Checksums;
use crate::executor::{lock, refuse_overflow, room};
use crate::fill::Filler;

/// The most files that advance together. More would make each write tiny.
const FILES_AT_ONCE: usize = 64;
/// A block of tiny pieces is filled in several goes, or its copies would take far more memory than its bytes.
const COPIES_AT_ONCE: usize = 1 << 15;

impl Executor {
    /// Writes every file of `plan`, and then makes sure that no source changed meanwhile.
    pub fn write(&self, plan: &Plan, destination: &dyn Destination) -> Result<()> {
        let files_at_once = destination.files_at_once().clamp(1, FILES_AT_ONCE);
        let mut sizes = Sizes::of_block(self.settings.block_size);
        (sizes.large_block, sizes.files_at_once) = (self.large_block(), files_at_once);
        // An upload holds buffers while it is open, and gains nothing from taking turns.
        sizes.lanes = if destination.in_order() { 1 } else { self.settings.threads };
        let job = Job::new(&plan.files, destination, files_at_once)?;
        let meter = self.meter(plan.files.iter().map(FilePlan::byte_len).sum());
        let written = self.run(
            Schedule::new(&plan.files, sizes),
            || (self.filler(), Vec::new()),
            |(filler, buffer), blocks| {
                let buffer = room(buffer, blocks.iter().map(|block| block.range.end - block.range.start).sum());
                job.run(&blocks, filler, buffer, &self.settings.notes).inspect_err(|_| job.give_up())?;
                meter(buffer.len() as u64);
                Ok(())
            },
        );
        // A source that changed is also the true cause of copies that differ.
        if !matches!(written, Err(Error::Interrupted | Error::Store(_))) {
            let sources = plan.sources();
            let checks = self.install(|| reslice_plan::in_parallel(&sources, |source| source.check_unchanged()));
            checks.into_iter().collect::<Result<(), _>>()?;
        }
        written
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
    owed: Vec<usize>,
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
    fn new(files: &'a [FilePlan], destination: &'a dyn Destination, files_at_once: usize) -> Result<Self> {
        let board = Mutex::new(Board { files: files.iter().map(|_| FileState::default()).collect(), given_up: false });
        let checksums = files.iter().map(Checksums::new).collect::<Result<_>>()?;
        Ok(Self { files, checksums, destination, files_at_once, board, changed: Condvar::new() })
    }

    fn run(&self, blocks: &[Block], filler: &mut Filler, buffer: &mut [u8], notes: &Notes) -> Result<()> {
        let (mut copies, mut at) = (Vec::new(), 0);
        // Where each segment starts in the buffer, and its name.
        let mut names = Vec::new();
        for block in blocks {
            let file = &self.files[block.file];
            for (index, part) in parts(file, &block.range) {
                let len = (part.end - part.start) as usize;
                let (name, work) = match &file.file.segments[index] {
                    Segment::Literal(bytes) => {
                        buffer[at..at + len].copy_from_slice(&bytes[part.start as usize..part.end as usize]);
                        ("", Ok(Default::default()))
                    }
                    Segment::Crc32 { .. } => ("", Ok(Default::default())),
                    Segment::Copied(span) => {
                        ("", lower(&Tensor::stored(span.clone(), DType::U8, vec![span.len()])?, part, &file.choice))
                    }
                    Segment::Tensor { name, tensor } => {
                        let size = tensor.dtype().size();
                        (name.as_str(), lower(tensor, part.start / size..part.end / size, &file.choice))
                    }
                };
                let work = work
                    .and_then(|work| filler.compare(&work).map(|()| work))
                    .map_err(|error| error.in_tensor(name))?;
                copies.extend(work.copies.into_iter().map(|mut copy| {
                    copy.out += at as u64;
                    copy
                }));
                names.push((at as u64, name));
                at += len;
                if copies.len() >= COPIES_AT_ONCE {
                    filler.fill(std::mem::take(&mut copies), buffer)?;
                }
            }
        }
        filler.fill(copies, buffer)?;
        for offset in filler.overflows.drain(..) {
            let (_, name) = names[names.partition_point(|&(start, _)| start <= offset) - 1];
            refuse_overflow(name, notes)?;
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
        let (file, checksums) = (&self.files[block.file], &self.checksums[block.file]);
        checksums.add(block.range.start, bytes);
        let sink = self.sink_in_turn(block)?;
        // Where blocks go in order, every earlier one has been summed by now, so nothing is ever owed.
        let mut owed = Vec::new();
        for (index, _) in
            parts(file, &block.range).filter(|&(index, _)| matches!(file.file.segments[index], Segment::Crc32 { .. }))
        {
            match checksums.encoded(file, index) {
                Some(crc) => {
                    bytes[(file.offsets[index] - block.range.start) as usize..][..crc.len()].copy_from_slice(&crc)
                }
                None => owed.push(index),
            }
        }
        if !bytes.is_empty() {
            sink.write_at(block.range.start, bytes)?;
        }
        let owed_at_the_end = self.update(block.file, |state| {
            state.written += bytes.len() as u64;
            state.owed.extend(owed);
            (state.written == file.byte_len()).then(|| std::mem::take(&mut state.owed))
        });
        if let Some(owed) = owed_at_the_end {
            for index in owed {
                let unsummed = || Error::Invalid(format!("a checksum of {:?} was never summed", file.file.path));
                sink.write_at(file.offsets[index], &checksums.encoded(file, index).ok_or_else(unsummed)?)?;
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
            let earlier = block.file.checked_sub(self.files_at_once).map(|index| &files[index].stage);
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
        let sink: Arc<dyn Sink> = self.destination.create(&file.file.path, file.byte_len())?.into();
        self.update(block.file, |state| state.stage = Stage::Open(sink.clone()));
        Ok(sink)
    }

    fn wait_until(&self, ready: impl Fn(&[FileState]) -> bool) -> Result<MutexGuard<'_, Board>> {
        let board = self.changed.wait_while(lock(&self.board), |board| !board.given_up && !ready(&board.files));
        Some(board.unwrap_or_else(PoisonError::into_inner)).filter(|board| !board.given_up).ok_or(Error::Interrupted)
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
    let segments = (file.segment_at(range.start)..file.file.segments.len()).map(|index| (index, file.range_of(index)));
    segments.take_while(|(_, whole)| whole.start < range.end).filter(|(_, whole)| !whole.is_empty()).map(
        |(index, whole)| (index, range.start.max(whole.start) - whole.start..range.end.min(whole.end) - whole.start),
    )
}
