//! Checksums and replicas are checked in the same pass as the copy, however the bytes are read.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use reslice_core::{
    Allow, Checksum, DType, Error, Location, Notes, OutputFile, Rank, Replicas, Result,
};
use reslice_core::{Complaint, Segment, Span, Tensor};
use reslice_exec::{Executor, Settings};
use reslice_plan::Plan;
use reslice_store::{Destination, Lent, Sink, Source};

/// A file in memory that counts the bytes which are read from it, or lent.
struct File {
    name: String,
    bytes: Vec<u8>,
    is_remote: bool,
    bytes_read: AtomicU64,
}

impl File {
    fn new(name: impl Into<String>, bytes: Vec<u8>, is_remote: bool) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            bytes,
            is_remote,
            bytes_read: AtomicU64::new(0),
        })
    }
}

impl Source for File {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> reslice_store::Result<()> {
        buffer.copy_from_slice(&self.lend(offset, buffer.len()).unwrap());
        Ok(())
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        self.bytes_read.fetch_add(len as u64, Relaxed);
        Some(Lent::Memory(&self.bytes[offset as usize..][..len]))
    }

    fn is_remote(&self) -> bool {
        self.is_remote
    }

    fn location(&self) -> Option<Location> {
        Some(Location::local(&self.name))
    }
}

struct Nowhere;

impl Sink for Nowhere {
    fn write_at(&self, _: u64, _: &[u8]) -> reslice_store::Result<()> {
        Ok(())
    }

    fn finish(&self) -> reslice_store::Result<()> {
        Ok(())
    }
}

impl Destination for Nowhere {
    fn create(&self, _: &str, _: u64) -> reslice_store::Result<Box<dyn Sink>> {
        Ok(Box::new(Self))
    }

    fn in_order(&self) -> bool {
        false
    }

    fn files_at_once(&self) -> usize {
        8
    }
}

fn executor(threads: usize, block_size: u64, notes: &Notes) -> Executor {
    let mut settings = Settings::default();
    settings.threads = threads;
    settings.block_size = block_size;
    settings.notes = notes.clone();
    Executor::new(settings).unwrap()
}

fn plan(files: Vec<Vec<Segment>>) -> Plan {
    let file =
        |(rank, segments): (Rank, _)| OutputFile::new(rank.to_string(), segments).of_rank(rank);
    Plan::new(
        (0..).zip(files).map(file).collect(),
        &AtomicBool::new(false),
    )
    .unwrap()
}

fn one_file(tensor: Tensor) -> Vec<Vec<Segment>> {
    vec![vec![Segment::tensor("w", tensor)]]
}

fn column_cuts(whole: &Tensor, count: u64) -> Vec<Vec<Segment>> {
    let width = whole.shape()[1] / count;
    let cut = |index| {
        vec![Segment::tensor(
            "w",
            whole.narrow(1, index * width..(index + 1) * width).unwrap(),
        )]
    };
    (0..count).map(cut).collect()
}

fn covered(file: &Arc<File>, crc32: u32) -> Span {
    let span = Span::new(file.clone());
    span.with_checksum(Arc::new(Checksum::new("the record", span.clone(), crc32)))
}

/// Each way to take half or more of `span`, which holds `[rows, columns]` of fp32.
fn accesses(span: &Span, rows: u64, columns: u64) -> Vec<(&'static str, Vec<Vec<Segment>>)> {
    let whole = Tensor::stored(span.clone(), DType::F32, vec![rows, columns]).unwrap();
    let halves = [
        span.slice(span.len() / 2, span.len() / 2).unwrap(),
        span.slice(0, span.len() / 2).unwrap(),
    ];
    vec![
        ("dense", one_file(whole.clone())),
        ("copied", vec![vec![Segment::Copied(span.clone())]]),
        (
            "chained",
            vec![vec![Segment::Copied(Span::chain(halves.into()))]],
        ),
        ("cast", one_file(whole.cast(DType::BF16).unwrap())),
        ("columns", column_cuts(&whole, 4)),
        ("transposed", one_file(whole.permute(vec![1, 0]).unwrap())),
        (
            "half of the rows",
            one_file(whole.narrow(0, rows / 2..rows).unwrap()),
        ),
        (
            "half of the columns",
            one_file(whole.narrow(1, 1..columns / 2 + 1).unwrap()),
        ),
    ]
}

