//! numpy arrays, whose bytes lie in the pickle itself.

use reslice_core::{DType, ElementOp, Error, Result, Setting, Span, Tensor, Value, message};

use crate::tensor::file_of;
use crate::values::shape_of;

/// The tensor of an array of floats, integers or booleans; `None` for other arrays and other nodes.
pub(crate) fn array(value: &Value) -> Option<Tensor> {
    let (bytes, dtype, shape, is_fortran) = match value.class()? {
        ("numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct") => {
            let state = value.state()?;
            (
                state.item(4)?,
                state.item(2)?,
                state.item(1)?,
                is_true(&state.item(3)?),
            )
        }
        ("numpy.core.numeric" | "numpy._core.numeric", "_frombuffer") => (
            value.arg(0)?,
            value.arg(1)?,
            value.arg(2)?,
            value.arg(3)?.as_str() == Some("F"),
        ),
        _ => return None,
    };
    let code = dtype.arg(0)?;
    let code = code
        .as_str()
        .filter(|code| code.len() < 8 && code.starts_with(['f', 'i', 'u', 'b']))?;
    let file = file_of(value);
    let shape = shape_of(&shape)?;
    let Some(element) = element_type(code) else {
        let why = message!(
            "{file}: numpy's dtype {code} is not supported; leave it out with {}",
            Setting::Exclude
        );
        return Some(Tensor::refused(DType::U8, shape, Error::unsupported(why)));
    };
    let is_big_endian = dtype
        .state()
        .and_then(|state| state.item(1))
        .is_some_and(|order| order.as_str() == Some(">"));
    // Protocol 5 gives an array that is dense in some other order of its axes the order "K", and those axes.
    let axes = match value.arg(4).and_then(|axes| shape_of(&axes)) {
        Some(axes) => Axes::Given(axes.into_iter().map(|axis| axis as usize).collect()),
        None if is_fortran => Axes::Reversed,
        None => Axes::InOrder,
    };
    let tensor = arrange(
        Span::memory(file, Buffer(bytes)),
        element,
        shape.clone(),
        axes,
    )
    .and_then(|tensor| {
        if is_big_endian {
            tensor.map(ElementOp::SwapBytes)
        } else {
            Ok(tensor)
        }
    });
    Some(tensor.unwrap_or_else(|why| Tensor::refused(element, shape, why)))
}

enum Axes {
    InOrder,
    Reversed,
    Given(Vec<usize>),
}

fn arrange(bytes: Span, dtype: DType, mut shape: Vec<u64>, axes: Axes) -> Result<Tensor> {
    match axes {
        Axes::InOrder => Tensor::stored(bytes, dtype, shape),
        Axes::Given(axes) => Tensor::stored(bytes, dtype, shape)?.permute(axes),
        Axes::Reversed => {
            shape.reverse();
            let axes = (0..shape.len()).rev().collect();
            Tensor::stored(bytes, dtype, shape)?.permute(axes)
        }
    }
}

fn is_true(value: &Value) -> bool {
    value.as_bool() == Some(true) || value.as_i64() == Some(1)
}

fn element_type(code: &str) -> Option<DType> {
    Some(match code {
        "b1" => DType::Bool,
        "u1" => DType::U8,
        "u2" => DType::U16,
        "u4" => DType::U32,
        "u8" => DType::U64,
        "i1" => DType::I8,
        "i2" => DType::I16,
        "i4" => DType::I32,
        "i8" => DType::I64,
        "f2" => DType::F16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        _ => return None,
    })
}

struct Buffer(Value);

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        // Python 2 wrote bytes as `str`, which reads as text if it happens to be UTF-8.
        self.0
            .as_bytes()
            .or_else(|| self.0.as_str().map(str::as_bytes))
            .unwrap_or_default()
    }
}
