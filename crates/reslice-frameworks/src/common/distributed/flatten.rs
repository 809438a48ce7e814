//! Nested values to keys, as `dcp.save` cuts them since torch 2.4, and back.
//!
//! The rule is that of `traverse_state_dict` (torch 2.13, `distributed/checkpoint/_traverse.py`).

use std::collections::HashMap;

use reslice_conventions::names::join;
use reslice_core::{Error, Key, KeyedValue, Result, Tensor, Value, ValueContent};
use reslice_pickle::Kind;
use reslice_torch_zip::{Archive, tensor_of};

use super::pickled::Budget;

/// The most containers around one value.
const DEPTH_LIMIT: usize = 32;

/// `outer`, and then the string keys `inner`.
pub(crate) fn extended<'a>(outer: &[Key], inner: impl IntoIterator<Item = &'a str>) -> Vec<Key> {
    let mut path = outer.to_vec();
    path.extend(inner.into_iter().map(|key| Key::Name(key.into())));
    path
}

/// What a nested value is cut into, each with its path.
#[derive(Default)]
pub(crate) struct Leaves {
    pub(crate) values: Vec<(Vec<Key>, Value)>,
    pub(crate) tensors: Vec<(Vec<Key>, Tensor)>,
}

/// The leaves of `value`, which lies at `path`.
///
/// Mappings are always entered, and lists only if a mapping or a tensor lies in them: `[{"betas": [0.9, 0.95]}]` has
/// the one leaf `0.betas`.
pub(crate) fn flatten(path: &[Key], value: &Value, budget: &mut Budget) -> Result<Leaves> {
    let mut leaves = Leaves::default();
    visit(&mut path.to_vec(), value, &mut leaves, budget)?;
    Ok(leaves)
}

/// The key for a leaf that is in memory.
pub(crate) fn keyed((path, value): (Vec<Key>, Value)) -> KeyedValue {
    KeyedValue {
        key: join(&path),
        path,
        content: ValueContent::Loaded(value),
        in_optimizer: None,
    }
}

/// The value that a key holds.
pub(crate) fn load(content: &ValueContent) -> Result<Value> {
    match content {
        ValueContent::Saved(saved) => Ok(Archive::open(saved.span()?)?.root()),
        ValueContent::Loaded(value) => Ok(value.clone()),
    }
}

/// Says whether `value` was entered or is a tensor.
fn visit(
    path: &mut Vec<Key>,
    value: &Value,
    leaves: &mut Leaves,
    budget: &mut Budget,
) -> Result<bool> {
    let fqn = join(path);
    budget.spend(size_of::<KeyedValue>() + 2 * fqn.len())?;
    if path.len() > DEPTH_LIMIT {
        return Err(Error::limit(format!(
            "{fqn} is nested over {DEPTH_LIMIT} deep"
        )));
    }
    if let Some(tensor) = tensor_of(value) {
        leaves.tensors.push((path.clone(), tensor));
        return Ok(true);
    }
    let first_leaf = leaves.values.len();
    let mut is_entered = value.is_mapping();
    for (key, child) in children(value, budget)? {
        path.push(key);
        is_entered |= visit(path, &child, leaves, budget)?;
        path.pop();
    }
    if !is_entered {
        leaves.values.truncate(first_leaf);
        leaves.values.push((path.clone(), value.clone()));
    }
    Ok(is_entered)
}

/// What lies in `value`, if that may have to be entered.
fn children(value: &Value, budget: &mut Budget) -> Result<Vec<(Key, Value)>> {
    if let Some(entries) = value.entries() {
        let named = |(key, child): (Value, Value)| (Key::Name(key_text(&key)), child);
        return Ok(entries.into_iter().map(named).collect());
    }
    if !matches!(value.kind(), Kind::List | Kind::Tuple) {
        return Ok(Vec::new());
    }
    let items = value.items().unwrap_or_default();
    budget.spend(items.len())?;
    let is_scalar = |item: &Value| item.as_str().is_some() || item.as_f64().is_some();
    if items.iter().all(is_scalar) {
        return Ok(Vec::new());
    }
    Ok((0..).map(Key::Index).zip(items).collect())
}

/// A dict's key as DCP spells it.
pub(super) fn key_text(key: &Value) -> String {
    match (key.as_str(), key.as_i64()) {
        (Some(name), _) => name.into(),
        (_, Some(number)) => number.to_string(),
        _ => format!("{key:?}"),
    }
}

/// Things, each with the path that leads to it.
pub(crate) type AtPaths<'a, T> = Vec<(&'a [Key], T)>;

/// Groups the leaves in the order of their first appearance, and takes the first key off each path.
pub(crate) fn by_first_key<T>(leaves: AtPaths<'_, T>) -> Vec<(&Key, AtPaths<'_, T>)> {
    let mut groups = Vec::new();
    let mut numbers = HashMap::new();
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
pub(crate) fn nest(leaves: AtPaths<'_, Value>) -> Value {
    if let [([], only)] = leaves.as_slice() {
        return only.clone();
    }
    let mut groups = by_first_key(leaves);
    let index_of = |key: &Key| match key {
        Key::Index(index) => usize::try_from(*index).ok(),
        Key::Name(_) => None,
    };
    let is_in_list = |key| index_of(key).is_some_and(|index| index < groups.len());
    if groups.iter().all(|(key, _)| is_in_list(key)) {
        // Keys are recorded rank by rank, so a later item may come first.
        groups.sort_by_key(|(key, _)| index_of(key));
        return Value::list(groups.into_iter().map(|(_, leaves)| nest(leaves)));
    }
    Value::dict(
        groups
            .into_iter()
            .map(|(key, leaves)| (key.to_string(), nest(leaves))),
    )
}
