//! Takes the optimizer out of a save, and leaves its weights.
//!
//! Files that hold only optimizer state are removed. A file that holds weights too is written again without that state.
//! Where no file is whole by itself, as under ZeRO, the weights are exported. Whatever is written is compared with
//! the save first. Then comes the save's marker, which lists the remaining steps, and only then does a file go.

use std::collections::BTreeSet;

use reslice_conventions::{lightning, names, part_under_key};
use reslice_core::{
    Checkpoint, Entry, Error, KeyStyle, Location, LossKind, Output, OutputFile, Result, Role,
    State, Value,
};
use reslice_discovery::{Advance, PrunedFile, Pruning, Save};
use reslice_frameworks::{FileRole, is_checkpoint_file, is_other_role};
use reslice_torch_zip::{Archive, SNIFF_BYTES, describe, is_torch, named_tensors, tensor_of};

use super::survey::{Part, Surveyed};
use super::{Job, best, delete, disk};
use crate::commit::Target;
use crate::ema;
use crate::output::{self, Format, OutputPlan, Verb, format_by_extension};
use crate::request::WriteRequest;
use crate::source::{Source, framework_of};
use crate::verbs::diff::are_equal;

/// What the name of a file's replacement has before its own, until it is checked and put in place.
const NEW_PREFIX: &str = ".reslice-stripped.";

/// Where the replacement of `file` is written.
pub(super) fn replacement_of(file: &Location) -> Location {
    file.parent().join(format!("{NEW_PREFIX}{}", file.name()))
}

/// Whether stripping wrote the file at this path within a save's folder.
pub(super) fn is_own_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let top = path.split('/').next().unwrap_or(path);
    [
        Pruning::MARKER,
        Pruning::EXPORT,
        Pruning::EXPORT_VALUES,
        Pruning::EXPORT_FOLDER,
    ]
    .contains(&top)
        || name.starts_with(NEW_PREFIX)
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
    /// With paths from the folder above `place`.
    planned: OutputPlan,
    place: Location,
    /// The tensors that it must have, as they lie in the save.
    expected: Checkpoint,
}

