//! What a job saves beside its model and its optimizer: counters, the scheduler, the loss scale, and its own values.

use reslice_conventions::names::{join, text};
use reslice_conventions::{Convention, all, deepspeed, lightning, megatron, part_under_key, torch};
use reslice_core::{
    Entry, Error, Extras, Key, Loss, LossKind, Notes, Progress, Result, Role, Setting, Value,
    message,
};
use reslice_torch_zip::tensor_of;

use crate::Handover;
use crate::numbers::{count_tensor, count_value};
use crate::progress::carries_loss_scale;

/// Top-level keys that describe a job, and not its run.
const KEYS_OF_JOB: [&str; 13] = [
    deepspeed::CONFIG,
    deepspeed::VERSION,
    megatron::ARGS,
    megatron::CONTENT_METADATA,
    megatron::VERSION,
    lightning::VERSION_KEY,
    "hyper_parameters",
    "hparams_name",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_name",
    "config",
    "cfg",
];
/// The most elements of a tensor that may keep the template's values. A larger one is a model of some kind.
const SMALL_TENSOR: u64 = 1 << 14;

impl Handover {
    /// What takes the place of the template's value `old`, which lies at `path` in the dict around its model.
    ///
    /// A value that describes the template's own run and has no counterpart stays, and is reported as a loss.
    pub fn value(&self, path: &[Key], old: &Value, notes: &Notes) -> Result<Value> {
        let Some((first, rest)) = path.split_first() else {
            return Ok(old.clone());
        };
        let key = text(first);
        let training = &self.checkpoint.extras.training;
        if is_among(key, |trainer| trainer.keys.progress) {
            return self.within_progress(rest, old, notes);
        }
        if let Some(count) = counter(key, &training.progress)
            && (old.as_f64().is_some() || tensor_of(old).is_some())
        {
            return count_value(count, old);
        }
        let part = part_under_key(key);
        let new = match part {
            LossKind::Scheduler => at(&self.schedulers_like(rest, old), rest),
            LossKind::LossScale if carries_loss_scale(self) => {
                at(&self.scaler_like(rest, old), rest)
            }
            LossKind::LossScale => None,
            _ if old.is_none() || KEYS_OF_JOB.contains(&key) => None,
            _ => Some(self.own_value(path, old, part, notes)),
        };
        Ok(new.unwrap_or_else(|| old.clone()))
    }

    /// For a dict of counters, such as torchtitan's `train_state`.
    fn within_progress(&self, path: &[Key], old: &Value, notes: &Notes) -> Result<Value> {
        if !path.is_empty() {
            return self.value(path, old, notes);
        }
        let mut new = old.clone();
        for (key, value) in torch::named_entries(old)
            .into_iter()
            .filter(|(key, _)| !is_among(key, |trainer| trainer.keys.progress))
        {
            new = new.with_entry(&key, self.value(&[Key::Name(key.clone())], &value, notes)?);
        }
        Ok(new)
    }

    /// The schedulers as the template keeps them: one state dict, or a list.
    fn schedulers_like(&self, path: &[Key], old: &Value) -> Value {
        let mut states = self
            .checkpoint
            .extras
            .training
            .schedulers
            .iter()
            .map(|it| it.state.clone());
        let is_list = match path.first() {
            Some(key) => matches!(key, Key::Index(_)),
            None => old.item_count().is_some(),
        };
        if is_list {
            Value::list(states)
        } else {
            states.next().unwrap_or_else(|| old.clone())
        }
    }

    fn scaler_like(&self, path: &[Key], old: &Value) -> Value {
        let scaler = if path.is_empty() {
            old.clone()
        } else {
            Value::empty_dict()
        };
        match self.checkpoint.extras.training.loss_scale {
            Some(scale) => torch::write_grad_scaler(&scaler, scale),
            None => scaler,
        }
    }

    /// A value that only the job knows the meaning of.
    fn own_value(&self, path: &[Key], old: &Value, part: LossKind, notes: &Notes) -> Value {
        let key = text(&path[0]);
        let is_of_ranks = matches!(part, LossKind::RandomState | LossKind::DataPosition)
            && key != lightning::LOOPS_KEY;
        let template = &self.checkpoint.extras;
        let has_same_ranks =
            self.source.format == template.format && self.source.world_size == template.world_size;
        if let Some(ours) =
            source_value(&self.source, path).filter(|_| has_same_ranks || !is_of_ranks)
        {
            return ours;
        }
        let steps = self
            .template_progress
            .step
            .zip(template.training.progress.step);
        if let Some((old_step, new_step)) =
            steps.filter(|_| path.len() == 1 && key == lightning::LOOPS_KEY)
        {
            notes.lose(
                Loss::new(
                    part,
                    "the source has no such counters, so they are worked out from its step",
                )
                .of([key]),
            );
            return lightning::loops_at(
                old,
                old_step,
                new_step,
                self.source.training.progress.epoch,
            );
        }
        notes.lose(kept(part, key));
        old.clone()
    }

