//! The files that go beside the weights: config, tokenizer, chat template, processor and model code.

use std::collections::{BTreeSet, HashSet};

use reslice_conventions::hf_trainer::GENERATION_CONFIG;
use reslice_conventions::{all, diffusers, peft};
use reslice_core::{
    Checkpoint, Error, Location, Notes, Optional, OutputFile, Result, Setting, SideFile, message,
};
use reslice_discovery::{Folder, Save};

use super::code::{Imports, named_modules};
use super::components;
use super::config::Config;
use super::weights::{Weights, has_weights};
use crate::common::contents::Contents;
use crate::common::links;
use crate::common::support::carry;

pub(super) const CONFIG: &str = "config.json";
/// What the preset for Meta's files reads.
const META_CONFIG: &str = "params.json";
pub(super) const TEMPLATES: &str = "additional_chat_templates";
pub(super) const MODEL_FILES: [&str; 3] = [
    GENERATION_CONFIG,
    "quantize_config.json",
    "hf_quant_config.json",
];
/// How the names of a model's and of a tokenizer's Python files usually start.
const MODEL_CODE: &[&str] = &["modeling_", "configuration_"];
const TOKENIZER_CODE: &[&str] = &[
    "tokenization_",
    "processing_",
    "image_processing_",
    "video_processing_",
    "feature_ex",
];

/// The folders that may have assets, best first.
pub(super) struct Assets {
    folders: Vec<Folder>,
    /// The folders that links may lead into.
    roots: Vec<Location>,
    /// How many of the first are the one that the user gave, or lie in it.
    given_count: usize,
}

impl Assets {
    pub(super) fn find(
        checkpoint: &Checkpoint,
        given: Option<&Location>,
        source: Option<&Save>,
    ) -> Result<Self> {
        let mut folders = Vec::new();
        if let Some(given) = given {
            if !given.is_folder()? {
                return Err(Error::invalid(message!(
                    "{} is not a folder",
                    Setting::Assets.to(given)
                )));
            }
            let given = Folder::list(given)?;
            let nested = nested_folders(&given)?;
            if !has_assets(&given) && !nested.iter().any(has_assets) {
                return Err(no_assets(&given)?);
            }
            folders.push(given);
            folders.extend(nested);
        }
        let given_count = folders.len();
        for location in &checkpoint.extras.asset_folders {
            // A reader may name folders that do not exist.
            let listed = match source {
                Some(save) => save.list_around(location),
                None => Folder::list(location),
            };
            let Some(folder) = listed.optional()? else {
                continue;
            };
            let mut nested = nested_folders(&folder)?;
            // A ZeRO save of a diffusers script has the config in `unet/`.
            nested.extend(components::model_folder(&folder)?);
            folders.push(folder);
            folders.append(&mut nested);
        }
        let roots = given
            .into_iter()
            .cloned()
            .chain(links::folders_of(&checkpoint.extras))
            .collect();
        Ok(Self {
            folders,
            roots,
            given_count,
        })
    }

    /// The JSON file of this name, from the best folder that has one.
    pub(super) fn read(&self, name: &str, notes: &Notes) -> Result<Option<Config>> {
        let Some(file) = self.locate(name) else {
            return Ok(None);
        };
        if !links::may_copy(&file, &self.roots, notes)? {
            return Ok(None);
        }
        Config::read(&file).map(Some)
    }

    /// The file of this name in the best folder that has one.
    pub(super) fn locate(&self, name: &str) -> Option<Location> {
        Some(self.holding(name)?.location.join(name))
    }

    /// Whether the folder that the user gave has a file of this name.
    pub(super) fn is_given_file(&self, name: &str) -> bool {
        let given = &self.folders[..self.given_count];
        given.iter().any(|folder| folder.has_file(name))
    }

    /// The first of these files, in the best of the source's own folders that has one.
    pub(super) fn beside_source(&self, names: &[&str]) -> Option<Location> {
        self.folders[self.given_count..].iter().find_map(|folder| {
            let name = names.iter().find(|name| folder.has_file(name))?;
            Some(folder.location.join(name))
        })
    }

    fn holding(&self, name: &str) -> Option<&Folder> {
        self.folders.iter().find(|folder| folder.has_file(name))
    }

    /// The tensor names of the model in the user's folder, if its weights or their index are there.
    pub(super) fn expected_names(&self, notes: &Notes) -> Result<Option<Vec<String>>> {
        if self.given_count == 0 {
            return Ok(None);
        }
        match Weights::in_folder(&self.folders[0]).and_then(|weights| weights.names()) {
            // An adapter has only a few of its model's names.
            Ok(names) if names.iter().any(|name| peft::is_adapter(name)) => Ok(None),
            Ok(names) => Ok(Some(names)),
            Err(Error::Incomplete(_)) => Ok(None),
            Err(problem) => {
                let problem = problem.unless_outage()?;
                notes.warn(message!(
                    "the names are not checked against {}: {}",
                    Setting::Assets,
                    problem
                ));
                Ok(None)
            }
        }
    }

