//! The model behind reslice: a checkpoint is a set of whole tensors whose elements lie in pieces of files.
//!
//! A [`Tensor`] is a stack of operators over stored bytes. Building one reads nothing.
//!
//! ```
//! use reslice_core::{DType, Region, Span, Tensor};
//!
//! let rank = |name| Tensor::stored(Span::memory(name, vec![0; 24]), DType::F32, vec![2, 3]);
//! let whole = Tensor::concat(vec![rank("rank 0")?, rank("rank 1")?], 1)?;
//! assert_eq!(whole.shape(), [2, 6]);
//! assert_eq!(whole.slice(&Region::from(vec![0..1, 2..5]))?.byte_len(), 12);
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod allow;
mod checkpoint;
mod dims;
mod dtype;
mod error;
mod kernel;
mod loss;
mod message;
mod nesting;
mod notes;
mod op;
mod output;
mod region;
mod setting;
mod slices;
mod tensor;
mod tiles;
mod training;
mod widen;

pub use allow::Allow;
pub use checkpoint::{Checkpoint, Entry, Extras, Key, Role, SideFile, State};
pub use dims::Dims;
pub use dtype::DType;
pub use error::{Error, Optional, Result};
pub use kernel::{GROUP_LEN, Kernel};
pub use loss::{Loss, LossKind};
pub use message::{Message, MessageBuilder, Spelling};
pub use nesting::{
    KeyStyle, KeyedFolder, KeyedValue, NamedBuckets, Nesting, OptimizerKeys, SavedValue, StoredKey,
    ValueContent,
};
pub use notes::Notes;
pub use op::{Complaint, ElementOp, Op, Piece, Pieces, Rank, Replicas, Stored};
pub use output::{CrcEncoding, Output, OutputFile, Segment};
pub use region::{Region, element_count, row_major_strides};
pub use reslice_pickle::Value;
pub use reslice_store::{Checksum, Covered, Location, Span};
pub use setting::{Hint, Setting};
pub use slices::{Slice, Slices};
pub use tensor::Tensor;
pub use tiles::Tiles;
pub use training::{
    Batch, Grid, Group, LossScale, Member, MemberId, Optimizer, OptimizerKind, Parameter,
    Placement, Progress, Remainder, Scheduler, SchedulerKind, Training,
};
