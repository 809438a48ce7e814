//! Carrying a trainer's files over, with a random state for each new rank.

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_core::{Checkpoint, Loss, LossKind, Notes, OutputFile, Rank, Result, SideFile};

use crate::common::per_rank::Sorted;
use crate::common::support::carry;
use crate::zero::job::Job;

/// The checkpoint's side files. Those in the folder of `job`'s tag move to `tag`.
///
/// `ranks` is the new number of processes, if the output is for a certain number.
pub(super) fn carried(
    checkpoint: &Checkpoint,
    job: &Job,
    tag: &str,
    ranks: Option<Rank>,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    let mut files = checkpoint.extras.side_files.clone();
    // Hugging Face's Trainer keeps the same files whichever framework it trains with.
    if !job.is_deepspeed() && !is_trainers(checkpoint) && !files.is_empty() {
        let loss = Loss::new(LossKind::Files, "a DeepSpeed job does not read them");
        notes.lose(loss.of(files.iter().map(|file| &file.path)));
        return Ok(Vec::new());
    }
    let old_folder = format!("{}/", job.tag);
    for SideFile { path, .. } in &mut files {
        if let Some(rest) = path.strip_prefix(&old_folder) {
            *path = format!("{tag}/{rest}");
        }
    }
    let Some(ranks) = ranks else {
        return files.iter().map(carry).collect();
    };
    let sorted = Sorted::of_ranks(&files, checkpoint.extras.world_size);
    let mut carried = sorted.describe_for(ranks, notes)?;
    let shared = sorted.shared.iter().map(|file| carry(file));
    let mut files = shared.collect::<Result<Vec<_>>>()?;
    files.append(&mut carried);
    Ok(files)
}

/// Whether Hugging Face's Trainer made the save.
pub(super) fn is_trainers(checkpoint: &Checkpoint) -> bool {
    let files = &checkpoint.extras.side_files;
    files.iter().any(|file| file.path == TRAINER_STATE)
}