impl NewFile {
    fn remove(&self) -> Result<()> {
        for file in &self.planned.output.files {
            self.place.parent().join(&file.path).remove_file()?;
        }
        disk::remove_if_empty(&self.place)
    }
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
        } else if stripping.marker.files.is_empty() && stripping.export(job, surveyed, save)? {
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

    /// Adds the export of the weights of `save` to its folder, unless it holds nothing else. Says whether it did.
    fn export(&mut self, job: Job, surveyed: &Surveyed, save: &Save) -> Result<bool> {
        let folder = &surveyed.candidate.path;
        let source = &self.request.source;
        if source.holds_optimizer(save)? == Some(false) {
            return Ok(false);
        }
        let model = source.read_exactly(save, State::Model)?;
        refuse_other_weights(source, save, &model)?;
        let values = lightnings_values(&model)?;
        let mut place = folder.join(Pruning::EXPORT);
        if model
            .extras
            .nesting
            .as_ref()
            .is_some_and(|it| it.style == KeyStyle::Megatron)
        {
            place = folder.join(Pruning::EXPORT_FOLDER);
            self.request = job.request.export_in_own_format()?;
        }
        let mut planned = output::describe_save(&self.request, save.clone(), Some(&place))?;
        // A reshard takes along all that lies in a save, and the user's files need no second copy.
        let is_users = |file: &OutputFile| {
            let ending = format!("/{}", file.path);
            surveyed.others.iter().any(|path| path.ends_with(&ending))
        };
        planned
            .output
            .files
            .retain(|file| !is_users(file) || is_checkpoint_file(&file.path));
        self.add(planned, place, model).output.files.extend(values);
        self.marker.has_export = true;
        Ok(true)
    }

    /// Adds the replacement of `file`, if that has optimizer state.
    fn rewrite(&mut self, file: &Location, path: &str, part: &Part) -> Result<()> {
        if part.is_link {
            return Ok(());
        }
        let save = output::save_of_one_file(file)?;
        let rewritten = match state_dict(file)? {
            Some(state) => without_optimizer_keys(&state).map(|state| torch_file(&state, save)),
            None => self.without_optimizer_tensors(save).transpose(),
        };
        let Some((planned, expected)) = rewritten.transpose()? else {
            return Ok(());
        };
        self.marker.files.push(PrunedFile {
            bytes_after: Some(planned.output.files.iter().map(OutputFile::byte_len).sum()),
            ..PrunedFile::new(path.into(), &part.stat)
        });
        self.add(planned, replacement_of(file), expected);
        Ok(())
    }

    /// For a flat file, such as MindSpore's.
    fn without_optimizer_tensors(&self, save: Save) -> Result<Option<(OutputPlan, Checkpoint)>> {
        let mut checkpoint = self.request.source.read_exactly(&save, State::All)?;
        let count = checkpoint.entries.len();
        checkpoint.entries.retain(|it| !it.role.is_optimizer());
        if checkpoint.entries.len() == count {
            return Ok(None);
        }
        let name = format_by_extension(&save.path, Some(framework_of(&save)?));
        let format = Format::named(name, Verb::Convert)?;
        let expected = checkpoint.clone();
        let planned = output::describe_checkpoint(&self.request, checkpoint, format, Some(save))?;
        Ok(Some((planned, expected)))
    }

    fn add(
        &mut self,
        mut planned: OutputPlan,
        place: Location,
        expected: Checkpoint,
    ) -> &mut OutputPlan {
        for file in &mut planned.output.files {
            file.path = match file.path.as_str() {
                "" => place.name(),
                path => format!("{}/{path}", place.name()),
            };
        }
        let new = NewFile {
            planned,
            place,
            expected,
        };
        &mut self.new_files.push_mut(new).planned
    }

    /// Writes and checks the new files, and gives the marker that may now be written. A failure leaves none of them.
    fn write_new_files(mut self, job: Job, save: &Surveyed) -> Result<Pruning> {
        self.marker.metrics = best::metrics_of(job, save)?;
        for file in &self.new_files {
            if let Err(error) = self.write(job, file) {
                for file in &self.new_files {
                    // The next call replaces what cannot be removed now.
                    let _ = file.remove();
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

        // An export is read as a later command will read it.
        let written = match self.marker.has_export {
            true => {
                let source = &self.request.source;
                let save = source.choose(&file.place, State::Model)?.save;
                source.read_exactly(&save, State::Model)?
            }
            false => self.tensors_in(&file.place)?,
        };
        if !are_equal(job.context, &file.expected, &written)? {
            let place = &file.place;
            return Err(Error::mismatch(format!(
                "the tensors that were written to {place} differ from the save's"
            )));
        }
        Ok(())
    }

    /// All tensors of one file, whatever save it is a part of.
    fn tensors_in(&self, file: &Location) -> Result<Checkpoint> {
        match state_dict(file)? {
            Some(state) => tensors_of(&state),
            None => {
                let save = output::save_of_one_file(file)?;
                self.request.source.read_exactly(&save, State::All)
            }
        }
    }
}

/// Fails if `save` has more weights than those of `model`, such as a value head or a teacher.
fn refuse_other_weights(source: &Source, save: &Save, model: &Checkpoint) -> Result<()> {
    let beside = source.tensors_beside(save, model)?;
    if !ema::find(model, beside.clone(), &source.notes)?.is_empty() {
        return Err(Error::unsupported(
            "an export would lose the moving average of its weights",
        ));
    }
    let is_lightnings = model.extras.entry(lightning::VERSION_KEY).is_some();
    // A single number may be trained too, as CLIP's `logit_scale` is. Lightning's scores are kept with its values.
    let is_trainers_number = |name: &str| {
        is_lightnings
            || name
                .split('.')
                .any(|key| part_under_key(key) != LossKind::Values)
    };
    let is_weight = |entry: &&Entry| {
        entry.tensor.dtype().is_wide_float()
            && (entry.tensor.ndim() > 0 || !is_trainers_number(&entry.name))
    };
    match beside.iter().find(is_weight) {
        Some(entry) => Err(Error::unsupported(format!(
            "an export would lose {}, which lies beside its model",
            entry.name
        ))),
        None => Ok(()),
    }
}

/// The file with what `load_from_checkpoint` needs besides the weights, if Lightning saved `model`.
fn lightnings_values(model: &Checkpoint) -> Result<Option<OutputFile>> {
    if model.extras.entry(lightning::VERSION_KEY).is_none() {
        return Ok(None);
    }
    let mut values = model.extras.entries.clone();
    values.retain(|(key, _)| !names::starts_like_optimizer_key(key));
    let segments = describe(&Value::dict(values))?;
    Ok(Some(OutputFile::new(Pruning::EXPORT_VALUES, segments)))
}

/// What `file` holds, if `torch.save` wrote it.
fn state_dict(file: &Location) -> Result<Option<Value>> {
    let span = file.open()?;
    let head = span.slice(0, span.len().min(SNIFF_BYTES as u64))?;
    if !is_torch(&head.read_all()?) {
        return Ok(None);
    }
    Ok(Some(Archive::open(span)?.root()))
}

fn tensors_of(state: &Value) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::default();
    for named in named_tensors(state)? {
        let entry = Entry::new(named.name(), named.tensor, Role::Other);
        checkpoint.entries.push(entry);
    }
    Ok(checkpoint)
}

/// A state dict without the keys of its optimizers. `None` if they hold no tensors.
fn without_optimizer_keys(state: &Value) -> Option<Value> {
    let mut entries = state.entries()?;
    let count = entries.len();
    entries.retain(|(key, value)| {
        let is_optimizer = key.as_str().map(part_under_key) == Some(LossKind::Optimizer);
        !(is_optimizer && value.reachable().any(|it| tensor_of(&it).is_some()))
    });
    (entries.len() < count).then(|| Value::dict(entries))
}

/// The file that holds `state`, and its tensors.
fn torch_file(state: &Value, save: Save) -> Result<(OutputPlan, Checkpoint)> {
    let writer = Format::named("torch", Verb::Convert)?.writer;
    let mut planned = OutputPlan::new(Output::single(describe(state)?), writer, 0);
    planned.saves.push(save);
    Ok((planned, tensors_of(state)?))
}
