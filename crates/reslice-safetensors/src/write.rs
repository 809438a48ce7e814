//! Describing a new file.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashSet, HashSetExt};
use reslice_core::{DType, Error, Result, Segment, Setting, Tensor, message};
use serde::Serialize;

use crate::{INT4_MARK, MAX_HEADER_BYTES, METADATA_KEY, dtype};

/// The segments of a file that holds these tensors. `format` is `pt` unless `metadata` gives another.
///
/// Wider dtypes come first, and the header is padded to a multiple of 8, so every tensor is aligned: after a
/// float16 `[3]`, a float32 would start at byte 6. Otherwise the order is kept. The header lists the tensors in the
/// order of their data, as MindSpore's loader demands.
pub fn describe<N: AsRef<str>>(
    tensors: impl IntoIterator<Item = (N, Tensor)>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<Segment>> {
    let mut tensors: Vec<(Arc<str>, Tensor)> = tensors
        .into_iter()
        .map(|(name, tensor)| (name.as_ref().into(), tensor))
        .collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    check(&tensors)?;

    let mut segments = Vec::with_capacity(1 + tensors.len());
    segments.push(Segment::Literal(header(&tensors, metadata)?));
    for (name, tensor) in tensors {
        segments.push(Segment::Tensor { name, tensor });
    }
    Ok(segments)
}

/// Fails for the first tensor that no file can hold.
fn check(tensors: &[(Arc<str>, Tensor)]) -> Result<()> {
    let mut names = HashSet::with_capacity(tensors.len());
    let mut end = 0u64;
    for (name, tensor) in tensors {
        if &**name == METADATA_KEY || !names.insert(name) {
            return Err(Error::invalid(format!(
                "the name {name} would be in a safetensors header twice"
            )));
        }
        stored_dtype(tensor).map_err(|error| error.in_tensor(name))?;
        let too_large = || Error::limit("the file would be larger than any disk").in_tensor(name);
        end = end.checked_add(tensor.byte_len()).ok_or_else(too_large)?;
    }
    Ok(())
}

fn stored_dtype(tensor: &Tensor) -> Result<safetensors::Dtype> {
    if let Some(why) = tensor.refusal() {
        return Err(why.clone());
    }
    let lacking = || {
        message!(
            "safetensors has no dtype for {}; use {}, or leave it out with {}",
            tensor.dtype().name(),
            Setting::To.to("torch"),
            Setting::Exclude
        )
    };
    dtype::to_stored(tensor.dtype()).ok_or_else(|| Error::unsupported(lacking()))
}

/// The library's own type would write the metadata in a different order each time, and keep a copy of every shape.
fn header(tensors: &[(Arc<str>, Tensor)], given: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    let mut header = vec![0; 8];
    put(&mut header, "{", METADATA_KEY)?;
    put(&mut header, ":", &metadata(tensors, given))?;
    let mut begin = 0;
    for (name, tensor) in tensors {
        let mut shape = tensor.shape().to_vec();
        if tensor.dtype() == DType::F4x2 {
            // safetensors counts the 4-bit values, and torch their pairs.
            let pairs = shape.pop().unwrap_or(1);
            shape.push(2 * pairs);
        }
        let end = begin + tensor.byte_len();
        put(&mut header, ",", &**name)?;
        put(&mut header, r#":{"dtype":"#, &stored_dtype(tensor)?)?;
        put(&mut header, r#","shape":"#, &shape)?;
        put(&mut header, r#","data_offsets":"#, &[begin, end])?;
        header.push(b'}');
        begin = end;
    }
    header.push(b'}');

    header.resize(header.len().next_multiple_of(8), b' ');
    header.shrink_to_fit();
    let length = header.len() as u64 - 8;
    if length > MAX_HEADER_BYTES {
        return Err(Error::limit(message!(
            "the safetensors header would have {length} bytes, over the limit of {MAX_HEADER_BYTES}; \
             use {} with a smaller {}",
            Setting::To.to("hf"),
            Setting::MaxShardSize
        )));
    }
    header[..8].copy_from_slice(&length.to_le_bytes());
    Ok(header)
}

/// Appends `syntax` as it is, and then `value` as JSON.
fn put<T: Serialize + ?Sized>(header: &mut Vec<u8>, syntax: &str, value: &T) -> Result<()> {
    header.extend_from_slice(syntax.as_bytes());
    serde_json::to_writer(header, value).map_err(|error| Error::invalid(error.to_string()))
}

fn metadata<'a>(
    tensors: &'a [(Arc<str>, Tensor)],
    given: &'a BTreeMap<String, String>,
) -> BTreeMap<&'a str, &'a str> {
    let mut metadata: BTreeMap<_, _> = given
        .iter()
        .map(|(key, text)| (key.as_str(), text.as_str()))
        .collect();
    for (name, tensor) in tensors {
        // To MindSpore, metadata under a tensor's name is that tensor's dtype.
        match tensor.dtype() {
            DType::I4x2 => metadata.insert(name, INT4_MARK),
            _ => metadata.remove(&**name),
        };
    }
    metadata.entry("format").or_insert("pt");
    metadata
}
