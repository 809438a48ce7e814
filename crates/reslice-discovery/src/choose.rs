//! Picks one save of a run.

use reslice_core::{Error, Location, Message, Optional, Result, Setting, State, message};

use crate::{Candidate, Finder, Need, Run, Save, Tracker};

/// The most saves that an error lists.
const LISTED: usize = 5;
/// What most searches are for, as an error calls it.
pub(crate) const COMPLETE: &str = "complete save";

/// The save that was picked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chosen {
    /// The save.
    pub save: Save,
    /// Its place in the run.
    pub candidate: Candidate,
    /// Its step, where names tell it.
    pub step: Option<u64>,
    /// Whether another process, asking a moment later, is sure to get the same one.
    pub is_pinned: bool,
}

impl Finder<'_> {
    /// The save under `path` to read `state` from.
    ///
    /// A save that was asked for, or is the only one, is not checked here: reading it checks what the output needs.
    pub fn for_reading(&self, path: &Location, state: State) -> Result<Chosen> {
        let mut chosen = self.pick(path, state)?;
        let save = &chosen.save;
        let names_the_tag = save.path.path() == path.path()
            || self.selection.tag.as_ref() == Some(&save.tag)
            || self.selection.only_tracked;
        let may_look_beside = save.weights_folder.is_some() || !names_the_tag;
        if state == State::Model
            && may_look_beside
            && let Some(weights) = self.weights_for(save)?
        {
            chosen.save = weights;
        }
        Ok(chosen)
    }

    fn pick(&self, path: &Location, state: State) -> Result<Chosen> {
        let run = self.list(path, self.is_selective())?;
        if let Some(index) = self.asked_for(&run)? {
            return self.chosen(&run, index, None);
        }
        run.check_tracker()?;
        if self.selection.only_tracked
            && let Some(Tracker { file, tag }) = &run.tracker
        {
            let absent =
                || Error::incomplete(format!("{file} names the save {tag:?}, which is not there"));
            return self.chosen(&run, run.tracked().ok_or_else(absent)?, None);
        }
        if run.candidates.len() == 1 {
            self.warn_of_tracker(&run, 0);
            return self.chosen(&run, 0, None);
        }
        self.first_fit(&run, COMPLETE, |index| {
            Ok(self.complete(&run.candidates[index], Need::Tensors(state)))
        })
    }

    /// The `count` newest saves under `path` whose weights are complete, newest first. Each step counts once.
    ///
    /// If a save was asked for, that one is the newest, and must be complete.
    pub fn newest_for_reading(&self, path: &Location, count: usize) -> Result<Vec<Chosen>> {
        let run = self.list(path, true)?;
        let asked = self.asked_for(&run)?;
        let mut found: Vec<Chosen> = Vec::new();
        for (index, candidate) in run.candidates.iter().enumerate().skip(asked.unwrap_or(0)) {
            // Beside numbered saves, a `best` or `final` is a copy of one of them, or has no place in their order.
            if candidate.step.is_none() && run.candidates.iter().any(|it| it.step.is_some()) {
                continue;
            }
            // Lightning's `last.ckpt` is a copy too, but has its step.
            let is_same_step = |newer: &Chosen| {
                let newer = &newer.candidate;
                newer.step == candidate.step && newer.position() == candidate.position()
            };
            if candidate.step.is_some() && found.last().is_some_and(is_same_step) {
                continue;
            }
            match self.complete(candidate, Need::Tensors(State::Model)) {
                Ok(save) => found.push(self.chosen(&run, index, Some(save))?),
                Err(problems) => {
                    fail_on_outage(&problems)?;
                    let reason = summary(candidate, &problems);
                    if asked == Some(index) {
                        return Err(Error::incomplete(reason));
                    }
                    self.notes.warn(message!("passed over {}", reason));
                }
            }
            if found.len() == count {
                return Ok(found);
            }
        }
        Err(Error::incomplete(format!(
            "{path} has {} complete saves, and {count} are needed",
            found.len()
        )))
    }

    /// The save under `path` that was asked for, or else the tracked or the newest one, whatever its condition.
    pub fn for_examining(&self, path: &Location) -> Result<Chosen> {
        let run = self.list(path, self.is_selective())?;
        let asked = self.asked_for(&run)?;
        let index = asked.or(run.tracked()).unwrap_or(0);
        if asked.is_none() {
            run.check_tracker()?;
            self.warn_of_tracker(&run, index);
        }
        self.chosen(&run, index, None)
    }

    /// The save that `candidate` is or holds, or all that keeps it from having what is needed.
    pub fn complete(&self, candidate: &Candidate, need: Need) -> Result<Save, Vec<Error>> {
        match self.open_and_check(candidate, need) {
            Ok((save, problems)) if problems.is_empty() => Ok(save),
            Ok((_, problems)) => Err(problems),
            Err(problem) => Err(vec![problem]),
        }
    }

    fn open_and_check(&self, candidate: &Candidate, need: Need) -> Result<(Save, Vec<Error>)> {
        let mut save = self.open(candidate)?;
        save.around = candidate.around.clone();
        if need == Need::Tensors(State::Model)
            && let Some(weights) = self.weights_for(&save)?
        {
            save = weights;
        }
        let mut problems = self.check(&save, need)?;
        if need == Need::Resume {
            problems.extend(check_markers(&candidate.path)?);
            // That says it all, whatever files it now lacks.
            if let Some(problem) = crate::pruned::check_pruned(candidate)? {
                problems = vec![problem];
            }
        }
        Ok((save, problems))
    }

    /// All that keeps `save` from having what is needed.
    pub fn check(&self, save: &Save, need: Need) -> Result<Vec<Error>> {
        let mut problems = self.family(save)?.check(save, need);
        if need == Need::Resume
            && let Some(folder) = &save.weights_folder
        {
            problems.extend(self.check_weights_folder(folder)?);
        }
        Ok(problems)
    }

    /// Whether `candidate` has what is needed. A failure of the store does not tell, and is an error.
    pub(crate) fn is_complete(&self, candidate: &Candidate, need: Need) -> Result<bool> {
        let Err(problems) = self.complete(candidate, need) else {
            return Ok(true);
        };
        fail_on_outage(&problems)?;
        Ok(false)
    }

    pub(crate) fn is_selective(&self) -> bool {
        self.selection.step.is_some() || self.selection.tag.is_some()
    }

    /// The index of the candidate that the selection's step or tag names.
    pub(crate) fn asked_for(&self, run: &Run) -> Result<Option<usize>> {
        if !self.is_selective() {
            return Ok(None);
        }
        let by_name = |candidate: &Candidate| self.is_selected(candidate.step, &[&candidate.tag]);
        if let Some(index) = run.candidates.iter().position(by_name) {
            return Ok(Some(index));
        }
        for (index, candidate) in run.candidates.iter().enumerate() {
            let may_hold_it = candidate.step.is_none() || run.candidates.len() == 1;
            if may_hold_it && self.holds_selected(candidate)? {
                return Ok(Some(index));
            }
        }
        Err(self.none_selected(run))
    }

    fn is_selected(&self, step: Option<u64>, tags: &[&String]) -> bool {
        let selection = &self.selection;
        let has_step = selection.step.is_none() || selection.step == step;
        has_step && selection.tag.as_ref().is_none_or(|tag| tags.contains(&tag))
    }

    fn holds_selected(&self, candidate: &Candidate) -> Result<bool> {
        let Some(save) = self.open(candidate).optional()? else {
            return Ok(false);
        };
        let step = match self.selection.step {
            Some(_) => self.step_of(&save)?,
            None => None,
        };
        Ok(self.is_selected(step, &[&candidate.tag, &save.tag]))
    }

    fn none_selected(&self, run: &Run) -> Error {
        let mut wanted = Vec::new();
        if let Some(step) = self.selection.step {
            wanted.push(format!("step {step}"));
        }
        if let Some(tag) = &self.selection.tag {
            wanted.push(format!("the tag {tag}"));
        }
        let wanted = wanted.join(" and ");
        let newest = run.candidates.iter().take(LISTED);
        let tags: Vec<_> = newest.map(|candidate| candidate.tag.as_str()).collect();
        let mut tags = tags.join(", ");
        if run.candidates.len() > LISTED {
            tags += " and older ones";
        }
        Error::incomplete(format!(
            "{} has no save with {wanted}; it has {tags}",
            run.path
        ))
    }

    /// The tracked save if `check` finds no problems in it, and else the newest such. `wanted` describes it.
    pub(crate) fn first_fit(
        &self,
        run: &Run,
        wanted: &str,
        check: impl Fn(usize) -> Result<Result<Save, Vec<Error>>>,
    ) -> Result<Chosen> {
        let tracked = run.tracked();
        let others = (0..run.candidates.len()).filter(|&index| Some(index) != tracked);
        let mut passed_over = Vec::new();
        for index in tracked.into_iter().chain(others) {
            match check(index)? {
                Ok(save) => {
                    for reason in passed_over {
                        self.notes.warn(message!("passed over {}", reason));
                    }
                    self.warn_of_tracker(run, index);
                    return self.chosen(run, index, Some(save));
                }
                Err(problems) => {
                    // A save that cannot be looked at may be sound, and an older one would lose its work.
                    if let Some(unreachable) = problems.iter().find(|it| it.is_transient()) {
                        return Err(unreachable.clone());
                    }
                    passed_over.push(summary(&run.candidates[index], &problems));
                }
            }
        }
        if passed_over.len() > LISTED {
            passed_over.truncate(LISTED);
            passed_over.push("and older ones".into());
        }
        let reasons = Message::join(passed_over, "\n  ");
        Err(Error::incomplete(message!(
            "{} has no {wanted}:\n  {}",
            &run.path,
            reasons
        )))
    }

    fn warn_of_tracker(&self, run: &Run, chosen: usize) {
        let Some(tracker) = &run.tracker else { return };
        let file = &tracker.file;
        let taken = &run.candidates[chosen].tag;
        match run.tracked() {
            None if tracker.tag.is_empty() => {
                self.notes.warn(format!("{file} is empty; taking {taken}"))
            }
            None => self.notes.warn(format!(
                "{file} names {:?}, which is not there; taking {taken}",
                tracker.tag
            )),
            Some(tracked)
                if tracked == chosen && run.candidates[0].step > run.candidates[chosen].step =>
            {
                self.notes.warn(format!(
                    "taking {taken} because {file} names it, although {} is newer",
                    run.candidates[0].tag
                ));
            }
            Some(_) => {}
        }
    }

    pub(crate) fn chosen(&self, run: &Run, index: usize, save: Option<Save>) -> Result<Chosen> {
        let candidate = run.candidates[index].clone();
        let save = match save {
            Some(save) => save,
            None => self.open(&candidate)?,
        };
        // Families without suffixes take no notice of one.
        if let Some(suffix) = &self.selection.suffix
            && !has_suffix(&save, suffix)
        {
            return Err(Error::invalid(message!(
                "{} does not match the file names of {}; pick a save with {} or {}",
                Setting::Suffix.to(suffix),
                &save.path,
                Setting::Step,
                Setting::Tag
            )));
        }
        tracing::debug!(path = %save.path, family = save.family, step = save.step, "chose a save");
        Ok(Chosen {
            step: save.step,
            is_pinned: self.is_selective() || run.candidates.len() == 1,
            save,
            candidate,
        })
    }
}

