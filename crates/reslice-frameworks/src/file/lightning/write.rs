//! The writer `lightning`.

mod model;

use std::collections::HashSet;

use reslice_conventions::deepspeed::ENGINE_KEYS;
use reslice_conventions::lightning::{
    self, LOOPS_KEY, META_FILE, MODEL_KEY, OPTIMIZERS_KEY, SCHEDULERS_KEY, STEP_KEY, VERSION_KEY,
};
use reslice_conventions::{losses_of_files, losses_of_keys, names, part_under_key, torch};
use reslice_core::{
    Checkpoint, Entry, Error, Extras, Group, Loss, LossKind, Notes, Output, Result, Setting, Value,
    message,
};
use reslice_discovery::Save;
use reslice_torch_zip::Archive;

use super::optimizers::{self, Keys};
use crate::{WriteOptions, Writer};

pub(in crate::file) const WRITER: Writer = Writer {
    convert: Some(describe),
    extensions: &["ckpt"],
    takes_all_of: is_sharded_save,
    ..Writer::named("lightning")
};

/// `load_from_checkpoint` demands a version, and rewrites the entries of files older than this.
const DEFAULT_VERSION: &str = "2.0.0";

/// What this writer makes anew, or has no use for. DeepSpeed's engine adds more.
const LEFT_OUT: [&str; 3] = ["frozen_param_fragments", torch::PARAM_GROUPS, MODEL_KEY];

/// The top-level keys of the file, and their values.
type Root = Vec<(String, Value)>;

/// Whether a sharded strategy of Lightning's Trainer wrote `save`. Lightning's own tool keeps the optimizers of such a
/// folder (`pytorch/utilities/consolidate_checkpoint.py`, lightning 2.6), and drops DeepSpeed's.
fn is_sharded_save(save: &Save) -> Result<bool> {
    let file = save.path.join(META_FILE);
    if !save.path.is_folder()? || !file.is_file()? {
        return Ok(false);
    }
    // Fabric writes this file too, but without a version.
    let root = Archive::open(file.open()?)?.root();
    Ok(root.get(VERSION_KEY).is_some())
}

fn describe(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    checkpoint.check_names()?;
    let extras = &checkpoint.extras;
    let mut root = carried_values(checkpoint, options);
    if needs_new_optimizers(checkpoint, &root, options, notes)? || has_sharded_optimizer(extras) {
        check_parameters_unchanged("the optimizer", options)?;
        let mut state: Vec<&Entry> = checkpoint.entries.iter().collect();
        state.retain(|entry| entry.role.is_optimizer());
        add_optimizers(&mut root, extras, &state)?;
        add_schedulers(&mut root, extras, notes);
        note_losses(&root, extras, notes);
    }
    if !is_from_lightning(extras) {
        root.push((VERSION_KEY.into(), DEFAULT_VERSION.into()));
    }
    if extras.entry(STEP_KEY).is_none()
        && let Some(step) = extras.step
    {
        root.push((STEP_KEY.into(), step.into()));
    }
    let model = match &extras.nesting {
        Some(nesting) if is_from_lightning(extras) => {
            model::with_extra_state(checkpoint, nesting, options.has_edits, notes)?
        }
        _ => model::state_dict(checkpoint)?,
    };
    root.push((MODEL_KEY.into(), model));
    let segments = reslice_torch_zip::describe(&Value::dict(root))?;
    Ok(Output::single(segments))
}

fn is_from_lightning(extras: &Extras) -> bool {
    extras.entry(VERSION_KEY).is_some()
}

/// Such an optimizer may have no tensors, as plain SGD has none. Its groups still hold the learning rate.
fn has_sharded_optimizer(extras: &Extras) -> bool {
    is_from_lightning(extras) && extras.nesting.is_some() && !extras.training.optimizers.is_empty()
}

fn has_key(root: &Root, key: &str) -> bool {
    root.iter().any(|(known, _)| known == key)
}

/// The source's top-level values that go into the file as they are, with any tensors in them.
fn carried_values(checkpoint: &Checkpoint, options: &WriteOptions) -> Root {
    let mut root = checkpoint.extras.entries.clone();
    root.retain(|(key, _)| !LEFT_OUT.contains(&key.as_str()));
    root.retain(|(key, _)| !ENGINE_KEYS.contains(&key.as_str()));
    root.retain(|(key, _)| !is_excluded(key, checkpoint, options));
    if !is_from_lightning(&checkpoint.extras) {
        // Another framework's objects mean nothing to Lightning, and would stop `weights_only=True`.
        root.retain(|(_, value)| is_plain_data(value));
    }
    root
}

/// Whether the user left out every tensor under the top-level `key`, which then must not come back with the extras.
fn is_excluded(key: &str, checkpoint: &Checkpoint, options: &WriteOptions) -> bool {
    let is_under = |name: &str| name.split('.').next() == Some(key);
    let has_lost_some = options.changes.left_out.iter().any(|name| is_under(name));
    has_lost_some && !checkpoint.entries.iter().any(|entry| is_under(&entry.name))
}

