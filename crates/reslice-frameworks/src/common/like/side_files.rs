//! The files that a trainer keeps beside its container, for a run that it takes over.

use std::collections::HashMap;

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_conventions::{KnownFile, losses_of_files};
use reslice_core::{
    Error, Key, Loss, LossKind, Notes, OutputFile, Result, Segment, SideFile, State,
};
use reslice_handover::Handover;
use reslice_torch_zip::{Archive, describe};

use super::{trainer_state, with_new_values};
use crate::common::contents::Contents;
use crate::common::per_rank::Sorted;
use crate::common::segments::{safetensors_segments, torch_segments};
use crate::common::support::carry;

/// The ends of the names of files that describe a job and not its run: configs, tokenizers and code.
const FILES_OF_JOB: [&str; 10] = [
    ".json",
    ".txt",
    ".model",
    ".jinja",
    ".py",
    ".md",
    ".yaml",
    ".yml",
    ".tiktoken",
    "training_args.bin",
];

/// The template's `files`, each with the new run's values.
///
/// Random states and positions in the data come from the source if it has such files, and are left out if not.
pub(crate) fn side_files(
    files: &[SideFile],
    handover: &Handover,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    let ours: HashMap<String, &SideFile> = handover
        .source
        .side_files
        .iter()
        .map(|file| (file.location.name(), file))
        .collect();
    let mut described = Vec::new();
    let mut wanted = Vec::new();
    for file in files {
        let name = file.location.name();
        let segments = match KnownFile::named(&name) {
            _ if name == TRAINER_STATE => {
                let text = trainer_state::text(
                    &file.location,
                    ours.get(TRAINER_STATE).map(|it| &it.location),
                    handover,
                )?;
                described.push(OutputFile::literal(&file.path, text).marker());
                continue;
            }
            _ if holds_weights(&name) => new_weights(file, handover)?,
            Some(kind) if is_of_ranks(kind) => {
                wanted.push((kind, &file.path[..file.path.len() - name.len()]));
                continue;
            }
            Some(kind) if kind.is_torch && kind.holds != [LossKind::Files] => {
                new_state(file, kind, handover, notes)?
            }
            _ if FILES_OF_JOB.iter().any(|end| name.ends_with(end)) => carry(file)?.segments,
            _ => match ours.get(&name) {
                Some(own) => carry(own)?.segments,
                None => {
                    let why = "the source has no such file, so the template's stays, which describes another run";
                    notes.lose(Loss::new(LossKind::Files, why).of([&file.path]));
                    carry(file)?.segments
                }
            },
        };
        described.push(OutputFile::new(&file.path, segments));
    }
    described.extend(files_of_ranks(&wanted, handover, notes)?);
    Ok(described)
}

/// Whether it holds only what differs from rank to rank, and what a loader can do without.
fn is_of_ranks(kind: &KnownFile) -> bool {
    kind.holds
        .iter()
        .all(|part| matches!(part, LossKind::RandomState | LossKind::DataPosition))
}

/// A copy of the model, as Trainer writes one beside DeepSpeed's or FSDP's own files.
fn holds_weights(name: &str) -> bool {
    let is_bin = ["pytorch_model", "adapter_model"]
        .iter()
        .any(|stem| name.starts_with(stem));
    name.ends_with(".safetensors") || (is_bin && name.ends_with(".bin"))
}

fn new_weights(file: &SideFile, handover: &Handover) -> Result<Vec<Segment>> {
    let contents = Contents::open(&file.location)?;
    let is_torch = matches!(contents, Contents::Torch(_));
    let mut model = contents.into_checkpoint(State::Model)?;
    // Under ZeRO 3, Trainer may save placeholders.
    let (mut weights, placeholders): (Vec<_>, Vec<_>) = model
        .entries
        .drain(..)
        .partition(|entry| entry.tensor.element_count() > 0);
    let values = handover
        .weights_like(&weights)
        .map_err(|error| error.within(&file.location))?;
    for (entry, value) in weights.iter_mut().zip(values) {
        entry.tensor = value;
    }
    weights.extend(placeholders);
    if is_torch {
        torch_segments(&weights)
    } else {
        safetensors_segments(&weights, &model.extras.metadata)
    }
}

fn new_state(
    file: &SideFile,
    kind: &KnownFile,
    handover: &Handover,
    notes: &Notes,
) -> Result<Vec<Segment>> {
    let old = Archive::open(file.location.open()?)?.root();
    let whole_file_as = |key: &str| handover.value(&[Key::Name(key.into())], &old, notes);
    let new = match kind.holds {
        [LossKind::Scheduler] => whole_file_as("lr_scheduler")?,
        [LossKind::LossScale] => whole_file_as("scaler")?,
        _ if kind.has(LossKind::Optimizer) => {
            return Err(Error::unsupported(format!(
                "the template has a second optimizer in {}",
                file.location
            )));
        }
        _ => with_new_values(&old, |_| false, handover, notes)?,
    };
    describe(&new)
}

/// The source's files of the `wanted` kinds, each in its folder and for the template's number of ranks.
fn files_of_ranks(
    wanted: &[(&'static KnownFile, &str)],
    handover: &Handover,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    let mut carried = Vec::new();
    let mut lost = Vec::new();
    for file in &handover.source.side_files {
        let name = file.location.name();
        let Some(kind) = KnownFile::named(&name).filter(|kind| is_of_ranks(kind)) else {
            continue;
        };
        match wanted.iter().find(|(other, _)| *other == kind) {
            Some((_, folder)) => carried.push(SideFile {
                path: format!("{folder}{name}"),
                location: file.location.clone(),
            }),
            None => lost.push(file.path.as_str()),
        }
    }
    for loss in losses_of_files(lost, "only the same trainer can load it") {
        notes.lose(loss);
    }
    for (kind, _) in wanted {
        let is_carried = carried
            .iter()
            .any(|file| KnownFile::named(&file.location.name()) == Some(kind));
        for part in kind.holds.iter().filter(|_| !is_carried) {
            notes.lose(
                Loss::new(
                    *part,
                    "the source has none for this trainer, so the new job starts its own",
                )
                .of([kind.name_with("*", "*")]),
            );
        }
    }

    // A plain Trainer's folder does not say how many ranks it had, but its files do.
    let own_ranks = handover.source.world_size.unwrap_or(1);
    let per_rank = wanted.iter().filter(|(kind, _)| kind.is_per_rank());
    let ranks = per_rank
        .clone()
        .filter(|other| Some(other.0) == per_rank.clone().next().map(|first| first.0))
        .count();
    let sorted = Sorted::of_ranks(&carried, Some(own_ranks));
    let mut files = sorted.describe_for(ranks as u32, notes)?;
    for file in &sorted.shared {
        files.push(carry(file)?);
    }
    Ok(files)
}
