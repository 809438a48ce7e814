//! The framing against prost's own, files that are damaged, and strategies there and back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use prost::Message;
use reslice_core::{DType, Op, Segment, Span, Tensor};
use reslice_layout::{Layout, Listing, Strategy};
use reslice_store::Source;

use self::proto::{Checkpoint, MapTensorProto, TensorProto, Value};
use crate::{Index, Options, StrategyFile, describe};

#[allow(unreachable_pub, reason = "generated")]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/checkpoint.rs"));
}

fn value(name: &str, dims: &[i64], tensor_type: &str, content: &[u8]) -> Value {
    let tensor = TensorProto {
        dims: dims.into(),
        tensor_type: tensor_type.into(),
        tensor_content: content.into(),
    };
    Value {
        tag: name.into(),
        tensor: Some(tensor),
        maptensor: None,
    }
}

fn encode(value: Vec<Value>) -> Vec<u8> {
    Checkpoint { value }.encode_to_vec()
}

fn open(bytes: impl Into<Vec<u8>>) -> reslice_core::Result<Index> {
    Index::open(&Span::memory("net.ckpt", bytes.into()))
}

fn content(tensor: &Tensor) -> Vec<u8> {
    let Op::Stored(stored) = tensor.op() else {
        panic!("{tensor} is not stored")
    };
    stored.span.read_all().unwrap()
}

#[test]
fn slices_scalars_strings_and_tables_are_indexed() {
    let table = Value {
        tag: "table".into(),
        tensor: None,
        maptensor: Some(MapTensorProto::default()),
    };
    let index = open(encode(vec![
        value("sliced", &[2, 1], "Int16", &[1]),
        value("sliced", &[2, 1], "Int16", &[2, 3, 4]),
        value("old scalar", &[0], "Int8", &[5]),
        value("empty", &[0], "Int8", &[]),
        table.clone(),
        table,
        value("note", &[0], "str", b"\x43\x67\0\0\0\0\0\0"),
    ]))
    .unwrap();
    let shapes: Vec<_> = index
        .tensors
        .iter()
        .map(|(_, tensor)| tensor.shape())
        .collect();
    assert_eq!(shapes, [&[2, 1][..], &[], &[0], &[]]);
    assert_eq!(content(&index.tensors[0].1), [1, 2, 3, 4]);
    assert!(
        index.tensors[3]
            .1
            .refusal()
            .unwrap()
            .to_string()
            .contains("MapParameter")
    );
    assert_eq!(index.texts, [("note".into(), "权".into())]);
}

#[test]
fn packed_dims_and_fields_in_another_order_are_read() {
    let index =
        open(b"\x0a\x13\x12\x0e\x1a\x02\x07\x09\x12\x04Int8\x0a\x02\x01\x02\x0a\x01w").unwrap();
    assert_eq!(
        (index.tensors[0].0.as_str(), index.tensors[0].1.shape()),
        ("w", &[1, 2][..])
    );
}

#[test]
fn a_tensor_that_ends_like_a_trailer_is_not_one() {
    let trailer = b"crc_num\0\0\0\0\0\0\0\0\x01\x02";
    let file = encode(vec![value("w", &[17], "UInt8", trailer)]);
    assert!(open(file.clone()).unwrap().checksum.is_none());
    let checksum = open([&file[..], trailer].concat())
        .unwrap()
        .checksum
        .unwrap();
    assert_eq!(
        (checksum.crc32, checksum.span.len()),
        (258, file.len() as u64)
    );
}

#[test]
fn the_trailer_does_not_sum_hash_tables() {
    let table = encode(vec![Value {
        tag: "table".into(),
        tensor: None,
        maptensor: Some(MapTensorProto::default()),
    }]);
    let [a, b] = ["a", "b"].map(|name| encode(vec![value(name, &[1], "UInt8", &[7])]));
    let index = open([&a[..], &table, &b, b"crc_num\0\0\0\0\0\0\0\0\0\0"].concat()).unwrap();
    assert_eq!(
        index.checksum.unwrap().span.read_all().unwrap(),
        [a, b].concat()
    );
}

