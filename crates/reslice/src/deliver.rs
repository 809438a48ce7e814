//! From a description to files: this worker's share of them is planned, guarded, staged, written and committed.

use std::collections::HashSet;

use reslice_core::{Error, Location, OutputFile, Result};
use reslice_frameworks::{CONFIG_FILES, is_checkpoint_file};
use reslice_plan::Plan;
use reslice_store::{Layout, Privacy, Staging, StagingOptions};

use crate::Report;
use crate::describe::Described;
use crate::job::Job;
use crate::shared_output::SharedOutput;
use crate::shares::Shares;
use crate::stale::top_of;

/// What is known of the checkpoint that a target may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Earlier {
    AnyModel,
    SameModel,
}

impl Job<'_> {
    /// What [`deliver`](Self::deliver) would write.
    pub(crate) fn preview(
        &self,
        described: Described,
        target: Option<&Location>,
    ) -> Result<Report> {
        let mut report = Report::new(&described, target);
        let Shares {
            mut own,
            others,
            markers,
        } = Shares::of(described.output.files, self.options)?;
        own.extend(markers.into_iter().filter(|_| others.is_empty()));
        let plan = self.plan(own)?;
        self.refuse_code(&plan)?;
        report.add(&plan.files);
        Ok(Report {
            warnings: self.notes().warnings(),
            ..report
        })
    }

    pub(crate) fn deliver(&self, described: Described, target: &Location) -> Result<Report> {
        self.deliver_over(described, target, Earlier::AnyModel)
    }

    /// Replaces an export of the same run, whose config still holds.
    pub(crate) fn deliver_again(&self, described: Described, target: &Location) -> Result<Report> {
        self.deliver_over(described, target, Earlier::SameModel)
    }

    fn deliver_over(
        &self,
        mut described: Described,
        target: &Location,
        earlier: Earlier,
    ) -> Result<Report> {
        let mut report = Report::new(&described, Some(target));
        let layout = match described.output.is_single_file() {
            true => Layout::File,
            false if self.options.shares_the_output() => Layout::SharedFolder,
            false => Layout::Folder,
        };
        let files = std::mem::take(&mut described.output.files);
        let tops: HashSet<_> = files
            .iter()
            .map(|file| top_of(&file.path).to_owned())
            .collect();
        // Held back, since a target that is a source has a better error.
        let stale = if layout == Layout::SharedFolder {
            self.stale_files(&files, target)
        } else {
            Ok(Vec::new())
        };
        let (mut own, shared) = if self.options.shares_the_output() {
            let mut shared = SharedOutput::new(self, &described.saves, files, target, layout)?;
            (shared.files_to_write(&mut report.skipped)?, Some(shared))
        } else {
            (files, None)
        };
        self.fill_sha256_slots(&mut own, target)?;
        let plan = self.plan(own)?;
        self.guard_sources(&described, &plan, target, self.options.per_file)?;
        let stale = stale?;
        self.guard_other_saves(
            &described,
            target,
            &tops,
            layout == Layout::Folder || !stale.is_empty(),
        )?;
        if earlier == Earlier::AnyModel && described.format == "hf" && !plan.files.is_empty() {
            guard_config(target, &tops)?;
        }
        let privacy = self.approve(&described.saves, &plan, target)?;
        report.add(&plan.files);
        if let Some(mut shared) = shared {
            shared.add(plan, &privacy)?;
            shared.remove_stale_files()?;
            shared.finish(&mut report, &privacy)?;
        } else {
            self.commit(&plan, &privacy, target, layout, self.options.force)?;
            report.complete = true;
        }
        Ok(Report {
            warnings: self.notes().warnings(),
            ..report
        })
    }

    /// Adds files to a folder that may hold the source, and replaces only their namesakes.
    pub(crate) fn add_beside_source(
        &self,
        described: &Described,
        plan: &Plan,
        target: &Location,
    ) -> Result<Report> {
        let mut report = Report::new(described, Some(target));
        let privacy = self.approve(&described.saves, plan, target)?;
        self.commit(
            plan,
            &privacy,
            target,
            Layout::SharedFolder,
            self.options.force,
        )?;
        report.add(&plan.files);
        Ok(Report {
            complete: true,
            warnings: self.notes().warnings(),
            ..report
        })
    }

    pub(crate) fn plan(&self, files: Vec<OutputFile>) -> Result<Plan> {
        let stop = &self.options.control.stop;
        let plan = match self.options.rank {
            Some(_) => Plan::from_needed_ranks(files, stop)?,
            None => Plan::new(files, stop)?,
        };
        tracing::debug!(files = plan.files.len(), "planned");
        Ok(plan)
    }

    pub(crate) fn stage(
        &self,
        plan: &Plan,
        privacy: &Privacy,
        target: &Location,
        layout: Layout,
        force: bool,
    ) -> Result<Staging> {
        let files: Vec<_> = plan
            .files
            .iter()
            .map(|plan| (plan.file.path.clone(), plan.byte_len()))
            .collect();
        let options = StagingOptions {
            force,
            sync: !self.options.no_sync,
            is_replaceable: is_checkpoint_file,
        };
        Ok(Staging::begin_within(
            privacy.clone(),
            target,
            layout,
            &files,
            options,
        )?)
    }

    pub(crate) fn commit(
        &self,
        plan: &Plan,
        privacy: &Privacy,
        target: &Location,
        layout: Layout,
        force: bool,
    ) -> Result<()> {
        self.commit_after(plan, privacy, target, layout, force, || Ok(()))
    }

    /// `last_step` runs once every byte is written, and before any file shows.
    pub(crate) fn commit_after(
        &self,
        plan: &Plan,
        privacy: &Privacy,
        target: &Location,
        layout: Layout,
        force: bool,
        last_step: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.check_stores()?;
        let staging = self.stage(plan, privacy, target, layout, force)?;
        self.executor.write(plan, &staging)?;
        tracing::debug!(%target, "wrote every byte");
        last_step()?;
        let markers = plan.files.iter().filter(|plan| plan.file.is_marker);
        staging.commit(
            &markers
                .map(|plan| plan.file.path.as_str())
                .collect::<Vec<_>>(),
        )?;
        tracing::debug!(%target, "committed");
        Ok(())
    }
}

/// Refuses to put weights that come without a config under one that is there: nothing says that it describes them.
fn guard_config(target: &Location, tops: &HashSet<String>) -> Result<()> {
    let [name, _] = CONFIG_FILES;
    let config = target.join(name);
    if tops.contains(name) || !config.is_file()? {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{config} may describe another model, and the source has no config to replace it with; \
         give --assets {target} --force if it describes the new weights, or else remove it"
    )))
}
