//! The hub's variables, read as `constants.py` and `utils/_auth.py` of huggingface_hub 2.8 read them.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::HeaderValue;

use crate::Location;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A token, as the value of an `Authorization` header.
#[derive(Debug)]
pub(super) struct Token {
    /// It is marked as sensitive, so `Debug` does not show it.
    pub(super) header: HeaderValue,
    /// The variable or the file that gave it.
    pub(super) origin: String,
}

/// The folder that holds the `models--ORG--NAME` folders.
pub(super) fn cache_folder() -> PathBuf {
    match variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")) {
        Some(folder) => expand(&folder),
        None => home().join("hub"),
    }
}

/// The variable that forbids asking the hub, if one does.
pub(super) fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| variable(name).is_some())
        .filter(|name| is_true(name))
}

pub(super) fn endpoint() -> Result<Url, String> {
    let text = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    // The value is not repeated, since it may hold a password.
    let url = Url::parse(text.trim().trim_end_matches('/'))
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or("HF_ENDPOINT is not an http:// or https:// URL")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("HF_ENDPOINT may not hold credentials; set HF_TOKEN".into());
    }
    Ok(url)
}

/// How long the server may stay silent.
pub(super) fn timeout() -> Duration {
    variable("HF_HUB_DOWNLOAD_TIMEOUT")
        .and_then(|text| text.trim().parse::<u32>().ok())
        .filter(|seconds| *seconds > 0)
        .map_or(DEFAULT_TIMEOUT, |seconds| {
            Duration::from_secs(seconds.into())
        })
}

pub(super) fn token() -> Result<Option<Token>, String> {
    if is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"] {
        if let Some(token) = parse_token(&variable(name).unwrap_or_default(), name)? {
            return Ok(Some(token));
        }
    }
    let file = Location::local(match variable("HF_TOKEN_PATH") {
        Some(path) => expand(&path),
        None => home().join("token"),
    });
    if !file.is_file().map_err(|error| error.to_string())? {
        return Ok(None);
    }
    let text = file.read_text().map_err(|error| error.to_string())?;
    parse_token(&text, &file.to_string())
}

fn parse_token(text: &str, origin: &str) -> Result<Option<Token>, String> {
    let text = text.replace(['\r', '\n'], "");
    let text = text.trim();
    if text.is_empty() {
        return Ok(None);
    }
    let mut header = HeaderValue::from_str(&format!("Bearer {text}"))
        .map_err(|_| format!("the token in {origin} has characters that no token has"))?;
    header.set_sensitive(true);
    Ok(Some(Token {
        header,
        origin: origin.into(),
    }))
}

fn home() -> PathBuf {
    if let Some(folder) = variable("HF_HOME") {
        return expand(&folder);
    }
    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| "~/.cache".into());
    expand(&caches).join("huggingface")
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(name: &str) -> bool {
    let value = variable(name).unwrap_or_default().to_ascii_uppercase();
    matches!(value.trim(), "1" | "ON" | "YES" | "TRUE")
}

/// Expands `~`, `$NAME` and `${NAME}`, which a Dockerfile or a `.env` file leaves in a value. An unset name stays.
fn expand(path: &str) -> PathBuf {
    let mut pieces = path.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let braced = piece.strip_prefix('{').and_then(|it| it.split_once('}'));
        let name_len = piece
            .find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
            .unwrap_or(piece.len());
        let (name, rest) = braced.unwrap_or(piece.split_at(name_len));
        match std::env::var(name) {
            Ok(value) => expanded.extend([&value, rest]),
            Err(_) => expanded.extend(["$", piece]),
        }
    }
    let expanded = PathBuf::from(expanded);
    match (expanded.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => expanded,
    }
}
