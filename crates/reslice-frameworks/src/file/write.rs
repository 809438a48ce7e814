//! The writers `safetensors` and `torch`: one file of tensors under their names.

use reslice_core::{Checkpoint, Notes, Output, Result};

use crate::common::segments::{safetensors_segments, torch_segments};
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
    let segments = safetensors_segments(&checkpoint.entries, &metadata)?;
    Ok(Output::single(segments))
}

fn torch(checkpoint: &Checkpoint, _: &WriteOptions, _: &Notes) -> Result<Output> {
    checkpoint.check_names()?;
    Ok(Output::single(torch_segments(&checkpoint.entries)?))
}
