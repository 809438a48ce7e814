//! Carrying a trainer's files over, with a random state for each new rank.

use reslice_core::{Checkpoint, Notes, OutputFile, Rank, Result, SideFile};

use crate::common::per_rank::Sorted;
use crate::common::support::carry;

/// The checkpoint's side files. Those in the folder `old_tag` move to `tag`.
///
/// `ranks` are the old and the new number of processes, if the output is for a certain number.
pub(super) fn carried(
    checkpoint: &Checkpoint,
    [old_tag, tag]: [&str; 2],
    ranks: Option<(Rank, Rank)>,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    let moved = |file: &SideFile| {
        let inner = file
            .path
            .strip_prefix(old_tag)
            .filter(|rest| rest.starts_with('/'));
        let path = inner.map_or_else(|| file.path.clone(), |rest| format!("{tag}{rest}"));
        SideFile {
            path,
            location: file.location.clone(),
        }
    };
    let files: Vec<_> = checkpoint.extras.side_files.iter().map(moved).collect();
    let Some((old, new)) = ranks else {
        return files.iter().map(carry).collect();
    };
    let sorted = Sorted::of_ranks(&files, Some(old));
    let mut described = sorted
        .shared
        .iter()
        .map(|file| carry(file))
        .collect::<Result<Vec<_>>>()?;
    described.extend(sorted.describe_for(new, notes)?);
    Ok(described)
}
