//! What no `--force` allows: writing over a source, over a later step, or over a whole run.

use std::collections::HashSet;

use reslice_core::{Error, Location, Notes, Result, State};
use reslice_discovery::{Candidate, Contents, Save, Selection};
use reslice_frameworks::{is_checkpoint_file, saves_among};
use reslice_plan::Plan;

use crate::Options;
use crate::describe::Described;
use crate::job::Job;
use crate::options::located;

const CONFIGS: [&str; 2] = ["config.json", "huggingface/config.json"];

impl Job<'_> {
    pub(crate) fn guard_sources(&self, described: &Described, plan: &Plan, target: &Location) -> Result<()> {
        if target.stat()?.is_none() {
            return Ok(());
        }
        let real_target = target.canonical();
        let written: HashSet<_> =
            plan.files.iter().map(|plan| real_target.join(&plan.file.path).canonical().to_string()).collect();
        // Only `--per-file` is meant to write among its inputs.
        let is_hit = |file: &Location| {
            if self.options.per_file { written.contains(&file.to_string()) } else { real_target.contains(file) }
        };
        for file in self.source_files(described, plan, &real_target) {
            if is_hit(&file.canonical()) || is_hit(&file.parent().canonical().join(file.name())) {
                return Err(Error::Invalid(format!(
                    "writing {target} could change the source's {file}; choose another place"
                )));
            }
        }
        // A folder that is replaced keeps these, so only a target that is one of them does harm.
        let Options { strategy, to_strategy, ds_config, name_map, rules, .. } = self.options;
        for file in [strategy, to_strategy, ds_config, name_map, rules] {
            if let Some(file) = located(file)?.filter(|file| file.canonical().to_string() == real_target.to_string())
                && file.is_file()?
            {
                return Err(Error::Invalid(format!("{file} is a source of this job; choose another place")));
            }
        }
        Ok(())
    }

    fn source_files(&self, described: &Described, plan: &Plan, real_target: &Location) -> Vec<Location> {
        // Config and tokenizer files may well come from the folder that is written: they are carried over unchanged.
        let is_asset = |file: &Location| self.options.assets.is_some() && !is_checkpoint_file(&file.name());
        let mut files: Vec<_> =
            plan.sources().iter().filter_map(|source| source.location()).filter(|file| !is_asset(file)).collect();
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
        let extras = self.peek(save, State::All).map(|checkpoint| checkpoint.extras).unwrap_or_default();
        let beside = extras.side_files.into_iter().map(|file| (file.path, file.location));
        let within =
            save.path.walk().unwrap_or_default().into_iter().map(|file| (file.name.clone(), save.path.join(file.name)));
        let top = save.root.list().unwrap_or_default().into_iter().filter(|file| file.name.starts_with("latest"));
        let trackers = top.map(|file| (file.name.clone(), save.root.join(file.name)));
        let named = beside.chain(within).chain(trackers).filter(|(path, _)| is_checkpoint_file(path));
        // The config is edited in memory, so no plan shows that it is read.
        let configs = extras.asset_folders.iter().flat_map(|folder| CONFIGS.map(|name| folder.join(name)));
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
        let moves_tracker = self.options.shares_the_output() && tops.iter().any(|top| top.starts_with("latest"));
        if self.options.per_file || !(force || moves_tracker) {
            return Ok(());
        }
        if clears && target.is_folder()? {
            let count = saves_among(target.list()?.iter().map(|entry| entry.name.as_str()));
            if count > 1 {
                return Err(Error::Invalid(format!(
                    "{target} holds the files of {count} saves; --force replaces only one"
                )));
            }
        }
        let selection = Selection { suffix: self.options.suffix.clone(), ..Selection::default() };
        let finder = self.finder_for(selection, Notes::default());
        let Ok(run) = finder.list(target, true) else { return Ok(()) };
        let saves = run.candidates.iter().filter(|candidate| force || !tops.contains(&candidate.tag));
        let saves: Vec<_> = saves.filter(|save| save.step.is_some() || save.position().is_some()).collect();
        let recorded = || self.step(&force.then(|| finder.for_examining(target).ok())??.save);
        if let Some([theirs, ours]) = later_step(&saves, recorded, described) {
            return Err(Error::Invalid(format!(
                "{target} holds step {theirs}, which is later than step {ours}; choose another place"
            )));
        }
        if clears && saves.len() > 1 {
            return Err(Error::Invalid(format!(
                "{target} holds {} saves; --force replaces one checkpoint, never a run",
                saves.len()
            )));
        }
        Ok(())
    }
}

/// The newest step among `saves` and that of the output, if the first is later. `recorded` tells one that no name does.
fn later_step(saves: &[&Candidate], recorded: impl FnOnce() -> Option<u64>, ours: &Described) -> Option<[String; 2]> {
    let position = saves.iter().filter_map(|save| save.position()).max();
    if let Some((theirs, ours)) = position.zip(ours.saves.first().and_then(|save| save.position)) {
        return (theirs > ours).then(|| [theirs, ours].map(|(epoch, step)| format!("{epoch}_{step}")));
    }
    let (theirs, ours) = (saves.iter().filter_map(|save| save.step).max().or_else(recorded)?, ours.step?);
    (theirs > ours).then(|| [theirs, ours].map(|step| step.to_string()))
}
