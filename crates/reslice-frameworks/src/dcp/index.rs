//! What one DCP folder holds, whichever way it records that.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{Error, Rank, Result};
use reslice_discovery::Folder;

use super::data::DataFiles;
use super::hf_shards::{self, ShardName};
use super::metadata::{Content, Item, Metadata};
use super::{megatron, recent};
pub(super) use crate::common::dcp_folder::METADATA_FILE;
use crate::common::per_rank::missing_ranks;
use crate::common::support::{decimal, in_parallel};

/// How many ranks' metadata is parsed at once.
const BATCH: usize = 32;

pub(super) struct Index {
    pub(super) metadata: Metadata,
    pub(super) files: Arc<DataFiles>,
    pub(super) variant: Variant,
    /// As far as the files show it. The true number is not recorded.
    pub(super) world_size: Option<Rank>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant {
    Torch,
    PerRankMetadata,
    HuggingFaceShards,
    Megatron,
    ByteCheckpoint,
}

impl Variant {
    /// What `inspect` shows as the layout.
    pub(super) fn layout(self) -> Option<&'static str> {
        match self {
            Self::Torch => None,
            Self::PerRankMetadata => Some("per-rank metadata"),
            Self::HuggingFaceShards => Some("Hugging Face shards"),
            Self::Megatron => Some(megatron::BACKEND),
            Self::ByteCheckpoint => Some("ByteCheckpoint"),
        }
    }
}

/// Whether a file of this name is DCP's own, finished or not.
pub(super) fn is_dcp_file(name: &str) -> bool {
    let finished = name.strip_suffix(".tmp").unwrap_or(name);
    finished == METADATA_FILE
        || metadata_rank(finished).is_some()
        || name.ends_with(".distcp")
        || ShardName::parse(name).is_some()
}

/// The rank that wrote a data file: R in `__R_K.distcp`.
pub(super) fn rank_of(path: &str) -> Option<Rank> {
    let name = path.rsplit('/').next()?;
    match name.strip_prefix("__") {
        Some(rest) => decimal(rest.split_once('_')?.0),
        None => ShardName::parse(name).map(|name| name.rank),
    }
}

fn metadata_rank(name: &str) -> Option<Rank> {
    decimal(name.strip_prefix("__")?.strip_suffix(METADATA_FILE)?)
}

impl Index {
    pub(super) fn load(folder: &Folder) -> Result<Self> {
        let (metadata, variant) = if folder.has_file(METADATA_FILE) {
            let parse = || Metadata::parse(&folder.location.join(METADATA_FILE).open()?);
            let metadata = recent::or_parse(folder, |name| name == METADATA_FILE, parse)?;
            let variant = match metadata.flat_params {
                Some(_) => Variant::ByteCheckpoint,
                None if megatron::wrote(folder, &metadata)? => Variant::Megatron,
                None => Variant::Torch,
            };
            (metadata, variant)
        } else if folder.files().any(|name| metadata_rank(name).is_some()) {
            let metadata = recent::or_parse(folder, is_dcp_file, || join_ranks(folder))?;
            (metadata, Variant::PerRankMetadata)
        } else if folder.files().any(|name| ShardName::parse(name).is_some()) {
            (hf_shards::metadata(folder)?, Variant::HuggingFaceShards)
        } else {
            return Err(no_metadata(folder, megatron::backend(folder)?));
        };
        for (name, _) in &metadata.files {
            folder.location.inside(name)?;
        }
        let files = DataFiles::new(&folder.location, &metadata);
        Ok(Self {
            world_size: world_size(folder, &metadata),
            metadata,
            files: Arc::new(files),
            variant,
        })
    }
}

