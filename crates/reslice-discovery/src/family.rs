//! How a family of checkpoints lists and checks its saves.

use std::sync::Arc;
use std::time::SystemTime;

use reslice_core::{Error, Location, Rank, Result, Setting, State, message};
use reslice_store::Entry;

use crate::Tracker;

/// One framework's way of laying saves out in folders.
///
/// A family looks at one folder at a time. Folders that are named for a step (`global_step_5`, `checkpoint-5`,
/// `iter_0000005`, `release`, `epoch=1-step=5.ckpt`), `checkpoints/`, and `latest_checkpointed_iteration.txt`
/// are common to many families, and this crate handles them: it offers each such folder to the families in turn.
pub trait Family: Send + Sync {
    /// Such as `zero`: what `inspect` calls the format.
    fn name(&self) -> &'static str;

    /// The saves that `folder` is or holds in this family's way, complete or not; `None` if there is no sign of one.
    ///
    /// Go by names where that will do: a root of a thousand saves must not be opened whole. Only the `suffix` and
    /// the `tag` of `selection` matter here, and only to families whose saves they define.
    fn find(&self, folder: &Folder, selection: &Selection) -> Result<Option<Found>>;

    /// The save that `file` stands for, if it is this family's: an index, or one rank's file.
    fn find_by_file(&self, _file: &Location) -> Result<Option<Save>> {
        Ok(None)
    }

    /// All that keeps `save` from being complete, each problem naming its file or rank. Reads headers at most.
    fn check(&self, save: &Save, need: Need) -> Vec<Error>;

    /// How many ranks wrote `save`, where that is recorded.
    fn world_size(&self, _save: &Save) -> Result<Option<Rank>> {
        Ok(None)
    }

    /// What that rank resumes from: its own file, in families whose loaders take one.
    fn rank_path(&self, save: &Save, _rank: Rank) -> Result<Location> {
        Ok(save.path.clone())
    }
}

/// A folder together with its listing, so that each family need not list it again.
#[derive(Clone, Debug)]
pub struct Folder {
    /// Where it is.
    pub location: Location,
    /// What it holds, sorted by name.
    pub entries: Vec<Entry>,
}

impl Folder {
    /// Lists `location`.
    pub fn list(location: &Location) -> Result<Self> {
        Ok(Self {
            location: location.clone(),
            entries: location.list()?,
        })
    }

    /// The file or folder of this name.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries
            .binary_search_by(|entry| entry.name.as_str().cmp(name))
            .ok()
            .map(|index| &self.entries[index])
    }

    /// Whether it holds a file of this name.
    pub fn has_file(&self, name: &str) -> bool {
        self.entry(name).is_some_and(|entry| !entry.stat.is_folder)
    }

    /// Lists the folder of this name within it, if there is one.
    pub fn subfolder(&self, name: &str) -> Result<Option<Self>> {
        if !self.has_folder(name) {
            return Ok(None);
        }
        Self::list(&self.location.join(name)).map(Some)
    }

    /// Whether it holds a folder of this name.
    pub fn has_folder(&self, name: &str) -> bool {
        self.entry(name).is_some_and(|entry| entry.stat.is_folder)
    }

    /// The names of its files.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.entries
            .iter()
            .filter(|entry| !entry.stat.is_folder)
            .map(|entry| entry.name.as_str())
    }

    /// The names of its folders.
    pub fn folders(&self) -> impl Iterator<Item = &str> {
        self.entries
            .iter()
            .filter(|entry| entry.stat.is_folder)
            .map(|entry| entry.name.as_str())
    }

    /// Those of its folders that may be saves: not hidden ones, nor those that a trainer is still writing.
    pub fn visible_folders(&self) -> impl Iterator<Item = &str> {
        let is_unfinished = |name: &str| name.starts_with("tmp-") || name.ends_with(".tmp");
        self.folders().filter(move |name| {
            !(name.starts_with('.') || is_unfinished(name) || *name == "lost+found")
        })
    }
}

