//! Asks AWS's chain of providers for keys, and says in one line why it gave none.

use std::error::Error as StdError;
use std::time::Duration;

use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::timeout::TimeoutConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;

use super::profile::Profile;
use super::trust::Trust;
use super::variables::{is_plain, variable};

const NO_CREDENTIALS: &str = "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                              AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true";
/// aws-config would wait for ever for STS and SSO to answer.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn fetch() -> Result<Credentials, String> {
    let keys = if has_key_variables()? {
        // These come first in the chain too, but to build the chain loads the system's certificates.
        let provider = EnvironmentVariableCredentialsProvider::new();
        let keys = provider.provide_credentials().await;
        keys.map_err(|error| causes(&error))?
    } else {
        fetch_from_chain().await?
    };
    // The client library panics on values that cannot go into a request.
    let sent = [
        ("AWS_ACCESS_KEY_ID", keys.access_key_id().trim()),
        ("AWS_SESSION_TOKEN", keys.session_token().unwrap_or("")),
    ];
    match sent.iter().find(|(_, value)| !is_plain(value)) {
        Some((name, _)) => Err(format!("{name} holds a space or another odd character")),
        None => Ok(keys),
    }
}

pub(super) fn has_key_variables() -> Result<bool, String> {
    let has_key = variable("AWS_ACCESS_KEY_ID").is_some();
    let has_secret = variable("AWS_SECRET_ACCESS_KEY").is_some();
    if has_key != has_secret {
        return Err("only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set".into());
    }
    Ok(has_key)
}

async fn fetch_from_chain() -> Result<Credentials, String> {
    // The files are read anew each time, as login tools write fresh keys into them.
    let profile = Profile::load().await?;
    profile.check_keys()?;
    let config = profile
        .loader()
        .http_client(Trust::load(&profile)?.http_client()?)
        .timeout_config(TimeoutConfig::builder().read_timeout(READ_TIMEOUT).build())
        .load()
        .await;
    let provider = config.credentials_provider().ok_or(NO_CREDENTIALS)?;
    let keys = provider.provide_credentials().await;
    keys.map_err(|error| explain(&error, &profile))
}

fn explain(error: &CredentialsError, profile: &Profile) -> String {
    let causes = causes(error);
    let name = profile.name();
    // What a program prints can hold its secrets.
    if let Some((outcome, _)) = causes.split_once(". Stderr:") {
        let status = outcome.rsplit("with code ").next().unwrap_or_default();
        return format!(
            "the credential_process of the profile {name} failed ({status}); run it by hand to see why"
        );
    }
    if profile.get("sso_session").is_some() || profile.get("sso_start_url").is_some() {
        return format!(
            "single sign-on gave no keys; run `aws sso login --profile {name}` ({causes})"
        );
    }
    if profile.get("login_session").is_some() {
        return format!(
            "the profile {name} comes from `aws login`; first run: eval \"$(aws configure export-credentials --format env)\""
        );
    }
    match error {
        CredentialsError::CredentialsNotLoaded(_) => NO_CREDENTIALS.into(),
        _ => format!("cannot get credentials: {causes}"),
    }
}

/// The chain of causes, without the links that say nothing.
fn causes(error: &CredentialsError) -> String {
    const EMPTY_WORDS: [&str; 6] = [
        "a non-recoverable error occurred while loading credentials",
        "an error occurred while loading an access token",
        "an error occurred while loading credentials",
        "service error",
        "dispatch failure",
        "io error",
    ];
    let mut causes: Vec<String> = Vec::new();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let text = cause.to_string();
        let is_repeated = causes.iter().any(|earlier| earlier.contains(&text));
        if !is_repeated && !EMPTY_WORDS.contains(&text.as_str()) {
            causes.push(text);
        }
    }
    if causes.is_empty() {
        return error.to_string();
    }
    causes.join(": ")
}
