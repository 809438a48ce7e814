//! Dtypes, sizes and tensors as pickle values.

use std::ops::Range;
use std::sync::Arc;

use reslice_core::{DType, Tensor, Value};

/// No tensor has more dimensions, so a longer list is not read.
pub const MAX_NDIM: usize = 64;

/// The dtype that a global such as `torch.bfloat16` names.
pub fn dtype_of(value: &Value) -> Option<DType> {
    let ("torch", name) = value.global()? else {
        return None;
    };
    DType::from_name(name)
}

/// The global that names a dtype. Packed 4-bit integers, which torch lacks, go as the `int8` that holds them.
pub fn dtype_value(dtype: DType) -> Value {
    Value::new_global(
        "torch",
        if dtype == DType::I4x2 {
            DType::I8
        } else {
            dtype
        }
        .name(),
    )
}

/// The numbers of a `torch.Size`, or of a tuple or list of integers that are not negative.
pub fn shape_of(value: &Value) -> Option<Vec<u64>> {
    let ndim = value.item_count().filter(|ndim| *ndim <= MAX_NDIM)?;
    (0..ndim).map(|dim| value.item(dim)?.as_u64()).collect()
}

/// A `torch.Size`.
pub fn size_value(shape: &[u64]) -> Value {
    Value::reduce(Value::new_global("torch", "Size"), [tuple_value(shape)])
}

/// A node that [`describe`](crate::describe) writes as this tensor, and [`tensor_of`](crate::tensor_of) gives back.
pub fn tensor_value(tensor: Tensor) -> Value {
    Value::opaque(Arc::new(tensor))
}

/// A node that [`describe`](crate::describe) writes as a view of the elements `run` of the 1-D tensor `storage`.
/// All views of one storage share one record.
pub fn run_value(storage: &Tensor, run: Range<u64>) -> Value {
    Value::opaque(Arc::new(Run {
        storage: storage.clone(),
        run,
    }))
}

pub(crate) struct Run {
    pub(crate) storage: Tensor,
    pub(crate) run: Range<u64>,
}

pub(crate) fn tuple_value(numbers: &[u64]) -> Value {
    Value::tuple(numbers.iter().copied().map(Value::from))
}
