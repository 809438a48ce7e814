//! Whether a DCP folder is complete.

use reslice_conventions::lightning;
use reslice_conventions::names::text;
use reslice_core::{Error, Rank, Result, State};
use reslice_discovery::{Folder, Need};

use super::data::Expected;
use super::index::{Index, Variant};
use super::metadata::{Content, Item};
use super::names::Names;
use super::{chunks, lost_shards, megatron};

/// Adds what `folder` lacks, and gives the number of ranks where that is known.
pub(super) fn check(folder: &Folder, need: Need, problems: &mut Vec<Error>) -> Option<Rank> {
    let index = match Index::load(folder) {
        Ok(index) => index,
        Err(problem) => {
            problems.push(problem);
            return None;
        }
    };
    let mut items: Vec<&Item> = index.metadata.items.iter().collect();
    let files = &index.metadata.files;
    let mut ends: Vec<Option<u64>> = files.iter().map(|(_, end)| Some(*end)).collect();
    if let Need::Tensors(state @ (State::Model | State::Optimizer)) = need {
        let names = Names::new(&index, &folder.location.name(), state == State::Optimizer);
        items.retain(|item| item.is_tensor() && state.wants(&names.label(&item.fqn, &item.path).1));
        if items.is_empty() {
            problems.push(no_tensors(folder, state));
        }
        ends.fill(None);
        for place in items.iter().flat_map(|item| item.places()) {
            ends[place.file] = ends[place.file].max(Some(place.end()));
        }
    }

    let known = problems.len();
    for ((name, _), end) in files.iter().zip(ends) {
        if let Some(end) = end {
            problems.extend(check_length(folder, name, end).err());
        }
    }
    if problems.len() == known {
        problems.extend(check_items(&index, &items).err());
    }
    if need == Need::Resume {
        problems.extend(missing_companion(folder, &index));
        if index.variant == Variant::HuggingFaceShards && problems.len() == known {
            problems.extend(lost_shards::evidence(&folder.location, &index.metadata));
        }
    }
    index.world_size
}

fn no_tensors(folder: &Folder, state: State) -> Error {
    let what = match state {
        State::Model => "model",
        _ => "optimizer",
    };
    Error::incomplete(format!(
        "{} holds no tensors of the {what}; see `reslice inspect`",
        folder.location
    ))
}

pub(super) fn check_length(folder: &Folder, name: &str, needed: u64) -> Result<()> {
    let file = folder.location.inside(name)?;
    let stat = if name.contains('/') {
        file.stat()?
    } else {
        folder.entry(name).map(|entry| entry.stat)
    };
    match stat.filter(|stat| !stat.is_folder) {
        None => Err(Error::incomplete(format!(
            "{file} is missing, though the metadata names it"
        ))),
        Some(stat) if stat.len < needed => Err(reslice_store::Error::Short {
            path: file.to_string(),
            len: stat.len,
            needed,
        }
        .into()),
        Some(_) => Ok(()),
    }
}

fn check_items(index: &Index, items: &[&Item]) -> Result<()> {
    for item in items {
        check_item(index, item).map_err(|error| error.in_tensor(&item.fqn))?;
    }
    Ok(())
}

/// Finds what the lengths of files do not show.
fn check_item(index: &Index, item: &Item) -> Result<()> {
    let Content::Tensor(tensor) = &item.content else {
        return Ok(());
    };
    // With no metadata for the whole save, a lost rank shows only as a hole.
    if matches!(
        index.variant,
        Variant::PerRankMetadata | Variant::HuggingFaceShards
    ) && let Some(hole) = chunks::hole(tensor)?
    {
        return Err(chunks::hole_error(&hole));
    }
    // Only its own header says where a safetensors blob ends. That of Hugging Face's shards has been read.
    if index.variant == Variant::HuggingFaceShards {
        return Ok(());
    }
    for (region, place) in tensor.chunks.iter() {
        let expected = Expected {
            fqn: &item.fqn,
            dtype: tensor.dtype,
            region: &region,
        };
        index.files.blob(&place, expected)?;
    }
    Ok(())
}

/// Megatron and Lightning write a small file after the data, and cannot resume without it.
fn missing_companion(folder: &Folder, index: &Index) -> Option<Error> {
    let items = &index.metadata.items;
    let mut needed = Vec::new();
    if index.variant == Variant::Megatron {
        needed.push(megatron::CONFIG_FILE);
        if items.iter().all(|item| item.fqn != megatron::COMMON_ITEM) {
            needed.push(megatron::COMMON_FILE);
        }
    }
    let is_lightnings = |item: &Item| item.path.first().map(text) == Some("optimizer_0");
    if folder.location.name().ends_with(lightning::EXTENSION) && items.iter().any(is_lightnings) {
        needed.push(lightning::META_FILE);
    }
    let is_missing = |name: &&str| folder.entry(name).is_none_or(|entry| entry.stat.len == 0);
    let file = folder.location.join(needed.into_iter().find(is_missing)?);
    Some(Error::incomplete(format!("{file} is missing or empty")))
}
