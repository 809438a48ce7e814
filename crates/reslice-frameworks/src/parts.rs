//! Which files in a save's folder its job wrote. All others are the user's, and `prune` leaves them.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use regex::Regex;
use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_conventions::{KnownFile, all, decimal, diffusers, ema, peft};
use reslice_core::{Location, Optional, Result};
use reslice_discovery::{Save, Tracker};
use reslice_store::Entry;

use crate::{Pretrained, frameworks, is_checkpoint_file};

/// What a file is to the save that it lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileRole {
    /// It has the save's tensors, or says where they are.
    Tensors,
    /// It has weights as `save_pretrained` writes them, or their index.
    Pretrained,
    /// It has only optimizer state.
    Optimizer,
    /// A config, a tokenizer, a counter or a random state.
    Side,
}

/// Weights that are this much later than the end of Trainer's save are someone's export.
const EXPORT_GAP: Duration = Duration::from_secs(60);
/// NeMo's, and that of transformers' chat templates.
const OTHER_FOLDERS: [&str; 3] = ["context", "artifacts", "additional_chat_templates"];
/// The folder in which verl saves an adapter.
const ADAPTER_FOLDER: &str = "lora_adapter";
/// The heading of the model card that PEFT writes with each save. A `README.md` without it is the user's.
const EMPTY_MODEL_CARD: &str = "# Model Card for Model ID";

type Pattern = LazyLock<Option<Regex>>;

static PRETRAINED: Pattern = LazyLock::new(|| {
    whole(&[
        r"(ft-model|model|pytorch_model|adapter_model|diffusion_pytorch_model|pytorch_lora_weights)(_\d+)?(-\d+(-of-\d+)?)?\.(safetensors|bin)(\.index\.json)?",
        r"adapter_model\.pt",
    ])
});
static OPTIMIZER: Pattern = LazyLock::new(|| {
    whole(&[
        r"optimizer(_\d+)?(_rank\d+)?\.(pt|bin)",
        r"optim_world_size_\d+_rank_\d+\.pt",
        r"distrib_optim\.pt",
        r"pytorch_optim(-\d+(-of-\d+)?|_group)?\.bin(\.index\.json)?",
        r"(.+-)?opt-\d{7}-\d{7}\.safetensors",
    ])
});
/// Beside those that the families name.
static TENSORS: Pattern = LazyLock::new(|| whole(&[r"model_\d+\.pt", r"\.metadata\.tmp"]));
static SIDE: Pattern = LazyLock::new(|| {
    whole(&[
        // A model's and a tokenizer's.
        r"(adapter_|generation_|quantize_|hf_quant_|tokenizer_|(video_)?(pre)?processor_)?config\.json",
        r"(tokenizer|special_tokens_map|added_tokens|vocab|chat_template|tekken|normalizer)\.json",
        r"(vocab|merges)\.txt|chat_template\.jinja|.+\.tiktoken",
        r"(tokenizer|spiece|sentencepiece\.bpe)\.model",
        r"(modeling|configuration|tokenization|(image_|video_)?processing)_\w+\.py",
        // Accelerate's, for a job with several of a kind.
        r"(scheduler|sampler|dl_state_dict)_\d+\.bin|custom_checkpoint_\d+\.pkl",
        // DeepSpeed's, OpenRLHF's and ms-swift's.
        r"zero_to_fp32\.py|metric\.json|(additional_config|args)\.json",
        // Megatron's, NeMo's, MindFormers', torchtitan's, Meta's and verl's.
        r"(metadata|common|io|training_info|transformer_config|params)\.json|metadata\.pkl",
        r"(model|run_config|config)\.yaml|(train_state|train_dataloader)\.pt",
        // ColossalAI's.
        r"lr_scheduler|running_states\.json",
    ])
});

fn whole(patterns: &[&str]) -> Option<Regex> {
    Regex::new(&format!("^({})$", patterns.join("|"))).ok()
}

fn matches(pattern: &Pattern, name: &str) -> bool {
    pattern.as_ref().is_some_and(|it| it.is_match(name))
}

