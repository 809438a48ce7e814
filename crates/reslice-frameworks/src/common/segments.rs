//! The content of one file that holds entries under their names.

use std::collections::BTreeMap;

use reslice_core::{Entry, Result, Segment, Value};
use reslice_torch_zip::tensor_value;

pub(crate) fn safetensors_segments<'a>(
    entries: impl IntoIterator<Item = &'a Entry>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<Segment>> {
    let named = |entry: &'a Entry| (&entry.name, entry.tensor.clone());
    reslice_safetensors::describe(entries.into_iter().map(named), metadata)
}

pub(crate) fn torch_segments<'a>(
    entries: impl IntoIterator<Item = &'a Entry>,
) -> Result<Vec<Segment>> {
    let named = |entry: &'a Entry| (&entry.name, tensor_value(entry.tensor.clone()));
    reslice_torch_zip::describe(&Value::dict(entries.into_iter().map(named)))
}
