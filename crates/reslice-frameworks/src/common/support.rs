//! Small things that several frameworks need.

use reslice_core::{Location, OutputFile, Result, Segment, SideFile};

pub(crate) use reslice_plan::in_parallel;

/// The number that `text` is, if it is nothing but decimal digits.
pub(crate) fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
}

/// Reads a JSON file as editors save it, and as Python writes it.
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(file: &Location) -> Result<T> {
    crate::common::python_json::parse(&file.read_text()?, file)
}

/// Describes an unchanged copy of `file`.
pub(crate) fn carry(file: &SideFile) -> Result<OutputFile> {
    Ok(OutputFile::new(
        &file.path,
        vec![Segment::Copied(file.location.open()?)],
    ))
}
