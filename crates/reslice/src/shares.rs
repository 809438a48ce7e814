//! Which of an output's files this worker writes.

use reslice_core::{Error, OutputFile, Result};
use reslice_plan::shares;

use crate::Options;

/// The files of an output, by who writes them.
#[derive(Default)]
pub(crate) struct Shares {
    pub(crate) own: Vec<OutputFile>,
    pub(crate) others: Vec<OutputFile>,
    /// In a shared folder, those that whichever worker finds all others present writes.
    pub(crate) markers: Vec<OutputFile>,
}

impl Shares {
    pub(crate) fn of(files: Vec<OutputFile>, options: &Options) -> Result<Self> {
        if !options.shares_the_output() {
            return Ok(Self {
                own: files,
                ..Self::default()
            });
        }
        let (markers, files): (Vec<_>, Vec<_>) = files
            .into_iter()
            .partition(|file| file.is_marker && file.rank.is_none());
        if let Some(rank) = options
            .rank
            .filter(|&rank| !files.iter().any(|file| file.rank == Some(rank)))
        {
            let ranks = files
                .iter()
                .filter_map(|file| file.rank)
                .max()
                .map_or("no ranks".into(), |last| format!("the ranks 0 to {last}"));
            return Err(Error::invalid(format!(
                "--rank {rank}: the output has {ranks}"
            )));
        }
        // Files that are no rank's go with rank 0.
        let (of_rank, mut others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| {
            options
                .rank
                .is_none_or(|rank| file.rank.unwrap_or(0) == rank)
        });
        let Some(part) = options.part else {
            return Ok(Self {
                own: of_rank,
                others,
                markers,
            });
        };
        let (of_data, mut rank_markers): (Vec<_>, Vec<_>) =
            of_rank.into_iter().partition(|file| !file.is_marker);
        let owners = shares(
            &of_data.iter().map(OutputFile::byte_len).collect::<Vec<_>>(),
            part.count,
        );
        let mut own = Vec::new();
        for (file, owner) in of_data.into_iter().zip(owners) {
            if owner == part.index {
                &mut own
            } else {
                &mut others
            }
            .push(file);
        }
        rank_markers.extend(markers);
        Ok(Self {
            own,
            others,
            markers: rank_markers,
        })
    }
}