    /// Reports what the source has and the result has no place for: other models, the random state, the position in the data.
    pub fn lose_unplaced_values(&self, notes: &Notes) {
        if let Some(nesting) = &self.source.nesting
            && !nesting.other_folders.is_empty()
        {
            let folders = nesting.other_folders.iter().map(|(prefix, _)| prefix);
            let why = "a handover moves one model, so hand each other folder over on its own";
            notes.lose(Loss::new(LossKind::Files, why).of(folders));
        }
        let template = &self.checkpoint.extras;
        let keys = self
            .source
            .entries
            .iter()
            .filter(|(key, value)| !value.is_none() && template.entry(key).is_none());
        let keys = keys.map(|(key, _)| key.as_str());
        let is_known = |key: &str| {
            let is_progress = is_among(key, |trainer| trainer.keys.progress)
                || counter(key, &self.source.training.progress).is_some();
            is_progress || KEYS_OF_JOB.contains(&key) || deepspeed::is_engines(key)
        };
        for loss in reslice_conventions::losses_of_keys(
            keys.filter(|key| !is_known(key)),
            "the template has no place for it",
        ) {
            if matches!(
                loss.kind,
                LossKind::RandomState | LossKind::DataPosition | LossKind::Values
            ) {
                notes.lose(loss);
            }
        }
    }
}

fn kept(part: LossKind, name: &str) -> Loss {
    Loss::new(
        part,
        "the source has none that fits, so the template's stays, which describes another run",
    )
    .of([name])
}

fn is_among(key: &str, keys: fn(&Convention) -> &'static [&'static str]) -> bool {
    all(keys).any(|known| known == key)
}

/// The count that a trainer keeps under `key`.
fn counter(key: &str, progress: &Progress) -> Option<u64> {
    let counters: [(fn(&Convention) -> _, _); 4] = [
        (|trainer| trainer.keys.step, progress.step),
        (|trainer| trainer.keys.epoch, progress.epoch),
        (|trainer| trainer.keys.samples, progress.samples),
        (|trainer| trainer.keys.tokens, progress.tokens),
    ];
    counters
        .into_iter()
        .find(|(keys, _)| is_among(key, *keys))?
        .1
}

/// Whether `entry` is the job's step as a tensor, which a reader takes for a weight if it lies among those.
pub(crate) fn is_counter(entry: &Entry) -> bool {
    entry.tensor.ndim() == 0 && is_among(&entry.name, |trainer| trainer.keys.step)
}

fn at(value: &Value, path: &[Key]) -> Option<Value> {
    let inner = |value: Value, key: &Key| match key {
        Key::Name(name) => value.get(name),
        Key::Index(index) => value.item(usize::try_from(*index).ok()?),
    };
    path.iter().try_fold(value.clone(), inner)
}

/// The value at `path` in the dict around the source's model.
fn source_value(source: &Extras, path: &[Key]) -> Option<Value> {
    let top = Value::dict(source.entries.clone());
    let model_path = source
        .nesting
        .as_ref()
        .map_or(&[][..], |nesting| &nesting.model_path);
    let around = &model_path[..model_path.len().saturating_sub(1)];
    let holders = all(|trainer| trainer.keys.progress).filter_map(|key| top.get(key));
    at(&top, around)
        .into_iter()
        .chain(holders)
        .find_map(|holder| at(&holder, path))
}

/// Gives new values to the template's tensors that are neither its model's nor its optimizer's.
pub(crate) fn carry_tensors(handover: &mut Handover, notes: &Notes) -> Result<()> {
    let progress = handover.checkpoint.extras.training.progress.clone();
    let source = &handover.forms[0];
    for entry in &mut handover.checkpoint.entries {
        if entry.role != Role::Other && !is_counter(entry) {
            continue;
        }
        let name = entry.path.as_deref().map_or(entry.name.clone(), join);
        let count = counter(name.rsplit('.').next().unwrap_or_default(), &progress)
            .filter(|_| entry.tensor.element_count() == 1);
        let own = source
            .get(&entry.name)
            .filter(|own| own.tensor.shape() == entry.tensor.shape());
        let is_model = entry.tensor.dtype().is_wide_float()
            && (entry.tensor.ndim() > 1 || entry.tensor.element_count() > SMALL_TENSOR);
        entry.tensor = match (count, own) {
            (Some(count), _) => count_tensor(count, &entry.tensor)?,
            (None, Some(own)) => own.tensor.cast(entry.tensor.dtype())?,
            (None, None) if is_model => {
                return Err(Error::mismatch(message!(
                    "only the template has {name}; {} can make the source's names fit",
                    Setting::Rename
                )));
            }
            (None, None) => {
                let part = name
                    .split('.')
                    .map(part_under_key)
                    .min()
                    .unwrap_or(LossKind::Values);
                notes.lose(kept(part.max(LossKind::DataPosition), &name));
                continue;
            }
        };
    }
    Ok(())
}
