//! Finds each changed tensor in the base, in whichever form has its name, and gives the merged model.

use std::collections::{HashMap, HashSet};

use reslice_conventions::peft;
use reslice_core::{Checkpoint, DType, Entry, Error, Notes, Result, Role, Setting, message};
use reslice_models::{Architecture, Form, Ties};
use reslice_plan::edit::{has_token_rows, rename_with};
use serde_json::Value as Json;

use crate::Adapter;
use crate::change::Changes;
use crate::targets::Model;
use crate::ties::{self, HEAD, Outcome};

/// The model that an adapter is merged into.
#[non_exhaustive]
pub struct Base<'a> {
    /// Its weights and buffers, in either of transformers' forms.
    pub entries: Vec<Entry>,
    /// Its `config.json`, or null.
    pub config: &'a Json,
    /// The file for its type, by which names in memory are mapped.
    pub architecture: Option<&'a Architecture>,
    /// Whether the result stays in the form of `entries`, if the adapter's names allow. Else it has the published one.
    pub keeps_form: bool,
    /// The dtype that the caller will cast a float to, so that nothing is rounded twice. By default the one that it has.
    pub dtype_of: &'a dyn Fn(&Entry) -> DType,
}

/// The model that was trained.
#[derive(Debug)]
#[non_exhaustive]
pub struct Merged {
    /// Its weights and buffers.
    pub entries: Vec<Entry>,
    /// Whether its config must no longer tie the output layer to the embedding.
    pub unties_head: bool,
    /// The number of its tokens, if that is not the base's.
    pub vocab_size: Option<u64>,
}

/// A tensor that now has rows for another number of tokens.
struct Resized {
    name: String,
    from: u64,
    to: u64,
}

impl Adapter {
    /// The model that `base` and this adapter make. It fails unless every tensor of the adapter has a place in it.
    ///
    /// It reads only samples of tied weights, and the weights that DoRA scales by columns.
    pub fn merge_into(&self, mut base: Base, notes: &Notes) -> Result<Merged> {
        let mut model = Checkpoint {
            entries: std::mem::take(&mut base.entries),
            ..Checkpoint::default()
        };
        self.check_base(&model, &base)?;
        let mut changes = self.changes_for(&model, &base, notes)?;
        align_prefixes(&mut model, &mut changes);
        let ties = Ties::new(base.config, base.architecture);
        let tie = ties::settle(&mut model, &mut changes, ties, base.config, &self.config)?;

        // The names are those in the memory of the transformers that trained. Up to version 4, they are the published ones.
        let mut faults = HashMap::new();
        let mut resized = base.apply(&mut model, &mut changes, &mut faults);
        let keeps_form = base.keeps_form && changes.is_empty();
        for form in [Form::Published, Form::Memory] {
            if !changes.is_empty() {
                base.convert(&mut model, form)?;
                resized.extend(base.apply(&mut model, &mut changes, &mut faults));
            }
        }
        // Some releases of transformers had one more module around a vision tower.
        let without_module =
            |name: &str| name.replace("vision_tower.vision_model.", "vision_tower.");
        if changes
            .keys()
            .all(|name| without_module(name) != *name && !faults.contains_key(name))
        {
            changes = changes
                .into_iter()
                .map(|(name, it)| (without_module(&name), it))
                .collect();
            resized.extend(base.apply(&mut model, &mut changes, &mut faults));
        }
        if let Some((name, change)) = changes.first_key_value() {
            let by = match (&change.update, &change.shift) {
                (Some(update), _) => &update.a.name,
                (_, Some(_)) => "lora_B.bias",
                _ => "the adapter",
            };
            let advice = match base.architecture {
                Some(_) => {
                    "give the model that the adapter was trained on, saved from the same class"
                }
                None => {
                    "either it is another model, or its type, which reslice does not know, has other names in memory"
                }
            };
            let absent = || {
                Error::mismatch(format!(
                    "the base has no {name}, which {by} changes; {advice}"
                ))
            };
            return Err(faults.remove(name).unwrap_or_else(absent));
        }

        if let Outcome::Repeat(head) = &tie
            && let Some(embedding) = ties.original(head, &model)
        {
            let copy = Entry::new(head, embedding.tensor.clone(), Role::Weight);
            model.entries.push(copy);
        }
        if !keeps_form {
            base.convert(&mut model, Form::Published)?;
        }
        Ok(Merged {
            vocab_size: vocab_size(&model, &resized)?,
            unties_head: tie == Outcome::Untied,
            entries: model.entries,
        })
    }

    fn check_base(&self, model: &Checkpoint, base: &Base) -> Result<()> {
        if let Some(init) = &self.config.base_changing_init
            && !self.holds_its_base()
        {
            return Err(Error::unsupported(format!(
                "{}: init_lora_weights is {init}, which changed the base before training; merge a training save that holds the frozen weights",
                self.config.file
            )));
        }
        if let Some(entry) = model.entries.iter().find(|it| peft::is_lora(&it.name)) {
            return Err(Error::invalid(message!(
                "the base has {}, and so is itself an adapter; give the whole model with {}",
                &entry.name,
                Setting::Base
            )));
        }
        let sections = [base.config, &base.config["text_config"]];
        if sections
            .iter()
            .any(|it| it["quantization_config"].is_object())
        {
            return Err(Error::unsupported(message!(
                "the base is quantized (its config has a quantization_config); give {} to dequantize FP8 or MXFP4, or the model that it was made from with {}",
                Setting::Dtype.to("bf16"),
                Setting::Base
            )));
        }
        Ok(())
    }

