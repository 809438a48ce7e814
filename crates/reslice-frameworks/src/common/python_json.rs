//! JSON as Python's `json` module writes it: with `NaN`, `Infinity` and `-Infinity`, which Mamba's config holds.

use std::fmt::Display;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use reslice_core::{Error, Result};
use serde::de::DeserializeOwned;

/// Strings are matched too, so that the words within them stay.
static STRING_OR_CONSTANT: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).ok());

/// Parses the text of `file`. The three constants become null.
pub(crate) fn parse<T: DeserializeOwned>(text: &str, file: impl Display) -> Result<T> {
    let replace = |found: &Captures| {
        if found[0].starts_with('"') {
            found[0].to_owned()
        } else {
            "null".to_owned()
        }
    };
    let plain = match STRING_OR_CONSTANT.as_ref() {
        Some(pattern) if text.contains("NaN") || text.contains("Infinity") => {
            pattern.replace_all(text, replace)
        }
        _ => text.into(),
    };
    serde_json::from_str(&plain)
        .map_err(|cause| Error::damaged(file, format!("not the JSON expected: {cause}")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn constants_are_read_and_strings_are_kept() {
        let parsed: Value =
            super::parse(r#"{"a\"NaN": [NaN, -Infinity, Infinity, "Infinity"]}"#, "x").unwrap();
        assert_eq!(parsed, json!({"a\"NaN": [null, null, null, "Infinity"]}));
        assert!(super::parse::<Value>(r#"{"a": 1,}"#, "x").is_err());
    }
}