#[test]
fn damage_is_named() {
    let a = value("a", &[2], "Int8", &[1, 2]);
    let b = value("b", &[], "Int8", &[1]);
    let whole = encode(vec![a.clone()]);
    for (file, words) in [
        (whole[..whole.len() - 1].to_vec(), "cut short in tensor a"),
        (
            encode(vec![value("a", &[3], "Int8", &[1, 2])]),
            "tensor a has 2 bytes, but int8 [3] takes 3",
        ),
        (
            encode(vec![value("a", &[-1, -1], "Int8", &[1])]),
            "takes more",
        ),
        (
            encode(vec![value("a", &[1; 65], "Int8", &[1])]),
            "more than 64 dimensions",
        ),
        (
            encode(vec![a.clone(), value("a", &[4], "Int8", &[1, 2])]),
            "slices of tensor a differ",
        ),
        (encode(vec![a.clone(), b, a]), "two tensors named a"),
        ([whole, vec![0; 40]].concat(), "starts no protobuf field"),
        (b"\xD9\x5E\x3A\x7F".to_vec(), "encrypted with AES-CBC"),
        (Vec::new(), "empty"),
    ] {
        let error = open(file).unwrap_err().to_string();
        assert!(
            error.contains("net.ckpt") && error.contains(words),
            "{error} lacks {words}"
        );
    }
}

/// Records of 512 MiB whose content is not there to be read.
struct Sparse {
    head: Vec<u8>,
    reads: AtomicU64,
}

impl Sparse {
    const SLICES: u64 = 10;

    fn record_len(&self) -> u64 {
        self.head.len() as u64 + crate::SLICE_LIMIT
    }
}

impl Source for Sparse {
    fn name(&self) -> &str {
        "large.ckpt"
    }

