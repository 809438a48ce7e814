//! The one error type of the crates that handle checkpoints.

use std::fmt::Display;

use crate::Allow;

/// The result of a call that handles checkpoints.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint cannot be read or written. The message is complete, and meant for the user.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be listed, read or written.
    #[error(transparent)]
    Store(#[from] reslice_store::Error),
    /// A file is not what its format demands.
    #[error("{file}: {reason}")]
    Damaged {
        /// Its path or URL.
        file: String,
        /// What was expected, and what was found.
        reason: String,
    },
    /// A file, a rank or a region that is needed is absent.
    #[error("{0}")]
    Incomplete(String),
    /// Parts that must fit together do not: steps, shapes, copies, a strategy and its files.
    #[error("{0}")]
    Mismatch(String),
    /// Pieces differ that were taken for copies only because no rule or strategy says how to join them.
    #[error("{0}")]
    UnknownCut(String),
    /// Sound input that cannot be handled.
    #[error("{0}")]
    Unsupported(String),
    /// An option or a rule that cannot be followed.
    #[error("{0}")]
    Invalid(String),
    /// Input beyond one of the stated limits.
    #[error("{0}")]
    Limit(String),
    /// The path is absent, or holds no save at all.
    #[error("{0}")]
    NoSave(String),
    /// The caller asked to stop.
    #[error("interrupted")]
    Interrupted,
    /// Another error, which the caller could have allowed.
    #[error("{cause}; to go on all the same, give --allow {allow}")]
    NotAllowed {
        /// What to allow.
        allow: Allow,
        /// The fault.
        cause: Box<Error>,
    },
    /// Another error, and the tensor or file that was being handled.
    #[error("{subject}: {cause}")]
    Within {
        /// Such as `tensor lm_head.weight`.
        subject: String,
        /// What went wrong with it.
        cause: Box<Error>,
    },
}

impl Error {
    /// A file that is not what its format demands.
    pub fn damaged(file: impl Display, reason: impl Display) -> Self {
        Self::Damaged { file: file.to_string(), reason: reason.to_string() }
    }

    /// Says which rank, file or save this error is about.
    pub fn within(self, subject: impl Display) -> Self {
        match self {
            Self::Interrupted => self,
            _ => Self::Within { subject: subject.to_string(), cause: Box::new(self) },
        }
    }

    /// Says which tensor this error is about, unless `name` is empty.
    pub fn in_tensor(self, name: &str) -> Self {
        if name.is_empty() { self } else { self.within(format_args!("tensor {name}")) }
    }

    /// Whether the store failed or the caller gave up, which says nothing about the checkpoint.
    pub fn is_transient(&self) -> bool {
        match self.root_cause() {
            Self::Store(reslice_store::Error::Io { action, .. }) => *action != "decompress",
            cause => matches!(cause, Self::Interrupted),
        }
    }

    /// The error without the subjects around it, to branch on.
    pub fn root_cause(&self) -> &Self {
        match self {
            Self::Within { cause, .. } | Self::NotAllowed { cause, .. } => cause.root_cause(),
            _ => self,
        }
    }
}
