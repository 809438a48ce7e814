//! Why a request failed, and one line about it for the user.

use std::error::Error as StdError;

use object_store::client::HttpError;

use super::Provider;
use super::transport::NotImplemented;
use crate::Error;
use crate::remote::{denial, failure};

const MESSAGE_LIMIT: usize = 300;

/// A request's failure, after the library's retries.
#[derive(Debug)]
pub(crate) enum Fault {
    /// No answer came, or it broke off.
    Transport(String),
    Answer(Answer),
    /// The server lacks something that the request used.
    Unsupported,
    /// There are no keys, and the machine has no identity to give any.
    NoCredentials,
    /// The service that turns a key into a token gave none.
    NoToken(String),
    Other(String),
}

/// An error that the server sent. S3, GCS and Azure all put a code and a message into its body.
#[derive(Debug, Default)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) code: String,
    pub(crate) message: String,
}

impl From<object_store::Error> for Fault {
    fn from(error: object_store::Error) -> Self {
        /// Where the machines of AWS, Google and Azure hand out their own identity.
        const IDENTITY_PATHS: [&str; 4] = [
            "/latest/api/token",
            "/latest/meta-data/",
            "/computeMetadata/v1/",
            "/metadata/identity/",
        ];
        let first: &(dyn StdError + 'static) = &error;
        let causes: Vec<_> = std::iter::successors(Some(first), |&error| error.source()).collect();
        let innermost = causes.last().map(ToString::to_string).unwrap_or_default();
        let text = error.to_string();
        if IDENTITY_PATHS.iter().any(|path| text.contains(path)) {
            Self::NoCredentials
        } else if text.contains("performing token request") {
            Self::NoToken(innermost)
        } else if matches!(error, object_store::Error::NotImplemented { .. })
            || causes.iter().any(|cause| cause.is::<NotImplemented>())
        {
            Self::Unsupported
        } else if causes.iter().any(|cause| cause.is::<HttpError>()) {
            Self::Transport(innermost)
        } else if let Some(answer) = Answer::parse(&innermost) {
            Self::Answer(answer)
        } else if matches!(error, object_store::Error::NotFound { .. }) {
            Self::Answer(Answer {
                status: 404,
                ..Answer::default()
            })
        } else {
            Self::Other(innermost)
        }
    }
}

impl Answer {
    /// object_store 0.14 shows the body of an answer only as text, and has no type for the status of a listing.
    /// Without them an absent bucket looks like an absent file.
    fn parse(text: &str) -> Option<Self> {
        let element = |name: &str| {
            let (_, rest) = text.split_once(&format!("<{name}>"))?;
            let (content, _) = rest.split_once(['<', '\n'])?;
            Some(content.to_owned())
        };
        let status = match text.split_once("status code: ") {
            Some((_, rest)) => rest.get(..3)?.parse().ok()?,
            None if text.contains("redirect without LOCATION") => 301,
            // Completing an upload can fail inside an answer that began as a success.
            None if text.contains("returned error response") => 500,
            None => return None,
        };
        Some(Self {
            status,
            code: element("Code").unwrap_or_default(),
            message: element("Message").unwrap_or_default(),
        })
    }

    fn lacks_bucket(&self) -> bool {
        ["NoSuchBucket", "ContainerNotFound"].contains(&self.code.as_str())
    }

    /// Whether the key is good, but lacks a permission.
    fn is_denial(&self) -> bool {
        ["AccessDenied", "AuthorizationPermissionMismatch"].contains(&self.code.as_str())
    }
}

impl Fault {
    pub(crate) fn status(&self) -> Option<u16> {
        match self {
            Self::Answer(answer) => Some(answer.status),
            _ => None,
        }
    }

    /// Whether the object or upload is not there, though its bucket may be.
    pub(crate) fn is_absent(&self) -> bool {
        matches!(self, Self::Answer(answer) if answer.status == 404 && !answer.lacks_bucket())
    }

    /// The failure to do `action` to `url`, in one line that holds no secret.
    pub(crate) fn error(&self, action: &'static str, url: &str, provider: &dyn Provider) -> Error {
        let line = provider
            .explain(self)
            .unwrap_or_else(|| self.explain(url, &provider.server()));
        let line = provider.redact(line).replace(char::is_control, " ");
        let line: String = line.trim_end().chars().take(MESSAGE_LIMIT).collect();
        match self {
            Self::Answer(answer) if answer.is_denial() => denial(action, url, line),
            _ => failure(action, url, line),
        }
    }

    fn explain(&self, url: &str, server: &str) -> String {
        let answer = match self {
            Self::Transport(cause) => return format!("cannot reach {server}: {cause}"),
            Self::Unsupported => return format!("{server} does not implement this request"),
            Self::NoCredentials => return "no credentials were found".into(),
            Self::NoToken(cause) => return format!("cannot sign in to {server}: {cause}"),
            Self::Other(cause) => return cause.clone(),
            Self::Answer(answer) => answer,
        };
        let Answer {
            status,
            code,
            message,
        } = answer;
        let bucket = url.split('/').nth(2).unwrap_or_default();
        match code.as_str() {
            "NoSuchBucket" => format!("the bucket {bucket} does not exist at {server}"),
            "ContainerNotFound" => format!("the container {bucket} does not exist at {server}"),
            _ if answer.is_denial() => {
                format!("access is denied ({code}); check the key's permissions on {bucket}")
            }
            _ => format!("{server} answered {status} {code} {message}"),
        }
    }
}
