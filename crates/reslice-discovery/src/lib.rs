//! Finds the saves of a training run, and picks the one to use. Knows no one framework: each is a [`Family`].
//!
//! ```
//! use reslice_core::{Error, Location, Notes, Result, State};
//! use reslice_discovery::{Family, Finder, Folder, Found, Need, Save, Selection};
//!
//! /// A save is a folder with `weights`, and is complete once it has `done`.
//! struct Toy;
//!
//! impl Family for Toy {
//!     fn name(&self) -> &'static str {
//!         "toy"
//!     }
//!     fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
//!         Ok(folder.has_file("weights").then(|| Save::new("toy", &folder.location, folder.location.clone()).into()))
//!     }
//!     fn check(&self, save: &Save, _: Need) -> Vec<Error> {
//!         save.path.join("done").open().err().into_iter().map(Error::from).collect()
//!     }
//! }
//!
//! let root = tempfile::tempdir()?;
//! for file in ["step_9/weights", "step_9/done", "step_10/weights"].map(|name| root.path().join(name)) {
//!     std::fs::create_dir_all(file.parent().unwrap())?;
//!     std::fs::write(file, "1")?;
//! }
//! let finder = Finder::new(vec![&Toy], Selection::default(), Notes::default());
//! assert_eq!(finder.for_reading(&Location::local(root.path()), State::Model)?.step, Some(9));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod choose;
mod family;
mod finder;
mod history;
mod list;
mod pruned;
mod resume;
mod run;
mod series;
mod signs;
mod tracker;
mod trainer;
mod weights;
mod within;

pub use choose::{Chosen, fail_on_outage};
pub use family::{Family, Folder, Found, Need, Save, Selection};
pub use finder::{Contents, Finder};
pub use history::SaveName;
pub use pruned::{Advance, PrunedFile, Pruning};
pub use reslice_conventions::StepName;
pub use resume::{Demands, Status};
pub use run::{Candidate, Run};
pub use tracker::Tracker;