    /// The model's config, which says how the tensors of `checkpoint` are quantized.
    pub(super) fn config(&self, checkpoint: &Checkpoint, notes: &Notes) -> Result<Option<Config>> {
        let mut config = self.stated_config(checkpoint, notes)?;
        if let Some(config) = &mut config {
            config.state_quantization(checkpoint)?;
        }
        Ok(config)
    }

    /// A folder's config, or else the one that was worked out from the source.
    fn stated_config(&self, checkpoint: &Checkpoint, notes: &Notes) -> Result<Option<Config>> {
        if let Some(text) = &checkpoint.extras.edited_config {
            // The files that go with it are still those beside the one that it was made from.
            let file = self.locate(CONFIG);
            let name = file.map_or(CONFIG.into(), |file| file.to_string());
            return Config::parse(name, text.clone()).map(Some);
        }
        let derived = checkpoint.extras.derived_config.clone();
        if let Some(found) = self.read(CONFIG, notes)? {
            if found.json["model_type"].is_string() || found.is_diffusers() {
                return Ok(Some(found));
            }
            // What lies beside a run may be the config of its training script.
            if self.given_count > 0 || derived.is_none() {
                let file = &found.name;
                notes.warn(message!(
                    "{file} gives no model_type, so from_pretrained may refuse it; give the folder of the model's own config with {}",
                    Setting::Assets
                ));
                return Ok(Some(found));
            }
        }
        derived
            .map(|text| Config::parse("the config that the source gives".into(), text))
            .transpose()
    }

    /// The tokenizer, the files that go with the model's `config`, and their code. Each group comes from one folder.
    pub(super) fn companions(
        &self,
        config: Option<&Config>,
        notes: &Notes,
    ) -> Result<Vec<OutputFile>> {
        let mut copies = Copies {
            roots: &self.roots,
            notes,
            files: Vec::new(),
            modules: Vec::new(),
        };
        let tokenizer = self.tokenizer()?;
        let is_its_folder = |folder: &&Folder| {
            config.is_some_and(|it| it.name == folder.location.join(CONFIG).to_string())
        };
        let model = self.holding(CONFIG).filter(is_its_folder);
        if let Some((folder, config)) = model.zip(config) {
            copies.note_modules(folder, config);
            for name in folder.files().filter(|name| MODEL_FILES.contains(name)) {
                copies.add(folder, name)?;
            }
        }
        if let Some((folder, names)) = &tokenizer {
            copies.add_tokenizer(folder, names)?;
            // A job may have saved its tokenizer alone, and the model still needs its processor for images or sound.
            if let Some(model) = model.filter(|_| !names.iter().any(|name| is_processor_file(name)))
            {
                for name in model.files().filter(|name| is_processor_file(name)) {
                    copies.add(model, name)?;
                }
            }
        }
        // Where no config names its code, the usual names of such files are all there is to go by.
        if copies.modules.is_empty()
            && config.is_none_or(|config| config.json.get("auto_map").is_none())
        {
            if let Some(folder) = model {
                copies.note_modules_named(folder, MODEL_CODE);
            }
            if let Some((folder, _)) = tokenizer {
                copies.note_modules_named(folder, TOKENIZER_CODE);
            }
        }
        copies.add_code(&self.folders)?;
        Ok(copies.files)
    }

    /// Those of the files `names` that the tokenizer's folder has.
    pub(super) fn beside_tokenizer(&self, names: &[&str], notes: &Notes) -> Result<Vec<Location>> {
        let mut files = Vec::new();
        let Some((folder, _)) = self.tokenizer()? else {
            return Ok(files);
        };
        for name in names.iter().filter(|name| folder.has_file(name)) {
            let file = folder.location.join(name);
            if links::may_copy(&file, &self.roots, notes)? {
                files.push(file);
            }
        }
        Ok(files)
    }

    /// The best folder that has a tokenizer, and the names of its files.
    fn tokenizer(&self) -> Result<Option<(&Folder, Vec<&str>)>> {
        for folder in &self.folders {
            let names = tokenizer_names(folder)?;
            if !names.is_empty() {
                return Ok(Some((folder, names)));
            }
        }
        Ok(None)
    }
}

/// The folders within `folder` that trainers keep assets in.
fn nested_folders(folder: &Folder) -> Result<Vec<Folder>> {
    let mut nested = Vec::new();
    for name in all(|trainer| trainer.folders.assets) {
        nested.extend(folder.subfolder(name)?);
    }
    Ok(nested)
}

/// Whether an output can take anything from `folder`, or be checked against it.
fn has_assets(folder: &Folder) -> bool {
    let is_asset = |name: &str| {
        [CONFIG, peft::CONFIG_FILE, META_CONFIG].contains(&name)
            || is_tokenizer_file(name)
            || name.ends_with(".py")
    };
    folder.files().any(is_asset) || has_weights(folder)
}

