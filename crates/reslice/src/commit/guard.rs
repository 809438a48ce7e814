//! What not even a forced write may do: replace a source, a later step or a whole run.

use std::collections::HashSet;

use reslice_core::{Error, Extras, Location, Optional, Result, Setting, State, message};
use reslice_discovery::{Candidate, Folder, Save, StepName, Tracker};
use reslice_frameworks::{CONFIG_FILES, frameworks, is_checkpoint_file};
use reslice_plan::Plan;

use super::Target;
use crate::output::OutputPlan;

/// Which files of the source an output endangers.
#[derive(Clone, Copy)]
pub(crate) enum Overlap {
    /// All that lie in the target, since that is replaced.
    AnyFileWithin,
    /// Only the namesakes of its own files, since it is meant to lie among the sources.
    SameFile,
}

/// Fails if writing `plan` could change a file of `saves`, or another input of the call.
pub(crate) fn protect_sources(
    target: Target,
    saves: &[Save],
    plan: &Plan,
    overlap: Overlap,
) -> Result<()> {
    let place = target.location;
    if place.stat()?.is_none() {
        return Ok(());
    }
    let real_place = place.canonical();
    let written: HashSet<_> = plan
        .files
        .iter()
        .map(|plan| real_place.join(&plan.file.path).canonical().to_string())
        .collect();
    let is_in_danger = |file: &Location| match overlap {
        Overlap::AnyFileWithin => real_place.contains(file),
        Overlap::SameFile => written.contains(&file.to_string()),
    };
    for file in source_files(target, saves, plan)? {
        // A source may be a link, and both it and what it leads to must stay.
        let link = file.parent().canonical().join(file.name());
        if is_in_danger(&file.canonical()) || is_in_danger(&link) {
            return Err(Error::invalid(format!(
                "writing {place} could change the source's {file}; choose another place"
            )));
        }
    }
    // A folder that is replaced keeps these, so only a target that is one of them does harm.
    for file in &target.request.inputs {
        if file.canonical().to_string() == real_place.to_string() && file.is_file()? {
            return Err(Error::invalid(format!(
                "{file} is a source of this job; choose another place"
            )));
        }
    }
    Ok(())
}

fn source_files(target: Target, saves: &[Save], plan: &Plan) -> Result<Vec<Location>> {
    let mut files: Vec<_> = plan
        .sources()
        .iter()
        .filter_map(|source| source.location())
        .collect();
    if target.request.assets.is_some() {
        // Config and tokenizer files may well come from the folder that is written: they are carried over unchanged.
        files.retain(|file| is_checkpoint_file(&file.name()));
    }
    let real_place = target.location.canonical();
    for save in saves {
        files.push(save.path.clone());
        files.extend(save.files.iter().cloned());
        if !target.request.share.per_file && save.root.canonical().contains(&real_place) {
            files.extend(unread_files(target, save)?);
        }
    }
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.to_string()));
    Ok(files)
}

/// Files of `save` that this job may not need, such as the optimizer's. An earlier export among them is not one.
fn unread_files(target: Target, save: &Save) -> Result<Vec<Location>> {
    let extras = match target.source.peek(save, State::All)? {
        Some(checkpoint) => checkpoint.extras,
        None => Extras::default(),
    };
    let mut files = Vec::new();
    for file in extras.side_files {
        if is_checkpoint_file(&file.path) {
            files.push(file.location);
        }
    }
    if save.path.is_folder()? {
        for file in save.path.walk().optional()?.unwrap_or_default() {
            if is_checkpoint_file(&file.name) {
                files.push(save.path.join(file.name));
            }
        }
    }
    for file in save.root.list().optional()?.unwrap_or_default() {
        if Tracker::is_name(&file.name) && is_checkpoint_file(&file.name) {
            files.push(save.root.join(file.name));
        }
    }
    // The config is edited in memory, so no plan shows that it is read.
    for folder in &extras.asset_folders {
        for name in CONFIG_FILES {
            let config = folder.join(name);
            if config.is_file().optional()? == Some(true) {
                files.push(config);
            }
        }
    }
    Ok(files)
}

