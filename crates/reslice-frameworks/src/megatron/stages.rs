//! Sharing a model's tensors out among the chunks of a pipeline.

use std::collections::HashSet;

use reslice_core::{Error, Result, Setting, message};

use super::args::Args;
use super::names::{self, EMBEDDING, LEGACY_EMBEDDING, LEGACY_HEAD, Numbered, OUTPUT};
use super::pipeline::Pipeline;
use crate::common::tensor_parallel::Param;

/// The number of layers, each of which has tensors.
pub(super) fn count_layers<'a>(
    names: impl Iterator<Item = &'a str>,
    pp: u32,
    args: &Args,
) -> Result<u64> {
    let layers: Vec<_> = names.filter_map(Numbered::staged_layer).collect();
    let count = layers
        .iter()
        .map(|layer| layer.number + 1)
        .max()
        .unwrap_or(0);
    let is_one_stack = layers.iter().all(|layer| layer.before == layers[0].before);
    if let Some(expected) = args
        .layer_count()
        .filter(|&expected| is_one_stack && expected != count)
    {
        return Err(Error::mismatch(format!(
            "there are tensors for {count} layers, but num_layers is {expected}"
        )));
    }
    let numbers: HashSet<u64> = layers.iter().map(|layer| layer.number).collect();
    if let Some(absent) = (0..count.max(1)).find(|number| !numbers.contains(number)) {
        return Err(Error::mismatch(format!(
            "layer {absent} has no tensors, and Megatron would load it untrained"
        )));
    }
    if pp > 1 && !is_one_stack {
        return Err(Error::unsupported(message!(
            "a model with several stacks of layers can only be written with {}",
            Setting::Pp.to(1)
        )));
    }
    Ok(count)
}

/// The tensors of each chunk, under the chunk's own layer numbers, as megatron-core 0.19's `GPTModel` holds them.
pub(super) fn share_out(params: Vec<Param>, pipeline: &Pipeline, args: &Args) -> Vec<Vec<Param>> {
    // For each layer: its chunk, and its number there.
    let in_chunk = |(chunk, &size): (usize, &u64)| (0..size).map(move |number| (chunk, number));
    let places: Vec<(usize, u64)> = pipeline
        .sizes
        .iter()
        .enumerate()
        .flat_map(in_chunk)
        .collect();
    let last = pipeline.sizes.len() - 1;
    let is_in =
        |module: &str, param: &Param| names::in_language_model(&param.local).starts_with(module);
    let has_mtp = params.iter().any(|param| is_in("mtp.", param));
    let is_legacy = params.iter().any(|param| names::is_legacy(&param.local));
    let has_output = params.iter().any(|param| param.local.ends_with(OUTPUT));
    let needs_tied_copy = last > 0 && !has_output && (args.is_tied() || !args.is_known());

    let mut chunks = vec![Vec::new(); last + 1];
    let mut tied_copy = None;
    for param in params {
        if names::is_tower(&param.local) {
            chunks[0].push(param);
        } else if let Some(layer) = Numbered::layer(&param.local) {
            let (chunk, number) = places[layer.number as usize];
            chunks[chunk].push(Param {
                local: layer.with(number),
                ..param
            });
        } else if param.local.split('.').any(|part| part == "embedding") {
            if needs_tied_copy && let Some(head) = head_of(&param.local, is_legacy) {
                tied_copy = Some(Param {
                    local: head.into(),
                    ..param.clone()
                });
            }
            // Multi-token prediction embeds tokens again, with a copy of its own.
            if has_mtp && pipeline.mtp_chunk > 0 {
                chunks[pipeline.mtp_chunk].insert(0, param.clone());
            }
            chunks[0].push(param);
        } else if is_in("mtp.", &param) {
            chunks[pipeline.mtp_chunk].push(param);
        } else if has_mtp && is_in("decoder.final_layernorm.", &param) {
            // It feeds multi-token prediction, so it stays with the last layer.
            chunks[places.last().map_or(last, |(chunk, _)| *chunk)].push(param);
        } else {
            chunks[last].push(param);
        }
    }
    chunks[last].extend(tied_copy);
    chunks
}

/// What the last stage calls its copy of a tied embedding.
fn head_of(name: &str, is_legacy: bool) -> Option<&'static str> {
    match name {
        EMBEDDING => Some(OUTPUT),
        LEGACY_EMBEDDING if is_legacy => Some(LEGACY_HEAD),
        LEGACY_EMBEDDING => Some("language_model.output_layer.weight"),
        _ => None,
    }
}
