//! Cuts what is not a tensor into bytes items, as `dcp.save` does since torch 2.4.

use reslice_core::{Error, Key, Result, Value};
use reslice_pickle::Kind;
use reslice_torch_zip::tensor_of;

use super::blueprint::{BytesItem, Payload};
use super::names::join;
use super::pickled::Budget;

/// The most containers around one value.
const DEPTH_LIMIT: usize = 32;

/// The leaves of `value`, which lies at `path`, without the tensors.
///
/// Mappings are always entered, and lists only if a mapping or a tensor lies in them: `[{"betas": [0.9, 0.95]}]` has
/// the one leaf `0.betas`.
pub(crate) fn bytes_items(
    path: &[Key],
    value: &Value,
    budget: &mut Budget,
) -> Result<Vec<BytesItem>> {
    let mut items = Vec::new();
    visit(&mut path.to_vec(), value, &mut items, budget)?;
    Ok(items)
}

/// Says whether `value` was entered or is a tensor.
fn visit(
    path: &mut Vec<Key>,
    value: &Value,
    items: &mut Vec<BytesItem>,
    budget: &mut Budget,
) -> Result<bool> {
    let fqn = join(path);
    budget.spend(size_of::<BytesItem>() + 2 * fqn.len())?;
    if path.len() > DEPTH_LIMIT {
        return Err(Error::limit(format!(
            "{fqn} is nested over {DEPTH_LIMIT} deep"
        )));
    }
    if tensor_of(value).is_some() {
        return Ok(true);
    }
    let children: Vec<(Key, Value)> = match value.entries() {
        Some(entries) => entries
            .into_iter()
            .map(|(key, child)| (Key::Name(key_text(&key)), child))
            .collect(),
        None if matches!(value.kind(), Kind::List | Kind::Tuple) => (0..)
            .map(Key::Index)
            .zip(value.items().unwrap_or_default())
            .collect(),
        None => Vec::new(),
    };
    let (first, mut is_entered) = (items.len(), value.is_mapping());
    for (key, child) in children {
        path.push(key);
        is_entered |= visit(path, &child, items, budget)?;
        path.pop();
    }
    if !is_entered {
        items.truncate(first);
        items.push(BytesItem {
            fqn,
            path: path.clone(),
            payload: Payload::Value(value.clone()),
        });
    }
    Ok(is_entered)
}

fn key_text(key: &Value) -> String {
    match (key.as_str(), key.as_i64()) {
        (Some(name), _) => name.into(),
        (_, Some(number)) => number.to_string(),
        _ => format!("{key:?}"),
    }
}
