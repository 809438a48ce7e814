//! What a DCP folder holds that is not a tensor: the step and the job's settings.

use reslice_conventions::lightning;
use reslice_conventions::megatron::{ARGS, VERSION};
use reslice_conventions::names::text;
use reslice_conventions::torch::PARAM_GROUPS;
use reslice_core::{DType, Location, Optional, Result, State, Value};
use reslice_discovery::Folder;
use reslice_torch_zip::Archive;

use super::data::{Expected, bytes_content};
use super::index::{Index, Variant};
use super::metadata::{Content, Item};
use super::names::Names;
use super::{megatron, run_config};
use crate::common::distributed::flatten::{self, AtPaths, by_first_key, nest};
use crate::common::distributed::run;
use crate::common::support::in_parallel;

/// The most bytes items that are opened for `Extras::entries`, and the most bytes in them all. `reshard` carries them
/// all, unread.
const ITEM_LIMIT: usize = 1024;
const BYTE_LIMIT: u64 = 8 << 20;

type Entries = Vec<(String, Value)>;

/// The step of a Lightning folder whose name does not give it, such as `last.ckpt`.
pub(super) fn unnamed_step(folder: &Folder) -> Result<Option<u64>> {
    if !folder.has_file(lightning::META_FILE) || folder.location.name().contains("step=") {
        return Ok(None);
    }
    let settings = load(&folder.location.join(lightning::META_FILE)).optional()?;
    Ok(settings.and_then(|settings| settings.get(lightning::STEP_KEY)?.as_u64()))
}

/// The entries of the dict that Megatron or Lightning saves beside the sharded keys.
pub(super) fn of_companion(folder: &Folder, index: &Index) -> Result<Entries> {
    let name = match index.variant {
        Variant::Megatron => megatron::COMMON_FILE,
        _ => lightning::META_FILE,
    };
    let items = &index.metadata.items;
    let dict = if folder.has_file(name) {
        load(&folder.location.join(name))?
    } else if let Some(item) = items.iter().find(|item| item.fqn == megatron::COMMON_ITEM) {
        open(index, item)?.item(0).unwrap_or_default()
    } else {
        return Ok(Vec::new());
    };
    let named = |(key, value): (Value, Value)| Some((key.as_str()?.into(), value));
    Ok(dict
        .entries()
        .unwrap_or_default()
        .into_iter()
        .filter_map(named)
        .collect())
}

/// Megatron's `args`, where no companion has them: from Megatron-Bridge's file, or from an `fsdp_dtensor` save.
pub(super) fn megatron_args(folder: &Folder, index: &Index, state: State) -> Result<Option<Value>> {
    let item = |key: &str| index.metadata.items.iter().find(|item| item.fqn == key);
    match (item(ARGS), item(VERSION)) {
        (Some(args), Some(_)) if state == State::Model => open(index, args).map(Some),
        // With more than the model, they are among the bytes items.
        (Some(_), _) => Ok(None),
        _ if folder.has_file(run_config::FILE) => {
            run_config::read_args(&folder.location.join(run_config::FILE))
        }
        _ => Ok(None),
    }
}

/// The bytes items outside the model, nested again, with the first optimizer's groups under `param_groups`.
///
/// A top-level key is left out whole if it has too many items, or one that is damaged.
pub(super) fn of_bytes_items(index: &Index, names: &Names) -> Result<Entries> {
    let mut entries = Vec::new();
    if index.variant == Variant::Megatron {
        return Ok(entries);
    }
    let mut items_left = ITEM_LIMIT;
    let mut bytes_left = BYTE_LIMIT;
    for (key, leaves) in by_first_key(items_outside_model(index, names)) {
        let places = leaves.iter().filter_map(|(_, item)| item.places().next());
        let bytes = places
            .map(|place| place.length)
            .fold(0, u64::saturating_add);
        if leaves.len() > items_left || bytes > bytes_left {
            continue;
        }
        items_left -= leaves.len();
        bytes_left -= bytes;
        let opened = in_parallel(&leaves, |(_, item)| open(index, item).optional());
        if let Some(values) = opened.into_iter().collect::<Result<Option<Vec<_>>>>()? {
            let paths = leaves.iter().map(|(path, _)| *path);
            entries.push((key.to_string(), nest(paths.zip(values).collect())));
        }
    }
    Ok(entries)
}

fn items_outside_model<'a>(index: &'a Index, names: &Names) -> AtPaths<'a, &'a Item> {
    let mut first_optimizer = None;
    let mut leaves = Vec::new();
    for item in index.metadata.items.iter().filter(|item| !item.is_tensor()) {
        let path = item.path.as_slice();
        let Some(depth) = names.optimizer_depth(path) else {
            if path.len() == 1 || !names.label(&item.fqn, path).1.is_model() {
                leaves.push((path, item));
            }
            continue;
        };
        let (outer, inner) = path.split_at(depth);
        if text(&inner[0]) == PARAM_GROUPS {
            first_optimizer = first_optimizer.or(Some(outer));
            if first_optimizer == Some(outer) {
                leaves.push((inner, item));
            }
        }
    }
    leaves
}

/// The step that a folder records under one of the usual keys, outside the model and the optimizer.
pub(super) fn step_item(index: &Index, names: &Names) -> Result<Option<u64>> {
    let is_step = |item: &&Item| {
        // A tensor at the top level is taken for a weight.
        let is_weight = item.is_tensor() && item.path.len() == 1;
        !is_weight && run::is_step_path(&item.path, names.wrapper())
    };
    let Some(item) = index.metadata.items.iter().find(is_step) else {
        return Ok(None);
    };
    let Content::Tensor(tensor) = &item.content else {
        return Ok(open(index, item).optional()?.and_then(|step| step.as_u64()));
    };
    let (DType::I32 | DType::I64, [], Some((region, place))) = (
        tensor.dtype,
        tensor.shape.as_slice(),
        &tensor.chunks.iter().next(),
    ) else {
        return Ok(None);
    };
    let expected = Expected {
        fqn: &item.fqn,
        dtype: tensor.dtype,
        region,
    };
    match index.files.chunk(place, expected).optional()? {
        Some(scalar) => reslice_exec::read_count(&scalar),
        None => Ok(None),
    }
}

fn load(file: &Location) -> Result<Value> {
    Ok(Archive::open(file.open()?)?.root())
}

fn open(index: &Index, item: &Item) -> Result<Value> {
    match &item.content {
        Content::Bytes(copies) if !copies.is_empty() => {
            flatten::load(&bytes_content(&index.files, copies))
        }
        _ => Ok(Value::none()),
    }
}
