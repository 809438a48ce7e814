//! A job's ZeRO save, written again with another run's values.

use reslice_conventions::{deepspeed, with_other_step};
use reslice_core::{Notes, Output, Result};
use reslice_discovery::Save;
use reslice_handover::Handover;

use crate::WriteOptions;
use crate::common::like::{side_files, unfit, with_new_values};
use crate::zero::job::Job;

pub(in crate::zero) fn write(
    template: &Save,
    handover: &Handover,
    notes: &Notes,
) -> Result<Output> {
    let mut checkpoint = handover.checkpoint.clone();
    let extras = &mut checkpoint.extras;
    let job = Job::from_remainder(&extras.training.remainder)
        .filter(|job| job.is_plain && !job.is_universal);
    let Some(mut job) = job else {
        return Err(unfit(
            template,
            "reslice writes a run only for ZeRO 1 to 3 with data parallelism alone",
        ));
    };
    let old_folder = format!("{}/", job.tag);
    if let Some((old, new)) = handover
        .template_progress
        .step
        .zip(extras.training.progress.step)
    {
        job.tag = with_other_step(&job.tag, old, new);
    }
    job.engine = with_new_values(&job.engine, deepspeed::is_engines, handover, notes)?;
    if let Some(scale) = extras.training.loss_scale {
        job.optimizer = deepspeed::with_loss_scale(&job.optimizer, scale);
    }
    // A trainer may keep the scheduler to itself, and the engine then has none to load.
    if extras
        .entry(deepspeed::SCHEDULER)
        .is_none_or(|scheduler| scheduler.is_none())
    {
        extras.training.schedulers.clear();
    }
    extras.training.remainder = job.to_remainder();

    let mut beside = std::mem::take(&mut extras.side_files);
    for file in &mut beside {
        if let Some(rest) = file.path.strip_prefix(&old_folder) {
            file.path = format!("{}/{rest}", job.tag);
        }
    }
    let options = WriteOptions {
        source: Some(template.clone()),
        ..WriteOptions::default()
    };
    let mut output = super::zero(&checkpoint, &options, notes)?;
    output.files.extend(side_files(&beside, handover, notes)?);
    Ok(output)
}
