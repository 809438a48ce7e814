//! `metadata.json` (`save_metadata` in `checkpoint/metadata.py`, mindformers 2.1.0).

use std::collections::{BTreeMap, HashMap};

use reslice_conventions::decimal;
use reslice_conventions::mindformers::FileName;
use reslice_core::{Error, Location, Rank, Result};
use serde::Deserialize;

use crate::common::support::read_json;

/// Every tensor that the save lists. The default, with none, stands for a job of one rank.
#[derive(Default)]
pub(super) struct Metadata {
    pub(super) tensors: BTreeMap<String, Listed>,
}

#[derive(Deserialize)]
pub(super) struct Listed {
    pub(super) properties: Properties,
    pub(super) global_shape: Vec<u64>,
    /// `None` for a tensor that each of its ranks holds whole.
    pub(super) layout: Option<Layout>,
    /// By rank, ascending.
    #[serde(skip)]
    pub(super) holders: Vec<Holder>,
}

#[derive(Deserialize)]
pub(super) struct Properties {
    pub(super) dtype: String,
}

/// MindSpore's `Layout.to_dict`.
#[derive(Deserialize)]
pub(super) struct Layout {
    pub(super) device_matrix: Vec<u64>,
    /// For each dimension of the tensor, the axes of the matrix that cut it.
    pub(super) tensor_map: Vec<Axes>,
    /// The ranks that fill the matrix, in row-major order: those of one pipeline stage.
    pub(super) rank_list: Vec<Rank>,
}

/// Axes are numbered from the right, and -1 is none. Of several, the first is the outermost.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Axes {
    One(i64),
    Several(Vec<i64>),
}

/// A rank that saved a shard.
#[derive(Clone, Deserialize)]
pub(super) struct Holder {
    pub(super) file_name: String,
    pub(super) storage_rank: Rank,
    /// The shard's number in row-major order. MindFormers calls it `global_offset`, though it counts no elements.
    #[serde(skip)]
    pub(super) shard: u64,
}

#[derive(Deserialize)]
struct Saved {
    state_dict_metadata: BTreeMap<String, Listed>,
    storage_data: HashMap<String, Vec<Holder>>,
}

impl Metadata {
    pub(super) fn read(file: &Location) -> Result<Self> {
        let saved: Saved = read_json(file)?;
        let mut tensors = saved.state_dict_metadata;
        for (key, holders) in saved.storage_data {
            let Some((name, shard)) = parse_key(&key) else {
                let why = format!("{key} is not a tensor's name and the number of a shard");
                return Err(Error::damaged(file, why));
            };
            let Some(listed) = tensors.get_mut(name) else {
                continue;
            };
            for holder in holders {
                if FileName::parse(&holder.file_name).is_none() {
                    let why = format!("{:?} is not the name of a rank's file", holder.file_name);
                    return Err(Error::damaged(file, why));
                }
                listed.holders.push(Holder { shard, ..holder });
            }
        }
        for listed in tensors.values_mut() {
            let holders = &mut listed.holders;
            holders.sort_by_key(|holder| (holder.storage_rank, holder.shard));
        }
        Ok(Self { tensors })
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.tensors.values().flat_map(|listed| &listed.holders)
    }

    pub(super) fn world_size(&self) -> Rank {
        let layouts = self.tensors.values().filter_map(|it| it.layout.as_ref());
        let in_layouts = layouts.flat_map(|layout| &layout.rank_list).copied();
        let writers = self.holders().map(|holder| holder.storage_rank);
        let last = in_layouts.chain(writers).max().unwrap_or(0);
        last.saturating_add(1)
    }
}

/// A key is Python's text for a tuple: `('embedding.weight', (3,))`.
fn parse_key(key: &str) -> Option<(&str, u64)> {
    let (quoted, shard) = key.strip_prefix('(')?.rsplit_once(", (")?;
    let name = quoted.strip_prefix(['\'', '"'])?;
    let name = name.strip_suffix(['\'', '"'])?;
    Some((name, decimal(shard.strip_suffix(",))")?)?))
}
