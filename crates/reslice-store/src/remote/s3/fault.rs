//! Why a request failed: whether to try again, and one line for the user.

use std::error::Error as StdError;

use object_store::client::HttpError;

use super::settings::Settings;

const MESSAGE_LIMIT: usize = 300;

#[derive(Debug)]
pub(super) enum Fault {
    /// No answer came, or it broke off.
    Transport(String),
    /// The server answered with an error.
    Answer {
        status: u16,
        code: String,
        message: String,
    },
    /// There are no keys, and the machine has no role to give any.
    NoCredentials,
    Other(String),
}

impl From<object_store::Error> for Fault {
    fn from(error: object_store::Error) -> Self {
        let first: &(dyn StdError + 'static) = &error;
        let causes: Vec<_> = std::iter::successors(Some(first), |&error| error.source()).collect();
        let innermost = causes.last().map(ToString::to_string).unwrap_or_default();
        let text = error.to_string();
        if text.contains("/latest/api/token") || text.contains("/latest/meta-data/") {
            Self::NoCredentials
        } else if causes.iter().any(|cause| cause.is::<HttpError>()) {
            Self::Transport(innermost)
        } else {
            Self::from_text(&text).unwrap_or(Self::Other(innermost))
        }
    }
}

impl Fault {
    /// The client library keeps the status and the body of an answer private, and shows them only as text.
    fn from_text(text: &str) -> Option<Self> {
        let element = |name: &str| {
            Some(
                text.split_once(&format!("<{name}>"))?
                    .1
                    .split_once('<')?
                    .0
                    .to_owned(),
            )
        };
        let status = match text.split_once("status code: ") {
            Some((_, rest)) => rest.get(..3)?.parse().ok()?,
            None if text.contains("redirect without LOCATION") => 301,
            // Completing an upload can fail inside an answer that began as a success.
            None if text.contains("returned error response") => 500,
            None => return None,
        };
        let message = element("Message").unwrap_or_default();
        Some(Self::Answer {
            status,
            code: element("Code").unwrap_or_default(),
            message,
        })
    }

    pub(super) fn status(&self) -> Option<u16> {
        if let Self::Answer { status, .. } = self {
            Some(*status)
        } else {
            None
        }
    }

    /// Whether the object or upload is not there, though its bucket may be.
    pub(super) fn is_absent(&self) -> bool {
        matches!(self, Self::Answer { status: 404, code, .. } if code != "NoSuchBucket")
    }

    /// Whether the key is good, but lacks a permission.
    pub(super) fn is_denial(&self) -> bool {
        matches!(self, Self::Answer { code, .. } if code == "AccessDenied")
    }

    pub(super) fn may_pass(&self) -> bool {
        match self {
            Self::Transport(_) => true,
            Self::Answer { status, code, .. } => {
                matches!(status, 408 | 429 | 500 | 502..=504)
                    || matches!(code.as_str(), "RequestTimeout" | "IncompleteBody")
            }
            Self::NoCredentials | Self::Other(_) => false,
        }
    }

    pub(super) fn explain(&self, bucket: &str, settings: &Settings) -> String {
        const REGION: &str = "the bucket is in another region; set AWS_REGION";
        let line = match self {
            Self::Transport(cause) => format!("cannot reach {}: {cause}", settings.server()),
            Self::NoCredentials => super::settings::NO_CREDENTIALS.into(),
            Self::Other(cause) => cause.clone(),
            Self::Answer { status: 301, .. } => REGION.into(),
            Self::Answer {
                status,
                code,
                message,
            } => match code.as_str() {
                "NoSuchBucket" => format!(
                    "the bucket {bucket} does not exist at {}",
                    settings.server()
                ),
                "InvalidAccessKeyId" => {
                    format!("the access key is unknown ({code}); check AWS_ACCESS_KEY_ID")
                }
                "SignatureDoesNotMatch" => {
                    format!("the secret key is wrong ({code}); check AWS_SECRET_ACCESS_KEY")
                }
                "ExpiredToken" | "InvalidToken" => {
                    format!("the session is not valid ({code}); renew AWS_SESSION_TOKEN")
                }
                "AccessDenied" => {
                    format!("access is denied ({code}); check the key's permissions on the bucket")
                }
                _ if message.contains("region") => format!("{REGION} ({message})"),
                _ => format!("{} answered {status} {code} {message}", settings.server()),
            },
        };
        settings
            .redact(line)
            .trim_end()
            .replace(char::is_control, " ")
            .chars()
            .take(MESSAGE_LIMIT)
            .collect()
    }
}
