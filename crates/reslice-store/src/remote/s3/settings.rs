//! The endpoint, the region and the keys of a bucket, as the AWS tools find them in their variables and files.

use std::sync::Arc;

use aws_types::sdk_config::RequestChecksumCalculation;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, Checksum};

use super::address::Address;
use super::chain;
use super::keys::Keys;
use super::profile::Profile;
use super::trust::Trust;
use super::variables::{flag, variable};

/// What the user's settings say of one bucket.
pub(super) struct Settings {
    pub(super) builder: AmazonS3Builder,
    /// What errors call the server.
    pub(super) server: String,
    pub(super) keys: Arc<Keys>,
}

impl Settings {
    /// Reads variables and files, and makes no request.
    pub(super) async fn load(bucket: &str) -> Result<Self, String> {
        let profile = Profile::load().await?;
        let is_anonymous = flag("AWS_SKIP_SIGNATURE")?.unwrap_or(false);
        if is_anonymous || !chain::has_key_variables()? {
            profile.check_exists()?;
        }
        let region = profile.region();
        let is_letter = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        if !region.chars().all(is_letter) {
            return Err(
                "AWS_REGION, or the profile's region, holds a space or another odd character"
                    .into(),
            );
        }
        let config = profile.loader().no_credentials().load().await;
        let address = Address::of(bucket, &config, &profile)?;
        let options = Trust::load(&profile)?
            .client_options()?
            .with_allow_http(address.is_http())
            .with_no_system_certificates(address.is_http());

        let keys = Arc::new(Keys::default());
        let mut builder = AmazonS3Builder::new().with_client_options(options);
        // The signature needs the SHA-256 of each body anyway, so this checksum costs nothing.
        if config.request_checksum_calculation() != Some(RequestChecksumCalculation::WhenRequired) {
            builder = builder.with_checksum_algorithm(Checksum::SHA256);
        }
        builder = with_client_variables(builder)
            .with_bucket_name(bucket)
            .with_region(&region)
            .with_credentials(keys.clone())
            .with_skip_signature(is_anonymous)
            .with_virtual_hosted_style_request(address.is_virtual);
        let mut server = format!("Amazon S3 in {region}");
        if let Some(endpoint) = &address.endpoint {
            builder = builder.with_endpoint(endpoint.as_str().trim_end_matches('/'));
            server = endpoint.origin().ascii_serialization();
        }
        Ok(Self {
            builder,
            server,
            keys,
        })
    }
}

/// The client library has variables of its own, such as `AWS_SERVER_SIDE_ENCRYPTION` and `AWS_REQUEST_PAYER`.
fn with_client_variables(mut builder: AmazonS3Builder) -> AmazonS3Builder {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("AWS_")) {
        if let Ok(key) = name.to_lowercase().parse()
            && let Some(value) = variable(&name)
            && ![AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint].contains(&key)
        {
            builder = builder.with_config(key, value);
        }
    }
    builder
}
