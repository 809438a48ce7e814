//! The model files that are part of reslice. Each is parsed when it is first needed.

use std::sync::OnceLock;

use reslice_core::{Error, Result};

use crate::Architecture;

/// The name, without `.toml`, and the text of each file in `models/`.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

static PARSED: [OnceLock<Result<Architecture>>; FILES.len()] =
    [const { OnceLock::new() }; FILES.len()];

fn parsed(index: usize) -> Result<&'static Architecture> {
    let (name, text) = FILES[index];
    let parse = || Architecture::parse(text, &format!("{name}.toml"));
    PARSED[index]
        .get_or_init(parse)
        .as_ref()
        .map_err(Error::clone)
}

pub(crate) fn all() -> Result<Vec<&'static Architecture>> {
    (0..FILES.len()).map(parsed).collect()
}

/// The file `NAME.toml`.
pub(crate) fn named(name: &str) -> Result<&'static Architecture> {
    match FILES.iter().position(|(own, _)| *own == name) {
        Some(index) => parsed(index),
        None => Err(Error::invalid(format!(
            "no model file called {name:?} is built in"
        ))),
    }
}

pub(crate) fn of_type(model_type: &str) -> Result<Option<&'static Architecture>> {
    let quoted = format!("\"{model_type}\"");
    for (index, (_, text)) in FILES.iter().enumerate() {
        if text.contains(&quoted) && parsed(index)?.has_type(model_type) {
            return parsed(index).map(Some);
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_leads_to_its_own_file() {
        for file in all().unwrap() {
            file.lineage().unwrap();
            for model_type in file.model_types() {
                assert_eq!(of_type(model_type).unwrap().unwrap().name(), file.name());
            }
        }
    }
}
