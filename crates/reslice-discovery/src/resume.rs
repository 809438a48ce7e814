//! Whether a job can resume from a save, which asks more than reading its weights does.

use std::collections::BTreeMap;
use std::path::Path;

use globset::{Glob, GlobMatcher};
use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_conventions::{CONVENTIONS, all};
use reslice_core::{Error, Location, Message, Optional, Result, Setting, message};
use reslice_store::Entry;

use crate::choose::{COMPLETE, fail_on_outage, summary};
use crate::series::names_a_save;
use crate::signs::sign_of_checkpoint;
use crate::{Candidate, Chosen, Finder, Folder, Need, Run, Save, StepName, Tracker};

/// What every trainer has in the names of its optimizer's files, or of their folders.
pub(crate) const OPTIMIZER: &str = "optim";
/// How many unfinished saves in a row are looked past for one to compare with.
const OLDER_TRIED: usize = 4;

/// What the user asks of a save beyond the usual.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Demands {
    /// Globs that must each match a file or folder in it.
    pub require: Vec<String>,
    /// Believe the tracker about a folder in an unknown format.
    pub trust_tracker: bool,
}

/// One save of a run, and its condition.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Its place in the run.
    pub candidate: Candidate,
    /// `None` if no family knows it.
    pub save: Option<Save>,
    /// Empty if a job can resume from it.
    pub problems: Vec<Error>,
    /// Whether the run's tracker names it.
    pub is_tracked: bool,
}

