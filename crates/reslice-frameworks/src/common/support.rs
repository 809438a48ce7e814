//! Small things that several frameworks need.

use reslice_core::{
    DType, Location, Optional, OutputFile, Result, Segment, SideFile, Tensor, Value,
};

pub(crate) use reslice_conventions::decimal;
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

/// The value of a counter or a scale that is saved as a tensor of one element. `None` for any other, and for one
/// that is damaged: a job that takes the tensor itself will say so.
pub(crate) fn read_number(tensor: &Tensor) -> Result<Option<f64>> {
    if tensor.element_count() != 1 {
        return Ok(None);
    }
    let Some(bytes) = reslice_exec::read_checked(tensor).optional()? else {
        return Ok(None);
    };
    Ok(match tensor.dtype() {
        DType::I32 | DType::I64 => Value::big_int(&bytes).as_f64(),
        DType::F32 => bytes
            .first_chunk()
            .map(|four| f32::from_le_bytes(*four).into()),
        DType::F64 => bytes.first_chunk().map(|eight| f64::from_le_bytes(*eight)),
        _ => None,
    })
}

/// `a, b, c and 7 more`.
pub(crate) fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 5;
    let shown: Vec<&str> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
