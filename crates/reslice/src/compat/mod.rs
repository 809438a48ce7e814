//! What the replacements for the frameworks' own scripts and helpers need beyond the usual calls.
//!
//! Python's `reslice.compat` is built on these.

mod overwrite;
mod steps;
mod unify;
pub(crate) mod zero_to_fp32;

pub use overwrite::{Files, overwrite};
pub use steps::{newest_step, tracked_step};
pub use unify::unify;
