//! Whether a config and the tensors beside it are one model.
//!
//! `from_pretrained` builds the model from the config, gives random values to the weights that it does not find, and
//! passes over the tensors that it does not expect. A model's file lists its tensors. The other checks go by what
//! nearly all models have in common, and say nothing where they cannot tell: a sound model of any type must pass.

mod expected;
mod layers;
mod table;
mod vocabulary;

use reslice_core::{Allow, Checkpoint, Entry, Error, Message, Notes, Result, Setting, message};
use reslice_models::{Architecture, Form, Misfits, Outline, Ties};
use serde_json::Value as Json;

pub(super) use self::vocabulary::{set_size, untie};
use super::config::Config;
use crate::WriteOptions;

/// Where a model of several towers keeps the settings of its language model.
const TEXT_SECTIONS: [&str; 3] = ["text_config", "llm_config", "language_config"];

/// Fails unless the tensors are the config's model. It sets the config's `vocab_size` where that is all that differs.
///
/// `expected` are the names of the model in the user's folder of assets, if its weights are there.
pub(super) fn check_and_adjust(
    checkpoint: &mut Checkpoint,
    config: &mut Config,
    expected: Option<&[String]>,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<()> {
    if options.changes.unties_head {
        untie(config)?;
    }
    let model = Model::new(checkpoint, config, options, notes)?;
    if model.weights.is_empty() {
        return Ok(());
    }
    if !expected::check_any_name_fits(&model, expected)?
        || !table::check_any_name_is_listed(&model)?
    {
        return Ok(());
    }
    // The other checks are for language models.
    if model.config.is_diffusers() {
        return expected::check_each_name(&model, expected);
    }
    layers::check(&model)?;
    vocabulary::check_head_is_present(&model)?;
    expected::check_each_name(&model, expected)?;
    table::check(&model)?;
    let size = vocabulary::new_size(&model)?;
    let compared = vocabulary::compare_tied_head(&model)?;

    if let Some(compared) = compared {
        for entry in &mut checkpoint.entries {
            if entry.name == compared.name {
                entry.tensor = compared.tensor.clone();
            }
        }
    }
    if let Some(size) = size {
        set_size(config, size)?;
    }
    Ok(())
}

/// What the checks look at.
struct Model<'a> {
    weights: Vec<&'a Entry>,
    config: &'a Config,
    /// The settings of the language model: a section of the config, or all of it.
    text: &'a Json,
    /// `None` also if the model brings its own code, which may name things as it likes.
    outline: Option<Outline>,
    file: Option<&'a Architecture>,
    /// The weights in the published form. The output may keep the one in memory, which `from_pretrained` loads too.
    published: Checkpoint,
    /// How they differ from the tensors that the file lists.
    misfits: Result<Option<Misfits>>,
    options: &'a WriteOptions,
    notes: &'a Notes,
}

impl<'a> Model<'a> {
    fn new(
        checkpoint: &'a Checkpoint,
        config: &'a Config,
        options: &'a WriteOptions,
        notes: &'a Notes,
    ) -> Result<Self> {
        let json = &config.json;
        let file = Architecture::for_config(json, options.model_file.as_ref())?;
        let outline = match file {
            Some(file) if json.get("auto_map").is_none() => file.outline_of(json, checkpoint)?,
            _ => None,
        };
        let mut published = Checkpoint {
            entries: checkpoint.entries.clone(),
            ..Checkpoint::default()
        };
        published.entries.retain(|entry| entry.role.is_model());
        let misfits = file.map_or(Ok(None), |file| {
            let mut converted = published.clone();
            file.convert(&mut converted, Form::Published, json, &Notes::default())?;
            published = converted;
            file.misfits(&published, json)
        });
        Ok(Self {
            weights: checkpoint
                .entries
                .iter()
                .filter(|entry| entry.role.is_model())
                .collect(),
            config,
            text: text_section(json).map_or(json, |key| &json[key]),
            outline,
            file,
            published,
            misfits,
            options,
            notes,
        })
    }

    /// Whether the head is tied to the embedding, if the config or the default of its type says.
    fn ties_head(&self) -> Option<bool> {
        Ties::new(&self.config.json, self.file).stated()
    }

    /// Whether only a part of the source was read.
    fn is_a_part(&self) -> bool {
        self.options.stage.is_some() || self.options.exclude_frozen
    }

    fn names(&self) -> impl Iterator<Item = &'a str> {
        self.weights.iter().map(|entry| entry.name.as_str())
    }

    fn published_names(&self) -> impl Iterator<Item = &str> {
        self.published
            .entries
            .iter()
            .map(|entry| entry.name.as_str())
    }

    /// Whether it has just the tensors that its file lists.
    fn is_whole(&self) -> bool {
        matches!(&self.misfits, Ok(Some(it)) if it.missing.is_empty() && it.extra.is_empty())
    }

    fn model_type(&self) -> &str {
        self.config.json["model_type"].as_str().unwrap_or_default()
    }

    /// Whether its type starts with one of these.
    fn is_one_of(&self, model_types: &[&str]) -> bool {
        model_types
            .iter()
            .any(|start| self.model_type().starts_with(start))
    }

    /// The names of the source's tensors that the user left out.
    fn left_out(&self) -> impl Iterator<Item = &'a str> {
        self.options.changes.left_out.iter().map(String::as_str)
    }

    /// Refuses a model that lacks a part, or only warns if the user left that part out.
    fn lacks(&self, fault: impl Into<Message>, was_left_out: bool) -> Result<()> {
        if was_left_out || self.is_a_part() {
            self.notes.warn(fault);
            return Ok(());
        }
        self.refuse(fault)
    }

    fn refuse(&self, fault: impl Into<Message>) -> Result<()> {
        self.notes.refuse(Allow::Missing, Error::mismatch(fault))
    }
}

fn text_section(config: &Json) -> Option<&'static str> {
    TEXT_SECTIONS
        .into_iter()
        .find(|key| config[key].is_object())
}

/// The number of tokens that a model's config states.
pub(super) fn vocab_size(config: &Json) -> Option<u64> {
    let text = text_section(config).map_or(config, |key| &config[key]);
    text["vocab_size"].as_u64()
}

/// The advice for a config of another model.
fn give_its_config() -> Message {
    message!("give {} a folder with this model's config", Setting::Assets)
}