/// The ranks up to the last that the metadata names, and those after it that left only empty files, as the replicas of
/// HSDP may. Files with something in them that the metadata does not name are of an earlier save.
fn world_size(folder: &Folder, metadata: &Metadata) -> Option<Rank> {
    let mut is_idle: HashMap<Rank, bool> = HashMap::new();
    for entry in &folder.entries {
        if let Some(rank) = rank_of(&entry.name) {
            *is_idle.entry(rank).or_insert(true) &= entry.stat.len == 0;
        }
    }
    let named = metadata
        .files
        .iter()
        .filter_map(|(name, _)| rank_of(name))
        .max()?
        .checked_add(1)?;
    (named..Rank::MAX).find(|rank| is_idle.get(rank) != Some(&true))
}

fn no_metadata(folder: &Folder, backend: Option<String>) -> Error {
    match backend.filter(|backend| backend != megatron::BACKEND) {
        Some(backend) => Error::unsupported(format!(
            "{} is in Megatron's {backend} format; load it in Megatron and save it with --ckpt-format torch_dist",
            folder.location
        )),
        None => Error::incomplete(format!(
            "{} is missing: the save is unfinished, or was copied without its hidden files",
            folder.location.join(METADATA_FILE)
        )),
    }
}

/// The union of every `__R.metadata`, each of which lists only its own rank's chunks.
fn join_ranks(folder: &Folder) -> Result<Metadata> {
    let mut files: Vec<_> = folder
        .files()
        .filter_map(|name| Some((metadata_rank(name)?, name)))
        .collect();
    files.sort_unstable();
    let ranks: Vec<Rank> = files.iter().map(|(rank, _)| *rank).collect();
    // A rank writes its data first, so data files also show the ranks that did not finish.
    let last = folder
        .files()
        .filter_map(rank_of)
        .chain(ranks.last().copied())
        .max()
        .unwrap_or(0);
    let file_of = |rank| folder.location.join(format!("__{rank}{METADATA_FILE}"));
    if let Some(missing) = missing_ranks(&ranks, last.saturating_add(1), file_of) {
        return Err(missing);
    }
    let mut union = Union::default();
    for batch in files.chunks(BATCH) {
        let parsed = in_parallel(batch, |(_, name)| {
            Metadata::parse(&folder.location.join(name).open()?)
        });
        for (metadata, (_, name)) in parsed.into_iter().zip(batch) {
            union
                .add(metadata?)
                .map_err(|error| error.within(folder.location.join(name)))?;
        }
    }
    Ok(union.metadata)
}

#[derive(Default)]
struct Union {
    metadata: Metadata,
    numbers: HashMap<String, usize>,
}

impl Union {
    fn add(&mut self, rank: Metadata) -> Result<()> {
        let first_file = self.metadata.files.len();
        self.metadata.files.extend(rank.files);
        self.metadata.has_paths |= rank.has_paths;
        for mut item in rank.items {
            item.shift_files(first_file);
            match self.numbers.get(&item.fqn) {
                Some(&number) => extend(&mut self.metadata.items[number].content, item)?,
                None => {
                    self.numbers
                        .insert(item.fqn.clone(), self.metadata.items.len());
                    self.metadata.items.push(item);
                }
            }
        }
        Ok(())
    }
}

fn extend(known: &mut Content, item: Item) -> Result<()> {
    let differs = || {
        Error::mismatch(format!(
            "its {} has another type or shape than the earlier ranks'",
            item.fqn
        ))
    };
    match (&mut *known, item.content) {
        (Content::Tensor(all), Content::Tensor(more))
            if (all.dtype, &all.shape) == (more.dtype, &more.shape) =>
        {
            Arc::make_mut(&mut all.chunks).extend(more.chunks.iter());
        }
        (Content::Tensor(all), Content::Tensor(_)) => {
            *known = Content::Refused(all.dtype, all.shape.clone(), differs().into());
        }
        (Content::Bytes(all), Content::Bytes(more)) => all.extend(more),
        (Content::Refused(..), _) => {}
        (_, refused @ Content::Refused(..)) => *known = refused,
        _ => return Err(differs()),
    }
    Ok(())
}
