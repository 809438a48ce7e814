//! The tensors, held against those that the model's file lists for the config.

use reslice_core::{Checkpoint, Notes, Result, Setting, message};
use reslice_models::{Architecture, Form, Misfits};

use super::expected::is_computed;
use super::{Model, give_its_config};
use crate::common::support::{decimal, some_of};

pub(super) fn check(model: &Model, file: &Architecture, checkpoint: &Checkpoint) -> Result<()> {
    let config = &model.config.name;
    let misfits = match misfits(model, file, checkpoint) {
        Ok(misfits) => misfits.unwrap_or_default(),
        Err(why) => {
            model.notes.warn(message!(
                "the tensors are not checked against {config}: {}",
                why
            ));
            return Ok(());
        }
    };
    // `vocabulary` settles the number of tokens.
    let misshapen = misfits
        .misshapen
        .iter()
        .filter(|it| !it.is_other_vocabulary());
    let misshapen: Vec<String> = misshapen.map(ToString::to_string).collect();
    let (left_out, lost): (Vec<_>, Vec<_>) = misfits
        .missing
        .iter()
        .partition(|name| was_left_out(model, name));
    let lacks = |names: &[&String]| {
        format!(
            "there is no {}, which from_pretrained would fill with random values",
            some_of(names)
        )
    };

    let mut faults = Vec::new();
    if !lost.is_empty() {
        faults.push(lacks(&lost));
    }
    if !misfits.extra.is_empty() {
        faults.push(format!(
            "the model has no {}, which from_pretrained would ignore",
            some_of(&misfits.extra)
        ));
    }
    if !misshapen.is_empty() {
        faults.push(some_of(&misshapen));
    }
    if !faults.is_empty() {
        let faults = faults.join("; ");
        model.refuse(message!(
            "the tensors do not match the model of {config}: {faults}; {}",
            give_its_config()
        ))?;
    }
    if !left_out.is_empty() {
        model.notes.warn(lacks(&left_out));
    }
    if !misfits.beside.is_empty()
        && reslice_models::class_has_head(&model.config.json) == Some(true)
    {
        let beside = some_of(&misfits.beside);
        model.notes.warn(message!(
            "the model of {config} has no {beside}; from_pretrained ignores such tensors, and {} leaves them out", Setting::Exclude
        ));
    }
    Ok(())
}

/// The output may keep the form in memory, which `from_pretrained` loads too.
fn misfits(model: &Model, file: &Architecture, checkpoint: &Checkpoint) -> Result<Option<Misfits>> {
    let mut published = checkpoint.clone();
    file.convert(
        &mut published,
        Form::Published,
        &model.config.json,
        &Notes::default(),
    )?;
    file.misfits(&published, &model.config.json)
}

/// Whether the user left out what `name` may have come from. That had the source's name, so only its layer tells.
fn was_left_out(model: &Model, name: &str) -> bool {
    let layer_of = |name: &str| name.split('.').find_map(decimal::<u64>);
    let layer = layer_of(name);
    let is_stack_of_layers = |other: &str| other.contains("layers.") && layer_of(other).is_none();
    let mut left_out = model.left_out().filter(|other| !is_computed(other));
    model.is_a_part() || left_out.any(|other| layer_of(other) == layer || is_stack_of_layers(other))
}
