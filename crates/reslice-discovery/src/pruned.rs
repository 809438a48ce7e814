//! The notes that `prune` leaves, so that no save from which it has taken a file counts as one to resume from.
//!
//! A journal in the run's folder lists the saves that are being deleted, and goes when they are gone. A marker stays
//! with a save for good, if something of the save does. Both list each file with its size and time: a job that has
//! written the same step anew has made other files, and a note about the old ones is then void.

use std::time::UNIX_EPOCH;

use reslice_core::{Error, Location, Optional, Result};
use reslice_store::Stat;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::within::{is_role, whole_folder};
use crate::{Candidate, Finder, Folder, Save, StepName};

/// What `prune` does to one save.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Pruning {
    /// The save's folder, or its first file, within the run's folder.
    pub save: String,
    /// The save's step.
    pub step: Option<u64>,
    /// Whether its weights stay.
    pub keeps_weights: bool,
    /// Whether they are in [`EXPORT`](Self::EXPORT) or [`EXPORT_FOLDER`](Self::EXPORT_FOLDER) now.
    pub has_export: bool,
    /// Whether a deleted save gets a marker, since what stays in its folder could be taken for a save.
    pub leaves_marker: bool,
    /// The metrics that the save recorded.
    pub metrics: Vec<(String, f64)>,
    /// The files that go or are replaced, in that order.
    pub files: Vec<PrunedFile>,
    /// The folders that go if they are empty then, the deepest first.
    pub folders: Vec<String>,
}

/// A file as it was before `prune`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PrunedFile {
    /// Its path from the note's base: the save's folder for a marker in one, and else the run's.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// When it was written, in seconds.
    pub modified: Option<u64>,
    /// The size of the file that replaces it, if one does.
    pub bytes_after: Option<u64>,
}

/// How far a [`Pruning`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advance {
    /// All files are as they were.
    Untouched,
    /// Some are.
    Begun,
    /// None is.
    Done,
    /// Something else has written one of the files since.
    Void,
}

impl Pruning {
    /// The name of the journal.
    pub const JOURNAL: &str = ".reslice-pruning.json";
    /// The name of the marker in a save's folder.
    pub const MARKER: &str = ".reslice-pruned.json";
    /// The name of the file, in a save's folder, that its weights are exported to.
    pub const EXPORT: &str = "stripped.safetensors";
    /// The name of the file beside it that has Lightning's values, such as the hyper-parameters that build the model.
    pub const EXPORT_VALUES: &str = "stripped.meta.pt";
    /// The name of the folder that takes its place for Megatron's weights, which mean nothing without the job's arguments.
    pub const EXPORT_FOLDER: &str = "stripped.dcp";

    /// The marker of a save that is no folder, by its first file.
    pub fn marker_beside(file: &Location) -> Location {
        let name = format!(".{}{}", file.name(), Self::MARKER);
        file.parent().join(name)
    }

    /// The marker of `candidate`, unless it has none or a void one, and the base of its paths.
    pub fn of(candidate: &Candidate) -> Result<Option<(Self, Location)>> {
        let path = &candidate.path;
        let (marker, base) = match path.is_folder()? {
            true => (path.join(Self::MARKER), path),
            false => (Self::marker_beside(path), &candidate.root),
        };
        Ok(Self::in_force(&marker, base)?.map(|pruning| (pruning, base.clone())))
    }

    fn in_force(marker: &Location, base: &Location) -> Result<Option<Self>> {
        let Some(pruning) = read::<Self>(marker)? else {
            return Ok(None);
        };
        Ok((pruning.advance(base)? != Advance::Void).then_some(pruning))
    }

    /// The saves in `root` that a `prune` has begun to delete, before it was cut off.
    pub fn unfinished(root: &Location) -> Result<Vec<Self>> {
        let mut begun = Vec::new();
        for pruning in Self::journal(root)? {
            if pruning.has_begun(root)? {
                begun.push(pruning);
            }
        }
        Ok(begun)
    }

    fn journal(root: &Location) -> Result<Vec<Self>> {
        Ok(read(&root.join(Self::JOURNAL))?.unwrap_or_default())
    }

    fn has_begun(&self, root: &Location) -> Result<bool> {
        let advance = self.advance(root)?;
        Ok(matches!(advance, Advance::Begun | Advance::Done))
    }

