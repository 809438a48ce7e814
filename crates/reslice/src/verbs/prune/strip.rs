//! Takes the optimizer out of a save, and leaves its weights.
//!
//! Files that hold only optimizer state are removed. A file that holds weights too is written again without that state.
//! Where no file is whole by itself, as under ZeRO, the weights are exported. Whatever is written is compared with
//! the save first. Then comes the save's marker, which lists the remaining steps, and only then does a file go.

use std::collections::BTreeSet;

use reslice_conventions::part_under_key;
use reslice_core::{
    Checkpoint, Error, Location, LossKind, Output, OutputFile, Result, Segment, State, Value,
};
use reslice_discovery::{Advance, PrunedFile, Pruning, Save};
use reslice_frameworks::{FileRole, is_other_role};
use reslice_torch_zip::{Archive, SNIFF_BYTES, describe, is_torch};

use super::survey::{Part, Surveyed};
use super::{Job, best, delete, disk};
use crate::commit::Target;
use crate::output::{self, Format, OutputPlan, Verb, format_by_extension};
use crate::request::WriteRequest;
use crate::source::framework_of;

/// What the name of a file's replacement has before its own, until it is checked and put in place.
const NEW_PREFIX: &str = ".reslice-stripped.";

/// Where the replacement of `file` is written.
pub(super) fn replacement_of(file: &Location) -> Location {
    file.parent().join(format!("{NEW_PREFIX}{}", file.name()))
}

/// Whether stripping wrote the file at this path within a save's folder.
pub(super) fn is_own_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    path == Pruning::MARKER || path == Pruning::EXPORT || name.starts_with(NEW_PREFIX)
}

/// How much stripping `save` frees. `None` if there is nothing to do.
pub(super) fn bytes_freed(job: Job, save: &Surveyed) -> Result<Option<u64>> {
    if let Some(marker) = &save.marker {
        return bytes_pending(save, marker);
    }
    if !save.is_complete() {
        return Ok(None);
    }
    let stripping = Stripping::new(job, save)?;
    let mut written = 0;
    for file in stripping.new_files {
        // Planning finds the tensors that cannot be had.
        let plan = job.context.plan(file.planned.output.files)?;
        written += plan.files.iter().map(|file| file.byte_len()).sum::<u64>();
    }
    let files = &stripping.marker.files;
    let removed: u64 = files.iter().map(|file| file.bytes).sum();
    Ok((!files.is_empty()).then_some(removed.saturating_sub(written)))
}

/// The same for a save that has its marker already.
fn bytes_pending(save: &Surveyed, marker: &Pruning) -> Result<Option<u64>> {
    let base = base_of(save);
    let mut is_done = marker.advance(base)? == Advance::Done;
    is_done &= !save.parts.iter().any(|it| it.path.contains(NEW_PREFIX));
    for folder in &marker.folders {
        let folder = Pruning::locate(base, folder)?;
        is_done &= !folder.is_folder()? || !folder.list()?.is_empty();
    }
    let mut bytes = 0;
    for file in &marker.files {
        let stat = Pruning::locate(base, &file.path)?.stat()?;
        if stat.is_some_and(|stat| file.is_still(&stat)) {
            bytes += file.bytes;
        }
    }
    Ok((!is_done).then_some(bytes))
}

pub(super) fn apply(job: Job, save: &Surveyed) -> Result<()> {
    let marker = match &save.marker {
        Some(marker) => marker.clone(),
        None => Stripping::new(job, save)?.write_new_files(job, save)?,
    };
    let base = base_of(save);
    let sync = job.request.sync;
    let place = match save.is_folder {
        true => base.join(Pruning::MARKER),
        false => Pruning::marker_beside(&save.candidate.path),
    };
    if marker.has_export && !save.has_weights {
        return Err(Error::incomplete("its exported weights are damaged"));
    }
    delete::check_unchanged(base, &marker)?;
    disk::write_note(&place, &marker, sync)?;

    let (replaced, removed): (Vec<_>, Vec<_>) =
        (marker.files.iter().cloned()).partition(|file| file.bytes_after.is_some());
    for file in replaced {
        let old = Pruning::locate(base, &file.path)?;
        let new = replacement_of(&old);
        if old.stat()?.is_some_and(|stat| file.is_still(&stat)) {
            if new.stat()?.map(|stat| stat.len) != file.bytes_after {
                return Err(Error::incomplete(format!("{new} is gone, or has changed")));
            }
            disk::replace(&old, &new, sync)?;
        } else {
            new.remove_file()?;
        }
    }
    delete::remove_files(base, &removed)?;
    delete::remove_folders(base, &marker)
}

