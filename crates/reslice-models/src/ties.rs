//! Weights that a live model has under two names, and a published checkpoint under one.

use reslice_core::{Checkpoint, Entry};
use serde_json::Value as Json;

use crate::Architecture;

/// The key of the config that ties the output layer to the embedding.
pub const TIE_KEY: &str = "tie_word_embeddings";
/// The output layer in a live model of transformers 5.
const HEAD: &str = "lm_head.weight";
/// Its published names.
const OTHER_HEADS: [&str; 2] = ["language_model.lm_head.weight", "embed_out.weight"];
/// The ends of the names of token embeddings.
const EMBEDDINGS: [&str; 3] = [".embed_tokens.weight", ".wte.weight", ".embed_in.weight"];
/// The ends of the names of classes that have an output layer.
const CLASSES_WITH_HEAD: [&str; 3] = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];

/// The tied weights of one model.
#[derive(Clone, Copy, Debug)]
pub struct Ties<'a> {
    config: &'a Json,
    /// If its file lists ties, those are all that there are.
    listed_by: Option<&'a Architecture>,
}

impl<'a> Ties<'a> {
    /// By the model's config, and its file if it has one.
    pub fn new(config: &'a Json, architecture: Option<&'a Architecture>) -> Self {
        let listed_by = architecture.filter(|architecture| !architecture.tied.is_empty());
        Self { config, listed_by }
    }

    /// Whether the config itself states the one tie, so that it must change if the two weights differ.
    pub fn is_stated(&self) -> bool {
        self.listed_by.is_none() && self.config[TIE_KEY] == true
    }

    /// Whether a checkpoint may go without the second names. It may not if only a default could tie them.
    pub fn are_certain(&self) -> bool {
        self.listed_by.is_some() || self.is_stated()
    }

    /// The second names that a live model may have.
    pub fn copies_in_memory(&self) -> Vec<&'a str> {
        let class = self.config["architectures"][0].as_str().unwrap_or_default();
        let has_head = CLASSES_WITH_HEAD.iter().any(|end| class.ends_with(end));
        let mut copies = match self.listed_by {
            Some(file) => file.tied.iter().map(|tied| tied.copy.as_str()).collect(),
            None => vec![HEAD],
        };
        copies.retain(|copy| has_head || *copy != HEAD);
        copies
    }

    /// The weight in `checkpoint` that `copy` is a second name of.
    pub fn original<'c>(&self, copy: &str, checkpoint: &'c Checkpoint) -> Option<&'c Entry> {
        let mut weights = checkpoint
            .entries
            .iter()
            .filter(|entry| entry.role.is_model());
        if let Some(file) = self.listed_by {
            let tied = file
                .tied_copies(self.config)
                .find(|tied| tied.copy == copy)?;
            return weights.find(|entry| entry.name == tied.of);
        }
        let is_head = copy == HEAD || OTHER_HEADS.contains(&copy);
        if !is_head || !self.may_tie_head() {
            return None;
        }
        let mut embeddings =
            weights.filter(|entry| EMBEDDINGS.iter().any(|end| entry.name.ends_with(end)));
        let first = embeddings.next()?;
        embeddings.next().is_none().then_some(first)
    }

    fn may_tie_head(&self) -> bool {
        let stated = self.config[TIE_KEY].as_bool();
        let stated = stated.or(self.config["text_config"][TIE_KEY].as_bool());
        stated != Some(false) && self.config["is_encoder_decoder"] != true
    }
}
