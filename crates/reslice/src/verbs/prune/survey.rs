//! The saves of a run, each with its own files.

use std::collections::HashSet;
use std::path::Path;
use std::time::SystemTime;

use reslice_conventions::StepName;
use reslice_core::{Error, Location, Optional, Result, State};
use reslice_discovery::{Candidate, Need, Pruning, Save, Status, fail_on_outage};
use reslice_frameworks::{FileRole, file_roles, is_folder_of_save};
use reslice_plan::in_parallel;
use reslice_store::Stat;

use super::disk::{self, Tree};
use super::{Job, strip};

pub(super) struct Run {
    /// The path as given.
    pub(super) root: Location,
    /// The folder that holds the saves.
    pub(super) folder: Location,
    /// Newest first. At least one is complete.
    pub(super) saves: Vec<Surveyed>,
    /// Those that an earlier call has begun to delete. They are not among `saves`.
    pub(super) unfinished: Vec<Pruning>,
}

pub(super) struct Surveyed {
    pub(super) candidate: Candidate,
    /// `None` if no family knows it.
    pub(super) save: Option<Save>,
    pub(super) step: Option<u64>,
    /// Why no job can resume from it.
    pub(super) problems: Vec<Error>,
    pub(super) is_tracked: bool,
    /// Whether its weights are complete.
    pub(super) has_weights: bool,
    /// What an earlier call did to it.
    pub(super) marker: Option<Pruning>,
    /// Its path from the run's folder.
    pub(super) path: String,
    pub(super) is_folder: bool,
    pub(super) parts: Vec<Part>,
    /// The files in its folder that are no part of it, by their paths from the run's folder.
    pub(super) others: Vec<String>,
    /// Its folders, each after its parent.
    pub(super) folders: Vec<String>,
    /// When anything in it last changed.
    pub(super) modified: Option<SystemTime>,
    /// Why its files cannot be told from others' or must not be touched, if so.
    pub(super) obstacle: Option<&'static str>,
}

/// One of a save's own files.
pub(super) struct Part {
    /// From the run's folder.
    pub(super) path: String,
    pub(super) stat: Stat,
    pub(super) role: FileRole,
    pub(super) is_link: bool,
}

impl Part {
    pub(super) fn bytes(&self) -> u64 {
        if self.is_link { 0 } else { self.stat.len }
    }
}

impl Run {
    pub(super) fn survey(job: Job, root: &Location) -> Result<Self> {
        let demands = &job.request.resume.demands;
        let mut statuses = job.source.finder().statuses(root, demands)?;
        let Some(complete) = statuses.iter().find(|it| it.problems.is_empty()) else {
            return Err(Error::incomplete(format!(
                "{root} has no complete save, so nothing is pruned"
            )));
        };
        let folder = complete.candidate.root.clone();
        let unfinished = Pruning::unfinished(&folder)?;
        statuses.retain(|status| !unfinished.iter().any(|it| it.concerns(&status.candidate)));
        let saves = in_parallel(&statuses, |status| Surveyed::new(job, &folder, status));
        Ok(Self {
            root: root.clone(),
            saves: saves.into_iter().collect::<Result<_>>()?,
            folder,
            unfinished,
        })
    }
}

impl Surveyed {
    fn new(job: Job, run: &Location, status: &Status) -> Result<Self> {
        job.check_stop()?;
        let candidate = &status.candidate;
        let mut surveyed = Self {
            candidate: candidate.clone(),
            save: status.save.clone(),
            step: candidate.step,
            problems: status.problems.clone(),
            is_tracked: status.is_tracked,
            has_weights: status.problems.is_empty() || has_weights(job, candidate)?,
            marker: Pruning::of(candidate)?.map(|(pruning, _)| pruning),
            path: relative(run, &candidate.path).unwrap_or_default(),
            is_folder: candidate.path.is_folder()?,
            parts: Vec::new(),
            others: Vec::new(),
            folders: Vec::new(),
            modified: None,
            obstacle: None,
        };
        let Some(save) = &status.save else {
            surveyed.obstacle = Some("it holds no save in a known format");
            return Ok(surveyed);
        };
        if surveyed.is_folder {
            surveyed.add_folder(save, &candidate.path, surveyed.path.clone())?;
            surveyed.add_other_roles(job, run)?;
        } else {
            surveyed.add_files(save, run)?;
        }
        if surveyed.marker.as_ref().is_some_and(|it| !it.keeps_weights) {
            surveyed.obstacle = Some("its save is gone, and only other files are left");
            surveyed.parts.clear();
        } else if surveyed.path.is_empty() || candidate.root.path() != run.path() {
            surveyed.obstacle = Some("it is not one of the run's series");
        } else if disk::is_link(&candidate.path)? {
            surveyed.obstacle = Some("it is a link");
            surveyed.parts.clear();
        }
        Ok(surveyed)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.problems.is_empty()
    }