    fn size(&self) -> u64 {
        Self::SLICES * self.record_len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> reslice_store::Result<()> {
        assert!(offset.is_multiple_of(self.record_len()) && buffer.len() <= 4096);
        self.reads.fetch_add(1, Ordering::Relaxed);
        buffer[..self.head.len()].copy_from_slice(&self.head);
        Ok(())
    }
}

#[test]
fn a_tensor_of_5_gib_is_written_in_slices_and_indexed_with_one_read_of_each() {
    let tensor = Tensor::zeros(DType::F32, vec![5 << 10, 1 << 18]).unwrap();
    let segments = describe([("w", &tensor)], &Options::default()).unwrap();
    assert_eq!(segments.len() as u64, 2 * Sparse::SLICES);
    let Segment::Literal(head) = &segments[0] else {
        panic!("a record starts with its head")
    };
    let file = Arc::new(Sparse {
        head: head.clone(),
        reads: AtomicU64::new(0),
    });
    assert_eq!(
        Index::open(&Span::new(file.clone())).unwrap().tensors[0]
            .1
            .shape(),
        tensor.shape()
    );
    assert_eq!(file.reads.load(Ordering::Relaxed), Sparse::SLICES);
}

#[test]
fn records_are_described_as_prost_encodes_them() {
    let tensor = Tensor::zeros(DType::BF16, vec![2, 100]).unwrap();
    let options = Options {
        texts: vec![("note".into(), "a".into())],
        slice_len: 151,
        crc: false,
    };
    let bytes = |segment: &Segment| match segment {
        Segment::Literal(bytes) => bytes.clone(),
        zeros => vec![0; zeros.byte_len() as usize],
    };
    let written: Vec<u8> = describe([("w", &tensor)], &options)
        .unwrap()
        .iter()
        .flat_map(bytes)
        .collect();
    let slice = |len| value("w", &[2, 100], "BFloat16", &vec![0; len]);
    assert_eq!(
        written,
        encode(vec![
            slice(150),
            slice(150),
            slice(100),
            value("note", &[0], "str", b"a\0\0\0")
        ])
    );
}

fn strategy(listings: &[(u32, &str, &Layout)]) -> Strategy {
    let listing = |&(stage, name, layout): &(u32, &str, &Layout)| Listing {
        stage,
        name: name.into(),
        layout: layout.clone(),
        shape: None,
    };
    Strategy::new(listings.iter().map(listing)).unwrap()
}

fn layouts(strategy: &Strategy) -> Vec<(String, u32, Arc<Layout>)> {
    let placed = strategy
        .tensors()
        .iter()
        .flat_map(|listed| listed.layouts.iter().map(|placed| (&listed.name, placed)));
    placed
        .map(|(name, (stage, layout))| (name.clone(), *stage, layout.clone()))
        .collect()
}

#[test]
fn strategies_come_back_as_they_were_written() {
    let rows = Layout::new(&[2, 2], &[vec![0], vec![]]).unwrap();
    let sharded = rows.clone().with_optimizer_shards(2).unwrap();
    let uneven = rows.clone().with_row_counts(&[1, 3]).unwrap();
    let flat = strategy(&[(1, "a-b", &rows), (0, "a-b", &sharded), (0, "权", &uneven)]);
    let json = format!(
        "\u{FEFF}\r\n{}",
        StrategyFile::new(&flat).to_json().unwrap()
    );
    assert_eq!(
        layouts(
            &StrategyFile::parse("s", json.as_bytes())
                .unwrap()
                .strategy()
                .unwrap()
        ),
        layouts(&flat)
    );

    let two_axes = Layout::new(&[2, 2], &[vec![0, 1]]).unwrap();
    let nested = strategy(&[
        (0, "1-a", &two_axes),
        (0, "2-b", &rows.with_fields(3).unwrap()),
    ]);
    let file = StrategyFile::new(&nested);
    assert_eq!(
        layouts(
            &StrategyFile::parse("s", &file.to_protobuf())
                .unwrap()
                .strategy()
                .unwrap()
        ),
        layouts(&nested)
    );
    assert!(
        file.to_json()
            .unwrap_err()
            .to_string()
            .contains("tensor 1-a: several axes")
    );
}

#[test]
fn files_of_one_stage_must_agree() {
    let file = |map: &[Vec<usize>]| {
        Ok(StrategyFile::new(&strategy(&[(
            0,
            "w",
            &Layout::new(&[2], map).unwrap(),
        )])))
    };
    assert!(StrategyFile::merge("s", [file(&[vec![0]]), file(&[vec![0]])]).is_ok());
    let error = StrategyFile::merge("s", [file(&[vec![0]]), file(&[vec![]])]).unwrap_err();
    assert!(error.to_string().contains("cut it differently"));
}

#[test]
fn changed_bytes_give_an_error_or_a_result_that_fits_the_file() {
    let checkpoint = encode(vec![
        value("a", &[2, 3], "Int16", &[7; 12]),
        value("note", &[0], "str", b"a\0\0\0"),
    ]);
    let layout = Layout::new(&[2, 2], &[vec![0], vec![]])
        .unwrap()
        .with_optimizer_shards(2)
        .unwrap();
    let strategy = StrategyFile::new(&strategy(&[(1, "w", &layout)])).to_protobuf();
    let mut random = fastrand::Rng::with_seed(3);
    let mut changed = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        for _ in 0..random.usize(1..4) {
            let place = random.usize(..bytes.len());
            bytes[place] = random.u8(..);
        }
        bytes
    };
    for _ in 0..5000 {
        for (_, tensor) in open(changed(&checkpoint))
            .map(|index| index.tensors)
            .unwrap_or_default()
        {
            assert!(
                tensor.refusal().is_some() || content(&tensor).len() as u64 == tensor.byte_len()
            );
        }
        if let Ok(parsed) =
            StrategyFile::parse("s", &changed(&strategy)).and_then(|file| file.strategy())
        {
            assert!(
                parsed
                    .holders_for(None, 0)
                    .unwrap()
                    .concat()
                    .iter()
                    .all(|&rank| rank < parsed.world_size())
            );
        }
    }
}
