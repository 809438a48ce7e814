//! Which of an output's files this worker writes.

use reslice_core::{Error, OutputFile, Rank, Result, Setting, message};
use reslice_plan::shares;

use crate::request::Share;

/// The files of an output, by who writes them.
#[derive(Default)]
pub(super) struct Shares {
    pub(super) own: Vec<OutputFile>,
    pub(super) others: Vec<OutputFile>,
    /// In a shared folder, those that whichever worker finds all others present writes.
    pub(super) markers: Vec<OutputFile>,
}

impl Shares {
    pub(super) fn of(files: Vec<OutputFile>, share: Share) -> Result<Self> {
        if !share.is_shared() {
            return Ok(Self {
                own: files,
                ..Self::default()
            });
        }
        let (markers, files): (Vec<_>, Vec<_>) = files
            .into_iter()
            .partition(|file| file.is_marker && file.rank.is_none());
        if let Some(rank) = share.rank {
            check_has_rank(&files, rank)?;
        }
        // Files that are no rank's go with rank 0.
        let is_of_rank =
            |file: &OutputFile| share.rank.is_none_or(|rank| file.rank.unwrap_or(0) == rank);
        let (of_rank, mut others): (Vec<_>, Vec<_>) = files.into_iter().partition(is_of_rank);
        let Some(part) = share.part else {
            return Ok(Self {
                own: of_rank,
                others,
                markers,
            });
        };
        let (data, mut all_markers): (Vec<_>, Vec<_>) =
            of_rank.into_iter().partition(|file| !file.is_marker);
        all_markers.extend(markers);
        let sizes: Vec<_> = data.iter().map(OutputFile::byte_len).collect();
        let mut own = Vec::new();
        for (file, owner) in data.into_iter().zip(shares(&sizes, part.count)) {
            if owner == part.index {
                own.push(file);
            } else {
                others.push(file);
            }
        }
        Ok(Self {
            own,
            others,
            markers: all_markers,
        })
    }
}

fn check_has_rank(files: &[OutputFile], rank: Rank) -> Result<()> {
    if files.iter().any(|file| file.rank == Some(rank)) {
        return Ok(());
    }
    let ranks = match files.iter().filter_map(|file| file.rank).max() {
        Some(last) => format!("the ranks 0 to {last}"),
        None => "no ranks".into(),
    };
    Err(Error::invalid(message!(
        "{}: the output has {ranks}",
        Setting::Rank.to(rank)
    )))
}