/// For each of `files`, which lie in the `folder` of `save`: what it is to the save, or `None` if it is no part of it.
pub fn file_roles(
    save: &Save,
    folder: &Location,
    files: &[Entry],
) -> Result<Vec<Option<FileRole>>> {
    let layout = Layout::new(save, folder, files);
    let mut roles: Vec<_> = files.iter().map(|file| layout.role_of(file)).collect();

    // An export needs its config and its tokenizer.
    let with_export: HashSet<&str> = (files.iter().zip(&roles))
        .filter(|(file, role)| role.is_none() && matches(&PRETRAINED, split(&file.name).1))
        .map(|(file, _)| split(&file.name).0)
        .collect();
    for (file, role) in files.iter().zip(&mut roles) {
        let (parent, name) = split(&file.name);
        if with_export.contains(parent) && is_asset(name) {
            *role = None;
        } else if name == "README.md" && layout.has(parent, peft::CONFIG_FILE) {
            let text = folder.join(&file.name).read_text().optional()?;
            let is_pefts = text.is_some_and(|text| text.contains(EMPTY_MODEL_CARD));
            *role = (is_pefts && layout.is_own_folder(parent)).then_some(FileRole::Side);
        }
    }
    Ok(roles)
}

/// Whether some trainer spreads a save over folders with the names in `path`, such as `actor/huggingface`.
pub fn is_folder_of_save(path: &str) -> bool {
    path.split('/').all(|name| {
        let is_numbered = |start: &str| {
            let rest = name.strip_prefix(start).unwrap_or_default();
            rest.split('_').all(|part| decimal::<u64>(part).is_some())
        };
        let is_it = |known: &str| match known.strip_suffix('0') {
            Some(series) => is_numbered(series),
            None => known.split('/').any(|part| part == name),
        };
        let mut known = all(|trainer| trainer.folders.model)
            .chain(all(|trainer| trainer.folders.optimizer))
            .chain(all(|trainer| trainer.folders.within_optimizer))
            .chain(all(|trainer| trainer.folders.roles))
            .chain(all(|trainer| trainer.folders.frozen_roles))
            .chain(all(|trainer| trainer.folders.pretrained))
            .chain(all(|trainer| trainer.folders.side_files))
            .chain(all(|trainer| trainer.folders.assets))
            .chain(OTHER_FOLDERS)
            .chain(["iter_0", "mp_rank_0", "rank_0", "rank0"]);
        known.any(is_it) || is_diffusers_folder(name)
    })
}

fn is_diffusers_folder(name: &str) -> bool {
    let model = name.strip_suffix(ema::FOLDER_SUFFIX).unwrap_or(name);
    diffusers::MODEL_FOLDERS.contains(&model)
}

fn is_asset(name: &str) -> bool {
    matches(&SIDE, name) && name != "zero_to_fp32.py"
}

/// The folder, which may be empty, and the name.
fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// Where in its folder a save has what.
struct Layout<'a> {
    /// The folder in which its family found it, such as `global_step5`.
    home: String,
    /// The one with the weights that its job wrote with `save_pretrained`, if they are the ones that are read.
    pretrained: Option<String>,
    /// Whether Trainer may have written whole weights beside the save's own.
    may_have_copy: bool,
    own_files: HashSet<String>,
    modified: HashMap<&'a str, Option<SystemTime>>,
}

impl<'a> Layout<'a> {
    fn new(save: &Save, folder: &Location, files: &'a [Entry]) -> Self {
        let within = |place: &Location| {
            let path = place.path().strip_prefix(folder.path()).ok()?;
            Some(path.to_string_lossy().into_owned())
        };
        let own_files: HashSet<_> = save.files.iter().filter_map(within).collect();
        let modified: HashMap<_, _> = (files.iter())
            .map(|file| (file.name.as_str(), file.stat.modified))
            .collect();
        let family = frameworks().find(|family| family.name() == save.family);
        let pretrained = family.and_then(|family| family.pretrained_weights());
        let mut layout = Self {
            home: within(&save.path).unwrap_or_default(),
            pretrained: save.weights_folder.as_ref().and_then(within),
            may_have_copy: pretrained == Some(Pretrained::Copy),
            own_files,
            modified,
        };
        if layout.modified.contains_key(layout.home.as_str()) {
            let file = std::mem::take(&mut layout.home);
            layout.may_have_copy = file == reslice_discovery::Pruning::EXPORT;
            layout.home = split(&file).0.into();
            layout.own_files.insert(file);
        } else if pretrained == Some(Pretrained::Own) {
            layout.pretrained = Some(layout.home.clone());
        }
        layout
    }

