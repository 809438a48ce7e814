//! A module for each command: its arguments, the call, and how the result is shown.

pub(crate) mod average;
pub(crate) mod convert;
pub(crate) mod diff;
pub(crate) mod inspect;
pub(crate) mod latest;
pub(crate) mod manual;
pub(crate) mod models;
pub(crate) mod plan;
pub(crate) mod prune;
pub(crate) mod stats;
pub(crate) mod strategy;
pub(crate) mod verify;
pub(crate) mod watch;
pub(crate) mod zero_to_fp32;

/// How a command that could run ends.
pub(crate) enum Answer {
    Yes,
    No,
}

impl From<bool> for Answer {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
}
