//! The top level of a template's state dict, with another run's values.

use reslice_conventions::megatron::{ARGS, NAME, OPTIMIZER, RANDOM_STATE, is_per_rank};
use reslice_core::{Error, Loss, LossKind, Notes, Result, Value};
use reslice_handover::Handover;

use crate::common::like::with_new_values;
use crate::megatron::args::Args;

/// The iteration of the output.
pub(super) fn step(handover: &Handover) -> Result<u64> {
    let step = handover.checkpoint.extras.step;
    step.ok_or_else(|| Error::incomplete("the source does not record its job's step"))
}

/// `root` with the new step, scheduler and counts of samples. Its model and its optimizer stay.
pub(super) fn renew(root: &Value, handover: &Handover, notes: &Notes) -> Result<Value> {
    let is_skipped = |key: &str| {
        let is_model = is_per_rank(key) && key.starts_with("model");
        is_model || [OPTIMIZER, RANDOM_STATE].contains(&key)
    };
    let root = with_new_values(root, is_skipped, handover, notes)?;
    let Some(args) = root.get(ARGS) else {
        return Ok(root);
    };
    let mut args = Args(args);
    let progress = &handover.checkpoint.extras.training.progress;
    if let Some(samples) = progress.samples {
        args.update("consumed_train_samples", samples);
    }
    args.update("curr_iteration", step(handover)?.saturating_sub(1));
    let source = handover.source.training.remainder.get(NAME, ARGS);
    let source = Args(source.cloned().unwrap_or_default());
    for name in ["skipped_train_samples", "consumed_valid_samples"] {
        args.update(name, source.count(name).unwrap_or(0));
    }
    Ok(root.with_entry(ARGS, args.0))
}

/// Reports what the job's loader demands, and no other run can give.
pub(super) fn report_kept(args: &Args, has_random_state: bool, notes: &Notes) {
    if has_random_state {
        let why = "the template's stays, which describes another run";
        notes.lose(Loss::new(LossKind::RandomState, why).of([RANDOM_STATE]));
    }
    if args.is_on("fp8") {
        let why = "the history of the source's FP8 scales is not carried";
        notes.lose(Loss::new(LossKind::Values, why).of(["_extra_state"]));
    }
}