/// Where the paths in its marker start.
fn base_of(save: &Surveyed) -> &Location {
    match save.is_folder {
        true => &save.candidate.path,
        false => &save.candidate.root,
    }
}

/// How one save is stripped.
struct Stripping {
    request: WriteRequest,
    marker: Pruning,
    new_files: Vec<NewFile>,
}

struct NewFile {
    /// Of one file, under its name.
    planned: OutputPlan,
    place: Location,
    /// The file or the save whose weights it has.
    source: Location,
}

impl Stripping {
    fn new(job: Job, surveyed: &Surveyed) -> Result<Self> {
        let mut stripping = Self {
            request: job.request.export()?,
            marker: Pruning {
                save: surveyed.path.clone(),
                step: surveyed.step,
                keeps_weights: true,
                ..Pruning::default()
            },
            new_files: Vec::new(),
        };
        let Some(save) = &surveyed.save else {
            return Ok(stripping);
        };
        let prefix = match surveyed.is_folder {
            true => format!("{}/", surveyed.path),
            false => String::new(),
        };
        let parts: Vec<(&str, &Part)> = (surveyed.parts.iter())
            .filter_map(|part| Some((part.path.strip_prefix(&prefix)?, part)))
            .collect();
        let with_role = |role| parts.iter().filter(move |(_, part)| part.role == role);
        let base = base_of(surveyed);

        for (path, part) in with_role(FileRole::Optimizer) {
            stripping.remove(path, part);
        }
        if !surveyed.is_folder || framework_of(save)?.has_whole_files() {
            for (path, part) in with_role(FileRole::Tensors) {
                stripping.rewrite(&base.join(path), path, part)?;
            }
        } else if stripping.marker.files.is_empty() && stripping.export(save, base)? {
            // Only the model that is read is exported, so a critic stays whole.
            let is_exported = |path: &str| !path.split('/').next().is_some_and(is_other_role);
            for (path, part) in with_role(FileRole::Tensors).filter(|it| is_exported(it.0)) {
                stripping.remove(path, part);
            }
        }
        stripping.note_emptied_folders();
        Ok(stripping)
    }

    /// A link frees nothing, and stays.
    fn remove(&mut self, path: &str, part: &Part) {
        if !part.is_link {
            let file = PrunedFile::new(path.into(), &part.stat);
            self.marker.files.push(file);
        }
    }

    fn note_emptied_folders(&mut self) {
        let removed = self.marker.files.iter();
        let removed = removed.filter(|file| file.bytes_after.is_none());
        let folders: BTreeSet<&str> = removed
            .flat_map(|file| {
                file.path
                    .match_indices('/')
                    .map(|(end, _)| &file.path[..end])
            })
            .collect();
        self.marker.folders = folders.into_iter().rev().map(String::from).collect();
    }

    /// Adds the export of the weights of `save` to its `folder`, unless it holds nothing else. Says whether it did.
    fn export(&mut self, save: &Save, folder: &Location) -> Result<bool> {
        let source = &self.request.source;
        if source.holds_optimizer(save)? == Some(false) {
            return Ok(false);
        }
        let model = source.read_exactly(save, State::Model)?;
        if !source.averages(save, &model)?.is_empty() {
            return Err(Error::unsupported(
                "an export would lose the moving average of its weights",
            ));
        }
        let place = folder.join(Pruning::EXPORT);
        let planned = output::describe_save(&self.request, save.clone(), Some(&place))?;
        self.add(planned, place, &save.path);
        self.marker.has_export = true;
        Ok(true)
    }

