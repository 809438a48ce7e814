//! Reading and checking a header.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use reslice_core::{DType, Error, Result, Span, Tensor};
use safetensors::tensor::TensorInfo;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

use crate::{INT4_MARK, MAX_HEADER_BYTES, METADATA_KEY, dtype};

/// How many of a file's first bytes [`is_safetensors`] looks at.
pub const SNIFF_BYTES: usize = 9;
/// The first read, which holds the whole header of most files.
const FIRST_READ: u64 = 32 << 10;

/// Whether a file that starts with `head` is meant as safetensors. It may yet be cut short or damaged.
pub fn is_safetensors(head: &[u8]) -> bool {
    let Some((length, [first, ..])) = head.split_first_chunk() else {
        return false;
    };
    u64::from_le_bytes(*length) < 1 << 32 && matches!(first, b'{' | b' ' | b'\n' | b'\r')
}

/// What a safetensors file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Header {
    /// The tensors, in the order of their data.
    pub tensors: Vec<(String, Tensor)>,
    /// `__metadata__`, without MindSpore's `Int4` marks, which show as [`DType::I4x2`].
    pub metadata: BTreeMap<String, String>,
    /// The size of the header and all data.
    pub byte_len: u64,
}

impl Header {
    /// Reads the header of a file, and checks that its tensors fill the file exactly.
    pub fn open(file: Span) -> Result<Self> {
        let header = Self::open_embedded(file.clone())?;
        match file.len() - header.byte_len {
            0 => Ok(header),
            extra => Err(Error::damaged(
                file.name(),
                format!("{extra} bytes follow the last tensor"),
            )),
        }
    }

    /// Like [`open`](Self::open), for a safetensors blob at the start of `span` that other bytes may follow.
    pub fn open_embedded(span: Span) -> Result<Self> {
        let damaged = |reason: String| Error::damaged(span.name(), reason);
        let json = read_json(&span)?;
        let Json {
            mut infos,
            mut metadata,
        } = serde_json::from_slice(&json)
            .map_err(|error| damaged(format!("the safetensors header is not valid: {error}")))?;
        let mut names = HashSet::with_capacity(infos.len());
        if let Some((name, _)) = infos.iter().find(|(name, _)| !names.insert(name)) {
            return Err(damaged(format!("the header lists the tensor {name} twice")));
        }
        infos.sort_by_key(|(_, info)| info.data_offsets);

        let data_start = 8 + json.len() as u64;
        let needed = infos
            .last()
            .map_or(0, |(_, info)| info.data_offsets.1 as u64)
            .saturating_add(data_start);
        span.slice(0, needed)?;
        let mut tensors = Vec::with_capacity(infos.len());
        let mut filled = 0;
        for (name, info) in infos {
            let begin = info.data_offsets.0 as u64;
            let end = info.data_offsets.1 as u64;
            if begin != filled || end < begin {
                return Err(damaged(format!(
                    "the tensor {name} lies at {begin}..{end}, but must start at {filled}"
                )));
            }
            filled = end;
            let is_int4 = info.dtype == safetensors::Dtype::I8
                && metadata.get(&name).is_some_and(|it| it == INT4_MARK);
            if is_int4 {
                metadata.remove(&name);
            }
            let bytes = span.slice(data_start + begin, end - begin)?;
            let tensor = tensor(bytes, &info, is_int4).map_err(|error| error.in_tensor(&name))?;
            tensors.push((name, tensor));
        }
        Ok(Self {
            tensors,
            metadata,
            byte_len: data_start + filled,
        })
    }
}

fn read_json(span: &Span) -> Result<Vec<u8>> {
    let mut head = span.slice(0, span.len().min(FIRST_READ))?.read_all()?;
    let length = match head.first_chunk() {
        Some(length) if is_safetensors(&head) => u64::from_le_bytes(*length),
        _ if head.starts_with(b"version https://git-lfs") => {
            return Err(Error::damaged(
                span.name(),
                "it is a Git LFS pointer; fetch the file with `git lfs pull`",
            ));
        }
        _ if head.is_empty() => return Err(Error::damaged(span.name(), "it is empty")),
        _ => {
            return Err(Error::damaged(
                span.name(),
                "it does not start with a safetensors header",
            ));
        }
    };
    if length > MAX_HEADER_BYTES {
        let reason = format!("its header has {length} bytes, over the limit of {MAX_HEADER_BYTES}");
        return Err(Error::limit(format!("{}: {reason}", span.name())));
    }
    span.slice(8, length)?;
    let have = head.len();
    let want = 8 + length as usize;
    head.resize(want, 0);
    if want > have {
        span.read_at(have as u64, &mut head[have..])?;
    }
    head.drain(..8);
    Ok(head)
}

fn tensor(bytes: Span, info: &TensorInfo, is_int4: bool) -> Result<Tensor> {
    let mut shape: Vec<u64> = info.shape.iter().map(|&len| len as u64).collect();
    let dtype = match (dtype::from_stored(info.dtype), shape.last_mut()) {
        _ if is_int4 => DType::I4x2,
        (Some(DType::F4x2), Some(last)) if *last % 2 == 0 => {
            *last /= 2;
            DType::F4x2
        }
        (Some(DType::F4x2) | None, _) => {
            let why = format!(
                "{}: the rows of {} {shape:?} are not whole bytes",
                bytes.name(),
                info.dtype
            );
            return Ok(Tensor::refused(
                DType::U8,
                vec![bytes.len()],
                Error::unsupported(why),
            ));
        }
        (Some(dtype), _) => dtype,
    };
    Tensor::stored(bytes, dtype, shape)
}

/// The header as it is written. The library's own type hides repeated names and the order of empty tensors.
#[derive(Default)]
struct Json {
    infos: Vec<(String, TensorInfo)>,
    metadata: BTreeMap<String, String>,
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Json {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                let info = map
                    .next_value()
                    .map_err(|error| de::Error::custom(format!("tensor {name}: {error}")))?;
                self.infos.push((name, info));
            }
        }
        Ok(self)
    }
}
