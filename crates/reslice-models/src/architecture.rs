//! One family of models, as its file describes it.

use std::collections::BTreeMap;

use reslice_core::{Checkpoint, Error, Result};
use reslice_plan::rules::Pattern;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::built_in;
use crate::expression::Expression;
use crate::file::{self, Step};
use crate::settings::Setting;
use crate::ties::{TiedCopy, class_of};
use crate::towers::Tower;
use crate::wholeness::Table;

/// How deep files may include each other.
pub(crate) const INCLUDE_LIMIT: usize = 8;

/// The content of one model file.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub(crate) name: String,
    pub(crate) text: String,
    pub(crate) model_types: Vec<String>,
    pub(crate) includes: Vec<String>,
    pub(crate) forms: BTreeMap<String, Evidence>,
    /// If there are any, the steps from memory apply only to a checkpoint in which one of them matches.
    pub(crate) signs: Vec<Pattern>,
    pub(crate) outline: Option<Outline>,
    pub(crate) defaults: Map<String, Json>,
    pub(crate) values: BTreeMap<String, Expression>,
    pub(crate) tables: Vec<Table>,
    pub(crate) tied: Vec<TiedCopy>,
    pub(crate) towers: Vec<Tower>,
    /// For each form, from that to the published one.
    pub(crate) steps: BTreeMap<String, Vec<Step>>,
    pub(crate) settings: BTreeMap<String, BTreeMap<String, Setting>>,
}

/// How the steps of a form are known to be right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// The real framework has checked them.
    Run,
    /// They come from its source.
    Read,
}

/// Where a model keeps its main parts.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Outline {
    /// What a model with a head calls its base model, such as `model.`. A base model on its own has no prefix.
    pub base: String,
    /// The token embedding, within the base model.
    pub embedding: String,
    /// The list of layers, within the base model.
    pub layers: String,
}

impl Outline {
    /// `name` as the base model has it.
    pub fn within_base<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&self.base).unwrap_or(name)
    }
}

impl Architecture {
    /// Those that are built in, by the names of their files. The parts that they include come last.
    pub fn built_in() -> Result<Vec<&'static Self>> {
        built_in::all()
    }

    /// The built-in one for the `model_type` of a config.
    pub fn of_type(model_type: &str) -> Result<Option<&'static Self>> {
        built_in::of_type(model_type)
    }

    /// The file for `config`: the user's `own` if there is one, which must be for its type, or else a built-in one.
    pub fn for_config<'a>(config: &Json, own: Option<&'a Self>) -> Result<Option<&'a Self>> {
        match (own, config["model_type"].as_str()) {
            (Some(file), Some(model_type)) if !file.has_type(model_type) => {
                Err(Error::mismatch(format!(
                    "the model's type is {model_type:?}, which is not among the `types` of {}",
                    file.name
                )))
            }
            (None, Some(model_type)) => Self::of_type(model_type),
            (own, _) => Ok(own),
        }
    }

    /// Whether `text` is a model file, and not a file of plain rules.
    pub fn is_model_file(text: &str) -> bool {
        file::has_model_table(text)
    }

    /// Parses a model file, which errors call `name`.
    pub fn parse(text: &str, name: &str) -> Result<Self> {
        file::parse(text, name)
    }

    /// The name of its file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text of its file.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The values of `model_type` that it is for. None for a file that others only include.
    pub fn model_types(&self) -> &[String] {
        &self.model_types
    }

    /// Whether it is for this `model_type`.
    pub fn has_type(&self, model_type: &str) -> bool {
        self.model_types.iter().any(|own| own == model_type)
    }

    /// The other frameworks' forms that it has steps for, such as `megatron`.
    pub fn forms(&self) -> &BTreeMap<String, Evidence> {
        &self.forms
    }

    /// Where the model keeps its main parts, if the file says.
    pub fn outline(&self) -> Result<Option<&Outline>> {
        let files = self.lineage()?;
        Ok(files.iter().rev().find_map(|file| file.outline.as_ref()))
    }

    /// The [outline](Self::outline) of the class that `config` names, as `checkpoint` has it.
    pub fn outline_of(&self, config: &Json, checkpoint: &Checkpoint) -> Result<Option<Outline>> {
        // `LlamaForQuestionAnswering` and its copies have this `base_model_prefix` (transformers 5.27).
        const OLDER_BASE: &str = "transformer.";
        let mut outline = self.outline()?.cloned();
        if let Some(outline) = &mut outline
            && class_of(config).ends_with("ForQuestionAnswering")
            && checkpoint
                .entries
                .iter()
                .any(|entry| entry.name.starts_with(OLDER_BASE))
        {
            outline.base = OLDER_BASE.into();
        }
        Ok(outline)
    }

    /// What transformers takes for `key` where a config leaves it out, if the file says.
    pub fn default_of(&self, key: &str) -> Result<Option<&Json>> {
        let files = self.lineage()?;
        Ok(files.iter().rev().find_map(|file| file.defaults.get(key)))
    }

    /// The files that it includes, each once and after those that it includes in turn, and then itself.
    pub(crate) fn lineage(&self) -> Result<Vec<&Self>> {
        let mut files = Vec::new();
        self.add_lineage(&mut files, 0)?;
        Ok(files)
    }

    fn add_lineage<'a>(&'a self, files: &mut Vec<&'a Self>, depth: usize) -> Result<()> {
        self.check_depth(depth)?;
        for name in &self.includes {
            let included = built_in::named(name).map_err(|error| error.within(&self.name))?;
            if !files.iter().any(|file| std::ptr::eq(*file, included)) {
                included.add_lineage(files, depth + 1)?;
            }
        }
        files.push(self);
        Ok(())
    }

    pub(crate) fn check_depth(&self, depth: usize) -> Result<()> {
        if depth > INCLUDE_LIMIT {
            return Err(Error::limit(format!(
                "{}: files include each other over {INCLUDE_LIMIT} deep",
                self.name
            )));
        }
        Ok(())
    }
}
