//! One test for each rule of the header, and what is written against the safetensors library.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;

use reslice_core::{DType, Segment, Span, Tensor};
use reslice_safetensors::{Header, describe};

fn file(json: &str, data_len: usize) -> Span {
    Span::memory(
        "m.safetensors",
        [
            &(json.len() as u64).to_le_bytes(),
            json.as_bytes(),
            &vec![0; data_len],
        ]
        .concat(),
    )
}

fn entry(name: &str, dtype: &str, shape: &str, begin: u64, end: u64) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{begin},{end}]}}"#)
}

fn zero_filled(segments: Vec<Segment>) -> Vec<u8> {
    let bytes = |segment| {
        if let Segment::Literal(bytes) = segment {
            bytes
        } else {
            vec![0; segment.byte_len() as usize]
        }
    };
    segments.into_iter().flat_map(bytes).collect()
}

#[test]
fn each_broken_rule_is_named() {
    let a = entry("a", "F32", "[1]", 0, 4);
    for (entries, data_len, complaint) in [
        (a.clone(), 3, "cut short"),
        (a.clone(), 5, "1 bytes follow"),
        (
            format!("{a},{}", entry("b", "F32", "[1]", 8, 12)),
            12,
            "must start at 4",
        ),
        (
            format!("{a},{}", entry("b", "F32", "[1]", 0, 4)),
            4,
            "must start at 4",
        ),
        (
            format!("{a},{}", entry("a", "F32", "[1]", 4, 8)),
            8,
            "twice",
        ),
        (entry("a", "F32", "[2]", 0, 4), 4, "takes 8 bytes"),
        (
            entry("a", "F32", "[4294967296,4294967296]", 0, 0),
            0,
            "over the limit",
        ),
        (entry("a", "F33", "[1]", 0, 4), 4, "tensor a"),
        (entry("a", "F32", "[1]", 0, u64::MAX), 4, "cut short"),
        (r#""__metadata__":{"a":1}"#.into(), 0, "not valid"),
    ] {
        let error = Header::open(file(&format!("{{{entries}}}"), data_len))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(complaint) && error.contains("m.safetensors"),
            "{entries}: {error}"
        );
    }
}

#[test]
fn other_bytes_may_follow_an_embedded_blob() {
    let json = format!("{{{}}}", entry("a", "U8", "[2]", 0, 2));
    assert_eq!(
        Header::open_embedded(file(&json, 9)).unwrap().byte_len,
        8 + json.len() as u64 + 2
    );
}

#[test]
fn rows_of_split_bytes_are_refused_only_if_selected() {
    let json = format!(
        "{{{},{}}}",
        entry("a", "F6_E2M3", "[4]", 0, 3),
        entry("b", "F4", "[2,3]", 3, 6)
    );
    assert!(
        Header::open(file(&json, 6))
            .unwrap()
            .tensors
            .iter()
            .all(|(_, tensor)| tensor.refusal().is_some())
    );
}

#[test]
fn every_dtype_comes_back_aligned_and_the_library_agrees() {
    let dtypes = DType::ALL
        .iter()
        .filter(|dtype| !matches!(dtype, DType::C32 | DType::C128 | DType::Q8_0));
    let tensors: BTreeMap<_, _> = dtypes
        .map(|&dtype| (dtype.name(), Tensor::zeros(dtype, vec![3]).unwrap()))
        .collect();
    let metadata = BTreeMap::from([
        ("note".into(), "kept".into()),
        ("int8".into(), "Int4".into()),
    ]);
    let bytes = zero_filled(describe(tensors.clone(), &metadata).unwrap());

    let (header_len, theirs) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!(theirs.info("float4_e2m1fn_x2").unwrap().shape, [6]);
    let ours = Header::open(Span::memory("m", bytes)).unwrap();
    assert_eq!(Vec::from_iter(ours.metadata.keys()), ["format", "note"]);
    assert_eq!(ours.tensors.len(), tensors.len());
    for (name, tensor) in ours.tensors {
        assert_eq!(
            (tensor.dtype().name(), tensor.shape()),
            (name.as_str(), &[3][..])
        );
        assert_eq!(
            (8 + header_len + theirs.info(&name).unwrap().data_offsets.0) as u64
                % tensor.dtype().size(),
            0
        );
    }
}

#[test]
fn what_the_format_cannot_hold_is_refused_by_name() {
    for (name, dtype) in [("wide", DType::C128), ("__metadata__", DType::U8)] {
        let error = describe(
            [(name, Tensor::zeros(dtype, vec![1]).unwrap())],
            &BTreeMap::new(),
        )
        .unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
}
