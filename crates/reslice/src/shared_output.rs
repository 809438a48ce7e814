//! Adds one worker's files to an output that other workers, or an earlier run, add to as well.
//!
//! The markers must never stand over the files of two jobs, and there is no lock. So a worker that replaces files removes
//! the markers before and after, and one that writes the markers checks every file before and after.

use reslice_core::{Error, Location, OutputFile, Result};
use reslice_discovery::{Save, Tracker};
use reslice_plan::Plan;
use reslice_store::{Layout, Privacy};

use crate::Report;
use crate::existing::{Existing, Found};
use crate::job::Job;
use crate::shares::Shares;

/// Files are committed in batches of this many bytes, so that a job that is cut off loses little.
const BATCH_BYTES: u64 = 256 << 20;

/// One worker's view of the output, which may also be a single file.
pub(crate) struct SharedOutput<'a> {
    job: &'a Job<'a>,
    target: &'a Location,
    layout: Layout,
    shares: Shares,
    existing: Existing<'a>,
}

impl<'a> SharedOutput<'a> {
    pub(crate) fn new(
        job: &'a Job<'a>,
        saves: &[Save],
        files: Vec<OutputFile>,
        target: &'a Location,
        layout: Layout,
    ) -> Result<Self> {
        let shares = Shares::of(files, job.options)?;
        Ok(Self {
            job,
            target,
            layout,
            shares,
            existing: Existing::at(target, job, saves)?,
        })
    }

    /// The files that this worker has to write. Those that `--skip-existing` finds in place are added to `skipped`.
    pub(crate) fn files_to_write(&mut self, skipped: &mut Vec<String>) -> Result<Vec<OutputFile>> {
        if !self.job.options.skip_existing {
            return Ok(self.shares.own.clone());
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
                Found::Different if !self.job.options.force => return Err(self.not_ours(file)),
                Found::Different | Found::Nothing => missing.push(file.clone()),
            }
        }
        Ok(missing)
    }

    /// Puts the files of `plan` in place.
    pub(crate) fn add(&mut self, plan: Plan, privacy: &Privacy) -> Result<()> {
        let force = self.job.options.force;
        if !plan.files.is_empty() {
            // Refuse now whatever a later batch would refuse.
            drop(
                self.job
                    .stage(&plan, privacy, self.target, self.layout, force)?,
            );
        }
        let outdated_markers = self.outdated_markers()?;
        let remove_markers = || outdated_markers.iter().try_for_each(Location::remove_file);
        let keeps_record = self.keeps_record();
        if keeps_record {
            self.existing
                .note_origins(plan.files.iter().map(|plan| &plan.file))?;
        }
        for batch in plan.into_batches(BATCH_BYTES) {
            let paths: Vec<_> = batch
                .files
                .iter()
                .map(|plan| plan.file.path.as_str())
                .collect();
            self.job
                .commit_after(&batch, privacy, self.target, self.layout, force, || {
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
    pub(crate) fn remove_stale_files(&self) -> Result<()> {
        if self.layout == Layout::File {
            return Ok(());
        }
        let Shares {
            own,
            others,
            markers,
        } = &self.shares;
        let stale = self
            .job
            .stale_files(own.iter().chain(others).chain(markers), self.target)?;
        Ok(stale.iter().try_for_each(Location::remove_file)?)
    }

    /// Writes the markers if every other file is there and is this job's, and says so in `report`.
    pub(crate) fn finish(mut self, report: &mut Report, privacy: &Privacy) -> Result<()> {
        if !self.keeps_record() {
            report.complete = true;
            return Ok(());
        }
        report.complete = self.is_complete()?;
        if report.complete && !self.shares.markers.is_empty() {
            let mut markers = self.shares.markers.clone();
            self.job.fill_sha256_slots(&mut markers, self.target)?;
            let plan = self.job.plan(markers)?;
            self.job
                .commit(&plan, privacy, self.target, self.layout, true)?;
            let is_still_complete = self.is_complete();
            if !matches!(is_still_complete, Ok(true)) {
                for marker in &self.shares.markers {
                    self.target.inside(&marker.path)?.remove_file()?;
                }
            }
            report.complete = is_still_complete?;
            if report.complete {
                report.add(&plan.files);
            }
        }
        self.existing.save_record();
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
        let options = self.job.options;
        options.skip_existing
            || options.part.is_some()
            || !self.shares.others.is_empty()
            || !self.shares.markers.is_empty()
    }

    /// The markers that must go before a file is added. Without `--force`, those of another checkpoint are an error.
    fn outdated_markers(&self) -> Result<Vec<Location>> {
        let mut outdated = Vec::new();
        for marker in &self.shares.markers {
            let place = self.target.inside(&marker.path)?;
            if self.job.options.force {
                outdated.push(place);
            } else if place.is_file()? {
                // A tracker, or a rank's note of its last save, may name an earlier save that stays.
                let is_tracker = Tracker::is_name(&marker.path) || marker.rank.is_some();
                if self.job.has_same_bytes(marker, &place)? {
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
            let (file, target) = (self.target.join(&file.path), self.target);
            return Err(Error::mismatch(format!(
                "{file} was replaced or removed while this job ran; is another job writing to {target}?"
            )));
        }
        match self.existing.any_missing(&self.shares.others) {
            Ok(missing) => Ok(missing.is_none()),
            Err(error) => Err(error.within(format_args!(
                "cannot check the other workers' files in {}",
                self.target
            ))),
        }
    }

    fn not_ours(&self, file: &OutputFile) -> Error {
        let reason = "it exists, but is not what this job writes; use --force to replace it";
        Error::mismatch(format!("{}: {reason}", self.target.join(&file.path)))
    }
}
