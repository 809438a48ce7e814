//! The saves of a run as a sequence, for callers that look at more than one.

use reslice_core::{Location, Optional, Result};

use crate::list::step_or_tag;
use crate::{Candidate, Chosen, Finder, Folder, StepName};

/// What a listing tells of a save. It may be incomplete.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SaveName {
    /// Its name within the run.
    pub tag: String,
    /// Its step, where that is known.
    pub step: Option<u64>,
}

impl Finder<'_> {
    /// The saves under `path`, oldest first and unchecked, up to the one that was asked for.
    pub fn history(&self, path: &Location) -> Result<Vec<Candidate>> {
        let run = self.list(path, true)?;
        let newest = self.asked_for(&run)?.unwrap_or(0);
        Ok(run.candidates.into_iter().skip(newest).rev().collect())
    }
}

impl Chosen {
    /// The other saves of its run, oldest first. This opens none of them, and lists one folder at most.
    pub fn other_saves(&self) -> Result<Vec<SaveName>> {
        if let Some(names) = &self.candidate.run {
            let others = names.iter().filter(|name| name.tag != self.candidate.tag);
            return Ok(others.rev().cloned().collect());
        }
        // The caller gave one save, or a run's root that has the final weights.
        let own = self.save.step_folder.as_ref().unwrap_or(&self.save.path);
        let own_name = own.name();
        let root = if step_or_tag(&own_name).is_some() {
            own.parent()
        } else if own.is_folder()? {
            own.clone()
        } else {
            return Ok(Vec::new());
        };
        let Some(folder) = Folder::list(&root).optional()? else {
            return Ok(Vec::new());
        };
        let mut others = Vec::new();
        for entry in folder.entries {
            if let Some(name) = step_or_tag(&entry.name)
                && entry.name != own_name
            {
                // A `last.ckpt` comes after all steps, and a `release` before them.
                let order = (name == StepName::Unnumbered, name.step());
                let (tag, step) = (entry.name, name.step());
                others.push((order, SaveName { tag, step }));
            }
        }
        others.sort_by_key(|(order, _)| *order);
        Ok(others.into_iter().map(|(_, name)| name).collect())
    }
}
