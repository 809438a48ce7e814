//! Lists what may be saves under a path, by names alone wherever names will do.

use std::cmp::Reverse;

use reslice_core::{Error, Location, Result, State};
use reslice_store::Entry;

use crate::steps::{StepName, decimal};
use crate::{Finder, Folder, Found, Need, Save, Tracker};

const LONE_FILES: &[&str] = &[".pt", ".pth", ".bin", ".ckpt", ".safetensors"];
const NESTS: &[&str] = &["checkpoints", "checkpoint"];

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
        let listed = self
            .save
            .as_ref()
            .map(|save| save.files.as_slice())
            .filter(|files| !files.is_empty());
        let entry = |file: &Location| {
            file.stat()
                .map(|stat| {
                    Some(Entry {
                        name: file.name(),
                        stat: stat?,
                    })
                })
                .transpose()
        };
        Ok(listed
            .unwrap_or(std::slice::from_ref(&self.path))
            .iter()
            .filter_map(entry)
            .collect::<Result<_, _>>()?)
    }
}

impl From<Save> for Candidate {
    fn from(mut save: Save) -> Self {
        let around = [save.root.clone(), save.root.parent()];
        if let Some((name, folder)) = around
            .into_iter()
            .find_map(|folder| Some((StepName::parse(&folder.name())?, folder)))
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
        let by_tag = self
            .candidates
            .iter()
            .position(|candidate| &candidate.tag == tag);
        by_tag.or_else(|| {
            decimal(tag).and_then(|step| self.candidates.iter().position(|c| c.step == Some(step)))
        })
    }
}

