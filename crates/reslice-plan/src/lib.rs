//! Edits of checkpoints, and their lowering to strided copies. Reads no tensor data, and knows no framework.
//!
//! ```
//! use reslice_core::{DType, Span, Tensor};
//! use reslice_plan::{Choice, lower};
//!
//! let rank = |name| Tensor::stored(Span::memory(name, vec![0; 24]), DType::F32, vec![2, 3]);
//! let whole = Tensor::concat(vec![rank("rank 0")?, rank("rank 1")?], 1)?;
//! let work = lower(&whole, 0..whole.element_count(), &Choice::default())?;
//! let copies: Vec<_> = work.copies.iter().map(|copy| (copy.source.name(), copy.out)).collect();
//! assert_eq!(copies, [("rank 0", 0), ("rank 1", 12)]);
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod choice;
mod copy;
mod due;
pub mod edit;
mod explain;
mod lattice;
mod lower;
mod parallel;
pub mod rules;
mod schedule;
mod shares;
mod siblings;
mod survey;
mod tiling;

pub use choice::Choice;
pub use copy::{Comparison, Computation, Extent, Operand, Step, StridedCopy, Work};
pub use due::{Intake, Taken};
pub use explain::explain;
pub use lower::{lower, outline};
pub use parallel::in_parallel;
pub use schedule::{Block, Schedule, Sizes};
pub use shares::shares;
pub use survey::{FilePlan, Plan};
