//! A save as a checkpoint of whole tensors.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use reslice_core::{
    Checkpoint, DType, Entry, Error, Extras, Notes, Result, Role, State, Tensor, Value,
};
use reslice_discovery::{Need, Save};
use reslice_torch_zip::named_tensors;

use super::groups::{Group, Param};
use super::opened::Opened;
use super::slices::Slices;
use super::state_dict::{Origin, Slot, slots};
use super::{ZERO, side_files, universal};
use crate::ReadOptions;

/// The entries of a model file that only DeepSpeed's engine can use.
pub(crate) const ENGINE_KEYS: [&str; 8] = [
    "module",
    "optimizer",
    "lr_scheduler",
    "csr_tensor_module_names",
    "skipped_steps",
    "global_steps",
    "dp_world_size",
    "mp_world_size",
];

/// What the writers need of the save that a checkpoint was read from.
pub(super) struct Native {
    pub(super) run: Opened,
    pub(super) tag: String,
    /// The state dict of each tensor-parallel rank.
    pub(super) slots: Vec<Vec<Slot>>,
    pub(super) state: State,
    /// The entries as they were read, to tell what edits have done.
    pub(super) entries: Vec<Entry>,
}

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    if options.stage.is_some() || !options.source_files.is_empty() {
        return Err(Error::invalid(
            "--stage and --source-file do not apply to DeepSpeed saves",
        ));
    }
    let run = Opened::open(&save.path, Need::Tensors(options.state))?;
    if run.files.is_universal() {
        universal::check_converter(&run, notes)?;
    }
    let slots = (0..run.grid.tp)
        .map(|tp| slots(&run, tp))
        .collect::<Result<Vec<_>>>()?;
    let slices = Slices::new(&run, &options.rules)?;
    let mut entries = Vec::new();
    if options.state != State::Optimizer {
        entries = model_entries(&run, &slots, &slices, options.exclude_frozen)?;
    }
    if options.state != State::Model {
        entries.extend(optimizer_entries(&run, &slices)?);
    }
    let mut extras = extras(&run, save, options.state)?;
    let native = Native {
        run,
        tag: save.path.name(),
        slots,
        state: options.state,
        entries: entries.clone(),
    };
    extras.native = Some(Arc::new(native));
    Ok(Checkpoint { entries, extras })
}

fn model_entries(
    run: &Opened,
    ranks: &[Vec<Slot>],
    slices: &Slices,
    exclude_frozen: bool,
) -> Result<Vec<Entry>> {
    let first = &ranks[0];
    let by_name = |slots: &'_ Vec<Slot>| -> HashMap<String, Tensor> {
        slots
            .iter()
            .filter_map(|slot| Some((slot.name.clone(), slot.tensor()?.clone())))
            .collect()
    };
    let mut others: Vec<_> = ranks[1..].iter().map(by_name).collect();
    let mut join = |slot: &Slot| {
        let held = others.iter_mut().map(|rank| rank.remove(&slot.name));
        let held = std::iter::once(Some(slot.tensor()?.clone()))
            .chain(held)
            .collect();
        Some(slices.join(&slot.name, held, matches!(slot.origin, Origin::Buffer(_))))
    };
    let wholes: Vec<_> = first.iter().map(&mut join).collect();
    if let Some((tp, name)) = (1..)
        .zip(&ranks[1..])
        .find_map(|(tp, slots)| Some((tp, unknown_to(first, slots)?)))
    {
        let folder = &run.files.folder.location;
        return Err(Error::mismatch(format!(
            "{folder}: tensor-parallel rank {tp} has {name}, but rank 0 does not"
        )));
    }

    let has_masters = run.first().optimizer.is_some();
    let mut entries = Vec::with_capacity(first.len());
    for (index, slot) in first.iter().enumerate() {
        let owner = if let Origin::Alias(owner) = slot.origin {
            owner
        } else {
            index
        };
        let (tensor, role) = match (&first[owner].origin, wholes[owner].clone()) {
            (Origin::Frozen(_) | Origin::Lost, _) if exclude_frozen && has_masters => continue,
            (Origin::Buffer(_), Some(whole)) => (whole, Role::Buffer),
            (_, Some(whole)) => (whole, Role::Weight),
            (Origin::Lost, _) => (lost(run, slot), Role::Weight),
            _ => continue,
        };
        entries.push(Entry::new(&slot.name, tensor, role));
    }
    Ok(entries)
}

/// A name in `slots` that `first` lacks.
fn unknown_to<'a>(first: &[Slot], slots: &'a [Slot]) -> Option<&'a str> {
    let known: HashSet<_> = first.iter().map(|slot| slot.name.as_str()).collect();
    slots
        .iter()
        .filter(|slot| slot.tensor().is_some())
        .map(|slot| slot.name.as_str())
        .find(|name| !known.contains(name))
}

