//! Counters, which a save keeps as integers, floats or tensors.

use reslice_core::{DType, Error, Result, Span, Tensor, Value};
use reslice_torch_zip::{tensor_of, tensor_value};

/// `count` in a tensor of its own, of the dtype and shape of `like`. Counters that shared one would count together.
pub(crate) fn count_tensor(count: u64, like: &Tensor) -> Result<Tensor> {
    let bytes = match like.dtype() {
        DType::F32 => (count as f32).to_le_bytes().to_vec(),
        DType::F64 => (count as f64).to_le_bytes().to_vec(),
        DType::I32 if count <= i32::MAX as u64 => (count as i32).to_le_bytes().to_vec(),
        DType::I64 => count.to_le_bytes().to_vec(),
        other => {
            return Err(Error::unsupported(format!(
                "the template counts in {other}, which cannot hold {count}"
            )));
        }
    };
    Tensor::stored(
        Span::memory("a counter", bytes),
        like.dtype(),
        like.shape().into(),
    )
}

/// `count` in the type of `like`.
pub(crate) fn count_value(count: u64, like: &Value) -> Result<Value> {
    if let Some(tensor) = tensor_of(like) {
        return count_tensor(count, &tensor).map(tensor_value);
    }
    let is_float = like.as_i64().is_none() && like.as_f64().is_some();
    Ok(if is_float {
        (count as f64).into()
    } else {
        count.into()
    })
}