impl Finder<'_> {
    /// The save under `root` that a job should resume from.
    pub fn for_resuming(&self, root: &Location, demands: &Demands) -> Result<Chosen> {
        self.first_resumable(root, demands, COMPLETE, |_| Ok(None))
    }

    /// The same, among the saves in which `object` finds no problem. It is given the save that has the weights.
    ///
    /// An error from `object` ends the search. `wanted` describes such a save, for the error if there is none.
    pub fn for_resuming_unless(
        &self,
        root: &Location,
        demands: &Demands,
        wanted: &str,
        object: impl Fn(&Save) -> Result<Option<Error>>,
    ) -> Result<Chosen> {
        self.first_resumable(root, demands, wanted, |save| {
            object(self.weights_for(save)?.as_ref().unwrap_or(save))
        })
    }

    fn first_resumable(
        &self,
        root: &Location,
        demands: &Demands,
        wanted: &str,
        object: impl Fn(&Save) -> Result<Option<Error>>,
    ) -> Result<Chosen> {
        let run = self.list_to_resume(root)?;
        let required = compile(&demands.require)?;
        let check = |index| {
            let checked = self.resumable(&run, index, demands, &required);
            if let Ok(save) = &checked
                && let Some(problem) = object(save)?
            {
                return Ok(Err(vec![problem]));
            }
            Ok(checked)
        };
        let Some(index) = self.asked_for(&run)? else {
            run.check_tracker()?;
            return self.first_fit(&run, wanted, check);
        };
        match check(index)? {
            Ok(save) => self.chosen(&run, index, Some(save)),
            Err(problems) => {
                fail_on_outage(&problems)?;
                Err(Error::incomplete(summary(
                    &run.candidates[index],
                    &problems,
                )))
            }
        }
    }

    /// The condition of every save under `root`, newest first.
    pub fn statuses(&self, root: &Location, demands: &Demands) -> Result<Vec<Status>> {
        let run = self.list_to_resume(root)?;
        let required = compile(&demands.require)?;
        let tracked = run.tracked();
        let mut statuses = Vec::new();
        for (index, candidate) in run.candidates.iter().enumerate() {
            let (save, problems) = match self.resumable(&run, index, demands, &required) {
                Ok(save) => (Some(save), Vec::new()),
                Err(problems) => (self.open(candidate).optional()?, problems),
            };
            fail_on_outage(&problems)?;
            statuses.push(Status {
                candidate: candidate.clone(),
                save,
                problems,
                is_tracked: tracked == Some(index),
            });
        }
        Ok(statuses)
    }

    /// A job that is told of no saves starts afresh, and may write over one that was only not understood.
    fn list_to_resume(&self, root: &Location) -> Result<Run> {
        let reason = match self.list(root, true) {
            Err(Error::NoSave(reason)) => reason,
            listed => return listed,
        };
        match sign_of_checkpoint(root)? {
            Some(sign) => Err(Error::unsupported(message!(
                "{}; but {sign} looks like part of one, so this is no fresh run. Give the folder that holds the saves; or, for a new run, move that out of its root",
                reason
            ))),
            None => Err(Error::NoSave(reason)),
        }
    }

    fn resumable(
        &self,
        run: &Run,
        index: usize,
        demands: &Demands,
        required: &[GlobMatcher],
    ) -> Result<Save, Vec<Error>> {
        let candidate = &run.candidates[index];
        let is_trusted = demands.trust_tracker && run.tracked() == Some(index);
        let save = if is_trusted
            && self
                .is_unknown(candidate)
                .map_err(|problem| vec![problem])?
        {
            Save::new("unknown", &candidate.root, candidate.path.clone()).at_step(candidate.step)
        } else {
            self.complete(candidate, Need::Resume)?
        };
        let problems = self.check_other_roles(candidate);
        if !problems.is_empty() {
            return Err(problems);
        }
        match self.absent_parts(&save, candidate, &run.candidates[index + 1..], required) {
            Ok(problems) if problems.is_empty() => Ok(save),
            Ok(problems) => Err(problems.into_iter().map(Error::incomplete).collect()),
            Err(problem) => Err(vec![problem]),
        }
    }

    fn is_unknown(&self, candidate: &Candidate) -> Result<bool> {
        Ok(self.open(candidate).optional()?.is_none())
    }

    /// What is absent altogether, and so leaves no sign in the save itself.
    fn absent_parts(
        &self,
        save: &Save,
        candidate: &Candidate,
        older: &[Candidate],
        required: &[GlobMatcher],
    ) -> Result<Vec<Message>> {
        let files = candidate.files()?;
        let mut problems = Vec::new();
        if files.is_empty() {
            problems.push("it is empty".into());
        }
        for glob in required.iter().filter(|glob| !matches_any(glob, &files)) {
            problems.push(message!(
                "nothing in it matches {}",
                Setting::Require.to(glob.glob())
            ));
        }
        if let Some(problem) = self.sign_of_loss(save, candidate, &files)? {
            problems.push(problem);
            return Ok(problems);
        }
        let Some((older, older_files)) = self.save_to_compare(older, files.len())? else {
            return Ok(problems);
        };
        let tag = &older.tag;
        let own_parts = parts(&files);
        let older_parts = parts(&older_files);
        for (part, file) in &older_parts {
            if !own_parts.contains_key(part) {
                problems.push(message!("it lacks a file like {file}, which {tag} has"));
            }
        }
        let mut all_parts = own_parts.keys().chain(older_parts.keys());
        let names_show_optimizer = all_parts.any(|part| part.kind == Some(OPTIMIZER));
        if !names_show_optimizer && self.lacks_optimizer_of(save, older)? {
            problems.push(message!("it has no optimizer state, which {tag} has"));
        }
        Ok(problems)
    }

    /// What the other `files` of a save show it to lack, with no older save to compare.
    fn sign_of_loss(
        &self,
        save: &Save,
        candidate: &Candidate,
        files: &[Entry],
    ) -> Result<Option<Message>> {
        let has = |name: &str| {
            files
                .iter()
                .any(|file| Path::new(&file.name).starts_with(name))
        };
        if names_a_save(&candidate.tag) {
            for last in CONVENTIONS
                .iter()
                .filter_map(|it| it.saves.last_file.as_ref())
            {
                if has(last.after) && !has(last.name) {
                    let name = last.name;
                    return Ok(Some(message!("it has no {name}, which is written last")));
                }
            }
        }
        if Tracker::TAG_FILES.into_iter().any(has)
            && let Some(Tracker { file, tag }) = Tracker::of_tag(&Folder::list(&candidate.path)?)?
            && StepName::of_tag(&tag).is_some()
            && save.path.path() == candidate.path.path()
            && !has(&tag)
        {
            return Ok(Some(message!(
                "{file} names {tag}, which is gone, and the optimizer state with it"
            )));
        }
        // Trainer writes these only together with an optimizer (`_save_checkpoint` in `trainer.py`, transformers 5.27).
        let parts = parts(files);
        let has_kind = |kind| parts.keys().any(|part| part.kind == Some(kind));
        if has(TRAINER_STATE)
            && (has_kind("scheduler") || has_kind("rng_state"))
            && !has_kind(OPTIMIZER)
            && let Some(contents) = self.contents
            && contents.has_optimizer(save)? == Some(false)
        {
            return Ok(Some(
                "it has Trainer's other files, but no optimizer.pt and no global_step folder"
                    .into(),
            ));
        }
        Ok(None)
    }

    fn lacks_optimizer_of(&self, save: &Save, older: &Candidate) -> Result<bool> {
        let Some(contents) = self.contents else {
            return Ok(false);
        };
        if contents.has_optimizer(save)? != Some(false) {
            return Ok(false);
        }
        match self.open(older).optional()? {
            Some(older) => Ok(contents.has_optimizer(&older)? == Some(true)),
            None => Ok(false),
        }
    }

    /// The older save to hold one of `file_count` files against, and its files. What a crash left would ask too little.
    fn save_to_compare<'a>(
        &self,
        older: &'a [Candidate],
        file_count: usize,
    ) -> Result<Option<(&'a Candidate, Vec<Entry>)>> {
        let mut nearest = None;
        for candidate in older.iter().take(OLDER_TRIED) {
            // The trainer may be deleting an older save at this very moment.
            let files = candidate.files().optional()?.unwrap_or_default();
            if files.len() >= file_count || self.is_complete(candidate, Need::Resume)? {
                return Ok(Some((candidate, files)));
            }
            nearest.get_or_insert((candidate, files));
        }
        Ok(nearest)
    }
}