impl Finder<'_> {
    /// The saves under `path`, which is a file, a save or a run's root.
    ///
    /// A trainer's root may hold the final weights beside its step folders. `prefer_steps` says which count then.
    pub fn list(&self, path: &Location, prefer_steps: bool) -> Result<Run> {
        let stat = path
            .stat()?
            .ok_or_else(|| Error::no_save(format!("{path} does not exist")))?;
        if !stat.is_folder {
            let save = self
                .families
                .iter()
                .find_map(|family| family.find_by_file(path).transpose())
                .transpose()?;
            return Ok(Run::of(
                path,
                save.ok_or_else(|| Error::damaged(path, "it is no checkpoint in a known format"))?
                    .into(),
            ));
        }
        let folder = Folder::list(path)?;
        let run = match self.list_folder(&folder, prefer_steps)? {
            Some(run) => run,
            None => self.list_nested(&folder)?,
        };
        match &run.tracker {
            _ if !run.candidates.is_empty() => Ok(Run {
                path: path.clone(),
                ..run
            }),
            Some(Tracker { file, tag }) => Err(Error::incomplete(format!(
                "{file} names the save {tag:?}, but no save is there"
            ))),
            None => {
                let suffix = self
                    .selection
                    .suffix
                    .as_ref()
                    .map(|suffix| format!(" with the suffix {suffix:?}"));
                let lone = folder
                    .files()
                    .find(|name| LONE_FILES.iter().any(|ending| name.ends_with(ending)));
                let hint = lone
                    .map(|name| format!(" in a known layout; to read {name}, give its own path"));
                Err(Error::no_save(format!(
                    "{path} holds no checkpoint{}",
                    suffix.or(hint).unwrap_or_default()
                )))
            }
        }
    }

    fn list_folder(&self, folder: &Folder, prefer_steps: bool) -> Result<Option<Run>> {
        let offer = |folder: &Folder| {
            Ok::<_, Error>(
                self.offer(folder)?
                    .map(|found| Run::of(&folder.location, found)),
            )
        };
        // Without its folders, or a family would look into a thousand steps.
        let own_weights = || {
            let entries = folder
                .entries
                .iter()
                .filter(|entry| !entry.stat.is_folder)
                .cloned()
                .collect();
            let own = offer(&Folder {
                location: folder.location.clone(),
                entries,
            })?;
            Ok::<_, Error>(own.filter(|own| !own.candidates.is_empty()))
        };
        if !folder.folders().any(|name| StepName::parse(name).is_some()) {
            let run = offer(folder)?;
            if !prefer_steps && run.as_ref().is_some_and(|run| is_kept_aside(run, folder)) {
                let is_sound = |own: &Run| {
                    self.complete(&own.candidates[0], Need::Tensors(State::Model))
                        .is_ok()
                };
                return Ok(own_weights()?.filter(is_sound).or(run));
            }
            return Ok(run);
        }
        let tag_tracker = Tracker::of_tag(folder)?;
        if tag_tracker.is_some()
            && let Some(tags) =
                offer(folder)?.filter(|run| run.tracker.is_some() && !run.candidates.is_empty())
        {
            return Ok(Some(tags));
        }
        if !prefer_steps && let Some(own) = own_weights()? {
            return Ok(Some(own));
        }
        let tracker = Tracker::of_step(folder)?.or(tag_tracker);
        Ok(Some(Run {
            path: folder.location.clone(),
            candidates: self.step_folders(folder),
            tracker,
        }))
    }

    /// Tags count among them, or one export in `checkpoint-1` would hide a whole run.
    fn step_folders(&self, folder: &Folder) -> Vec<Candidate> {
        let mut steps = Vec::new();
        for (tag, name) in folder
            .folders()
            .filter_map(|tag| Some((tag, step_or_tag(tag)?)))
        {
            let (path, root) = (folder.location.join(tag), folder.location.clone());
            let mut candidate = Candidate {
                path,
                root,
                tag: tag.into(),
                step: name.step(),
                save: None,
            };
            let is_unnumbered = name == StepName::Unnumbered;
            if is_unnumbered {
                candidate.step = self
                    .open(&candidate)
                    .ok()
                    .and_then(|save| self.step_of(&save));
            }
            let newness = if is_unnumbered {
                candidate.step.or(Some(u64::MAX))
            } else {
                candidate.step
            };
            let modified = folder.entry(tag).and_then(|entry| entry.stat.modified);
            steps.push(((newness, tag.starts_with("last"), modified), candidate));
        }
        steps.sort_by_key(|(newness, _)| Reverse(*newness));
        steps.into_iter().map(|(_, candidate)| candidate).collect()
    }

    /// The saves one level down: in `checkpoints/`, or else in folders of any name.
    fn list_nested(&self, folder: &Folder) -> Result<Run> {
        let nest = NESTS
            .iter()
            .find_map(|name| folder.subfolder(name).transpose())
            .transpose()?;
        if let Some(run) = nest
            .as_ref()
            .map(|nest| self.list_folder(nest, true))
            .transpose()?
            .flatten()
        {
            return Ok(Run {
                tracker: run
                    .tracker
                    .map_or_else(|| Tracker::of_step(folder), |own| Ok(Some(own)))?,
                ..run
            });
        }
        let mut candidates = self.any_folders(folder)?;
        if let Some(nest) = nest.as_ref().filter(|_| candidates.is_empty()) {
            candidates = self.any_folders(nest)?;
        }
        let tracker = Tracker::of_step(folder)?.map_or_else(
            || nest.as_ref().map_or(Ok(None), Tracker::of_step),
            |own| Ok(Some(own)),
        )?;
        Ok(Run {
            path: folder.location.clone(),
            candidates,
            tracker,
        })
    }

    /// Folders whose names say nothing go by the step that they record, and then by their time.
    fn any_folders(&self, folder: &Folder) -> Result<Vec<Candidate>> {
        let mut found = Vec::new();
        for entry in folder
            .visible_folders()
            .filter_map(|name| folder.entry(name))
        {
            let path = folder.location.join(&entry.name);
            let Some(inner) = self.offer(&Folder::list(&path)?)? else {
                continue;
            };
            let step = inner.saves.first().and_then(|save| self.step_of(save));
            let candidate = Candidate {
                path,
                root: folder.location.clone(),
                tag: entry.name.clone(),
                step,
                save: None,
            };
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
        let save = inner.and_then(|inner| {
            inner
                .candidates
                .get(inner.tracked().unwrap_or(0))?
                .save
                .clone()
        });
        let save = save.ok_or_else(|| {
            Error::incomplete(format!(
                "{} holds no checkpoint in a known format",
                candidate.path
            ))
        })?;
        Ok(Save {
            step: candidate.step.or(save.step),
            step_folder: Some(candidate.path.clone()),
            ..save
        })
    }
}

fn step_or_tag(name: &str) -> Option<StepName> {
    StepName::parse(name).or_else(|| StepName::of_tag(name))
}

/// Whether the saves lie in folders such as `backup/`, which neither a tracker nor a step marks as the run of `folder`.
fn is_kept_aside(run: &Run, folder: &Folder) -> bool {
    let is_aside = |save: &Candidate| {
        save.path.path() == folder.location.join(&save.tag).path()
            && folder
                .entry(&save.tag)
                .is_some_and(|entry| entry.stat.is_folder)
            && step_or_tag(&save.tag).is_none()
    };
    run.tracker.is_none() && !run.candidates.is_empty() && run.candidates.iter().all(is_aside)
}
