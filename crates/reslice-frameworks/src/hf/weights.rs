//! The weights of a folder: one file, or the shards that an index lists.

use std::collections::{BTreeMap, HashMap, HashSet};

use reslice_conventions::diffusers;
use reslice_core::{Checkpoint, DType, Entry, Error, Location, Notes, Result, Role, State, Tensor};
use reslice_discovery::{Folder, Save};
use serde::Deserialize;

use super::{components, epoch_shards};
use crate::common::contents::Contents;
use crate::common::support::{decimal, in_parallel, read_json};

/// The first of these that a folder has is its weights. Folders also hold stale shards, so none is ever globbed.
const WEIGHT_FILES: [&str; 12] = [
    "pytorch_model_fsdp.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    // Unlike transformers, diffusers prefers an index.
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
];

/// Whether `name` is a file of weights or their index, also of a variant.
pub(super) fn is_weight_file(name: &str) -> bool {
    WEIGHT_FILES.contains(&name) || split_variant(name).is_some()
}

/// Whether `folder` has weights, or shards of some.
pub(super) fn has_weights(folder: &Folder) -> bool {
    folder
        .files()
        .any(|name| is_weight_file(name) || is_shard(name))
}

pub(super) fn is_index(name: &str) -> bool {
    name.ends_with(".index.json") || (name.ends_with(".json") && split_variant(name).is_some())
}

/// Such as `model-00001-of-00004.safetensors`.
pub(super) fn is_shard(name: &str) -> bool {
    split_shard(name).is_some()
}

/// What all shards of one save have before and after their own number.
fn split_shard(name: &str) -> Option<(&str, &str)> {
    let (start, end) = name.split_once("-of-")?;
    let (stem, index) = start.rsplit_once('-')?;
    let (count, extension) = end.split_once('.')?;
    decimal::<u64>(index)?;
    decimal::<u64>(count)?;
    let whole = format!("{stem}.{extension}");
    (is_weight_file(&whole) && !is_index(&whole)).then_some((stem, end))
}

/// For `model.fp16.safetensors` or `model.safetensors.index.fp16.json`: the variant, and the place of the name without
/// it in [`WEIGHT_FILES`] (`_add_variant` in `utils/hub_utils.py`, diffusers 0.43).
fn split_variant(name: &str) -> Option<(&str, usize)> {
    let (rest, extension) = name.rsplit_once('.')?;
    let (stem, variant) = rest.rsplit_once('.')?;
    // Anyone might call a file `model.best.safetensors`.
    let is_known = stem.starts_with(diffusers::WEIGHTS_STEM) || ["fp16", "bf16"].contains(&variant);
    if !is_known || variant.contains("-of-") {
        return None;
    }
    let plain = format!("{stem}.{extension}");
    let place = WEIGHT_FILES.iter().position(|known| *known == plain)?;
    Some((variant, place))
}

/// The weights of a folder that has only variants, if they are all of one.
fn only_variant(folder: &Folder) -> Result<Option<&str>> {
    let mut found = Vec::new();
    for name in folder.files() {
        if let Some((variant, place)) = split_variant(name) {
            found.push((place, variant, name));
        }
    }
    found.sort_unstable();
    let Some(&(_, variant, name)) = found.first() else {
        return Ok(None);
    };
    match found.iter().find(|(_, other, _)| *other != variant) {
        None => Ok(Some(name)),
        Some((_, _, other)) => Err(Error::invalid(format!(
            "{} has several variants, such as {name} and {other}; give the path of one",
            folder.location
        ))),
    }
}

pub(super) enum Weights {
    Single(Location),
    Sharded { index: Location, shards: Vec<Shard> },
}

pub(super) struct Shard {
    file: Location,
    /// The tensors that the index expects here.
    names: Vec<String>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    pub(super) fn of(save: &Save, folder: &Folder) -> Result<Self> {
        if epoch_shards::is_epoch(save) {
            let unlisted = |file: &Location| Shard {
                file: file.clone(),
                names: Vec::new(),
            };
            return Ok(Self::Sharded {
                index: save.root.clone(),
                shards: save.files.iter().map(unlisted).collect(),
            });
        }
        match save.files.first() {
            Some(file) => Self::at(file.clone()),
            None => Self::in_folder(folder),
        }
    }

    pub(super) fn in_folder(folder: &Folder) -> Result<Self> {
        if let Some(name) = WEIGHT_FILES.iter().find(|name| folder.has_file(name)) {
            return Self::at(folder.location.join(name));
        }
        if let Some(name) = only_variant(folder)? {
            return Self::at(folder.location.join(name));
        }
        if let Some(inner) = components::model_folder(folder)? {
            return Self::in_folder(&inner);
        }
        let lacks = match folder.files().find_map(split_shard) {
            Some((stem, end)) => {
                let extension = end.rsplit('.').next().unwrap_or(end);
                format!("shards, but no {stem}.{extension}.index.json")
            }
            None => "no weights: no model.safetensors, pytorch_model.bin, adapter or index".into(),
        };
        Err(Error::incomplete(format!(
            "{} has {lacks}",
            folder.location
        )))
    }

    fn at(file: Location) -> Result<Self> {
        if !is_index(&file.name()) {
            return Ok(Self::Single(file));
        }
        let mut by_file = BTreeMap::<String, Vec<String>>::new();
        for (name, shard) in read_json::<Index>(&file)?.weight_map {
            by_file.entry(shard).or_default().push(name);
        }
        for shard in unlisted_shards(&file, &by_file)? {
            by_file.insert(shard, Vec::new());
        }
        let shards = by_file.into_iter().map(|(shard, names)| {
            let inside = file
                .parent()
                .inside(&shard)
                .map_err(|error| Error::from(error).within(&file))?;
            Ok(Shard {
                file: inside,
                names,
            })
        });
        Ok(Self::Sharded {
            shards: shards.collect::<Result<_>>()?,
            index: file,
        })
    }

