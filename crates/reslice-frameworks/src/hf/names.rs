//! Making tensor names those that `from_pretrained` expects. With wrong ones it keeps random weights, and says little.

use std::collections::HashSet;

use reslice_conventions::{diffusers, peft};
use reslice_core::{Allow, Checkpoint, Error, Message, Notes, Result, Setting, message};
use reslice_plan::edit::has_token_rows;

use super::config::Config;

/// Where trainers hold a transformers model: TRL's PPO trainer beside the value model, TRL's models with a value head,
/// and peft.
const WRAPPERS: [&str; 3] = ["policy.", "pretrained_model.", peft::PREFIX];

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
    let mut unknown = model
        .map(|entry| entry.name.as_str())
        .filter(|name| !known.contains(name));
    let complaint = unknown.clone().find_map(refusal).or_else(|| {
        let name = unknown.find(|name| name.contains(".base_layer."))?;
        Some(message!(
            "{name} is the weight of a module that peft adapted, and from_pretrained would ignore it; for the base \
             model alone, give {}",
            Setting::Rename.to("'\\.base_layer='")
        ))
    });
    match complaint {
        Some(complaint) => Err(Error::invalid(complaint)),
        None => Ok(()),
    }
}

/// Refuses a model that lies in an attribute of the module that trained it, whatever its type.
pub(super) fn check_wrappers(
    checkpoint: &Checkpoint,
    config: Option<&Config>,
    expected: Option<&[String]>,
    notes: &Notes,
) -> Result<()> {
    let wrappers = match config {
        // A model's own code may name things as it likes.
        Some(config) if config.json.get("auto_map").is_some() => return Ok(()),
        Some(config) if config.is_diffusers() => &diffusers::WRAPPERS,
        _ => &WRAPPERS,
    };
    let is_described =
        config.is_some_and(|it| it.is_diffusers() || it.json["model_type"].is_string());
    let model = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model());
    let names: Vec<&str> = model.map(|entry| entry.name.as_str()).collect();
    for wrapper in wrappers {
        let is_expected = expected
            .unwrap_or_default()
            .iter()
            .any(|name| name.starts_with(wrapper));
        let is_wrapped =
            |name: &&&str| name.starts_with(wrapper) && (is_described || has_token_rows(name));
        let Some(name) = names.iter().find(is_wrapped).filter(|_| !is_expected) else {
            continue;
        };
        let mut advice = Message::from(Setting::StripPrefix.to(wrapper));
        if !names.iter().all(|name| name.starts_with(wrapper)) {
            advice = message!(
                "{} {}",
                Setting::Include.to(format!("'{wrapper}*'")),
                advice
            );
        }
        let fault = message!(
            "the model lies under `{wrapper}`, as in {name}, and from_pretrained would load none of it; give {}",
            advice
        );
        return notes.refuse(Allow::Missing, Error::mismatch(fault));
    }
    Ok(())
}

fn refusal(name: &str) -> Option<Message> {
    let has = |part: &str| name.split('.').any(|its| its == part);
    let (whose, advice) = if peft::is_lora(name) {
        (
            "a LoRA adapter's",
            message!("use {} or {}", Setting::MergeLora, Setting::To.to("peft")),
        )
    } else if peft::is_adapter(name) {
        (
            "a peft adapter's",
            message!("merge the adapter into its model with peft"),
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