#[test]
fn any_flipped_bit_is_found_and_no_byte_is_read_again_for_it() {
    let notes = Notes::default();
    // Shapes and blocks by which a source is read in runs, by rows, and through a mapping.
    for (seed, (rows, columns, block_size)) in (0..).zip([
        (6, 8, 12),
        (10, 12, 100),
        (8, 4096, 1024),
        (32, 4096, 1 << 20),
    ]) {
        let mut random = Rng::with_seed(seed);
        let mut bytes = vec![0; (rows * columns * 4) as usize];
        random.fill(&mut bytes);
        let crc32 = crc32fast::hash(&bytes);
        for (threads, is_remote) in [(1, false), (3, false), (3, true)] {
            let executor = executor(threads, block_size, &notes);
            let sound = File::new("sound.pt", bytes.clone(), is_remote);
            let bare = accesses(&Span::new(sound.clone()), rows, columns);
            for ((access, checked), (_, bare)) in accesses(&covered(&sound, crc32), rows, columns)
                .into_iter()
                .zip(bare)
            {
                executor.write(&plan(bare), &Nowhere).unwrap();
                let without_checks = sound.bytes_read.swap(0, Relaxed);
                let checked = plan(checked);
                executor.write(&checked, &Nowhere).unwrap();
                let extra = sound.bytes_read.swap(0, Relaxed) - without_checks;
                let left_out = if access.starts_with("half") {
                    sound.size() / 2
                } else {
                    0
                };
                assert!(
                    extra <= left_out,
                    "{access}, seed {seed}: {extra} more bytes"
                );
                assert!(
                    checked.files.iter().all(|file| file.bytes_unchecked == 0),
                    "{access}"
                );
            }
            let mut flipped = bytes.clone();
            flipped[random.usize(..bytes.len())] ^= 1 << random.u8(..8);
            let damaged = covered(&File::new("damaged.pt", flipped, is_remote), crc32);
            for (access, files) in accesses(&damaged, rows, columns) {
                let error = executor.write(&plan(files), &Nowhere).expect_err(access);
                assert!(
                    matches!(error.root_cause(), Error::Damaged { file, .. } if file == "damaged.pt"),
                    "{error}"
                );
            }
        }
    }
}

/// 100 bytes that fail their checksum.
fn damaged() -> (Arc<File>, Tensor) {
    let file = File::new("damaged.pt", vec![1; 100], false);
    let tensor = Tensor::stored(covered(&file, 7), DType::U8, vec![100]).unwrap();
    (file, tensor)
}

#[test]
fn under_half_of_a_record_is_read_alone_and_counted_as_unchecked() {
    let (file, tensor) = damaged();
    let plan = plan(one_file(tensor.narrow(0, 0..49).unwrap()));
    executor(2, 16, &Notes::default())
        .write(&plan, &Nowhere)
        .unwrap();
    assert_eq!(
        (plan.files[0].bytes_unchecked, file.bytes_read.load(Relaxed)),
        (49, 49)
    );
}

#[test]
fn a_checksum_holds_before_the_first_batch_that_reads_from_under_it() {
    let (_, tensor) = damaged();
    let quarters =
        (0..4).flat_map(|index| one_file(tensor.narrow(0, index * 25..index * 25 + 25).unwrap()));
    let batches = plan(quarters.collect()).into_batches(1);
    assert_eq!(batches.len(), 4);
    assert!(
        executor(2, 16, &Notes::default())
            .write(&batches[0], &Nowhere)
            .is_err()
    );
}

#[test]
fn reads_into_memory_count_together_and_damage_can_be_allowed() {
    let (_, tensor) = damaged();
    let [a, b] = [0..30, 30..60].map(|range| tensor.narrow(0, range).unwrap());
    let strict = executor(2, 16, &Notes::default());
    strict.read_into(&a, &mut [0; 30]).unwrap();
    assert!(
        strict
            .read_each_into(vec![("a", &a, &mut [0; 30]), ("b", &b, &mut [0; 30])])
            .is_err()
    );
    let error = strict
        .read_each_into(vec![("w", &tensor, &mut [0; 100])])
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with("tensor w: damaged.pt") && error.ends_with("`allow = damaged`"),
        "{error}"
    );
    assert!(reslice_exec::read_checked(&tensor).is_err());

    let notes = Notes::default().allowing(&[Allow::Damaged]);
    let mut buffer = [0; 100];
    executor(2, 16, &notes)
        .read_into(&tensor, &mut buffer)
        .unwrap();
    assert_eq!((buffer, notes.warnings().len()), ([1; 100], 1));
}

