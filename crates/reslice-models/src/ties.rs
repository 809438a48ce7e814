//! Weights that a live model has under two names, and a published checkpoint under one.

use reslice_core::{Checkpoint, Entry};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::Architecture;
use crate::other_ties::OTHER_TIES;
use crate::scope::look_up;

/// The key of the config that ties the output layer to the embedding.
pub const TIE_KEY: &str = "tie_word_embeddings";
/// The output layer in a live model of transformers 5.
const HEAD: &str = "lm_head.weight";
/// That of a language model within another model.
const NESTED_HEAD: &str = "language_model.lm_head.weight";
/// Its published names.
const OTHER_HEADS: [&str; 2] = [NESTED_HEAD, "embed_out.weight"];
/// The ends of the names of token embeddings.
const EMBEDDINGS: [&str; 4] = [
    ".embed_tokens.weight",
    ".wte.weight",
    ".embed_in.weight",
    "transformer.word_embeddings.weight",
];
/// The ends of the names of classes that have an output layer.
const CLASSES_WITH_HEAD: [&str; 4] = [
    "ForCausalLM",
    "LMHeadModel",
    "DoubleHeadsModel",
    "ForConditionalGeneration",
];

/// The class that `config` names, or an empty text.
pub fn class_of(config: &Json) -> &str {
    config["architectures"][0].as_str().unwrap_or_default()
}

/// Whether the class that `config` names has an output layer. `None` if it names no class.
pub fn class_has_head(config: &Json) -> Option<bool> {
    let class = config["architectures"][0].as_str()?;
    Some(CLASSES_WITH_HEAD.iter().any(|end| class.ends_with(end)))
}

/// A weight that a live model has under a second name, which the published form leaves out.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TiedCopy {
    /// The second name.
    copy: String,
    /// The name that is published.
    of: String,
    /// A key of the config. If it is false there, the two are weights of their own.
    unless_off: Option<String>,
}

/// The tied weights of one model.
#[derive(Clone, Copy, Debug)]
pub struct Ties<'a> {
    config: &'a Json,
    /// If its file lists ties, those are all that there are.
    listed_by: Option<&'a Architecture>,
    /// What transformers takes for this type where a config does not say.
    by_default: Option<bool>,
}

impl<'a> Ties<'a> {
    /// By the model's config, and its file if it has one.
    pub fn new(config: &'a Json, architecture: Option<&'a Architecture>) -> Self {
        let listed_by = architecture.filter(|architecture| !architecture.tied.is_empty());
        // A model's own code has its own defaults.
        let with_defaults = architecture.filter(|_| config["auto_map"].is_null());
        let by_default = with_defaults.and_then(|file| file.default_of(TIE_KEY).ok()??.as_bool());
        Self {
            config,
            listed_by,
            by_default,
        }
    }

    /// What the top level of the config says about the head, or else the default of the model's type.
    pub fn stated(&self) -> Option<bool> {
        self.config[TIE_KEY].as_bool().or(self.by_default)
    }

    /// Whether the head is tied. Older configs of several towers say so only for the language model.
    pub fn ties_head(&self) -> bool {
        self.stated()
            .or(self.config["text_config"][TIE_KEY].as_bool())
            == Some(true)
    }

    /// Whether the config itself states the one tie, so that it must change if the two weights differ.
    pub fn is_stated(&self) -> bool {
        self.listed_by.is_none() && self.stated() == Some(true)
    }

    /// Whether a checkpoint may go without the second names. It may not if only a default could tie them.
    pub fn are_certain(&self) -> bool {
        self.listed_by.is_some() || self.is_stated()
    }

