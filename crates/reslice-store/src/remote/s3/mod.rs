//! Amazon S3, and the servers that speak its protocol.

mod settings;

use self::settings::Settings;
use super::objects::{self, Fault, Provider};
use crate::{Location, Result};

/// `scheme` is `s3`, or Hadoop's `s3a`.
pub(crate) fn locate(scheme: &str, bucket: &str, path: &str) -> Result<Location> {
    objects::locate(scheme, bucket, path, || {
        let settings = Settings::load(std::env::vars_os())?;
        let client = settings.client(bucket)?;
        Ok((client, settings))
    })
}

impl Provider for Settings {
    fn server(&self) -> String {
        Settings::server(self)
    }

    fn redact(&self, text: String) -> String {
        Settings::redact(self, text)
    }

    fn explain(&self, fault: &Fault) -> Option<String> {
        const REGION: &str = "the bucket is in another region; set AWS_REGION";
        let answer = match fault {
            Fault::Answer(answer) => answer,
            Fault::NoCredentials => return Some(settings::NO_CREDENTIALS.into()),
            _ => return None,
        };
        let code = answer.code.as_str();
        Some(match code {
            _ if answer.status == 301 => REGION.into(),
            "InvalidAccessKeyId" => {
                format!("the access key is unknown ({code}); check AWS_ACCESS_KEY_ID")
            }
            "SignatureDoesNotMatch" => {
                format!("the secret key is wrong ({code}); check AWS_SECRET_ACCESS_KEY")
            }
            "ExpiredToken" | "InvalidToken" => {
                format!("the session is not valid ({code}); renew AWS_SESSION_TOKEN")
            }
            _ if answer.message.contains("region") => format!("{REGION} ({})", answer.message),
            _ => return None,
        })
    }
}
