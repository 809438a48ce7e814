//! The saves of a run, before any is checked.

use reslice_conventions::{StepName, decimal};
use reslice_core::{Location, Result};
use reslice_store::Entry;

use crate::{Found, Save, Tracker};

/// The saves under a path, none of them checked yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// The path as given.
    pub path: Location,
    /// Newest first.
    pub candidates: Vec<Candidate>,
    /// The file that names one of them, if there is one.
    pub tracker: Option<Tracker>,
}

/// A save, or a folder whose name says that it should be one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// What a job resumes from.
    pub path: Location,
    /// The folder that holds it, and its tracker.
    pub root: Location,
    /// Its name within the run.
    pub tag: String,
    /// Its step, where that is known.
    pub step: Option<u64>,
    /// `None` for a step folder that has not been looked into.
    pub(crate) save: Option<Save>,
}

impl Candidate {
    /// Its [epoch and the step within it](Save::position), where names give those.
    pub fn position(&self) -> Option<(u64, u64)> {
        self.save.as_ref()?.position
    }

    /// Those of its files that are there now, by their paths within it.
    pub fn files(&self) -> Result<Vec<Entry>> {
        if self.path.is_folder()? {
            return Ok(self.path.walk()?);
        }
        let files = match &self.save {
            Some(save) if !save.files.is_empty() => save.files.as_slice(),
            _ => std::slice::from_ref(&self.path),
        };
        let mut entries = Vec::new();
        for file in files {
            if let Some(stat) = file.stat()? {
                let name = file.name();
                entries.push(Entry { name, stat });
            }
        }
        Ok(entries)
    }

    /// The folder `name` in `root`, which has not been looked into.
    pub(crate) fn of_folder(root: &Location, name: &str, step: Option<u64>) -> Self {
        Self {
            path: root.join(name),
            root: root.clone(),
            tag: name.into(),
            step,
            save: None,
        }
    }
}

impl From<Save> for Candidate {
    fn from(mut save: Save) -> Self {
        for folder in [save.root.clone(), save.root.parent()] {
            if let Some(name) = StepName::parse(&folder.name()) {
                save.step = save.step.or(name.step());
                save.step_folder = Some(folder);
                break;
            }
        }
        Self {
            path: save.path.clone(),
            root: save.root.clone(),
            tag: save.tag.clone(),
            step: save.step,
            save: Some(save),
        }
    }
}

impl Run {
    pub(crate) fn of(path: &Location, found: Found) -> Self {
        Self {
            path: path.clone(),
            candidates: found.saves.into_iter().map(Candidate::from).collect(),
            tracker: found.tracker,
        }
    }

    /// The index of the candidate that the tracker names.
    pub(crate) fn tracked(&self) -> Option<usize> {
        let tag = &self.tracker.as_ref()?.tag;
        if let Some(index) = self.candidates.iter().position(|it| &it.tag == tag) {
            return Some(index);
        }
        let step = decimal(tag)?;
        self.candidates.iter().position(|it| it.step == Some(step))
    }
}
