//! Picks one save of a run.

use reslice_core::{Error, Location, Result, State};

use crate::{Candidate, Finder, Need, Run, Save, Tracker};

/// The most saves that an error lists.
const LISTED: usize = 5;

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
        let run = self.list(path, self.is_selective())?;
        if let Some(index) = self.asked_for(&run)? {
            return self.chosen(&run, index, None);
        }
        if let Some(Tracker { file, tag }) =
            run.tracker.as_ref().filter(|_| self.selection.only_tracked)
        {
            let absent =
                || Error::incomplete(format!("{file} names the save {tag:?}, which is not there"));
            return self.chosen(&run, run.tracked().ok_or_else(absent)?, None);
        }
        if run.candidates.len() == 1 {
            self.warn_of_tracker(&run, 0);
            return self.chosen(&run, 0, None);
        }
        self.first_complete(&run, |index| {
            self.complete(&run.candidates[index], Need::Tensors(state))
        })
    }

    /// The save under `path` that was asked for, or else the tracked or the newest one, whatever its condition.
    pub fn for_examining(&self, path: &Location) -> Result<Chosen> {
        let run = self.list(path, self.is_selective())?;
        let asked = self.asked_for(&run)?;
        let index = asked.or(run.tracked()).unwrap_or(0);
        if asked.is_none() {
            self.warn_of_tracker(&run, index);
        }
        self.chosen(&run, index, None)
    }

    /// The save that `candidate` is or holds, or all that keeps it from having what is needed.
    pub fn complete(&self, candidate: &Candidate, need: Need) -> Result<Save, Vec<Error>> {
        let save = self.open(candidate).map_err(|problem| vec![problem])?;
        let problems = self
            .family(&save)
            .map_err(|problem| vec![problem])?
            .check(&save, need);
        if problems.is_empty() {
            Ok(save)
        } else {
            Err(problems)
        }
    }

    fn is_selective(&self) -> bool {
        self.selection.step.is_some() || self.selection.tag.is_some()
    }

    /// The index of the candidate that `--step` or `--tag` names.
    pub(crate) fn asked_for(&self, run: &Run) -> Result<Option<usize>> {
        if !self.is_selective() {
            return Ok(None);
        }
        let (step, tag) = (self.selection.step, self.selection.tag.as_ref());
        let by_name = |c: &Candidate| {
            step.is_none_or(|step| c.step == Some(step)) && tag.is_none_or(|tag| &c.tag == tag)
        };
        let by_contents = |c: &Candidate| {
            let may_be = |save: Save| {
                step.is_none_or(|step| self.step_of(&save) == Some(step))
                    && tag.is_none_or(|tag| [&c.tag, &save.tag].contains(&tag))
            };
            (c.step.is_none() || run.candidates.len() == 1) && self.open(c).is_ok_and(may_be)
        };
        let found = run
            .candidates
            .iter()
            .position(by_name)
            .or_else(|| run.candidates.iter().position(by_contents));
        found.map(Some).ok_or_else(|| {
            let wanted = [
                step.map(|step| format!("step {step}")),
                tag.map(|tag| format!("the tag {tag}")),
            ];
            let wanted = wanted
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" and ");
            let tags: Vec<_> = run
                .candidates
                .iter()
                .take(LISTED)
                .map(|candidate| candidate.tag.as_str())
                .collect();
            let more = if run.candidates.len() > LISTED {
                " and older ones"
            } else {
                ""
            };
            Error::incomplete(format!(
                "{} has no save with {wanted}; it has {}{more}",
                run.path,
                tags.join(", ")
            ))
        })
    }

    /// The tracked save if it is complete, and else the newest that is.
    pub(crate) fn first_complete(
        &self,
        run: &Run,
        judge: impl Fn(usize) -> Result<Save, Vec<Error>>,
    ) -> Result<Chosen> {
        let (tracked, mut passed_over) = (run.tracked(), Vec::new());
        for index in tracked
            .into_iter()
            .chain((0..run.candidates.len()).filter(|&index| Some(index) != tracked))
        {
            match judge(index) {
                Ok(save) => {
                    passed_over
                        .iter()
                        .for_each(|reason| self.notes.warn(format!("passed over {reason}")));
                    self.warn_of_tracker(run, index);
                    return self.chosen(run, index, Some(save));
                }
                Err(problems) => {
                    // A save that cannot be looked at may be sound, and an older one would lose its work.
                    if let Some(unreachable) =
                        problems.iter().find(|problem| problem.is_transient())
                    {
                        return Err(unreachable.clone());
                    }
                    passed_over.push(format!(
                        "{}: {}",
                        run.candidates[index].path,
                        summary(&problems)
                    ));
                }
            }
        }
        let more = if passed_over.len() > LISTED {
            "\n  and older ones"
        } else {
            ""
        };
        passed_over.truncate(LISTED);
        Err(Error::incomplete(format!(
            "{} has no complete save:\n  {}{more}",
            run.path,
            passed_over.join("\n  ")
        )))
    }

    fn warn_of_tracker(&self, run: &Run, chosen: usize) {
        let Some(tracker) = &run.tracker else { return };
        let (file, taken) = (&tracker.file, &run.candidates[chosen].tag);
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
                    "{file} names {taken}, which is taken although {} is newer",
                    run.candidates[0].tag
                ));
            }
            Some(_) => {}
        }
    }

    pub(crate) fn chosen(&self, run: &Run, index: usize, save: Option<Save>) -> Result<Chosen> {
        let candidate = run.candidates[index].clone();
        let save = save.map_or_else(|| self.open(&candidate), Ok)?;
        // Families without suffixes take no notice of one.
        if let Some(suffix) = &self.selection.suffix
            && !save
                .files
                .iter()
                .chain([&save.path])
                .any(|file| file.name().contains(suffix))
        {
            return Err(Error::invalid(format!(
                "--suffix {suffix} does not pick {}; use --step or --tag",
                save.path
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

pub(crate) fn summary(problems: &[Error]) -> String {
    match problems {
        [] => String::new(),
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first} (and {} more)", rest.len()),
    }
}
