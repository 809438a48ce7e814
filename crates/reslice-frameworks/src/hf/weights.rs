//! The weights of a folder: one file, or the shards that an index lists.

use std::collections::{BTreeMap, HashSet};

use reslice_core::{Checkpoint, DType, Entry, Error, Location, Notes, Result, Role, State, Tensor};
use reslice_discovery::{Folder, Save};
use serde::Deserialize;

use crate::file::Contents;
use crate::support::{decimal, in_parallel, read_json};

/// The first of these that a folder has is its weights. Folders also hold stale shards, so none is ever globbed.
pub(super) const WEIGHT_FILES: [&str; 7] = [
    "pytorch_model_fsdp.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
];

pub(super) fn is_index(name: &str) -> bool {
    name.ends_with(".index.json")
}

/// Such as `model-00001-of-00004.safetensors`.
pub(crate) fn is_shard(name: &str) -> bool {
    let numbers = [("model-", ".safetensors"), ("pytorch_model-", ".bin")]
        .iter()
        .find_map(|(stem, extension)| name.strip_prefix(stem)?.strip_suffix(extension)?.split_once("-of-"));
    numbers.is_some_and(|(index, count)| decimal::<u64>(index).and(decimal::<u64>(count)).is_some())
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
        save.files.first().map_or_else(|| Self::in_folder(folder), |file| Self::at(file.clone()))
    }

    pub(super) fn in_folder(folder: &Folder) -> Result<Self> {
        if let Some(name) = WEIGHT_FILES.iter().find(|name| folder.has_file(name)) {
            return Self::at(folder.location.join(name));
        }
        let lacks = match folder.files().find(|name| is_shard(name)) {
            Some(shard) if shard.ends_with(".bin") => "shards, but no pytorch_model.bin.index.json",
            Some(_) => "shards, but no model.safetensors.index.json",
            None => "no weights: no model.safetensors, pytorch_model.bin, adapter or index",
        };
        Err(Error::Incomplete(format!("{} has {lacks}", folder.location)))
    }

    fn at(file: Location) -> Result<Self> {
        if !is_index(&file.name()) {
            return Ok(Self::Single(file));
        }
        let mut by_file = BTreeMap::<String, Vec<String>>::new();
        for (name, shard) in read_json::<Index>(&file)?.weight_map {
            by_file.entry(shard).or_default().push(name);
        }
        let shards = by_file.into_iter().map(|(shard, names)| {
            let inside = file.parent().inside(&shard).map_err(|error| Error::from(error).within(&file))?;
            Ok(Shard { file: inside, names })
        });
        Ok(Self::Sharded { shards: shards.collect::<Result<_>>()?, index: file })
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
            Self::Single(_) => {
                self.read(State::Model, &Notes::default())?.entries.into_iter().map(|entry| entry.name).collect()
            }
            Self::Sharded { shards, .. } => shards.iter().flat_map(|shard| shard.names.clone()).collect(),
        })
    }

    pub(super) fn check(&self) -> Vec<Error> {
        match self {
            Self::Single(file) => Contents::check(file),
            Self::Sharded { index, shards } => {
                let problems = in_parallel(shards, |shard| {
                    shard.read(index).map_or_else(|problem| vec![problem], |_| Contents::check(&shard.file))
                });
                problems.into_iter().flatten().collect()
            }
        }
    }

    pub(super) fn read(&self, state: State, notes: &Notes) -> Result<Checkpoint> {
        match self {
            Self::Single(file) => Contents::open(file)?.into_checkpoint(state),
            Self::Sharded { index, shards } => {
                let mut whole = Checkpoint::default();
                for (shard, found) in shards.iter().zip(in_parallel(shards, |shard| shard.read(index))) {
                    let (listed, unlisted) = found.unwrap_or_else(|why| (shard.refused(&why), Vec::new()));
                    if let Some(Entry { name, .. }) = unlisted.first() {
                        let (file, count) = (&shard.file, unlisted.len());
                        notes.warn(format!(
                            "{file}: left out {count} that the index does not list for it, such as {name}"
                        ));
                    }
                    whole.entries.extend(listed.into_iter().filter(|entry| state.wants(&entry.role)));
                }
                Ok(whole)
            }
        }
    }
}

impl Shard {
    /// Its tensors when it cannot be read, which is an error only if one of them is selected.
    fn refused(&self, why: &Error) -> Vec<Entry> {
        let tensor = || Tensor::refused(DType::U8, Vec::new(), why.clone());
        self.names.iter().map(|name| Entry::new(name, tensor(), Role::Weight)).collect()
    }

    /// The tensors that the index lists for this shard, in the shard's order, and its others.
    fn read(&self, index: &Location) -> Result<(Vec<Entry>, Vec<Entry>)> {
        let contents = Contents::open(&self.file)?.into_checkpoint(State::All)?;
        let mut unseen: HashSet<&str> = self.names.iter().map(String::as_str).collect();
        let parted = contents.entries.into_iter().partition(|entry| unseen.remove(entry.name.as_str()));
        match unseen.iter().min() {
            None => Ok(parted),
            Some(name) => Err(Error::Incomplete(format!(
                "{} lacks the tensor {name}, which {} lists for it; they may be of different saves",
                self.file,
                index.name()
            ))),
        }
    }
}
