//! What can go wrong with a pickle.

/// Why bytes could not be read as a pickle, or a value could not be written as one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes are a good start of a pickle, but end before it does.
    #[error("the pickle is cut short")]
    Truncated,
    /// The bytes are not a pickle, and more of them would not help.
    #[error("not a valid pickle: {problem} at byte {offset}")]
    Malformed {
        /// Where the offending opcode starts.
        offset: usize,
        /// What is wrong there.
        problem: &'static str,
    },
    /// The pickle is longer than [`MAX_PICKLE_BYTES`](crate::MAX_PICKLE_BYTES).
    #[error("the pickle is over the limit of 2 GiB")]
    TooLarge,
    /// The value has no pickled form.
    #[error("cannot pickle {0}")]
    Unwritable(&'static str),
}

impl Error {
    /// Whether a longer prefix of the same file might parse.
    pub fn is_truncated(&self) -> bool {
        *self == Error::Truncated
    }

    /// Whether Python fails here too. Else it may go on, and load what this crate has not seen.
    pub fn stops_python(&self) -> bool {
        match self {
            Error::Malformed { problem, .. } => crate::read::stops_python(problem),
            other => other.is_truncated(),
        }
    }
}