/// The files that a job wrote at one step. It may be incomplete.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Save {
    /// The [name](Family::name) of its family.
    pub family: &'static str,
    /// What `latest` prints: the save's folder, or the lowest rank's file where a save is not a folder.
    /// Given as a source, it stands for this very save.
    pub path: Location,
    /// The folder in which the family found it. For ZeRO, the one that holds `latest`.
    pub root: Location,
    /// What [`Selection::tag`] matches: the folder's name, `11_2`, `epoch3`.
    pub tag: String,
    /// What [`Selection::step`] matches. If the family leaves it out, the name of an enclosing step folder gives it.
    pub step: Option<u64>,
    /// The epoch and the step within it, where names give those. No one number then tells it from every other save.
    pub position: Option<(u64, u64)>,
    /// Its files, if they are not simply all that lies under `path`.
    pub files: Vec<Location>,
    /// The step folder that it lies in, such as `checkpoint-5`. Set by this crate.
    pub step_folder: Option<Location>,
    /// The folder of its weights, if those are in another family's format and its own files have only the rest.
    pub weights_folder: Option<Location>,
    /// When it was written, where that is known.
    pub modified: Option<SystemTime>,
    /// The folder of its run, without the saves.
    pub(crate) around: Option<Arc<Folder>>,
}

impl Save {
    /// A save at `path`, found in `root`, whose tag is the last part of `path`.
    pub fn new(family: &'static str, root: &Location, path: Location) -> Self {
        let root = root.clone();
        let tag = path.name();
        Self {
            family,
            path,
            root,
            tag,
            step: None,
            position: None,
            files: Vec::new(),
            step_folder: None,
            weights_folder: None,
            modified: None,
            around: None,
        }
    }

    /// The error for a job that needs both its optimizer and the weights in its [`folder`](Self::weights_folder).
    pub fn weights_apart(&self, folder: &Location) -> Error {
        Error::unsupported(message!(
            "{} has its weights in {folder}, in another format than its optimizer; take one at a time, with {} or {}",
            &self.path,
            Setting::State.to("model"),
            Setting::State.to("optimizer")
        ))
    }

    /// Lists `folder`, to find files that go with this save, such as a config.
    ///
    /// The folder of its run is not listed again for each of a thousand saves, and comes without them.
    pub fn list_around(&self, folder: &Location) -> Result<Folder> {
        match &self.around {
            Some(known) if known.location.to_string() == folder.to_string() => {
                Ok(Folder::clone(known))
            }
            _ => Folder::list(folder),
        }
    }

    /// The same save, at this step.
    pub fn at_step(self, step: Option<u64>) -> Self {
        Self { step, ..self }
    }
}

/// What a family finds in one folder.
#[derive(Clone, Debug)]
pub struct Found {
    /// The saves, newest first. May be empty, if only a tracker is left or the suffix matches nothing.
    pub saves: Vec<Save>,
    /// The family's own tracker, if it has one here.
    pub tracker: Option<Tracker>,
}

impl From<Save> for Found {
    fn from(save: Save) -> Self {
        Self {
            saves: vec![save],
            tracker: None,
        }
    }
}

/// Which save the user asked for. With none of these, the newest complete one.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// The save of this step.
    pub step: Option<u64>,
    /// The save with this [tag](Save::tag).
    pub tag: Option<String>,
    /// Plain text, which the family matches against its files' names.
    pub suffix: Option<String>,
    /// Where there is a tracker, the save that it names and no other.
    pub only_tracked: bool,
    /// In the root of a Trainer run, a `checkpoint-N` and nothing that `save_model` left.
    pub only_resumable: bool,
}

impl Selection {
    /// Any save with this suffix.
    pub fn with_suffix(suffix: Option<String>) -> Self {
        Self {
            suffix,
            ..Self::default()
        }
    }
}

/// What a save must have to count as complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// These tensors. With [`State::All`], an optimizer that was never saved is no fault.
    Tensors(State),
    /// All that the save shows a sign of, since a job will resume from it. This crate also holds it against the
    /// next older save, for parts that are absent altogether.
    Resume,
}
