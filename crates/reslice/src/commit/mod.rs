//! From a description to files: this worker's share of them is planned, guarded, staged, written and committed.

pub(crate) mod code;
pub(crate) mod existing;
pub(crate) mod guard;
pub(crate) mod origin;
pub(crate) mod privacy;
pub(crate) mod records;
mod resume;
mod same_bytes;
pub(crate) mod sha256;
mod shared_output;
mod shares;
pub(crate) mod stale;

use std::collections::HashSet;

use reslice_core::{Location, Result};
use reslice_frameworks::{check_rival_assets, is_checkpoint_file};
use reslice_plan::Plan;
use reslice_store::{Layout, Privacy, Staging, StagingOptions};

use self::guard::Overlap;
use self::shared_output::SharedOutput;
use self::shares::Shares;
use crate::Report;
use crate::context::Context;
use crate::output::OutputPlan;
use crate::request::{CommitRequest, WriteRequest};
use crate::source::Source;

/// What [`Target::write`] would write.
pub(crate) fn preview(
    context: &Context,
    request: &CommitRequest,
    planned: OutputPlan,
    target: Option<&Location>,
) -> Result<Report> {
    let mut report = Report::new(&planned, target);
    let shares = Shares::of(planned.output.files, request.share)?;
    let mut files = shares.own;
    if shares.others.is_empty() {
        files.extend(shares.markers);
    }
    let plan = context.plan(files)?;
    code::refuse_code(context, &plan)?;
    report.add(&plan.files);
    Ok(report.with_notes(&context.notes))
}

/// Where an output goes, and the call that writes it.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) location: &'a Location,
    pub(crate) context: &'a Context,
    pub(crate) request: &'a CommitRequest,
    /// To look into saves that the output must not harm.
    source: &'a Source,
}

/// What is known of the checkpoint that a target may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Earlier {
    AnyModel,
    /// An export of the same run, whose config still holds.
    SameModel,
}

impl<'a> Target<'a> {
    pub(crate) fn new(
        location: &'a Location,
        context: &'a Context,
        request: &'a WriteRequest,
    ) -> Self {
        Self {
            location,
            context,
            request: &request.commit,
            source: &request.source,
        }
    }

    pub(crate) fn write(self, planned: OutputPlan) -> Result<Report> {
        self.write_over(planned, Earlier::AnyModel)
    }

    pub(crate) fn write_over(self, mut planned: OutputPlan, earlier: Earlier) -> Result<Report> {
        let share = self.request.share;
        let mut report = Report::new(&planned, Some(self.location));
        let layout = if planned.output.is_single_file() {
            Layout::File
        } else if share.is_shared() {
            Layout::SharedFolder
        } else {
            Layout::Folder
        };
        let mut files = std::mem::take(&mut planned.output.files);
        let tops: HashSet<_> = files
            .iter()
            .map(|file| stale::top_of(&file.path).to_owned())
            .collect();
        let may_meet_other_model = earlier == Earlier::AnyModel && planned.writer.wants_hf_names;
        // These errors are held back, since a target that is a source has a better one.
        let rivals = match may_meet_other_model && layout != Layout::File {
            true => check_rival_assets(&files, self.location),
            false => Ok(()),
        };
        let stale = match layout {
            Layout::SharedFolder => stale::stale_files(self, &files),
            _ => Ok(Vec::new()),
        };
        let mut shared = None;
        if share.is_shared() {
            let mut output = SharedOutput::new(self, &planned.saves, files, layout)?;
            files = output.files_to_write(&mut report.skipped)?;
            shared = Some(output);
        }
        sha256::fill_slots(self, &mut files)?;
        let plan = self.context.plan(files)?;

        let overlap = if share.per_file {
            Overlap::SameFile
        } else {
            Overlap::AnyFileWithin
        };
        guard::protect_sources(self, &planned.saves, &plan, overlap)?;
        let has_stale_files = !stale?.is_empty();
        guard::protect_other_saves(
            self,
            &planned,
            &tops,
            layout == Layout::Folder || has_stale_files,
        )?;
        if may_meet_other_model && !plan.files.is_empty() {
            rivals?;
            guard::refuse_foreign_config(self.location, &tops)?;
        }
        code::refuse_code(self.context, &plan)?;
        let privacy = privacy::limits(self, &planned.saves, &plan)?;

        if let Some(mut shared) = shared {
            report.add(&plan.files);
            shared.add(plan, &privacy)?;
            shared.remove_stale_files()?;
            shared.finish(&mut report, &privacy)?;
        } else {
            resume::write_whole(self, &planned.saves, plan, privacy, layout, &mut report)?;
            report.complete = true;
        }
        Ok(report.with_notes(&self.context.notes))
    }

    /// Adds the files of `plan` to a folder that may hold the source, and replaces only their namesakes.
    pub(crate) fn add_files(self, planned: &OutputPlan, plan: &Plan) -> Result<Report> {
        code::refuse_code(self.context, plan)?;
        let privacy = privacy::limits(self, &planned.saves, plan)?;
        self.commit(plan, &privacy, Layout::SharedFolder, self.request.force)?;
        let mut report = Report::new(planned, Some(self.location));
        report.add(&plan.files);
        report.complete = true;
        Ok(report.with_notes(&self.context.notes))
    }

    fn stage(self, plan: &Plan, privacy: &Privacy, layout: Layout, force: bool) -> Result<Staging> {
        Ok(Staging::begin_within(
            privacy.clone(),
            self.location,
            layout,
            &sizes_of(plan),
            self.staging_options(force),
        )?)
    }

    fn staging_options(self, force: bool) -> StagingOptions {
        StagingOptions {
            force,
            sync: self.request.sync,
            is_replaceable: is_checkpoint_file,
        }
    }

    fn commit(self, plan: &Plan, privacy: &Privacy, layout: Layout, force: bool) -> Result<()> {
        self.commit_after(plan, privacy, layout, force, || Ok(()))
    }

    /// `last_step` runs once every byte is written, and before any file shows.
    fn commit_after(
        self,
        plan: &Plan,
        privacy: &Privacy,
        layout: Layout,
        force: bool,
        last_step: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let target = self.location;
        let staging = self.stage(plan, privacy, layout, force)?;
        self.context.executor.write(plan, &staging)?;
        tracing::debug!(%target, "wrote every byte");
        last_step()?;
        let markers = markers_of(plan);
        let markers: Vec<_> = markers.iter().map(String::as_str).collect();
        staging.commit(&markers)?;
        tracing::debug!(%target, "committed");
        Ok(())
    }
}

/// The path and size of each file of `plan`.
fn sizes_of(plan: &Plan) -> Vec<(String, u64)> {
    plan.files
        .iter()
        .map(|plan| (plan.file.path.clone(), plan.byte_len()))
        .collect()
}

/// The paths of those that are markers.
fn markers_of(plan: &Plan) -> Vec<String> {
    plan.files
        .iter()
        .filter(|plan| plan.file.is_marker)
        .map(|plan| plan.file.path.clone())
        .collect()
}
