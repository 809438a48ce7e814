//! The module's state dict.

use std::collections::HashSet;

use reslice_conventions::lightning;
use reslice_core::{Checkpoint, Entry, Error, Key, Loss, LossKind, Nesting, Notes, Result, Value};
use reslice_torch_zip::tensor_value;

use crate::common::distributed::flatten::{AtPaths, by_first_key, load, nest};

/// The model's tensors under their names.
pub(super) fn state_dict(checkpoint: &Checkpoint) -> Result<Value> {
    let weights = checkpoint.entries.iter().filter(|it| it.role.is_model());
    Ok(Value::ordered_dict(named(weights)?))
}

/// The same for a sharded save, with what modules return from `get_extra_state`, which DCP has flattened to keys.
pub(super) fn with_extra_state(
    checkpoint: &Checkpoint,
    nesting: &Nesting,
    has_edits: bool,
    notes: &Notes,
) -> Result<Value> {
    let model = nesting.model_path.as_slice();
    if model.is_empty() {
        return state_dict(checkpoint);
    }
    let values = nesting.main_folder.values.iter();
    let values = values.filter(|value| value.path.starts_with(model));
    if has_edits {
        let keys: Vec<&String> = values.map(|value| &value.key).collect();
        if !keys.is_empty() {
            let reason = "a module's extra state cannot follow edits";
            notes.lose(Loss::new(LossKind::Values, reason).of(keys));
        }
        return state_dict(checkpoint);
    }

    let mut weights = Vec::new();
    let mut leaves: AtPaths<'_, Value> = Vec::new();
    for entry in checkpoint.entries.iter().filter(|it| it.role.is_model()) {
        match nested_path(entry, model) {
            Some(path) => leaves.push((path, tensor_value(entry.tensor.clone()))),
            None => weights.push(entry),
        }
    }
    for value in values.filter(|value| value.path.len() > model.len()) {
        leaves.push((&value.path[model.len()..], load(&value.content)?));
    }
    let mut items = named(weights)?;
    for (key, leaves) in by_first_key(leaves) {
        items.push((key.to_string(), nest(leaves)));
    }
    Ok(Value::ordered_dict(items))
}

/// The keys of a tensor that lies within an item of the model's state dict.
fn nested_path<'a>(entry: &'a Entry, model: &[Key]) -> Option<&'a [Key]> {
    let path = entry.path.as_deref()?.strip_prefix(model)?;
    (path.len() > 1).then_some(path)
}

fn named<'a>(weights: impl IntoIterator<Item = &'a Entry>) -> Result<Vec<(String, Value)>> {
    let mut seen = HashSet::new();
    let mut items = Vec::new();
    for entry in weights {
        let name = lightning::weight_name(&entry.name);
        if !seen.insert(name) {
            return Err(Error::invalid(format!("two tensors would be named {name}")));
        }
        items.push((name.to_owned(), tensor_value(entry.tensor.clone())));
    }
    Ok(items)
}
