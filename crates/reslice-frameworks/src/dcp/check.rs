//! Whether a save is complete.

use reslice_core::{Error, Location, Rank, Result, Span, State};
use reslice_discovery::{Folder, Need, Save};
use reslice_torch_zip::{Archive, SNIFF_BYTES, is_torch};

use super::data::Expected;
use super::extras::LIGHTNING_FILE;
use super::index::{Index, Variant};
use super::metadata::{Content, Item};
use super::names::{Names, text};
use super::survey::{Form, Part, Rest, Survey};
use super::{chunks, lost_shards, megatron};
use crate::common::per_rank::{Sorted, missing_ranks};
use crate::common::support::in_parallel;
use crate::fsdp;

/// Folders that a job makes before it writes into them.
const FILLED_LATER: [&str; 2] = ["critic", "extra_state"];
/// Side files that `torch.save` wrote and that a job cannot resume without.
const TORCH_FILES: [&str; 4] = [
    LIGHTNING_FILE,
    megatron::COMMON_FILE,
    "data.pt",
    "scheduler.pt",
];

/// All that keeps a save of DCP folders or of rank files from being complete.
pub(crate) fn check(save: &Save, need: Need) -> Vec<Error> {
    let survey = match Survey::of_save(save) {
        Ok(survey) => survey,
        Err(problem) => return vec![problem],
    };
    let mut problems = Vec::new();
    if !survey.has_model && need != Need::Tensors(State::Optimizer) {
        problems.push(Error::incomplete(format!(
            "{} has a folder for the optimizer, but none for the model",
            save.path
        )));
    }
    let parts: Vec<&Part> = match (need, &survey.optimizer) {
        (Need::Tensors(State::Model), _) => vec![survey.main()],
        (Need::Tensors(State::Optimizer), Some(optimizer)) => vec![optimizer],
        _ => survey.parts().collect(),
    };
    let world_size = parts
        .iter()
        .map(|part| check_part(part, need, &mut problems))
        .max()
        .flatten();
    if need == Need::Resume {
        match survey.rest() {
            Ok(rest) => check_rest(&survey.top, &rest, world_size, &mut problems),
            Err(problem) => problems.push(problem),
        }
    }
    problems
}

/// Also gives the number of ranks, where that is known.
fn check_part(part: &Part, need: Need, problems: &mut Vec<Error>) -> Option<Rank> {
    if part.form == Form::RankFiles {
        return fsdp::check_part(part, need, problems);
    }
    let index = Index::load(&part.folder)
        .map_err(|problem| problems.push(problem))
        .ok()?;
    let names = Names::new(
        &index,
        &part.folder.location.name(),
        need == Need::Tensors(State::Optimizer),
    );
    let mut ends: Vec<Option<u64>> = index
        .metadata
        .files
        .iter()
        .map(|(_, end)| Some(*end))
        .collect();
    let mut items: Vec<&Item> = index.metadata.items.iter().collect();
    if let Need::Tensors(state @ (State::Model | State::Optimizer)) = need {
        items.retain(|item| item.is_tensor() && state.wants(&names.label(&item.fqn, &item.path).1));
        if items.is_empty() {
            let (place, what) = (
                &part.folder.location,
                if state == State::Model {
                    "model"
                } else {
                    "optimizer"
                },
            );
            problems.push(Error::incomplete(format!(
                "{place} holds no tensors of the {what}; see `reslice inspect`"
            )));
        }
        ends.fill(None);
        for place in items.iter().flat_map(|item| item.places()) {
            ends[place.file] = ends[place.file].max(Some(place.end()));
        }
    }
    let known = problems.len();
    let needed = index
        .metadata
        .files
        .iter()
        .zip(ends)
        .filter_map(|((name, _), end)| Some((name, end?)));
    problems.extend(needed.filter_map(|(name, end)| check_length(&part.folder, name, end).err()));
    if problems.len() == known {
        problems.extend(items.iter().find_map(|item| {
            check_item(&index, item)
                .err()
                .map(|it| it.in_tensor(&item.fqn))
        }));
    }
    if need == Need::Resume {
        problems.extend(missing_companion(&part.folder, &index));
        if index.variant == Variant::HuggingFaceShards && problems.len() == known {
            problems.extend(lost_shards::evidence(
                &part.folder.location,
                &index.metadata,
            ));
        }
    }
    index.world_size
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
    for (region, place) in tensor
        .chunks
        .iter()
        .filter(|_| index.variant != Variant::HuggingFaceShards)
    {
        index.files.blob(
            place,
            Expected {
                fqn: &item.fqn,
                dtype: tensor.dtype,
                region,
            },
        )?;
    }
    Ok(())
}

