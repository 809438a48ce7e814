//! The writers `safetensors` and `torch`: one file of tensors under their names.

use std::collections::BTreeMap;

use reslice_core::{Checkpoint, Entry, Notes, Output, Result, Segment, Value};
use reslice_torch_zip::tensor_value;

use crate::{WriteOptions, Writer};

pub(super) const SAFETENSORS: Writer = Writer {
    convert: Some(safetensors),
    extensions: &["safetensors"],
    is_flat: true,
    ..Writer::named("safetensors")
};

pub(super) const TORCH: Writer = Writer {
    convert: Some(torch),
    extensions: &["pt", "pth", "bin"],
    is_flat: true,
    ..Writer::named("torch")
};

/// Metadata that describes the source's bytes, and would be untrue of the output's.
const STALE_METADATA: [&str; 4] = ["format", "crc_num", "DCP_SHARDING_INFO", "DCP_VERSION"];

fn safetensors(checkpoint: &Checkpoint, _: &WriteOptions, _: &Notes) -> Result<Output> {
    let mut metadata = checkpoint.extras.metadata.clone();
    metadata.retain(|key, _| !STALE_METADATA.contains(&key.as_str()));
    Ok(Output::single(safetensors_segments(
        &checkpoint.entries,
        &metadata,
    )?))
}

fn torch(checkpoint: &Checkpoint, _: &WriteOptions, _: &Notes) -> Result<Output> {
    checkpoint.check_names()?;
    Ok(Output::single(torch_segments(&checkpoint.entries)?))
}

pub(crate) fn safetensors_segments<'a>(
    entries: impl IntoIterator<Item = &'a Entry>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<Segment>> {
    reslice_safetensors::describe(
        entries
            .into_iter()
            .map(|entry| (&entry.name, entry.tensor.clone())),
        metadata,
    )
}

pub(crate) fn torch_segments<'a>(
    entries: impl IntoIterator<Item = &'a Entry>,
) -> Result<Vec<Segment>> {
    let entries = entries
        .into_iter()
        .map(|entry| (&entry.name, tensor_value(entry.tensor.clone())));
    reslice_torch_zip::describe(&Value::dict(entries))
}