    /// Adds what lies in `folder`, which holds `save` and has this `path` from the run's folder.
    fn add_folder(&mut self, save: &Save, folder: &Location, path: String) -> Result<()> {
        let tree = Tree::read(folder)?;
        let roles = file_roles(save, folder, &tree.files)?;
        let home = relative(folder, &save.path).unwrap_or_default();
        let is_own_folder =
            |name: &str| Path::new(&home).starts_with(name) || is_folder_of_save(name);
        // What a stripping that was cut off has yet to remove.
        let noted = self.marker.iter().flat_map(|marker| &marker.files);
        let noted: HashSet<String> = noted.map(|file| file.path.clone()).collect();
        if holds_several_saves(&tree) {
            self.obstacle = Some("it holds several saves");
        }
        let mut with_parts = HashSet::new();
        for (file, mut role) in tree.files.iter().zip(roles) {
            let is_link = tree.links.binary_search(&file.name).is_ok();
            let path = format!("{path}/{}", file.name);
            self.modified = self.modified.max(file.stat.modified);
            if file.stat.is_folder {
                role = None;
                if is_own_folder(&file.name) {
                    self.obstacle = Some("one of its folders is a link, or cannot be listed");
                }
            } else if strip::is_own_file(&file.name) || noted.contains(&file.name) {
                role = role.or(Some(FileRole::Side));
            }
            if role.is_some() {
                let ends = file.name.match_indices('/');
                with_parts.extend(ends.map(|(end, _)| &file.name[..end]));
            }
            match role {
                Some(role) => self.parts.push(Part {
                    path,
                    stat: file.stat,
                    role,
                    is_link,
                }),
                None => self.others.push(path),
            }
        }
        self.folders.push(path.clone());
        let is_noted = |name| self.marker.iter().any(|it| it.folders.contains(name));
        for name in &tree.folders {
            if is_own_folder(name) || with_parts.contains(name.as_str()) || is_noted(name) {
                self.folders.push(format!("{path}/{name}"));
            }
        }
        Ok(())
    }

    /// OpenRLHF saves its critic in a root of its own, beside the actor's.
    fn add_other_roles(&mut self, job: Job, run: &Location) -> Result<()> {
        for folder in self.candidate.other_roles().to_vec() {
            if self.candidate.path.contains(&folder) {
                continue;
            }
            let finder = job.source.finder_of_all_steps();
            let Some(chosen) = finder.for_examining(&folder).optional()? else {
                continue;
            };
            let path = format!("../{}/{}", folder.parent().name(), folder.name());
            if disk::is_link(&folder)? || disk::is_behind_link(run, &path)? {
                self.obstacle = Some("one of its folders is a link");
            }
            self.add_folder(&chosen.save, &folder, path)?;
        }
        Ok(())
    }

    /// For a save that shares its folders with the others.
    fn add_files(&mut self, save: &Save, run: &Location) -> Result<()> {
        let files = match save.files.as_slice() {
            [] => std::slice::from_ref(&save.path),
            files => files,
        };
        let mut own = vec![(Pruning::marker_beside(&save.path), FileRole::Side)];
        for file in files {
            own.push((file.clone(), FileRole::Tensors));
            own.push((strip::replacement_of(file), FileRole::Side));
        }
        for (file, role) in own {
            let Some((path, stat)) = relative(run, &file).zip(file.stat()?) else {
                continue;
            };
            if disk::is_behind_link(run, &path)? {
                self.obstacle = Some("one of its folders is a link");
            }
            self.modified = self.modified.max(stat.modified);
            self.parts.push(Part {
                path,
                stat,
                role,
                is_link: disk::is_link(&file)?,
            });
        }
        Ok(())
    }
}

fn has_weights(job: Job, candidate: &Candidate) -> Result<bool> {
    let finder = job.source.finder_of_all_steps();
    match finder.complete(candidate, Need::Tensors(State::Model)) {
        Ok(_) => Ok(true),
        Err(problems) => fail_on_outage(&problems).map(|()| false),
    }
}

/// Whether a folder that is named like a save is a run, as an experiment called `epoch3` may be.
fn holds_several_saves(tree: &Tree) -> bool {
    let files = tree.files.iter().map(|file| &file.name);
    let is_save = |path: &&String| {
        let name = path.rsplit('/').next().unwrap_or(path);
        let is_tag = StepName::of_tag(name).is_some() && !name.ends_with("_universal");
        !path.contains('/') && (is_tag || StepName::parse(name).is_some())
    };
    files.chain(&tree.folders).filter(is_save).count() > 1
}

/// The path of `place` within `folder`.
pub(super) fn relative(folder: &Location, place: &Location) -> Option<String> {
    let path = place.path().strip_prefix(folder.path()).ok()?;
    path.to_str().map(String::from)
}
