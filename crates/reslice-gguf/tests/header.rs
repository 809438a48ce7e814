//! Headers as the format spells them, and what is refused.
#![allow(clippy::unwrap_used)]

use reslice_core::{DType, Result, Segment, Span, Tensor};
use reslice_gguf::{Array, Header, MAX_ENTRIES, Value, describe};

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A file with one key, whose `tensors` each have a name, lengths as stored, a type and an offset.
fn by_hand(tensors: &[(&str, &[u64], u32, u64)], data_bytes: usize) -> Vec<u8> {
    let mut file = b"GGUF\x03\0\0\0".to_vec();
    file.extend((tensors.len() as u64).to_le_bytes());
    file.extend(1u64.to_le_bytes());
    file.extend(string("count"));
    file.extend([4, 0, 0, 0, 7, 0, 0, 0]);
    for (name, lengths, tensor_type, offset) in tensors {
        file.extend(string(name));
        file.extend((lengths.len() as u32).to_le_bytes());
        file.extend(lengths.iter().flat_map(|length| length.to_le_bytes()));
        file.extend(tensor_type.to_le_bytes());
        file.extend(offset.to_le_bytes());
    }
    file.resize(file.len().next_multiple_of(32) + data_bytes, 0);
    file
}

fn with_zeros(segments: Vec<Segment>) -> Vec<u8> {
    let bytes = |segment: Segment| match segment {
        Segment::Literal(bytes) => bytes,
        other => vec![0; other.byte_len() as usize],
    };
    segments.into_iter().flat_map(bytes).collect()
}

fn open(file: Vec<u8>) -> Result<Header> {
    Header::open(Span::memory("m.gguf", file))
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) {
    let error = result.err().expect(words).to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn lengths_are_reversed_and_count_values_and_each_tensor_is_padded() {
    let tensors = [
        ("a", Tensor::zeros(DType::BF16, vec![2, 3]).unwrap()),
        ("b", Tensor::zeros(DType::Q8_0, vec![5, 2]).unwrap()),
    ];
    let written = describe(&[("count".into(), Value::U32(7))], tensors).unwrap();
    let expected = by_hand(&[("a", &[3, 2], 30, 0), ("b", &[64, 5], 8, 32)], 32 + 352);
    assert_eq!(with_zeros(written), expected);

    let quantized = &open(expected).unwrap().tensors[1];
    assert_eq!(quantized.shape, [5, 64]);
    assert_eq!(quantized.tensor.shape(), [5, 2]);
}

#[test]
fn every_kind_of_value_comes_back() {
    let values = [
        Value::U8(1),
        Value::I16(-2),
        Value::F32(0.5),
        Value::U64(1 << 40),
        Value::Bool(true),
        Value::from("é"),
        Value::Array(Array::of_i32([-1, 3])),
        // Longer than the first read.
        Value::Array(Array::of_strings((0..20_000).map(|id| id.to_string()))),
    ];
    let keys: Vec<_> = ('a'..).map(String::from).zip(values).collect();
    let written = describe::<&str>(&keys, []).unwrap();
    assert_eq!(open(with_zeros(written)).unwrap().keys, keys);
}

#[test]
fn another_quantized_type_is_listed_and_refused_by_name() {
    let file = by_hand(&[("a", &[256, 2], 12, 0), ("b", &[1], 0, 288)], 292);
    let header = open(file).unwrap();
    let listed = &header.tensors[0];
    assert_eq!((listed.tensor_type.name, listed.byte_len), ("q4_k", 288));
    assert!(
        listed
            .tensor
            .refusal()
            .unwrap()
            .to_string()
            .contains("q4_k")
    );
    assert!(header.tensors[1].tensor.refusal().is_none());
}

#[test]
fn unsound_files_are_refused() {
    let one = |lengths, tensor_type| open(by_hand(&[("a", lengths, tensor_type, 0)], 64));
    assert_fails(one(&[33], 8), "no q8_0 tensor has the shape [33]");
    assert_fails(one(&[1 << 40, 1 << 40], 0), "has the shape");
    assert_fails(one(&[1; 5], 0), "5 dimensions");
    assert_fails(one(&[1], 999), "type 999");
    let two = |name, offset| open(by_hand(&[("a", &[9], 0, 0), (name, &[1], 0, offset)], 96));
    assert_fails(two("a", 64), "a twice");
    assert_fails(two("b", 32), "must start at 64");

    let sound = by_hand(&[("a", &[8], 0, 0)], 32);
    let changed = |at: usize, bytes: &[u8]| {
        let mut file = sound.clone();
        file[at..at + bytes.len()].copy_from_slice(bytes);
        open(file)
    };
    assert_fails(changed(0, b"GGML"), "does not start with GGUF");
    assert_fails(changed(4, &[1]), "version 1");
    assert_fails(changed(4, &[0, 0, 0, 3]), "big-endian");
    assert_fails(changed(8, &(MAX_ENTRIES + 1).to_le_bytes()), "limit");
    assert_fails(changed(24, &[0xFF; 8]), "ends within");
    assert_fails(changed(37, &[13]), "unknown type 13");
    assert_fails(changed(37, &[9, 0, 0, 0, 9]), "list of the type 9");
    for len in 0..sound.len() {
        assert!(open(sound[..len].into()).is_err(), "{len}");
    }
}

#[test]
fn no_changed_byte_makes_the_reader_panic() {
    let sound = by_hand(&[("a", &[32, 2], 8, 0), ("b", &[3], 0, 96)], 128);
    let mut random = fastrand::Rng::with_seed(0);
    let is_refused = |_: &u32| {
        let mut file = sound.clone();
        file[random.usize(..128)] = random.u8(..);
        open(file).is_err()
    };
    assert!((0..5000).filter(is_refused).count() > 1000);
}

#[test]
fn what_llama_cpp_could_not_load_is_not_written() {
    let one = |name: &str, dtype, shape| describe(&[], [(name, Tensor::zeros(dtype, shape)?)]);
    assert_fails(one("a", DType::Bool, vec![1]), "no type for bool");
    assert_fails(one("a", DType::F32, vec![1; 5]), "4 dimensions");
    assert_fails(one(&"a".repeat(64), DType::F32, vec![1]), "63 bytes");
    let key = |name: &str| (name.to_owned(), Value::U32(64));
    assert_fails(describe::<&str>(&[key("a"), key("a")], []), "twice");
    assert_fails(describe::<&str>(&[key("general.alignment")], []), "always");
}
