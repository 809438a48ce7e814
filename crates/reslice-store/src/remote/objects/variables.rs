//! Checks and hides the settings that a builder took from the environment.

/// A shorter secret, such as a test's, would also blot out ordinary words.
const SHORTEST_SECRET: usize = 12;

/// `text` without `secrets`.
pub(in crate::remote) fn redact(mut text: String, secrets: &[String]) -> String {
    for secret in secrets {
        if secret.len() >= SHORTEST_SECRET {
            text = text.replace(secret, "...");
        }
    }
    text
}

/// The library panics on a value that cannot go into a request.
pub(in crate::remote) fn check_plain(variable: &str, value: Option<&str>) -> Result<(), String> {
    if value.is_some_and(|value| !value.chars().all(|letter| letter.is_ascii_graphic())) {
        return Err(format!("{variable} holds a space or another odd character"));
    }
    Ok(())
}

/// Refuses what is no server's address. One that passes holds no credentials, so errors may quote it.
pub(in crate::remote) fn check_endpoint(variable: &str, endpoint: &str) -> Result<(), String> {
    check_plain(variable, Some(endpoint))?;
    let has_scheme = endpoint.starts_with("http://") || endpoint.starts_with("https://");
    if !has_scheme || endpoint.contains(['@', '?']) || reqwest::Url::parse(endpoint).is_err() {
        return Err(format!(
            "{variable} must be like http://HOST:PORT or https://HOST, with no credentials"
        ));
    }
    Ok(())
}