    /// Adds the replacement of `file`, if that has optimizer state.
    fn rewrite(&mut self, file: &Location, path: &str, part: &Part) -> Result<()> {
        if part.is_link {
            return Ok(());
        }
        let save = output::save_of_one_file(file)?;
        let span = file.open()?;
        let head = span.slice(0, span.len().min(SNIFF_BYTES as u64))?;
        let planned = if is_torch(&head.read_all()?) {
            without_optimizer_keys(&Archive::open(span)?.root())?
                .map(|segments| torch_plan(segments, save))
                .transpose()?
        } else {
            self.without_optimizer_tensors(save)?
        };
        let Some(planned) = planned else {
            return Ok(());
        };
        self.marker.files.push(PrunedFile {
            bytes_after: Some(planned.output.files.iter().map(OutputFile::byte_len).sum()),
            ..PrunedFile::new(path.into(), &part.stat)
        });
        self.add(planned, replacement_of(file), file);
        Ok(())
    }

    /// For a flat file, such as MindSpore's.
    fn without_optimizer_tensors(&self, save: Save) -> Result<Option<OutputPlan>> {
        let mut checkpoint = self.request.source.read_exactly(&save, State::All)?;
        let count = checkpoint.entries.len();
        checkpoint.entries.retain(|it| !it.role.is_optimizer());
        if checkpoint.entries.len() == count {
            return Ok(None);
        }
        let name = format_by_extension(&save.path, Some(framework_of(&save)?));
        let format = Format::named(name, Verb::Convert)?;
        output::describe_checkpoint(&self.request, checkpoint, format, Some(save)).map(Some)
    }

    fn add(&mut self, mut planned: OutputPlan, place: Location, source: &Location) {
        for file in &mut planned.output.files {
            file.path = place.name();
        }
        self.new_files.push(NewFile {
            planned,
            place,
            source: source.clone(),
        });
    }

    /// Writes and checks the new files, and gives the marker that may now be written. A failure leaves none of them.
    fn write_new_files(mut self, job: Job, save: &Surveyed) -> Result<Pruning> {
        self.marker.metrics = best::metrics_of(job, save)?;
        for file in &self.new_files {
            if let Err(error) = self.write(job, file) {
                for file in &self.new_files {
                    // The next call replaces what cannot be removed now.
                    let _ = file.place.remove_file();
                }
                return Err(error);
            }
        }
        Ok(self.marker)
    }

    fn write(&self, job: Job, file: &NewFile) -> Result<()> {
        let plan = job.context.plan(file.planned.output.files.clone())?;
        let folder = file.place.parent();
        Target::new(&folder, job.context, &self.request).add_files(&file.planned, &plan)?;

        // An export has the weights and no more. A replacement has them, and all else but the optimizer's tensors.
        let state = match self.marker.has_export {
            true => State::Model,
            false => State::All,
        };
        let diff = crate::diff(&file.source, &file.place, &job.request.comparison(state))?;
        let is_equal = match self.marker.has_export {
            true => diff.equal,
            false => {
                diff.differences.is_empty()
                    && diff.only_in_b.is_empty()
                    && self.weights_of(&file.source)? == self.weights_of(&file.place)?
            }
        };
        if !is_equal {
            return Err(Error::mismatch(format!(
                "the weights that were written differ from those in {}",
                file.source
            )));
        }
        Ok(())
    }

    /// The names of the model's tensors in one file.
    fn weights_of(&self, file: &Location) -> Result<Vec<String>> {
        let save = output::save_of_one_file(file)?;
        let Checkpoint { entries, .. } = self.request.source.read_exactly(&save, State::Model)?;
        let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
        names.sort_unstable();
        Ok(names)
    }
}

/// The file of a state dict without the keys of its optimizers. `None` if they hold nothing.
fn without_optimizer_keys(state: &Value) -> Result<Option<Vec<Segment>>> {
    let mut entries = state.entries().unwrap_or_default();
    let count = entries.len();
    entries.retain(|(key, value)| {
        let part = key.as_str().map(part_under_key);
        let has_state = value
            .reachable()
            .any(|it| reslice_torch_zip::tensor_of(&it).is_some());
        part != Some(LossKind::Optimizer) || !has_state
    });
    if entries.len() == count {
        return Ok(None);
    }
    describe(&Value::dict(entries)).map(Some)
}

fn torch_plan(segments: Vec<Segment>, save: Save) -> Result<OutputPlan> {
    let writer = Format::named("torch", Verb::Convert)?.writer;
    let mut planned = OutputPlan::new(Output::single(segments), writer, 0);
    planned.saves.push(save);
    Ok(planned)
}
