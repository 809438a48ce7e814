//! What the corpus cannot show: how much is read, files past 4 GiB, graphs that are written again, and limits.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use reslice_core::{DType, Error, Op, Segment, Span, Tensor, Value};
use reslice_store::Source;
use reslice_torch_zip::{
    Archive, MAX_NESTING, describe, named_tensors, storage_view, tensor_of, tensor_value,
};

fn fixture(path: &str) -> Value {
    let bytes = std::fs::read(format!(
        "{}/../../tests/corpus/torch/{path}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap();
    Archive::open(Span::memory(path, bytes)).unwrap().root()
}

fn stored(tensor: &Tensor) -> Span {
    let Op::Stored(stored) = tensor.op() else {
        panic!("{tensor} is not stored: {:?}", tensor.refusal())
    };
    stored.span.clone()
}

fn counting(len: u64) -> Value {
    let bytes: Vec<u8> = (0..len).map(|at| at as u8).collect();
    tensor_value(Tensor::stored(Span::memory("memory", bytes), DType::U8, vec![len]).unwrap())
}

fn zeros(len: u64) -> Value {
    tensor_value(Tensor::zeros(DType::U8, vec![len]).unwrap())
}

/// Any number of zeros.
struct Blank(u64);

impl Source for Blank {
    fn name(&self) -> &str {
        "blank"
    }

    fn size(&self) -> u64 {
        self.0
    }

    fn read_at(&self, _: u64, buffer: &mut [u8]) -> reslice_store::Result<()> {
        buffer.fill(0);
        Ok(())
    }
}

/// The file of `root`, whose tensors must be dense or zeros. Their CRCs are left out.
fn written(root: &Value) -> Span {
    let span = |segment: Segment| match &segment {
        Segment::Literal(bytes) => Span::memory("written.pt", bytes.clone()),
        Segment::Tensor { tensor, .. } if !matches!(tensor.op(), Op::Zeros) => stored(tensor),
        _ => Span::new(Arc::new(Blank(segment.byte_len()))),
    };
    Span::chain(describe(root).unwrap().into_iter().map(span).collect())
}

struct Remote(Span, AtomicUsize);

impl Source for Remote {
    fn name(&self) -> &str {
        "remote.pt"
    }

    fn size(&self) -> u64 {
        self.0.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> reslice_store::Result<()> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.read_at(offset, buffer)
    }

    fn is_remote(&self) -> bool {
        true
    }
}

#[test]
fn opening_reads_the_ends_and_a_record_its_header_once() {
    for (len, to_open, to_use) in [(10, 1, 2), (100_000, 2, 3)] {
        let remote = Arc::new(Remote(
            written(&Value::list((0..100).map(|_| zeros(len)))),
            0.into(),
        ));
        let tensors =
            named_tensors(&Archive::open(Span::new(remote.clone())).unwrap().root()).unwrap();
        assert_eq!(
            (tensors.len(), remote.1.swap(0, Ordering::Relaxed)),
            (100, to_open)
        );
        (0..2).for_each(|_| drop(stored(&tensors[50].tensor).read_all().unwrap()));
        assert_eq!(remote.1.load(Ordering::Relaxed), to_use);
    }
}

/// A remote file of a thousand small tensors, all of their records as one span, and the bytes that those hold.
fn small_records(damage: impl Fn(&mut [u8])) -> (Arc<Remote>, Span, Vec<u8>) {
    let lens = (0..1000).map(|index| index * 7 % 2000);
    let root = Value::list(lens.clone().map(counting));
    let mut file = written(&root).read_all().unwrap();
    damage(&mut file);
    let remote = Arc::new(Remote(Span::memory("file", file), 0.into()));
    let root = Archive::open(Span::new(remote.clone())).unwrap().root();
    let one = stored(&named_tensors(&root).unwrap()[1].tensor);
    let bytes = lens.flat_map(|len| (0..len).map(|at| at as u8)).collect();
    (remote, Span::new(one.source().clone()), bytes)
}

#[test]
fn neighbouring_records_are_read_together() {
    let (remote, records, expected) = small_records(|_| {});
    remote.1.store(0, Ordering::Relaxed);
    assert!(records.read_all().unwrap() == expected);
    assert!(remote.1.load(Ordering::Relaxed) < 20);

    let (_, records, _) = small_records(|_| {});
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..200 {
        let start = random.usize(..expected.len());
        let end = expected.len().min(start + random.usize(..20_000));
        let part = records.slice(start as u64, (end - start) as u64).unwrap();
        assert!(part.read_all().unwrap() == expected[start..end]);
    }
}

#[test]
fn a_damaged_header_among_joined_records_is_found() {
    let (_, records, _) = small_records(|file| {
        let name = b"archive/data/500";
        let at = file.windows(name.len()).position(|it| it == name).unwrap();
        file[at - 30] = b'X';
    });
    let error = records.read_all().unwrap_err().to_string();
    assert!(
        error.contains("the header of the record at byte"),
        "{error}"
    );
}

#[test]
fn an_archive_among_others_is_read_alone() {
    let first = written(&counting(5));
    let second = written(&counting(7));
    let file = Span::chain(vec![first.clone(), second.clone(), first.clone()]);
    let root = Archive::open(file.slice(first.len(), second.len()).unwrap())
        .unwrap()
        .root();
    assert_eq!(
        stored(&tensor_of(&root).unwrap()).read_all().unwrap(),
        [0, 1, 2, 3, 4, 5, 6]
    );
}

#[test]
fn sizes_and_offsets_cross_4_gib() {
    for len in [0xffff_f000, 0xffff_fffe, 0xffff_ffff, 5 << 30] {
        let root = Archive::open(written(&Value::list([zeros(len), counting(3)])))
            .unwrap()
            .root();
        let tensors = named_tensors(&root).unwrap();
        assert_eq!(stored(&tensors[0].tensor).len(), len);
        assert_eq!(stored(&tensors[1].tensor).read_all().unwrap(), [0, 1, 2]);
    }
}

#[test]
fn data_is_aligned_and_tied_tensors_share_a_record() {
    let tied = tensor_of(&counting(3)).unwrap();
    let root = Value::list([tensor_value(tied.clone()), counting(3), tensor_value(tied)]);
    let mut offset = 0;
    for segment in describe(&root).unwrap() {
        assert!(offset % 64 == 0 || !matches!(segment, Segment::Tensor { .. }));
        offset += segment.byte_len();
    }
    let read = named_tensors(&Archive::open(written(&root)).unwrap().root()).unwrap();
    let keys: Vec<_> = read
        .iter()
        .map(|named| storage_view(&named.value).unwrap().key)
        .collect();
    assert_eq!(keys, ["0", "1", "0"]);
    assert!(read[0].tensor.same(&read[2].tensor) && !read[0].tensor.same(&read[1].tensor));
}

#[test]
fn a_kept_view_takes_only_its_own_elements() {
    let views = named_tensors(&fixture("views/input/model.pt")).unwrap();
    assert!(
        views
            .iter()
            .any(|named| storage_view(&named.value).unwrap().offset > 0)
    );
    for named in views {
        let segments = describe(&named.value).unwrap();
        let data = segments
            .iter()
            .filter(|segment| matches!(segment, Segment::Tensor { .. }));
        assert_eq!(
            data.map(Segment::byte_len).sum::<u64>(),
            named.tensor.byte_len()
        );
    }
}

#[test]
fn graphs_of_several_files_are_written_as_one() {
    let files = [
        "parameters/input/model.pt",
        "whole-module/input/legacy.pt",
        "unsupported/input/quantized.pt",
    ];
    let root = Value::list(files.map(fixture));
    let contents = |root: &Value| -> Vec<_> {
        let bytes = |tensor: &Tensor| {
            tensor
                .refusal()
                .is_none()
                .then(|| stored(tensor).read_all().unwrap())
        };
        let tensors = named_tensors(root).unwrap();
        tensors
            .iter()
            .map(|it| (it.name(), it.tensor.to_string(), bytes(&it.tensor)))
            .collect()
    };
    assert!(contents(&root).len() > 10);
    assert_eq!(
        contents(&Archive::open(written(&root)).unwrap().root()),
        contents(&root)
    );
}

#[test]
fn a_bare_pickle_reads_against_a_raw_storage() {
    let file = written(&counting(3)).read_all().unwrap();
    let tensor = |storage: &'static [u8]| {
        tensor_of(
            &Archive::from_parts(&file[64..], Span::memory("raw", storage))
                .unwrap()
                .root(),
        )
        .unwrap()
    };
    assert_eq!(stored(&tensor(b"abc")).read_all().unwrap(), b"abc");
    assert!(
        tensor(b"ab")
            .refusal()
            .unwrap()
            .to_string()
            .contains("has 2 bytes, but 3")
    );
}

#[test]
fn the_walk_is_bounded() {
    let doubled = |leaf| (0..100).fold(leaf, |inner: Value, _| Value::list([inner.clone(), inner]));
    let nested = |leaf, depth| (0..depth).fold(leaf, |inner, _| Value::list([inner]));
    assert!(matches!(
        named_tensors(&doubled(zeros(1))),
        Err(Error::Limit(_))
    ));
    assert!(matches!(
        named_tensors(&nested(zeros(1), MAX_NESTING + 1)),
        Err(Error::Limit(_))
    ));
    // Parts that hold no tensor cost their size, whatever their shape.
    let beside = Value::list([
        doubled(Value::none()),
        nested(Value::none(), 10_000),
        nested(zeros(1), 2),
    ]);
    assert_eq!(
        named_tensors(&beside)
            .unwrap()
            .iter()
            .map(|named| named.name())
            .collect::<Vec<_>>(),
        ["2.0.0"]
    );
}

#[test]
fn no_path_goes_round_a_cycle() {
    // a = [b, TENSOR]; b = [a]; the root is [a, b].
    let (ring, _) = reslice_pickle::parse(b"](]q\x00(]q\x01h\x00aX\x01\0\0\0Teh\x01e.").unwrap();
    let tensor = Value::reduce(
        Value::new_global("torch._utils", "_rebuild_meta_tensor_no_storage"),
        [],
    );
    let bytes = reslice_pickle::write(&ring, &mut |value| {
        value
            .as_str()
            .filter(|it| *it == "T")
            .map(|_| tensor.clone())
    });
    let names = named_tensors(&reslice_pickle::parse(&bytes.unwrap()).unwrap().0).unwrap();
    assert_eq!(
        names.iter().map(|named| named.name()).collect::<Vec<_>>(),
        ["0.1", "1.0.1"]
    );
}