/// Megatron and Lightning write a small file after the data, and cannot resume without it.
fn missing_companion(folder: &Folder, index: &Index) -> Option<Error> {
    let items = &index.metadata.items;
    let is_megatron = index.variant == Variant::Megatron;
    let is_lightning = folder.location.name().ends_with(".ckpt")
        && items.iter().any(|item| {
            item.path
                .first()
                .is_some_and(|key| text(key) == "optimizer_0")
        });
    let wanted = [
        (megatron::CONFIG_FILE, is_megatron),
        (
            megatron::COMMON_FILE,
            is_megatron && items.iter().all(|item| item.fqn != megatron::COMMON_ITEM),
        ),
        (LIGHTNING_FILE, is_lightning),
    ];
    let is_lacking = |name| folder.entry(name).is_none_or(|entry| entry.stat.len == 0);
    let (name, _) = wanted
        .into_iter()
        .find(|(name, is_wanted)| *is_wanted && is_lacking(name))?;
    Some(Error::incomplete(format!(
        "{} is missing or empty",
        folder.location.join(name)
    )))
}

fn check_rest(top: &Folder, rest: &Rest, world_size: Option<Rank>, problems: &mut Vec<Error>) {
    for sibling in &rest.siblings {
        check_part(sibling, Need::Resume, problems);
    }
    for name in top.folders().filter(|name| FILLED_LATER.contains(name)) {
        let mut paths = rest
            .side_files
            .iter()
            .map(|it| &it.path)
            .chain(rest.siblings.iter().map(|it| &it.prefix));
        if !paths.any(|path| path.split('/').next() == Some(name)) {
            problems.push(Error::incomplete(format!(
                "{} is empty",
                top.location.join(name)
            )));
        }
    }
    let sorted = Sorted::new(&rest.side_files);
    for (series, present) in &sorted.per_rank {
        let ranks: Vec<Rank> = present.keys().copied().collect();
        let seen = ranks.last().map_or(0, |last| last.saturating_add(1));
        let count = series
            .world_size
            .unwrap_or(seen.max(world_size.unwrap_or(0)));
        problems.extend(missing_ranks(&ranks, count, |rank| {
            top.location.join(series.path(rank, count))
        }));
    }
    let opened = in_parallel(&saved_by_torch(&sorted), |file| {
        open_if_torch(file.open()?).map(drop)
    });
    problems.extend(opened.into_iter().filter_map(Result::err));
}

/// The side files that a job resumes from with `torch.load`.
pub(super) fn saved_by_torch(files: &Sorted) -> Vec<Location> {
    let shared = files
        .shared
        .iter()
        .map(|file| &file.location)
        .filter(|it| TORCH_FILES.contains(&it.name().as_str()));
    files
        .per_rank
        .values()
        .flat_map(|series| series.values().copied())
        .chain(shared)
        .cloned()
        .collect()
}

/// Only torch's own containers show whether they are whole. A job may have used a plain pickle instead.
pub(super) fn open_if_torch(span: Span) -> Result<Option<Archive>> {
    let head = span
        .slice(0, span.len().min(SNIFF_BYTES as u64))?
        .read_all()?;
    (head.len() < 4 || is_torch(&head))
        .then(|| Archive::open(span))
        .transpose()
}
