//! What the name of a tensor says about it.
//!
//! In training a name holds the adapter's own (`q_proj.lora_A.default.weight`), and in a saved adapter it does not.

use std::collections::BTreeSet;

use reslice_conventions::peft::PREFIX;
use reslice_core::{Checkpoint, Entry, Error, Result, Setting, message};
use reslice_plan::edit::without_wrappers;

/// Where a module that peft has wrapped keeps the module that it was.
const BASE_LAYER: &str = "base_layer";
const TOKEN_ADAPTER: &str = "token_adapter";
const SAVED: &str = "modules_to_save";

/// One of the tensors that LoRA adds to a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Factor {
    A,
    B,
    Bias,
    EmbeddingA,
    EmbeddingB,
    Magnitude,
}

/// A wrapper that peft has put around a module. There is one for each targeted parameter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Layer {
    pub(crate) module: String,
    /// How many other wrappers lie around it.
    pub(crate) depth: usize,
}

/// What a tensor is. Names are those of the model without peft.
pub(crate) enum Key {
    Factor(Layer, Factor),
    /// The trained rows of this module.
    Tokens(String),
    /// A tensor of a module's trained copy.
    Saved(String),
    /// A tensor of the frozen module that such a copy stands in for.
    Original(String),
    /// The rows that trained ones stand in for.
    OriginalTokens,
    /// A tensor of the model itself.
    Plain {
        name: String,
        is_wrapped: bool,
    },
    /// A tensor of some variant of LoRA.
    Unknown,
}

/// The name that the adapter has in a training save, such as `default`. Several adapters are refused.
pub fn adapter_name(checkpoint: &Checkpoint) -> Result<Option<String>> {
    let entries = checkpoint.entries.iter().filter(|it| it.role.is_model());
    let names = |is_in_training| -> BTreeSet<String> {
        let name_of = |entry: &Entry| parse(&entry.name, is_in_training).1;
        entries.clone().filter_map(name_of).collect()
    };
    if names(false).is_empty() {
        return Ok(None);
    }
    let mut names = names(true);
    if names.len() > 1 {
        let names = Vec::from_iter(names).join(", ");
        return Err(Error::invalid(message!(
            "the source has several adapters ({names}); leave all but one out with {} {}",
            Setting::Exclude.to("'*.NAME.*'"),
            Setting::Exclude.to("'*.NAME'")
        )));
    }
    Ok(names.pop_first())
}

/// What the tensor `name` is, and the name of its adapter if it shows one.
///
/// Only `is_in_training` tells whether the word after `modules_to_save` is the adapter's name or a submodule's.
pub(crate) fn parse(name: &str, is_in_training: bool) -> (Key, Option<String>) {
    let name = without_wrappers(name);
    let name = name.split_once(PREFIX).map_or(&*name, |(_, within)| within);
    let parts: Vec<&str> = name.split('.').collect();
    let is_holder = |part: &&str| {
        part.starts_with("lora_")
            || part.starts_with("trainable_tokens_")
            || [SAVED, "original_module"].contains(part)
    };
    let Some(at) = parts.iter().position(is_holder) else {
        let key = Key::Plain {
            name: unwrapped(&parts),
            is_wrapped: parts.contains(&BASE_LAYER),
        };
        return (key, None);
    };
    let (module, holder, rest) = (&parts[..at], parts[at], &parts[at + 1..]);
    let within = |inner: &[&str]| unwrapped(&[module, inner].concat());
    match (holder, rest) {
        ("original_module", _) => return (Key::Original(within(rest)), None),
        (SAVED, [adapter, inner @ ..]) if is_in_training && !inner.is_empty() => {
            return (Key::Saved(within(inner)), Some(adapter.to_string()));
        }
        (SAVED, ["default", inner @ ..] | inner) => return (Key::Saved(within(inner)), None),
        _ => {}
    }

    let (adapter, leaf) = match rest {
        [] => (None, ""),
        [leaf @ ("weight" | "bias")] => (None, *leaf),
        [adapter] => (Some(adapter), ""),
        [adapter, leaf] => (Some(adapter), *leaf),
        _ => return (Key::Unknown, None),
    };
    let factor = |factor| {
        let inner = module.iter().rev().take_while(|part| **part == BASE_LAYER);
        let layer = Layer {
            module: unwrapped(module),
            depth: inner.count(),
        };
        Key::Factor(layer, factor)
    };
    let key = match (holder, leaf) {
        ("lora_A", "weight") => factor(Factor::A),
        ("lora_B", "weight") => factor(Factor::B),
        ("lora_B", "bias") => factor(Factor::Bias),
        ("lora_embedding_A", "") => factor(Factor::EmbeddingA),
        ("lora_embedding_B", "") => factor(Factor::EmbeddingB),
        ("lora_magnitude_vector", "" | "weight") => factor(Factor::Magnitude),
        ("trainable_tokens_delta", "") => Key::Tokens(unwrapped(module)),
        ("trainable_tokens_original", "") => Key::OriginalTokens,
        _ => return (Key::Unknown, None),
    };
    (key, adapter.map(|adapter| adapter.to_string()))
}

/// The name that `parts` make, without what peft's wrappers put in.
fn unwrapped(parts: &[&str]) -> String {
    let mut parts = parts.to_vec();
    parts.retain(|part| ![BASE_LAYER, TOKEN_ADAPTER].contains(part));
    parts.join(".")
}
