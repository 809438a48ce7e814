//! Which save a job should resume from.

use std::path::Path;

use reslice_core::{Error, Location, Notes, Optional, Rank, Result};
use reslice_discovery::{Chosen, Contents, Demands, Selection};
use serde::Serialize;

use crate::Options;
use crate::job::{Job, framework_of};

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
pub fn latest(root: &Location, options: &Options) -> Result<Latest> {
    Job::run(options, &[root], |job| {
        check_links(root)?;
        let chosen = job
            .finder()
            .for_resuming(&save_around(job, root)?, &demands(options));
        job.check_stores()?;
        let Chosen {
            save, candidate, ..
        } = chosen?;
        let path = match (options.rank, framework_of(&save)) {
            (Some(rank), Ok(framework)) => Some(framework.rank_path(&save, rank)?)
                .filter(|path| path.path() != save.path.path()),
            _ => None,
        };
        let is_file = save.path.is_file()?;
        Ok(Latest {
            path: path
                .or(is_file.then(|| save.path.clone()))
                .unwrap_or(candidate.path)
                .to_string(),
            root: candidate.root.to_string(),
            tag: candidate.tag,
            step: match save.step {
                Some(step) => Some(step),
                None => job.step(&save)?,
            },
            format: save.family,
            warnings: job.notes().warnings(),
        })
    })
}

/// Every save under `root`, newest first, with what is wrong with it.
pub fn saves(root: &Location, options: &Options) -> Result<Vec<SaveInfo>> {
    Job::run(options, &[root], |job| {
        check_links(root)?;
        let (finder, mut saves) = (job.finder(), Vec::new());
        for status in finder.statuses(root, &demands(options))? {
            let save = status.save.as_ref();
            saves.push(SaveInfo {
                path: status.candidate.path.to_string(),
                step: match (status.candidate.step, save) {
                    (None, Some(save)) => job.step(save)?,
                    (step, _) => step,
                },
                format: save.map(|save| save.family),
                bytes: status
                    .candidate
                    .files()
                    .map_or(0, |files| files.iter().map(|file| file.stat.len).sum()),
                world_size: match save {
                    Some(save) => framework_of(save)
                        .and_then(|it| it.world_size(save))
                        .optional()?
                        .flatten(),
                    None => None,
                },
                complete: status.problems.is_empty(),
                problems: status
                    .problems
                    .iter()
                    .map(|problem| job.notes().spell(problem))
                    .collect(),
                tracked: status.is_tracked,
                tag: status.candidate.tag,
            });
        }
        job.check_stores().map(|()| saves)
    })
}

/// A broken link is no fresh run: the disk that it leads to may not be mounted.
fn check_links(root: &Location) -> Result<()> {
    let is_broken = |path: &&Path| !root.store().is_remote() && path.is_symlink() && !path.exists();
    root.path()
        .ancestors()
        .find(is_broken)
        .map_or(Ok(()), |link| {
            Err(Error::invalid(format!(
                "{} is a link to something that does not exist",
                link.display()
            )))
        })
}

fn demands(options: &Options) -> Demands {
    let mut demands = Demands::default();
    (demands.require, demands.trust_tracker) = (options.require.clone(), options.trust_tracker);
    demands
}

/// The folder, if `path` is a file in a folder that is one save; else `path`.
fn save_around(job: &Job, path: &Location) -> Result<Location> {
    let folder = path.parent();
    let is_one_save = || {
        let run = job
            .finder_for(Selection::default(), Notes::default())
            .list(&folder, false);
        run.is_ok_and(
            |run| matches!(run.candidates.as_slice(), [only] if only.path.path() == folder.path()),
        )
    };
    Ok(if path.is_file()? && is_one_save() {
        folder
    } else {
        path.clone()
    })
}
