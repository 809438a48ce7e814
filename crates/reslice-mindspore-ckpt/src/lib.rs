//! One MindSpore file: index a `.ckpt` or describe a new one, and read or write a strategy.
//!
//! A `.ckpt` of any size is indexed by the heads of its records, and no tensor data is read.
//!
//! ```
//! use reslice_core::{DType, Span};
//! use reslice_mindspore_ckpt::{Index, StrategyFile};
//!
//! let file = b"\x0a\x11\x0a\x01w\x12\x0c\x08\x02\x12\x04Int8\x1a\x02\x07\x09";
//! let index = Index::open(&Span::memory("net.ckpt", file))?;
//! let (name, tensor) = &index.tensors[0];
//! assert_eq!((name.as_str(), tensor.dtype(), tensor.shape()), ("w", DType::I8, &[2][..]));
//!
//! let json = br#"{"parallel_layout_item": {"w": {"dev_matrix": [2, 4], "tensor_map": [0]}}}"#;
//! assert_eq!(StrategyFile::parse("strategy.json", json)?.strategy()?.world_size(), 8);
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod describe;
mod index;
mod kind;
mod strategy;
#[cfg(test)]
mod tests;
mod types;
mod wire;

pub use describe::{Options, SLICE_LIMIT, describe};
pub use index::Index;
pub use kind::Kind;
pub use strategy::StrategyFile;
pub use types::{dtype_named, type_name};
