//! Whether a job can resume from a save, which asks more than reading its weights does.

use std::collections::BTreeMap;

use globset::{Glob, GlobMatcher};
use reslice_core::{Error, Location, Result};
use reslice_store::Entry;

use crate::choose::summary;
use crate::{Candidate, Chosen, Finder, Need, Run, Save};

/// Folders of a step that each hold a model of their own.
const ROLES: &[&str] = &["actor", "critic", "policy", "ref", "reward"];
/// How the names of optimizer and progress files, or of their folders, begin.
const PARTS: &[&str] = &[
    "common.pt",
    "data.pt",
    "dataloader",
    "extra_state",
    "global_step",
    "meta.pt",
    "random_states",
    "rng_state",
    "sampler",
    "scheduler",
    "trainer_state",
];
const OPTIMIZER: &str = "optim";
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
        let (run, required) = (self.list(root, true)?, compile(&demands.require)?);
        let judge = |index| self.resumable(&run, index, demands, &required);
        let Some(index) = self.asked_for(&run)? else {
            return self.first_complete(&run, judge);
        };
        let incomplete = |problems: Vec<_>| {
            Error::incomplete(format!(
                "{}: {}",
                run.candidates[index].path,
                summary(&problems)
            ))
        };
        self.chosen(&run, index, Some(judge(index).map_err(incomplete)?))
    }

    /// The condition of every save under `root`, newest first.
    pub fn statuses(&self, root: &Location, demands: &Demands) -> Result<Vec<Status>> {
        let (run, required) = (self.list(root, true)?, compile(&demands.require)?);
        let status = |(index, candidate): (usize, &Candidate)| {
            let (save, problems) = match self.resumable(&run, index, demands, &required) {
                Ok(save) => (Some(save), Vec::new()),
                Err(problems) => (self.open(candidate).ok(), problems),
            };
            Status {
                candidate: candidate.clone(),
                save,
                problems,
                is_tracked: run.tracked() == Some(index),
            }
        };
        Ok(run.candidates.iter().enumerate().map(status).collect())
    }

    fn resumable(
        &self,
        run: &Run,
        index: usize,
        demands: &Demands,
        required: &[GlobMatcher],
    ) -> Result<Save, Vec<Error>> {
        let candidate = &run.candidates[index];
        let is_trusted =
            demands.trust_tracker && run.tracked() == Some(index) && self.open(candidate).is_err();
        let save = if is_trusted {
            Save::new("unknown", &candidate.root, candidate.path.clone()).at_step(candidate.step)
        } else {
            self.complete(candidate, Need::Resume)?
        };
        match self.lacks(&save, candidate, &run.candidates[index + 1..], required) {
            Ok(problems) if problems.is_empty() => Ok(save),
            Ok(problems) => Err(problems.into_iter().map(Error::incomplete).collect()),
            Err(problem) => Err(vec![problem]),
        }
    }

    /// What is absent altogether, and so leaves no sign in the save itself.
    fn lacks(
        &self,
        save: &Save,
        candidate: &Candidate,
        older: &[Candidate],
        required: &[GlobMatcher],
    ) -> Result<Vec<String>> {
        let (files, mut problems) = (candidate.files()?, Vec::new());
        if files.is_empty() {
            problems.push("it is empty".into());
        }
        let paths = || {
            files
                .iter()
                .flat_map(|file| std::path::Path::new(&file.name).ancestors())
        };
        for glob in required
            .iter()
            .filter(|glob| !paths().any(|path| glob.is_match(path)))
        {
            problems.push(format!("nothing in it matches --require {}", glob.glob()));
        }
        let Some((older, their_files)) = self.yardstick(older, files.len()) else {
            return Ok(problems);
        };
        let (own, theirs) = (parts(&files), parts(&their_files));
        for (_, file) in theirs.iter().filter(|(part, _)| !own.contains_key(part)) {
            problems.push(format!(
                "it has nothing like {file}, which {} has",
                older.tag
            ));
        }
        if let Some(contents) = self.contents
            && !own
                .keys()
                .chain(theirs.keys())
                .any(|&(_, part)| part == OPTIMIZER)
            && contents.has_optimizer(save) == Some(false)
            && self
                .open(older)
                .is_ok_and(|older| contents.has_optimizer(&older) == Some(true))
        {
            problems.push(format!(
                "it has no optimizer state, which {} has",
                older.tag
            ));
        }
        Ok(problems)
    }

    /// The older save to hold one of `file_count` files against, and its files. What a crash left would ask too little.
    fn yardstick<'a>(
        &self,
        older: &'a [Candidate],
        file_count: usize,
    ) -> Option<(&'a Candidate, Vec<Entry>)> {
        // The trainer may be deleting an older save at this very moment.
        let mut listed = older
            .iter()
            .take(OLDER_TRIED)
            .map(|older| (older, older.files().unwrap_or_default()));
        let is_fit = |(older, files): &(&Candidate, Vec<Entry>)| {
            files.len() >= file_count || self.complete(older, Need::Resume).is_ok()
        };
        let next = listed.next()?;
        Some(if is_fit(&next) {
            next
        } else {
            listed.find(is_fit).unwrap_or(next)
        })
    }
}

fn compile(globs: &[String]) -> Result<Vec<GlobMatcher>> {
    let one = |glob: &String| {
        Glob::new(glob).map_err(|cause| Error::invalid(format!("--require {glob}: {cause}")))
    };
    globs
        .iter()
        .map(|glob| Ok(one(glob)?.compile_matcher()))
        .collect()
}

/// The (role, kind) of each thing that a resumed job needs, with a file that shows it. Ranks and steps play no part.
fn parts(files: &[Entry]) -> BTreeMap<(&'static str, &'static str), String> {
    let mut parts = BTreeMap::new();
    for file in files.iter().filter(|file| file.stat.len > 0) {
        let role = ROLES.iter().find(|role| {
            file.name
                .strip_prefix(**role)
                .is_some_and(|rest| rest.starts_with('/'))
        });
        let kind_of = |name: &str| {
            let progress = PARTS.iter().copied().find(|part| name.starts_with(part));
            progress.or(name.contains(OPTIMIZER).then_some(OPTIMIZER))
        };
        let kinds = file
            .name
            .split('/')
            .filter_map(kind_of)
            .chain(role.map(|_| ""));
        for kind in kinds {
            parts
                .entry((role.copied().unwrap_or(""), kind))
                .or_insert_with(|| file.name.clone());
        }
    }
    parts
}
