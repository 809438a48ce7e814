//! Lists what may be saves under a path, by names alone wherever names will do.

use std::cmp::Reverse;

use reslice_core::{Error, Location, Result};

use crate::steps::{StepName, decimal};
use crate::{Finder, Folder, Found, Save, Tracker};

const STEP_TRACKER: &str = "latest_checkpointed_iteration.txt";
const TAG_TRACKERS: &[&str] = &["latest", "latest_universal"];
const LONE_FILES: &[&str] = &[".pt", ".pth", ".bin", ".ckpt", ".safetensors"];
const NESTS: &[&str] = &["checkpoints", "checkpoint"];

/// The saves under a path, none of them checked yet.
#[derive(Clone, Debug)]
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
}

impl From<Save> for Candidate {
    fn from(mut save: Save) -> Self {
        let around = [save.root.clone(), save.root.parent()];
        if let Some((name, folder)) =
            around.into_iter().find_map(|folder| Some((StepName::parse(&folder.name())?, folder)))
        {
            (save.step, save.step_folder) = (save.step.or(name.step()), Some(folder));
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
        let by_tag = self.candidates.iter().position(|candidate| &candidate.tag == tag);
        by_tag.or_else(|| decimal(tag).and_then(|step| self.candidates.iter().position(|c| c.step == Some(step))))
    }
}

impl Finder<'_> {
    /// The saves under `path`, which is a file, a save or a run's root.
    ///
    /// A trainer's root may hold the final weights beside its step folders. `prefer_steps` says which count then.
    pub fn list(&self, path: &Location, prefer_steps: bool) -> Result<Run> {
        let stat = path.stat()?.ok_or_else(|| Error::NoSave(format!("{path} does not exist")))?;
        if !stat.is_folder {
            let save = self.families.iter().find_map(|family| family.find_by_file(path).transpose()).transpose()?;
            return Ok(Run::of(
                path,
                save.ok_or_else(|| Error::damaged(path, "it is no checkpoint in a known format"))?.into(),
            ));
        }
        let folder = Folder::list(path)?;
        let run = match self.list_folder(&folder, prefer_steps)? {
            Some(run) => run,
            None => self.list_nested(&folder)?,
        };
        match &run.tracker {
            _ if !run.candidates.is_empty() => Ok(Run { path: path.clone(), ..run }),
            Some(Tracker { file, tag }) => {
                Err(Error::Incomplete(format!("{file} names the save {tag:?}, but no save is there")))
            }
            None => {
                let suffix = self.selection.suffix.as_ref().map(|suffix| format!(" with the suffix {suffix:?}"));
                let lone = folder.files().find(|name| LONE_FILES.iter().any(|ending| name.ends_with(ending)));
                let hint = lone.map(|name| format!(" in a known layout; to read {name}, give its own path"));
                Err(Error::NoSave(format!("{path} holds no checkpoint{}", suffix.or(hint).unwrap_or_default())))
            }
        }
    }

    fn list_folder(&self, folder: &Folder, prefer_steps: bool) -> Result<Option<Run>> {
        let steps = self.step_folders(folder)?;
        let offer = |folder: &Folder| Ok(self.offer(folder)?.map(|found| Run::of(&folder.location, found)));
        let own = if steps.is_empty() || TAG_TRACKERS.iter().any(|name| folder.has_file(name)) {
            offer(folder)
        } else if prefer_steps {
            Ok(None)
        } else {
            // Without its folders, or a family would look into a thousand steps.
            let entries = folder.entries.iter().filter(|entry| !entry.stat.is_folder).cloned().collect();
            offer(&Folder { location: folder.location.clone(), entries })
        };
        match own {
            Ok(own) if !steps.is_empty() && own.as_ref().is_none_or(|own| own.candidates.is_empty()) => {
                Ok(Some(Run { path: folder.location.clone(), candidates: steps, tracker: step_tracker(folder)? }))
            }
            own => own,
        }
    }

