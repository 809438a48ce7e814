//! Reading and editing the JSON that transformers writes, as text.
//!
//! Python writes `NaN` and `Infinity`, which JSON parsers refuse, and an edit should leave all else as it was.

use std::ops::Range;

use reslice_core::{DType, Error, Location, Result};
use serde_json::Value as Json;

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
        let json = Json::Object(crate::common::python_json::parse(&text, &name)?);
        Ok(Self { name, text, json })
    }

    /// Puts a scalar at `path`, in an object that is there.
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
}

/// Where the scalars lie whose keys, outermost first, `is_wanted`. `None` unless `text` is one complete object.
pub(super) fn scalars(
    text: &str,
    is_wanted: impl Fn(&[&str]) -> bool,
) -> Option<Vec<Range<usize>>> {
    tokens(text, |path, token| token != "{" && is_wanted(path))
}

/// The same for scalars and the braces that open objects. `is_wanted` is also told the token.
fn tokens(text: &str, is_wanted: impl Fn(&[&str], &str) -> bool) -> Option<Vec<Range<usize>>> {
    let is_separator = |c: char| c.is_whitespace() || ",:{}[]\"".contains(c);
    let (mut path, mut found) = (Vec::new(), Vec::new());
    let mut rest = text.trim().starts_with('{').then(|| text.trim_start())?;
    loop {
        let len = match rest.chars().next()? {
            '"' => string_len(rest)?,
            first if is_separator(first) => first.len_utf8(),
            _ => rest.find(is_separator)?,
        };
        let (start, (token, after)) = (text.len() - rest.len(), rest.split_at(len));
        rest = after.trim_start();
        match token {
            "{" if is_wanted(&path, token) => {
                found.push(start..start + len);
                path.push("");
            }
            "{" | "[" => path.push(""),
            "}" | "]" => _ = path.pop(),
            "," | ":" => {}
            _ if rest.starts_with(':') => *path.last_mut()? = token.trim_matches('"'),
            _ if is_wanted(&path, token) => found.push(start..start + len),
            _ => {}
        }
        if path.is_empty() {
            return rest.is_empty().then_some(found);
        }
    }
}

/// The length of the string that `text` starts with, quotes included.
fn string_len(text: &str) -> Option<usize> {
    let mut at = 1;
    loop {
        match text.as_bytes().get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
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
            edited += &format!("{}\"{dtype}\"", &config[copied..range.start]);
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

    #[test]
    fn no_prefix_of_an_object_is_complete() {
        let text = r#"{"log": [{"global_step": 1, "loss": NaN}], "é": "}", "global_step": 20}"#;
        let found = scalars(text, |path| path == ["global_step"]).unwrap();
        assert_eq!(&text[found[0].clone()], "20");
        assert!(
            text.char_indices()
                .all(|(end, _)| scalars(&text[..end], |_| false).is_none())
        );
    }
}
