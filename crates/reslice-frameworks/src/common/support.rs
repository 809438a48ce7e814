//! Small things that several frameworks need.

use reslice_core::{Location, OutputFile, Result, Segment, SideFile};

pub(crate) use reslice_conventions::decimal;
pub(crate) use reslice_exec::read_number;
pub(crate) use reslice_plan::in_parallel;

/// Reads a JSON file as editors save it, and as Python writes it.
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(file: &Location) -> Result<T> {
    crate::common::python_json::parse(&file.read_text()?, file)
}

/// Describes an unchanged copy of `file`.
pub(crate) fn carry(file: &SideFile) -> Result<OutputFile> {
    let content = Segment::Copied(file.location.open()?);
    Ok(OutputFile::new(&file.path, vec![content]))
}

/// `a, b, c and 7 more`.
pub(crate) fn some_of(names: &[impl ToString]) -> String {
    const SHOWN: usize = 5;
    let shown: Vec<_> = names.iter().take(SHOWN).map(ToString::to_string).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
