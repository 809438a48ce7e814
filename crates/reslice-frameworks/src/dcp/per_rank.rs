//! Side files of which each rank writes its own: random states, the scheduler, the position in the data.

use std::collections::BTreeMap;
use std::fmt::Display;

use reslice_core::{Error, Location, Rank, SideFile};

use crate::support::decimal;

/// What comes before and after the rank: VeOmni's and ByteCheckpoint's, Accelerate's, and the Hugging Face Trainer's.
const PATTERNS: [(&str, &str); 3] = [("extra_state_rank_", ".pt"), ("random_states_", ".pkl"), TRAINER];
const TRAINER: (&str, &str) = ("rng_state_", ".pth");
/// verl's has the world size too: `extra_state_world_size_N_rank_R.pt`.
const VERL_START: &str = "extra_state_world_size_";
/// The Trainer's file has no rank in its name if there is only one.
const TRAINER_ALONE: &str = "rng_state.pth";
/// How many runs of missing ranks an error lists.
const RUNS_NAMED: usize = 8;

/// The name of such a file, without its rank.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Series {
    /// Its folder within the save: empty, or ending in `/`.
    prefix: String,
    pattern: (&'static str, &'static str),
    pub(super) world_size: Option<Rank>,
}

impl Series {
    fn of(path: &str) -> Option<(Self, Rank)> {
        let (prefix, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let series = |pattern, world_size| Self { prefix: prefix.into(), pattern, world_size };
        if let Some(rest) = name.strip_prefix(VERL_START) {
            let (size, rank) = rest.strip_suffix(".pt")?.split_once("_rank_")?;
            return Some((series((VERL_START, ".pt"), Some(decimal(size)?)), decimal(rank)?));
        }
        let rank = |(start, end)| decimal(name.strip_prefix(start)?.strip_suffix(end)?);
        PATTERNS.into_iter().find_map(|pattern| Some((series(pattern, None), rank(pattern)?)))
    }

    /// The path of a rank's file in a job of `world_size` ranks.
    pub(super) fn path(&self, rank: impl Display, world_size: Rank) -> String {
        format!("{}{}", self.prefix, self.file_name(rank, world_size))
    }

    pub(super) fn file_name(&self, rank: impl Display, world_size: Rank) -> String {
        let (start, end) = self.pattern;
        match self.world_size {
            Some(_) => format!("{start}{world_size}_rank_{rank}{end}"),
            None if self.pattern == TRAINER && world_size == 1 => TRAINER_ALONE.into(),
            None => format!("{start}{rank}{end}"),
        }
    }
}

/// A save's side files, sorted out.
#[derive(Default)]
pub(super) struct Sorted<'a> {
    pub(super) per_rank: BTreeMap<Series, BTreeMap<Rank, &'a Location>>,
    pub(super) shared: Vec<&'a SideFile>,
}

impl<'a> Sorted<'a> {
    pub(super) fn new(files: &'a [SideFile]) -> Self {
        let mut sorted = Self::default();
        for file in files {
            match Series::of(&file.path) {
                Some((series, rank)) => drop(sorted.per_rank.entry(series).or_default().insert(rank, &file.location)),
                None => sorted.shared.push(file),
            }
        }
        sorted
    }

    /// The same for a save that one rank made.
    pub(super) fn of_one_rank(files: &'a [SideFile]) -> Self {
        let mut sorted = Self::new(files);
        for file in sorted.shared.extract_if(.., |file| file.path == TRAINER_ALONE) {
            let series = Series { prefix: String::new(), pattern: TRAINER, world_size: None };
            sorted.per_rank.insert(series, BTreeMap::from([(0, &file.location)]));
        }
        sorted
    }
}

/// Whether a name has a rank in it, as `dp_rank_3` has.
pub(super) fn mentions_rank(name: &str) -> bool {
    let starts_with_number = |rest: &str| rest.trim_start_matches(['_', '-']).starts_with(|c: char| c.is_ascii_digit());
    name.split("rank").skip(1).any(starts_with_number)
}

/// The error for the ranks below `world_size` that are not among `present`, which is ascending.
pub(crate) fn missing_ranks(present: &[Rank], world_size: Rank, file_of: impl Fn(Rank) -> Location) -> Option<Error> {
    let (mut gaps, mut next) = (Vec::new(), 0);
    for rank in present.iter().copied().filter(|&rank| rank < world_size).chain([world_size]) {
        gaps.extend((next < rank).then(|| (next, rank - 1)));
        next = rank.saturating_add(1);
    }
    let run = |&(first, last): &(Rank, Rank)| match last - first {
        0 => format!("rank {first}"),
        _ => format!("ranks {first} to {last}"),
    };
    let mut runs: Vec<_> = gaps.iter().take(RUNS_NAMED).map(run).collect();
    runs.extend((gaps.len() > RUNS_NAMED).then(|| "and more".into()));
    let file = file_of(gaps.first()?.0);
    Some(Error::Incomplete(format!("{file} is missing (of {world_size} ranks, no file for {})", runs.join(", "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_ranks_are_listed_as_runs() {
        let missing = |present, size| missing_ranks(present, size, |rank| Location::local(format!("r{rank}.pt")));
        assert!(missing(&[0, 1, 2, 7], 3).is_none());
        assert_eq!(
            missing(&[0, 2], u32::MAX).unwrap().to_string(),
            "r1.pt is missing (of 4294967295 ranks, no file for rank 1, ranks 3 to 4294967294)"
        );
    }
}
