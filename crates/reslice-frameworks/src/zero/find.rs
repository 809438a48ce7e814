//! Finding tags: a folder is one, or holds some.

use std::cmp::Reverse;

use reslice_conventions::deepspeed::STEP;
use reslice_core::{Location, Optional, Result};
use reslice_discovery::{Folder, Found, Save, Selection, StepName, Tracker};

use super::ZERO;
use super::files::{Files, Name, load};
use crate::common::support::{decimal, in_parallel};

pub(super) const LATEST: &str = Tracker::TAG_FILES[0];
pub(super) const LATEST_UNIVERSAL: &str = Tracker::TAG_FILES[1];
pub(super) const UNIVERSAL_SUFFIX: &str = "_universal";
/// With a number after them, these name other families' folders, of which there may be thousands.
const FOREIGN_PREFIXES: [&str; 4] = ["rank_", "checkpoint-", "iter_", "global_step_"];
const WEIGHT_SUFFIXES: [&str; 6] = [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp"];

pub(super) fn in_folder(folder: &Folder, selection: &Selection) -> Result<Option<Found>> {
    if is_tag(folder) {
        return Ok(Some(save_of(&folder.location.parent(), folder)?.into()));
    }
    let tracker = Tracker::of_tag(folder)?;
    let named = [
        tracker.as_ref().map(|tracker| tracker.tag.as_str()),
        selection.tag.as_deref(),
    ];
    let (numbered, others): (Vec<_>, Vec<_>) = folder
        .visible_folders()
        .partition(|name| step_in(name).is_some());
    let mut others: Vec<_> = (others.into_iter())
        .filter(|name| tracker.is_some() || !is_foreign(name))
        .chain(
            named
                .into_iter()
                .flatten()
                .filter(|tag| step_in(tag).is_none()),
        )
        .collect();
    others.sort_unstable();
    others.dedup();

    let found = in_parallel(&others, |tag| named_save(folder, tag));
    let mut saves = Vec::new();
    for save in found {
        saves.extend(save?);
    }
    let has_tag = !saves.is_empty() || has_any_tag(folder, &numbered)?;
    if !(has_tag
        || has_lost_its_tags(folder, tracker.as_ref())
        || has_only_begun_tags(folder, &numbered)?)
    {
        return Ok(None);
    }
    saves.extend(numbered.iter().map(|tag| {
        let mut save =
            Save::new(ZERO, &folder.location, folder.location.join(tag)).at_step(step_in(tag));
        save.modified = folder.entry(tag).and_then(|entry| entry.stat.modified);
        save
    }));
    // A save whose step cannot be read is damaged. It goes first, so that the user hears of it.
    saves.sort_by_key(|save| {
        (
            Reverse(save.step.unwrap_or(u64::MAX)),
            save.tag.ends_with(UNIVERSAL_SUFFIX),
            Reverse(save.modified),
        )
    });
    Ok(Some(Found { saves, tracker }))
}

/// The folder `name` of `root`, if it is a tag. One that is absent or forbidden is no sign of a save.
pub(super) fn list_tag(root: &Folder, name: &str) -> Result<Option<Folder>> {
    let Ok(location) = root.location.inside(name) else {
        return Ok(None);
    };
    Ok(Folder::list(&location).optional()?.filter(is_tag))
}

fn named_save(root: &Folder, tag: &str) -> Result<Option<Save>> {
    let Some(folder) = list_tag(root, tag)? else {
        return Ok(None);
    };
    let mut save = save_of(&root.location, &folder)?;
    save.tag = tag.into();
    Ok(Some(save))
}

fn has_any_tag(root: &Folder, names: &[&str]) -> Result<bool> {
    for name in names {
        if list_tag(root, name)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Users also delete the tag of a Trainer's save and keep its `model.safetensors`, which is another family's.
fn has_lost_its_tags(root: &Folder, tracker: Option<&Tracker>) -> bool {
    root.files()
        .all(|name| name.starts_with(LATEST) || name.ends_with(".py"))
        && tracker.is_some_and(|tracker| step_in(&tracker.tag).is_some())
}

/// Whether a job died early in its first save: it has made the folder, and at most written its layers or experts.
/// Such a root is no fresh run. If there are weights of any other kind, it is left to their family.
fn has_only_begun_tags(root: &Folder, tags: &[&str]) -> Result<bool> {
    let is_ours = |name: &str| Name::parse(name).is_some();
    if tags.is_empty() {
        return Ok(false);
    }
    for tag in tags {
        let folder = Folder::list(&root.location.join(tag)).optional()?;
        if !folder.is_some_and(|folder| folder.entries.iter().all(|entry| is_ours(&entry.name))) {
            return Ok(false);
        }
    }
    let is_other_weights = |path: &str| {
        WEIGHT_SUFFIXES.iter().any(|suffix| path.ends_with(suffix))
            && !path.rsplit('/').next().is_some_and(is_ours)
    };
    Ok(!root
        .location
        .walk()?
        .iter()
        .any(|file| is_other_weights(&file.name)))
}

/// One rank's file stands for its save. `mp_rank_00_model_states.pt` does not: it holds whole weights by itself.
pub(super) fn by_file(file: &Location) -> Result<Option<Save>> {
    if !matches!(
        Name::parse(&file.name()),
        Some(Name::RankModel { .. } | Name::Optimizer { .. })
    ) {
        return Ok(None);
    }
    let tag = file.parent();
    Ok(Some(save_of(&tag.parent(), &Folder::list(&tag)?)?))
}

fn is_tag(folder: &Folder) -> bool {
    folder
        .files()
        .filter_map(Name::parse)
        .any(Name::marks_a_tag)
}

/// The step of `global_step7` or `global_step7_universal`.
pub(super) fn step_in(tag: &str) -> Option<u64> {
    StepName::of_tag(tag)?.step()
}

fn is_foreign(name: &str) -> bool {
    FOREIGN_PREFIXES
        .iter()
        .any(|prefix| name.strip_prefix(prefix).and_then(decimal::<u64>).is_some())
}

fn save_of(root: &Location, tag: &Folder) -> Result<Save> {
    let mut save = Save::new(ZERO, root, tag.location.clone());
    save.step = step_in(&save.tag);
    // As in Lightning's `epoch=1-step=4.ckpt/checkpoint`.
    if save.tag == "checkpoint" {
        save.step = StepName::parse(&root.name()).and_then(StepName::step);
    }
    if save.step.is_none() {
        save.step = recorded_step(tag)?;
    }
    save.modified = tag
        .entries
        .iter()
        .filter_map(|entry| entry.stat.modified)
        .max();
    Ok(save)
}

fn recorded_step(tag: &Folder) -> Result<Option<u64>> {
    let Some(file) = Files::of(tag.clone()).first_model_file() else {
        return Ok(None);
    };
    let engine = load(&file).optional()?.unwrap_or_default();
    Ok(engine.get(STEP).and_then(|step| step.as_u64()))
}
