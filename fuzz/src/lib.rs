//! What the targets share. An error is a fine answer to any input; a panic, a hang or a large allocation is not.

use reslice_core::{Span, Tensor};

/// The input as a file.
pub fn file(bytes: &[u8]) -> Span {
    Span::memory("input", bytes.to_vec())
}

/// Reads the first few small tensors, so that offsets and strides from the input are followed.
pub fn read_some<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    for tensor in tensors
        .into_iter()
        .filter(|tensor| tensor.byte_len() <= 1 << 14)
        .take(32)
    {
        if let Ok(bytes) = reslice_exec::read(tensor) {
            assert_eq!(bytes.len() as u64, tensor.byte_len());
        }
    }
}
