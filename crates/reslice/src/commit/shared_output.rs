//! Adds one worker's files to an output that other workers, or an earlier run, add to as well.
//!
//! The markers must never stand over the files of two jobs, and there is no lock. So a worker that replaces files removes
//! the markers before and after, and one that writes the markers checks every file before and after.

use reslice_core::{Error, Location, OutputFile, Result, Setting, message};
use reslice_discovery::{Save, Tracker};
use reslice_plan::Plan;
use reslice_store::{Layout, Privacy};

use super::existing::{Existing, Found};
use super::same_bytes::has_same_bytes;
use super::shares::Shares;
use super::{Target, sha256, stale};
use crate::Report;

/// Files are committed in batches of this many bytes, so that a job that is cut off loses little.
const BATCH_BYTES: u64 = 256 << 20;

/// One worker's view of the output, which may also be a single file.
pub(super) struct SharedOutput<'a> {
    target: Target<'a>,
    layout: Layout,
    shares: Shares,
    existing: Existing<'a>,
    /// The paths of the files that a run which was cut off has left.
    resumed: Vec<String>,
}

impl<'a> SharedOutput<'a> {
    pub(super) fn new(
        target: Target<'a>,
        saves: &[Save],
        files: Vec<OutputFile>,
        layout: Layout,
    ) -> Result<Self> {
        let shares = Shares::of(files, target.request.share)?;
        Ok(Self {
            target,
            layout,
            shares,
            existing: Existing::at(target, saves)?,
            resumed: Vec::new(),
        })
    }

    /// The files that this worker has to write. Those that may be kept and are in place are added to `skipped`.
    pub(super) fn files_to_write(&mut self, skipped: &mut Vec<String>) -> Result<Vec<OutputFile>> {
        if !self.target.request.share.skip_existing {
            let left = self.existing.left_by_unfinished_run(&self.shares.own)?;
            let files = self.shares.own.iter().cloned();
            let (kept, missing): (Vec<_>, Vec<_>) =
                files.partition(|file| left.contains(&file.path));
            self.resumed = kept.into_iter().map(|file| file.path).collect();
            skipped.extend_from_slice(&self.resumed);
            return Ok(missing);
        }
        let mut missing = Vec::new();
        for (found, file) in self
            .existing
            .find(&self.shares.own)?
            .into_iter()
            .zip(&self.shares.own)
        {
            match found {
                Found::Same => skipped.push(file.path.clone()),
                Found::Different if !self.target.request.force => return Err(self.not_ours(file)),
                Found::Different | Found::Nothing => missing.push(file.clone()),
            }
        }
        Ok(missing)
    }

    /// Puts the files of `plan` in place.
    pub(super) fn add(&mut self, plan: Plan, privacy: &Privacy) -> Result<()> {
        let force = self.target.request.force;
        if !plan.files.is_empty() {
            // Refuse now whatever a later batch would refuse.
            drop(self.target.stage(&plan, privacy, self.layout, force)?);
        }
        let outdated_markers = self.outdated_markers()?;
        let remove_markers = || outdated_markers.iter().try_for_each(Location::remove_file);
        for path in &self.resumed {
            // The source may have been made private since.
            privacy.restrict(&self.target.location.join(path))?;
        }
        let batches = plan.into_batches(BATCH_BYTES);
        // A job that is killed between two batches needs a record to go on.
        let keeps_record = self.keeps_record() || batches.len() > 1 || !self.resumed.is_empty();
        if keeps_record {
            let files = batches.iter().flat_map(|batch| &batch.files);
            self.existing.note_origins(files.map(|plan| &plan.file))?;
            self.existing.note_unfinished();
        }
        for batch in batches {
            let paths: Vec<_> = batch
                .files
                .iter()
                .map(|plan| plan.file.path.as_str())
                .collect();
            self.target
                .commit_after(&batch, privacy, self.layout, force, || {
                    self.existing.note_coming(&paths);
                    self.existing.save_record();
                    Ok(remove_markers()?)
                })?;
            if force {
                remove_markers()?;
            }
            if keeps_record {
                self.existing.note_written(&paths)?;
                self.existing.save_record();
            }
        }
        Ok(())
    }

