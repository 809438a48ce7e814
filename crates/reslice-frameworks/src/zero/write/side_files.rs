//! Carrying a trainer's files over, with a random state for each new rank.

use std::collections::BTreeMap;

use reslice_core::{Checkpoint, OutputFile, Rank, Result, SideFile};

use crate::support::{carry, decimal};

/// How a trainer names each rank's random state: a prefix, a suffix, and the name if there is only one rank.
const PER_RANK: [(&str, &str, &str); 2] =
    [("rng_state_", ".pth", "rng_state.pth"), ("random_states_", ".pkl", "random_states_0.pkl")];

/// The checkpoint's side files. Those in the folder `old_tag` move to `tag`.
///
/// `ranks` are the old and the new number of processes. A rank that existed keeps its random state, and a new one
/// takes the old ones in turn. A new rank without a file would start from the job's seed, out of step with the rest.
pub(super) fn carried(
    checkpoint: &Checkpoint,
    old_tag: &str,
    tag: &str,
    ranks: Option<(Rank, Rank)>,
) -> Result<Vec<OutputFile>> {
    let new_ranks = ranks.filter(|(old, new)| old != new).map(|(_, new)| new);
    let mut random_states = PER_RANK.map(|_| BTreeMap::new());
    let mut files = Vec::new();
    for file in &checkpoint.extras.side_files {
        match PER_RANK.iter().enumerate().find_map(|(kind, naming)| Some((kind, rank_of(&file.path, naming)?))) {
            Some((kind, rank)) if new_ranks.is_some() => drop(random_states[kind].insert(rank, file)),
            Some((_, rank)) if ranks.is_some_and(|(_, new)| rank < new) => files.push(carry(file)?.of_rank(rank)),
            _ => {
                let inner = file.path.strip_prefix(old_tag).filter(|rest| rest.starts_with('/'));
                let path = inner.map_or_else(|| file.path.clone(), |rest| format!("{tag}{rest}"));
                files.push(carry(&SideFile { path, location: file.location.clone() })?);
            }
        }
    }
    for ((prefix, suffix, alone), old) in PER_RANK.iter().zip(&random_states) {
        for (rank, in_turn) in (0..new_ranks.unwrap_or(0)).zip(old.values().cycle()) {
            let path = if new_ranks == Some(1) { (*alone).into() } else { format!("{prefix}{rank}{suffix}") };
            let location = old.get(&rank).unwrap_or(in_turn).location.clone();
            files.push(carry(&SideFile { path, location })?.of_rank(rank));
        }
    }
    Ok(files)
}

fn rank_of(path: &str, (prefix, suffix, alone): &(&str, &str, &str)) -> Option<Rank> {
    if path == *alone { Some(0) } else { decimal(path.strip_prefix(prefix)?.strip_suffix(suffix)?) }
}
