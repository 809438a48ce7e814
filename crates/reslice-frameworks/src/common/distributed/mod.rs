//! The saves of `torch.distributed` jobs, which the `dcp` and `fsdp` families share.
//!
//! Such a save is a tree of folders. Each folder of tensors is a [`Part`], either DCP or one file for each rank, and one
//! save may have both. This module finds the parts and handles all else. Each family handles one [`Form`] of part.

mod audit;
mod check;
pub(crate) mod flatten;
pub(crate) mod optimizer;
pub(crate) mod pickled;
mod read;
pub(crate) mod run;
pub(crate) mod side_files;
mod survey;

use reslice_core::{Checkpoint, Error, Nesting, Notes, Rank, Result};
use reslice_discovery::{Folder, Need};

use crate::{Audit, ReadOptions};
pub(crate) use audit::{audit, checksums_in};
pub(crate) use check::check;
pub(crate) use read::{read, read_other_folder};
pub(crate) use survey::{Form, Part, Survey};

/// What a family does with the parts of its own form.
pub(crate) trait PartReader: Sync {
    /// Whether `folder` is such a part, finished or not.
    fn recognizes(&self, folder: &Folder) -> bool;

    /// Whether a file of this name in such a part is its own, and not a side file.
    fn owns(&self, file_name: &str) -> bool;

    /// Adds what keeps `part` from being complete, and gives its number of ranks if that is known.
    fn check(&self, part: &Part, need: Need, problems: &mut Vec<Error>) -> Option<Rank>;

    /// Adds the checksums that `part` records.
    fn audit(&self, part: &Part, audit: &mut Audit);

    /// Reads `main`, and the optimizer's part if that lies apart.
    fn read(
        &self,
        main: &Part,
        optimizer: Option<&Part>,
        options: &ReadOptions,
        notes: &Notes,
    ) -> Result<PartContents>;
}

/// What a [`PartReader`] finds.
#[derive(Default)]
pub(crate) struct PartContents {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) nesting: Nesting,
    /// For a form that does not record whole shapes: the warning, unless a config confirms them.
    pub(crate) shape_warning: Option<String>,
}
