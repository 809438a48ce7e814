//! The faults that a caller can accept by name.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A kind of fault that ends a job, unless the caller allows it. The job then warns, and goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allow {
    /// Bytes that fail their checksum, or replicas that differ.
    Damaged,
    /// A result that lacks part of the model.
    Missing,
    /// A finite number that a cast turns into an infinity.
    Overflow,
    /// A pickle that would run code for whoever loads the output.
    Code,
}

impl Allow {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Damaged, Self::Missing, Self::Overflow, Self::Code];

    /// The word by which a user allows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Damaged => "damaged",
            Self::Missing => "missing",
            Self::Overflow => "overflow",
            Self::Code => "code",
        }
    }
}

impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Allow {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|allow| allow.name() == text);
        known.ok_or_else(|| {
            let choices = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!(
                "{text:?} cannot be allowed; the choices are {choices}"
            ))
        })
    }
}
