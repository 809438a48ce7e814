//! The option `merge_lora`: finds an adapter's config and its base, and gives the merged model its assets.

use reslice_conventions::hf_trainer::TOKENIZER_CONFIG;
use reslice_core::{
    Allow, Checkpoint, Entry, Error, Location, Notes, Optional, Result, Setting, State, message,
};
use reslice_discovery::Save;
use reslice_frameworks::{AdapterFiles, merged_config, model_config};
use reslice_lora::{Adapter, Base, Config, adapter_name};
use reslice_models::Architecture;
use reslice_plan::edit::crop_vocabulary;

use crate::edits::Edits;
use crate::source::Source;

const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Megatron pads this and the output layer, but an adapter has rows only for the tokens.
const MEGATRON_EMBEDDING: &str = "embedding.word_embeddings.weight";

/// What the options say about the merge.
pub(crate) struct MergeLora {
    /// The base that the caller gave.
    pub(crate) base: Option<Location>,
    /// Reads a base, which the settings for the source do not concern.
    pub(crate) reader: Source,
}

/// What a merged model is made from, besides the source.
#[derive(Default)]
pub(crate) struct MergeInputs {
    pub(crate) base: Option<Save>,
    /// The adapter's config, as a save of that one file. It may lie outside the source.
    config: Option<Save>,
}

impl MergeInputs {
    /// All that an output is made from, `source` first. Tensors in memory are known by having no saves at all.
    pub(crate) fn after(self, source: Option<Save>) -> Vec<Save> {
        match source {
            Some(source) => [Some(source), self.base, self.config]
                .into_iter()
                .flatten()
                .collect(),
            None => Vec::new(),
        }
    }
}

impl Edits {
    /// With `merge_lora`, the model that the adapter in `checkpoint` trained. This comes before all other edits.
    pub(crate) fn merge_lora(
        &self,
        checkpoint: Checkpoint,
        source: Option<&Save>,
        notes: &Notes,
    ) -> Result<(Checkpoint, MergeInputs)> {
        match &self.lora {
            Some(lora) => lora.merge(self, checkpoint, source, notes),
            None => Ok((checkpoint, MergeInputs::default())),
        }
    }
}

impl MergeLora {
    fn merge(
        &self,
        edits: &Edits,
        mut checkpoint: Checkpoint,
        source: Option<&Save>,
        notes: &Notes,
    ) -> Result<(Checkpoint, MergeInputs)> {
        let assets = edits.forms.assets.as_ref();
        let is_excluded = |entry: &mut Entry| edits.exclude.matches_entry(entry);
        let excluded: Vec<_> = checkpoint.entries.extract_if(.., is_excluded).collect();
        let name = adapter_name(&checkpoint)?;
        let files = AdapterFiles::find(&checkpoint, name.as_deref(), assets, source, notes)?;
        let config = Config::new(&files.config, &files.config_file.to_string())?;
        let mut adapter = Adapter::new(&checkpoint, config)?;
        if name.is_some() && !adapter.holds_its_base() {
            adapter.add_frozen(&files.saved_embeddings);
        }

        let (mut model, base_save) = self.base_of(&adapter, &files, &checkpoint, edits)?;
        edits.dequantize(&mut model, None)?;
        let model_config = model_config(&model, assets, None)?.unwrap_or_default();
        let architecture = Architecture::for_config(&model_config, edits.forms.file.as_ref())?;
        // A trained fp32 copy must not pass through the base's dtype on its way to the output's.
        let dtype_of = |entry: &Entry| match &edits.cast {
            Some(cast) => cast.dtype_for(entry),
            None => entry.tensor.dtype(),
        };
        let entries = std::mem::take(&mut model.entries);
        let mut base = Base::new(entries, &model_config, architecture);
        base.keeps_form = edits.forms.keep_names;
        base.dtype_of = &dtype_of;
        let merged = adapter.merge_into(base, notes)?;
        // The config states the dtype of these.
        model.entries = merged.entries;

        let mut result = Checkpoint::default();
        let extras = &mut result.extras;
        extras.format = "hf";
        extras.step = checkpoint.extras.step;
        extras.training.progress.step = checkpoint.extras.step;
        extras.edited_config =
            merged_config(&model, assets, merged.unties_head, merged.vocab_size, notes)?;
        let mut folders = [model.extras.asset_folders, checkpoint.extras.asset_folders];
        if merged.vocab_size.is_some() || adapter.trains_tokens() || has_tokenizer(&folders[1])? {
            // Only the job's own tokenizer has the tokens and the chat template that it trained with.
            folders.reverse();
        } else if assets.is_none() {
            refuse_other_template(&folders, notes)?;
        }
        extras.asset_folders = folders.concat();
        result.entries = model.entries;
        // The selection leaves them out again, and so knows that its patterns were of use.
        result.entries.extend(excluded);

        let file = files.config_file;
        let inputs = MergeInputs {
            base: base_save,
            config: Some(Save::new("", &file, file.clone())),
        };
        Ok((result, inputs))
    }

