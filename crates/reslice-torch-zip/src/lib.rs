//! Indexes a `torch.save` file, or describes a new one. Neither runs a pickle or touches a tensor's bytes.
//!
//! A file is a pickle graph ([`Value`](reslice_pickle::Value)) in which some nodes are tensors. Any node of it can
//! be asked for its tensor, long after the [`Archive`] is dropped, and can be part of a graph that is written.
//!
//! ```
//! use reslice_core::{DType, Segment, Tensor, Value};
//! use reslice_torch_zip::{describe, named_tensors, tensor_value};
//!
//! let bias = tensor_value(Tensor::zeros(DType::BF16, vec![3])?);
//! let root = Value::dict([("epoch", 7.into()), ("state_dict", Value::dict([("bias", bias)]))]);
//! assert_eq!(named_tensors(&root)?[0].name(), "state_dict.bias");
//!
//! let segments = describe(&root)?;
//! assert!(segments.iter().any(|segment| matches!(segment, Segment::Tensor { tensor, .. } if tensor.byte_len() == 6)));
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod audit;
mod names;
mod numpy;
mod read;
mod storage;
mod stream;
mod tensor;
mod values;
mod write;

pub use audit::{audit_bytes, audit_file, audit_output};
pub use names::{MAX_NESTING, NamedTensor, is_module, named_tensors};
pub use read::{Archive, SNIFF_BYTES, is_torch};
pub use stream::with_stream;
pub use tensor::{StorageView, is_torch_tensor, storage_view, tensor_of};
pub use values::{MAX_NDIM, dtype_of, dtype_value, run_value, shape_of, size_value, tensor_value};
pub use write::describe;