    pub(super) fn files(&self) -> Vec<Location> {
        match self {
            Self::Single(file) => vec![file.clone()],
            Self::Sharded { shards, .. } => shards.iter().map(|shard| shard.file.clone()).collect(),
        }
    }

    /// The names of the model's tensors. Of a sharded model only the index need be there.
    pub(super) fn names(&self) -> Result<Vec<String>> {
        Ok(match self {
            Self::Single(_) => self
                .read(State::Model, &Notes::default())?
                .entries
                .into_iter()
                .map(|entry| entry.name)
                .collect(),
            Self::Sharded { shards, .. } => shards
                .iter()
                .flat_map(|shard| shard.names.clone())
                .collect(),
        })
    }

    pub(super) fn check(&self) -> Vec<Error> {
        match self {
            Self::Single(file) => Contents::check_weights(file),
            Self::Sharded { index, shards } => {
                let problems = in_parallel(shards, |shard| match shard.read(index) {
                    Ok(_) => Contents::check_weights(&shard.file),
                    Err(problem) => vec![problem],
                });
                problems.into_iter().flatten().collect()
            }
        }
    }

    pub(super) fn read(&self, state: State, notes: &Notes) -> Result<Checkpoint> {
        match self {
            Self::Single(file) => Contents::open(file)?.into_checkpoint(state),
            Self::Sharded { index, shards } => {
                let mut entries = read_shards(index, shards, notes)?;
                entries.retain(|entry| state.wants(&entry.role));
                Ok(Checkpoint {
                    entries,
                    ..Checkpoint::default()
                })
            }
        }
    }
}

/// `from_pretrained` loads all that a shard holds, whether the index names it or not (`modeling_utils.py`,
/// transformers 5.27).
fn read_shards(index: &Location, shards: &[Shard], notes: &Notes) -> Result<Vec<Entry>> {
    let indexed: HashSet<&str> = shards
        .iter()
        .flat_map(|shard| &shard.names)
        .map(String::as_str)
        .collect();
    let mut entries: Vec<Entry> = Vec::new();
    let mut places = HashMap::<String, usize>::new();
    for (shard, found) in shards
        .iter()
        .zip(in_parallel(shards, |shard| shard.read(index)))
    {
        let (listed, unlisted) = match found {
            Ok(parted) => parted,
            Err(why) if shard.names.is_empty() || why.is_transient() => return Err(why),
            Err(why) => (shard.refused(&why), Vec::new()),
        };
        entries.extend(listed);
        let (doubles, unlisted): (Vec<_>, Vec<_>) = unlisted
            .into_iter()
            .partition(|entry| indexed.contains(entry.name.as_str()));
        if let Some(Entry { name, .. }) = doubles.first() {
            let file = &shard.file;
            let count = doubles.len();
            notes.warn(format!(
                "{file}: left out {count} that the index takes from another shard, such as {name}"
            ));
        }
        for entry in unlisted {
            if let Some(&place) = places.get(&entry.name) {
                let complaint = format!(
                    "two shards hold {}, and {index} does not say which is right",
                    entry.name
                );
                let copies = vec![entries[place].tensor.clone(), entry.tensor];
                entries[place].tensor = Tensor::matching(copies, complaint)?;
            } else {
                places.insert(entry.name.clone(), entries.len());
                entries.push(entry);
            }
        }
    }
    Ok(entries)
}

/// The files beside `index` that it does not list, though they are numbered in one series with all that it does.
///
/// A line that is lost from an index may have been the only one for its shard. Stale shards are of another series.
fn unlisted_shards(
    index: &Location,
    listed: &BTreeMap<String, Vec<String>>,
) -> Result<Vec<String>> {
    let Some(series) = listed.keys().next().and_then(|name| split_shard(name)) else {
        return Ok(Vec::new());
    };
    let is_ours = |name: &str| split_shard(name) == Some(series);
    let (_, end) = series;
    let count = end
        .split('.')
        .next()
        .and_then(decimal::<usize>)
        .unwrap_or(0);
    if listed.len() >= count || !listed.keys().all(|name| is_ours(name)) {
        return Ok(Vec::new());
    }
    let folder = Folder::list(&index.parent())?;
    Ok(folder
        .files()
        .filter(|name| is_ours(name) && !listed.contains_key(*name))
        .map(String::from)
        .collect())
}

impl Shard {
    /// Its tensors when it cannot be read, which is an error only if one of them is selected.
    fn refused(&self, why: &Error) -> Vec<Entry> {
        let tensor = || Tensor::refused(DType::U8, Vec::new(), why.clone());
        self.names
            .iter()
            .map(|name| Entry::new(name, tensor(), Role::Weight))
            .collect()
    }

    /// The tensors that the index lists for this shard, in the shard's order, and its others.
    fn read(&self, index: &Location) -> Result<(Vec<Entry>, Vec<Entry>)> {
        let contents = Contents::open(&self.file)?.into_checkpoint(State::All)?;
        let expected: HashSet<&str> = self.names.iter().map(String::as_str).collect();
        let is_listed = |entry: &Entry| expected.contains(entry.name.as_str());
        let (listed, unlisted): (Vec<_>, Vec<_>) =
            contents.entries.into_iter().partition(is_listed);
        let present: HashSet<&str> = listed.iter().map(|entry| entry.name.as_str()).collect();
        match expected.difference(&present).min() {
            None => Ok((listed, unlisted)),
            Some(name) => Err(Error::incomplete(format!(
                "{} lacks the tensor {name}, which {} lists for it; they may be of different saves",
                self.file,
                index.name()
            ))),
        }
    }
}