    fn step_folders(&self, folder: &Folder) -> Result<Vec<Candidate>> {
        let mut steps = Vec::new();
        for (tag, name) in folder.folders().filter_map(|tag| Some((tag, StepName::parse(tag)?))) {
            let (path, root) = (folder.location.join(tag), folder.location.clone());
            let mut candidate = Candidate { path, root, tag: tag.into(), step: name.step(), save: None };
            if name == StepName::Last {
                candidate.step = self.open(&candidate).ok().and_then(|save| self.step_of(&save));
            }
            let newness = if name == StepName::Last { candidate.step.or(Some(u64::MAX)) } else { candidate.step };
            steps.push((
                (newness, name == StepName::Last, folder.entry(tag).and_then(|entry| entry.stat.modified)),
                candidate,
            ));
        }
        steps.sort_by_key(|(newness, _)| Reverse(*newness));
        Ok(steps.into_iter().map(|(_, candidate)| candidate).collect())
    }

    /// The saves one level down: in `checkpoints/`, or else in folders of any name.
    fn list_nested(&self, folder: &Folder) -> Result<Run> {
        let nest = NESTS.iter().find_map(|name| folder.subfolder(name).transpose()).transpose()?;
        if let Some(run) = nest.as_ref().map(|nest| self.list_folder(nest, true)).transpose()?.flatten() {
            return Ok(Run { tracker: run.tracker.map_or_else(|| step_tracker(folder), |own| Ok(Some(own)))?, ..run });
        }
        let mut candidates = self.any_folders(folder)?;
        if let Some(nest) = nest.as_ref().filter(|_| candidates.is_empty()) {
            candidates = self.any_folders(nest)?;
        }
        let tracker =
            step_tracker(folder)?.map_or_else(|| nest.as_ref().map_or(Ok(None), step_tracker), |own| Ok(Some(own)))?;
        Ok(Run { path: folder.location.clone(), candidates, tracker })
    }

    /// Folders whose names say nothing go by the step that they record, and then by their time.
    fn any_folders(&self, folder: &Folder) -> Result<Vec<Candidate>> {
        let mut found = Vec::new();
        for entry in folder.entries.iter().filter(|entry| entry.stat.is_folder && !is_aside(&entry.name)) {
            let path = folder.location.join(&entry.name);
            let Some(inner) = self.offer(&Folder::list(&path)?)? else { continue };
            let step = inner.saves.first().and_then(|save| self.step_of(save));
            let candidate =
                Candidate { path, root: folder.location.clone(), tag: entry.name.clone(), step, save: None };
            found.push((entry.stat.modified, candidate));
        }
        found.sort_by_key(|(modified, candidate)| Reverse((candidate.step, *modified)));
        if let [(_, first), (_, second), ..] = found.as_slice()
            && first.step == second.step
        {
            self.notes.warn(format!(
                "no step tells {} from {}, so the one changed last counts as newer",
                first.path, second.path
            ));
        }
        Ok(found.into_iter().map(|(_, candidate)| candidate).collect())
    }

    /// The save that `candidate` is or holds, unchecked.
    pub(crate) fn open(&self, candidate: &Candidate) -> Result<Save> {
        if let Some(save) = &candidate.save {
            return Ok(save.clone());
        }
        let found = self.offer(&Folder::list(&candidate.path)?)?;
        let inner = found.map(|found| Run::of(&candidate.path, found));
        let save = inner.and_then(|inner| inner.candidates.get(inner.tracked().unwrap_or(0))?.save.clone());
        let save =
            save.ok_or_else(|| Error::Incomplete(format!("{} holds no checkpoint in a known format", candidate.path)))?;
        Ok(Save { step: candidate.step.or(save.step), step_folder: Some(candidate.path.clone()), ..save })
    }
}

/// Hidden folders, and those that a trainer is still writing, are never saves.
fn is_aside(name: &str) -> bool {
    name.starts_with('.') || name.starts_with("tmp-") || name.ends_with(".tmp") || name == "lost+found"
}

fn step_tracker(folder: &Folder) -> Result<Option<Tracker>> {
    if !folder.has_file(STEP_TRACKER) {
        return Ok(None);
    }
    let file = folder.location.join(STEP_TRACKER);
    Ok(Some(Tracker { tag: file.read_text()?.trim().into(), file }))
}
