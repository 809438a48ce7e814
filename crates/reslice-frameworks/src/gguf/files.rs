//! The files of one model: a single one, or those of `llama-gguf-split`.

use reslice_core::{Error, Location, Result};
use reslice_discovery::Save;
use reslice_gguf::{Header, Value};

use crate::common::support::decimal;

/// All files of the split that `file` is named as one of, such as `m-00002-of-00003.gguf`. Else none.
pub(super) fn of_split(file: &Location) -> Vec<Location> {
    let name = file.name();
    let Some((stem, count)) = stem_and_count(&name) else {
        return Vec::new();
    };
    let name_of = |number| format!("{stem}-{number:05}-of-{count:05}.gguf");
    let names: Vec<String> = (1..=count).map(name_of).collect();
    if !names.contains(&name) {
        return Vec::new();
    }
    let folder = file.parent();
    names.iter().map(|name| folder.join(name)).collect()
}

fn stem_and_count(name: &str) -> Option<(&str, u16)> {
    let (numbered, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    Some((numbered.rsplit_once('-')?.0, decimal(count)?))
}

/// The keys of the first file, and the tensors of all.
pub(super) fn open(save: &Save) -> Result<Header> {
    let named = Header::open(save.path.open()?)?;
    let number = |header: &Header, key| header.get(key).and_then(Value::as_u64);
    let count = number(&named, "split.count").unwrap_or(1);
    if count <= 1 {
        return Ok(named);
    }
    if count != save.files.len() as u64 {
        return Err(Error::incomplete(format!(
            "{} is one of {count} files, which need names such as NAME-00001-of-{count:05}.gguf",
            save.path
        )));
    }
    let open_part = |index: usize| {
        let file = &save.files[index];
        let part = Header::open(file.open()?)?;
        let is_of_this_split = ["split.count", "split.tensors.count"]
            .iter()
            .all(|key| number(&part, key) == number(&named, key));
        if !is_of_this_split || number(&part, "split.no") != Some(index as u64) {
            return Err(Error::damaged(
                file,
                "it is not the part that its name says",
            ));
        }
        Ok(part)
    };
    let mut whole = open_part(0)?;
    for index in 1..save.files.len() {
        whole.tensors.extend(open_part(index)?.tensors);
    }
    Ok(whole)
}
