//! One family of models, and what can be asked of it.

use reslice_core::{Checkpoint, Entry, Error, Notes, Result, Role};
use reslice_plan::edit::subject;
use reslice_plan::rules::Pattern;
use serde::Deserialize;
use serde_json::Value as Json;

use crate::engine::{Direction, Engine};
use crate::file::{self, Action, Step};
use crate::{built_in, size};

/// How deep files may include each other.
const INCLUDE_LIMIT: usize = 8;

/// The names and shapes that a model's tensors have in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// In the published checkpoints, which vLLM, llama.cpp and every release of transformers load.
    Published,
    /// In a live model of transformers 5, and so in the training saves of DCP, FSDP and ZeRO.
    Memory,
}

/// The content of one model file.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub(crate) name: String,
    pub(crate) text: String,
    pub(crate) model_types: Vec<String>,
    /// If there are any, the steps apply only to a checkpoint in which one of them matches.
    pub(crate) signs: Vec<Pattern>,
    pub(crate) tied: Vec<TiedCopy>,
    /// From the form in memory to the published one.
    pub(crate) steps: Vec<Step>,
}

/// A weight that a live model has under a second name, which the published form leaves out.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TiedCopy {
    /// The second name.
    pub(crate) copy: String,
    /// The name that is published.
    pub(crate) of: String,
    /// A key of the config. If it is false there, the two are weights of their own.
    pub(crate) unless_off: Option<String>,
}

impl Architecture {
    /// Those that are built in, by the names of their files.
    pub fn built_in() -> Result<&'static [Self]> {
        built_in::all()
    }

    /// The built-in one for the `model_type` of a config.
    pub fn of_type(model_type: &str) -> Result<Option<&'static Self>> {
        let mut all = built_in::all()?.iter();
        Ok(all.find(|architecture| architecture.has_type(model_type)))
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

    /// The second names of its tied weights, as far as `config` ties them.
    pub(crate) fn tied_copies(&self, config: &Json) -> impl Iterator<Item = &TiedCopy> {
        let is_off = |key: &String| *size::look_up(config, key) == false;
        self.tied
            .iter()
            .filter(move |tied| !tied.unless_off.as_ref().is_some_and(is_off))
    }

    /// Gives the weights of `checkpoint` the names and shapes of `form`, whichever form they have. Their optimizer
    /// state and their groups follow.
    pub fn convert(
        &self,
        checkpoint: &mut Checkpoint,
        form: Form,
        config: &Json,
        notes: &Notes,
    ) -> Result<()> {
        let steps = self.steps_for(config, 0)?;
        if steps.is_empty() || !self.shows_a_sign(checkpoint) {
            return Ok(());
        }
        // A pattern such as `{rest}` must not take a counter for a weight.
        let is_no_parameter =
            |entry: &mut Entry| matches!(entry.role, Role::Optimizer | Role::Other);
        let others: Vec<_> = checkpoint.entries.extract_if(.., is_no_parameter).collect();

        // A step leaves published names alone, but its inverse may match names of either form. So the way back
        // starts from the published form too.
        let engine = Engine { config, notes };
        for step in &steps {
            engine.run(checkpoint, step, Direction::Forward)?;
        }
        if form == Form::Memory {
            for step in steps.iter().rev() {
                engine.run(checkpoint, step, Direction::Back)?;
            }
        }
        checkpoint.entries.extend(others);
        checkpoint.check_names()
    }

    fn shows_a_sign(&self, checkpoint: &Checkpoint) -> bool {
        let has_sign = |entry| self.signs.iter().any(|sign| sign.is_match(subject(entry)));
        self.signs.is_empty() || checkpoint.entries.iter().any(has_sign)
    }

    /// The steps whose conditions hold, with those of the included files in their places.
    fn steps_for(&self, config: &Json, depth: usize) -> Result<Vec<&Step>> {
        if depth > INCLUDE_LIMIT {
            let name = &self.name;
            return Err(Error::limit(format!(
                "{name}: files include each other over {INCLUDE_LIMIT} deep"
            )));
        }
        let mut steps = Vec::new();
        for step in self.steps.iter().filter(|step| step.applies_to(config)) {
            match &step.action {
                Action::Include { file } => {
                    let included =
                        built_in::named(file).map_err(|error| error.within(&step.place))?;
                    steps.extend(included.steps_for(config, depth + 1)?);
                }
                Action::IncludePart { section } => {
                    let part = size::look_up(config, section);
                    let model_type = part["model_type"].as_str().unwrap_or_default();
                    if let Some(included) = Self::of_type(model_type)? {
                        steps.extend(included.steps_for(part, depth + 1)?);
                    }
                }
                _ => steps.push(step),
            }
        }
        Ok(steps)
    }
}
