//! The folder and the key that each entry is written under.

use std::collections::HashSet;

use reslice_core::{Checkpoint, Entry, Key, Result, Role, Value};

use super::folder::{Contents, KeyedTensor};
use crate::dcp::blueprint::{Blueprint, BytesItem, FolderKeys, Payload};
use crate::dcp::flatten::bytes_items;
use crate::dcp::names::{join, optimizer_depth};
use crate::dcp::pickled::Budget;

fn keys<'a>(outer: &[Key], inner: impl IntoIterator<Item = &'a str>) -> Vec<Key> {
    outer
        .iter()
        .cloned()
        .chain(inner.into_iter().map(|key| Key::Name(key.into())))
        .collect()
}

/// The parameter and key in the name of optimizer state, unless a rename has parted the name from them.
///
/// The state of the weight `model.P` is called `optimizer.P.K`.
fn named_state(entry: &Entry) -> Option<(&str, &str)> {
    let Role::State { of, key } = &entry.role else {
        return None;
    };
    let parameter = entry
        .name
        .strip_prefix("optimizer.")?
        .strip_suffix(key)?
        .strip_suffix('.')?;
    let wrapper = of.strip_suffix(parameter)?;
    (wrapper.is_empty() || wrapper.ends_with('.')).then_some((parameter, key))
}

/// For any source: the model under `wrap`, and the optimizer beside it as `get_state_dict` arranges it.
pub(super) fn wrapped(checkpoint: &Checkpoint, wrap: &[String]) -> Result<Contents> {
    let model = keys(&[], wrap.iter().map(String::as_str));
    let outer = &model[..model.len().saturating_sub(1)];
    let optimizer = keys(outer, ["optimizer"]);
    let mut contents = Contents::default();
    for entry in &checkpoint.entries {
        // `wrap` takes the place of the keys that the source nests the model under.
        let name = if wrap.is_empty() {
            entry.flat_name()
        } else {
            entry.name.as_str().into()
        };
        // Where the name spells out the source's nesting, that is kept. torch makes a dict's keys strings.
        let nested = entry
            .path
            .as_deref()
            .filter(|path| join(path) == name)
            .unwrap_or_default();
        let nested: Vec<String> = nested.iter().map(Key::to_string).collect();
        let under = |outer| match nested.as_slice() {
            [] => keys(outer, [&*name]),
            nested => keys(outer, nested.iter().map(String::as_str)),
        };
        let path = match named_state(entry) {
            Some((of, key)) => keys(&optimizer, ["state", of, key]),
            None if entry.role.is_model() => under(&model),
            None if !entry.role.is_optimizer() || optimizer_depth(&under(&[])).is_some() => {
                under(outer)
            }
            None => keys(&optimizer, [inside_optimizer(entry).as_str()]),
        };
        contents.tensors.push(KeyedTensor {
            fqn: join(&path),
            path,
            tensor: entry.tensor.clone(),
        });
    }
    if checkpoint
        .entries
        .iter()
        .any(|entry| entry.role.is_optimizer())
    {
        contents.items = param_groups(checkpoint, &optimizer)?;
    }
    Ok(contents)
}

/// The key, within the optimizer's state dict, of a tensor whose parameter is not known by name.
fn inside_optimizer(entry: &Entry) -> String {
    match entry.name.strip_prefix("optimizer.") {
        Some(rest) if rest.starts_with(|first: char| first.is_ascii_digit()) => {
            format!("state.{rest}")
        }
        rest => rest.unwrap_or(&entry.name).into(),
    }
}

/// The optimizer's groups, if they refer to the parameters as its state does: both by name, or both by number.
fn param_groups(checkpoint: &Checkpoint, optimizer: &[Key]) -> Result<Vec<BytesItem>> {
    let is_named = checkpoint
        .entries
        .iter()
        .any(|entry| named_state(entry).is_some());
    let fits = |group: &Value| {
        let params = group
            .get("params")
            .filter(|params| params.item_count().is_some());
        params.is_some_and(|params| {
            params
                .item(0)
                .is_none_or(|first| first.as_str().is_some() == is_named)
        })
    };
    let groups = checkpoint.extras.entry("param_groups");
    let Some(groups) =
        groups.filter(|groups| groups.items().is_some_and(|groups| groups.iter().all(fits)))
    else {
        return Ok(Vec::new());
    };
    let allowance = (checkpoint.entries.len() * size_of::<Entry>()) as u64;
    bytes_items(
        &keys(optimizer, ["param_groups"]),
        groups,
        &mut Budget::new("param_groups", allowance),
    )
}

