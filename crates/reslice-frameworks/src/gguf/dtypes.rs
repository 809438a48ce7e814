//! The type that each tensor of a GGUF file gets. The rules are those of llama.cpp's `convert_hf_to_gguf.py`.

use reslice_core::{DType, Entry, Error, GROUP_LEN, Result, Setting, Tensor, message};

/// The dtypes that llama.cpp runs, each with the `general.file_type` of a file that is mostly in it.
const FILE_TYPES: [(DType, u32); 4] = [
    (DType::F32, 0),
    (DType::F16, 1),
    (DType::BF16, 32),
    (DType::Q8_0, 7),
];
/// How the names of routers end: in GGUF, and in the published form.
const ROUTERS: [&str; 2] = [".ffn_gate_inp.weight", ".gate.weight"];

/// Norms, biases and routers.
pub(super) fn is_always_fp32(entry: &Entry) -> bool {
    entry.tensor.ndim() <= 1 || ROUTERS.iter().any(|end| entry.name.ends_with(end))
}

/// The tensor of `entry` as it is written, where the user asked for `dtype`.
pub(super) fn stored(entry: &Entry, dtype: Option<DType>) -> Result<Tensor> {
    let tensor = &entry.tensor;
    let dtype = match dtype {
        _ if is_always_fp32(entry) => DType::F32,
        Some(dtype) => dtype,
        None => tensor.dtype(),
    };
    let has_whole_groups = |row_len: &u64| row_len.is_multiple_of(GROUP_LEN);
    match dtype {
        DType::Q8_0 if tensor.shape().last().is_some_and(has_whole_groups) => {
            tensor.quantized_to_q8_0()
        }
        DType::Q8_0 => tensor.cast(DType::F16),
        DType::F32 | DType::F16 | DType::BF16 => tensor.cast(dtype),
        _ => Err(Error::unsupported(message!(
            "llama.cpp runs no {dtype}; for GGUF, {} may be fp32, fp16, bf16 or q8_0",
            Setting::Dtype
        ))),
    }
}

/// The `general.file_type`: that of the dtype which the user asked for, or else of most of the matrices' bytes.
pub(super) fn file_type(entries: &[Entry], asked: Option<DType>) -> u32 {
    let bytes_in = |dtype: DType| -> u128 {
        let matrices = entries.iter().filter(|entry| !is_always_fp32(entry));
        let of_dtype = matrices.filter(|entry| entry.tensor.dtype() == dtype);
        of_dtype.map(|it| u128::from(it.tensor.byte_len())).sum()
    };
    let main = FILE_TYPES
        .into_iter()
        .max_by_key(|&(dtype, _)| (Some(dtype) == asked, bytes_in(dtype)));
    main.map_or(0, |(_, file_type)| file_type)
}
