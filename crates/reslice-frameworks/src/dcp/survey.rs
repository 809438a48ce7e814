//! Where in a save's folder the model, the optimizer and everything else lie.

use std::collections::BTreeMap;

use reslice_core::{Error, Location, Result, SideFile};
use reslice_discovery::{Folder, Save};
use reslice_store::Entry;

use super::index::is_dcp_file;
use super::megatron;
use crate::fsdp;

const ACCELERATE_MODEL: &str = "pytorch_model_fsdp_0";
const HF_SHARDS: &str = "sharded";
/// Where frameworks put the model within a save, or within one of these.
const MODEL_FOLDERS: [&str; 7] = [
    ACCELERATE_MODEL,
    "model",
    "weights",
    "dist_ckpt",
    "actor",
    "policy",
    HF_SHARDS,
];
const OPTIMIZER_FOLDERS: [&str; 2] = ["optimizer_0", "optimizer"];
const WITHIN_OPTIMIZER: [&str; 2] = ["optim", "dist_ckpt"];
/// As deep as `policy/weights/model`.
const DEPTH_LIMIT: usize = 3;

/// How a folder holds its tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Dcp,
    RankFiles,
}

impl Form {
    fn of(folder: &Folder) -> Option<Self> {
        // Megatron's other backends are claimed too, so as to be refused by name.
        let is_megatron =
            || folder.has_file(megatron::COMMON_FILE) && folder.has_file(megatron::CONFIG_FILE);
        if folder.files().any(is_dcp_file) || is_megatron() {
            return Some(Self::Dcp);
        }
        folder.files().any(fsdp::is_sign).then_some(Self::RankFiles)
    }

    fn owns(self, name: &str) -> bool {
        match self {
            Self::Dcp => is_dcp_file(name),
            Self::RankFiles => fsdp::is_rank_file(name),
        }
    }
}

/// A folder of a save that holds tensors, or was meant to.
#[derive(Clone)]
pub(crate) struct Part {
    pub(crate) folder: Folder,
    /// Its path within the save: empty, or ending in `/`.
    pub(crate) prefix: String,
    pub(crate) form: Form,
}

pub(crate) struct Survey {
    pub(super) top: Folder,
    /// The model's part, which may hold the optimizer too. Where there is none, the optimizer's.
    main: Part,
    pub(super) has_model: bool,
    /// A DCP folder for the optimizer, beside the model's.
    pub(super) optimizer: Option<Part>,
}

/// What a save holds beside the model and its optimizer.
#[derive(Default)]
pub(super) struct Rest {
    pub(super) side_files: Vec<SideFile>,
    /// Other roles and models: `critic/`, `pytorch_model_fsdp_1/`.
    pub(super) siblings: Vec<Part>,
}

impl Survey {
    /// `None` if there is no sign of DCP or of rank files.
    pub(crate) fn of(top: &Folder) -> Result<Option<Self>> {
        let mut optimizer = None;
        let model = find_model(top, "", DEPTH_LIMIT, &mut optimizer)?;
        let survey = |main, has_model, optimizer| Self {
            top: top.clone(),
            main,
            has_model,
            optimizer,
        };
        Ok(match model {
            Some(model) if model.form == Form::Dcp => Some(survey(model, true, optimizer)),
            Some(model) => Some(survey(model, true, None)),
            None if has_joined_weights(top) => None,
            None => optimizer
                .filter(|it| !it.folder.entries.is_empty())
                .map(|only| survey(only, false, None)),
        })
    }

    pub(crate) fn of_save(save: &Save) -> Result<Self> {
        let vanished =
            || Error::incomplete(format!("{} has no .metadata and no rank files", save.path));
        Self::of(&Folder::list(&save.path)?)?.ok_or_else(vanished)
    }

