//! Describing a new file.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use reslice_core::{DType, Error, Result, Segment, Setting, Tensor, message};
use safetensors::tensor::TensorInfo;
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::{INT4_MARK, MAX_HEADER_BYTES, METADATA_KEY, dtype};

/// The segments of a file that holds these tensors. `format` is `pt` unless `metadata` gives another.
///
/// Wider dtypes come first, and the header is padded to a multiple of 8, so every tensor is aligned: after a
/// float16 `[3]`, a float32 would start at byte 6. Otherwise the order is kept. The header lists the tensors in the
/// order of their data, as MindSpore's loader demands.
pub fn describe<N: Into<String>>(
    tensors: impl IntoIterator<Item = (N, Tensor)>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<Segment>> {
    let mut tensors: Vec<(String, Tensor)> = tensors
        .into_iter()
        .map(|(name, tensor)| (name.into(), tensor))
        .collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));

    let mut json = Json {
        metadata: metadata
            .iter()
            .map(|(k, v)| (k.as_str(), v.as_str()))
            .collect(),
        infos: vec![],
    };
    let mut names = HashSet::with_capacity(tensors.len());
    let mut offset = 0;
    for (name, tensor) in &tensors {
        if name == METADATA_KEY || !names.insert(name) {
            return Err(Error::invalid(format!(
                "the name {name} would be in a safetensors header twice"
            )));
        }
        let info = info(tensor, offset).map_err(|error| error.in_tensor(name))?;
        offset = info.data_offsets.1;
        json.infos.push((name, info));
        // To MindSpore, metadata under a tensor's name is that tensor's dtype.
        match tensor.dtype() {
            DType::I4x2 => json.metadata.insert(name, INT4_MARK),
            _ => json.metadata.remove(name.as_str()),
        };
    }
    json.metadata.entry("format").or_insert("pt");

    let header = Segment::Literal(json.to_header()?);
    Ok([header]
        .into_iter()
        .chain(
            tensors
                .into_iter()
                .map(|(name, tensor)| Segment::tensor(name, tensor)),
        )
        .collect())
}

fn info(tensor: &Tensor, begin: usize) -> Result<TensorInfo> {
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
    let dtype = dtype::to_stored(tensor.dtype()).ok_or_else(|| Error::unsupported(lacking()))?;
    let mut shape: Vec<usize> = tensor.shape().iter().map(|&len| len as usize).collect();
    if tensor.dtype() == DType::F4x2 {
        // safetensors counts the 4-bit values, and torch their pairs.
        let pairs = shape.pop().unwrap_or(1);
        shape.push(2 * pairs);
    }
    let end = usize::try_from(tensor.byte_len())
        .ok()
        .and_then(|len| begin.checked_add(len));
    let end = end.ok_or_else(|| Error::limit("the file would be larger than any disk"))?;
    Ok(TensorInfo {
        dtype,
        shape,
        data_offsets: (begin, end),
    })
}

/// The library's own type would write the metadata in a different order each time.
struct Json<'a> {
    metadata: BTreeMap<&'a str, &'a str>,
    infos: Vec<(&'a str, TensorInfo)>,
}

impl Json<'_> {
    fn to_header(&self) -> Result<Vec<u8>> {
        let mut header = vec![0; 8];
        serde_json::to_writer(&mut header, self)
            .map_err(|error| Error::invalid(error.to_string()))?;
        header.resize(header.len().next_multiple_of(8), b' ');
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
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry(METADATA_KEY, &self.metadata)?;
        self.infos
            .iter()
            .try_for_each(|(name, info)| map.serialize_entry(name, info))?;
        map.end()
    }
}
