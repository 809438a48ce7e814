//! A `config.json` from the keys of a GGUF file, by the `[settings.gguf_config]` of the model files.

use reslice_core::{Checkpoint, Result};
use reslice_gguf::{Header, Value};
use reslice_models::Architecture;
use serde_json::{Map, Value as Json, json};

use super::keys::{ARCHITECTURE, ROPE_FREQS};
use super::{EMBEDDING, NAME};

const SETTINGS: &str = "gguf_config";
/// In a derived config: the key or tensor that changes the model's results, and that the config does not express.
pub(super) const LEFT_OUT: &str = "gguf_left_out";
/// How the keys start that llama.cpp obeys, and that no built-in file puts into a config.
const OTHER_SETTINGS: [&str; 7] = [
    "rope.scal",
    "attention.scale",
    "attention.causal",
    "expert_weights_scale",
    "embedding_scale",
    "residual_scale",
    "logit_scale",
];

pub(super) fn architecture(header: &Header) -> Option<&str> {
    header.get(ARCHITECTURE)?.as_str()
}

/// Gives `checkpoint`, which has the tensors of `header`, a config if some model file knows its architecture.
pub(super) fn derive(header: &Header, checkpoint: &mut Checkpoint) -> Result<()> {
    let Some(architecture) = architecture(header) else {
        return Ok(());
    };
    let keys = plain_keys(header, architecture);
    let is_other = |key: &str| OTHER_SETTINGS.iter().any(|start| key.starts_with(start));
    let is_scaling_off = keys.get("rope.scaling.type").is_some_and(|it| it == "none");
    let other_key = keys.keys().map(String::as_str).find(|key| {
        let is_idle = is_scaling_off && key.starts_with("rope.scaling.");
        is_other(key) && !is_idle
    });
    let left_out = other_key.or(checkpoint.get(ROPE_FREQS).map(|_| ROPE_FREQS));

    let embedding = checkpoint.get(EMBEDDING);
    let token_count = embedding.and_then(|entry| entry.tensor.shape().first());
    let facts = json!({ "architecture": architecture, "keys": keys, "token_count": token_count });
    for file in Architecture::built_in()? {
        if !file.forms().contains_key(NAME) {
            continue;
        }
        let settings = file.settings(SETTINGS, &facts, checkpoint)?.into_iter();
        let config: Result<Map<_, _>> = settings.map(|(key, value)| Ok((key, value?))).collect();
        // A file whose keys give no config can still be listed and compared.
        if let Ok(mut config) = config
            && config.contains_key("model_type")
        {
            config.extend(left_out.map(|name| (LEFT_OUT.into(), name.into())));
            checkpoint.extras.derived_config = Some(format!("{:#}\n", Json::Object(config)));
            break;
        }
    }
    Ok(())
}

/// The keys that are no lists, without the architecture in front.
fn plain_keys(header: &Header, architecture: &str) -> Map<String, Json> {
    let prefix = format!("{architecture}.");
    let mut keys = Map::new();
    for (key, value) in &header.keys {
        let value = match value {
            Value::String(text) => Some(text.as_str().into()),
            Value::Bool(is_on) => Some((*is_on).into()),
            // By way of its shortest text, so that 1e-5 comes back as it was written.
            Value::F32(number) => number.to_string().parse::<f64>().ok().map(Json::from),
            Value::F64(number) => Some((*number).into()),
            other => other.as_u64().map(Json::from),
        };
        let key = key.strip_prefix(&prefix).unwrap_or(key);
        keys.extend(value.map(|value| (key.into(), value)));
    }
    keys
}
