//! What no `--force` allows: writing over a source, over a later step, or over a whole run.

use std::collections::HashSet;

use reslice_core::{Error, Location, Notes, Optional, Result, State};
use reslice_discovery::{Candidate, Contents, Folder, Save, Selection, StepName, Tracker};
use reslice_frameworks::{CONFIG_FILES, frameworks, is_checkpoint_file};
use reslice_plan::Plan;

use crate::Options;
use crate::describe::Described;
use crate::job::Job;
use crate::options::located;

impl Job<'_> {
    /// A job that is meant to write `among_sources` is refused only if one of its files is one of them.
    pub(crate) fn guard_sources(
        &self,
        described: &Described,
        plan: &Plan,
        target: &Location,
        among_sources: bool,
    ) -> Result<()> {
        if target.stat()?.is_none() {
            return Ok(());
        }
        let real_target = target.canonical();
        let written: HashSet<_> = plan
            .files
            .iter()
            .map(|plan| real_target.join(&plan.file.path).canonical().to_string())
            .collect();
        let is_hit = |file: &Location| {
            if among_sources {
                written.contains(&file.to_string())
            } else {
                real_target.contains(file)
            }
        };
        for file in self.source_files(described, plan, &real_target) {
            if is_hit(&file.canonical()) || is_hit(&file.parent().canonical().join(file.name())) {
                return Err(Error::invalid(format!(
                    "writing {target} could change the source's {file}; choose another place"
                )));
            }
        }
        // A folder that is replaced keeps these, so only a target that is one of them does harm.
        let Options {
            strategy,
            to_strategy,
            ds_config,
            name_map,
            rules,
            ..
        } = self.options;
        for file in [strategy, to_strategy, ds_config, name_map, rules] {
            if let Some(file) = located(file)?
                .filter(|file| file.canonical().to_string() == real_target.to_string())
                && file.is_file()?
            {
                return Err(Error::invalid(format!(
                    "{file} is a source of this job; choose another place"
                )));
            }
        }
        Ok(())
    }

    fn source_files(
        &self,
        described: &Described,
        plan: &Plan,
        real_target: &Location,
    ) -> Vec<Location> {
        // Config and tokenizer files may well come from the folder that is written: they are carried over unchanged.
        let is_asset =
            |file: &Location| self.options.assets.is_some() && !is_checkpoint_file(&file.name());
        let mut files: Vec<_> = plan
            .sources()
            .iter()
            .filter_map(|source| source.location())
            .filter(|file| !is_asset(file))
            .collect();
        for save in &described.saves {
            files.push(save.path.clone());
            files.extend(save.files.iter().cloned());
            if save.root.canonical().contains(real_target) && !self.options.per_file {
                files.extend(self.unread_files(save));
            }
        }
        let mut seen = HashSet::new();
        files.retain(|file| seen.insert(file.to_string()));
        files
    }

    /// Files of `save` that this job may not need, such as the optimizer's. An earlier export among them is not one.
    fn unread_files(&self, save: &Save) -> Vec<Location> {
        let extras = self
            .peek(save, State::All)
            .map(|checkpoint| checkpoint.extras)
            .unwrap_or_default();
        let beside = extras
            .side_files
            .into_iter()
            .map(|file| (file.path, file.location));
        let within = save
            .path
            .walk()
            .unwrap_or_default()
            .into_iter()
            .map(|file| (file.name.clone(), save.path.join(file.name)));
        let top = save
            .root
            .list()
            .unwrap_or_default()
            .into_iter()
            .filter(|file| Tracker::is_name(&file.name));
        let trackers = top.map(|file| (file.name.clone(), save.root.join(file.name)));
        let named = beside
            .chain(within)
            .chain(trackers)
            .filter(|(path, _)| is_checkpoint_file(path));
        // The config is edited in memory, so no plan shows that it is read.
        let configs = extras
            .asset_folders
            .iter()
            .flat_map(|folder| CONFIG_FILES.map(|name| folder.join(name)));
        let configs = configs.filter(|file| file.is_file().unwrap_or(false));
        named.map(|(_, file)| file).chain(configs).collect()
    }

    /// `tops` are the names that the output takes in `target`. It `clears` the target if other files are removed too.
    pub(crate) fn guard_other_saves(
        &self,
        described: &Described,
        target: &Location,
        tops: &HashSet<String>,
        clears: bool,
    ) -> Result<()> {
        let force = self.options.force;
        // Workers replace a tracker even without `--force`.
        let moves_tracker =
            self.options.shares_the_output() && tops.iter().any(|top| Tracker::is_name(top));
        if self.options.per_file || !(force || moves_tracker) {
            return Ok(());
        }
        if clears && target.is_folder()? {
            check_is_one_checkpoint(&Folder::list(target)?, tops)?;
        }
        let selection = Selection::with_suffix(self.options.suffix.clone());
        let finder = self.finder_for(selection, Notes::default());
        let Ok(run) = finder.list(target, true) else {
            return Ok(());
        };
        let saves = run
            .candidates
            .iter()
            .filter(|candidate| force || !tops.contains(&candidate.tag));
        let saves: Vec<_> = saves
            .filter(|save| save.step.is_some() || save.position().is_some())
            .collect();
        let mut recorded = None;
        if force && let Some(chosen) = finder.for_examining(target).optional()? {
            recorded = self.step(&chosen.save)?;
        }
        if let Some([theirs, ours]) = later_step(&saves, || recorded, described) {
            return Err(Error::invalid(format!(
                "{target} holds step {theirs}, which is later than step {ours}; choose another place"
            )));
        }
        if clears && saves.len() > 1 {
            return Err(Error::invalid(format!(
                "{target} holds {} saves; --force replaces one checkpoint, never a run",
                saves.len()
            )));
        }
        Ok(())
    }
}

