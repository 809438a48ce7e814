//! The names of the formats that can be written.

use std::collections::BTreeSet;

use reslice_frameworks::{Writer, writers};

/// The names that [`Options::to`](crate::Options::to) takes, in any call.
pub fn formats() -> Vec<&'static str> {
    names_of(writers())
}

/// The formats that [`convert`](crate::convert), [`average`](crate::average) and [`watch`](crate::watch) write.
pub fn convert_formats() -> Vec<&'static str> {
    names_of(writers().filter(|writer| writer.convert.is_some()))
}

/// The formats that [`reshard`](crate::reshard) writes.
pub fn reshard_formats() -> Vec<&'static str> {
    names_of(writers().filter(|writer| writer.reshard.is_some()))
}

fn names_of(writers: impl Iterator<Item = &'static Writer>) -> Vec<&'static str> {
    let names: BTreeSet<_> = writers.map(|writer| writer.name).collect();
    names.into_iter().collect()
}