/// A parameter with state that an edit has made, and that the optimizer's groups do not list.
pub(super) fn renamed_within_groups(checkpoint: &Checkpoint) -> Option<&str> {
    let groups = checkpoint
        .extras
        .entry("param_groups")
        .and_then(Value::items)
        .unwrap_or_default();
    let params: Vec<Value> = groups
        .iter()
        .filter_map(|group| group.get("params")?.items())
        .flatten()
        .collect();
    let mut listed: HashSet<&str> = params.iter().filter_map(Value::as_str).collect();
    if let Some(blueprint) = checkpoint.extras.native::<Blueprint>() {
        listed.extend(
            blueprint
                .optimizer
                .as_ref()
                .unwrap_or(&blueprint.main)
                .items
                .iter()
                .filter_map(flattened_group),
        );
    }
    let renamed = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.path.is_none())
        .filter_map(named_state);
    renamed
        .map(|(parameter, _)| parameter)
        .find(|parameter| !listed.is_empty() && !listed.contains(parameter))
}

/// With `flatten_optimizer_state_dict`, as in torchtitan, each parameter `P` has keys such as `param_groups.P.lr`.
fn flattened_group(item: &BytesItem) -> Option<&str> {
    let Some(Key::Name(key)) = item.path.last() else {
        return None;
    };
    Some(key.strip_prefix("param_groups.")?.rsplit_once('.')?.0)
}

/// For a DCP or FSDP source: each entry where it was.
pub(super) fn restored(checkpoint: &Checkpoint, blueprint: &Blueprint) -> Result<Vec<Contents>> {
    let without_tensors = |FolderKeys {
                               prefix,
                               is_megatron,
                               items,
                           }: &FolderKeys| Contents {
        prefix: prefix.clone(),
        is_megatron: *is_megatron,
        items: items.clone(),
        ..Contents::default()
    };
    let mut main = without_tensors(&blueprint.main);
    let mut optimizer = blueprint.optimizer.as_ref().map(without_tensors);
    if let Some(groups) = checkpoint.extras.entry("param_groups")
        && checkpoint.entries.iter().any(|entry| entry.path.is_none())
    {
        list_parameters_anew(&mut optimizer.as_mut().unwrap_or(&mut main).items, groups);
    }
    for entry in &checkpoint.entries {
        let path = entry
            .path
            .clone()
            .unwrap_or_else(|| renamed_path(entry, blueprint));
        let exception = blueprint
            .exceptions
            .get(&*entry.flat_name())
            .filter(|_| entry.path.is_some());
        let (is_apart, fqn) = exception
            .cloned()
            .unwrap_or_else(|| (entry.role.is_optimizer(), join(&path)));
        let folder = optimizer.as_mut().filter(|_| is_apart).unwrap_or(&mut main);
        let mut tensor = entry.tensor.clone();
        if let Some(flattening) = blueprint.flattenings.get(&fqn) {
            folder
                .unflattened_shapes
                .push((fqn.clone(), flattening.whole_shape()));
            tensor = flattening
                .redo(&tensor)
                .map_err(|error| error.in_tensor(&entry.name))?;
        }
        folder.tensors.push(KeyedTensor { fqn, path, tensor });
    }
    Ok([main]
        .into_iter()
        .chain(optimizer.filter(|it| !(it.tensors.is_empty() && it.items.is_empty())))
        .collect())
}

/// Replaces the stored lists of the first optimizer's parameters with those of `groups`, which follow renames.
fn list_parameters_anew(items: &mut [BytesItem], groups: &Value) {
    let mut first_optimizer = None;
    for BytesItem { path, payload, .. } in items {
        let keys: Vec<String> = path.iter().map(Key::to_string).collect();
        let Some(depth) = keys.iter().position(|key| key == "param_groups") else {
            continue;
        };
        if *first_optimizer.get_or_insert_with(|| keys[..depth].to_vec()) != keys[..depth] {
            continue;
        }
        let value = match &keys[depth + 1..] {
            // Before 2.4, torch stored all groups as one item.
            [] => Some(groups.clone()),
            [index, key] if key == "params" || key == "param_names" => index
                .parse()
                .ok()
                .and_then(|index| groups.item(index)?.get(key)),
            _ => None,
        };
        if let Some(value) = value {
            *payload = Payload::Value(value);
        }
    }
}

fn renamed_path(entry: &Entry, blueprint: &Blueprint) -> Vec<Key> {
    let name = entry.name.as_str();
    let optimizer = &blueprint.optimizer_wrapper;
    // An edit such as taking `model.` off the paths has moved the weight out from under the wrapper.
    let is_unwrapped = entry.prefix.is_none() && !blueprint.name_prefix().is_empty();
    match named_state(entry) {
        Some((of, key)) if blueprint.main.is_megatron => {
            keys(&[], [format!("optimizer.state.{key}.{of}").as_str()])
        }
        _ if blueprint.main.is_megatron => keys(&[], [name]),
        Some((of, key)) => keys(optimizer, ["state", of, key]),
        None if entry.role.is_optimizer() => keys(optimizer, [inside_optimizer(entry).as_str()]),
        None if entry.role.is_model() && !is_unwrapped => keys(&blueprint.model_wrapper, [name]),
        None => keys(&[], [name]),
    }
}
