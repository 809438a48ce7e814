//! Checks and reads a save of one file, or of one for each rank.

use std::collections::HashSet;
use std::sync::Arc;

use reslice_conventions::mindspore as convention;
use reslice_core::{
    Allow, Checkpoint, Complaint, Error, Message, Notes, Optional, Piece, Pieces, Rank, Region,
    Result, Setting, Tensor, Training, message,
};
use reslice_discovery::{Need, Save};

use super::files::Files;
use super::names::folder_rank;
use super::origin::Origin;
use super::ranks::{Held, RankFile, Ranks};
use super::write::META;
use super::{NAME, by_strategy, roles, strategy};
use crate::ReadOptions;
use crate::common::model_size;
use crate::common::support::read_number;
use crate::common::tensor_parallel::of_rank;

const EVERY_RANK: std::ops::Range<Rank> = 0..Rank::MAX;

fn ask_for_strategy() -> Message {
    message!("give the run's strategy with {}", Setting::Strategy)
}

pub(super) fn check(files: Files, need: Need) -> Vec<Error> {
    let mut problems: Vec<_> = files.absent_files().collect();
    // A machine may keep only its own ranks, but those follow each other.
    if need == Need::Resume {
        let gaps = files
            .folders
            .iter()
            .zip(files.folders.iter().skip(1))
            .filter(|&(low, high)| high - low > 1);
        problems.extend(gaps.map(|(low, _)| files.lacking(low + 1)));
        problems.extend(files.lacking_part());
    }
    let ranks = Ranks::new(files);
    ranks.open_many(&ranks.all());
    // An encrypted file is no reason to go back to an older step.
    problems.extend(
        ranks
            .faults(EVERY_RANK)
            .filter(|fault| !matches!(fault, Error::Unsupported(_)))
            .cloned(),
    );
    problems.extend(ranks.check_steps().err());
    problems
}

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    let strategy = options.strategy.as_ref().map(strategy::open).transpose()?;
    let mut files = match &strategy {
        _ if !options.source_files.is_empty() => Files::with_given(save, &options.source_files)?,
        Some(_) => Files::of_whole_step(save)?,
        None => Files::of(save)?,
    };
    // A machine that writes only its own share may hold only the parts that it needs.
    let is_whole_model = options.stage.is_none() && options.rank.is_none();
    if let Some(lack) = files.lacking_part()
        && (is_whole_model || strategy.is_none())
    {
        notes.refuse(Allow::Missing, lack)?;
    }
    let mut origin = Origin {
        stem: files.stem(),
        ..Origin::default()
    };
    let mut checkpoint = Checkpoint::default();
    let ranks = if let Some(strategy) = &strategy {
        let stages = by_strategy::stages(&mut files, strategy, options)?;
        let ranks = Arc::new(Ranks::new(files));
        checkpoint.entries = by_strategy::read(&ranks, strategy, &stages, options, notes)?;
        let names = checkpoint.entries.iter().map(|entry| &entry.name);
        origin.unlisted = Some(
            names
                .filter(|name| strategy.get(name).is_none())
                .cloned()
                .collect(),
        );
        checkpoint.extras.world_size = Some(strategy.world_size());
        checkpoint.extras.layout = Some(strategy::summary(strategy));
        ranks
    } else {
        if let Some(stage) = options.stage {
            return Err(Error::invalid(message!(
                "only a strategy tells which ranks are {}; {}",
                Setting::Stage.to(stage),
                ask_for_strategy()
            )));
        }
        if files.folders.is_empty() && !options.per_file {
            warn_of_other_ranks(save, notes)?;
        }
        let ranks = Arc::new(Ranks::new(files));
        checkpoint.entries = roles::entries(equal_copies(&ranks)?, options.state, |_| false);
        let count = ranks.all().len() as Rank;
        if !ranks.files.folders.is_empty() {
            checkpoint.extras.world_size = Some(count);
        }
        if count > 1 {
            checkpoint.extras.layout = Some("no strategy, so ranks must be equal".into());
        }
        ranks
    };
    if let Some((rank, lowest)) = ranks.sound(EVERY_RANK).next() {
        checkpoint.extras.metadata = lowest.texts.clone();
        origin.has_crc = lowest.has_crc;
        checkpoint.extras.training = read_training(lowest)?;
        let folder = ranks.files.by_rank[&rank][0].parent();
        origin.has_meta = folder_rank(&folder.name()).is_some() && folder.join(META).is_file()?;
    }
    checkpoint.extras.format = NAME;
    checkpoint.extras.step = save.step;
    checkpoint.extras.asset_folders = vec![ranks.files.root.clone()];
    checkpoint.extras.training.remainder = origin.into_remainder();
    if options.stage.is_none() && !ranks.files.folders.is_empty() {
        model_size::check(&checkpoint, notes)?;
    }
    Ok(checkpoint)
}

