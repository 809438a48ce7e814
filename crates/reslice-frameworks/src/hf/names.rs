//! Making tensor names those that `from_pretrained` expects. With wrong ones it keeps random weights, and says little.

use std::collections::HashSet;

use reslice_core::{Checkpoint, Error, Message, Result, Setting, message};

/// The checkpoint with the wrappers taken out of its model's names.
pub(super) fn unwrapped(checkpoint: &Checkpoint) -> Result<Checkpoint> {
    let mut checkpoint = checkpoint.clone();
    reslice_plan::edit::drop_wrappers(&mut checkpoint);
    checkpoint.check_names()?;
    Ok(checkpoint)
}

/// Refuses other frameworks' names, unless the `expected` model has them.
pub(super) fn check(checkpoint: &Checkpoint, expected: Option<&[String]>) -> Result<()> {
    let known: HashSet<&str> = expected
        .unwrap_or_default()
        .iter()
        .map(String::as_str)
        .collect();
    let model = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model());
    let complaint = model
        .filter(|entry| !known.contains(entry.name.as_str()))
        .find_map(|entry| refusal(&entry.name));
    match complaint {
        Some(complaint) => Err(Error::invalid(complaint)),
        None => Ok(()),
    }
}

fn refusal(name: &str) -> Option<Message> {
    let has = |part: &str| name.split('.').any(|its| its == part);
    let (whose, advice) = if super::peft::is_lora(name) {
        (
            "a LoRA adapter's",
            message!("use {}", Setting::To.to("peft")),
        )
    } else if has("linear_qkv") && has("self_attention")
        || name.starts_with("embedding.word_embeddings.")
        || name.starts_with("language_model.embedding.word_embeddings.")
    {
        (
            "Megatron's",
            message!("use {}", Setting::Rules.to("megatron-to-hf")),
        )
    } else if name == "tok_embeddings.weight"
        || name.starts_with("layers.") && name.ends_with(".attention.wq.weight")
    {
        (
            "Meta's",
            message!("use {}", Setting::Rules.to("meta-to-hf")),
        )
    } else if name.ends_with(".embedding_weight") || name.ends_with(".embedding_table") {
        (
            "MindSpore's",
            message!("rename with {} or {}", Setting::Rules, Setting::NameMap),
        )
    } else {
        return None;
    };
    Some(message!(
        "{name} is {whose} name, which from_pretrained would ignore; {}, or {} to keep the names",
        advice,
        Setting::To.to("safetensors")
    ))
}
