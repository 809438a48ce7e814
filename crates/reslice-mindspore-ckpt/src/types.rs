//! MindSpore's names for element types.

use reslice_core::DType;

/// The type of a record that holds a string.
pub(crate) const TEXT: &str = "str";

const NAMES: &[(DType, &str)] = &[
    (DType::F16, "Float16"),
    (DType::F32, "Float32"),
    (DType::F64, "Float64"),
    (DType::BF16, "BFloat16"),
    (DType::I8, "Int8"),
    (DType::I16, "Int16"),
    (DType::I32, "Int32"),
    (DType::I64, "Int64"),
    (DType::U8, "UInt8"),
    (DType::U16, "UInt16"),
    (DType::U32, "UInt32"),
    (DType::U64, "UInt64"),
    (DType::Bool, "Bool"),
    (DType::I4x2, "Int4"),
    (DType::C64, "Complex64"),
    (DType::C128, "Complex128"),
];

/// What a `.ckpt` calls `dtype`, if it can hold it.
pub fn type_name(dtype: DType) -> Option<&'static str> {
    NAMES
        .iter()
        .find(|(known, _)| *known == dtype)
        .map(|(_, name)| *name)
}

/// The dtype that MindSpore calls `name`, as in `BFloat16`.
pub fn dtype_named(name: &str) -> Option<DType> {
    NAMES
        .iter()
        .find(|(_, known)| *known == name)
        .map(|(dtype, _)| *dtype)
}
