//! Which save a job should resume from.

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_core::{Error, Location, Optional, Rank, Result, State};
use reslice_discovery::{Chosen, Save, Selection, Status, Tracker};
use reslice_plan::edit::select;
use serde::Serialize;

use super::stats::finite::{Verdict, is_fault_of_save, judge};
use super::stats::selected;
use crate::Options;
use crate::context::Context;
use crate::request::{FiniteWeights, ResumeRequest};
use crate::source::{Source, framework_named, framework_of};

/// The save to resume from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Latest {
    /// Its folder, or where a save is no folder, the file of `options.rank` or else of the lowest rank.
    pub path: String,
    /// The folder that holds it and its tracker.
    pub root: String,
    /// Its name within `root`.
    pub tag: String,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// Its format.
    pub format: &'static str,
    /// What was passed over, and why.
    pub warnings: Vec<String>,
}

/// One save of a run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SaveInfo {
    /// Its folder, or its lowest rank's file.
    pub path: String,
    /// Its name within the run.
    pub tag: String,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// Its format, if it is in one that is known.
    pub format: Option<&'static str>,
    /// The size of its files.
    pub bytes: u64,
    /// How many ranks wrote it.
    pub world_size: Option<Rank>,
    /// Whether a job can resume from it.
    pub complete: bool,
    /// Why not.
    pub problems: Vec<String>,
    /// Whether the run's tracker names it.
    pub tracked: bool,
}

/// The save under `root` to resume from.
///
/// [`Error::NoSave`] means a fresh run: `root` is absent or has no saves. Saves that are all damaged are another error.
///
/// With [`Options::finite`] it reads the weights too, and passes over saves in which they hold a NaN or an infinity.
pub fn latest(root: &Location, options: &Options) -> Result<Latest> {
    find_latest(root, &ResumeRequest::new(options)?)
}

pub(crate) fn find_latest(root: &Location, request: &ResumeRequest) -> Result<Latest> {
    let source = &request.source;
    request.runtime.run(&[root], |context| {
        check_links(root)?;
        let start = save_around(source, root)?;
        let finder = source.finder();
        let chosen = match &request.finite {
            None => finder.for_resuming(&start, &request.demands)?,
            Some(finite) => finder.for_resuming_unless(
                &start,
                &request.demands,
                "complete save with finite weights",
                |save| fault_of_weights(source, finite, save, context),
            )?,
        };
        Ok(Latest {
            path: path_to_load(&chosen, request.rank)?.to_string(),
            root: chosen.candidate.root.to_string(),
            step: source.step_of(&chosen.save)?,
            format: chosen.save.family,
            tag: chosen.candidate.tag,
            warnings: context.notes.warnings(),
        })
    })
}

/// Why a job should not go on from the weights of `save`. It is an error if that cannot be told.
fn fault_of_weights(
    source: &Source,
    finite: &FiniteWeights,
    save: &Save,
    context: &Context,
) -> Result<Option<Error>> {
    // All ranks must come to the same save, so each reads the whole model.
    let mut whole = source.clone();
    whole.read_options.rank = None;
    let read = || {
        let mut weights = whole.read_exactly(save, State::Model)?;
        select(
            &mut weights,
            &finite.include,
            &finite.exclude,
            &context.notes,
        );
        judge(context, &selected(weights, save, context)?)
    };
    match read() {
        Ok(Verdict::Finite(_)) => Ok(None),
        Ok(Verdict::Broken(tensor)) => Ok(Some(Error::mismatch(format!(
            "{} holds {} NaN and {} Inf",
            tensor.name, tensor.nan, tensor.inf
        )))),
        Err(problem) if is_fault_of_save(&problem) => Ok(Some(problem)),
        Err(error) => Err(error.within(format!("cannot tell whether {} is finite", save.path))),
    }
}

/// What a job, or its `rank`, is given to resume from.
fn path_to_load(chosen: &Chosen, rank: Option<Rank>) -> Result<Location> {
    let save = &chosen.save;
    if let Some(rank) = rank
        && let Some(framework) = framework_named(save.family)
    {
        let path = framework.rank_path(save, rank)?;
        if path.path() != save.path.path() {
            return Ok(path);
        }
    }
    if save.path.is_file()? {
        return Ok(save.path.clone());
    }
    // Trainer is given the folder that holds DeepSpeed's tag.
    let is_tag =
        chosen.candidate.path.path() == save.path.path() && save.root.path() != save.path.path();
    let has = |name| save.root.join(name).is_file();
    if is_tag && has(TRAINER_STATE)? && has(Tracker::TAG_FILES[0])? {
        return Ok(save.root.clone());
    }
    Ok(chosen.candidate.path.clone())
}

/// Every save under `root`, newest first, with what is wrong with it.
pub fn saves(root: &Location, options: &Options) -> Result<Vec<SaveInfo>> {
    let request = ResumeRequest::new(options)?;
    let source = &request.source;
    request.runtime.run(&[root], |context| {
        check_links(root)?;
        let statuses = source.finder().statuses(root, &request.demands)?;
        statuses
            .into_iter()
            .map(|status| SaveInfo::of(status, source, context))
            .collect()
    })
}

impl SaveInfo {
    fn of(status: Status, source: &Source, context: &Context) -> Result<Self> {
        let candidate = status.candidate;
        let mut step = candidate.step;
        let mut world_size = None;
        if let Some(save) = &status.save {
            if step.is_none() {
                step = source.recorded_step(save)?;
            }
            let size = framework_of(save).and_then(|framework| framework.world_size(save));
            world_size = size.optional()?.flatten();
        }
        let files = candidate.files().optional()?.unwrap_or_default();
        Ok(Self {
            path: candidate.path.to_string(),
            tag: candidate.tag,
            step,
            format: status.save.map(|save| save.family),
            bytes: files.iter().map(|file| file.stat.len).sum(),
            world_size,
            complete: status.problems.is_empty(),
            problems: context.spell_problems(&status.problems)?,
            tracked: status.is_tracked,
        })
    }
}

/// A broken link is no fresh run: the disk that it leads to may not be mounted.
fn check_links(root: &Location) -> Result<()> {
    if root.store().is_remote() {
        return Ok(());
    }
    for path in root.path().ancestors() {
        if path.is_symlink() && !path.exists() {
            return Err(Error::invalid(format!(
                "{} is a link to something that does not exist",
                path.display()
            )));
        }
    }
    Ok(())
}

/// The folder, if `path` is a file in a folder that is one save; else `path`.
fn save_around(source: &Source, path: &Location) -> Result<Location> {
    if !path.is_file()? {
        return Ok(path.clone());
    }
    let folder = path.parent();
    let finder = source.quiet_finder(Selection::default());
    if let Some(run) = finder.list(&folder, false).optional()?
        && let [only] = run.candidates.as_slice()
        && only.path.path() == folder.path()
    {
        return Ok(folder);
    }
    Ok(path.clone())
}
