//! Small looks at a tensor's values, for decisions that come before a job is planned.

use reslice_core::{DType, Optional, Result, Tensor, Value};

use crate::{read, read_checked};

/// How many elements at each end of two tensors are compared.
const SAMPLE_LENGTH: u64 = 4096;

/// The value of a counter or a scale that is saved as a tensor of one element. `None` for any other, and for one
/// that is damaged: a job that takes the tensor itself will say so.
pub fn read_number(tensor: &Tensor) -> Result<Option<f64>> {
    if tensor.element_count() != 1 {
        return Ok(None);
    }
    let Some(bytes) = read_checked(tensor).optional()? else {
        return Ok(None);
    };
    Ok(match tensor.dtype() {
        DType::I32 | DType::I64 => Value::big_int(&bytes).as_f64(),
        DType::F32 => bytes
            .first_chunk()
            .map(|four| f32::from_le_bytes(*four).into()),
        DType::F64 => bytes.first_chunk().map(|eight| f64::from_le_bytes(*eight)),
        _ => None,
    })
}

/// The same for a counter: `None` unless it is a whole number that is not negative.
pub fn read_count(tensor: &Tensor) -> Result<Option<u64>> {
    let count = read_number(tensor)?.filter(|number| *number >= 0.0 && number.fract() == 0.0);
    Ok(count.map(|count| count as u64))
}

/// Whether two tensors have the same first elements, and the same last, where added tokens lie.
pub fn have_equal_ends(a: &Tensor, b: &Tensor) -> Result<bool> {
    Ok(a.dtype() == b.dtype() && a.shape() == b.shape() && ends(a)? == ends(b)?)
}

fn ends(tensor: &Tensor) -> Result<[Vec<u8>; 2]> {
    let count = tensor.element_count();
    let length = count.min(SAMPLE_LENGTH);
    let flat = tensor.flatten()?;
    let sample = |start: u64| read(&flat.narrow(0, start..start + length)?);
    Ok([sample(0)?, sample(count - length)?])
}
