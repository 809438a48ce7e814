//! JSON as Python's `json` module writes it: with `NaN`, `Infinity` and `-Infinity`, which Mamba's config holds.

use std::fmt::Display;
use std::ops::Range;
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

/// Where the scalars lie whose keys, outermost first, `is_wanted`. `None` unless `text` is one complete object.
pub(crate) fn scalars(
    text: &str,
    is_wanted: impl Fn(&[&str]) -> bool,
) -> Option<Vec<Range<usize>>> {
    tokens(text, |path, token| token != "{" && is_wanted(path))
}

/// The same for scalars and the braces that open objects. `is_wanted` is also told the token.
pub(crate) fn tokens(
    text: &str,
    is_wanted: impl Fn(&[&str], &str) -> bool,
) -> Option<Vec<Range<usize>>> {
    let (found, len) = scan(text, is_wanted)?;
    text[len..].trim().is_empty().then_some(found)
}

/// The wanted tokens of the object that `text` starts with, and where that ends.
fn scan(
    text: &str,
    is_wanted: impl Fn(&[&str], &str) -> bool,
) -> Option<(Vec<Range<usize>>, usize)> {
    let is_separator = |c: char| c.is_whitespace() || ",:{}[]\"".contains(c);
    let mut rest = text.trim_start();
    if !rest.starts_with('{') {
        return None;
    }
    let mut path = Vec::new();
    let mut found = Vec::new();
    loop {
        let len = match rest.chars().next()? {
            '"' => string_len(rest)?,
            first if is_separator(first) => first.len_utf8(),
            _ => rest.find(is_separator)?,
        };
        let start = text.len() - rest.len();
        let (token, after) = rest.split_at(len);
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
            return Some((found, start + len));
        }
    }
}

/// `text` without the object under its top-level `key`. `None` unless it has one there.
pub(crate) fn without_object(text: &str, key: &str) -> Option<String> {
    let brace = tokens(text, |path, token| path == [key] && token == "{")?.pop()?;
    let start = text[..brace.start].rfind(&format!("\"{key}\""))?;
    let (_, len) = scan(&text[brace.start..], |_, _| false)?;
    let before = text[..start].trim_end();
    let after = &text[brace.start + len..];
    // One of the commas around it goes too.
    Some(match after.trim_start().strip_prefix(',') {
        Some(rest) => format!("{before}{rest}"),
        None => format!("{}{after}", before.trim_end_matches(',')),
    })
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::scalars;

    #[test]
    fn constants_are_read_and_strings_are_kept() {
        let parsed: Value =
            super::parse(r#"{"a\"NaN": [NaN, -Infinity, Infinity, "Infinity"]}"#, "x").unwrap();
        assert_eq!(parsed, json!({"a\"NaN": [null, null, null, "Infinity"]}));
        assert!(super::parse::<Value>(r#"{"a": 1,}"#, "x").is_err());
    }

    #[test]
    fn an_object_goes_with_one_comma() {
        let without = |text| super::without_object(text, "q").unwrap();
        assert_eq!(
            without(r#"{"a": NaN, "q": {"b": ["}"]}, "c": 1}"#),
            r#"{"a": NaN, "c": 1}"#
        );
        assert_eq!(
            without(r#"{"a": {"q": {}}, "q": {}}"#),
            r#"{"a": {"q": {}}}"#
        );
        assert_eq!(without(r#"{"q": {}}"#), "{}");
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
