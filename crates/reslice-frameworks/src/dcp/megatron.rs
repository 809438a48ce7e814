//! What Megatron-core's `torch_dist` adds to DCP.

use std::collections::HashMap;

use reslice_core::{Error, Optional, Result, Tensor, Value, element_count};
use reslice_discovery::Folder;
use reslice_torch_zip::shape_of;

use super::metadata::Metadata;
use crate::common::dcp_folder::SHAPE_FIELD;
use crate::common::distributed::pickled::{Budget, field};
use crate::common::support::{decimal, read_json};

pub(super) const BACKEND: &str = "torch_dist";
pub(super) const CONFIG_FILE: &str = "metadata.json";
/// All of the state dict that is not sharded.
pub(super) const COMMON_FILE: &str = "common.pt";
/// The bytes item that holds the same in newer releases, in a list of one.
pub(super) const COMMON_ITEM: &str = "common_state/shard_0_1";

/// The backend that the folder's `metadata.json` names, if that is Megatron's file.
pub(super) fn backend(folder: &Folder) -> Result<Option<String>> {
    if !folder.has_file(CONFIG_FILE) {
        return Ok(None);
    }
    let config: Option<serde_json::Value> =
        read_json(&folder.location.join(CONFIG_FILE)).optional()?;
    Ok(config.and_then(|config| Some(config.get("sharded_backend")?.as_str()?.into())))
}

/// `metadata.json` is written last and is easily lost, so other signs count too.
pub(super) fn wrote(folder: &Folder, metadata: &Metadata) -> Result<bool> {
    let has_common =
        folder.has_file(COMMON_FILE) || metadata.items.iter().any(|item| item.fqn == COMMON_ITEM);
    if !metadata.has_paths && (metadata.has_megatron_fields || has_common) {
        return Ok(true);
    }
    Ok(backend(folder)?.as_deref() == Some(BACKEND))
}

/// What follows `optimizer.` or `chained_N.optimizer.` in an optimizer's key.
pub(super) fn within_optimizer(fqn: &str) -> Option<&str> {
    let unchained = || {
        let (number, rest) = fqn.strip_prefix("chained_")?.split_once('.')?;
        decimal::<u64>(number).map(|_| rest)
    };
    unchained().unwrap_or(fqn).strip_prefix("optimizer.")
}

pub(super) fn unflattened_shapes(
    root: &Value,
    budget: &mut Budget,
) -> Result<HashMap<String, Vec<u64>>> {
    let mut shapes = HashMap::new();
    for (fqn, facts) in field(root, "mcore_data")
        .and_then(|table| table.entries())
        .unwrap_or_default()
    {
        budget.spend(facts.entry_count().unwrap_or(0) * size_of::<Value>())?;
        if let (Some(fqn), Some(shape)) = (
            fqn.as_str(),
            facts.get(SHAPE_FIELD).as_ref().and_then(shape_of),
        ) {
            shapes.insert(budget.text(fqn)?, shape);
        }
    }
    Ok(shapes)
}

/// A tensor cut in a grid of equal blocks, each of which is stored flat.
///
/// `[2, 3, 10]` in a grid of `[2, 1, 2]` has blocks of `[1, 3, 5]`, and is stored as `[2, 1, 2, 15]`.
#[derive(Clone)]
pub(super) struct Flattening {
    grid: Vec<u64>,
    block: Vec<u64>,
}

impl Flattening {
    pub(super) fn new(stored: &[u64], whole: &[u64]) -> Result<Self> {
        let grid = &stored[..stored.len().saturating_sub(1)];
        let block =
            |(&len, &count): (&u64, &u64)| (len.checked_rem(count)? == 0).then(|| len / count);
        match whole.iter().zip(grid).map(block).collect() {
            Some(block) if grid.len() == whole.len() && element_count(whole).is_some() => {
                Ok(Self {
                    grid: grid.into(),
                    block,
                })
            }
            _ => Err(Error::mismatch(format!(
                "{stored:?} is no grid of flattened blocks of {whole:?}"
            ))),
        }
    }

    fn whole_shape(&self) -> Vec<u64> {
        self.grid
            .iter()
            .zip(&self.block)
            .map(|(count, len)| count * len)
            .collect()
    }

    pub(super) fn undo(&self, stored: &Tensor) -> Result<Tensor> {
        let ndim = self.grid.len();
        let paired = (0..ndim).flat_map(|dim| [dim, ndim + dim]).collect();
        stored
            .reshape([&self.grid[..], &self.block].concat())?
            .permute(paired)?
            .reshape(self.whole_shape())
    }

    pub(super) fn redo(&self, whole: &Tensor) -> Result<Tensor> {
        if whole.shape() != self.whole_shape() {
            return Err(Error::unsupported(
                "Megatron stores it in flattened blocks, so its shape must stay",
            ));
        }
        let ndim = self.grid.len();
        let paired = self
            .grid
            .iter()
            .zip(&self.block)
            .flat_map(|(&count, &len)| [count, len])
            .collect();
        let grid_first = (0..2)
            .flat_map(|half| (0..ndim).map(move |dim| 2 * dim + half))
            .collect();
        let stored = self
            .grid
            .iter()
            .copied()
            .chain([self.block.iter().product()])
            .collect();
        whole.reshape(paired)?.permute(grid_first)?.reshape(stored)
    }
}
