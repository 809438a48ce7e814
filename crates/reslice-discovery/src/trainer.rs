//! The root of a run of Hugging Face's Trainer.
//!
//! Trainer resumes from its highest `checkpoint-N` (`get_last_checkpoint` in `trainer_utils.py`, transformers 5.27).
//! `save_model` puts weights, or under ZeRO-3 a tag and `latest`, into the root, where they stay while the run goes on.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use reslice_conventions::hf_trainer::{TRAINER_ARGUMENTS, TRAINER_STATE, step_of_save};
use reslice_core::{Optional, Result, State, message};

use crate::choose::{fail_on_outage, summary};
use crate::signs::is_weights_file;
use crate::{Candidate, Finder, Folder, Need, Run, Save, Tracker};

/// How many of the newest `checkpoint-N` are asked whether Trainer made them.
const PROBED: usize = 4;
/// Files that are written closer together than this may have been copied, in any order.
const LEAST_GAP: Duration = Duration::from_secs(1);
/// Files further apart than this are not of one copy.
const LONGEST_COPY: Duration = Duration::from_secs(3600);

/// Whether `folder` has a `checkpoint-N` that Trainer made.
pub(crate) fn is_trainers_root(folder: &Folder) -> Result<bool> {
    let mut saves: Vec<_> = folder
        .folders()
        .filter_map(|name| Some((step_of_save(name)?, name)))
        .collect();
    saves.sort_unstable_by_key(|(step, _)| Reverse(*step));
    for (_, name) in saves.into_iter().take(PROBED) {
        for file in [TRAINER_STATE, TRAINER_ARGUMENTS] {
            let file = folder.location.join(name).join(file);
            if file.is_file().optional()? == Some(true) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

impl Finder<'_> {
    /// The saves in Trainer's root, of all kinds, newest first. With `prefer_steps`, its own weights do not count.
    pub(crate) fn trainers_run(&self, folder: &Folder, prefer_steps: bool) -> Result<Run> {
        let mut tracker = Tracker::of_tag(folder)?;
        let mut candidates = self.step_folders(folder)?;
        // DeepSpeed's tracker moves only with `save_model`. One that names a `checkpoint-N` is the user's.
        if let Some(deepspeeds) = tracker.take_if(|tracker| step_of_save(&tracker.tag).is_none())
            && let Some(tags) = self.run_in(folder)?
        {
            let is_listed = |tag: &Candidate| crate::list::step_or_tag(&tag.tag).is_some();
            let mut others = tags.candidates.into_iter().filter(|tag| !is_listed(tag));
            candidates.extend(others.find(|tag| tag.tag == deepspeeds.tag));
        }
        // On a tie, `checkpoint-N` is the one that can resume.
        candidates.sort_by_key(|it| Reverse((it.step, is_checkpoint(it))));

        if self.selection.only_resumable && !self.is_selective() {
            self.warn_of_root_save(folder, &candidates, prefer_steps)?;
            candidates.retain(is_checkpoint);
        } else if !prefer_steps && let Some(own) = self.own_weights(folder)? {
            let newer = self.count_newer(folder, &own, &candidates)?;
            if newer == 0 {
                return Ok(own);
            }
            candidates.truncate(newer);
        }
        Ok(Run {
            path: folder.location.clone(),
            candidates,
            tracker,
        })
    }

    fn warn_of_root_save(
        &self,
        folder: &Folder,
        candidates: &[Candidate],
        prefer_steps: bool,
    ) -> Result<()> {
        let mut passed_over = candidates
            .first()
            .filter(|newest| !is_checkpoint(newest))
            .map(|newest| newest.path.to_string());
        if passed_over.is_none() && !prefer_steps && self.own_weights(folder)?.is_some() {
            passed_over = Some(format!("the weights in {}", folder.location));
        }
        if let Some(save) = passed_over {
            self.notes.warn(format!(
                "passed over {save}: Trainer resumes only from a checkpoint-N"
            ));
        }
        Ok(())
    }

    /// How many of `candidates`, from the first, go before the root's `own` weights.
    fn count_newer(&self, root: &Folder, own: &Run, candidates: &[Candidate]) -> Result<usize> {
        let Some(weights) = &own.candidates[0].save else {
            return Ok(0);
        };
        let place = &root.location;
        if !root.files().any(is_weights_file) {
            return Ok(candidates.len());
        }
        // They may be cut short, or be the empty placeholders that ZeRO-3 leaves unless it gathers them.
        if let Err(problems) = self.complete(&own.candidates[0], Need::Tensors(State::Model)) {
            fail_on_outage(&problems)?;
            let reason = summary(&own.candidates[0], &problems);
            self.notes
                .warn(message!("passed over the weights in {}", reason));
            return Ok(candidates.len());
        }
        let age = self.age_of(root, weights)?;
        if let Some(newest) = candidates.first()
            && !is_checkpoint(newest)
            && Tracker::of_tag(root)?.is_some()
            && age.step <= newest.step
        {
            // The tag has the same weights or later ones, and in fp32.
            return Ok(candidates.len());
        }
        let mut count = 0;
        for (index, candidate) in candidates.iter().enumerate() {
            let folder = Folder::list(&candidate.path).optional()?;
            let Some(folder) = folder.filter(|folder| folder.has_file(TRAINER_STATE)) else {
                continue;
            };
            if !age.is_before(&folder, candidate.step) {
                break;
            }
            count = index + 1;
        }
        if count > 0 {
            self.notes.warn(format!(
                "passed over the weights in {place}: they are older than {}",
                candidates[0].tag
            ));
        }
        Ok(count)
    }

    fn age_of(&self, root: &Folder, weights: &Save) -> Result<Age> {
        let files = root.files().filter(|name| is_weights_file(name));
        Ok(Age {
            step: self.step_of(weights)?,
            step_written: modified(root, TRAINER_STATE),
            written: files.filter_map(|name| modified(root, name)).max(),
        })
    }
}

/// What is known of when a root's weights were saved.
struct Age {
    /// From the root's `trainer_state.json`, which only `save_state` writes.
    step: Option<u64>,
    step_written: Option<SystemTime>,
    written: Option<SystemTime>,
}

impl Age {
    /// Whether the finished `save`, of `step`, is shown to be newer.
    fn is_before(&self, save: &Folder, step: Option<u64>) -> bool {
        let saved = modified(save, TRAINER_STATE);
        if let Some(own_step) = self.step {
            // A later job may have saved its weights, and left the earlier one's state.
            let is_stale = is_apart(self.step_written, saved, LEAST_GAP)
                && is_apart(saved, self.written, LEAST_GAP);
            return step > Some(own_step) && !is_stale;
        }
        // Trainer writes its state after its arguments, and a copy in the order of names does not.
        let has_own_times = modified(save, TRAINER_ARGUMENTS) <= saved;
        let gap = if has_own_times {
            LEAST_GAP
        } else {
            LONGEST_COPY
        };
        is_apart(self.written, saved, gap)
    }
}

fn is_checkpoint(candidate: &Candidate) -> bool {
    step_of_save(&candidate.tag).is_some()
}

fn modified(folder: &Folder, name: &str) -> Option<SystemTime> {
    folder.entry(name)?.stat.modified
}

/// Whether `late` is at least `gap` after `early`.
fn is_apart(early: Option<SystemTime>, late: Option<SystemTime>, gap: Duration) -> bool {
    let Some((early, late)) = early.zip(late) else {
        return false;
    };
    late.duration_since(early).is_ok_and(|time| time >= gap)
}