/// Fails if clearing `target` would take the files of a save that a search does not list, or that is kept aside.
fn check_is_one_checkpoint(target: &Folder, tops: &HashSet<String>) -> Result<()> {
    let place = &target.location;
    let count: usize = frameworks()
        .map(|framework| framework.saves_among(target))
        .sum();
    if count > 1 {
        return Err(Error::invalid(format!(
            "{place} holds the files of {count} saves; --force replaces only one"
        )));
    }
    let tracked = Tracker::of_tag(target)?.map(|tracker| tracker.tag);
    let is_its_own = |name: &str| {
        tops.contains(name) || tracked.as_deref() == Some(name) || StepName::of_tag(name).is_some()
    };
    for name in target.folders().filter(|name| !is_its_own(name)) {
        // Only a tag's files count as a checkpoint's under a folder of any name.
        let is_a_tags = |file: &str| is_checkpoint_file(&format!("any/{file}"));
        if Folder::list(&place.join(name)).is_ok_and(|inner| inner.files().any(is_a_tags)) {
            let advice = "which --force does not replace; move it, or choose another place";
            return Err(Error::invalid(format!(
                "{} is a save of its own, {advice}",
                place.join(name)
            )));
        }
    }
    Ok(())
}

/// The newest step among `saves` and that of the output, if the first is later. `recorded` tells one that no name does.
fn later_step(
    saves: &[&Candidate],
    recorded: impl FnOnce() -> Option<u64>,
    ours: &Described,
) -> Option<[String; 2]> {
    let position = saves.iter().filter_map(|save| save.position()).max();
    if let Some((theirs, ours)) = position.zip(ours.saves.first().and_then(|save| save.position)) {
        return (theirs > ours)
            .then(|| [theirs, ours].map(|(epoch, step)| format!("{epoch}_{step}")));
    }
    let (theirs, ours) = (
        saves
            .iter()
            .filter_map(|save| save.step)
            .max()
            .or_else(recorded)?,
        ours.step?,
    );
    (theirs > ours).then(|| [theirs, ours].map(|step| step.to_string()))
}
