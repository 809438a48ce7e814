//! Indexes a GGUF file, or describes a new one. Neither touches a tensor's bytes.
//!
//! ```
//! use reslice_core::{DType, Segment, Span, Tensor};
//! use reslice_gguf::{Header, Value, describe};
//!
//! let keys = [("general.architecture".to_owned(), Value::from("llama"))];
//! let norm = Tensor::zeros(DType::F32, vec![8])?;
//! let segments = describe(&keys, [("output_norm.weight", norm)])?;
//! let [Segment::Literal(header), data] = segments.as_slice() else { unreachable!() };
//!
//! let file = [header.clone(), vec![0; data.byte_len() as usize]].concat();
//! let header = Header::open(Span::memory("model.gguf", file))?;
//! assert_eq!(header.tensors[0].shape, [8]);
//! assert_eq!(header.get("general.architecture").and_then(Value::as_str), Some("llama"));
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod cursor;
mod read;
mod types;
mod value;
mod write;

pub use read::{Header, Listed};
pub use types::TensorType;
pub use value::{Array, Value};
pub use write::describe;

/// What every GGUF file starts with.
pub const MAGIC: [u8; 4] = *b"GGUF";
/// The longest header that is read or written. A large tokenizer takes a tenth of it.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The most keys of one file, and the most tensors.
pub const MAX_ENTRIES: u64 = 1 << 16;

/// ggml's own limit.
const MAX_NDIM: usize = 4;
/// Each tensor starts at a multiple of this, unless [`ALIGNMENT_KEY`] gives another.
const ALIGNMENT: u64 = 32;
const ALIGNMENT_KEY: &str = "general.alignment";
