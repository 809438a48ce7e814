//! The model files that are part of reslice.

use std::sync::LazyLock;

use reslice_core::{Error, Result};

use crate::Architecture;

/// The name and the text of each file in `models/`.
macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$((concat!($name, ".toml"), include_str!(concat!("../models/", $name, ".toml")))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "deepseek_v4",
    "ernie4_5_moe",
    "gpt_neox",
    "granitemoe",
    "kimi_k25",
    "kimi_linear",
    "lfm2_moe",
    "llama",
    "llava",
    "mistral3",
    "mixtral",
    "nemotron_h",
    "phimoe",
    "qwen2_vl",
    "qwen3_vl_moe",
    "qwen_moe",
    "t5"
];

pub(crate) fn all() -> Result<&'static [Architecture]> {
    static PARSED: LazyLock<Result<Vec<Architecture>>> = LazyLock::new(|| {
        FILES
            .iter()
            .map(|(name, text)| Architecture::parse(text, name))
            .collect()
    });
    PARSED.as_deref().map_err(Error::clone)
}

/// The file `NAME.toml`.
pub(crate) fn named(name: &str) -> Result<&'static Architecture> {
    let found = all()?
        .iter()
        .find(|file| file.name.strip_suffix(".toml") == Some(name));
    found.ok_or_else(|| Error::invalid(format!("no model file called {name:?} is built in")))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_file_is_listed_and_no_type_has_two() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/models")).unwrap();
        assert_eq!(folder.count(), FILES.len());
        let mut types = HashSet::new();
        for model_type in all().unwrap().iter().flat_map(Architecture::model_types) {
            assert!(types.insert(model_type), "{model_type}");
        }
    }
}
