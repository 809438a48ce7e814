//! The one error type of the crates that handle checkpoints.

use std::fmt::{self, Display};

use crate::{Allow, Message, Setting, message};

/// The result of a call that handles checkpoints.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint cannot be read or written. Its [message](Self::message) is complete, and meant for the user.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be listed, read or written.
    Store(reslice_store::Error),
    /// A file is not what its format demands.
    Damaged {
        /// Its path or URL.
        file: String,
        /// What was expected, and what was found.
        reason: String,
    },
    /// A file, a rank or a region that is needed is absent.
    Incomplete(Message),
    /// Parts that must fit together do not: steps, shapes, copies, a strategy and its files.
    Mismatch(Message),
    /// Pieces differ that were taken for copies only because no rule or strategy says how to join them.
    UnknownCut(Message),
    /// Sound input that cannot be handled.
    Unsupported(Message),
    /// An option or a rule that cannot be followed.
    Invalid(Message),
    /// Input beyond one of the stated limits.
    Limit(Message),
    /// The path is absent, or holds no save at all.
    NoSave(Message),
    /// The caller asked to stop.
    Interrupted,
    /// Another error, which the caller could have allowed.
    NotAllowed {
        /// What to allow.
        allow: Allow,
        /// The fault.
        cause: Box<Error>,
    },
    /// Another error, and the tensor, file or option that was being handled.
    Within {
        /// Such as `tensor lm_head.weight`.
        subject: Message,
        /// What went wrong with it.
        cause: Box<Error>,
    },
}

macro_rules! constructors {
    ($($name:ident = $variant:ident,)*) => {
        impl Error {
            $(
                #[doc = concat!("An [`Error::", stringify!($variant), "`].")]
                pub fn $name(message: impl Into<Message>) -> Self {
                    Self::$variant(message.into())
                }
            )*
        }
    };
}

constructors! {
    incomplete = Incomplete,
    mismatch = Mismatch,
    unknown_cut = UnknownCut,
    unsupported = Unsupported,
    invalid = Invalid,
    limit = Limit,
    no_save = NoSave,
}

impl Error {
    /// A file that is not what its format demands.
    pub fn damaged(file: impl Display, reason: impl Display) -> Self {
        Self::Damaged {
            file: file.to_string(),
            reason: reason.to_string(),
        }
    }

    /// Says which rank, file, save or option this error is about.
    pub fn within(self, subject: impl Into<Message>) -> Self {
        match self {
            Self::Interrupted => self,
            _ => Self::Within {
                subject: subject.into(),
                cause: Box::new(self),
            },
        }
    }

    /// Says which tensor this error is about, unless `name` is empty.
    pub fn in_tensor(self, name: &str) -> Self {
        if name.is_empty() {
            self
        } else {
            self.within(format!("tensor {name}"))
        }
    }

    /// What went wrong, with the options that would help as [hints](Message::hints).
    pub fn message(&self) -> Message {
        match self {
            Self::Store(cause @ reslice_store::Error::Exists { .. }) => {
                message!("{cause}; use {} to replace it", Setting::Force)
            }
            Self::Store(cause) => cause.to_string().into(),
            Self::Damaged { file, reason } => message!("{file}: {reason}"),
            Self::Incomplete(message)
            | Self::Mismatch(message)
            | Self::UnknownCut(message)
            | Self::Unsupported(message)
            | Self::Invalid(message)
            | Self::Limit(message)
            | Self::NoSave(message) => message.clone(),
            Self::Interrupted => "interrupted".into(),
            Self::NotAllowed { allow, cause } => {
                message!(
                    "{}; to go on all the same, give {}",
                    cause.message(),
                    Setting::Allow.to(allow)
                )
            }
            Self::Within { subject, cause } => message!("{}: {}", subject, cause.message()),
        }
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

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message().fmt(f)
    }
}

impl std::error::Error for Error {}

impl From<reslice_store::Error> for Error {
    fn from(cause: reslice_store::Error) -> Self {
        Self::Store(cause)
    }
}

/// For files that a save may or may not have.
pub trait Optional<T> {
    /// `None` if the file is absent, forbidden or damaged. A failure of the disk or the network stays an error, since
    /// it says nothing about the file.
    fn optional(self) -> Result<Option<T>>;
}

impl<T, E: Into<Error>> Optional<T> for Result<T, E> {
    fn optional(self) -> Result<Option<T>> {
        match self {
            Ok(value) => Ok(Some(value)),
            Err(error) => error.into().unless_outage().map(|_| None),
        }
    }
}

impl Error {
    /// This error as a value, if it says something about a file. A failure of the disk or the network, or a signal,
    /// stays an error.
    pub fn unless_outage(self) -> Result<Self> {
        match self.root_cause() {
            Error::Store(cause) if cause.is_outage() => Err(self),
            Error::Interrupted => Err(self),
            _ => Ok(self),
        }
    }
}
