//! Reading and editing the JSON that transformers writes, as text.
//!
//! Python writes `NaN` and `Infinity`, which JSON parsers refuse, and an edit should leave all else as it was.

use std::collections::HashMap;

use reslice_conventions::diffusers;
use reslice_core::{Checkpoint, DType, Error, Location, Result};
use reslice_models::quantization;
use serde_json::Value as Json;

use crate::common::python_json::{self, scalars, tokens};

/// One of a model's JSON files.
pub(super) struct Config {
    /// What messages call it.
    pub(super) name: String,
    pub(super) text: String,
    pub(super) json: Json,
}

impl Config {
    pub(super) fn read(file: &Location) -> Result<Self> {
        Self::parse(file.to_string(), file.read_text()?)
    }

    /// Fails unless Python would read `text` as an object.
    pub(super) fn parse(name: String, text: String) -> Result<Self> {
        let json = Json::Object(python_json::parse(&text, &name)?);
        Ok(Self { name, text, json })
    }

    /// Whether it describes a model that diffusers loads, and not transformers.
    pub(super) fn is_diffusers(&self) -> bool {
        let has = |key: &str| self.json[key].is_string();
        has(diffusers::VERSION_KEY) || (has(diffusers::CLASS_KEY) && !has("model_type"))
    }

    /// Puts `value` at `path`, in an object that is there. What it replaces must be a scalar.
    pub(super) fn set(&mut self, path: &[&str], value: &Json) -> Result<()> {
        let unfit = || Error::damaged(&self.name, format!("its {} cannot be set", path.join(".")));
        let (key, parents) = path.split_last().ok_or_else(unfit)?;
        let mut text = self.text.clone();
        // Of a key that is given twice, Python takes the last.
        if let Some(old) = scalars(&text, |found| found == path).and_then(|mut found| found.pop()) {
            text.replace_range(old, &value.to_string());
        } else {
            let is_parent = |found: &[&str], token: &str| found == parents && token == "{";
            let brace = tokens(&text, is_parent)
                .and_then(|mut found| found.pop())
                .ok_or_else(unfit)?;
            let comma = if text[brace.end..].trim_start().starts_with('}') {
                ""
            } else {
                ","
            };
            text.insert_str(brace.end, &format!("\"{key}\": {value}{comma}"));
        }
        *self = Self::parse(self.name.clone(), text)?;
        Ok(())
    }

    /// Puts `value` first in the list under `key`, which must have a scalar already.
    pub(super) fn prepend(&mut self, key: &str, value: &Json) -> Result<()> {
        let items = scalars(&self.text, |path| path == [key, ""]).unwrap_or_default();
        let unfit = || Error::damaged(&self.name, format!("its {key} is no list of numbers"));
        let mut text = self.text.clone();
        text.insert_str(
            items.first().ok_or_else(unfit)?.start,
            &format!("{value}, "),
        );
        *self = Self::parse(self.name.clone(), text)?;
        Ok(())
    }

    /// Makes it say how the tensors of `checkpoint` are quantized, or that they are not.
    pub(super) fn state_quantization(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        const KEY: &str = quantization::CONFIG_KEY;
        let wanted = quantization::config_for(checkpoint, &self.json[KEY]).unwrap_or_default();
        if wanted == self.json[KEY] {
            return Ok(());
        }
        while let Some(text) = python_json::without_object(&self.text, KEY) {
            *self = Self::parse(self.name.clone(), text)?;
        }
        if !wanted.is_null() {
            return self.set(&[KEY], &wanted);
        }
        // A quantized model's config may state no dtype.
        let has_dtype = self.json["dtype"].is_string() || self.json["torch_dtype"].is_string();
        match main_dtype(checkpoint) {
            Some(dtype) if !has_dtype => self.set(&["dtype"], &dtype.name().into()),
            _ => Ok(()),
        }
    }
}

/// The float type that most of the model's elements have.
pub(super) fn main_dtype(checkpoint: &Checkpoint) -> Option<DType> {
    let mut counts = HashMap::<DType, u64>::new();
    for entry in checkpoint
        .entries
        .iter()
        .filter(|it| it.role.is_model() && it.tensor.dtype().is_wide_float())
    {
        let count = counts.entry(entry.tensor.dtype()).or_default();
        *count = count.saturating_add(entry.tensor.element_count());
    }
    counts
        .into_iter()
        .max_by_key(|(dtype, count)| (*count, dtype.size(), dtype.name()))
        .map(|(dtype, _)| dtype)
}

/// `config` with `dtype` in place of another float type, also in its sub-configs.
pub(super) fn with_dtype(config: &str, dtype: DType) -> String {
    const MAX_NESTING: usize = 8;
    let is_dtype = |path: &[&str]| match path {
        [parents @ .., "dtype" | "torch_dtype"] if parents.len() < MAX_NESTING => parents
            .iter()
            .all(|key| key.ends_with("_config") && *key != "quantization_config"),
        _ => false,
    };
    let mut edited = String::new();
    let mut copied = 0;
    for range in scalars(config, is_dtype).unwrap_or_default() {
        let old = DType::from_name(
            config[range.clone()]
                .trim_matches('"')
                .trim_start_matches("torch."),
        );
        if old.is_some_and(|old| old.is_wide_float() && old != dtype) {
            edited += &config[copied..range.start];
            edited += &format!("\"{dtype}\"");
            copied = range.end;
        }
    }
    edited + &config[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_models_dtypes_change() {
        let config = r#"{ "limit": [0.0, Infinity], "note": "a \"dtype\": \"float32\"", "torch_dtype" : "float32",
            "text_config": {"dtype": "float16"}, "quantization_config": {"dtype": "float16"}, "dtype": null }"#;
        let edited = with_dtype(config, DType::BF16);
        let expected = config
            .replace(r#" : "float32""#, r#" : "bfloat16""#)
            .replacen("\"float16\"", "\"bfloat16\"", 1);
        assert_eq!(edited, expected);
    }
}
