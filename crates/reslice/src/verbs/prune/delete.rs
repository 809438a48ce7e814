//! Deletes saves, each after the run's journal has said so.

use reslice_core::{Error, Location, Result};
use reslice_discovery::{Advance, PrunedFile, Pruning, StepName};
use reslice_frameworks::is_checkpoint_file;
use reslice_plan::in_parallel;

use super::survey::Surveyed;
use super::{Fate, Job, PrunedSave, disk};

/// One journal covers saves until they have this many files. It is synced once, and read for each save after a crash.
const BATCH_FILES: usize = 256;

/// What deleting `save` takes.
pub(super) fn describe(save: &Surveyed) -> Pruning {
    let mut parts: Vec<_> = save.parts.iter().collect();
    // The index or the lowest rank goes first, so that the frameworks' own loaders fail at once too.
    parts.sort_by_key(|part| (part.role, !is_index(&part.path)));
    let leaves_marker = save.others.iter().any(|path| could_be_save(path));
    let marker = format!("{}/{}", save.path, Pruning::MARKER);
    let files = (parts.into_iter())
        .filter(|part| !(leaves_marker && part.path == marker))
        .map(|part| PrunedFile::new(part.path.clone(), &part.stat));
    Pruning {
        save: save.path.clone(),
        step: save.step,
        leaves_marker,
        files: files.collect(),
        folders: save.folders.iter().rev().cloned().collect(),
        ..Pruning::default()
    }
}

fn is_index(path: &str) -> bool {
    path.ends_with(".metadata") || path.ends_with(".index.json")
}

/// Whether discovery might take a folder with this file for a save.
fn could_be_save(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_weights = [".ckpt", ".safetensors"]
        .iter()
        .any(|it| name.ends_with(it));
    is_weights || is_checkpoint_file(name) || StepName::parse(name).is_some()
}

/// The report on a save that an earlier call has begun to delete.
pub(super) fn row_of_unfinished(run: &Location, pruning: &Pruning) -> Result<PrunedSave> {
    let mut bytes = 0;
    for file in &pruning.files {
        let stat = Pruning::locate(run, &file.path)?.stat()?;
        bytes += stat.map_or(0, |stat| stat.len);
    }
    Ok(PrunedSave {
        path: run.join(&pruning.save).to_string(),
        tag: pruning.save.clone(),
        step: pruning.step,
        fate: Fate::Delete,
        reason: "an earlier prune has begun to delete it".into(),
        bytes,
        bytes_freed: bytes,
        left: Vec::new(),
    })
}

/// Deletes what is left of the saves in an earlier call's journal, and then that.
pub(super) fn finish(job: Job, run: &Location, unfinished: &[Pruning]) -> Result<()> {
    for pruning in unfinished {
        delete(job, run, pruning)?;
    }
    let journal = run.join(Pruning::JOURNAL);
    if journal.is_file()? {
        journal.remove_file()?;
    }
    Ok(())
}

pub(super) fn all<'a>(
    job: Job,
    run: &Location,
    saves: impl Iterator<Item = &'a Pruning>,
) -> Result<()> {
    let journal = run.join(Pruning::JOURNAL);
    let mut saves = saves.peekable();
    while saves.peek().is_some() {
        job.check_stop()?;
        let mut batch = Vec::new();
        let mut file_count = 0;
        while let Some(save) = saves.next_if(|_| file_count < BATCH_FILES) {
            file_count += save.files.len();
            batch.push(save);
        }
        let mut has_journal = false;
        for (index, save) in batch.iter().enumerate() {
            job.check_stop()?;
            has_journal = has_journal || write_journal(job, &journal, &batch[index..])?;
            delete(job, run, save)?;
        }
        journal.remove_file()?;
    }
    Ok(())
}

/// Says whether it did. A full disk is what `prune` is for, so there the next save goes without a journal: that it
/// loses its index or its weights first must then show that it is incomplete.
fn write_journal(job: Job, journal: &Location, batch: &[&Pruning]) -> Result<bool> {
    match disk::write_note(journal, &batch, job.request.sync) {
        Err(error) if disk::is_full(&journal.parent(), &error) => Ok(false),
        written => written.map(|()| true),
    }
}

fn delete(job: Job, run: &Location, pruning: &Pruning) -> Result<()> {
    check_unchanged(run, pruning)?;
    remove_files(run, &pruning.files)?;
    if pruning.leaves_marker {
        let marker = run.inside(&pruning.save)?.join(Pruning::MARKER);
        disk::write_note(&marker, &marker_of(pruning), job.request.sync)?;
    }
    remove_folders(run, pruning)
}

/// The entry of the journal, with paths from the save's folder.
fn marker_of(pruning: &Pruning) -> Pruning {
    let prefix = format!("{}/", pruning.save);
    let within = |file: &PrunedFile| {
        Some(PrunedFile {
            path: file.path.strip_prefix(&prefix)?.into(),
            ..file.clone()
        })
    };
    Pruning {
        files: pruning.files.iter().filter_map(within).collect(),
        folders: Vec::new(),
        ..pruning.clone()
    }
}

/// Fails if a job has written to the save since it was looked at, or if a note leads through a link.
pub(super) fn check_unchanged(base: &Location, pruning: &Pruning) -> Result<()> {
    let mut is_changed = pruning.advance(base)? == Advance::Void;
    let mut last_folder = None;
    for file in &pruning.files {
        let folder = file.path.rsplit_once('/').map(|(folder, _)| folder);
        if std::mem::replace(&mut last_folder, folder) != folder {
            is_changed |= disk::is_behind_link(base, &file.path)?;
        }
    }
    if is_changed {
        return Err(Error::mismatch(format!(
            "{} changed while it was being pruned, and is left as it is",
            pruning.save
        )));
    }
    Ok(())
}

/// Removes the first of `files`, and then the others at once.
pub(super) fn remove_files(base: &Location, files: &[PrunedFile]) -> Result<()> {
    let remove = |file: &PrunedFile| Ok(Pruning::locate(base, &file.path)?.remove_file()?);
    let Some((first, others)) = files.split_first() else {
        return Ok(());
    };
    remove(first)?;
    in_parallel(others, remove).into_iter().collect()
}

pub(super) fn remove_folders(base: &Location, pruning: &Pruning) -> Result<()> {
    for folder in &pruning.folders {
        if !disk::is_behind_link(base, folder)? {
            disk::remove_if_empty(&Pruning::locate(base, folder)?)?;
        }
    }
    Ok(())
}
