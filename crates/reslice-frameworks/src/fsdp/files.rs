//! The names of rank files, and whether a folder has them all.

use reslice_conventions::torchtitan::RANK_FILES_METADATA;
use reslice_core::{Error, Location, Rank, Result, State};
use reslice_discovery::{Folder, Need};
use reslice_torch_zip::Archive;

use super::holding::RankState;
use crate::common::distributed::Part;
use crate::common::per_rank::missing_ranks;
use crate::common::support::{decimal, in_parallel};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Model,
    Optimizer,
}

/// Who named the files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheme {
    /// `model_world_size_N_rank_R.pt` and `optim_world_size_N_rank_R.pt`, with this N.
    Verl(Rank),
    /// `pytorch_model_fsdp_0_rankR.bin` and `optimizer_0_rankR.bin`.
    Accelerate,
    /// `model_R.pt` and `optimizer_R.pt`. Anyone might use such names, so they count only beside
    /// [`RANK_FILES_METADATA`].
    Torchtitan,
}

fn parse(name: &str) -> Option<(Scheme, Kind, Rank)> {
    if let Some((stem, rest)) = name
        .strip_suffix(".pt")
        .and_then(|name| name.split_once("_world_size_"))
    {
        let kind = match stem {
            "model" => Kind::Model,
            "optim" => Kind::Optimizer,
            _ => return None,
        };
        let (world_size, rank) = rest.split_once("_rank_")?;
        return Some((Scheme::Verl(decimal(world_size)?), kind, decimal(rank)?));
    }
    if let Some(stem) = name.strip_suffix(".pt") {
        let (kind, rank) = match stem.split_once('_')? {
            ("model", rank) => (Kind::Model, rank),
            ("optimizer", rank) => (Kind::Optimizer, rank),
            _ => return None,
        };
        return Some((Scheme::Torchtitan, kind, decimal(rank)?));
    }
    let (kind, rank) = match name.strip_suffix(".bin")?.rsplit_once("_rank")? {
        ("pytorch_model_fsdp_0" | "pytorch_model_fsdp", rank) => (Kind::Model, rank),
        ("optimizer_0", rank) => (Kind::Optimizer, rank),
        _ => return None,
    };
    Some((Scheme::Accelerate, kind, decimal(rank)?))
}

pub(super) fn verl_name(kind: Kind, world_size: Rank, rank: Rank) -> String {
    let stem = match kind {
        Kind::Model => "model",
        Kind::Optimizer => "optim",
    };
    format!("{stem}_world_size_{world_size}_rank_{rank}.pt")
}

pub(super) fn is_rank_file(name: &str) -> bool {
    parse(name).is_some()
}

/// Whether `file` is a rank file, so that it stands for its folder.
pub(super) fn stands_for_folder(file: &Location) -> Result<bool> {
    match parse(&file.name()) {
        Some((Scheme::Torchtitan, ..)) => Ok(file.parent().join(RANK_FILES_METADATA).is_file()?),
        parsed => Ok(parsed.is_some()),
    }
}

/// The rank files of `folder`: what each name says, and the name.
fn named_in(folder: &Folder) -> impl Iterator<Item = ((Scheme, Kind, Rank), &str)> {
    folder
        .files()
        .filter_map(|name| Some((parse(name)?, name)))
        .filter(|((scheme, ..), _)| {
            *scheme != Scheme::Torchtitan || folder.has_file(RANK_FILES_METADATA)
        })
}

/// Whether the rank files of `folder` make it a save. Accelerate's optimizer files may lie beside a DCP model.
pub(super) fn is_a_save(folder: &Folder) -> bool {
    named_in(folder)
        .any(|((scheme, kind, _), _)| (scheme, kind) != (Scheme::Accelerate, Kind::Optimizer))
}

/// The rank files that are present in one folder.
pub(super) struct RankFiles {
    pub(super) folder: Location,
    pub(super) scheme: Scheme,
    pub(super) world_size: Rank,
    /// Ascending by rank.
    files: Vec<(Rank, Kind, Location)>,
}

