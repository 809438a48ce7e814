//! From a description to files: this worker's share of them is planned, guarded, staged, written and committed.

use std::collections::HashSet;

use reslice_core::{Error, Location, OutputFile, Result};
use reslice_frameworks::{CONFIG_FILES, is_checkpoint_file};
use reslice_plan::Plan;
use reslice_store::{Layout, Staging, StagingOptions};

use crate::Report;
use crate::describe::Described;
use crate::existing::{Existing, Thoroughness};
use crate::job::Job;
use crate::shares::Shares;
use crate::stale::top_of;

/// In a shared folder files are committed in batches of this many bytes, so that a job that is cut off loses little.
const BATCH_BYTES: u64 = 256 << 20;

impl Job<'_> {
    /// What [`deliver`](Self::deliver) would write.
    pub(crate) fn preview(&self, described: Described, target: Option<&Location>) -> Result<Report> {
        let mut report = Report::new(&described, target);
        let Shares { mut own, others, markers } = Shares::of(described.output.files, self.options)?;
        own.extend(markers.into_iter().filter(|_| others.is_empty()));
        report.add(&self.plan(own)?.files);
        Ok(Report { warnings: self.notes().warnings(), ..report })
    }

    pub(crate) fn deliver(&self, mut described: Described, target: &Location) -> Result<Report> {
        let mut report = Report::new(&described, Some(target));
        let layout = match described.output.is_single_file() {
            true => Layout::File,
            false if self.options.shares_the_output() => Layout::SharedFolder,
            false => Layout::Folder,
        };
        let files = std::mem::take(&mut described.output.files);
        let tops: HashSet<_> = files.iter().map(|file| top_of(&file.path).to_owned()).collect();
        // Held back, since a target that is a source has a better error.
        let stale = if layout == Layout::SharedFolder { self.stale_files(&files, target) } else { Ok(Vec::new()) };
        let Shares { mut own, others, markers } = Shares::of(files, self.options)?;
        if self.options.skip_existing {
            own = self.without_existing(own, target, &mut report.skipped)?;
        }
        let plan = self.plan(own)?;
        self.guard_sources(&described, &plan, target, self.options.per_file)?;
        let stale = stale?;
        self.guard_other_saves(&described, target, &tops, layout == Layout::Folder || !stale.is_empty())?;
        report.add(&plan.files);
        let [config, _] = CONFIG_FILES;
        if layout == Layout::Folder && self.options.force && !tops.contains(config) && target.join(config).is_file()? {
            self.notes().warn(format!("{} is kept, and may describe the model that was there", target.join(config)));
        }
        if layout == Layout::SharedFolder {
            self.add_to_folder(plan, target, &markers)?;
            stale.iter().try_for_each(Location::remove_file)?;
        } else if !plan.files.is_empty() {
            self.commit(&plan, target, layout, self.options.force)?;
        }
        report.complete = self.all_present(&others, target, !markers.is_empty())?;
        if report.complete && !markers.is_empty() {
            let plan = self.plan(markers)?;
            self.commit(&plan, target, layout, true)?;
            report.add(&plan.files);
        }
        Ok(Report { warnings: self.notes().warnings(), ..report })
    }

    /// Adds files to a folder that may hold the source, and replaces only their namesakes.
    pub(crate) fn add_beside_source(&self, described: &Described, plan: &Plan, target: &Location) -> Result<Report> {
        let mut report = Report::new(described, Some(target));
        self.commit(plan, target, Layout::SharedFolder, self.options.force)?;
        report.add(&plan.files);
        Ok(Report { complete: true, warnings: self.notes().warnings(), ..report })
    }

    pub(crate) fn plan(&self, files: Vec<OutputFile>) -> Result<Plan> {
        let plan = Plan::new(files, &self.options.control.stop)?;
        tracing::debug!(files = plan.files.len(), "planned");
        Ok(plan)
    }

    fn add_to_folder(&self, plan: Plan, target: &Location, markers: &[OutputFile]) -> Result<()> {
        if plan.files.is_empty() {
            return Ok(());
        }
        // Refuse now whatever a later batch would refuse.
        drop(self.stage(&plan, target, Layout::SharedFolder, self.options.force)?);
        if self.options.force {
            // While files are replaced one by one, nothing may say that the folder is complete.
            markers.iter().try_for_each(|marker| target.inside(&marker.path)?.remove_file())?;
        }
        plan.into_batches(BATCH_BYTES)
            .iter()
            .try_for_each(|batch| self.commit(batch, target, Layout::SharedFolder, self.options.force))
    }

    fn stage(&self, plan: &Plan, target: &Location, layout: Layout, force: bool) -> Result<Staging> {
        let files: Vec<_> = plan.files.iter().map(|plan| (plan.file.path.clone(), plan.byte_len())).collect();
        let options = StagingOptions { force, sync: !self.options.no_sync, is_replaceable: is_checkpoint_file };
        Ok(Staging::begin(target, layout, &files, options)?)
    }

    fn commit(&self, plan: &Plan, target: &Location, layout: Layout, force: bool) -> Result<()> {
        self.check_stores()?;
        let staging = self.stage(plan, target, layout, force)?;
        self.executor.write(plan, &staging)?;
        tracing::debug!(%target, "wrote every byte");
        let markers = plan.files.iter().filter(|plan| plan.file.is_marker);
        staging.commit(&markers.map(|plan| plan.file.path.as_str()).collect::<Vec<_>>())?;
        tracing::debug!(%target, "committed");
        Ok(())
    }

    fn without_existing(
        &self,
        files: Vec<OutputFile>,
        target: &Location,
        skipped: &mut Vec<String>,
    ) -> Result<Vec<OutputFile>> {
        let mut missing = Vec::new();
        for (existing, file) in self.existing(&files, target, Thoroughness::Samples)?.into_iter().zip(files) {
            match existing {
                Existing::Same => skipped.push(file.path),
                Existing::Different if !self.options.force => {
                    let reason = "it exists, but is not what this job writes; use --force to replace it";
                    return Err(Error::Mismatch(format!("{}: {reason}", target.join(&file.path))));
                }
                _ => missing.push(file),
            }
        }
        Ok(missing)
    }

    /// Whether the other workers are done. A file of the right size may still be an earlier output's.
    fn all_present(&self, files: &[OutputFile], target: &Location, has_markers: bool) -> Result<bool> {
        let all_same = |thoroughness| {
            Ok::<_, Error>(self.existing(files, target, thoroughness)?.iter().all(|file| *file == Existing::Same))
        };
        if !all_same(Thoroughness::Size)? {
            return Ok(false);
        }
        if self.options.part.is_some() {
            return all_same(Thoroughness::Samples);
        }
        // One rank's worker may lack the sources of the others, and opens them only for the sake of a marker.
        match has_markers.then(|| all_same(Thoroughness::Samples)) {
            Some(Err(error)) if error.is_transient() || matches!(error, Error::Interrupted) => Err(error),
            Some(Ok(is_same)) => Ok(is_same),
            _ => Ok(true),
        }
    }
}
