//! From the pickle to [`Metadata`].

use std::collections::HashMap;

use reslice_core::{Error, Key, Result, Span, Value};
use reslice_pickle::{Audit, MAX_PICKLE_BYTES, Peek};
use reslice_torch_zip::with_stream;

use super::places::Places;
use super::records::Records;
use super::{Item, Metadata};
use crate::common::distributed::pickled::{Budget, field};
use crate::dcp::{bytecheckpoint, megatron};

/// The most keys that lead to one item.
const PATH_LIMIT: usize = 64;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

impl Metadata {
    pub(in crate::dcp) fn parse(span: &Span) -> Result<Self> {
        let budget = &mut Budget::new(span.name(), span.len());
        let mut records = Records::new();
        let (root, names) = unpickle(span, &mut |object| records.fold(object, budget))?;
        Ok(Self {
            names,
            ..Self::of_root(&root, records, budget)?
        })
    }

    /// `records` has the objects of `root` that were folded.
    pub(super) fn of_root(root: &Value, records: Records, budget: &mut Budget) -> Result<Self> {
        let table = |name| field(root, name).filter(Value::is_mapping);
        let lacks = |name| format!("it is no DCP metadata: it has no {name}");
        let keys = table("state_dict_metadata")
            .ok_or_else(|| budget.damaged(lacks("state_dict_metadata")))?;
        if entries(&keys).any(|(fqn, _)| fqn.as_str().is_none()) {
            return Err(budget.damaged("one of its keys is not a string"));
        }

        let mut places = Places::new(records);
        let storage = table("storage_data").ok_or_else(|| budget.damaged(lacks("storage_data")))?;
        places.read(entries(&storage), budget)?;
        let mut flat_params = None;
        if let Some(raw_pickles) = table("all_tensor_metadata") {
            flat_params = Some(bytecheckpoint::flat_params(root, budget)?);
            places.mark_raw(entries(&raw_pickles), budget)?;
        }

        let mut items = Vec::with_capacity(keys.entry_count().unwrap_or(0));
        for (fqn, described) in entries(&keys) {
            let fqn = budget.text(fqn.as_str().unwrap_or_default())?;
            items.push(Item {
                content: places.content(&fqn, &described, budget)?,
                path: Vec::new(),
                fqn,
            });
        }
        let files = places.into_files();
        let paths = table("planner_data");
        set_paths(&mut items, paths.as_ref(), budget)?;
        Ok(Self {
            items,
            files,
            has_paths: paths.is_some(),
            has_megatron_fields: ["mcore_data", "all_local_plans"]
                .iter()
                .any(|name| field(root, name).is_some()),
            unflattened_shapes: megatron::unflattened_shapes(root, budget)?,
            flat_params,
            names: None,
        })
    }
}

fn entries(table: &Value) -> impl Iterator<Item = (Value, Value)> {
    table.iter_entries().into_iter().flatten()
}

/// The root, and [`Metadata::names`].
fn unpickle(
    span: &Span,
    fold: &mut dyn FnMut(Peek) -> Option<u32>,
) -> Result<(Value, Option<Audit>)> {
    if span.len() > MAX_PICKLE_BYTES as u64 {
        return Err(Error::limit(format!(
            "{} is over the limit of {MAX_PICKLE_BYTES} bytes",
            span.name()
        )));
    }
    let mut names = Audit::default();
    let mut has_bytes = false;
    let parsed = with_stream(span, |stream| {
        names.add_and_parse(stream, &mut |_, _| has_bytes = true, fold)
    })?;
    let error = match parsed {
        Ok((root, used)) => {
            let is_all = !has_bytes && used as u64 == span.len();
            return Ok((root, is_all.then_some(names)));
        }
        Err(error) => error,
    };
    let head = span.slice(0, span.len().min(LFS_POINTER.len() as u64))?;
    let reason = match head.read_all()?.as_slice() {
        [] => "it is empty".into(),
        LFS_POINTER => "it is a Git LFS pointer; run `git lfs pull`".into(),
        _ => error.to_string(),
    };
    Err(Error::damaged(span.name(), reason))
}

/// Gives each item the path that `planner_data` has for it, or else just its fqn.
fn set_paths(items: &mut [Item], recorded: Option<&Value>, budget: &mut Budget) -> Result<()> {
    let mut paths: HashMap<&str, &mut Vec<Key>> = items
        .iter_mut()
        .map(|item| (item.fqn.as_str(), &mut item.path))
        .collect();
    for (fqn, keys) in recorded.into_iter().flat_map(entries) {
        if let Some(path) = fqn.as_str().and_then(|fqn| paths.get_mut(fqn)) {
            **path = path_of(&keys, budget)?.unwrap_or_default();
        }
    }
    for item in items.iter_mut().filter(|item| item.path.is_empty()) {
        item.path = vec![Key::Name(item.fqn.clone())];
    }
    Ok(())
}

fn path_of(keys: &Value, budget: &mut Budget) -> Result<Option<Vec<Key>>> {
    let Some(count) = keys
        .item_count()
        .filter(|count| (1..=PATH_LIMIT).contains(count))
    else {
        return Ok(None);
    };
    let mut path = Vec::with_capacity(count);
    for key in budget.items(Some(keys.clone()))? {
        path.push(match (key.as_str(), key.as_i64()) {
            (Some(name), _) => Key::Name(budget.text(name)?),
            (_, Some(index)) => Key::Index(index),
            _ => return Ok(None),
        });
    }
    Ok(Some(path))
}
