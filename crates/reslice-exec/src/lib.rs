//! Runs copies: the only code of reslice that moves tensor bytes. Memory is threads x block, whatever the tensors.
//!
//! ```
//! use reslice_core::{DType, Span, Tensor};
//!
//! let stored = Span::memory("example", [1.0f32, -2.5].map(f32::to_le_bytes).concat());
//! let half = Tensor::stored(stored, DType::F32, vec![2])?.cast(DType::BF16)?;
//! assert_eq!(reslice_exec::read(&half)?, [0x80, 0x3F, 0x20, 0xC0]);
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod cast;
mod checksums;
mod compare;
mod compute;
mod elementwise;
mod executor;
mod fill;
mod gather;
mod in_order;
mod kernels;
mod numbers;
mod peek;
mod read;
mod scan;
mod tally;
mod transpose;
mod write;

pub use executor::{Executor, Progress, Settings};
pub use numbers::Moments;
pub use peek::{have_equal_ends, read_count, read_number};
pub use read::{read, read_checked};
pub use scan::Summary;