    /// Removes the files of another checkpoint, which a job with other file names may have written just now.
    pub(super) fn remove_stale_files(&self) -> Result<()> {
        if self.layout == Layout::File {
            return Ok(());
        }
        let Shares {
            own,
            others,
            markers,
        } = &self.shares;
        let stale = stale::stale_files(self.target, own.iter().chain(others).chain(markers))?;
        Ok(stale.iter().try_for_each(Location::remove_file)?)
    }

    /// Writes the markers if every other file is there and is this job's, and says so in `report`.
    pub(super) fn finish(mut self, report: &mut Report, privacy: &Privacy) -> Result<()> {
        if !self.keeps_record() {
            self.existing.save_last_record(false);
            report.complete = true;
            return Ok(());
        }
        report.complete = self.is_complete()?;
        if report.complete && !self.shares.markers.is_empty() {
            let mut markers = self.shares.markers.clone();
            sha256::fill_slots(self.target, &mut markers)?;
            let plan = self.target.context.plan(markers)?;
            self.target.commit(&plan, privacy, self.layout, true)?;
            let is_still_complete = self.is_complete();
            if !matches!(is_still_complete, Ok(true)) {
                for marker in &self.shares.markers {
                    self.target.location.inside(&marker.path)?.remove_file()?;
                }
            }
            report.complete = is_still_complete?;
            if report.complete {
                report.add(&plan.files);
            }
        }
        self.existing.save_last_record(true);
        if report.complete {
            self.existing.remove_outdated_records(
                self.shares
                    .markers
                    .iter()
                    .any(|marker| marker.rank.is_none()),
            );
        }
        Ok(())
    }

    /// Whether anyone will ask whose files these are. A job that knows only its own files has no marker to write.
    fn keeps_record(&self) -> bool {
        let share = self.target.request.share;
        share.skip_existing
            || share.part.is_some()
            || !self.shares.others.is_empty()
            || !self.shares.markers.is_empty()
    }

    /// The markers that must go before a file is added. Unless it is forced, those of another checkpoint are an error.
    fn outdated_markers(&self) -> Result<Vec<Location>> {
        let mut outdated = Vec::new();
        for marker in &self.shares.markers {
            let place = self.target.location.inside(&marker.path)?;
            if self.target.request.force {
                outdated.push(place);
            } else if place.is_file()? {
                // A tracker, or a rank's note of its last save, may name an earlier save that stays.
                let is_tracker = Tracker::is_name(&marker.path) || marker.rank.is_some();
                if has_same_bytes(self.target.context, marker, &place)? {
                    outdated.push(place);
                } else if !is_tracker && place.is_file()? {
                    return Err(self.not_ours(marker));
                }
            }
        }
        Ok(outdated)
    }

    fn is_complete(&mut self) -> Result<bool> {
        if !self.existing.has_all_sizes(&self.shares.others)? {
            return Ok(false);
        }
        if let Some(file) = self.existing.any_missing(&self.shares.own)? {
            let target = self.target.location;
            let file = target.join(&file.path);
            return Err(Error::mismatch(format!(
                "{file} was replaced or removed while this job ran; is another job writing to {target}?"
            )));
        }
        match self.existing.any_missing(&self.shares.others) {
            Ok(missing) => Ok(missing.is_none()),
            Err(error) => Err(error.within(format_args!(
                "cannot check the other workers' files in {}",
                self.target.location
            ))),
        }
    }

    fn not_ours(&self, file: &OutputFile) -> Error {
        let file = self.target.location.join(&file.path);
        Error::mismatch(message!(
            "{file}: it exists, but is not what this job writes; use {} to replace it",
            Setting::Force
        ))
    }
}