    /// The second names that a live model may have.
    pub fn copies_in_memory(&self) -> Vec<&'a str> {
        let has_head = class_has_head(self.config) == Some(true);
        let mut copies = match self.listed_by {
            Some(file) => file.tied.iter().map(|tied| tied.copy.as_str()).collect(),
            None => vec![HEAD],
        };
        copies.retain(|copy| has_head || *copy != HEAD);
        copies
    }

    /// The second names that a live model has for the weights of `checkpoint`, which is in the form in memory.
    pub fn copies_of(&self, checkpoint: &Checkpoint) -> Vec<&'a str> {
        let has_under = |module: &str| {
            checkpoint
                .entries
                .iter()
                .any(|it| it.name.starts_with(module))
        };
        let mut copies = self.copies_in_memory();
        // A model may have only its encoder.
        copies.retain(|copy| {
            copy.strip_suffix("embed_tokens.weight")
                .is_none_or(has_under)
        });
        // Llama 4 holds a whole language model, with its head.
        if copies == [HEAD] && has_under("language_model.model.") {
            return vec![NESTED_HEAD];
        }
        copies
    }

    /// For a common type that has no file: each second name, with its weight in `checkpoint`.
    pub fn of_other_type<'c>(&self, checkpoint: &'c Checkpoint) -> Vec<(&'static str, &'c Entry)> {
        if self.stated() == Some(false) || !self.config["auto_map"].is_null() {
            return Vec::new();
        }
        let model_type = self.config["model_type"].as_str().unwrap_or_default();
        let class = class_of(self.config);
        OTHER_TIES
            .iter()
            .filter(|ties| ties.types.contains(&model_type))
            .filter(|ties| ties.classes.iter().any(|end| class.ends_with(end)))
            .flat_map(|ties| ties.pairs)
            .filter_map(|(copy, of)| Some((*copy, checkpoint.get(of)?)))
            .collect()
    }

    /// The weight in `checkpoint` that `copy` is a second name of.
    pub fn original<'c>(&self, copy: &str, checkpoint: &'c Checkpoint) -> Option<&'c Entry> {
        let mut weights = checkpoint
            .entries
            .iter()
            .filter(|entry| entry.role.is_model());
        if self.listed_by.is_some() {
            let tied = self.listed().find(|tied| tied.copy == copy)?;
            return weights.find(|entry| entry.name == tied.of);
        }
        if !is_head(copy) || !self.may_tie_head() {
            return None;
        }
        let mut embeddings =
            weights.filter(|entry| EMBEDDINGS.iter().any(|end| entry.name.ends_with(end)));
        let first = embeddings.next()?;
        embeddings.next().is_none().then_some(first)
    }

    /// Whether `checkpoint` has another name of the weight `name`. Of tied names, a save may keep any.
    pub(crate) fn has_stand_in(&self, name: &str, checkpoint: &Checkpoint) -> bool {
        let has = |name: &str| checkpoint.get(name).is_some();
        if self.listed_by.is_some() {
            return self.listed().any(|tied| {
                (tied.of == name && has(&tied.copy)) || (tied.copy == name && has(&tied.of))
            });
        }
        let is_embedding = EMBEDDINGS.iter().any(|end| name.ends_with(end));
        self.original(name, checkpoint).is_some() || (is_embedding && self.is_stated() && has(HEAD))
    }

    /// Whether `name` is the output layer, and the config calls for one that is a weight of its own.
    pub(crate) fn needs_own_head(&self, name: &str) -> bool {
        is_head(name)
            && class_has_head(self.config) == Some(true)
            && self.stated() == Some(false)
            && self.config["text_config"][TIE_KEY] != true
    }

    /// The ties of the model's file, as far as the config has them.
    fn listed(&self) -> impl Iterator<Item = &'a TiedCopy> {
        let config = self.config;
        let is_off = move |key: &String| *look_up(config, key) == false;
        let listed = self.listed_by.into_iter().flat_map(|file| &file.tied);
        listed.filter(move |tied| !tied.unless_off.as_ref().is_some_and(is_off))
    }

    fn may_tie_head(&self) -> bool {
        let stated = self
            .stated()
            .or(self.config["text_config"][TIE_KEY].as_bool());
        stated != Some(false) && self.config["is_encoder_decoder"] != true
    }
}

fn is_head(name: &str) -> bool {
    name == HEAD || OTHER_HEADS.contains(&name)
}
