//! Side files of which each rank writes its own: random states, the scheduler, the position in the data.

use std::collections::BTreeMap;
use std::fmt::Display;

use reslice_core::{Error, Location, Notes, OutputFile, Rank, Result, Segment, SideFile};

use crate::common::support::decimal;

/// What comes before and after the rank: VeOmni's and ByteCheckpoint's, Accelerate's, and the Hugging Face Trainer's.
const PATTERNS: [(&str, &str); 3] = [
    ("extra_state_rank_", ".pt"),
    ("random_states_", ".pkl"),
    TRAINER,
];
const TRAINER: (&str, &str) = ("rng_state_", ".pth");
/// verl's has the world size too: `extra_state_world_size_N_rank_R.pt`.
const VERL_START: &str = "extra_state_world_size_";
/// The Trainer's file has no rank in its name if there is only one.
const TRAINER_ALONE: &str = "rng_state.pth";
/// All of these, as a [file pattern](crate::Framework::file_patterns).
pub(crate) const FILE_PATTERN: &str =
    r"{parts}(rng_state(_\d+)?\.pth|random_states_\d+\.pkl|extra_state_[^/]*rank_\d+\.pt)";
/// How many runs of missing ranks an error lists.
const RUNS_NAMED: usize = 8;

/// The name of such a file, without its rank.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Series {
    /// Its folder within the save: empty, or ending in `/`.
    prefix: String,
    pattern: (&'static str, &'static str),
    pub(crate) world_size: Option<Rank>,
}

impl Series {
    fn of(path: &str) -> Option<(Self, Rank)> {
        let (prefix, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let series = |pattern, world_size| Self {
            prefix: prefix.into(),
            pattern,
            world_size,
        };
        if let Some(rest) = name.strip_prefix(VERL_START) {
            let (size, rank) = rest.strip_suffix(".pt")?.split_once("_rank_")?;
            return Some((
                series((VERL_START, ".pt"), Some(decimal(size)?)),
                decimal(rank)?,
            ));
        }
        let rank = |(start, end)| decimal(name.strip_prefix(start)?.strip_suffix(end)?);
        PATTERNS
            .into_iter()
            .find_map(|pattern| Some((series(pattern, None), rank(pattern)?)))
    }

    /// The path of a rank's file in a job of `world_size` ranks.
    pub(crate) fn path(&self, rank: impl Display, world_size: Rank) -> String {
        format!("{}{}", self.prefix, self.file_name(rank, world_size))
    }

    pub(crate) fn file_name(&self, rank: impl Display, world_size: Rank) -> String {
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
pub(crate) struct Sorted<'a> {
    pub(crate) per_rank: BTreeMap<Series, BTreeMap<Rank, &'a Location>>,
    pub(crate) shared: Vec<&'a SideFile>,
}

impl<'a> Sorted<'a> {
    pub(crate) fn new(files: &'a [SideFile]) -> Self {
        let mut sorted = Self::default();
        for file in files {
            match Series::of(&file.path) {
                Some((series, rank)) => drop(
                    sorted
                        .per_rank
                        .entry(series)
                        .or_default()
                        .insert(rank, &file.location),
                ),
                None => sorted.shared.push(file),
            }
        }
        sorted
    }

    /// The same for a save that is known to be of `world_size` ranks.
    pub(crate) fn of_ranks(files: &'a [SideFile], world_size: Option<Rank>) -> Self {
        let mut sorted = Self::new(files);
        for file in sorted.shared.extract_if(.., |file| {
            file.path == TRAINER_ALONE && world_size == Some(1)
        }) {
            let series = Series {
                prefix: String::new(),
                pattern: TRAINER,
                world_size: None,
            };
            sorted
                .per_rank
                .insert(series, BTreeMap::from([(0, &file.location)]));
        }
        sorted
    }

    /// Copies of the per-rank files for a job of `ranks` ranks. Of a series of N files, rank R gets that of R mod N.
    ///
    /// Each may hold the step or the scheduler, which all ranks share, so a job does better with a copy than with none.
    pub(crate) fn describe_for(&self, ranks: Rank, notes: &Notes) -> Result<Vec<OutputFile>> {
        let mut described = Vec::new();
        for (series, present) in &self.per_rank {
            let Some((last, sample)) = present.last_key_value() else {
                continue;
            };
            let old = series.world_size.unwrap_or(last.saturating_add(1));
            let file_of = |rank| sample.parent().join(series.file_name(rank, old));
            let held: Vec<Rank> = present.keys().copied().collect();
            if let Some(missing) = missing_ranks(&held, old, file_of) {
                return Err(missing);
            }
            for (rank, source) in (0..ranks).zip(present.values().take(old as usize).cycle()) {
                let copy = OutputFile::new(
                    series.path(rank, ranks),
                    vec![Segment::Copied(source.open()?)],
                );
                described.push(copy.of_rank(rank));
            }
            let pattern = series.path("*", old);
            if ranks < old {
                notes.warn(format!(
                "{pattern}: the files of ranks {ranks} and up are left out, and their random states and positions in \
                 the data with them"
            ));
            } else if ranks > old {
                notes.warn(format!(
                "{pattern}: ranks {old} and up get copies of the lower ranks' files, so they start with the same random \
                 state and position in the data; seed them anew in the job"
            ));
            }
        }
        Ok(described)
    }
}

/// Whether a name has a rank in it, as `dp_rank_3` has.
pub(crate) fn mentions_rank(name: &str) -> bool {
    let starts_with_number = |rest: &str| {
        rest.trim_start_matches(['_', '-'])
            .starts_with(|c: char| c.is_ascii_digit())
    };
    name.split("rank").skip(1).any(starts_with_number)
}

/// The error for the ranks below `world_size` that are not among `present`, which is ascending.
pub(crate) fn missing_ranks(
    present: &[Rank],
    world_size: Rank,
    file_of: impl Fn(Rank) -> Location,
) -> Option<Error> {
    let (mut gaps, mut next) = (Vec::new(), 0);
    for rank in present
        .iter()
        .copied()
        .filter(|&rank| rank < world_size)
        .chain([world_size])
    {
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
    Some(Error::incomplete(format!(
        "{file} is missing (of {world_size} ranks, no file for {})",
        runs.join(", ")
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_ranks_are_listed_as_runs() {
        let missing = |present, size| {
            missing_ranks(present, size, |rank| Location::local(format!("r{rank}.pt")))
        };
        assert!(missing(&[0, 1, 2, 7], 3).is_none());
        assert_eq!(
            missing(&[0, 2], u32::MAX).unwrap().to_string(),
            "r1.pt is missing (of 4294967295 ranks, no file for rank 1, ranks 3 to 4294967294)"
        );
    }
}
