//! The side files of a resharded save.

use reslice_core::{Extras, Notes, OutputFile, Rank, Result, Segment, SideFile};

use crate::dcp::per_rank::{Sorted, mentions_rank, missing_ranks};
use crate::support::{carry, read_json};

/// Where verl records the number of ranks.
const FSDP_CONFIG: &str = "fsdp_config.json";

/// Copies of a save's side files for a job of `ranks` ranks.
///
/// Of a series with one file for each of N ranks, rank R gets the file of rank R mod N. Each holds the step or the
/// scheduler, which all ranks share, so a job does better with a copy than with none.
pub(super) fn describe(extras: &Extras, ranks: Rank, notes: &Notes) -> Result<Vec<OutputFile>> {
    let files = &extras.side_files;
    let sorted = if extras.world_size == Some(1) { Sorted::of_one_rank(files) } else { Sorted::new(files) };
    let mut described = sorted.shared.iter().map(|file| shared(file, ranks)).collect::<Result<Vec<_>>>()?;
    if let Some(file) = sorted.shared.iter().find(|file| mentions_rank(&file.location.name())) {
        notes.warn(format!("files such as {} seem to belong to one rank, and are copied as they are", file.path));
    }
    for (series, present) in &sorted.per_rank {
        let Some((last, sample)) = present.last_key_value() else { continue };
        let old = series.world_size.unwrap_or(last.saturating_add(1));
        let file_of = |rank| sample.parent().join(series.file_name(rank, old));
        let held: Vec<Rank> = present.keys().copied().collect();
        if let Some(missing) = missing_ranks(&held, old, file_of) {
            return Err(missing);
        }
        for (rank, source) in (0..ranks).zip(present.values().take(old as usize).cycle()) {
            let copy = OutputFile::new(series.path(rank, ranks), vec![Segment::Copied(source.open()?)]);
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

fn shared(file: &SideFile, ranks: Rank) -> Result<OutputFile> {
    if file.location.name() != FSDP_CONFIG {
        return carry(file);
    }
    let mut config: serde_json::Value = read_json(&file.location)?;
    if let Some(world_size) = config.get_mut("world_size") {
        *world_size = ranks.into();
    }
    Ok(OutputFile::literal(&file.path, format!("{config:#}\n")))
}