/// The run that the counters in `file` describe. A counter that cannot be read fails only if it is selected.
fn read_training(file: &RankFile) -> Result<Training> {
    convention::read_training(|name| match file.tensor(name)? {
        Some(tensor) => read_number(&tensor),
        None => Ok(None),
    })
}

fn warn_of_other_ranks(save: &Save, notes: &Notes) -> Result<()> {
    let Some(own) = folder_rank(&save.root.name()) else {
        return Ok(());
    };
    let siblings = save.root.parent().list().optional()?.unwrap_or_default();
    let mut ranks = siblings.iter().filter_map(|entry| folder_rank(&entry.name));
    if ranks.any(|rank| rank != own) {
        notes.warn(message!(
            "{} is one rank's file, and is read alone; for whole tensors, {}",
            &save.path,
            ask_for_strategy()
        ));
    }
    Ok(())
}

/// Without a strategy, every rank must hold every tensor whole.
fn equal_copies(ranks: &Arc<Ranks>) -> Result<Vec<(String, Tensor)>> {
    if let Some(lack) = ranks.files.absent_files().next() {
        return Err(lack);
    }
    let all = ranks.all();
    ranks.open_many(&all);
    if let Some(fault) = ranks.faults(EVERY_RANK).next() {
        return Err(fault.clone());
    }
    ranks.check_steps()?;
    let mut seen = HashSet::new();
    let mut tensors = Vec::new();
    for (rank, file) in ranks.sound(EVERY_RANK) {
        for name in file.names() {
            if !seen.insert(name) {
                continue;
            }
            let Some(mut tensor) = file.tensor(name)? else {
                continue;
            };
            if all.len() > 1 && tensor.refusal().is_none() {
                let copies = Copies {
                    held: Held::new(ranks, name),
                    first: rank,
                };
                tensor = Tensor::from_pieces(tensor.dtype(), tensor.shape().into(), copies)?;
            }
            tensors.push((name.to_owned(), tensor));
        }
    }
    Ok(tensors)
}

/// One tensor of every rank, compared as it is read.
struct Copies {
    held: Held,
    first: Rank,
}

impl Pieces for Copies {
    fn within(&self, _: &Region) -> Result<Vec<Piece>> {
        let complaint = Complaint::unknown_cut(message!(
            "the ranks of {} differ, and nothing says how they fit together; {}",
            &self.held.ranks.files.root,
            ask_for_strategy()
        ));
        let copy = |(rank, file): (Rank, &RankFile)| {
            let lacking = || {
                complaint.error(format_args!(
                    "rank {} has it and rank {rank} does not",
                    self.first
                ))
            };
            of_rank(&file.tensor(&self.held.name)?.ok_or_else(lacking)?, rank)
        };
        let copies = self
            .held
            .ranks
            .sound(EVERY_RANK)
            .map(copy)
            .collect::<Result<_>>()?;
        let data = Tensor::matching(copies, complaint)?;
        Ok(vec![Piece {
            region: Region::whole(data.shape()),
            data,
            rank: None,
        }])
    }
}
