//! Indexes a safetensors file, or describes a new one. Neither touches a tensor's bytes.
//!
//! ```
//! use reslice_core::{DType, Segment, Span, Tensor};
//! use reslice_safetensors::{Header, describe};
//!
//! let bias = Tensor::zeros(DType::F32, vec![3])?;
//! let segments = describe([("bias", bias)], &Default::default())?;
//! let [Segment::Literal(header), data] = segments.as_slice() else { unreachable!() };
//!
//! let file = [header.clone(), vec![0; data.byte_len() as usize]].concat();
//! let header = Header::open(Span::memory("model.safetensors", file))?;
//! assert_eq!(header.tensors[0].1.shape(), [3]);
//! assert_eq!(header.metadata["format"], "pt");
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod dtype;
mod read;
mod write;

pub use read::{Header, SNIFF_BYTES, is_safetensors};
pub use write::describe;

/// The longest header that is read or written. This is the safetensors library's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;

const METADATA_KEY: &str = "__metadata__";
/// MindSpore stores packed 4-bit integers as I8, with this under the tensor's name in the metadata.
const INT4_MARK: &str = "Int4";
