//! Describes a new `.ckpt`.

use prost::encoding::{WireType, encode_key, encode_varint};
use reslice_core::{CrcEncoding, Error, Result, Segment, Setting, Tensor, message};

use crate::index::TRAILER_MARK;
use crate::types;

/// The most bytes of content in one record. MindSpore cuts larger tensors into slices, and so must we.
pub const SLICE_LIMIT: u64 = 512 << 20;

/// What a new `.ckpt` holds beside its tensors, and how it is cut.
#[derive(Clone, Debug)]
pub struct Options {
    /// Named strings, which MindSpore loads as it does those of `append_dict`.
    pub texts: Vec<(String, String)>,
    /// Whether the file ends in a CRC trailer.
    pub crc: bool,
    /// The most bytes of content in one record.
    pub slice_len: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            texts: Vec::new(),
            crc: false,
            slice_len: SLICE_LIMIT,
        }
    }
}

/// The segments of a `.ckpt` with these tensors, whose names must differ. Reads nothing.
pub fn describe<'a>(
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    options: &Options,
) -> Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for (name, tensor) in tensors {
        let dtype = tensor.dtype();
        let type_name = types::type_name(dtype).ok_or_else(|| {
            Error::unsupported(message!(
                "a MindSpore .ckpt cannot hold {dtype}; leave it out with {}",
                Setting::Exclude
            ))
            .in_tensor(name)
        })?;
        for slice in slices(tensor, options.slice_len.min(SLICE_LIMIT))? {
            segments.push(Segment::Literal(head(
                name,
                tensor.shape(),
                type_name,
                slice.byte_len(),
            )));
            segments.push(Segment::tensor(name, slice));
        }
    }
    for (name, text) in &options.texts {
        // numpy has no string of length 0, and stores one NUL.
        let characters = text.chars().chain(text.is_empty().then_some('\0'));
        let content: Vec<u8> = characters
            .flat_map(|character| u32::from(character).to_le_bytes())
            .collect();
        segments.push(Segment::Literal(
            [head(name, &[0], types::TEXT, content.len() as u64), content].concat(),
        ));
    }
    if options.crc {
        let crc = Segment::Crc32 {
            of: 0..segments.len(),
            encoding: CrcEncoding::BigEndian,
        };
        segments.extend([Segment::Literal(TRAILER_MARK.to_vec()), crc]);
    }
    segments.shrink_to_fit();
    Ok(segments)
}

/// Runs of whole rows, which are boxes and so cheap to plan; or runs of elements, if one row is over `limit`.
fn slices(tensor: &Tensor, limit: u64) -> Result<Vec<Tensor>> {
    if tensor.byte_len() <= limit || tensor.ndim() == 0 || tensor.refusal().is_some() {
        return Ok(vec![tensor.clone()]);
    }
    let tensor = if tensor.byte_len() / tensor.len_of(0)? <= limit {
        tensor.clone()
    } else {
        tensor.flatten()?
    };
    let rows = tensor.len_of(0)?;
    let step = (limit / (tensor.byte_len() / rows)).max(1);
    (0..rows)
        .step_by(step as usize)
        .map(|start| tensor.narrow(0, start..rows.min(start + step)))
        .collect()
}

/// A record up to its content, which is its last field and has `content_len` bytes.
fn head(name: &str, dims: &[u64], type_name: &str, content_len: u64) -> Vec<u8> {
    let open_field = |bytes: &mut Vec<u8>, number, start: &[u8], rest: u64| {
        encode_key(number, WireType::LengthDelimited, bytes);
        encode_varint(start.len() as u64 + rest, bytes);
        bytes.extend_from_slice(start);
    };
    let mut tensor = Vec::new();
    let mut value = Vec::new();
    let mut record = Vec::new();
    for &len in dims {
        encode_key(1, WireType::Varint, &mut tensor);
        encode_varint(len, &mut tensor);
    }
    open_field(&mut tensor, 2, type_name.as_bytes(), 0);
    open_field(&mut tensor, 3, &[], content_len);
    open_field(&mut value, 1, name.as_bytes(), 0);
    open_field(&mut value, 2, &tensor, content_len);
    open_field(&mut record, 1, &value, content_len);
    record
}
