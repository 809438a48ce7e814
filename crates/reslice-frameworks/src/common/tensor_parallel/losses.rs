//! What rank files cannot keep of another trainer's run.

use reslice_conventions::torch;
use reslice_core::{Checkpoint, Loss, LossKind, Notes};

/// Records all of the run but its tensors as lost, for `reason`. The output keeps the top-level values under `kept`.
pub(crate) fn lose_run(checkpoint: &Checkpoint, kept: &[&str], reason: &str, notes: &Notes) {
    let extras = &checkpoint.extras;
    let training = &extras.training;
    let has_state = checkpoint
        .entries
        .iter()
        .any(|entry| entry.role.is_optimizer());
    let parts = [
        (LossKind::Step, training.progress.step.is_some()),
        (
            LossKind::Groups,
            has_state && !training.optimizers.is_empty(),
        ),
        (LossKind::Scheduler, !training.schedulers.is_empty()),
        (LossKind::LossScale, training.loss_scale.is_some()),
    ];
    for (kind, is_present) in parts {
        if is_present {
            notes.lose(Loss::new(kind, reason));
        }
    }
    let keys = extras.entries.iter().map(|(key, _)| key.as_str());
    let is_lost =
        |key: &&str| !kept.contains(key) && ![torch::PARAM_GROUPS, "lr_scheduler"].contains(key);
    let values: Vec<_> = keys.filter(is_lost).collect();
    if !values.is_empty() {
        notes.lose(Loss::new(LossKind::Values, reason).of(values));
    }
    if !extras.side_files.is_empty() {
        let paths = extras.side_files.iter().map(|file| &file.path);
        notes.lose(Loss::new(LossKind::Files, reason).of(paths));
    }
}
