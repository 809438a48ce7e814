//! Environment variables.

/// An empty variable counts as not set.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A switch, in the spellings that the client library takes.
pub(super) fn flag(name: &str) -> Result<Option<bool>, String> {
    match variable(name).map(|value| value.to_lowercase()).as_deref() {
        None => Ok(None),
        Some("true" | "1" | "yes" | "y" | "on") => Ok(Some(true)),
        Some("false" | "0" | "no" | "n" | "off") => Ok(Some(false)),
        Some(_) => Err(format!("{name} must be true or false")),
    }
}

/// Whether it can go into a request as it is.
pub(super) fn is_plain(value: &str) -> bool {
    value.chars().all(|letter| letter.is_ascii_graphic())
}
