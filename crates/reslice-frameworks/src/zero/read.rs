//! A save as a checkpoint of whole tensors.

use std::collections::{HashMap, HashSet};

use reslice_conventions::deepspeed::{ENGINE_KEYS, SCHEDULER};
use reslice_conventions::torch;
use reslice_core::{
    Checkpoint, DType, Entry, Error, Extras, Notes, Parameter, Rank, Result, Role, Setting, State,
    Tensor, Value, message,
};
use reslice_discovery::{Need, Save};
use reslice_torch_zip::named_tensors;

use super::groups::{Group, Param};
use super::job::Job;
use super::opened::Opened;
use super::slices::Slices;
use super::state_dict::{Origin, Slot, slots_of_each_rank};
use super::{ZERO, side_files, training, universal};
use crate::ReadOptions;

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    if let Some(stage) = options.stage {
        return Err(Error::invalid(message!(
            "{} picks a pipeline stage, and does not apply to DeepSpeed saves; did you mean {}, which reshard takes?",
            Setting::Stage,
            Setting::ZeroStage.to(stage)
        )));
    }
    if !options.source_files.is_empty() {
        return Err(Error::invalid(message!(
            "{} does not apply to DeepSpeed saves",
            Setting::SourceFiles
        )));
    }
    let run = Opened::open(&save.path, Need::Tensors(options.state))?;
    if run.files.is_universal() {
        universal::check_converter(&run, notes)?;
    }
    let slots = slots_of_each_rank(&run)?;
    let entries = entries(&run, &slots, options)?;
    let mut extras = extras(&run, save);
    if options.state != State::Model {
        add_resume_state(&mut extras, &run, save, &slots[0])?;
    }
    Ok(Checkpoint { entries, extras })
}

/// The tensors that `options` ask for. `slots` has the state dict of each tensor-parallel rank.
pub(super) fn entries(
    run: &Opened,
    slots: &[Vec<Slot>],
    options: &ReadOptions,
) -> Result<Vec<Entry>> {
    let slices = Slices::new(run, &options.rules)?;
    let mut entries = Vec::new();
    if options.state != State::Optimizer {
        entries = model_entries(run, slots, &slices, options.exclude_frozen)?;
    }
    if options.state != State::Model {
        entries.extend(optimizer_entries(run, &slices)?);
    }
    Ok(entries)
}

fn model_entries(
    run: &Opened,
    ranks: &[Vec<Slot>],
    slices: &Slices,
    exclude_frozen: bool,
) -> Result<Vec<Entry>> {
    let slots = &ranks[0];
    let wholes = whole_tensors(run, ranks, slices)?;
    // Without ZeRO nothing shows which weights are trained.
    let has_masters = run.first().optimizer.is_some();
    let mut entries = Vec::with_capacity(slots.len());
    for (index, slot) in slots.iter().enumerate() {
        let owner = match slot.origin {
            Origin::Alias(owner) => owner,
            _ => index,
        };
        let origin = &slots[owner].origin;
        let frozen = has_masters && matches!(origin, Origin::Frozen(_) | Origin::Lost);
        if frozen && exclude_frozen {
            continue;
        }
        let tensor = match (origin, &wholes[owner]) {
            (_, Some(whole)) => whole.clone(),
            (Origin::Lost, None) => lost(run, slot),
            _ => continue,
        };
        if matches!(origin, Origin::Buffer(_)) {
            entries.push(Entry::new(&slot.name, tensor, Role::Buffer));
            continue;
        }
        let mut entry = Entry::new(&slot.name, tensor, Role::Weight);
        entry.parameter = Some(Parameter {
            working: slots[owner].working_dtype(&run.config),
            frozen,
            has_master: matches!(origin, Origin::Trained(_)),
        });
        entries.push(entry);
    }
    Ok(entries)
}

/// For each of the first rank's slots that has a tensor of its own, that tensor joined with the other ranks'.
fn whole_tensors(
    run: &Opened,
    ranks: &[Vec<Slot>],
    slices: &Slices,
) -> Result<Vec<Option<Tensor>>> {
    let known: HashSet<_> = ranks[0].iter().map(|slot| &slot.name).collect();
    let mut others = Vec::new();
    for (tp, slots) in ranks.iter().enumerate().skip(1) {
        let mut tensors = HashMap::new();
        for slot in slots {
            let Some(tensor) = slot.tensor() else {
                continue;
            };
            if !known.contains(&slot.name) {
                return Err(Error::mismatch(format!(
                    "{}: tensor-parallel rank {tp} has {}, but rank 0 does not",
                    run.files.folder.location, slot.name
                )));
            }
            tensors.insert(&slot.name, tensor.clone());
        }
        others.push(tensors);
    }
    let join = |slot: &Slot| {
        let mut held = vec![Some(slot.tensor()?.clone())];
        held.extend(others.iter().map(|rank| rank.get(&slot.name).cloned()));
        let is_buffer = matches!(slot.origin, Origin::Buffer(_));
        Some(slices.join(&slot.name, held, is_buffer))
    };
    Ok(ranks[0].iter().map(join).collect())
}

