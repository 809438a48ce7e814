//! Reading and editing the JSON that transformers writes, as text.
//!
//! Python writes `NaN` and `Infinity`, which JSON parsers refuse, and an edit should leave all else as it was.

use std::ops::Range;

use reslice_core::DType;

/// Where the scalars lie whose keys, outermost first, `is_wanted`. `None` unless `text` is one complete object.
pub(super) fn scalars(text: &str, is_wanted: impl Fn(&[&str]) -> bool) -> Option<Vec<Range<usize>>> {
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
            "{" | "[" => path.push(""),
            "}" | "]" => _ = path.pop(),
            "," | ":" => {}
            _ if rest.starts_with(':') => *path.last_mut()? = token.trim_matches('"'),
            _ if is_wanted(&path) => found.push(start..start + len),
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

/// The top-level scalar under `key`, without its quotes.
pub(super) fn setting<'a>(config: &'a str, key: &str) -> Option<&'a str> {
    Some(config[scalars(config, |path| path == [key])?.pop()?].trim_matches('"'))
}

/// `config` with `dtype` in place of another float type, also in its sub-configs, and the type that it had.
pub(super) fn with_dtype(config: &str, dtype: DType) -> Option<(String, DType)> {
    const MAX_NESTING: usize = 8;
    let is_dtype = |path: &[&str]| match path {
        [parents @ .., "dtype" | "torch_dtype"] if parents.len() < MAX_NESTING => {
            parents.iter().all(|key| key.ends_with("_config") && *key != "quantization_config")
        }
        _ => false,
    };
    let (mut edited, mut copied, mut before) = (String::new(), 0, None);
    for range in scalars(config, is_dtype)? {
        let old = DType::from_name(config[range.clone()].trim_matches('"').trim_start_matches("torch."));
        if let Some(old) = old.filter(|old| old.is_wide_float() && *old != dtype) {
            edited += &format!("{}\"{dtype}\"", &config[copied..range.start]);
            copied = range.end;
            before.get_or_insert(old);
        }
    }
    Some((edited + &config[copied..], before?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_models_dtypes_change() {
        let config = r#"{ "limit": [0.0, Infinity], "note": "a \"dtype\": \"float32\"", "torch_dtype" : "float32",
            "text_config": {"dtype": "float16"}, "quantization_config": {"dtype": "float16"}, "dtype": null }"#;
        let (edited, before) = with_dtype(config, DType::BF16).unwrap();
        let expected = config.replace(r#" : "float32""#, r#" : "bfloat16""#).replacen("\"float16\"", "\"bfloat16\"", 1);
        assert_eq!((edited.as_str(), before), (expected.as_str(), DType::F32));
        assert_eq!(with_dtype(&edited, DType::BF16), None);
    }

    #[test]
    fn no_prefix_of_an_object_is_complete() {
        let text = r#"{"log": [{"global_step": 1, "loss": NaN}], "é": "}", "global_step": 20}"#;
        assert_eq!(setting(text, "global_step"), Some("20"));
        assert!(text.char_indices().all(|(end, _)| scalars(&text[..end], |_| false).is_none()));
    }
}
