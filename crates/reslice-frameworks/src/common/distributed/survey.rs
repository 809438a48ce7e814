//! Where in a save's folder the model, the optimizer and everything else lie.

use std::collections::BTreeMap;

use reslice_conventions::scripts::HF_SHARDS_FOLDER;
use reslice_conventions::{accelerate, all};
use reslice_core::{Error, Location, Optional, Result, SideFile};
use reslice_discovery::{Folder, Pruning, Save};
use reslice_store::Entry;

use super::PartReader;

/// As deep as `policy/weights/model`.
const DEPTH_LIMIT: usize = 3;

/// How a folder holds its tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Dcp,
    RankFiles,
}

impl Form {
    pub(crate) fn of(folder: &Folder) -> Option<Self> {
        [Self::Dcp, Self::RankFiles]
            .into_iter()
            .find(|form| form.reader().recognizes(folder))
    }

    pub(super) fn reader(self) -> &'static dyn PartReader {
        crate::part_reader(self)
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
    pub(super) other_parts: Vec<Part>,
}

impl Survey {
    /// `None` if there is no sign of DCP or of rank files.
    pub(crate) fn of(top: &Folder) -> Result<Option<Self>> {
        let mut optimizer = None;
        let model = find_model(top, "", DEPTH_LIMIT, &mut optimizer)?;
        let has_model = model.is_some();
        let main = match model {
            Some(model) => model,
            None if has_joined_weights(top) => return Ok(None),
            None => match optimizer.take() {
                Some(only) if !only.folder.entries.is_empty() => only,
                _ => return Ok(None),
            },
        };
        // Rank files have their optimizer among them.
        if main.form == Form::RankFiles {
            optimizer = None;
        }
        Ok(Some(Self {
            top: top.clone(),
            main,
            has_model,
            optimizer,
        }))
    }

    pub(crate) fn of_save(save: &Save) -> Result<Self> {
        Self::of(&Folder::list(&save.path)?)?.ok_or_else(|| no_tensors(&save.path))
    }

    pub(crate) fn main(&self) -> &Part {
        &self.main
    }

    /// The folder of Hugging Face's files that has the weights, if no part has them. verl's Megatron jobs save so.
    pub(crate) fn weights_folder(&self) -> Result<Option<Location>> {
        if self.has_model {
            return Ok(None);
        }
        let mut role = self.top.location.clone();
        if let Some((top, _)) = self.main.prefix.split_once('/')
            && all(|trainer| trainer.folders.roles).any(|name| name == top)
        {
            role = role.join(top);
        }
        for path in all(|trainer| trainer.folders.pretrained) {
            let folder = Folder::list(&role.join(path)).optional()?;
            if let Some(folder) = folder.filter(has_joined_weights) {
                return Ok(Some(folder.location));
            }
        }
        Ok(None)
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &Part> {
        [&self.main].into_iter().chain(&self.optimizer)
    }

    /// Sorts all that lies under the save, but for hidden folders and what `prune` exports, into side files and other parts.
    pub(super) fn rest(&self) -> Result<Rest> {
        let mut rest = Rest::default();
        for (prefix, entries) in self.files_by_folder()? {
            let folder = Folder {
                location: self.top.location.join(&prefix),
                entries,
            };
            let form = Form::of(&folder);
            for name in folder.files() {
                if !form.is_some_and(|form| form.reader().owns(name)) {
                    rest.side_files.push(SideFile {
                        path: format!("{prefix}{name}"),
                        location: folder.location.join(name),
                    });
                }
            }
            if let Some(form) = form
                && self.parts().all(|part| part.prefix != prefix)
            {
                rest.other_parts.push(Part {
                    folder,
                    prefix,
                    form,
                });
            }
        }
        Ok(rest)
    }

    fn files_by_folder(&self) -> Result<BTreeMap<String, Vec<Entry>>> {
        let files = if self.top.folders().next().is_some() {
            self.top.location.walk()?
        } else {
            self.top.entries.clone()
        };
        let mut folders: BTreeMap<String, Vec<Entry>> = BTreeMap::new();
        for Entry { name: path, stat } in files {
            let (prefix, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
            let is_aside = |name: &str| name.starts_with('.') || name == Pruning::EXPORT_FOLDER;
            if !prefix.split('/').any(is_aside) {
                let name = name.into();
                folders
                    .entry(prefix.into())
                    .or_default()
                    .push(Entry { name, stat });
            }
        }
        Ok(folders)
    }

    /// The folders that may hold `config.json`, nearest first.
    pub(super) fn asset_folders(&self) -> Vec<Location> {
        let mut found = Vec::new();
        let mut folder = self.main.folder.location.clone();
        for depth in 0..=DEPTH_LIMIT {
            found.extend(all(|trainer| trainer.folders.assets).map(|name| folder.join(name)));
            found.push(folder.clone());
            if depth == DEPTH_LIMIT
                || !all(|trainer| trainer.folders.model).any(|name| name == folder.name())
            {
                break;
            }
            folder = folder.parent();
        }
        let saves = folder.parent();
        for trainer in reslice_conventions::CONVENTIONS {
            if trainer.saves.parents.contains(&saves.name().as_str()) {
                found.extend(
                    trainer
                        .folders
                        .assets_of_run
                        .iter()
                        .map(|name| saves.parent().join(name)),
                );
            }
        }
        found
    }
}

pub(super) fn no_tensors(folder: &Location) -> Error {
    Error::incomplete(format!("{folder} has no .metadata and no rank files"))
}

/// The model's part, in or under `folder`. The first optimizer's folder on the way goes to `optimizer`.
fn find_model(
    folder: &Folder,
    prefix: &str,
    depth: usize,
    optimizer: &mut Option<Part>,
) -> Result<Option<Part>> {
    let mut form = Form::of(folder);
    // The job made this folder and got no further.
    if folder.entries.is_empty() && folder.location.name() == accelerate::MODEL_FOLDER {
        form = Some(Form::Dcp);
    }
    if let Some(form) = form {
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
        *optimizer = find_optimizer(folder, prefix)?;
    }
    for name in all(|trainer| trainer.folders.model) {
        // Once the writer has joined its shards, the folder above them is an ordinary Hugging Face one.
        if name == HF_SHARDS_FOLDER && has_joined_weights(folder) {
            continue;
        }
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

fn find_optimizer(folder: &Folder, prefix: &str) -> Result<Option<Part>> {
    for name in all(|trainer| trainer.folders.optimizer) {
        let Some(outer) = folder.subfolder(name)? else {
            continue;
        };
        if let Some(part) = optimizer_part(&outer, format!("{prefix}{name}/")) {
            return Ok(Some(part));
        }
        for inner_name in all(|trainer| trainer.folders.within_optimizer) {
            if let Some(inner) = outer.subfolder(inner_name)?
                && let Some(part) = optimizer_part(&inner, format!("{prefix}{name}/{inner_name}/"))
            {
                return Ok(Some(part));
            }
        }
    }
    Ok(None)
}

/// An empty folder counts: the job made it and got no further.
fn optimizer_part(folder: &Folder, prefix: String) -> Option<Part> {
    if Form::of(folder) != Some(Form::Dcp) && !folder.entries.is_empty() {
        return None;
    }
    Some(Part {
        folder: folder.clone(),
        prefix,
        form: Form::Dcp,
    })
}
