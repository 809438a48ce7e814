//! A handover to or from a Megatron job.
//!
//! Both saves first get [core names](super::core_names), from which the model files lead to other frameworks. A template
//! is then written again from its own files, so that all which only its job knows stays: the order of its parameters,
//! its buckets, and the keys of its groups.

pub(super) mod rank_files;
mod run;
pub(super) mod torch_dist;

use reslice_conventions::megatron::RANDOM_STATE;
use reslice_core::{Allow, Checkpoint, Error, Loss, LossKind, Notes, Result};

use super::args::Args;
use super::core_names;
use super::presets::{self, MEANINGS};
use super::vocabulary::{self, PADDING_LIMIT};
use super::write::is_megatrons;
use crate::PresetOptions;

/// Flags that change what a model computes, and no shape.
const FUNCTION_FLAGS: [&str; 9] = [
    "position_embedding_type",
    "rotary_base",
    "rotary_percent",
    "normalization",
    "swiglu",
    "quick_geglu",
    "squared_relu",
    "moe_router_topk",
    "moe_router_score_function",
];

/// The rows that a source's vocabulary must get, if it differs from a template's only in Megatron's padding.
#[derive(Clone, Copy, Debug, Default)]
pub struct Padding(Option<u64>);

impl Padding {
    /// `checkpoint` with those rows in its embedding, its output layer and their named state. `None` if it needs none.
    pub fn applied_to(self, checkpoint: &Checkpoint) -> Option<Checkpoint> {
        let rows = self
            .0
            .filter(|rows| vocabulary::rows(checkpoint) != Some(*rows))?;
        let mut padded = checkpoint.clone();
        vocabulary::resize(&mut padded, rows).ok()?;
        Some(padded)
    }

    fn between(source: &Checkpoint, template: &Checkpoint, notes: &Notes) -> Self {
        let Some((ours, theirs)) = vocabulary::rows(source).zip(vocabulary::rows(template)) else {
            return Self(None);
        };
        // One number of tokens must round up to both.
        let longer = if ours > theirs { source } else { template };
        let args = Args::of(&longer.extras);
        // Rows may be dropped only if Megatron added them, and the job's own count of tokens does not reach them.
        let may_be_tokens =
            !args.is_known() || args.count("vocab_size").is_some_and(|count| count > theirs);
        if ours > theirs && may_be_tokens {
            return Self(None);
        }
        let tp = args.count("tensor_model_parallel_size").unwrap_or(1);
        let multiple = vocabulary::multiple(&args, tp).min(PADDING_LIMIT);
        if !(1..multiple).contains(&ours.abs_diff(theirs)) {
            return Self(None);
        }
        notes.warn(format!(
            "the vocabulary goes from {ours} rows to the template's {theirs}; the rows between are taken for Megatron's padding"
        ));
        Self(Some(theirs))
    }
}

/// Makes two saves ready for a [`Handover`](reslice_handover::Handover), if either is Megatron's.
///
/// Such a save gets its layers and experts one by one. It fails if the same values would be another model in the new job.
pub fn prepare_handover(
    source: &mut Checkpoint,
    template: &mut Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Padding> {
    let is_from_megatron = take_apart(source).map_err(|error| error.within("the source"))?;
    let is_for_megatron = take_apart(template).map_err(|error| error.within("the template"))?;
    match (is_from_megatron, is_for_megatron) {
        (false, false) => return Ok(Padding::default()),
        (true, true) => {
            let [ours, theirs] = [&*source, &*template].map(|save| Args::of(&save.extras));
            check_same_meaning(&ours, &theirs)?;
            check_same_function(&ours, &theirs, notes)?;
        }
        (true, false) => describe_for(source, template, options, notes)?,
        (false, true) => describe_for(template, source, options, notes)?,
    }
    if is_from_megatron && !Args::of(&source.extras).is_on("no_save_rng") {
        let why = "Megatron's random states belong to the old job's ranks";
        notes.lose(Loss::new(LossKind::RandomState, why).of([RANDOM_STATE]));
    }
    Ok(Padding::between(source, template, notes))
}

/// Gives a save of Megatron's core names, and says whether it is one.
fn take_apart(checkpoint: &mut Checkpoint) -> Result<bool> {
    let format = Args::of(&checkpoint.extras).text("ckpt_format");
    let is_own = is_megatrons(&checkpoint.extras.training);
    if !is_own && format.is_some_and(|it| it == "fsdp_dtensor") {
        return Err(Error::unsupported(
            "the optimizer of Megatron's fsdp_dtensor cannot be handed over; save the job as torch_dist",
        ));
    }
    if !is_own || !core_names::has_megatron_names(checkpoint) {
        return Ok(false);
    }
    // A refused tensor says why before it is taken apart.
    for entry in checkpoint
        .entries
        .iter()
        .filter(|it| it.role.is_optimizer())
    {
        reslice_plan::edit::check_readable(entry)?;
    }
    core_names::to_core(checkpoint)?;
    Ok(true)
}

/// Fails unless `megatron` has a form for another framework, and gives it a config in case neither save has one.
fn describe_for(
    megatron: &mut Checkpoint,
    other: &Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<()> {
    // The user's own edits have made the names fit.
    if core_names::has_megatron_names(other) {
        return Ok(());
    }
    let mut trial = megatron.clone();
    trial.entries.retain(|entry| entry.role.is_model());
    trial
        .extras
        .asset_folders
        .extend(other.extras.asset_folders.clone());
    let imported = presets::to_hf(trial, options, &notes.quiet())?;
    megatron.extras.derived_config = imported.extras.derived_config;
    Ok(())
}

fn check_same_meaning(source: &Args, template: &Args) -> Result<()> {
    if !source.is_known() || !template.is_known() {
        return Ok(());
    }
    let is_on = |args: &Args, names: &[&str]| names.iter().any(|name| args.is_on(name));
    let differs = |names: &&[&str]| is_on(source, names) != is_on(template, names);
    let what = match MEANINGS.into_iter().find(differs) {
        Some(names) => names[0],
        None if source.is_gated() != template.is_gated() => "the gate of the MLP",
        None if source.heads()? != template.heads()? => "their heads",
        None => return Ok(()),
    };
    Err(Error::mismatch(format!(
        "the two Megatron jobs differ in {what}, so the same values would be another model"
    )))
}

/// A flag is easily forgotten. But a new `rotary_base` may be meant, so this refusal can be overruled.
fn check_same_function(source: &Args, template: &Args, notes: &Notes) -> Result<()> {
    for name in FUNCTION_FLAGS {
        let Some((ours, theirs)) = source.get(name).zip(template.get(name)) else {
            continue;
        };
        let is_same_number = ours.as_f64().is_some() && ours.as_f64() == theirs.as_f64();
        if ours != theirs && !is_same_number {
            let fault = format!(
                "{name} is {ours:?} in the old Megatron job, but {theirs:?} in the new one, so the same values would be another model"
            );
            notes.refuse(Allow::Missing, Error::mismatch(fault))?;
        }
    }
    Ok(())
}