impl RankFiles {
    pub(super) fn list(folder: &Folder) -> Result<Self> {
        let place = &folder.location;
        let mut named: Vec<_> = named_in(folder).collect();
        named.sort_by_key(|((_, kind, rank), _)| (*rank, *kind == Kind::Optimizer));
        // Two names for one file come of leading zeros, or of Accelerate's two spellings.
        if let Some([(_, a), (_, b)]) = named
            .array_windows()
            .find(|[(a, _), (b, _)]| a.0 != b.0 || a == b)
        {
            return Err(Error::mismatch(format!(
                "{place}: {a} and {b} are of different saves; remove the stale files"
            )));
        }
        let &((scheme, _, last), name) = named
            .last()
            .ok_or_else(|| Error::no_save(format!("{place} has no rank files")))?;
        let files: Vec<_> = named
            .iter()
            .map(|&((_, kind, rank), name)| (rank, kind, place.join(name)))
            .collect();
        let world_size = match scheme {
            Scheme::Verl(size) if last < size => size,
            Scheme::Verl(size) => {
                return Err(Error::damaged(
                    place.join(name),
                    format!("{size} ranks have no rank {last}"),
                ));
            }
            // The names do not show a missing last rank, but the mesh does.
            Scheme::Accelerate | Scheme::Torchtitan => last
                .saturating_add(1)
                .max(RankState::open(&files[0].2)?.world_size),
        };
        Ok(Self {
            folder: place.clone(),
            scheme,
            world_size,
            files,
        })
    }

    pub(super) fn present(&self, kind: Kind) -> Vec<(Rank, &Location)> {
        self.files
            .iter()
            .filter(|(_, its, _)| *its == kind)
            .map(|(rank, _, file)| (*rank, file))
            .collect()
    }

    /// Where a rank's file is, or would be.
    pub(super) fn file_of(&self, kind: Kind, rank: Rank) -> Location {
        self.folder.join(match (self.scheme, kind) {
            (Scheme::Verl(size), _) => verl_name(kind, size, rank),
            (Scheme::Accelerate, Kind::Model) => format!("pytorch_model_fsdp_0_rank{rank}.bin"),
            (Scheme::Accelerate, Kind::Optimizer) => format!("optimizer_0_rank{rank}.bin"),
            (Scheme::Torchtitan, Kind::Model) => format!("model_{rank}.pt"),
            (Scheme::Torchtitan, Kind::Optimizer) => format!("optimizer_{rank}.pt"),
        })
    }

    pub(super) fn missing(&self, kind: Kind) -> Option<Error> {
        let ranks: Vec<Rank> = self.present(kind).iter().map(|(rank, _)| *rank).collect();
        missing_ranks(&ranks, self.world_size, |rank| self.file_of(kind, rank))
    }

    /// The kinds of file that `state` needs. An optimizer that was never saved is no part of all.
    pub(super) fn kinds(&self, state: State) -> &'static [Kind] {
        match state {
            State::Optimizer => &[Kind::Optimizer],
            State::All if !self.present(Kind::Optimizer).is_empty() => {
                &[Kind::Model, Kind::Optimizer]
            }
            State::All | State::Model => &[Kind::Model],
        }
    }
}

/// Adds the ranks that are missing and the files that are cut short, and gives the number of ranks.
pub(super) fn check_part(part: &Part, need: Need, problems: &mut Vec<Error>) -> Option<Rank> {
    let files = match RankFiles::list(&part.folder) {
        Ok(files) => files,
        Err(problem) => {
            problems.push(problem);
            return None;
        }
    };
    let state = if let Need::Tensors(state) = need {
        state
    } else {
        State::All
    };
    for &kind in files.kinds(state) {
        problems.extend(files.missing(kind));
        let opened = in_parallel(&files.present(kind), |(_, file)| {
            Archive::open(file.open()?).map(drop)
        });
        problems.extend(opened.into_iter().filter_map(Result::err));
    }
    Some(files.world_size)
}
