//! Credentials, region and endpoint, from the environment and from AWS's two files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{Certificate, ClientOptions, RetryConfig};

use crate::{Error, Location};

pub(super) const NO_CREDENTIALS: &str = "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                                         AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true";

const KEY: &str = "aws_access_key_id";
const SECRET: &str = "aws_secret_access_key";
const TOKEN: &str = "aws_session_token";
/// What a profile has in place of keys when they come from a login or another program.
const INDIRECT: [&str; 4] = [
    "sso_session",
    "sso_start_url",
    "role_arn",
    "credential_process",
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

type Values = BTreeMap<String, String>;

/// Values by the names of their environment variables, in lower case. It has no `Debug`, as some are secret.
pub(super) struct Settings(Values);

impl Settings {
    pub(super) fn load(
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self, String> {
        let text = |(name, value): (OsString, OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let is_wanted = |(name, value): &(String, String)| {
            !value.is_empty() && (name.starts_with("AWS_") || name == "HOME")
        };
        let values = environment
            .filter_map(text)
            .filter(is_wanted)
            .map(|(name, value)| (name.to_lowercase(), value));
        let mut settings = Self(values.collect());
        settings.add_profile()?;
        let has_role = settings
            .0
            .keys()
            .any(|name| name.contains("web_identity") || name.contains("container_credentials"));
        let has_source =
            settings.get(KEY).is_some() || has_role || settings.is_set("aws_skip_signature");
        if !has_source && settings.is_set("aws_ec2_metadata_disabled") {
            return Err(NO_CREDENTIALS.into());
        }
        Ok(settings)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn is_set(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| value.eq_ignore_ascii_case("true") || value == "1")
    }

    /// Takes from the profile what the environment leaves open. The keys come from one place or the other, never both.
    fn add_profile(&mut self) -> Result<(), String> {
        let chosen = self.get("aws_profile").map(str::to_owned);
        let name = chosen.as_deref().unwrap_or("default");
        let mut profile = self.read_profile("aws_config_file", "config", name)?;
        profile.extend(self.read_profile("aws_shared_credentials_file", "credentials", name)?);
        if self.get(KEY).is_none() && self.get(SECRET).is_none() {
            if chosen.is_some() && profile.is_empty() {
                return Err(format!(
                    "AWS_PROFILE names the profile {name}, which neither of AWS's two files has"
                ));
            }
            if INDIRECT
                .iter()
                .any(|setting| profile.contains_key(*setting))
            {
                return Err(format!(
                    "the profile {name} gets its keys from a login or a role; \
                     first run: eval \"$(aws configure export-credentials --format env)\""
                ));
            }
            self.0.remove(TOKEN);
            self.0.extend(
                [KEY, SECRET, TOKEN]
                    .iter()
                    .filter_map(|name| profile.remove_entry(*name)),
            );
        }
        let region = self
            .0
            .remove("aws_default_region")
            .or_else(|| profile.remove("region"));
        let endpoint = self
            .0
            .remove("aws_endpoint")
            .or_else(|| profile.remove("endpoint_url"));
        for (name, value) in [
            ("aws_region", region),
            ("aws_endpoint_url", endpoint),
            ("aws_ca_bundle", profile.remove("ca_bundle")),
        ] {
            if let Some(value) = value {
                self.0.entry(name.into()).or_insert(value);
            }
        }
        Ok(())
    }

    fn read_profile(&self, variable: &str, file: &str, name: &str) -> Result<Values, String> {
        let in_home = || Some(PathBuf::from(self.get("home")?).join(".aws").join(file));
        match self
            .get(variable)
            .map(PathBuf::from)
            .or_else(in_home)
            .filter(|path| path.is_file())
        {
            Some(path) => Ok(section(
                &Location::local(path)
                    .read_text()
                    .map_err(|error: Error| error.to_string())?,
                name,
            )),
            None => Ok(Values::new()),
        }
    }

    fn endpoint(&self) -> Option<&str> {
        self.get("aws_endpoint_url_s3")
            .or_else(|| self.get("aws_endpoint_url"))
    }

    /// What errors call the server.
    pub(super) fn server(&self) -> String {
        match self.endpoint() {
            Some(endpoint) => endpoint.rsplit('@').next().unwrap_or_default().into(),
            None => format!(
                "Amazon S3 in {}",
                self.get("aws_region").unwrap_or("us-east-1")
            ),
        }
    }

    /// Servers may quote a request's credentials in their answer.
    pub(super) fn redact(&self, text: String) -> String {
        [SECRET, TOKEN, KEY]
            .iter()
            .filter_map(|name| self.get(name))
            .fold(text, |text, secret| {
                // A short test key, such as `minio`, would also blot out ordinary words.
                if secret.len() < 12 {
                    text
                } else {
                    text.replace(secret, "...")
                }
            })
    }

    pub(super) fn client(&self, bucket: &str) -> Result<AmazonS3, String> {
        self.check()?;
        // This fails if the program has chosen a provider already, which is as good.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, which S3 does not require"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = AmazonS3Builder::new()
            .with_client_options(self.client_options()?)
            .with_disable_bulk_delete(true);
        for (name, value) in &self.0 {
            if let Ok(name) = name.parse() {
                builder = builder.with_config(name, value);
            }
        }
        let no_retries = RetryConfig {
            max_retries: 0,
            ..Default::default()
        };
        let client = builder
            .with_bucket_name(bucket)
            .with_retry(no_retries)
            .build();
        client.map_err(|error| self.redact(format!("the AWS settings are not valid: {error}")))
    }

    /// The client library panics on values that cannot go into a request.
    fn check(&self) -> Result<(), String> {
        let is_plain = |value: &str| value.chars().all(|letter| letter.is_ascii_graphic());
        if let Some(name) = [KEY, TOKEN, "aws_region"]
            .iter()
            .find(|name| self.get(name).is_some_and(|value| !is_plain(value)))
        {
            return Err(format!(
                "{} holds a space or another odd character",
                name.to_uppercase()
            ));
        }
        let is_url = |text: &str| {
            reqwest::Url::parse(text).is_ok_and(|url| ["http", "https"].contains(&url.scheme()))
        };
        match self.endpoint() {
            Some(endpoint)
                if !(is_plain(endpoint) && is_url(endpoint) && endpoint.contains("://")) =>
            {
                Err("AWS_ENDPOINT_URL must be like http://HOST:PORT or https://HOST".into())
            }
            _ => Ok(()),
        }
    }

    fn client_options(&self) -> Result<ClientOptions, String> {
        let is_http = self
            .endpoint()
            .is_some_and(|endpoint| endpoint.to_lowercase().starts_with("http://"));
        let mut options = ClientOptions::new()
            .with_timeout_disabled()
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_allow_http(is_http)
            .with_no_system_certificates(is_http && self.get(KEY).is_some());
        if let Some(path) = self.get("aws_ca_bundle") {
            let failed = |cause: &dyn std::fmt::Display| {
                format!("cannot read AWS_CA_BUNDLE, {path}: {cause}")
            };
            let bundle = std::fs::read(path).map_err(|cause| failed(&cause))?;
            let certificates =
                Certificate::from_pem_bundle(&bundle).map_err(|cause| failed(&cause))?;
            options = certificates
                .into_iter()
                .fold(options, ClientOptions::with_root_certificate);
        }
        Ok(options)
    }
}

/// The settings under `[name]` or `[profile name]`.
fn section(text: &str, name: &str) -> Values {
    let mut values = Values::new();
    let mut is_inside = false;
    for line in text
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with(['#', ';']))
    {
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = header
                .trim()
                .strip_prefix("profile ")
                .unwrap_or(header)
                .trim()
                == name;
        } else if is_inside && let Some((setting, value)) = line.split_once('=') {
            values.insert(setting.trim().to_lowercase(), value.trim().into());
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes no client, and so no request.
    fn load(variables: &[(&str, &str)]) -> Result<Settings, String> {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join(".aws");
        std::fs::create_dir(&folder).unwrap();
        let keys = "[default]\r\naws_access_key_id=A\r\naws_secret_access_key = a\r\naws_session_token = t==\r\n\
                    # aws_access_key_id = no\r\n[ lab ]\r\naws_access_key_id = B\r\naws_secret_access_key = b\r\n";
        let config = "[profile lab]\nregion = eu-west-1\nendpoint_url = http://127.0.0.1:1\n[profile sso]\nsso_session = x\n";
        std::fs::write(folder.join("credentials"), keys).unwrap();
        std::fs::write(folder.join("config"), config).unwrap();
        let variables = variables
            .iter()
            .map(|(name, value)| (name.into(), value.into()));
        Settings::load(
            [("HOME".into(), home.path().into())]
                .into_iter()
                .chain(variables),
        )
    }

    #[test]
    fn the_environment_wins_over_a_profile_and_keys_never_mix() {
        let settings = load(&[]).unwrap();
        assert_eq!(
            [KEY, SECRET, TOKEN].map(|name| settings.get(name)),
            [Some("A"), Some("a"), Some("t==")]
        );
        let settings = load(&[("AWS_ACCESS_KEY_ID", "E"), ("AWS_SECRET_ACCESS_KEY", "e")]).unwrap();
        assert_eq!(
            [KEY, SECRET, TOKEN].map(|name| settings.get(name)),
            [Some("E"), Some("e"), None]
        );
        let settings =
            load(&[("AWS_PROFILE", "lab"), ("AWS_DEFAULT_REGION", "us-west-2")]).unwrap();
        assert_eq!(
            [KEY, "aws_region"].map(|name| settings.get(name)),
            [Some("B"), Some("us-west-2")]
        );
        assert_eq!(settings.server(), "http://127.0.0.1:1");
    }

    #[test]
    fn settings_that_cannot_work_are_named() {
        let problem = |variables: &[_]| {
            load(variables)
                .and_then(|settings| settings.check())
                .unwrap_err()
        };
        assert!(problem(&[("AWS_PROFILE", "typo")]).contains("profile typo"));
        assert!(problem(&[("AWS_PROFILE", "sso")]).contains("export-credentials"));
        assert!(problem(&[("AWS_ENDPOINT_URL", "localhost:9000")]).contains("AWS_ENDPOINT_URL"));
        assert!(problem(&[("AWS_ACCESS_KEY_ID", "key\r")]).contains("AWS_ACCESS_KEY_ID"));
        assert_eq!(
            problem(&[
                ("HOME", "/nonexistent"),
                ("AWS_EC2_METADATA_DISABLED", "true")
            ]),
            NO_CREDENTIALS
        );
    }
}
