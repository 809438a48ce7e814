//! The public calls. Each turns its options into a request, and carries that out.

pub(crate) mod average;
pub(crate) mod convert;
pub(crate) mod diff;
pub(crate) mod inspect;
pub(crate) mod latest;
pub mod memory;
pub(crate) mod models;
pub(crate) mod open;
pub(crate) mod prune;
pub(crate) mod stats;
pub mod strategy;
pub mod tree;
pub(crate) mod verify;
pub(crate) mod watch;
pub mod workers;
