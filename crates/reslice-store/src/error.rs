//! What can go wrong with a file.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

/// The result of a store's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of a store. Each names the path or URL.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    #[error("{path} does not exist")]
    NotFound { path: String },
    #[error("{path} exists already")]
    Exists { path: String },
    #[error("{path} is cut short: it has {len} bytes, but {needed} are needed")]
    Short { path: String, len: u64, needed: u64 },
    #[error("{path} changed while it was being read")]
    Changed { path: String },
    #[error("the name {name:?} leaves the folder {folder}")]
    Escapes { folder: String, name: String },
    #[error("{path}: {reason}")]
    Refused { path: String, reason: String },
    #[error("cannot {action} {path}: {cause}")]
    Io {
        action: &'static str,
        path: String,
        cause: Arc<io::Error>,
    },
}

impl Error {
    /// The failure to do `action` ("read", "list") to `path`.
    pub fn io(action: &'static str, path: impl Display, cause: io::Error) -> Self {
        let path = path.to_string();
        match cause.kind() {
            io::ErrorKind::NotFound => Self::NotFound { path },
            _ => Self::Io {
                action,
                path,
                cause: Arc::new(cause),
            },
        }
    }

    /// Whether the disk or the network failed. That says nothing about the file, so asking again could succeed.
    pub fn is_outage(&self) -> bool {
        use io::ErrorKind::{
            InvalidFilename, InvalidInput, IsADirectory, NotADirectory, PermissionDenied,
        };

        let Self::Io { action, cause, .. } = self else {
            return false;
        };
        let is_about_the_file = matches!(
            cause.kind(),
            InvalidFilename | InvalidInput | IsADirectory | NotADirectory | PermissionDenied
        );
        !is_about_the_file && cause.raw_os_error() != Some(libc::ELOOP) && *action != "decompress"
    }

    /// Whether the system reported this `kind` of failure.
    pub(crate) fn is(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == kind)
    }

    pub(crate) fn refused(path: impl Display, reason: impl Display) -> Self {
        Self::Refused {
            path: path.to_string(),
            reason: reason.to_string(),
        }
    }
}
