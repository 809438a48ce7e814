//! The keys that describe a model to llama.cpp, and the tensors that follow from its config. The model files have both.

use reslice_core::{Checkpoint, DType, Entry, Error, Result, Role, Span, Tensor};
use reslice_gguf::Value;
use serde_json::Value as Json;

use super::NAME;
use crate::common::model::Model;

pub(super) const ARCHITECTURE: &str = "general.architecture";
/// The factors of Llama 3's rope scaling.
pub(super) const ROPE_FREQS: &str = "rope_freqs.weight";
const TENSOR_SETTINGS: &str = "gguf_tensors";
/// llama.cpp loads no decoder without these.
const REQUIRED: [&str; 6] = [
    ARCHITECTURE,
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
];

/// A header's keys, in order.
pub(super) type Keys = Vec<(String, Value)>;

/// `published` are the model's weights.
pub(super) fn of_model(model: &Model, published: &Checkpoint) -> Result<Keys> {
    let file = &model.config.file;
    let settings = model.file.settings(NAME, &model.config.json, published)?;
    if let Some(key) = REQUIRED.iter().find(|key| !settings.contains_key(**key)) {
        return Err(Error::incomplete(format!(
            "{file} gives no value for GGUF's key {key}"
        )));
    }
    let architecture = settings[ARCHITECTURE].clone()?;
    let architecture = architecture.as_str().unwrap_or_default();
    let mut keys = Keys::new();
    for (key, value) in settings {
        let value = value.map_err(|error| error.within(file))?;
        let typed = typed(&value)
            .ok_or_else(|| Error::mismatch(format!("{file} gives {value} for GGUF's key {key}")))?;
        if key.starts_with("general.") {
            keys.insert(0, (key, typed));
        } else {
            keys.push((format!("{architecture}.{key}"), typed));
        }
    }
    Ok(keys)
}

fn typed(value: &Json) -> Option<Value> {
    match value {
        Json::Bool(is_on) => Some(Value::Bool(*is_on)),
        Json::String(text) => Some(text.as_str().into()),
        Json::Number(number) if number.is_f64() => finite(value).map(Value::F32),
        _ => value.as_u64()?.try_into().ok().map(Value::U32),
    }
}

fn finite(number: &Json) -> Option<f32> {
    Some(number.as_f64()? as f32).filter(|number| number.is_finite())
}

/// The tensors that llama.cpp needs and no save has, such as [`ROPE_FREQS`].
pub(super) fn computed_tensors(model: &Model, published: &Checkpoint) -> Result<Vec<Entry>> {
    let file = &model.config.file;
    let config = &model.config.json;
    let mut entries = Vec::new();
    for (name, list) in model.file.settings(TENSOR_SETTINGS, config, published)? {
        let list = list.map_err(|error| error.within(file))?;
        let numbers: Option<Vec<f32>> = list
            .as_array()
            .and_then(|items| items.iter().map(finite).collect());
        let numbers = numbers
            .ok_or_else(|| Error::mismatch(format!("{file} gives no finite values for {name}")))?;
        let bytes: Vec<u8> = numbers.iter().flat_map(|it| it.to_le_bytes()).collect();
        let shape = vec![numbers.len() as u64];
        let tensor = Tensor::stored(Span::memory(&name, bytes), DType::F32, shape)?;
        entries.push(Entry::new(name, tensor, Role::Buffer));
    }
    Ok(entries)
}
