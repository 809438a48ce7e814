//! What a save holds that is not a tensor: the step, the optimizer's groups, the job's settings.

use std::collections::HashMap;

use reslice_core::{DType, Extras, Key, Location, Result, Value};
use reslice_discovery::Folder;
use reslice_torch_zip::Archive;

use super::data::Expected;
use super::index::{Index, Variant};
use super::megatron;
use super::metadata::{Chunked, Content, Item};
use super::names::{Names, text};
use crate::common::support::{in_parallel, read_json};

/// All of Lightning's checkpoint but the model and the optimizers.
pub(super) const LIGHTNING_FILE: &str = "meta.pt";
/// The most bytes items that are opened, and the most bytes in them all. `reshard` carries them all, unread.
const ITEM_LIMITS: (usize, u64) = (1024, 8 << 20);
const STEP_KEYS: [&str; 3] = ["global_step", "iteration", "step"];
/// Keys of dicts that hold a job's progress: torchtitan's, and the usual names in other jobs.
const STEP_HOLDERS: [&str; 4] = ["train_state", "trainer", "app", "state"];

type Entries = Vec<(String, Value)>;

/// The step of a Lightning folder whose name does not give it, such as `last.ckpt`.
pub(super) fn unnamed_step(folder: &Folder) -> Option<u64> {
    let is_unnamed = folder.has_file(LIGHTNING_FILE) && !folder.location.name().contains("step=");
    is_unnamed
        .then(|| load(&folder.location.join(LIGHTNING_FILE)).ok())??
        .get("global_step")?
        .as_u64()
}

/// The entries of the dict that Megatron or Lightning saves beside the sharded keys.
pub(super) fn of_companion(folder: &Folder, index: &Index) -> Result<Entries> {
    let name = if index.variant == Variant::Megatron {
        megatron::COMMON_FILE
    } else {
        LIGHTNING_FILE
    };
    let dict = if folder.has_file(name) {
        load(&folder.location.join(name))?
    } else {
        let embedded = index
            .metadata
            .items
            .iter()
            .find(|item| item.fqn == megatron::COMMON_ITEM);
        let list = embedded.map(|item| open(index, item)).transpose()?;
        list.and_then(|list| list.item(0)).unwrap_or_default()
    };
    let named = |(key, value): (Value, Value)| Some((key.as_str()?.into(), value));
    Ok(dict
        .entries()
        .unwrap_or_default()
        .into_iter()
        .filter_map(named)
        .collect())
}

/// The bytes items outside the model, nested again, with the first optimizer's groups under `param_groups`.
///
/// A top-level key is left out whole if it has too many items, or one that cannot be read.
pub(super) fn of_bytes_items(index: &Index, names: &Names) -> Entries {
    if index.variant == Variant::Megatron {
        return Vec::new();
    }
    let mut first_optimizer = None;
    let mut leaves = Vec::new();
    for item in index.metadata.items.iter().filter(|item| !item.is_tensor()) {
        let path = &item.path[..];
        match names
            .optimizer_depth(path)
            .map(|depth| path.split_at(depth))
        {
            Some((outer, inner)) if text(&inner[0]) == "param_groups" => {
                leaves.extend(
                    (*first_optimizer.get_or_insert(outer) == outer).then_some((inner, item)),
                );
            }
            None if path.len() == 1 || !names.label(&item.fqn, path).1.is_model() => {
                leaves.push((path, item))
            }
            _ => {}
        }
    }
    let (mut entries, mut spent) = (Vec::new(), (0, 0));
    for (key, leaves) in by_first_key(leaves) {
        let bytes = leaves
            .iter()
            .filter_map(|(_, item)| item.places().next())
            .map(|place| place.length);
        let total = (
            spent.0 + leaves.len(),
            bytes.fold(spent.1, u64::saturating_add),
        );
        if total.0 <= ITEM_LIMITS.0 && total.1 <= ITEM_LIMITS.1 {
            spent = total;
            let opened = in_parallel(&leaves, |(path, item)| {
                Some((*path, open(index, item).ok()?))
            });
            entries.extend(
                opened
                    .into_iter()
                    .collect::<Option<_>>()
                    .map(|leaves| (key.to_string(), nest(leaves))),
            );
        }
    }
    entries
}

/// The step that a folder records under one of the usual keys, outside the model and the optimizer.
pub(super) fn step_item(index: &Index) -> Option<u64> {
    let is_step = |item: &&Item| match item.path.as_slice() {
        [only] => !item.is_tensor() && STEP_KEYS.contains(&text(only)),
        [outer, last] => STEP_HOLDERS.contains(&text(outer)) && STEP_KEYS.contains(&text(last)),
        _ => false,
    };
    let item = index.metadata.items.iter().find(is_step)?;
    let Content::Tensor(Chunked {
        dtype: dtype @ (DType::I32 | DType::I64),
        shape,
        chunks,
    }) = &item.content
    else {
        return open(index, item).ok()?.as_u64();
    };
    let (region, place) = chunks.first().filter(|_| shape.is_empty())?;
    let scalar = index
        .files
        .chunk(
            place,
            Expected {
                fqn: &item.fqn,
                dtype: *dtype,
                region,
            },
        )
        .ok()?;
    Value::big_int(&reslice_exec::read_checked(&scalar).ok()?).as_u64()
}

/// The step in the job's settings, or in the Hugging Face Trainer's side file.
pub(super) fn step_in(extras: &Extras) -> Option<u64> {
    let trainer_state = || {
        let file = extras
            .side_files
            .iter()
            .find(|file| file.path == crate::hf::TRAINER_STATE)?;
        read_json::<serde_json::Value>(&file.location)
            .ok()?
            .get("global_step")?
            .as_u64()
    };
    STEP_KEYS
        .iter()
        .find_map(|key| extras.entry(key)?.as_u64())
        .or_else(trainer_state)
}

fn load(file: &Location) -> Result<Value> {
    Ok(Archive::open(file.open()?)?.root())
}

fn open(index: &Index, item: &Item) -> Result<Value> {
    match &item.content {
        Content::Bytes(copies) if !copies.is_empty() => {
            Ok(Archive::open(index.files.bytes_item(&copies[0])?)?.root())
        }
        _ => Ok(Value::none()),
    }
}

type Leaves<'a, T> = Vec<(&'a [Key], T)>;

/// Groups the leaves in the order of their first appearance, and takes the first key off each path.
fn by_first_key<T>(leaves: Leaves<'_, T>) -> Vec<(&Key, Leaves<'_, T>)> {
    let (mut groups, mut numbers) = (Vec::new(), HashMap::new());
    for (path, leaf) in leaves {
        let Some((key, rest)) = path.split_first() else {
            continue;
        };
        let number = *numbers.entry(key).or_insert(groups.len());
        if number == groups.len() {
            groups.push((key, Vec::new()));
        }
        groups[number].1.push((rest, leaf));
    }
    groups
}

/// The dicts and lists that were flattened to these leaves.
fn nest(leaves: Leaves<'_, Value>) -> Value {
    if let [([], only)] = leaves.as_slice() {
        return only.clone();
    }
    let groups = by_first_key(leaves);
    let is_list = groups
        .iter()
        .zip(0..)
        .all(|((key, _), index)| **key == Key::Index(index));
    let children = groups
        .into_iter()
        .map(|(key, leaves)| (key.to_string(), nest(leaves)));
    if is_list {
        Value::list(children.map(|(_, child)| child))
    } else {
        Value::dict(children)
    }
}