fn compile(globs: &[String]) -> Result<Vec<GlobMatcher>> {
    let matcher = |glob: &String| match Glob::new(glob) {
        Ok(glob) => Ok(glob.compile_matcher()),
        Err(cause) => Err(Error::invalid(message!(
            "{}: {cause}",
            Setting::Require.to(glob)
        ))),
    };
    globs.iter().map(matcher).collect()
}

/// Whether `glob` matches one of `files`, or a folder on the way to one.
fn matches_any(glob: &GlobMatcher, files: &[Entry]) -> bool {
    let mut paths = files
        .iter()
        .flat_map(|file| Path::new(&file.name).ancestors());
    paths.any(|path| glob.is_match(path))
}

/// A thing that a resumed job needs. Ranks and steps play no part in it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    /// The folder of one of several models, such as `critic`.
    role: Option<&'static str>,
    /// How the names of its files begin. `None` for the role's folder itself.
    kind: Option<&'static str>,
}

/// The parts that `files` have, each with a file that shows it.
fn parts(files: &[Entry]) -> BTreeMap<Part, &str> {
    let mut parts = BTreeMap::new();
    for file in files.iter().filter(|file| file.stat.len > 0) {
        let path = file.name.as_str();
        let role = role_of(path);
        if role.is_some() {
            parts.entry(Part { role, kind: None }).or_insert(path);
        }
        for kind in path.split('/').map(kind_of).filter(Option::is_some) {
            parts.entry(Part { role, kind }).or_insert(path);
        }
    }
    parts
}

fn role_of(path: &str) -> Option<&'static str> {
    let (top, _) = path.split_once('/')?;
    let trained = all(|trainer| trainer.folders.roles);
    let frozen = all(|trainer| trainer.folders.frozen_roles);
    trained.chain(frozen).find(|role| *role == top)
}

fn kind_of(name: &str) -> Option<&'static str> {
    let known = all(|trainer| trainer.in_every_save).find(|start| name.starts_with(start));
    if known.is_none() && name.contains(OPTIMIZER) {
        return Some(OPTIMIZER);
    }
    known
}
