//! The parts of `hf://ORG/NAME[@REVISION][/PATH]` (`utils/_hf_uris.py`, huggingface_hub 2.8).

use std::fmt::{self, Display};

use crate::model_name::is_model_name;

/// A model, and the branch, tag or commit that was asked for.
#[derive(Debug)]
pub(super) struct Address {
    pub(super) model: String,
    revision: Option<String>,
}

impl Address {
    pub(super) fn new(model: &str, revision: Option<&str>) -> Result<Self, String> {
        if !is_model_name(model) {
            return Err(format!(
                "{model:?} is not a model's name; write hf://ORG/NAME[@REVISION][/PATH]"
            ));
        }
        if let Some(revision) = revision
            && (!is_plain_path(revision) || revision.contains(char::is_whitespace))
        {
            return Err(format!("{revision:?} is not a branch, a tag or a commit"));
        }
        Ok(Self {
            model: model.into(),
            revision: revision.map(String::from),
        })
    }

    /// Splits what follows `hf://` into the address and the path within the model.
    pub(super) fn parse(text: &str) -> Result<(Self, &str), String> {
        let text = text.strip_prefix("models/").unwrap_or(text);
        if let Some((kind @ ("datasets" | "spaces" | "buckets" | "kernels"), _)) =
            text.split_once('/')
        {
            return Err(format!("only models are read from the hub, not {kind}"));
        }
        let (head, path) = split_after(text, 2);
        let Some((model, _)) = head.split_once('@') else {
            return Ok((Self::new(head.trim_end_matches('/'), None)?, path));
        };
        let rest = &text[model.len() + 1..];
        // Only these revisions are written with their slashes. Any other has `%2F` for one.
        let has_slashes = rest.starts_with("refs/pr/") || rest.starts_with("refs/convert/");
        let (revision, path) = split_after(rest, if has_slashes { 3 } else { 1 });
        let revision = revision.replace("%2F", "/").replace("%2f", "/");
        Ok((Self::new(model, Some(&revision))?, path))
    }

    pub(super) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}", self.model)?;
        match &self.revision {
            Some(revision) if revision.starts_with("refs/pr/") => write!(f, "@{revision}"),
            Some(revision) => write!(f, "@{}", revision.replace('/', "%2F")),
            None => Ok(()),
        }
    }
}

/// The first `parts` parts of a path, and the rest.
fn split_after(path: &str, parts: usize) -> (&str, &str) {
    match path.match_indices('/').nth(parts - 1) {
        Some((slash, _)) => (&path[..slash], &path[slash + 1..]),
        None => (path, ""),
    }
}

/// Whether `path` stays below the folder or the URL that it is joined to.
pub(super) fn is_plain_path(path: &str) -> bool {
    let is_name = |part: &str| !matches!(part, "" | "." | "..");
    path.split('/').all(is_name) && !path.contains(char::is_control)
}

/// Whether `text` is a git commit's hash.
pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && is_hash(text)
}

pub(super) fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

#[test]
fn a_url_is_split_into_model_revision_and_path() {
    for (text, expected) in [
        ("gpt2", ["gpt2", "main", ""]),
        ("org/name/", ["org/name", "main", ""]),
        ("models/org/name/a/b@c", ["org/name", "main", "a/b@c"]),
        ("org/name@v1.0/a/b", ["org/name", "v1.0", "a/b"]),
        ("org/name@refs/pr/12/a", ["org/name", "refs/pr/12", "a"]),
        ("org/name@me%2Ffix/a", ["org/name", "me/fix", "a"]),
    ] {
        let (address, path) = Address::parse(text).unwrap();
        assert_eq!([&address.model, address.revision(), path], expected);
        let printed = address.to_string();
        let (again, _) = Address::parse(&printed["hf://".len()..]).unwrap();
        assert_eq!(again.revision(), address.revision());
    }
    for text in ["", "../x", "a/b ", "a/b@", "a/b@..%2Fx", "datasets/a/b"] {
        assert!(Address::parse(text).is_err(), "{text}");
    }
}