    /// The base under Hugging Face's names, and its save unless it is part of the `source`.
    fn base_of(
        &self,
        adapter: &Adapter,
        files: &AdapterFiles,
        source: &Checkpoint,
        edits: &Edits,
    ) -> Result<(Checkpoint, Option<Save>)> {
        if self.base.is_none() && adapter.holds_its_base() {
            let mut base = Checkpoint {
                entries: adapter.own_base()?,
                extras: source.extras.clone(),
            };
            // Trainer writes no config.json for a peft model.
            base.extras.asset_folders.extend(files.named_base()?);
            return Ok((base, None));
        }
        let location = match &self.base {
            Some(given) => given.clone(),
            None => files.named_base()?.ok_or_else(|| no_base(files))?,
        };
        let read = || {
            let save = self.reader.choose(&location, State::Model)?.save;
            let stored = self.reader.read(&save, State::Model)?;
            let is_padded = stored
                .entries
                .iter()
                .any(|it| it.name.ends_with(MEGATRON_EMBEDDING));
            let mut base = edits.with_hf_names(stored)?;
            for entry in &mut base.entries {
                *entry = Entry::new(&entry.name, entry.tensor.clone(), entry.role.clone());
            }
            // A base that is only a file of weights may have its config beside the adapter.
            let beside_adapter = source.extras.asset_folders.iter().cloned();
            base.extras.asset_folders.extend(beside_adapter);
            if is_padded {
                crop_to_config(&mut base, edits.forms.assets.as_ref())?;
            }
            Ok((base, Some(save)))
        };
        read().map_err(|error: Error| {
            let error = error.within("the base");
            // An absent base must not read as a run that has no saves yet.
            match error.root_cause() {
                Error::NoSave(_) => Error::invalid(error),
                _ => error,
            }
        })
    }
}

/// Removes the rows of `base` past the `vocab_size` of its config.
fn crop_to_config(base: &mut Checkpoint, assets: Option<&Location>) -> Result<()> {
    let config = model_config(base, assets, None)?.unwrap_or_default();
    let size = config["text_config"]["vocab_size"].as_u64();
    if let Some(size) = size.or(config["vocab_size"].as_u64()) {
        crop_vocabulary(base, size)?;
    }
    Ok(())
}

fn no_base(files: &AdapterFiles) -> Error {
    let file = &files.config_file;
    let why = match files.base_name() {
        Some(name) => format!("{file} names {name}, which is no local folder"),
        None => format!("{file} names no base"),
    };
    Error::invalid(message!(
        "the source lacks the frozen weights, so it needs its base model, and {why}; give it with {}",
        Setting::Base.to("MODEL")
    ))
}

/// Whether `save_pretrained` has put a tokenizer into one of `folders`.
fn has_tokenizer(folders: &[Location]) -> Result<bool> {
    for folder in folders {
        if folder.join(TOKENIZER_CONFIG).is_file().optional()? == Some(true) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A job may have saved a chat template without its tokenizer, and the output would get the base's.
fn refuse_other_template([base, job]: &[Vec<Location>; 2], notes: &Notes) -> Result<()> {
    let template_in = |folder: &Location| folder.join(CHAT_TEMPLATE).read_text().optional();
    let Some(base) = base.first() else {
        return Ok(());
    };
    for folder in job {
        let Some(template) = template_in(folder)? else {
            continue;
        };
        if template_in(base)? != Some(template) {
            let fault = Error::mismatch(message!(
                "the adapter's {CHAT_TEMPLATE} differs from the base's, and the output would get the base's; to use the adapter's, save its tokenizer in {}",
                folder
            ));
            notes.refuse(Allow::Missing, fault)?;
        }
        break;
    }
    Ok(())
}
