//! Making tensor names those that `from_pretrained` expects. With wrong ones it keeps random weights, and says little.

use std::collections::HashSet;

use reslice_core::{Checkpoint, Error, Notes, Result};

/// The checkpoint with the wrappers taken out of its model's names.
pub(super) fn unwrapped(checkpoint: &Checkpoint) -> Result<Checkpoint> {
    let mut checkpoint = checkpoint.clone();
    reslice_plan::edit::drop_wrappers(&mut checkpoint);
    checkpoint.check_names()?;
    Ok(checkpoint)
}

/// Refuses names that no transformers model has, and warns about those that the `expected` model lacks.
pub(super) fn check(checkpoint: &Checkpoint, expected: Option<&[String]>, notes: &Notes) -> Result<()> {
    let known: HashSet<&str> = expected.unwrap_or_default().iter().map(String::as_str).collect();
    let model = || checkpoint.entries.iter().filter(|entry| entry.role.is_model());
    let unknown = || model().filter(|entry| !known.contains(entry.name.as_str()));
    if let Some(complaint) = unknown().find_map(|entry| refusal(&entry.name)) {
        return Err(Error::Invalid(complaint));
    }
    let Some(expected) = expected else {
        if let Some(name) = model().map(|entry| &entry.name).find(|name| is_nested_once_more(name)) {
            notes.warn(format!("{name} looks as if the model lies in another module; try --strip-prefix model."));
        }
        return Ok(());
    };
    // A save leaves out all but one name of tied weights.
    let saved: HashSet<_> =
        model().filter(|it| known.contains(it.name.as_str())).map(|it| it.tensor.identity()).collect();
    let extra: Vec<_> =
        unknown().filter(|it| !saved.contains(&it.tensor.identity())).map(|it| it.name.as_str()).collect();
    if !extra.is_empty() {
        notes.warn(format!("the model in --assets has no {}; from_pretrained ignores such tensors", some_of(&extra)));
    }
    let written: HashSet<&str> = model().map(|entry| entry.name.as_str()).collect();
    let absent: Vec<_> = expected.iter().map(String::as_str).filter(|name| !written.contains(name)).collect();
    if !absent.is_empty() {
        notes.warn(format!("the output lacks {} of the model in --assets; such weights stay random", some_of(&absent)));
    }
    Ok(())
}

fn refusal(name: &str) -> Option<String> {
    let has = |part: &str| name.split('.').any(|its| its == part);
    let (whose, advice) = if super::peft::is_lora(name) {
        ("a LoRA adapter's", "use --to peft")
    } else if has("linear_qkv") && has("self_attention")
        || name.starts_with("embedding.word_embeddings.")
        || name.starts_with("language_model.embedding.word_embeddings.")
    {
        ("Megatron's", "use --rules megatron-to-hf")
    } else if name == "tok_embeddings.weight" || name.starts_with("layers.") && name.ends_with(".attention.wq.weight") {
        ("Meta's", "use --rules meta-to-hf")
    } else if name.ends_with(".embedding_weight") || name.ends_with(".embedding_table") {
        ("MindSpore's", "rename with --rules or --name-map")
    } else {
        return None;
    };
    Some(format!(
        "{name} is {whose} name, which from_pretrained would ignore; {advice}, or --to safetensors to keep the names"
    ))
}

/// As when a Lightning module holds the model in `self.model`.
fn is_nested_once_more(name: &str) -> bool {
    ["model.model.layers.", "model.transformer.h.", "model.lm_head."].iter().any(|start| name.starts_with(start))
}

/// `a, b, c and 7 more`.
fn some_of(names: &[&str]) -> String {
    const SHOWN: usize = 5;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
