//! A template's pickled dicts, with new values in the places of the old.

use std::collections::HashSet;

use reslice_conventions::names::join;
use reslice_conventions::part_under_key;
use reslice_conventions::torch::{self, PARAM_GROUPS, PARAMS, STATE};
use reslice_core::{Error, Key, LossKind, Notes, Optimizer, Result, Value};
use reslice_handover::Handover;
use reslice_torch_zip::{named_tensors, tensor_value};

use crate::common::distributed::flatten::{AtPaths, by_first_key, extended};

/// How deep among a job's own dicts its plain values are looked for.
const DEPTH_LIMIT: usize = 8;

type Leaves = Vec<(Vec<Key>, Value)>;

/// The dict of a job that saves all of its state in one file.
pub(crate) fn with_new_state(root: &Value, handover: &Handover, notes: &Notes) -> Result<Value> {
    let mut leaves = tensors(handover, &[]);
    let state_dicts = torch::find_state_dicts(root);
    for ((path, state_dict), optimizer) in state_dicts
        .iter()
        .zip(&handover.checkpoint.extras.training.optimizers)
    {
        leaves.extend(plain_values(path, state_dict, optimizer));
    }
    // The model and the optimizers are done. Other dicts may have plain values beside their tensors.
    let models = handover
        .checkpoint
        .entries
        .iter()
        .filter(|it| it.role.is_model());
    let mut done: HashSet<&[Key]> = models
        .filter_map(|it| Some(it.path.as_ref()?.split_last()?.1))
        .collect();
    done.extend(state_dicts.iter().map(|(path, _)| path.as_slice()));
    let mut pending = children(root, &[]);
    while let Some((path, old)) = pending.pop() {
        let is_scheduler =
            matches!(&path[..], [Key::Name(key)] if part_under_key(key) == LossKind::Scheduler);
        let has_tensors = !named_tensors(&Value::list([old.clone()]))?.is_empty();
        if is_scheduler || !has_tensors {
            leaves.retain(|(other, _)| !other.starts_with(&path));
            leaves.push((path.clone(), handover.value(&path, &old, notes)?));
        } else if !done.contains(path.as_slice()) && path.len() < DEPTH_LIMIT {
            pending.extend(children(&old, &path));
        }
    }
    Ok(with_leaves(root, &leaves))
}

/// The values of `dict`, which lies at `path`, with their own paths. The last comes first.
fn children(dict: &Value, path: &[Key]) -> Leaves {
    let entries = torch::named_entries(dict).into_iter().rev();
    entries
        .map(|(key, value)| (extended(path, [key.as_str()]), value))
        .collect()
}

/// The state dict of the template's one optimizer, whose tensors were read from under the keys `outer`.
pub(crate) fn with_new_optimizer(
    state_dict: &Value,
    outer: &[Key],
    handover: &Handover,
) -> Result<Value> {
    let mut leaves = tensors(handover, outer);
    let replaced: HashSet<_> = leaves.iter().map(|(path, _)| path).collect();
    if let Some(left) = named_tensors(state_dict)?
        .iter()
        .find(|it| !replaced.contains(&it.path))
    {
        return Err(Error::mismatch(format!(
            "the source has no value for {} of the template's optimizer",
            join(&left.path)
        )));
    }
    for optimizer in handover
        .checkpoint
        .extras
        .training
        .optimizers
        .iter()
        .take(1)
    {
        leaves.extend(plain_values(&[], state_dict, optimizer));
    }
    Ok(with_leaves(state_dict, &leaves))
}

/// A dict of the job's own values, but for the keys that `is_skipped`.
pub(crate) fn with_new_values(
    dict: &Value,
    is_skipped: fn(&str) -> bool,
    handover: &Handover,
    notes: &Notes,
) -> Result<Value> {
    let mut new = dict.clone();
    for (key, old) in torch::named_entries(dict)
        .into_iter()
        .filter(|(key, _)| !is_skipped(key))
    {
        new = new.with_entry(
            &key,
            handover.value(&[Key::Name(key.clone())], &old, notes)?,
        );
    }
    Ok(new)
}

/// The new tensors that lie under `outer`, each with its path from there.
fn tensors(handover: &Handover, outer: &[Key]) -> Leaves {
    let mut leaves = Leaves::new();
    for entry in &handover.checkpoint.entries {
        let path = entry
            .path
            .clone()
            .unwrap_or_else(|| extended(&[], [entry.name.as_str()]));
        if let Some(inner) = path
            .strip_prefix(outer)
            .filter(|_| outer.is_empty() || entry.role.is_optimizer())
        {
            leaves.push((inner.to_vec(), tensor_value(entry.tensor.clone())));
        }
    }
    leaves
}

/// The groups' settings and the state that is no tensor, for the optimizer's `state_dict` at `path`.
pub(crate) fn plain_values(path: &[Key], state_dict: &Value, optimizer: &Optimizer) -> Leaves {
    let saved_groups = state_dict
        .get(PARAM_GROUPS)
        .and_then(|groups| groups.items())
        .unwrap_or_default();
    let mut leaves = Leaves::new();
    let mut groups = Vec::new();
    for (saved, group) in saved_groups.iter().zip(&optimizer.groups) {
        let ids = saved.get(PARAMS).unwrap_or_default();
        for (id, member) in ids.items().unwrap_or_default().iter().zip(&group.members) {
            for (key, value) in &member.plain_state {
                let inner = [Key::Name(STATE.into()), key_of(id), Key::Name(key.clone())];
                leaves.push(([path, &inner].concat(), value.clone()));
            }
        }
        groups.push(torch::write_group(group, ids));
    }
    leaves.push((extended(path, [PARAM_GROUPS]), Value::list(groups)));
    leaves
}

fn key_of(key: &Value) -> Key {
    match key.as_i64() {
        Some(index) => Key::Index(index),
        None => Key::Name(key.as_str().unwrap_or_default().into()),
    }
}

/// `root` with each of `leaves` at its path.
pub(crate) fn with_leaves(root: &Value, leaves: &Leaves) -> Value {
    replaced(
        root,
        leaves
            .iter()
            .map(|(path, value)| (path.as_slice(), value.clone()))
            .collect(),
    )
}

/// `value` with each of `leaves` at its path. Its dicts keep their classes, and the attributes that torch gives them.
fn replaced(value: &Value, leaves: AtPaths<'_, Value>) -> Value {
    if let Some((_, new)) = leaves.iter().find(|(path, _)| path.is_empty()) {
        return new.clone();
    }
    let mut by_key: std::collections::HashMap<_, _> = by_first_key(leaves).into_iter().collect();
    let mut child = |key: Key, old: Value| match by_key.remove(&key) {
        Some(leaves) => replaced(&old, leaves),
        None => old,
    };
    if let Some(entries) = value.entries() {
        return value.with_entries(
            entries
                .into_iter()
                .map(|(key, old)| (key.clone(), child(key_of(&key), old))),
        );
    }
    let items = (0..)
        .zip(value.items().unwrap_or_default())
        .map(|(index, old)| child(Key::Index(index), old));
    match value.kind() {
        reslice_pickle::Kind::Tuple => Value::tuple(items),
        _ => Value::list(items),
    }
}