/// The error for a folder that the user gave in vain. It names a folder within that they may have meant.
fn no_assets(given: &Folder) -> Result<Error> {
    const MAX_LOOKED_INTO: usize = 16;
    let mut advice = "give the model's own folder".to_owned();
    let usual = diffusers::MODEL_FOLDERS
        .into_iter()
        .filter(|name| given.has_folder(name));
    for name in usual.chain(given.visible_folders()).take(MAX_LOOKED_INTO) {
        let inner = given.location.join(name);
        if name.starts_with("models--") || inner.join(CONFIG).is_file()? {
            advice += &format!(", such as {inner}");
            break;
        }
    }
    Ok(Error::invalid(message!(
        "{} has no {CONFIG}, {} or tokenizer; {advice}",
        Setting::Assets.to(&given.location),
        peft::CONFIG_FILE
    )))
}

/// The files that are gathered for an output.
struct Copies<'a> {
    roots: &'a [Location],
    notes: &'a Notes,
    files: Vec<OutputFile>,
    /// The Python files that are needed, each with the folder of the config that names it.
    modules: Vec<(&'a Folder, String)>,
}

impl<'a> Copies<'a> {
    /// Adds the file at `path` in `folder`, and says whether it did.
    fn add(&mut self, folder: &'a Folder, path: &str) -> Result<bool> {
        let location = folder.location.join(path);
        if !links::may_copy(&location, self.roots, self.notes)? {
            return Ok(false);
        }
        if path.ends_with("_config.json") {
            // `from_pretrained` passes over a generation config that is no JSON, and Python reads no byte order mark.
            let config = Config::read(&location)?;
            self.note_modules(folder, &config);
            self.files.push(OutputFile::literal(path, config.text));
        } else {
            self.files.push(carry(&SideFile {
                path: path.into(),
                location,
            })?);
        }
        Ok(true)
    }

    fn add_tokenizer(&mut self, folder: &'a Folder, names: &[&str]) -> Result<()> {
        for name in names {
            self.add(folder, name)?;
        }
        let Some(templates) = folder.subfolder(TEMPLATES)? else {
            return Ok(());
        };
        for name in templates.files().filter(|name| name.ends_with(".jinja")) {
            self.add(folder, &format!("{TEMPLATES}/{name}"))?;
        }
        Ok(())
    }

    /// Notes the Python files of `folder` whose names have one of these `starts`.
    fn note_modules_named(&mut self, folder: &'a Folder, starts: &[&str]) {
        for name in folder.files() {
            if name.ends_with(".py") && starts.iter().any(|start| name.starts_with(start)) {
                self.modules.push((folder, name.into()));
            }
        }
    }

    fn note_modules(&mut self, folder: &'a Folder, config: &Config) {
        self.modules.extend(
            named_modules(&config.json)
                .into_iter()
                .map(|path| (folder, path)),
        );
    }

    /// Adds the modules and what they import. A module that is not beside its config may be in one of `folders`.
    fn add_code(&mut self, folders: &'a [Folder]) -> Result<()> {
        if self.modules.is_empty() {
            return Ok(());
        }
        let imports = Imports::new()?;
        let mut added = HashSet::new();
        for (beside, module) in std::mem::take(&mut self.modules) {
            let mut home = None;
            for folder in [beside].into_iter().chain(folders) {
                if home.is_none() && has_module(folder, &module)? {
                    home = Some(folder);
                }
            }
            let Some(folder) = home else {
                self.notes.warn(message!(
                    "found no {module}, which auto_map names; give its folder with {}",
                    Setting::Assets
                ));
                continue;
            };
            let mut pending = BTreeSet::from([module]);
            while let Some(path) = pending.pop_first() {
                if added.contains(&path) || !has_module(folder, &path)? {
                    continue;
                }
                added.insert(path.clone());
                if self.add(folder, &path)? {
                    let source = folder.location.join(&path).open()?.read_all()?;
                    pending.extend(imports.paths(&path, &String::from_utf8_lossy(&source)));
                }
            }
        }
        Ok(())
    }
}

/// The listing answers for most imports, which name an installed package.
fn has_module(folder: &Folder, path: &str) -> Result<bool> {
    match path.split_once('/') {
        None => Ok(folder.has_file(path)),
        Some((package, _)) => {
            Ok(folder.entry(package).is_some() && folder.location.join(path).is_file()?)
        }
    }
}

/// SentencePiece's files end in `.model`, and so do some people's weights.
pub(super) fn tokenizer_names(folder: &Folder) -> Result<Vec<&str>> {
    let mut names = Vec::new();
    for name in folder.files().filter(|name| is_tokenizer_file(name)) {
        let file = folder.location.join(name);
        let is_weights = name.ends_with(".model") && Contents::open(&file).optional()?.is_some();
        if !is_weights {
            names.push(name);
        }
    }
    Ok(names)
}

fn is_processor_file(name: &str) -> bool {
    name.ends_with("processor_config.json") && !name.starts_with('.')
}

fn is_tokenizer_file(name: &str) -> bool {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    if name.starts_with('.') {
        return false;
    }
    match name.rsplit_once('.') {
        Some((_, "model" | "tiktoken" | "spm" | "jinja" | "codes")) => true,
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