const SHAPE: [u64; 2] = [16, 64];
const BYTES: u64 = 16 * 64 * 4;

struct Holders(Vec<Arc<File>>);

impl Replicas for Holders {
    fn ranks(&self) -> Vec<Rank> {
        (0..self.0.len() as Rank).collect()
    }

    fn load(&self, rank: Rank) -> Result<Option<Tensor>> {
        Tensor::stored(
            Span::new(self.0[rank as usize].clone()),
            DType::F32,
            SHAPE.into(),
        )
        .map(Some)
    }

    fn absent(&self) -> Error {
        Error::incomplete("absent")
    }
}

/// Four ranks' files, of which that of `odd` differs in a bit that a cast to bf16 drops.
fn replicated(odd: Option<usize>) -> (Vec<Arc<File>>, Tensor) {
    let file = |rank| {
        let mut bytes = vec![0x40; BYTES as usize];
        bytes[400] ^= u8::from(odd == Some(rank));
        File::new(format!("rank_{rank}"), bytes, true)
    };
    let files: Vec<_> = (0..4).map(file).collect();
    (
        files.clone(),
        Tensor::any_replica(DType::F32, SHAPE.into(), Holders(files)).unwrap(),
    )
}

fn bytes_read(files: &[Arc<File>]) -> Vec<u64> {
    files
        .iter()
        .map(|file| file.bytes_read.swap(0, Relaxed))
        .collect()
}

#[test]
fn comparing_replicas_at_most_doubles_the_reads() {
    let (files, tensor) = replicated(None);
    let executor = executor(2, 1024, &Notes::default());
    executor
        .write(&plan(one_file(tensor.cast(DType::BF16).unwrap())), &Nowhere)
        .unwrap();
    assert_eq!(bytes_read(&files), [BYTES, BYTES, 0, 0]);

    // The column cuts of one replica share their reads.
    let cuts = column_cuts(&tensor, 4)
        .into_iter()
        .map(|segments| OutputFile::new("cut", segments).of_rank(0));
    executor
        .write(
            &Plan::new(cuts.collect(), &AtomicBool::new(false)).unwrap(),
            &Nowhere,
        )
        .unwrap();
    assert_eq!(bytes_read(&files), [BYTES, BYTES, 0, 0]);

    let alone = OutputFile::new("alone", one_file(tensor).concat()).of_rank(2);
    executor
        .write(
            &Plan::from_needed_ranks(vec![alone], &AtomicBool::new(false)).unwrap(),
            &Nowhere,
        )
        .unwrap();
    assert_eq!(bytes_read(&files), [0, 0, BYTES, 0]);
}

#[test]
fn successive_tensors_are_compared_with_each_other_holder() {
    for (odd, name) in [(0, "a"), (1, "a"), (2, "b"), (3, "c")] {
        let tensor = replicated(Some(odd)).1.cast(DType::BF16).unwrap();
        let plan = plan(vec![
            ["a", "b", "c"]
                .map(|name| Segment::tensor(name, tensor.clone()))
                .into(),
        ]);
        assert_eq!(Vec::from_iter(&plan.files[0].ranks), [&0]);
        let error = executor(2, 1 << 20, &Notes::default())
            .write(&plan, &Nowhere)
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with(&format!("tensor {name}: "))
                && error.contains(&format!("rank_{odd}")),
            "{error}"
        );
    }
}

#[test]
fn allowing_damage_takes_the_first_copy_but_gets_past_no_unknown_cut() {
    let copies = [1, 2]
        .map(|byte| Tensor::stored(Span::memory("copy", [byte]), DType::U8, vec![1]).unwrap());
    let notes = Notes::default().allowing(&[Allow::Damaged]);
    let executor = executor(1, 16, &notes);
    let mut buffer = [0];
    executor
        .read_into(
            &Tensor::matching(copies.to_vec(), "they differ").unwrap(),
            &mut buffer,
        )
        .unwrap();
    assert_eq!((buffer, notes.warnings().len()), ([1], 1));
    let unknown = Tensor::matching(copies.into(), Complaint::unknown_cut("no rule")).unwrap();
    assert!(matches!(
        executor.read_into(&unknown, &mut buffer),
        Err(Error::UnknownCut(_))
    ));
}
