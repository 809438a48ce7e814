//! Saves that lie in a folder which a trainer names: a role's, or one for the weights alone.

use reslice_conventions::all;
use reslice_core::{Error, Location, Optional, Result};

use crate::{Candidate, Finder, Folder, Need, Run, Save, StepName};

impl Finder<'_> {
    /// The saves of the main role of `folder`, or else the weights in one of its folders.
    pub(crate) fn run_within(&self, folder: &Folder) -> Result<Option<Run>> {
        if let Some(run) = self.run_of_main_role(folder)? {
            return Ok(Some(run));
        }
        let save = self.pretrained_in(folder)?;
        Ok(save.map(|save| run_of_one(folder, save)))
    }

    fn run_of_main_role(&self, folder: &Folder) -> Result<Option<Run>> {
        let mut names = all(|trainer| trainer.folders.main_role);
        let Some(main) = names.find(|name| folder.has_folder(name)) else {
            return Ok(None);
        };
        let role = Folder::list(&folder.location.join(main))?;
        let Some(mut run) = self.list_folder(&role, true)? else {
            return Ok(None);
        };
        let is_other = |name: &&str| *name != main && is_trained_role(name);
        let others: Vec<_> = folder.folders().filter(is_other).collect();
        for candidate in &mut run.candidates {
            let is_whole_role = candidate.path.path() == role.location.path();
            for other in &others {
                let mut path = folder.location.join(other);
                if !is_whole_role {
                    path = path.join(&candidate.tag);
                }
                candidate.other_roles.push(path);
            }
            if is_whole_role && let Some(save) = candidate.save.take() {
                let other_roles = std::mem::take(&mut candidate.other_roles);
                *candidate = whole_folder(folder, save);
                candidate.other_roles = other_roles;
            }
        }
        Ok(Some(run))
    }

    /// The weights in one of the folders where trainers put what `save_pretrained` writes.
    pub(crate) fn pretrained_in(&self, folder: &Folder) -> Result<Option<Save>> {
        for path in all(|trainer| trainer.folders.pretrained) {
            let top = path.split('/').next().unwrap_or(path);
            if folder.has_folder(top)
                && let Some(save) = self.weights_at(&folder.location.join(path))?
            {
                return Ok(Some(save));
            }
        }
        Ok(None)
    }

    /// The save that the files right in `folder` are.
    pub(crate) fn weights_at(&self, folder: &Location) -> Result<Option<Save>> {
        let Some(folder) = Folder::list(folder).optional()? else {
            return Ok(None);
        };
        let run = self.own_weights(&folder)?;
        Ok(run.and_then(|run| run.candidates.into_iter().next()?.save))
    }

    /// What keeps the other roles of `candidate`'s step from being resumed.
    pub(crate) fn check_other_roles(&self, candidate: &Candidate) -> Vec<Error> {
        let mut problems = Vec::new();
        for path in &candidate.other_roles {
            let other = Candidate::of_folder(&path.parent(), &path.name(), candidate.step);
            if let Err(found) = self.complete(&other, Need::Resume) {
                problems.extend(found);
            }
        }
        problems
    }
}

/// Whether a folder of this name holds one of a job's several models.
pub(crate) fn is_role(name: &str) -> bool {
    is_trained_role(name) || all(|trainer| trainer.folders.frozen_roles).any(|role| role == name)
}

fn is_trained_role(name: &str) -> bool {
    all(|trainer| trainer.folders.roles).any(|role| role == name)
}

fn run_of_one(folder: &Folder, save: Save) -> Run {
    Run {
        path: folder.location.clone(),
        candidates: vec![whole_folder(folder, save)],
        tracker: None,
    }
}

/// A job resumes from all of `folder`, though `save` lies further down.
pub(crate) fn whole_folder(folder: &Folder, mut save: Save) -> Candidate {
    let name = folder.location.name();
    if let Some(step) = StepName::parse(&name) {
        save.step = save.step.or(step.step());
        save.step_folder = Some(folder.location.clone());
    }
    let mut candidate = Candidate::of_folder(&folder.location.parent(), &name, save.step);
    candidate.path = folder.location.clone();
    candidate.save = Some(save);
    candidate
}