fn has_suffix(save: &Save, suffix: &str) -> bool {
    let mut paths = save.files.iter().chain([&save.path]);
    paths.any(|path| path.name().contains(suffix))
}

/// Fails if one of `problems` is a failure of the disk or the network, which says nothing about a save.
pub fn fail_on_outage(problems: &[Error]) -> Result<()> {
    for problem in problems {
        problem.clone().unless_outage()?;
    }
    Ok(())
}

/// What is wrong with `candidate`, in one line.
pub(crate) fn summary(candidate: &Candidate, problems: &[Error]) -> Message {
    let path = &candidate.path;
    match problems {
        [] => path.into(),
        [only] => message!("{path}: {}", only),
        [first, rest @ ..] => {
            let count = rest.len();
            message!("{path}: {} (and {count} more)", first)
        }
    }
}

/// The problem with a save that a file beside it marks as unfinished.
fn check_markers(save: &Location) -> Result<Option<Error>> {
    let trainers = reslice_conventions::CONVENTIONS.iter();
    for marker_of in trainers.filter_map(|trainer| trainer.saves.unfinished_marker) {
        if let Some(marker) = marker_of(&save.name())
            && save.parent().join(&marker).is_file()?
        {
            let problem = format!("the job has not finished it, as the file {marker} shows");
            return Ok(Some(Error::incomplete(problem)));
        }
    }
    Ok(None)
}
