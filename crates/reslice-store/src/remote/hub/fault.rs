//! Why a request failed, as one line. Nothing that a server wrote is repeated, nor any URL: those may hold secrets.

use std::error::Error as StdError;

use object_store::client::HttpError;
use reqwest::StatusCode;

use super::settings::Token;

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Fault {
    /// No answer came, or it broke off.
    #[error("{0}")]
    Transport(String),
    /// The server answered with an error. `code` is the hub's `X-Error-Code`.
    #[error("{status}")]
    Answer { status: StatusCode, code: String },
    /// The answer makes no sense.
    #[error("{0}")]
    Invalid(String),
}

impl From<object_store::Error> for Fault {
    fn from(error: object_store::Error) -> Self {
        let first: &(dyn StdError + 'static) = &error;
        let causes: Vec<_> = std::iter::successors(Some(first), |&error| error.source()).collect();
        if let Some(fault) = causes.iter().find_map(|cause| cause.downcast_ref::<Self>()) {
            return fault.clone();
        }
        let innermost = causes.last().map(ToString::to_string).unwrap_or_default();
        if matches!(error, object_store::Error::NotSupported { .. }) {
            Self::Invalid("it does not serve ranges of bytes".into())
        } else if causes.iter().any(|cause| cause.is::<HttpError>()) {
            Self::Transport(innermost)
        } else {
            Self::Invalid(innermost)
        }
    }
}

impl Fault {
    /// Whether the hub is out of reach or busy, which says nothing about the model.
    pub(super) fn is_outage(&self) -> bool {
        match self {
            Self::Transport(_) => true,
            Self::Answer { status, .. } => matches!(status.as_u16(), 408 | 429 | 500..),
            Self::Invalid(_) => false,
        }
    }

    /// The codes are those of `hf_raise_for_status` (`utils/_http.py`, huggingface_hub 2.8).
    pub(super) fn explain(&self, server: &str, token: Option<&Token>) -> String {
        let (status, code) = match self {
            Self::Transport(cause) => return format!("cannot reach {server}: {cause}"),
            Self::Invalid(cause) => return format!("{server} gave a wrong answer: {cause}"),
            Self::Answer { status, code } => (status, code.as_str()),
        };
        let access = match token {
            Some(token) => format!("check that the token in {} may read it", token.origin),
            None => "set HF_TOKEN or run `hf auth login`".into(),
        };
        let cause = match (status.as_u16(), code, token) {
            (_, "GatedRepo", _) => {
                format!("the model is gated; accept its terms on its page, and {access}")
            }
            (_, "RevisionNotFound", _) => "the model has no such revision".into(),
            (_, "EntryNotFound", _) => "the model has no such file".into(),
            (401, _, Some(token)) => format!(
                "the token in {} is wrong or has expired, or the model does not exist",
                token.origin
            ),
            (401 | 404, ..) => {
                format!("the model does not exist or is private; if it is private, {access}")
            }
            (403, ..) => format!("access is denied; {access}"),
            (429, _, None) => "too many requests; set HF_TOKEN, or try again later".into(),
            _ if self.is_outage() => "the hub is busy or down; try again later".into(),
            _ => "the request was refused".into(),
        };
        format!("{cause} ({server} answered {status})")
    }
}