fn is_plain_data(value: &Value) -> bool {
    // Entries may share one large part, so each is looked into only so far.
    const MAX_NODES: usize = 10_000;
    let is_plain =
        |node: &Value| matches!(node.global(), None | Some(("collections", "OrderedDict")));
    value
        .reachable()
        .enumerate()
        .all(|(index, node)| index < MAX_NODES && is_plain(&node))
}

/// Whether an optimizer has a tensor that no value of `root` holds. Fails for any other tensor that has no place.
fn needs_new_optimizers(
    checkpoint: &Checkpoint,
    root: &Root,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<bool> {
    let carried: HashSet<&str> = root.iter().map(|(key, _)| key.as_str()).collect();
    let mut is_needed = false;
    for entry in checkpoint.entries.iter().filter(|it| !it.role.is_model()) {
        let top_key = entry.path.iter().flatten().next().map(names::text);
        let carried_under = top_key.filter(|key| carried.contains(key));
        match (carried_under, entry.role.is_optimizer()) {
            (Some(key), true) => check_parameters_unchanged(key, options)?,
            (Some(key), false) if options.has_edits => notes.warn(format!(
                "{key} is carried over whole, and edits do not apply to its tensors"
            )),
            (Some(_), false) => {}
            (None, true) => is_needed = true,
            (None, false) => return Err(no_place_for(&entry.name)),
        }
    }
    Ok(is_needed)
}

/// An optimizer counts its parameters, so it survives new names, but no other parameters or shapes.
fn check_parameters_unchanged(optimizer: &str, options: &WriteOptions) -> Result<()> {
    let changes = &options.changes;
    let edited = match changes.left_out.iter().chain(&changes.reshaped).next() {
        Some(name) => name,
        None if options.vocab_size.is_some() => "the vocabulary",
        None => return Ok(()),
    };
    Err(Error::unsupported(message!(
        "{optimizer} can only be carried over whole, and would not fit once {edited} is edited; use {}",
        Setting::State.to("model")
    )))
}

fn no_place_for(name: &str) -> Error {
    Error::unsupported(message!(
        "a Lightning file has no place for {}; use {}, or {}",
        name,
        Setting::State.to("model"),
        Setting::To.to("torch")
    ))
}

fn add_optimizers(root: &mut Root, extras: &Extras, state: &[&Entry]) -> Result<()> {
    let training = &extras.training;
    let refusal = || no_place_for(state.first().map_or("the optimizer", |entry| &entry.name));
    // Lightning matches state to parameters by position. Only its own saves, and those that have positions
    // themselves, are sure to list the parameters as a torch optimizer does.
    let has_positions = |group: &Group| {
        group.setting(torch::PARAM_NAMES).is_some()
            || group.members.iter().all(|member| member.name().is_none())
    };
    if !is_from_lightning(extras) && !training.groups().all(has_positions) {
        return Err(refusal());
    }
    let keys = if is_from_lightning(extras) {
        Keys::Names
    } else {
        Keys::Positions
    };
    let state_dicts =
        optimizers::state_dicts(&training.optimizers, state, keys).ok_or_else(refusal)?;
    root.retain(|(key, _)| part_under_key(key) != LossKind::Optimizer);
    root.push((OPTIMIZERS_KEY.into(), state_dicts));
    Ok(())
}

fn add_schedulers(root: &mut Root, extras: &Extras, notes: &Notes) {
    if has_key(root, SCHEDULERS_KEY) {
        return;
    }
    let schedulers = lightning::write_schedulers(&extras.training.schedulers);
    if schedulers.is_none() {
        let reason = "it is not one of torch's, so the job's own starts anew";
        notes.lose(Loss::new(LossKind::Scheduler, reason));
    }
    root.push((SCHEDULERS_KEY.into(), schedulers.unwrap_or(Value::list([]))));
}

/// What a job that resumes from the file does not get back.
fn note_losses(root: &Root, extras: &Extras, notes: &Notes) {
    if has_key(root, LOOPS_KEY) {
        return;
    }
    if extras.step.is_some() {
        let reason = "Lightning resumes from its loops' counters, which the source lacks, so it starts at step 0";
        notes.lose(Loss::new(LossKind::Step, reason));
    }
    let reason = "Lightning would not load that";
    if extras.training.loss_scale.is_some() {
        notes.lose(Loss::new(LossKind::LossScale, reason));
    }
    let keys = extras.entries.iter().map(|(key, _)| key.as_str());
    let mut losses = losses_of_keys(keys.filter(|key| !has_key(root, key)), reason);
    let files = extras.side_files.iter().map(|file| file.path.as_str());
    losses.extend(losses_of_files(files, reason));
    // The parts before these are in the file, or were reported above.
    for loss in losses {
        if loss.kind >= LossKind::DataPosition {
            notes.lose(loss);
        }
    }
}
