//! The tensors of an adapter or of a training save, sorted by what they are.

use std::collections::{BTreeMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Result, Setting, message};
use reslice_plan::edit::{check_readable, has_token_rows};

use crate::Config;
use crate::keys::{self, Factor, Key, Layer, adapter_name};

/// A LoRA adapter, with the frozen weights too if it comes from a training save that has them.
#[derive(Debug)]
pub struct Adapter {
    pub(crate) config: Config,
    /// Whether the names are those of a live model, which hold the adapter's.
    pub(crate) is_in_training: bool,
    /// The tensors of each layer, under their names in the source.
    pub(crate) layers: BTreeMap<Layer, BTreeMap<Factor, Entry>>,
    /// The trained rows of each module.
    pub(crate) tokens: BTreeMap<String, Entry>,
    /// The model's own tensors, in the source's order.
    pub(crate) tensors: Vec<(Kind, Entry)>,
}

/// What one of the model's own tensors was in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// Part of the base model, so every module that is tied to it used it too.
    Shared,
    /// Part of a copy that one module had to itself.
    Saved,
    /// Part of the module that was copied, and so not in use.
    Original,
}

impl Adapter {
    /// Sorts the weights of `checkpoint`. It reads none of them.
    pub fn new(checkpoint: &Checkpoint, config: Config) -> Result<Self> {
        let mut adapter = Self {
            config,
            is_in_training: adapter_name(checkpoint)?.is_some(),
            layers: BTreeMap::new(),
            tokens: BTreeMap::new(),
            tensors: Vec::new(),
        };
        let mut seen = HashSet::new();
        for entry in checkpoint.entries.iter().filter(|it| it.role.is_model()) {
            if !adapter.add(entry, &mut seen)? {
                return Err(Error::invalid(message!(
                    "{} and another tensor stand for the same one; if the source has several models, leave all \
                     but one out with {}",
                    &entry.name,
                    Setting::Exclude
                )));
            }
        }
        if adapter.layers.is_empty() && adapter.tokens.is_empty() {
            return Err(Error::invalid(
                "there is nothing to merge: no tensor is a LoRA adapter's (lora_A, lora_B)",
            ));
        }
        Ok(adapter)
    }

    /// Says whether `entry` is the first in its place.
    fn add(&mut self, entry: &Entry, seen: &mut HashSet<(Kind, String)>) -> Result<bool> {
        let (kind, name, may_be_saved) = match keys::parse(&entry.name, self.is_in_training).0 {
            Key::Factor(layer, factor) => {
                check_readable(entry)?;
                let factors = self.layers.entry(layer).or_default();
                return Ok(factors.insert(factor, entry.clone()).is_none());
            }
            Key::Tokens(module) => {
                check_readable(entry)?;
                return Ok(self.tokens.insert(module, entry.clone()).is_none());
            }
            Key::OriginalTokens => return Ok(true),
            Key::Unknown => {
                let name = &entry.name;
                return Err(Error::unsupported(format!(
                    "{name} is of a variant of LoRA that cannot be merged"
                )));
            }
            Key::Saved(name) => (Kind::Saved, name, false),
            Key::Original(name) => (Kind::Original, name, false),
            Key::Plain { name, is_wrapped } => {
                (Kind::Shared, name, !is_wrapped && !self.is_in_training)
            }
        };
        // peft saves a module's copy under the module's own name, and may do so under `modules_to_save` too.
        let is_saved = may_be_saved && self.config.saves_module_of(&name);
        let mut renamed = Entry::new(&name, entry.tensor.clone(), entry.role.clone());
        renamed.parameter = entry.parameter;
        self.tensors
            .push((if is_saved { Kind::Saved } else { kind }, renamed));
        Ok(seen.insert((kind, name)))
    }

    /// Whether the source has the frozen weights too, and so needs no base.
    pub fn holds_its_base(&self) -> bool {
        let shared = self
            .tensors
            .iter()
            .filter(|(kind, _)| *kind == Kind::Shared);
        let holders: HashSet<&str> = shared
            .filter_map(|(_, entry)| entry.name.rsplit_once('.'))
            .filter(|(_, leaf)| !leaf.ends_with("bias"))
            .map(|(module, _)| module)
            .collect();
        let adapted = self.layers.keys().map(|layer| &layer.module);
        let mut adapted = adapted.chain(self.tokens.keys());
        // A saved adapter has the weights of the embeddings that it adapts, and of nothing else.
        let is_layer = |module: &String| !has_token_rows(&format!("{module}.weight"));
        (self.is_in_training || adapted.clone().any(is_layer))
            && adapted.all(|module| holders.contains(module.as_str()))
    }

    /// The base that the source [holds](Self::holds_its_base), in the dtypes that its job computed in.
    pub fn own_base(&self) -> Result<Vec<Entry>> {
        let is_frozen = |(kind, _): &&(Kind, Entry)| *kind != Kind::Saved;
        let frozen = self.tensors.iter().filter(is_frozen);
        let frozen: HashSet<&str> = frozen.map(|(_, entry)| entry.name.as_str()).collect();
        let mut seen = HashSet::new();
        let mut base = Vec::new();
        for (kind, entry) in &self.tensors {
            let has_original = *kind == Kind::Saved && frozen.contains(entry.name.as_str());
            if has_original || !seen.insert(&entry.name) {
                continue;
            }
            let tensor = match entry.parameter {
                Some(parameter) if parameter.has_master => entry.tensor.cast(parameter.working)?,
                _ => entry.tensor.clone(),
            };
            base.push(Entry::new(&entry.name, tensor, entry.role.clone()));
        }
        Ok(base)
    }

    /// Takes those of the model's tensors in `saved`, an adapter that peft wrote, that this one lacks.
    ///
    /// A save that leaves out the frozen weights also lacks an embedding that was resized and not trained.
    pub fn add_frozen(&mut self, saved: &[Entry]) {
        for entry in saved {
            if let (Key::Plain { name, .. }, _) = keys::parse(&entry.name, false)
                && self.tensors.iter().all(|(_, known)| known.name != name)
            {
                let entry = Entry::new(name, entry.tensor.clone(), entry.role.clone());
                self.tensors.push((Kind::Shared, entry));
            }
        }
    }

    /// Whether it trained the rows of single tokens, which are then most likely new to the base's tokenizer.
    pub fn trains_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }
}
