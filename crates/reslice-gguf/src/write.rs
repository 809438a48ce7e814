//! Describing a new file.

use reslice_core::{Error, Result, Segment, Tensor};

use crate::read::repeated;
use crate::value::write_string;
use crate::{
    ALIGNMENT, ALIGNMENT_KEY, MAGIC, MAX_ENTRIES, MAX_HEADER_BYTES, MAX_NDIM, TensorType, Value,
};

const VERSION: u32 = 3;
/// ggml keeps a name in 64 bytes, the last of them 0.
const MAX_NAME_BYTES: usize = 63;

/// The segments of a file that holds these keys and tensors, in their order.
pub fn describe<N: Into<String>>(
    keys: &[(String, Value)],
    tensors: impl IntoIterator<Item = (N, Tensor)>,
) -> Result<Vec<Segment>> {
    let tensors: Vec<(String, Tensor)> = tensors
        .into_iter()
        .map(|(name, tensor)| (name.into(), tensor))
        .collect();
    check_entries(keys, &tensors)?;

    let mut header = Vec::from(MAGIC);
    header.extend(VERSION.to_le_bytes());
    header.extend((tensors.len() as u64).to_le_bytes());
    header.extend((keys.len() as u64).to_le_bytes());
    for (key, value) in keys {
        write_string(key, &mut header);
        value.write(&mut header);
    }

    let mut data = Vec::new();
    let mut offset = 0u64;
    for (name, tensor) in tensors {
        write_info(&name, &tensor, offset, &mut header).map_err(|error| error.in_tensor(&name))?;
        let byte_len = tensor.byte_len();
        let padded = byte_len.next_multiple_of(ALIGNMENT);
        let end = offset.checked_add(padded);
        offset = end.ok_or_else(|| Error::limit("the file would be larger than any disk"))?;
        data.push(Segment::tensor(name, tensor));
        if padded > byte_len {
            data.push(Segment::Literal(vec![0; (padded - byte_len) as usize]));
        }
    }
    if header.len() as u64 > MAX_HEADER_BYTES {
        return Err(Error::limit(format!(
            "the GGUF header would have {} bytes, over the limit of {MAX_HEADER_BYTES}",
            header.len()
        )));
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
    data.insert(0, Segment::Literal(header));
    Ok(data)
}

fn check_entries(keys: &[(String, Value)], tensors: &[(String, Tensor)]) -> Result<()> {
    if keys.len().max(tensors.len()) as u64 > MAX_ENTRIES {
        return Err(Error::limit(format!(
            "a GGUF file may have at most {MAX_ENTRIES} keys and as many tensors"
        )));
    }
    let repeated_key = repeated(keys.iter().map(|(key, _)| key.as_str()));
    let repeated_tensor = repeated(tensors.iter().map(|(name, _)| name.as_str()));
    if let Some(name) = repeated_key.or(repeated_tensor) {
        return Err(Error::invalid(format!(
            "the name {name} would be in a GGUF header twice"
        )));
    }
    if keys.iter().any(|(key, _)| key == ALIGNMENT_KEY) {
        return Err(Error::invalid(format!(
            "{ALIGNMENT_KEY} cannot be set; it is always {ALIGNMENT}"
        )));
    }
    Ok(())
}

fn write_info(name: &str, tensor: &Tensor, offset: u64, header: &mut Vec<u8>) -> Result<()> {
    if let Some(why) = tensor.refusal() {
        return Err(why.clone());
    }
    let Some(tensor_type) = TensorType::of(tensor.dtype()) else {
        let why = format!("GGUF has no type for {}", tensor.dtype());
        return Err(Error::unsupported(why));
    };
    if name.len() > MAX_NAME_BYTES || tensor.ndim() > MAX_NDIM {
        return Err(Error::limit(format!(
            "in GGUF a tensor has at most {MAX_NDIM} dimensions, and a name of {MAX_NAME_BYTES} bytes"
        )));
    }
    // The innermost dimension comes first, and counts values.
    let mut lengths: Vec<u64> = tensor.shape().iter().rev().copied().collect();
    match lengths.first_mut() {
        Some(row_len) => *row_len *= tensor_type.group_len,
        None if tensor_type.group_len > 1 => lengths.push(tensor_type.group_len),
        None => {}
    }
    write_string(name, header);
    header.extend((lengths.len() as u32).to_le_bytes());
    header.extend(lengths.into_iter().flat_map(u64::to_le_bytes));
    header.extend(tensor_type.number.to_le_bytes());
    header.extend(offset.to_le_bytes());
    Ok(())
}
