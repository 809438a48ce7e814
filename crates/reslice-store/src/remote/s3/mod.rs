//! Amazon S3, and the servers that speak its protocol.

mod address;
mod chain;
mod keys;
mod profile;
mod settings;
mod trust;
mod variables;

use std::sync::Arc;

use object_store::aws::AmazonS3;

use self::keys::Keys;
use self::settings::Settings;
use super::objects::{self, Connector, Fault, Provider, retries};
use super::runtime::Runtime;
use crate::{Location, Result};

pub(crate) fn locate(bucket: &str, path: &str) -> Result<Location> {
    objects::locate("s3", bucket, path, || connect(bucket))
}

fn connect(bucket: &str) -> Result<(AmazonS3, S3), String> {
    let runtime = Runtime::shared().map_err(|cause| cause.to_string())?;
    let Settings {
        builder,
        server,
        keys,
    } = runtime.wait(Settings::load(bucket))?;
    let client = builder
        .with_disable_bulk_delete(true)
        .with_retry(retries())
        .with_http_connector(Connector)
        .build()
        .map_err(|error| format!("the AWS settings are not valid: {error}"))?;
    Ok((client, S3 { server, keys }))
}

struct S3 {
    server: String,
    keys: Arc<Keys>,
}

impl Provider for S3 {
    fn server(&self) -> String {
        self.server.clone()
    }

    fn redact(&self, text: String) -> String {
        self.keys.redact(text)
    }

    fn explain(&self, fault: &Fault) -> Option<String> {
        const REGION: &str = "the bucket is in another region; set AWS_REGION";
        let Fault::Answer(answer) = fault else {
            return None;
        };
        let code = answer.code.as_str();
        Some(match code {
            _ if answer.status == 301 => REGION.into(),
            "InvalidAccessKeyId" => {
                format!(
                    "the access key is unknown ({code}); check AWS_ACCESS_KEY_ID or the profile"
                )
            }
            "SignatureDoesNotMatch" => {
                format!(
                    "the secret key is wrong ({code}); check AWS_SECRET_ACCESS_KEY or the profile"
                )
            }
            "ExpiredToken" | "InvalidToken" => {
                format!(
                    "the session is not valid ({code}); renew AWS_SESSION_TOKEN or log in again"
                )
            }
            _ if answer.message.contains("region") => format!("{REGION} ({})", answer.message),
            _ => return None,
        })
    }
}
