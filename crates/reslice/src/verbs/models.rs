//! The model files that are built in.

use std::collections::BTreeMap;

use reslice_core::{Error, Result};
use reslice_models::{Architecture, Evidence};
use reslice_plan::edit::nearest;
use serde::Serialize;

/// One model file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelFile {
    /// The file's name, without `.toml`.
    pub name: &'static str,
    /// The values of `model_type` that it is for.
    pub types: &'static [String],
    /// The other frameworks' forms that it has steps for, and how those are known to be right.
    pub forms: &'static BTreeMap<String, Evidence>,
    /// Its text, from which a file for [`Options::rules`](crate::Options::rules) can start.
    pub text: &'static str,
}

/// All of them. The parts that others include come last, and have no types.
pub fn models() -> Result<Vec<ModelFile>> {
    let describe = |file: &'static Architecture| ModelFile {
        name: file.name().trim_end_matches(".toml"),
        types: file.model_types(),
        forms: file.forms(),
        text: file.text(),
    };
    Ok(Architecture::built_in()?
        .into_iter()
        .map(describe)
        .collect())
}

/// The one that has this name, or is for this `model_type`.
pub fn model(name: &str) -> Result<ModelFile> {
    let all = models()?;
    let is_meant =
        |file: &&ModelFile| file.name == name || file.types.iter().any(|own| own == name);
    if let Some(file) = all.iter().find(is_meant) {
        return Ok(file.clone());
    }
    let types = all.iter().flat_map(|file| file.types).map(String::as_str);
    let advice = nearest(name, types).map(|near| format!("; did you mean {near}?"));
    Err(Error::invalid(format!(
        "no model called {name:?} is built in{}",
        advice.unwrap_or_default()
    )))
}
