//! Lists what may be saves under a path, by names alone wherever names will do.

use std::cmp::Reverse;

use reslice_conventions::{CONVENTIONS, StepName, all, lightning, nemo};
use reslice_core::{Error, Location, Optional, Result, State};

use crate::signs::is_weights_file;
use crate::trainer::is_trainers_root;
use crate::{Candidate, Finder, Folder, Need, Run, Save, Tracker};

impl Finder<'_> {
    /// The saves under `path`, which is a file, a save or a run's root.
    ///
    /// A trainer's root may hold the final weights beside its step folders. `prefer_steps` says which count then.
    pub fn list(&self, path: &Location, prefer_steps: bool) -> Result<Run> {
        let Some(reason) = path.store().why_partial()? else {
            return self.list_visible(path, prefer_steps);
        };
        match self.list_visible(path, prefer_steps) {
            // What cannot be seen may still be there, so this is no fresh run.
            Err(Error::NoSave(_)) => Err(Error::incomplete(format!(
                "found no checkpoint at {path}: {reason}"
            ))),
            result => {
                self.notes.warn(reason);
                result
            }
        }
    }

    fn list_visible(&self, path: &Location, prefer_steps: bool) -> Result<Run> {
        let Some(stat) = path.stat()? else {
            return Err(Error::no_save(path.describe_absence()));
        };
        if !stat.is_folder {
            return Ok(Run::of(path, self.offer_file(path)?.into()));
        }
        let folder = Folder::list(path)?;
        let mut run = match self.list_folder(&folder, prefer_steps)? {
            Some(run) => run,
            None => self.list_nested(&folder)?,
        };
        if run.candidates.is_empty() {
            if let Some(tracker) = Tracker::of_tag(&folder)? {
                tracker.check()?;
            }
            return Err(self.nothing_found(&folder, run.tracker));
        }
        run.path = path.clone();
        run.share_listing(folder)?;
        Ok(run)
    }

    fn nothing_found(&self, folder: &Folder, tracker: Option<Tracker>) -> Error {
        if let Some(Tracker { file, tag }) = tracker {
            return Error::incomplete(format!(
                "{file} names the save {tag:?}, but no save is there"
            ));
        }
        let detail = if let Some(suffix) = &self.selection.suffix {
            format!(" with the suffix {suffix:?}")
        } else if let Some(name) = folder.files().find(|name| is_weights_file(name)) {
            format!(" in a known layout; to read {name}, give its own path")
        } else if folder.has_folder(lightning::LOGS_FOLDER) {
            let logs = folder.location.join(lightning::LOGS_FOLDER);
            format!("; Lightning keeps each launch's in {logs}/version_N/checkpoints")
        } else {
            String::new()
        };
        Error::no_save(format!("{} holds no checkpoint{detail}", folder.location))
    }

    pub(crate) fn list_folder(&self, folder: &Folder, prefer_steps: bool) -> Result<Option<Run>> {
        if !folder.folders().any(|name| StepName::parse(name).is_some()) {
            let run = self.run_in(folder)?;
            if !prefer_steps
                && run.as_ref().is_some_and(|run| is_kept_aside(run, folder))
                && let Some(own) = self.own_weights(folder)?
                && self.is_complete(&own.candidates[0], Need::Tensors(State::Model))?
            {
                return Ok(Some(own));
            }
            // As with step folders, the final weights may lie beside `epoch_N`.
            if prefer_steps && run.as_ref().is_some_and(|run| is_own_save(run, folder)) {
                let candidates = self.numbered_folders(folder)?;
                if !candidates.is_empty() {
                    return Ok(Some(Run {
                        path: folder.location.clone(),
                        candidates,
                        tracker: None,
                    }));
                }
            }
            return Ok(run);
        }
        // DeepSpeed's own script knows only its tracker.
        let follows_tag = self.selection.only_tracked && Tracker::of_tag(folder)?.is_some();
        if !follows_tag && is_trainers_root(folder)? {
            return self.trainers_run(folder, prefer_steps).map(Some);
        }
        let tag_tracker = Tracker::of_tag(folder)?;
        if tag_tracker.is_some()
            && let Some(tags) = self.run_in(folder)?
            && tags.tracker.is_some()
            && !tags.candidates.is_empty()
        {
            return Ok(Some(tags));
        }
        if !prefer_steps && let Some(own) = self.own_weights(folder)? {
            return Ok(Some(own));
        }
        let tracker = Tracker::of_step(folder)?.or(tag_tracker);
        Ok(Some(Run {
            path: folder.location.clone(),
            candidates: self.step_folders(folder)?,
            tracker,
        }))
    }

    /// What a family finds in `folder`, or else in one of its folders that a trainer names.
    pub(crate) fn run_in(&self, folder: &Folder) -> Result<Option<Run>> {
        if let Some(export) = self.export_in(folder)? {
            return Ok(Some(Run {
                path: folder.location.clone(),
                candidates: vec![export],
                tracker: None,
            }));
        }
        match self.offer(folder)? {
            Some(found) => Ok(Some(Run::of(&folder.location, found))),
            None => self.run_within(folder),
        }
    }

    /// The saves among the files of `folder`. Its folders are hidden, or a family would look into a thousand steps.
    pub(crate) fn own_weights(&self, folder: &Folder) -> Result<Option<Run>> {
        let mut files = folder.clone();
        files.entries.retain(|entry| !entry.stat.is_folder);
        let run = self.run_in(&files)?;
        Ok(run.filter(|run| !run.candidates.is_empty()))
    }

    /// Tags count among them, or one export in `checkpoint-1` would hide a whole run.
    pub(crate) fn step_folders(&self, folder: &Folder) -> Result<Vec<Candidate>> {
        let mut steps = Vec::new();
        for entry in folder.entries.iter().filter(|entry| entry.stat.is_folder) {
            let Some(name) = step_or_tag(&entry.name) else {
                continue;
            };
            let mut candidate = Candidate::of_folder(&folder.location, &entry.name, name.step());
            let mut order = candidate.step;
            if name == StepName::Unnumbered {
                if let Some(save) = self.open(&candidate).optional()? {
                    candidate.step = self.step_of(&save)?;
                }
                // One whose step cannot be read may be the newest, cut short.
                order = candidate.step.or(Some(u64::MAX));
            }
            let is_last = entry.name.starts_with("last") || nemo::is_last(&entry.name);
            steps.push(((order, is_last, entry.stat.modified), candidate));
        }
        steps.sort_by_key(|(order, _)| Reverse(*order));
        Ok(steps.into_iter().map(|(_, candidate)| candidate).collect())
    }

    /// The saves one level down: in a folder such as `checkpoints/`, or else in folders of any name.
    fn list_nested(&self, folder: &Folder) -> Result<Run> {
        let parent = match all(|trainer| trainer.saves.parents).find(|name| folder.has_folder(name))
        {
            Some(name) => folder.subfolder(name)?,
            None => None,
        };
        if let Some(parent) = &parent
            && let Some(mut run) = self.list_folder(parent, true)?
        {
            if run.tracker.is_none() {
                run.tracker = Tracker::of_step(folder)?;
            }
            return Ok(run);
        }
        if let Some(run) = self.newest_launch(folder)? {
            return Ok(run);
        }
        let mut candidates = self.any_folders(folder)?;
        let mut tracker = Tracker::of_step(folder)?;
        if let Some(parent) = &parent {
            if candidates.is_empty() {
                candidates = self.any_folders(parent)?;
            }
            if candidates.is_empty() {
                candidates = self.numbered_files(parent)?;
            }
            if tracker.is_none() {
                tracker = Tracker::of_step(parent)?;
            }
        }
        if candidates.is_empty() {
            candidates = self.numbered_files(folder)?;
        }
        Ok(Run {
            path: folder.location.clone(),
            candidates,
            tracker,
        })
    }

    /// The saves of the last launch that has any. Earlier launches may be other experiments, so they are left alone.
    fn newest_launch(&self, folder: &Folder) -> Result<Option<Run>> {
        let mut launches = Vec::new();
        for number_of in CONVENTIONS
            .iter()
            .filter_map(|trainer| trainer.saves.launch)
        {
            launches.extend(
                folder
                    .folders()
                    .filter_map(|name| Some((number_of(name)?, name))),
            );
        }
        launches.sort_unstable();
        for (_, name) in launches.into_iter().rev() {
            let launch = Folder::list(&folder.location.join(name))?;
            if let Some(run) = self.list_folder(&launch, true)?
                && !run.candidates.is_empty()
            {
                return Ok(Some(run));
            }
        }
        Ok(None)
    }

    /// The save that `candidate` is or holds, unchecked.
    pub(crate) fn open(&self, candidate: &Candidate) -> Result<Save> {
        if let Some(save) = &candidate.save {
            return Ok(self.export_of_tag(save)?.unwrap_or_else(|| save.clone()));
        }
        let inner = self.run_in(&Folder::list(&candidate.path)?)?;
        if let Some(run) = &inner
            && !self.is_selective()
        {
            run.check_tracker()?;
        }
        let Some(inner) = inner.and_then(tracked_or_newest) else {
            let path = &candidate.path;
            return Err(Error::incomplete(format!(
                "{path} holds no checkpoint in a known format"
            )));
        };
        let mut save = self.open(&inner)?;
        save.step = candidate.step.or(save.step);
        save.step_folder = Some(candidate.path.clone());
        Ok(save)
    }
}

fn tracked_or_newest(run: Run) -> Option<Candidate> {
    let index = run.tracked().unwrap_or(0);
    run.candidates.into_iter().nth(index)
}

pub(crate) fn step_or_tag(name: &str) -> Option<StepName> {
    StepName::parse(name).or_else(|| StepName::of_tag(name))
}

/// Whether the one save is `folder` itself.
fn is_own_save(run: &Run, folder: &Folder) -> bool {
    matches!(run.candidates.as_slice(), [only] if only.path.path() == folder.location.path())
}

/// Whether the saves lie in folders such as `backup/`, which neither a tracker nor a step marks as the run of `folder`.
fn is_kept_aside(run: &Run, folder: &Folder) -> bool {
    let is_aside = |save: &Candidate| {
        save.path.path() == folder.location.join(&save.tag).path()
            && folder.has_folder(&save.tag)
            && step_or_tag(&save.tag).is_none()
    };
    run.tracker.is_none() && !run.candidates.is_empty() && run.candidates.iter().all(is_aside)
}
