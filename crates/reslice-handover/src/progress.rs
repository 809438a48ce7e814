//! The job's own counters, and its loss scale.

use reslice_core::{Error, Loss, LossKind, LossScale, Notes, Result};

use crate::Handover;

pub(crate) fn carry(handover: &mut Handover, notes: &Notes) -> Result<()> {
    let ours = &handover.source.training;
    let old = &handover.template_progress;
    let step = ours.progress.step;
    if step.is_none() && old.step.is_some() {
        return Err(Error::incomplete(
            "the source does not record its job's step, and the template has a place for one",
        ));
    }
    // What the source does not count is taken to have grown with the steps.
    let scaled = |count: Option<u64>| {
        let product = u128::from(count?) * u128::from(step?);
        u64::try_from(product.checked_div(old.step?.into())?).ok()
    };
    let mut progress = ours.progress.clone();
    progress.epoch = progress.epoch.or(scaled(old.epoch));
    if ours.progress.epoch.is_none() && old.epoch == Some(0) {
        let why = "the source counts no epochs, so the new job counts them from 0 again";
        notes.lose(Loss::new(LossKind::DataPosition, why).of(["epoch"]));
    }
    progress.samples = progress.samples.or(scaled(old.samples));
    progress.tokens = progress.tokens.or(scaled(old.tokens));
    progress.skipped_steps = progress.skipped_steps.or(old.skipped_steps.and(Some(0)));

    let extras = &mut handover.checkpoint.extras;
    extras.step = step;
    let theirs = &mut extras.training;
    theirs.progress = progress;
    if let Some((before, after)) = ours
        .batch
        .and_then(|it| it.global)
        .zip(theirs.batch.and_then(|it| it.global))
        && before != after
    {
        notes.warn(format!("the global batch goes from {before} to {after} samples, so a position in the data that is counted in steps moves"));
    }

    let why = match (
        ours.loss_scale.filter(is_dynamic),
        theirs.loss_scale.filter(is_dynamic),
    ) {
        (Some(scale), Some(_)) => {
            theirs.loss_scale = Some(scale);
            return Ok(());
        }
        (None, None) => return Ok(()),
        (Some(_), None) => "the new job has no dynamic loss scale",
        (None, Some(_)) => "the source has no dynamic loss scale, so the template's stays",
    };
    notes.lose(Loss::new(LossKind::LossScale, why));
    Ok(())
}

fn is_dynamic(scale: &LossScale) -> bool {
    scale.is_dynamic
}

pub(crate) fn carries_loss_scale(handover: &Handover) -> bool {
    let scales =
        [&handover.source, &handover.checkpoint.extras].map(|extras| extras.training.loss_scale);
    scales
        .iter()
        .all(|scale| scale.is_some_and(|scale| scale.is_dynamic))
}