    pub(crate) fn main(&self) -> &Part {
        &self.main
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &Part> {
        [&self.main].into_iter().chain(&self.optimizer)
    }

    /// Lists all that lies under the save, but for hidden folders.
    pub(super) fn rest(&self) -> Result<Rest> {
        let top = &self.top.location;
        let mut folders: BTreeMap<String, Vec<Entry>> = BTreeMap::new();
        let files = if self.top.folders().next().is_some() {
            top.walk()?
        } else {
            self.top.entries.clone()
        };
        for Entry { name, stat } in files {
            let (prefix, name) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
            if !prefix.split('/').any(|folder| folder.starts_with('.')) {
                folders.entry(prefix.into()).or_default().push(Entry {
                    name: name.into(),
                    stat,
                });
            }
        }
        let mut rest = Rest::default();
        for (prefix, entries) in folders {
            let folder = Folder {
                location: top.join(&prefix),
                entries,
            };
            let form = Form::of(&folder);
            let others = folder
                .files()
                .filter(|name| !form.is_some_and(|form| form.owns(name)));
            let side_file = |name| SideFile {
                path: format!("{prefix}{name}"),
                location: folder.location.join(name),
            };
            rest.side_files.extend(others.map(side_file));
            if let Some(form) = form.filter(|_| self.parts().all(|part| part.prefix != prefix)) {
                rest.siblings.push(Part {
                    folder,
                    prefix,
                    form,
                });
            }
        }
        Ok(rest)
    }

    /// The folders that may hold `config.json`, nearest first.
    pub(super) fn asset_folders(&self) -> Vec<Location> {
        let mut folders = vec![self.main.folder.location.clone()];
        while let Some(inner) = folders
            .last()
            .filter(|it| MODEL_FOLDERS.contains(&it.name().as_str()))
            && folders.len() <= DEPTH_LIMIT
        {
            folders.push(inner.parent());
        }
        let above_step = folders.last().map(Location::parent);
        let veomni = above_step
            .filter(|it| it.name() == "checkpoints")
            .map(|it| it.parent().join("model_assets"));
        folders
            .into_iter()
            .flat_map(|folder| [folder.join("huggingface"), folder])
            .chain(veomni)
            .collect()
    }
}

fn find_model(
    folder: &Folder,
    prefix: &str,
    depth: usize,
    optimizer: &mut Option<Part>,
) -> Result<Option<Part>> {
    let by_name = (folder.location.name() == ACCELERATE_MODEL && folder.entries.is_empty())
        .then_some(Form::Dcp);
    if let Some(form) = Form::of(folder).or(by_name) {
        return Ok(Some(Part {
            folder: folder.clone(),
            prefix: prefix.into(),
            form,
        }));
    }
    if depth == 0 {
        return Ok(None);
    }
    if optimizer.is_none() {
        *optimizer = find_optimizer(folder, prefix, &OPTIMIZER_FOLDERS)?;
    }
    // Once the writer has joined its shards, the folder above them is an ordinary Hugging Face one.
    for name in MODEL_FOLDERS
        .into_iter()
        .filter(|name| !(*name == HF_SHARDS && has_joined_weights(folder)))
    {
        if let Some(inner) = folder.subfolder(name)?
            && let Some(model) =
                find_model(&inner, &format!("{prefix}{name}/"), depth - 1, optimizer)?
        {
            return Ok(Some(model));
        }
    }
    Ok(None)
}

fn has_joined_weights(folder: &Folder) -> bool {
    let mut stems = folder.files().filter_map(|name| {
        name.strip_suffix(".safetensors")
            .or(name.strip_suffix(".bin"))
    });
    stems.any(|stem| {
        ["model", "pytorch_model", "adapter_model"]
            .iter()
            .any(|it| stem.starts_with(it))
    })
}

/// An empty folder counts: the job made it and got no further.
fn find_optimizer(folder: &Folder, prefix: &str, names: &[&str]) -> Result<Option<Part>> {
    for name in names {
        let Some(inner) = folder.subfolder(name)? else {
            continue;
        };
        let prefix = format!("{prefix}{name}/");
        if Form::of(&inner) == Some(Form::Dcp) || inner.entries.is_empty() {
            return Ok(Some(Part {
                folder: inner,
                prefix,
                form: Form::Dcp,
            }));
        }
        if names == OPTIMIZER_FOLDERS
            && let Some(part) = find_optimizer(&inner, &prefix, &WITHIN_OPTIMIZER)?
        {
            return Ok(Some(part));
        }
    }
    Ok(None)
}
