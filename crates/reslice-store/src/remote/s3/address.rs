//! Which server has the bucket, and whether the bucket's name goes in the host name or in the path.

use aws_config::SdkConfig;
use aws_types::service_config::ServiceConfigKey;
use reqwest::Url;

use super::profile::Profile;
use super::variables::{flag, is_plain, variable};

const VIRTUAL_VARIABLE: &str = "AWS_VIRTUAL_HOSTED_STYLE_REQUEST";

pub(super) struct Address {
    /// `None` for Amazon. With `is_virtual`, its host name begins with the bucket.
    pub(super) endpoint: Option<Url>,
    pub(super) is_virtual: bool,
}

impl Address {
    pub(super) fn of(bucket: &str, config: &SdkConfig, profile: &Profile) -> Result<Self, String> {
        let mut endpoint = endpoint(config, profile)?;
        let by_variable = flag(VIRTUAL_VARIABLE)?;
        let wants_virtual = match by_variable {
            Some(wants_virtual) => wants_virtual,
            None => style_is_virtual(config, profile)?,
        };
        let is_virtual = wants_virtual && fits_host_name(bucket, endpoint.as_ref());
        if is_virtual && let Some(url) = &mut endpoint {
            let host = url.host_str().unwrap_or_default().to_owned();
            // Other programs that read this variable want the bucket in the endpoint, so it may be there already.
            if by_variable.is_some() && host.starts_with(&format!("{bucket}.")) {
                return Err(format!(
                    "{VIRTUAL_VARIABLE} puts the bucket before the endpoint's host, and {host} begins with it already; \
                     take it out of the endpoint, or set AWS_S3_ADDRESSING_STYLE=virtual instead if it belongs there"
                ));
            }
            url.set_host(Some(&format!("{bucket}.{host}")))
                .map_err(|cause| format!("{bucket}.{host} is no host name: {cause}"))?;
        }
        Ok(Self {
            endpoint,
            is_virtual,
        })
    }

    pub(super) fn is_http(&self) -> bool {
        let endpoint = self.endpoint.as_ref();
        endpoint.is_some_and(|url| url.scheme() == "http")
    }
}

/// In AWS's order: `{variable}_S3`, `variable`, `key` in the profile's `services` section, `key` in the profile.
fn setting(config: &SdkConfig, variable: &str, key: &str) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env(variable)
        .profile(key)
        .build()
        .ok()?;
    let value = config.service_config()?.load_config(key)?;
    Some(value.trim().to_owned())
}

fn endpoint(config: &SdkConfig, profile: &Profile) -> Result<Option<Url>, String> {
    let ignore = setting(
        config,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
        "ignore_configured_endpoint_urls",
    );
    if ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    // The last two are not AWS's own, but whoever set one of them does not mean Amazon.
    let text = setting(config, "AWS_ENDPOINT_URL", "endpoint_url")
        .or_else(|| variable("AWS_ENDPOINT"))
        .or_else(|| profile.get_s3("endpoint_url").map(str::to_owned));
    let Some(text) = text else {
        return Ok(None);
    };
    match Url::parse(&text) {
        Ok(url)
            if ["http", "https"].contains(&url.scheme())
                && text.contains("://")
                && is_plain(&text) =>
        {
            Ok(Some(url))
        }
        _ => Err(
            "AWS_ENDPOINT_URL, or the profile's endpoint_url, must be like http://HOST:PORT or https://HOST"
                .into(),
        ),
    }
}

fn style_is_virtual(config: &SdkConfig, profile: &Profile) -> Result<bool, String> {
    let style = setting(config, "AWS_S3_ADDRESSING_STYLE", "addressing_style");
    match style.as_deref().or(profile.get_s3("addressing_style")) {
        Some("virtual") => Ok(true),
        Some("path" | "auto") | None => Ok(false),
        Some(other) => Err(format!(
            "addressing_style is {other}, but must be virtual, path or auto"
        )),
    }
}

/// As in the AWS tools, the bucket goes in the path if the server is an IP address or the name cannot be part of a
/// host name. A certificate's wildcard covers no dots.
fn fits_host_name(bucket: &str, endpoint: Option<&Url>) -> bool {
    let is_label = |label: &str| {
        let is_letter = |letter| matches!(letter, 'a'..='z' | '0'..='9' | '-');
        (1..=63).contains(&label.len())
            && label.chars().all(is_letter)
            && label.trim_matches('-') == label
    };
    match endpoint {
        Some(url) if url.domain().is_none() => false,
        Some(url) if url.scheme() == "http" => bucket.split('.').all(is_label),
        _ => is_label(bucket),
    }
}
