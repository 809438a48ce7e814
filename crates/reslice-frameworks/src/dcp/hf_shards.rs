//! What `HuggingFaceStorageWriter(save_distributed=True)` leaves: each rank's chunks in safetensors files.
//!
//! Nothing records the whole shapes or the number of ranks, so a tensor ends where its last chunk does.

use std::collections::BTreeMap;
use std::sync::Arc;

use reslice_core::{Error, Key, Rank, Region, Result};
use reslice_discovery::Folder;

use super::data::Blob;
use super::metadata::{Chunked, Content, Encoding, Item, Metadata, Place};
use crate::common::support::{decimal, in_parallel};

/// `shard-SSSSS-model-IIIII-of-NNNNN.safetensors`.
pub(super) struct ShardName {
    /// S counts from 1.
    pub(super) rank: Rank,
    pub(super) number: u32,
    pub(super) count: u32,
}

impl std::fmt::Display for ShardName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let shard = u64::from(self.rank) + 1;
        write!(
            f,
            "shard-{shard:05}-model-{:05}-of-{:05}.safetensors",
            self.number, self.count
        )
    }
}

impl ShardName {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (shard, rest) = name
            .strip_prefix("shard-")?
            .strip_suffix(".safetensors")?
            .split_once("-model-")?;
        let (number, count) = rest.split_once("-of-")?;
        Some(Self {
            rank: decimal::<Rank>(shard)?.saturating_sub(1),
            number: decimal(number)?,
            count: decimal(count)?,
        })
    }
}

fn shard_files(folder: &Folder) -> Vec<(&str, ShardName)> {
    folder
        .files()
        .filter_map(|name| Some((name, ShardName::parse(name)?)))
        .collect()
}

/// The metadata that the files' headers amount to.
pub(super) fn metadata(folder: &Folder) -> Result<Metadata> {
    let files = shard_files(folder);
    if let Some([(a, _), (b, _)]) = files
        .array_windows()
        .find(|[(_, a), (_, b)]| a.count != b.count)
    {
        return Err(Error::mismatch(format!(
            "{}: {a} and {b} are of different saves; remove the stale ones",
            folder.location
        )));
    }
    let blobs = in_parallel(&files, |(name, _)| {
        Blob::open(folder.location.join(name).open()?)
    });
    let mut tensors: BTreeMap<String, Chunked> = BTreeMap::new();
    for (file, (blob, (name, _))) in blobs.into_iter().zip(&files).enumerate() {
        for (fqn, (chunk, start)) in blob?.0 {
            let damaged = |what: &str| {
                Error::damaged(
                    folder.location.join(name),
                    format!("the tensor {fqn} {what}"),
                )
            };
            let start = start.filter(|start| start.len() == chunk.ndim());
            let start =
                start.ok_or_else(|| damaged("has no saved_offsets in DCP_SHARDING_INFO"))?;
            let new = || Chunked {
                dtype: chunk.dtype(),
                shape: vec![0; chunk.ndim()],
                chunks: Arc::default(),
            };
            let whole = tensors.entry(fqn.clone()).or_insert_with(new);
            if (whole.dtype, whole.shape.len()) != (chunk.dtype(), chunk.ndim()) {
                return Err(damaged(
                    "has another dtype or number of dimensions than in an earlier file",
                ));
            }
            let region = Region::at(&start, chunk.shape());
            for (len, range) in whole.shape.iter_mut().zip(region.iter()) {
                *len = range.end.max(*len);
            }
            if !region.is_void() {
                let place = Place {
                    file,
                    offset: 0,
                    length: chunk.byte_len(),
                    encoding: Encoding::Plain,
                };
                Arc::make_mut(&mut whole.chunks).push(&region, &place);
            }
        }
    }
    let item = |(fqn, tensor): (String, _)| Item {
        path: vec![Key::Name(fqn.clone())],
        fqn,
        content: Content::Tensor(tensor),
    };
    Ok(Metadata {
        items: tensors.into_iter().map(item).collect(),
        files: files
            .iter()
            .map(|(name, _)| (name.to_string(), 0))
            .collect(),
        ..Metadata::default()
    })
}

/// What the user must know where nothing shows whether the highest ranks are there.
pub(super) fn shape_warning(folder: &Folder) -> String {
    let ranks = shard_files(folder)
        .iter()
        .map(|(_, name)| u64::from(name.rank) + 1)
        .max()
        .unwrap_or_default();
    format!(
        "{} does not record whole shapes, and no config.json beside it confirms them: if the job had more than \
         {ranks} ranks, files are missing and tensors are too small",
        folder.location
    )
}
