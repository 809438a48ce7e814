//! Small things that several frameworks need.

use reslice_core::{Error, Location, OutputFile, Result, Segment, SideFile};

pub(crate) use reslice_plan::in_parallel;

/// The number that `text` is, if it is nothing but decimal digits.
pub(crate) fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// Reads a JSON file as editors save it.
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(file: &Location) -> Result<T> {
    serde_json::from_str(&file.read_text()?)
        .map_err(|cause| Error::damaged(file, format!("not the JSON expected: {cause}")))
}

/// Describes an unchanged copy of `file`.
pub(crate) fn carry(file: &SideFile) -> Result<OutputFile> {
    Ok(OutputFile::new(&file.path, vec![Segment::Copied(file.location.open()?)]))
}
