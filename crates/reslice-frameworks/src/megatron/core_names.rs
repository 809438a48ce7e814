//! The names by which model files know Megatron's tensors.
//!
//! They are those of a Megatron Core model on one rank without Transformer Engine: layers one by one, sequential
//! experts, and whole fused weights. A vision-language model keeps `language_model.` and its tower's name in front.

use std::collections::HashSet;

use reslice_core::{Checkpoint, Result};
use reslice_plan::edit::{self, subject};

use super::names::{self, ENGINE_NORMS};
use super::stacked;

/// Gives core names to a checkpoint from rank files, `torch_dist` or `fsdp_dtensor`.
pub(super) fn to_core(checkpoint: &mut Checkpoint) -> Result<()> {
    stacked::unstack(checkpoint)?;
    if is_legacy(checkpoint) {
        edit::rename_with(checkpoint, |name| Some(names::modern(name)));
    }
    edit::rename_with(checkpoint, |name| Some(names::local(name)));
    Ok(())
}

/// From core names to Transformer Engine's, which keeps a norm inside the one linear layer that follows it.
///
/// Several follow the norm before experts and the one before latent attention, so those keep their names
/// (`gpt_layer_specs.py` in megatron-core 0.19).
pub(super) fn to_engine(checkpoint: &mut Checkpoint) {
    let present: HashSet<String> = checkpoint
        .entries
        .iter()
        .map(|entry| subject(entry).to_owned())
        .collect();
    edit::rename_with(checkpoint, |name| {
        ENGINE_NORMS.iter().find_map(|(local, engine)| {
            let (layer, leaf) = name.split_once(local)?;
            let linear = engine.strip_suffix("layer_norm_")?;
            let has_linear = present.contains(&format!("{layer}{linear}weight"));
            has_linear.then(|| format!("{layer}{engine}{leaf}"))
        })
    });
}

/// Whether any tensor has a name that Megatron gives, in any of its formats.
pub(super) fn has_megatron_names(checkpoint: &Checkpoint) -> bool {
    const STEMS: [&str; 4] = [
        "decoder.layers.",
        "decoder.final_layernorm.",
        "embedding.word_embeddings.",
        "output_layer.",
    ];
    checkpoint.entries.iter().any(|entry| {
        let name = names::modern(names::unwrapped(subject(entry)));
        STEMS.iter().any(|stem| name.starts_with(stem))
    })
}

/// Whether the model is from before Megatron Core. A vision-language model's names start with `language_model.` too,
/// but its layers are in a `decoder`, and it has no `encoder` there.
pub(super) fn is_legacy(checkpoint: &Checkpoint) -> bool {
    let has = |test: &dyn Fn(&str) -> bool| checkpoint.entries.iter().any(|it| test(subject(it)));
    has(&names::is_legacy)
        || (has(&|name| name.starts_with("language_model."))
            && !has(&|name| name.starts_with("language_model.decoder.") || names::is_tower(name)))
}