fn lost(run: &Opened, slot: &Slot) -> Tensor {
    let file = &run.first().model.location;
    let why = Error::unsupported(message!(
        "{file} has only a placeholder for it: the optimizer lacks it, and DeepSpeed saves such frozen weights only \
         since 0.9.1; leave it out with {}",
        Setting::Exclude
    ));
    let dtype = slot
        .saved_tensor()
        .map_or(DType::F32, |saved| saved.dtype());
    Tensor::refused(dtype, vec![0], why)
}

/// The parameters of tensor-parallel rank `tp`. One that is tied across pipeline stages comes once.
fn params_of(run: &Opened, tp: Rank) -> Vec<(&Group, &Param)> {
    let mut seen = HashSet::new();
    let mut params = Vec::new();
    for optimizer in run.optimizers_of(tp) {
        for (group, param) in optimizer.params() {
            if seen.insert(&param.name) {
                params.push((group, param));
            }
        }
    }
    params
}

fn optimizer_entries(run: &Opened, slices: &Slices) -> Result<Vec<Entry>> {
    if run.first().optimizer.is_none() {
        return unnamed_optimizer_entries(run);
    }
    let mut others: Vec<HashMap<&str, &Param>> = Vec::new();
    for tp in 1..run.grid.tp {
        let params = params_of(run, tp).into_iter();
        others.push(params.map(|(_, param)| (&*param.name, param)).collect());
    }
    let mut entries = Vec::new();
    for (group, param) in params_of(run, 0) {
        for (key, tensor) in &param.moments {
            let mut held = vec![Some(tensor.clone())];
            for rank in &others {
                let theirs = rank.get(&*param.name);
                held.push(theirs.and_then(|param| param.moment(key)).cloned());
            }
            let whole = slices.join(&param.name, held, false);
            entries.push(Entry::state(&param.name, key, whole));
        }
        for (key, scalar) in &group.scalars {
            if let Some(tensor) = scalar.to_tensor()? {
                entries.push(Entry::state(&param.name, key, tensor));
            }
        }
    }
    Ok(entries)
}

/// Without ZeRO the optimizer only numbers its parameters, so its tensors keep their paths.
fn unnamed_optimizer_entries(run: &Opened) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for (mp, shard) in run.shards.iter().enumerate() {
        let prefix = if run.shards.len() == 1 {
            "optimizer".into()
        } else {
            format!("optimizer.mp_rank_{mp:02}")
        };
        for named in named_tensors(&shard.model.get("optimizer").unwrap_or_default())? {
            let name = format!("{prefix}.{}", named.name());
            entries.push(Entry::new(name, named.tensor, Role::Optimizer));
        }
    }
    Ok(entries)
}

fn extras(run: &Opened, save: &Save) -> Extras {
    let mut extras = Extras::default();
    extras.format = ZERO;
    extras.has_model_order = true;
    extras.training = training::summary(run);
    extras.step = save.step.or(extras.training.progress.step);
    extras.world_size = Some(run.grid.world_size());
    extras.layout = Some(layout(run));
    for (key, value) in run.first().model.root.entries().unwrap_or_default() {
        if let Some(key) = key.as_str()
            && !ENGINE_KEYS.contains(&key)
        {
            extras.entries.push((key.into(), value));
        }
    }
    extras.asset_folders = vec![save.root.clone(), save.path.clone()];
    extras
}

/// Adds what only a resumed job needs.
fn add_resume_state(extras: &mut Extras, run: &Opened, save: &Save, slots: &[Slot]) -> Result<()> {
    if let Some(scheduler) = run.first().model.get(SCHEDULER) {
        extras.entries.push((SCHEDULER.into(), scheduler));
    }
    if let Some(optimizer) = training::optimizer(run) {
        let has_settings = optimizer
            .groups
            .iter()
            .any(|group| !group.settings.is_empty());
        if has_settings && run.first().optimizer.is_some() {
            let groups: Value = torch::write_groups(&optimizer);
            extras.entries.push((torch::PARAM_GROUPS.into(), groups));
        }
        extras.training.optimizers.push(optimizer);
    }
    extras.training.remainder = Job::of(run, save.path.name(), slots).to_remainder();
    extras.side_files = side_files::of(run, save)?;
    Ok(())
}

fn layout(run: &Opened) -> String {
    let mut words = vec![if run.files.is_universal() {
        "universal".into()
    } else {
        format!("stage {}", run.stage())
    }];
    let axes = [
        ("tp", run.grid.tp),
        ("pp", run.grid.pp),
        ("ep", run.expert_ranks()),
    ];
    for (axis, size) in axes {
        if size > 1 {
            words.push(format!("{axis} {size}"));
        }
    }
    if words.len() > 1 {
        words.insert(1, format!("dp {}", run.grid.dp));
    }
    words.join(", ")
}