    /// Whether this entry of the journal is about `candidate`, whose first file may be gone.
    pub fn concerns(&self, candidate: &Candidate) -> bool {
        let is_it = |path: &String| candidate.root.join(path).path() == candidate.path.path();
        is_it(&self.save) || self.files.iter().any(|file| is_it(&file.path))
    }

    /// How far it has come, by the files under `base`.
    pub fn advance(&self, base: &Location) -> Result<Advance> {
        let mut untouched = 0;
        for file in &self.files {
            match Self::locate(base, &file.path)?.stat()? {
                None => {}
                Some(stat) if file.is_still(&stat) => untouched += 1,
                Some(stat) if file.bytes_after == Some(stat.len) => {}
                Some(_) => return Ok(Advance::Void),
            }
        }
        Ok(match untouched {
            0 => Advance::Done,
            count if count == self.files.len() => Advance::Untouched,
            _ => Advance::Begun,
        })
    }

    /// What a note's `path` stands for. It leaves `base` only for the folder of another role, as in `../_critic/`.
    pub fn locate(base: &Location, path: &str) -> Result<Location> {
        if let Some(rest) = path.strip_prefix("../")
            && rest.split('/').next().is_some_and(is_role)
            && is_role(&base.name())
        {
            return Ok(base.parent().inside(rest)?);
        }
        Ok(base.inside(path)?)
    }
}

impl PrunedFile {
    /// The file at `path`, which is to go.
    pub fn new(path: String, stat: &Stat) -> Self {
        Self {
            path,
            bytes: stat.len,
            modified: seconds(stat),
            bytes_after: None,
        }
    }

    /// Whether `stat` is that of the same file.
    pub fn is_still(&self, stat: &Stat) -> bool {
        !stat.is_folder && stat.len == self.bytes && seconds(stat) == self.modified
    }
}

/// An object store gives fractions of a second in its listings only.
fn seconds(stat: &Stat) -> Option<u64> {
    Some(stat.modified?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

fn read<T: DeserializeOwned>(note: &Location) -> Result<Option<T>> {
    if note.is_file().optional()? != Some(true) {
        return Ok(None);
    }
    let text = note.read_text()?;
    serde_json::from_str(&text).map_err(|cause| Error::damaged(note, cause))
}

/// The problem with resuming from `candidate`, if `prune` has been at it.
pub(crate) fn check_pruned(candidate: &Candidate) -> Result<Option<Error>> {
    for pruning in Pruning::journal(&candidate.root)? {
        if pruning.concerns(candidate) && pruning.has_begun(&candidate.root)? {
            return Ok(Some(Error::incomplete("prune has begun to delete it")));
        }
    }
    Ok(Pruning::of(candidate)?.map(|(pruning, _)| {
        Error::incomplete(match pruning.keeps_weights {
            true => "prune has left only its weights",
            false => "prune has deleted it, and left only files that were not part of the save",
        })
    }))
}

impl Finder<'_> {
    /// The weights that `prune` has exported from the save in `folder`, as that folder's save.
    pub(crate) fn export_in(&self, folder: &Folder) -> Result<Option<Candidate>> {
        if !folder.has_file(Pruning::EXPORT) && !folder.has_folder(Pruning::EXPORT_FOLDER) {
            return Ok(None);
        }
        let place = &folder.location;
        let pruning = Pruning::in_force(&place.join(Pruning::MARKER), place)?;
        let Some(pruning) = pruning.filter(|pruning| pruning.has_export) else {
            return Ok(None);
        };
        let save = match folder.subfolder(Pruning::EXPORT_FOLDER)? {
            Some(inner) => self.offer(&inner)?.and_then(|mut found| found.saves.pop()),
            None => Some(self.offer_file(&place.join(Pruning::EXPORT))?),
        };
        let Some(mut save) = save else {
            return Ok(None);
        };
        save.step = pruning.step;
        save.tag = place.name();
        Ok(Some(whole_folder(folder, save)))
    }

    /// The same for one of DeepSpeed's tags, which its family lists by name alone.
    pub(crate) fn export_of_tag(&self, tag: &Save) -> Result<Option<Save>> {
        let is_tag = StepName::of_tag(&tag.path.name()).is_some();
        if !is_tag || tag.path.join(Pruning::EXPORT).is_file().optional()? != Some(true) {
            return Ok(None);
        }
        let export = self.export_in(&Folder::list(&tag.path)?)?;
        Ok(export.and_then(|candidate| candidate.save))
    }
}