    fn changes_for(&self, model: &Checkpoint, base: &Base, notes: &Notes) -> Result<Changes> {
        let mut in_memory = Checkpoint::default();
        if self.config.targets_parameters() {
            in_memory = model.clone();
            base.convert(&mut in_memory, Form::Memory)?;
        }
        let entries = model.entries.iter().chain(&in_memory.entries);
        let names: HashSet<&str> = entries.map(|entry| entry.name.as_str()).collect();
        // An adapter of a model without its head lacks the first part of each name.
        let inner: HashSet<&str> = names.iter().filter_map(|name| after_prefix(name)).collect();
        let model = Model {
            config: base.config,
            has_parameter: &|name| names.contains(name) || inner.contains(name),
        };
        self.changes(&model, notes)
    }
}

impl<'a> Base<'a> {
    /// One whose tensors keep their dtypes, and get the published form.
    pub fn new(
        entries: Vec<Entry>,
        config: &'a Json,
        architecture: Option<&'a Architecture>,
    ) -> Self {
        Self {
            entries,
            config,
            architecture,
            keeps_form: false,
            dtype_of: &|entry| entry.tensor.dtype(),
        }
    }

    fn convert(&self, model: &mut Checkpoint, form: Form) -> Result<()> {
        match self.architecture {
            Some(file) => file.convert(model, form, self.config, &Notes::default()),
            None => Ok(()),
        }
    }

    /// Makes the changes that fit `model` in its present form, and takes them out of `changes`.
    ///
    /// A name may have another shape in another form, so a misfit is only noted in `faults`.
    fn apply(
        &self,
        model: &mut Checkpoint,
        changes: &mut Changes,
        faults: &mut HashMap<String, Error>,
    ) -> Vec<Resized> {
        let mut resized = Vec::new();
        for entry in &mut model.entries {
            let Some(change) = changes.get(&entry.name) else {
                continue;
            };
            let dtype = match entry.tensor.dtype() {
                own if own.is_wide_float() => (self.dtype_of)(entry),
                own => own,
            };
            let tensor = match change.apply(&entry.name, &entry.tensor, dtype) {
                Ok(tensor) => tensor,
                Err(fault) => {
                    faults.insert(entry.name.clone(), fault.in_tensor(&entry.name));
                    continue;
                }
            };
            if let (Some(&from), Some(&to)) = (entry.tensor.shape().first(), tensor.shape().first())
                && from != to
            {
                let name = entry.name.clone();
                resized.push(Resized { name, from, to });
            }
            entry.tensor = tensor;
            changes.remove(&entry.name);
        }
        resized
    }
}

/// A model with a head has its other tensors under a prefix, such as `transformer.`, and a bare model does not.
/// transformers loads either into either, so the side that lacks the prefix gets it.
fn align_prefixes(model: &mut Checkpoint, changes: &mut Changes) {
    let names: HashSet<&str> = model.entries.iter().map(|it| it.name.as_str()).collect();
    let changed: HashSet<&str> = changes.keys().map(String::as_str).collect();
    if let Some(prefix) = lacking_prefix(&names, &changed) {
        rename_with(model, |name| {
            (name != HEAD).then(|| format!("{prefix}{name}"))
        });
    } else if let Some(prefix) = lacking_prefix(&changed, &names) {
        let renamed = |(name, change)| (format!("{prefix}{name}"), change);
        *changes = std::mem::take(changes).into_iter().map(renamed).collect();
    }
}

/// The one prefix under which `whole` has names of `bare`. `None` if the two have a name in common as they are.
fn lacking_prefix(bare: &HashSet<&str>, whole: &HashSet<&str>) -> Option<String> {
    if bare
        .iter()
        .any(|name| *name != HEAD && whole.contains(name))
    {
        return None;
    }
    let prefix_of = |name: &&str| {
        let (prefix, rest) = name.split_once('.')?;
        (rest != HEAD && bare.contains(rest)).then(|| format!("{prefix}."))
    };
    let prefixes: HashSet<String> = whole.iter().filter_map(prefix_of).collect();
    let prefix = prefixes.iter().next().filter(|_| prefixes.len() == 1)?;
    // Models of several towers have other prefixes in each form, which their files know.
    let is_tower =
        |name: &&str| name.starts_with(prefix.as_str()) || name.contains("language_model.");
    let is_bare = !bare.iter().any(is_tower) && prefix != "language_model.";
    is_bare.then(|| prefix.clone())
}

fn after_prefix(name: &str) -> Option<&str> {
    Some(name.split_once('.')?.1)
}

/// The new number of tokens, which the embedding and the output layer must both have.
fn vocab_size(model: &Checkpoint, resized: &[Resized]) -> Result<Option<u64>> {
    let Some(Resized { name, from, to }) = resized.first() else {
        return Ok(None);
    };
    let rows = |entry: &Entry| entry.tensor.shape().first().copied();
    let is_behind = |entry: &&Entry| has_token_rows(&entry.name) && rows(entry) == Some(*from);
    let behind = model.entries.iter().find(is_behind);
    let other = resized.iter().find(|it| it.from == *from && it.to != *to);
    let other = other.map(|it| (&it.name, it.to));
    match other.or(behind.map(|entry| (&entry.name, *from))) {
        Some((other, rows)) => Err(Error::mismatch(format!(
            "the adapter's {name} has {to} rows, but {other} has {rows}, so no vocab_size fits both; the adapter must hold both"
        ))),
        None => Ok(Some(*to)),
    }
}
