//! Writes an output that is one worker's alone, and keeps what a killed run of the same job finished.

use reslice_core::{Allow, Result};
use reslice_discovery::Save;
use reslice_plan::Plan;
use reslice_store::{Layout, Privacy, Staging};

use super::origin::Origins;
use super::{Target, markers_of, sizes_of};
use crate::Report;

/// Writes and commits the files of `plan`, which are made from `saves`, and lists them in `report`.
pub(super) fn write_whole(
    target: Target,
    saves: &[Save],
    mut plan: Plan,
    privacy: Privacy,
    layout: Layout,
    report: &mut Report,
) -> Result<()> {
    let sizes = sizes_of(&plan);
    let markers = markers_of(&plan);
    // Nothing tells whether tensors in memory are those of an earlier call.
    let mut job = None;
    if !saves.is_empty() {
        job = Some(Origins::new(target, saves)?.of_whole(&plan)?);
    }
    let options = target.staging_options(target.request.force);
    let staging = Staging::resume(job, privacy, target.location, layout, &sizes, options)?;

    // Replicas were compared before a file was finished. Checksums come last in a job, so all of them stay due.
    let kept = staging.kept();
    plan.files.retain(|plan| !kept.contains(&plan.file.path));
    report.skipped.extend(kept.iter().cloned());
    report.add(&plan.files);
    let notes = &target.context.notes;
    if !kept.is_empty() && (notes.allows(Allow::Damaged) || notes.allows(Allow::Overflow)) {
        notes.warn("kept the files that a killed run had finished; any warnings that it gave about their tensors are not repeated here");
    }

    target.context.executor.write(&plan, &staging)?;
    tracing::debug!(target = %target.location, "wrote every byte");
    let markers: Vec<_> = markers.iter().map(String::as_str).collect();
    staging.commit(&markers)?;
    tracing::debug!(target = %target.location, "committed");
    Ok(())
}
