//! Finds, inspects, merges, reshards and converts training checkpoints, without their frameworks.
//!
//! Each function takes a source, which is a file, a save or a run's root, and [`Options`]. An [`Error`] names the
//! options that would help as values, in the [hints](Message::hints) of its [message](Error::message), and a [`Report`]
//! lists what an output [lacks](Report::losses) of its source.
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

mod commit;
pub mod compat;
mod context;
mod edits;
mod ema;
mod formats;
mod forms;
mod lora;
mod output;
mod report;
mod request;
mod source;
mod verbs;

pub use compat::zero_to_fp32::{zero_to_fp32, zero_to_lightning};
pub use formats::{convert_formats, formats, reshard_formats};
pub use report::{Averaged, FileReport, LossReport, Report};
pub use request::{ByteSize, Control, Options, Part, parse_dtype, parse_state};
pub use reslice_core::{
    Allow, Checkpoint, DType, Entry, Error, Extras, Hint, Key, Location, Loss, LossKind, Message,
    Notes, Parameter, Rank, Region, Result, Role, Setting, SideFile, Span, Spelling, State, Tensor,
    Training, Value,
};
pub use reslice_exec::Progress;
pub use reslice_models::Evidence;
pub use reslice_plan::edit::nearest;
pub use reslice_store::{Error as StoreError, guard_mappings};
pub use verbs::average::{average, plan_average};
pub use verbs::convert::{convert, plan, reshard, write};
pub use verbs::diff::{Diff, Difference, Totals, diff};
pub use verbs::inspect::{Inspection, OtherSave, TensorInfo, Tie, inspect};
pub use verbs::latest::{Latest, SaveInfo, latest, saves};
pub use verbs::models::{ModelFile, model, models};
pub use verbs::open::{Opened, explain, open};
pub use verbs::prune::{Fate, Pruned, PrunedSave, prune};
pub use verbs::stats::{Holder, Search, Stats, TensorStats, stats};
pub use verbs::verify::{Verification, verify};
pub use verbs::watch::{Watched, watch};
pub use verbs::{memory, strategy, tree, workers};
