//! A `torch_dist` template, with another run's values under its own keys.

use reslice_conventions::megatron::{ITERATION, OPTIMIZER, RANDOM_STATE};
use reslice_conventions::torch::PARAM_GROUPS;
use reslice_core::{Checkpoint, Entry, Error, Nesting, Notes, OutputFile, Result, Role, Value};
use reslice_discovery::Save;
use reslice_handover::Handover;

use super::run;
use crate::common::like::unfit;
use crate::megatron::args::Args;
use crate::megatron::optimizer::renewal::Renewal;
use crate::megatron::optimizer::{chain, torch_dist};
use crate::megatron::restacking::{CoreTensors, SavedKeys};
use crate::megatron::{names, write};

/// What a save has beside its keys.
pub(crate) struct Renewed {
    /// All of the state dict that is not sharded.
    pub(crate) common: Value,
    /// The name of the iteration's folder.
    pub(crate) folder: String,
    pub(crate) tracker: OutputFile,
}

/// Gives `template` and its `nesting`, as they were read from `save`, the values of `handover`.
pub(crate) fn renew(
    save: &Save,
    template: &mut Checkpoint,
    nesting: &mut Nesting,
    handover: &Handover,
    notes: &Notes,
) -> Result<Renewed> {
    let extras = &template.extras;
    let has_train_state = extras
        .side_files
        .iter()
        .any(|it| it.path == "train_state.pt");
    if extras.entry(ITERATION).is_none() || has_train_state {
        let why = "it keeps its counters as Megatron-Bridge or NeMo does, and not as Megatron-LM";
        return Err(unfit(save, why));
    }
    let renewal = Renewal::new(&extras.training, handover, notes)?;
    let mut values = nesting.main_folder.values.iter();
    let has_random_state = values.any(|it| it.key.starts_with(RANDOM_STATE));
    run::report_kept(&Args::of(extras), has_random_state, notes);

    // The reader has added the groups by name.
    let saved = extras.entries.iter().filter(|(key, _)| key != PARAM_GROUPS);
    let common = run::renew(&Value::dict(saved.cloned()), handover, notes)?;
    let parts = chain::parts(&common.get(OPTIMIZER).unwrap_or_default());
    let parts = parts.iter().map(|part| renewal.part(part));
    let common = common.with_entry(OPTIMIZER, chain::numbered(parts.collect::<Result<_>>()?));

    let mut buckets = Vec::new();
    if let Some(named) = nesting.named_buckets.take() {
        buckets = named.stored;
        let state = handover
            .checkpoint
            .entries
            .iter()
            .filter(|it| it.role.is_optimizer());
        let values = &mut nesting.main_folder.values;
        torch_dist::renew_buckets(template, &mut buckets, values, state.cloned(), &renewal)?;
        template.entries.retain(|entry| !entry.role.is_optimizer());
    }
    template.entries = restacked(&template.entries, handover)?;
    template.entries.extend(buckets);

    let step = Some(run::step(handover)?);
    Ok(Renewed {
        common,
        folder: write::folder_of(step),
        tracker: write::tracker(step),
    })
}

/// The template's `entries` with the handover's tensors.
fn restacked(entries: &[Entry], handover: &Handover) -> Result<Vec<Entry>> {
    let keys = SavedKeys::new(entries);
    let tensors = CoreTensors::new(&handover.checkpoint.entries);
    let mut renewed = entries.to_vec();
    for entry in renewed
        .iter_mut()
        .filter(|it| !names::is_extra_state(&it.name))
    {
        let tensor = match &entry.role {
            Role::State { of, key } => keys.restack(of, Some(key), &tensors)?,
            _ => keys.restack(&entry.name, None, &tensors)?,
        };
        let absent = || Error::mismatch(format!("the source has nothing for {}", entry.name));
        entry.tensor = tensor.ok_or_else(absent)?;
    }
    Ok(renewed)
}