/// Fails if the target holds a later step than the output's, or several saves that would all go.
///
/// `tops` are the names that the output takes in the target. It `clears` the target if other files are removed too.
pub(super) fn protect_other_saves(
    target: Target,
    planned: &OutputPlan,
    tops: &HashSet<String>,
    clears: bool,
) -> Result<()> {
    let place = target.location;
    let force = target.request.force;
    let share = target.request.share;
    // Workers replace a tracker even if they are not forced.
    let moves_tracker = share.is_shared() && tops.iter().any(|top| Tracker::is_name(top));
    if share.per_file || !(force || moves_tracker) {
        return Ok(());
    }
    if clears && place.is_folder()? {
        check_is_one_checkpoint(&Folder::list(place)?, tops)?;
    }
    let finder = target.source.finder_of_all_steps();
    let Some(run) = finder.list(place, true).optional()? else {
        return Ok(());
    };
    let saves: Vec<_> = run
        .candidates
        .iter()
        .filter(|save| force || !tops.contains(&save.tag))
        .filter(|save| save.step.is_some() || save.position().is_some())
        .collect();
    check_is_not_earlier(target, &saves, planned)?;
    if clears && saves.len() > 1 {
        let count = saves.len();
        return Err(Error::invalid(message!(
            "{place} holds {count} saves; {} replaces one checkpoint, never a run. Write to a new folder, or to one save's own",
            Setting::Force
        )));
    }
    Ok(())
}

/// Fails if one of `saves`, which the target holds, is of a later step than the output.
fn check_is_not_earlier(target: Target, saves: &[&Candidate], planned: &OutputPlan) -> Result<()> {
    let place = target.location;
    let refusal = |theirs: String, ours: String| {
        Error::invalid(format!(
            "{place} holds step {theirs}, which is later than step {ours}; choose another place"
        ))
    };
    let their_position = saves.iter().filter_map(|save| save.position()).max();
    let our_position = planned.saves.first().and_then(|save| save.position);
    if let Some((theirs, ours)) = their_position.zip(our_position) {
        if theirs > ours {
            let label = |(epoch, step): (u64, u64)| format!("{epoch}_{step}");
            return Err(refusal(label(theirs), label(ours)));
        }
        return Ok(());
    }
    let mut their_step = saves.iter().filter_map(|save| save.step).max();
    if their_step.is_none() && target.request.force {
        // No name tells the step, but the files may.
        let finder = target.source.finder_of_all_steps();
        if let Some(chosen) = finder.for_examining(place).optional()? {
            their_step = target.source.recorded_step(&chosen.save)?;
        }
    }
    match their_step.zip(planned.step) {
        Some((theirs, ours)) if theirs > ours => Err(refusal(theirs.to_string(), ours.to_string())),
        _ => Ok(()),
    }
}

/// Fails if clearing `target` would take the files of a save that a search does not list, or that is kept aside.
fn check_is_one_checkpoint(target: &Folder, tops: &HashSet<String>) -> Result<()> {
    let place = &target.location;
    let count: usize = frameworks()
        .map(|framework| framework.saves_among(target))
        .sum();
    if count > 1 {
        return Err(Error::invalid(message!(
            "{place} holds the files of {count} saves; {} replaces only one, so choose another place",
            Setting::Force
        )));
    }
    let tracked = Tracker::of_tag(target)?.map(|tracker| tracker.tag);
    let is_its_own = |name: &str| {
        tops.contains(name) || tracked.as_deref() == Some(name) || StepName::of_tag(name).is_some()
    };
    // Only a tag's files count as a checkpoint's under a folder of any name.
    let is_file_of_a_tag = |file: &str| is_checkpoint_file(&format!("any/{file}"));
    for name in target.folders().filter(|name| !is_its_own(name)) {
        let folder = place.join(name);
        if let Some(inner) = Folder::list(&folder).optional()?
            && inner.files().any(is_file_of_a_tag)
        {
            return Err(Error::invalid(message!(
                "{folder} is a save of its own, which {} does not replace; move it, or choose another place",
                Setting::Force
            )));
        }
    }
    Ok(())
}

/// Refuses to put weights that come without a config under one that is there: nothing says that it describes them.
pub(super) fn refuse_foreign_config(target: &Location, tops: &HashSet<String>) -> Result<()> {
    let [name, _] = CONFIG_FILES;
    let config = target.join(name);
    if tops.contains(name) || !config.is_file()? {
        return Ok(());
    }
    Err(Error::invalid(message!(
        "{config} may describe another model, and the source has no config to replace it with; give {} {} if it \
         describes the new weights, or else remove it",
        Setting::Assets.to(target),
        Setting::Force
    )))
}
