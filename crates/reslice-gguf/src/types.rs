//! The types of tensors that GGUF has.

use reslice_core::DType;

/// How a tensor's values are stored: in groups along each row, or one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorType {
    /// ggml's name for it, in lower case.
    pub name: &'static str,
    /// The dtype of one group, if reslice has one.
    pub dtype: Option<DType>,
    /// The values in one group.
    pub group_len: u64,
    /// The bytes of one group.
    pub group_bytes: u64,
    pub(crate) number: u32,
}

/// After `constants.py` of the `gguf` package 0.19.
const TYPES: [TensorType; 34] = [
    readable(0, "f32", 1, DType::F32),
    readable(1, "f16", 1, DType::F16),
    listed(2, "q4_0", 32, 18),
    listed(3, "q4_1", 32, 20),
    listed(6, "q5_0", 32, 22),
    listed(7, "q5_1", 32, 24),
    readable(8, "q8_0", 32, DType::Q8_0),
    listed(9, "q8_1", 32, 40),
    listed(10, "q2_k", 256, 84),
    listed(11, "q3_k", 256, 110),
    listed(12, "q4_k", 256, 144),
    listed(13, "q5_k", 256, 176),
    listed(14, "q6_k", 256, 210),
    listed(15, "q8_k", 256, 292),
    listed(16, "iq2_xxs", 256, 66),
    listed(17, "iq2_xs", 256, 74),
    listed(18, "iq3_xxs", 256, 98),
    listed(19, "iq1_s", 256, 50),
    listed(20, "iq4_nl", 32, 18),
    listed(21, "iq3_s", 256, 110),
    listed(22, "iq2_s", 256, 82),
    listed(23, "iq4_xs", 256, 136),
    readable(24, "i8", 1, DType::I8),
    readable(25, "i16", 1, DType::I16),
    readable(26, "i32", 1, DType::I32),
    readable(27, "i64", 1, DType::I64),
    readable(28, "f64", 1, DType::F64),
    listed(29, "iq1_m", 256, 56),
    readable(30, "bf16", 1, DType::BF16),
    listed(34, "tq1_0", 256, 54),
    listed(35, "tq2_0", 256, 66),
    listed(39, "mxfp4", 32, 17),
    listed(40, "nvfp4", 64, 36),
    listed(41, "q1_0", 128, 18),
];

const fn listed(number: u32, name: &'static str, group_len: u64, group_bytes: u64) -> TensorType {
    TensorType {
        name,
        dtype: None,
        group_len,
        group_bytes,
        number,
    }
}

const fn readable(number: u32, name: &'static str, group_len: u64, dtype: DType) -> TensorType {
    TensorType {
        dtype: Some(dtype),
        ..listed(number, name, group_len, dtype.size())
    }
}

impl TensorType {
    pub(crate) fn numbered(number: u32) -> Option<Self> {
        TYPES.into_iter().find(|known| known.number == number)
    }

    pub(crate) fn of(dtype: DType) -> Option<Self> {
        TYPES.into_iter().find(|known| known.dtype == Some(dtype))
    }
}
