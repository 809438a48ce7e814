//! A checkpoint's config and its model file, as presets need them.

use reslice_core::{Allow, Checkpoint, Error, Notes, Result, Setting, Tensor, message};
use reslice_models::{Architecture, Form, Ties};
use reslice_plan::edit::leave_out;
use serde_json::Value as Json;

use super::support::some_of;
use super::tensor_parallel::config::Config;
use crate::PresetOptions;

/// A config, and the file for its type.
pub(crate) struct Model<'a> {
    pub(crate) file: &'a Architecture,
    pub(crate) config: &'a Config,
}

/// The model of `config`, if that has a type whose file has steps for `form`, and counts its heads.
pub(crate) fn described<'a>(
    config: Option<&'a Config>,
    options: &'a PresetOptions,
    form: &str,
) -> Result<Option<Model<'a>>> {
    let has_heads = |config: &&Config| {
        config.get("num_attention_heads").is_some() || config.get("text_config").is_some()
    };
    let Some(config) = config.filter(has_heads) else {
        return Ok(None);
    };
    let file = Architecture::for_config(&config.json, options.model_file.as_ref())?;
    let file = file.filter(|file| file.forms().contains_key(form));
    Ok(file.map(|file| Model { file, config }))
}

/// The file for a config that reslice itself worked out: the user's, or else the one for its type.
pub(crate) fn file_for<'a>(sketch: &Json, options: &'a PresetOptions) -> Result<&'a Architecture> {
    let built_in = Architecture::for_config(sketch, None)?;
    let file = options.model_file.as_ref().or(built_in);
    file.ok_or_else(|| {
        Error::invalid(format!(
            "no model file is built in for {}",
            sketch["model_type"]
        ))
    })
}

/// The `config.json` that `preset` cannot do without.
pub(crate) fn required_config(
    preset: &str,
    checkpoint: &Checkpoint,
    options: &PresetOptions,
) -> Result<Config> {
    Config::find("config.json", checkpoint, options)?.ok_or_else(|| {
        Error::invalid(message!(
            "{preset} needs the model's config.json; give its folder with {}",
            Setting::Assets
        ))
    })
}

impl<'a> Model<'a> {
    /// Fails unless the file for the type of `config` has steps for `form`.
    pub(crate) fn for_export(
        config: &'a Config,
        options: &'a PresetOptions,
        form: &str,
    ) -> Result<Self> {
        let has_form = |file: &&Architecture| file.forms().contains_key(form);
        let file = Architecture::for_config(&config.json, options.model_file.as_ref())?;
        if let Some(file) = file.filter(has_form) {
            return Ok(Self { file, config });
        }
        if let Some(own) = &options.model_file {
            return Err(Error::unsupported(format!(
                "{} does not list the form {form}; if it has or includes the steps for it, add `forms = {{ {form} = \"read\" }}` to its [model]",
                own.name()
            )));
        }
        let files = Architecture::built_in()?.into_iter().filter(has_form);
        let known: Vec<&str> = files
            .flat_map(Architecture::model_types)
            .map(String::as_str)
            .collect();
        Err(Error::unsupported(message!(
            "{} has the model_type {}, but reslice knows only {} in the form {form}; give {} a model file for it",
            &config.file,
            config.json["model_type"].to_string(),
            known.join(", "),
            Setting::Rules
        )))
    }

    /// Gives `checkpoint` the published form, and refuses it if it lacks a tensor that the user did not leave out.
    pub(crate) fn publish(
        &self,
        checkpoint: &mut Checkpoint,
        options: &PresetOptions,
        notes: &Notes,
    ) -> Result<()> {
        let config = &self.config.json;
        self.file
            .convert(checkpoint, Form::Published, config, notes)?;
        let misfits = self.file.misfits(checkpoint, config)?.unwrap_or_default();
        if misfits.missing.is_empty() || options.is_part_of_model {
            return Ok(());
        }
        let fault = format!(
            "the model of {} has {}, which the source lacks",
            self.config.file,
            some_of(&misfits.missing)
        );
        notes.refuse(Allow::Missing, Error::incomplete(fault))
    }

    /// Leaves a tied output layer out, after comparing it with the embedding. Returns whether the config ties them.
    pub(crate) fn fold_tied_head(&self, checkpoint: &mut Checkpoint) -> Result<bool> {
        let ties = Ties::new(&self.config.json, Some(self.file));
        if !ties.ties_head() {
            return Ok(false);
        }
        for head in checkpoint
            .entries
            .clone()
            .iter()
            .filter(|entry| entry.role.is_model())
        {
            let Some(of) = ties
                .original(&head.name, checkpoint)
                .map(|entry| entry.name.clone())
            else {
                continue;
            };
            let embeddings = checkpoint
                .entries
                .iter_mut()
                .filter(|entry| entry.name == of);
            for embedding in embeddings.filter(|entry| !entry.tensor.same(&head.tensor)) {
                let complaint = format!(
                    "{} differs from the embedding, although {} ties them",
                    head.name, self.config.file
                );
                embedding.tensor = Tensor::matching(
                    vec![embedding.tensor.clone(), head.tensor.clone()],
                    complaint,
                )?;
            }
            leave_out(checkpoint, |name| name == head.name);
        }
        Ok(true)
    }
}