    fn role_of(&self, file: &Entry) -> Option<FileRole> {
        let path = file.name.as_str();
        let (parent, name) = split(path);
        if self.own_files.contains(path) {
            return Some(FileRole::Tensors);
        }
        if !self.is_own_folder(parent) {
            // A Universal checkpoint has a folder for each parameter.
            let in_home = self.within_home(path).filter(|it| it.starts_with("zero/"));
            return in_home
                .is_some_and(is_checkpoint_file)
                .then_some(FileRole::Tensors);
        }
        let is_optimizers = |folder: &str| {
            let mut known = all(|trainer| trainer.folders.optimizer);
            known.any(|it| folder.starts_with(it.trim_end_matches('0')))
        };
        let in_rank_folder = format!("{}/{name}", split(parent).1);
        if matches(&OPTIMIZER, name) {
            Some(FileRole::Optimizer)
        } else if matches(&PRETRAINED, name) {
            self.is_own_weights(file).then_some(FileRole::Pretrained)
        } else if matches(&SIDE, name) || KnownFile::named(name).is_some() || Tracker::is_name(name)
        {
            Some(FileRole::Side)
        } else if is_checkpoint_file(name)
            || is_checkpoint_file(&in_rank_folder)
            || matches(&TENSORS, name)
        {
            match parent.split('/').any(is_optimizers) {
                true => Some(FileRole::Optimizer),
                false => Some(FileRole::Tensors),
            }
        } else {
            let is_template = parent.ends_with("templates") && name.ends_with(".jinja");
            is_template.then_some(FileRole::Side)
        }
    }

    fn is_own_folder(&self, folder: &str) -> bool {
        let is_usual = |path: &str| path.is_empty() || is_folder_of_save(path);
        // Another role has a tag of the same name.
        let without_tag = folder.strip_suffix(split(&self.home).1);
        is_usual(folder)
            || without_tag.is_some_and(|path| path.strip_suffix('/').is_some_and(is_usual))
            || self.within_home(folder).is_some_and(is_usual)
    }

    fn within_home<'p>(&self, path: &'p str) -> Option<&'p str> {
        match path.strip_prefix(&self.home)? {
            rest if rest.is_empty() || self.home.is_empty() => Some(rest),
            rest => rest.strip_prefix('/'),
        }
    }

    /// Whether the job wrote these weights. Users put exports with such names right into a save.
    fn is_own_weights(&self, file: &Entry) -> bool {
        let (parent, name) = split(&file.name);
        let last = split(parent).1;
        if is_diffusers_folder(last) || last == ADAPTER_FOLDER {
            return true;
        }
        let Some(pretrained) = &self.pretrained else {
            // `zero_to_fp32.py` writes `pytorch_model.bin`.
            let end = self.modified.get(TRAINER_STATE).copied().flatten();
            let is_in_time = end.is_some_and(|end| file.stat.modified <= Some(end + EXPORT_GAP));
            let is_trainers = parent.is_empty() && !name.starts_with("pytorch_model");
            return self.may_have_copy && is_trainers && is_in_time;
        };
        if without_role(parent) != without_role(pretrained) {
            return false;
        }
        // Of a model in both formats, the later one is a conversion.
        let bin = self.written(parent, "pytorch_model.bin");
        let safe = self.written(parent, "model.safetensors");
        match bin.zip(safe) {
            Some((bin, safe)) if name.starts_with("pytorch_model") => bin < safe,
            Some((bin, safe)) if name.starts_with("model") => safe <= bin,
            _ => true,
        }
    }

    /// When the weights of this `name`, or their index, were written.
    fn written(&self, folder: &str, name: &str) -> Option<SystemTime> {
        let names = [name.to_owned(), format!("{name}.index.json")];
        let time = |name: &String| *self.modified.get(join(folder, name).as_str())?;
        names.iter().find_map(time)
    }

    fn has(&self, folder: &str, name: &str) -> bool {
        self.modified.contains_key(join(folder, name).as_str())
    }
}

/// Whether a folder of this name holds one of a job's several models, and not the one that is read.
pub fn is_other_role(name: &str) -> bool {
    is_role(name) && all(|trainer| trainer.folders.main_role).all(|main| main != name)
}

fn is_role(name: &str) -> bool {
    let frozen = all(|trainer| trainer.folders.frozen_roles);
    let mut roles = all(|trainer| trainer.folders.roles).chain(frozen);
    roles.any(|role| role == name)
}

fn without_role(path: &str) -> &str {
    let (top, rest) = path.split_once('/').unwrap_or((path, ""));
    if is_role(top) { rest } else { path }
}

fn join(folder: &str, name: &str) -> String {
    match folder {
        "" => name.into(),
        _ => format!("{folder}/{name}"),
    }
}
