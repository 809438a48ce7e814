//! Numbers that a model file takes from the config.

use reslice_core::{Error, Result};
use serde::Deserialize;
use serde_json::Value as Json;

/// A number, or a product of numbers and keys of the config: `2 * text_config.moe_intermediate_size`.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a number, or a product of keys of the config")]
pub(crate) enum Size {
    Number(u64),
    Product(String),
}

impl Size {
    /// Its value, which is above 0.
    pub(crate) fn of(&self, config: &Json) -> Result<u64> {
        let mut product = 1u64;
        let text = match self {
            Self::Number(number) => &number.to_string(),
            Self::Product(text) => text,
        };
        for factor in text.split('*').map(str::trim) {
            let number = factor
                .parse()
                .ok()
                .or_else(|| look_up(config, factor).as_u64());
            let Some(number) = number.filter(|&number| number > 0) else {
                return Err(Error::mismatch(format!(
                    "the model's config needs a number above 0 for {factor}"
                )));
            };
            product = product
                .checked_mul(number)
                .ok_or_else(|| Error::limit(format!("{text} is too large")))?;
        }
        Ok(product)
    }
}

/// The value at a path such as `text_config.hidden_size`, or null.
pub(crate) fn look_up<'a>(config: &'a Json, path: &str) -> &'a Json {
    path.split('.').fold(config, |section, key| &section[key])
}
