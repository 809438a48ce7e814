//! Finds, inspects, merges, reshards and converts training checkpoints, without their frameworks.
//!
//! Each function takes a source, which is a file, a save or a run's root, and the command line's [`Options`].
//!
//! ```
//! use reslice::{Checkpoint, DType, Entry, Location, Options, Role, Span, Tensor};
//!
//! let folder = tempfile::tempdir()?;
//! let [source, target] = ["model.pt", "model.safetensors"].map(|name| Location::local(folder.path().join(name)));
//! let ones = Tensor::stored(Span::memory("ones", [1f32; 6].map(f32::to_le_bytes).concat()), DType::F32, vec![2, 3])?;
//! let checkpoint = Checkpoint { entries: vec![Entry::new("w", ones, Role::Weight)], ..Checkpoint::default() };
//! reslice::write(checkpoint, &source, &Options::default())?;
//!
//! let mut options = Options::default();
//! options.dtype = Some(DType::BF16);
//! reslice::convert(&source, Some(&target), &options)?;
//!
//! let opened = reslice::open(&target, &Options::default())?;
//! assert_eq!(opened.checkpoint.entries[0].tensor.to_string(), "bfloat16 [2, 3]");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod code;
mod convert;
mod deliver;
mod describe;
mod diff;
mod edit;
mod existing;
mod exports;
mod guard;
mod inspect;
mod job;
mod latest;
pub mod memory;
mod open;
mod options;
mod origin;
mod per_file;
mod privacy;
mod records;
mod report;
mod same_bytes;
mod sha256;
mod shared_output;
mod shares;
mod stale;
pub mod stand_in;
mod stats;
pub mod strategy;
pub mod tree;
mod unheeded;
mod values;
mod verify;
mod watch;
pub mod workers;
mod zero_to_fp32;

pub use convert::{convert, plan, reshard, write};
pub use diff::{Diff, Difference, diff};
pub use inspect::{Inspection, TensorInfo, inspect};
pub use latest::{Latest, SaveInfo, latest, saves};
pub use open::{Opened, explain, open};
pub use options::{Control, Options};
pub use report::{FileReport, Report};
pub use reslice_core::{
    Allow, Checkpoint, DType, Entry, Error, Extras, Hint, Key, Location, Loss, LossKind, Message,
    Notes, Parameter, Rank, Region, Result, Role, Setting, SideFile, Span, Spelling, State, Tensor,
    Training, Value,
};
pub use reslice_exec::Progress;
pub use reslice_plan::edit::nearest;
pub use reslice_store::{Error as StoreError, guard_mappings};
pub use stats::{Holder, Stats, TensorStats, stats};
pub use values::{ByteSize, Part, parse_dtype, parse_state};
pub use verify::{Verification, verify};
pub use watch::{Watched, watch};
pub use zero_to_fp32::{zero_to_fp32, zero_to_lightning};

/// The names that [`Options::to`] takes.
pub fn formats() -> Vec<&'static str> {
    let names: std::collections::BTreeSet<_> = reslice_frameworks::writers()
        .map(|writer| writer.name)
        .collect();
    names.into_iter().collect()
}
