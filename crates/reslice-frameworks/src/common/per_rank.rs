//! Side files of which each rank writes its own: random states, the scheduler, the position in the data.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt::Display;

use reslice_conventions::{KnownFile, RankFile};
use reslice_core::{
    Error, Location, Loss, LossKind, Notes, OutputFile, Rank, Result, Segment, SideFile,
};

/// How many runs of missing ranks an error lists.
const RUNS_NAMED: usize = 8;

/// The name of such a file, without its rank.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Series {
    /// Its folder within the save: empty, or ending in `/`.
    prefix: String,
    kind: &'static KnownFile,
    pub(crate) world_size: Option<Rank>,
}

impl Series {
    /// The series and the rank of the file at `path`, in a save of `world_size` ranks if that is known.
    fn of(path: &str, world_size: Option<Rank>) -> Option<(Self, Rank)> {
        let name_start = path.rfind('/').map_or(0, |slash| slash + 1);
        let (prefix, name) = path.split_at(name_start);
        let series = |kind, world_size| Self {
            prefix: prefix.into(),
            kind,
            world_size,
        };
        if let Some(file) = RankFile::parse(name) {
            return Some((series(file.kind, file.world_size), file.rank));
        }
        if world_size != Some(1) || !prefix.is_empty() {
            return None;
        }
        let kind = KnownFile::all().find(|kind| kind.name_if_alone == Some(name))?;
        Some((series(kind, None), 0))
    }

    /// The path of a rank's file in a job of `world_size` ranks.
    pub(crate) fn path(&self, rank: impl Display, world_size: Rank) -> String {
        format!("{}{}", self.prefix, self.file_name(rank, world_size))
    }

    fn file_name(&self, rank: impl Display, world_size: Rank) -> String {
        self.kind.name_for(rank, world_size)
    }

    /// What a job of `new` ranks does not get from the files of `old` ranks. The step and the scheduler are in each.
    fn note_losses(&self, old: Rank, new: Rank, notes: &Notes) {
        let pattern = self.path("*", old);
        let (ranks, reason) = match new.cmp(&old) {
            Ordering::Equal => return,
            Ordering::Less => (
                new..old,
                format!("the files {pattern} of ranks {new} and up are left out"),
            ),
            Ordering::Greater => (
                0..old.min(new - old),
                format!(
                    "ranks {old} and up get copies of the lower ranks' {pattern}; seed them anew in the job"
                ),
            ),
        };
        for part in [LossKind::DataPosition, LossKind::RandomState] {
            if self.kind.has(part) {
                let files = ranks.clone().map(|rank| self.path(rank, old));
                notes.lose(Loss::new(part, &reason).of(files));
            }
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
        Self::of_ranks(files, None)
    }

    /// The same for a save that is known to be of `world_size` ranks.
    pub(crate) fn of_ranks(files: &'a [SideFile], world_size: Option<Rank>) -> Self {
        let mut sorted = Self::default();
        for file in files {
            let Some((series, rank)) = Series::of(&file.path, world_size) else {
                sorted.shared.push(file);
                continue;
            };
            let present = sorted.per_rank.entry(series).or_default();
            present.insert(rank, &file.location);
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
            series.note_losses(old, ranks, notes);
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
    let mut gaps = Vec::new();
    let mut next = 0;
    let below = present.iter().copied().filter(|&rank| rank < world_size);
    for rank in below.chain([world_size]) {
        if next < rank {
            gaps.push((next, rank - 1));
        }
        next = rank.saturating_add(1);
    }
    let &(first_missing, _) = gaps.first()?;
    let run = |&(first, last): &(Rank, Rank)| match last - first {
        0 => format!("rank {first}"),
        _ => format!("ranks {first} to {last}"),
    };
    let mut runs: Vec<_> = gaps.iter().take(RUNS_NAMED).map(run).collect();
    if gaps.len() > RUNS_NAMED {
        runs.push("and more".into());
    }
    let file = file_of(first_missing);
    Some(Error::incomplete(format!(
        "{file} is missing (of {world_size} ranks, no file for {})",
        runs.join(", ")
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_among_ranks_is_lost_with_a_ranks_file() {
        let (series, _) = Series::of("actor/extra_state_world_size_4_rank_0.pt", None).unwrap();
        let notes = Notes::default();
        series.note_losses(4, 4, &notes);
        assert_eq!(notes.losses(), []);
        series.note_losses(4, 3, &notes);
        let losses = notes.losses();
        assert_eq!(losses.len(), 1);
        assert_eq!(losses[0].kind, LossKind::RandomState);
        assert_eq!(
            losses[0].names,
            ["actor/extra_state_world_size_4_rank_3.pt"]
        );
    }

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