fn lost(run: &Opened, slot: &Slot) -> Tensor {
    let why = Error::unsupported(format!(
        "{} has only a placeholder for it: the optimizer lacks it, and DeepSpeed saves such frozen weights only \
         since 0.9.1; leave it out with --exclude",
        run.first().model.location
    ));
    Tensor::refused(
        slot.saved_tensor()
            .map_or(DType::F32, |saved| saved.dtype()),
        vec![0],
        why,
    )
}

/// The parameters of tensor-parallel rank `tp`. One that is tied across pipeline stages comes once.
pub(super) fn params_of(run: &Opened, tp: u32) -> impl Iterator<Item = (&Group, &Param)> {
    let mut seen = HashSet::new();
    let optimizers = run
        .stages_of(tp)
        .filter_map(|shard| shard.optimizer.as_ref());
    optimizers
        .flat_map(|optimizer| optimizer.params())
        .filter(move |(_, param)| seen.insert(param.name.as_str()))
}

fn optimizer_entries(run: &Opened, slices: &Slices) -> Result<Vec<Entry>> {
    if run.first().optimizer.is_none() {
        return unnamed_optimizer_entries(run);
    }
    let by_name = |tp| {
        params_of(run, tp)
            .map(|(_, param)| (param.name.as_str(), param))
            .collect::<HashMap<_, _>>()
    };
    let others: Vec<_> = (1..run.grid.tp).map(by_name).collect();
    let mut entries = Vec::new();
    for (group, param) in params_of(run, 0) {
        for (key, tensor) in &param.moments {
            let held = others.iter().map(|rank| {
                let moments = &rank.get(param.name.as_str())?.moments;
                moments
                    .iter()
                    .find(|(other, _)| other == key)
                    .map(|(_, tensor)| tensor.clone())
            });
            let whole = slices.join(
                &param.name,
                std::iter::once(Some(tensor.clone())).chain(held).collect(),
                false,
            );
            entries.push(Entry::state(&param.name, key, whole));
        }
        for (key, scalar) in &group.scalars {
            entries.extend(
                scalar
                    .to_tensor()?
                    .map(|tensor| Entry::state(&param.name, key, tensor)),
            );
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
            entries.push(Entry::new(
                format!("{prefix}.{}", named.name()),
                named.tensor,
                Role::Optimizer,
            ));
        }
    }
    Ok(entries)
}

fn extras(run: &Opened, save: &Save, state: State) -> Result<Extras> {
    let model = &run.first().model;
    let mut extras = Extras::default();
    extras.format = ZERO;
    extras.step = save.step.or(model.step());
    extras.world_size = Some(run.grid.world_size());
    extras.layout = Some(layout(run));
    let entries = model.root.entries().unwrap_or_default().into_iter();
    extras.entries = (entries.filter_map(|(key, value)| Some((key.as_str()?.to_owned(), value))))
        .filter(|(key, _)| !ENGINE_KEYS.contains(&key.as_str()))
        .collect();
    if state != State::Model {
        extras.entries.extend(
            model
                .get("lr_scheduler")
                .map(|scheduler| ("lr_scheduler".into(), scheduler)),
        );
        extras
            .entries
            .extend(param_groups(run).map(|groups| ("param_groups".into(), groups)));
        extras.side_files = side_files::of(run, save)?;
    }
    extras.asset_folders = vec![save.root.clone(), save.path.clone()];
    Ok(extras)
}

fn layout(run: &Opened) -> String {
    let mut words = vec![if run.files.is_universal() {
        "universal".into()
    } else {
        format!("stage {}", run.stage())
    }];
    let groups = run
        .shards
        .iter()
        .filter_map(|shard| shard.optimizer.as_ref())
        .flat_map(|optimizer| &optimizer.groups);
    let ep = groups
        .map(|group| group.parts.len() as u32)
        .max()
        .unwrap_or(1);
    let axes = [("tp", run.grid.tp), ("pp", run.grid.pp), ("ep", ep)];
    words.extend(
        axes.iter()
            .filter(|(_, size)| *size > 1)
            .map(|(axis, size)| format!("{axis} {size}")),
    );
    if words.len() > 1 {
        words.insert(1, format!("dp {}", run.grid.dp));
    }
    words.join(", ")
}

/// The optimizer's groups, with their parameters by name.
fn param_groups(run: &Opened) -> Option<Value> {
    let mut seen = HashSet::new();
    let groups = run
        .stages_of(0)
        .filter_map(|shard| shard.optimizer.as_ref())
        .flat_map(|optimizer| &optimizer.groups);
    let named = groups.map(|group| {
        let names = group
            .parts
            .iter()
            .flatten()
            .map(|param| &param.name)
            .filter(|name| seen.insert(*name));
        Some(
            group
                .settings
                .as_ref()?
                .with_entry("params", Value::list(names.map(Value::from))),
        )
    });
    named
        .collect::<Option<Vec<_>>>()
        .filter(|groups| !groups.is_empty())
        .map(Value::list)
}
