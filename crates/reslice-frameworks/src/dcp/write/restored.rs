//! The keys for a DCP or FSDP source: each entry and value where the job had it.

use std::collections::HashMap;

use reslice_conventions::megatron::MASTER_KEY;
use reslice_conventions::names::join;
use reslice_core::{
    Checkpoint, Entry, Error, Key, KeyStyle, KeyedFolder, Nesting, OptimizerKeys, Result, Role,
    Setting, message,
};

use super::{key_within_optimizer, named_state, optimizer_refusal};
use crate::common::dcp_folder::{Contents, KeyedTensor};
use crate::common::distributed::flatten::extended;
use crate::common::distributed::optimizer;
use crate::dcp::megatron::Flattening;

/// The main folder, and the optimizer's if it has its own.
pub(super) fn folders(checkpoint: &Checkpoint, nesting: &Nesting) -> Result<Vec<Contents>> {
    let without_tensors = |folder: &KeyedFolder| Contents {
        prefix: folder.prefix.clone(),
        is_megatron: nesting.style == KeyStyle::Megatron,
        values: folder.values.clone(),
        ..Contents::default()
    };
    let mut main = without_tensors(&nesting.main_folder);
    let mut apart = nesting.optimizer_folder.as_ref().map(without_tensors);

    let with_groups = apart.as_mut().unwrap_or(&mut main);
    let mut optimizer_of = HashMap::new();
    for (optimizer, keys) in checkpoint
        .extras
        .training
        .optimizers
        .iter()
        .zip(&nesting.optimizers)
    {
        optimizer::update(&mut with_groups.values, optimizer, keys)?;
        let members = optimizer.groups.iter().flat_map(|group| &group.members);
        for name in members.filter_map(|member| member.name()) {
            optimizer_of.entry(name).or_insert(keys);
        }
    }
    check_groups_follow(checkpoint, nesting, with_groups, &optimizer_of)?;

    for entry in stored_entries(checkpoint, nesting)? {
        let mut exception = None;
        let path = match &entry.path {
            Some(path) => {
                exception = nesting.exceptions.get(&*entry.flat_name());
                path.clone()
            }
            None => renamed_path(entry, nesting, &optimizer_of),
        };
        let (fqn, is_apart) = match exception {
            Some(stored) => (stored.key.clone(), stored.is_in_optimizer_folder),
            None => (join(&path), entry.role.is_optimizer()),
        };
        let folder = match &mut apart {
            Some(folder) if is_apart => folder,
            _ => &mut main,
        };
        let mut tensor = entry.tensor.clone();
        if let Some((stored_shape, shape)) = nesting.flattened_shapes.get(&fqn) {
            folder.unflattened_shapes.push((fqn.clone(), shape.clone()));
            tensor = Flattening::new(stored_shape, shape)
                .and_then(|flattening| flattening.redo(&tensor))
                .map_err(|error| error.in_tensor(&entry.name))?;
        }
        folder.tensors.push(KeyedTensor { fqn, path, tensor });
    }

    let mut folders = vec![main];
    folders.extend(apart.filter(|folder| !folder.tensors.is_empty() || !folder.values.is_empty()));
    Ok(folders)
}

/// The entries, with Megatron's buckets in place of the state that was read from them.
fn stored_entries<'a>(checkpoint: &'a Checkpoint, nesting: &'a Nesting) -> Result<Vec<&'a Entry>> {
    let Some(buckets) = &nesting.named_buckets else {
        return Ok(checkpoint.entries.iter().collect());
    };
    let is_state = |entry: &&Entry| matches!(entry.role, Role::State { .. });
    let (state, mut entries): (Vec<_>, Vec<_>) = checkpoint.entries.iter().partition(is_state);
    if state.is_empty() {
        return Ok(entries);
    }
    let is_same =
        |(ours, read): (&&Entry, &Entry)| ours.name == read.name && ours.tensor.same(&read.tensor);
    if state.len() != buckets.state.len() || !state.iter().zip(&buckets.state).all(is_same) {
        return Err(Error::unsupported(message!(
            "the edits change optimizer state that Megatron keeps in flat buckets; give {} to write it by name, or {} \
             to write the weights alone",
            Setting::To.to("torch_dist"),
            Setting::State.to("model")
        )));
    }
    entries.extend(&buckets.stored);
    Ok(entries)
}

/// Fails if an edit has given a parameter a name that the saved groups cannot be made to list.
fn check_groups_follow(
    checkpoint: &Checkpoint,
    nesting: &Nesting,
    folder: &Contents,
    optimizer_of: &HashMap<&str, &OptimizerKeys>,
) -> Result<()> {
    let renamed = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.path.is_none());
    let renamed: Vec<&str> = renamed
        .filter_map(named_state)
        .map(|(name, _)| name)
        .collect();
    let Some(example) = renamed.first() else {
        return Ok(());
    };
    let is_in_groups = |path: &[Key], keys: &OptimizerKeys| {
        path.strip_prefix(keys.path.as_slice())
            .is_some_and(optimizer::is_in_groups)
    };
    for keys in &nesting.optimizers {
        let mut unread = folder
            .values
            .iter()
            .filter(|value| value.in_optimizer.is_none());
        let has_unread_groups = unread.any(|value| is_in_groups(&value.path, keys));
        // A setting that is a tensor is an entry, and in the flattened form its key has the parameter's name.
        let mut paths = checkpoint
            .entries
            .iter()
            .filter_map(|entry| entry.path.as_deref());
        let has_named_tensors = keys.is_flattened && paths.any(|path| is_in_groups(path, keys));
        if has_unread_groups || has_named_tensors {
            return Err(optimizer_refusal(&format!(
                "the edits make parameters such as {example}, and its param_groups cannot be rewritten to list them"
            )));
        }
    }
    match renamed
        .iter()
        .find(|name| !optimizer_of.contains_key(**name))
    {
        Some(name) if !optimizer_of.is_empty() => Err(optimizer_refusal(&format!(
            "the edits make parameters such as {name}, which the optimizer's param_groups do not list"
        ))),
        _ => Ok(()),
    }
}

/// The path of an entry that an edit has renamed or made.
fn renamed_path(
    entry: &Entry,
    nesting: &Nesting,
    optimizer_of: &HashMap<&str, &OptimizerKeys>,
) -> Vec<Key> {
    let name = entry.name.as_str();
    let state = named_state(entry);
    if nesting.style == KeyStyle::Megatron {
        return match state {
            Some((of, key)) => {
                let key = nesting
                    .master_key
                    .filter(|_| key == MASTER_KEY)
                    .unwrap_or(key);
                vec![Key::Name(format!("optimizer.state.{key}.{of}"))]
            }
            None => extended(&[], [name]),
        };
    }
    if !entry.role.is_optimizer() {
        // An edit such as taking `model.` off the paths moves a weight out from under the wrapper.
        let is_unwrapped = nesting.has_prefix && entry.prefix.is_none();
        if entry.role.is_model() && !is_unwrapped {
            return extended(&nesting.model_path, [name]);
        }
        return extended(&[], [name]);
    }
    let own = state.and_then(|(of, _)| optimizer_of.get(of).copied());
    let keys = own
        .or(nesting.optimizers.first())
        .cloned()
        .unwrap_or_default();
    match state {
        Some((of, key)) if keys.is_flattened => {
            extended(&keys.path, [format!("state.{of}.{key}").as_str()])
        }
        Some((of, key)) => extended(&keys.path, ["state", of, key]),
        None => extended(&keys.path, [key_within_optimizer(entry).as_str()]),
    }
}
