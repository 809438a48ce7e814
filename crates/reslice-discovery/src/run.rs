//! The saves of a run, before any is checked.

use std::collections::HashSet;
use std::sync::Arc;

use reslice_conventions::scripts::NumberedName;
use reslice_conventions::{StepName, decimal};
use reslice_core::{Location, Result};
use reslice_store::Entry;

use crate::{Folder, Found, Save, SaveName, Tracker};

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
    /// The epoch and the step in its own name.
    pub(crate) named_position: Option<(u64, u64)>,
    /// What the job's other models, such as a critic, saved at the same step.
    pub(crate) other_roles: Vec<Location>,
    /// For [`Save::list_around`].
    pub(crate) around: Option<Arc<Folder>>,
    /// All saves of its run, newest first, if it was listed with others.
    pub(crate) run: Option<Arc<[SaveName]>>,
}

impl Candidate {
    /// Its [epoch and the step within it](Save::position), where names give those.
    pub fn position(&self) -> Option<(u64, u64)> {
        let saved = self.save.as_ref().and_then(|save| save.position);
        self.named_position.or(saved)
    }

    /// Whether names or steps show it to be later than `other`.
    pub fn is_later_than(&self, other: &Self) -> bool {
        if let Some((position, other)) = self.position().zip(other.position()) {
            return position > other;
        }
        if let Some((name, other)) =
            NumberedName::parse(&self.tag).zip(NumberedName::parse(&other.tag))
            && name.series() == other.series()
            && self.step.is_none()
        {
            return name.order() > other.order();
        }
        other.step.is_some() && self.step > other.step
    }

    /// Whether its step is sure to tell it from the run's other saves. A step within an epoch does not.
    pub fn is_told_by_step(&self, save: &Save) -> bool {
        self.named_position.is_none() && (save.position.is_none() || save.step_folder.is_some())
    }

    /// What the job's other models, such as a critic, saved at the same step.
    pub fn other_roles(&self) -> &[Location] {
        &self.other_roles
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
            named_position: None,
            other_roles: Vec::new(),
            around: None,
            run: None,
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
            named_position: None,
            other_roles: Vec::new(),
            around: None,
            run: None,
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

    /// Gives each save the names of all, and what else its folder holds. `listed` may be that folder.
    pub(crate) fn share_listing(&mut self, listed: Folder) -> Result<()> {
        let [first, _, ..] = self.candidates.as_slice() else {
            return Ok(());
        };
        let mut folder = listed;
        if folder.location.path() != first.root.path() {
            folder = Folder::list(&first.root)?;
        }
        let saves: HashSet<_> = self.candidates.iter().map(|it| it.path.name()).collect();
        folder.entries.retain(|entry| !saves.contains(&entry.name));
        let folder = Arc::new(folder);
        let name_of = |candidate: &Candidate| SaveName {
            tag: candidate.tag.clone(),
            step: candidate.step,
        };
        let names: Arc<[_]> = self.candidates.iter().map(name_of).collect();
        for candidate in &mut self.candidates {
            candidate.run = Some(names.clone());
            candidate.around = Some(folder.clone());
        }
        Ok(())
    }

    /// Fails if the tracker leads out of the run. Another save than the one that it means must not be taken.
    pub(crate) fn check_tracker(&self) -> Result<()> {
        self.tracker.as_ref().map_or(Ok(()), Tracker::check)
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
