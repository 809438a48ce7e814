//! The files that go beside the weights: config, tokenizer, chat template, processor and model code.

use std::collections::HashMap;

use reslice_core::{Checkpoint, DType, Error, Notes, OutputFile, Result, SideFile};
use reslice_discovery::Folder;

use super::config::{setting, with_dtype};
use super::weights::Weights;
use crate::WriteOptions;
use crate::file::Contents;
use crate::support::carry;

const CONFIG: &str = "config.json";
const TEMPLATES: &str = "additional_chat_templates";

/// The folders that may have assets, best first.
pub(super) struct Assets {
    folders: Vec<Folder>,
    /// Whether the first is the user's `--assets`.
    is_given: bool,
}

impl Assets {
    pub(super) fn find(checkpoint: &Checkpoint, options: &WriteOptions) -> Result<Self> {
        let mut folders = Vec::new();
        if let Some(given) = &options.assets {
            if !given.is_folder()? {
                return Err(Error::Invalid(format!("--assets {given} is not a folder")));
            }
            folders.push(Folder::list(given)?);
        }
        // A reader may name folders that do not exist.
        for folder in checkpoint.extras.asset_folders.iter().filter_map(|folder| Folder::list(folder).ok()) {
            let nested = folder.subfolder("huggingface")?;
            folders.extend([folder].into_iter().chain(nested));
        }
        Ok(Self { folders, is_given: options.assets.is_some() })
    }

    /// The best folder that has this file.
    pub(super) fn holding(&self, name: &str) -> Option<&Folder> {
        self.folders.iter().find(|folder| folder.has_file(name))
    }

    /// The tensor names of the model in `--assets`, if its weights or their index are there.
    pub(super) fn expected_names(&self, notes: &Notes) -> Option<Vec<String>> {
        let folder = self.folders.first().filter(|_| self.is_given)?;
        match Weights::in_folder(folder).and_then(|weights| weights.names()) {
            Ok(names) => Some(names),
            Err(Error::Incomplete(_)) => None,
            Err(problem) => {
                notes.warn(format!("the names are not checked against --assets: {problem}"));
                None
            }
        }
    }

    /// The config and what goes with it, then the tokenizer. Each group comes whole from one folder.
    pub(super) fn model_files(&self, checkpoint: &Checkpoint, notes: &Notes) -> Result<Vec<OutputFile>> {
        let mut found = match self.holding(CONFIG) {
            Some(folder) => Some((folder, folder.location.join(CONFIG).read_text()?)),
            None => None,
        };
        let derived = checkpoint.extras.derived_config.as_deref();
        // What lies beside a run may be the config of its training script.
        found.take_if(|(_, text)| !self.is_given && derived.is_some() && setting(text, "model_type").is_none());

        let mut files = self.tokenizer_files()?;
        if let Some((folder, text)) = &found {
            if setting(text, "model_type").is_none() {
                let file = folder.location.join(CONFIG);
                notes.warn(format!("{file} gives no model_type, so from_pretrained may refuse it; see --assets"));
            }
            let has_own_code = text.contains("\"auto_map\"");
            let names = folder.files().filter(|name| is_model_file(name, has_own_code) && !is_tokenizer_file(name));
            files.extend(copies(folder, "", names)?);
        }
        match found.as_ref().map(|(_, text)| text.as_str()).or(derived) {
            Some(config) => files.push(OutputFile::literal(CONFIG, updated(config, checkpoint, notes))),
            None => notes.warn("found no config.json, which from_pretrained needs; give its folder with --assets"),
        }
        Ok(files)
    }

    pub(super) fn tokenizer_files(&self) -> Result<Vec<OutputFile>> {
        let Some(folder) = self.folders.iter().find(|folder| tokenizer_names(folder).next().is_some()) else {
            return Ok(Vec::new());
        };
        let mut files = copies(folder, "", tokenizer_names(folder))?;
        if let Some(templates) = folder.subfolder(TEMPLATES)? {
            let names = templates.files().filter(|name| name.ends_with(".jinja"));
            files.extend(copies(&templates, &format!("{TEMPLATES}/"), names)?);
        }
        Ok(files)
    }
}

fn copies<'a>(folder: &Folder, prefix: &str, names: impl Iterator<Item = &'a str>) -> Result<Vec<OutputFile>> {
    names
        .map(|name| carry(&SideFile { path: format!("{prefix}{name}"), location: folder.location.join(name) }))
        .collect()
}

/// transformers 5 casts the weights to the config's dtype, whatever the files hold.
fn updated(config: &str, checkpoint: &Checkpoint, notes: &Notes) -> String {
    let edit = main_dtype(checkpoint).and_then(|dtype| Some((dtype, with_dtype(config, dtype)?)));
    let Some((dtype, (edited, before))) = edit else { return config.into() };
    notes.warn(format!("the dtype in config.json changes from {before} to {dtype}, as the weights are {dtype}"));
    edited
}

/// The float type that most of the model's elements have.
fn main_dtype(checkpoint: &Checkpoint) -> Option<DType> {
    let mut counts = HashMap::<DType, u64>::new();
    for entry in checkpoint.entries.iter().filter(|it| it.role.is_model() && it.tensor.dtype().is_wide_float()) {
        let count = counts.entry(entry.tensor.dtype()).or_default();
        *count = count.saturating_add(entry.tensor.element_count());
    }
    counts.into_iter().max_by_key(|(dtype, count)| (*count, dtype.size(), dtype.name())).map(|(dtype, _)| dtype)
}

fn is_model_file(name: &str, has_own_code: bool) -> bool {
    match name.strip_suffix(".py") {
        Some("zero_to_fp32") => false,
        Some(module) => has_own_code || module.starts_with("modeling_") || module.starts_with("configuration_"),
        None => matches!(name, "generation_config.json" | "quantize_config.json" | "hf_quant_config.json"),
    }
}

/// SentencePiece's files end in `.model`, and so do some people's weights.
fn tokenizer_names(folder: &Folder) -> impl Iterator<Item = &str> {
    let is_weights = |name: &str| name.ends_with(".model") && Contents::open(&folder.location.join(name)).is_ok();
    folder.files().filter(move |name| is_tokenizer_file(name) && !is_weights(name))
}

fn is_tokenizer_file(name: &str) -> bool {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    match name.rsplit_once('.').filter(|_| !name.starts_with('.')) {
        Some((_, "model" | "tiktoken" | "spm" | "jinja" | "codes")) => true,
        Some((_, "py")) => {
            starts(&["tokenization_", "processing_", "image_processing_", "video_processing_", "feature_ex"])
        }
        Some((stem, "json" | "txt")) => {
            starts(&[
                "tokenizer",
                "chat_template",
                "merges",
                "special_tokens_map",
                "added_tokens",
                "tekken",
                "normalizer",
            ]) || stem.contains("vocab")
                || stem.ends_with("processor_config")
        }
        // Mistral's `tokenizer.model.v3`.
        Some((stem, _)) => stem == "tokenizer.model",
        None => false,
    }
}
