//! A checkpoint of whole tensors as the one shard of a data-parallel job.

use std::collections::{HashMap, HashSet};

use reslice_conventions::deepspeed::{self, SCHEDULER};
use reslice_core::{
    Checkpoint, Entry, Error, Notes, Optimizer, Result, Role, Setting, Value, message,
};

use super::groups::Gatherer;
use super::source::{self, Content, Item, Shard, Source};
use super::{foreign, without_optimizer};
use crate::WriteOptions;
use crate::zero::job::Job;

/// `saved` is the job that the checkpoint was read from, if that was DeepSpeed's.
pub(super) fn source(
    checkpoint: &Checkpoint,
    saved: Option<Job>,
    format: &str,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Source> {
    let name = source::name(options);
    let training = &checkpoint.extras.training;
    let optimizer = named_optimizer(checkpoint, &name, format)?;
    let (mut job, given_config) = match saved {
        Some(job) => {
            let given = source::given_config(&job.config(), options)?;
            (job, given)
        }
        None => foreign::job(checkpoint, optimizer, options, notes)?,
    };

    let mut groups = Gatherer::new(checkpoint, &job, options).groups(optimizer)?;
    let params = groups.iter().flat_map(|group| &group.parts[0]);
    let trained: HashSet<&str> = params.map(|param| &*param.name).collect();
    if !job.mixed_precisions.is_empty() {
        add_renamed_precisions(checkpoint, &mut job);
    }
    let mut items = items(checkpoint, &job, &trained)?;
    add_other_items(&mut items, &job, options)?;

    let mut engine = deepspeed::write_engine(&job.engine, training);
    if options.has_edits {
        engine = engine.with_entry("buffer_names", buffer_names(checkpoint));
    }
    // The engine drops the groups that its job left empty (`runtime/engine.py`, 0.20.3).
    if !job.is_deepspeed() || !options.changes.left_out.is_empty() {
        let is_kept: Vec<bool> = groups.iter().map(|it| !it.parts[0].is_empty()).collect();
        groups.retain(|group| !group.parts[0].is_empty());
        if let Some(scheduler) = engine.get(SCHEDULER).filter(Value::is_mapping) {
            engine = engine.with_entry(SCHEDULER, scheduler_of_groups(&scheduler, &is_kept));
        }
    }
    if groups.is_empty() {
        return Err(without_optimizer(format));
    }

    let dp = training.grid.as_ref().and_then(|grid| grid.dp);
    let shard = Shard {
        engine,
        module: Some(items),
        optimizer: job.optimizer.clone(),
        groups: Some(groups),
    };
    Ok(Source {
        name,
        job,
        given_config,
        dp: dp.or(checkpoint.extras.world_size),
        pp: 1,
        tp: 1,
        is_pipeline: false,
        shards: vec![shard],
        whole_files: Vec::new(),
    })
}

/// The checkpoint's one optimizer, if all of its state belongs to weights that it names.
fn named_optimizer<'a>(
    checkpoint: &'a Checkpoint,
    name: &str,
    format: &str,
) -> Result<&'a Optimizer> {
    let refuse = |why: &str| Error::unsupported(format!("{name} cannot become {format}: {why}"));
    let training = &checkpoint.extras.training;
    let mut members = training.groups().flat_map(|group| &group.members);
    let mut roles = checkpoint.entries.iter().map(|entry| &entry.role);
    // Where the moments have names and no groups, what has none is a counter, and the groups are what is lacking.
    let lacks_only_groups = training.optimizers.is_empty()
        && roles.clone().any(|role| matches!(role, Role::State { .. }));
    let has_nameless_state = !lacks_only_groups && roles.any(|role| *role == Role::Optimizer);
    if has_nameless_state || members.any(|member| member.name().is_none()) {
        return Err(refuse(
            "its optimizer only numbers its parameters, so it has no names to say which weight each moment belongs \
             to; use convert for the weights",
        ));
    }
    let has_state = checkpoint.entries.iter().any(|it| it.role.is_optimizer());
    match &training.optimizers[..] {
        [optimizer] => Ok(optimizer),
        [] if has_state => Err(refuse(
            "it does not record its optimizer's parameter groups, by which DeepSpeed lays the state out",
        )),
        [] => Err(without_optimizer(format)),
        several => Err(refuse(&format!(
            "it has {} optimizers, and a DeepSpeed engine has one",
            several.len()
        ))),
    }
}

/// The job's list of dtypes has the names from before the edits.
fn add_renamed_precisions(checkpoint: &Checkpoint, job: &mut Job) {
    for entry in &checkpoint.entries {
        if let Some(parameter) = entry.parameter {
            let precisions = &mut job.mixed_precisions;
            precisions
                .entry(entry.name.clone())
                .or_insert(parameter.working);
        }
    }
}

/// The model's tensors. Of tied ones, the owner is the one that the optimizer has, or else the first.
fn items(checkpoint: &Checkpoint, job: &Job, trained: &HashSet<&str>) -> Result<Vec<Item>> {
    let model: Vec<&Entry> = checkpoint
        .entries
        .iter()
        .filter(|it| it.role.is_model())
        .collect();
    let mut owners = HashMap::new();
    for entry in model.iter().filter(|entry| trained.contains(&*entry.name)) {
        owners.entry(entry.tensor.identity()).or_insert(&entry.name);
    }
    let mut items = Vec::with_capacity(model.len());
    for entry in model {
        let tensor = &entry.tensor;
        let owner = *owners.entry(tensor.identity()).or_insert(&entry.name);
        let working = entry.parameter.map_or(tensor.dtype(), |it| it.working);
        let mut dtype = working;
        let content = if trained.contains(&*entry.name) {
            dtype = job.precision_of(&entry.name);
            let copy = tensor.cast(if job.is_deepspeed() { working } else { dtype });
            Content::Trained(copy.map_err(|error| error.in_tensor(&entry.name))?)
        } else if *owner != entry.name {
            Content::Alias(owner.clone())
        } else if entry.role == Role::Buffer || !(job.is_deepspeed() || working.is_wide_float()) {
            Content::Buffer(tensor.clone())
        } else if tensor.refusal().is_some() && tensor.element_count() == 0 {
            Content::Absent
        } else if job.is_deepspeed() && !entry.parameter.is_some_and(|it| it.frozen) {
            return Err(Error::invalid(format!(
                "the edits leave {} with no moments and in none of the optimizer's groups, but it is not frozen",
                entry.name
            )));
        } else if entry.parameter.is_some_and(|it| it.has_master) {
            Content::Frozen(tensor.cast(working)?)
        } else {
            Content::Frozen(tensor.clone())
        };
        let name = entry.name.clone();
        items.push(Item {
            name,
            content,
            dtype,
        });
    }
    Ok(items)
}

/// Puts back what the job's `module` had beside its tensors.
fn add_other_items(items: &mut Vec<Item>, job: &Job, options: &WriteOptions) -> Result<()> {
    if job.other_items.is_empty() {
        return Ok(());
    }
    let names: HashSet<String> = items.iter().map(|item| item.name.clone()).collect();
    let mut tensors = std::mem::take(items).into_iter();
    for other in &job.other_items {
        let is_edited = options.has_edits && !names.contains(&other.neighbour);
        let content = match &other.value {
            Some(_) if is_edited => {
                return Err(Error::unsupported(message!(
                    "{} was left out or renamed, but {} beside it is no tensor and cannot follow; leave the edits \
                     out, or use convert with {}",
                    &other.neighbour,
                    &other.name,
                    Setting::State.to("model")
                )));
            }
            Some(value) => Content::Other(value.clone()),
            None if is_edited => continue,
            None => Content::Absent,
        };
        let before = other.position.saturating_sub(items.len());
        items.extend(tensors.by_ref().take(before));
        items.push(Item {
            name: other.name.clone(),
            content,
            dtype: job.precision,
        });
    }
    items.extend(tensors);
    Ok(())
}

fn buffer_names(checkpoint: &Checkpoint) -> Value {
    let buffers = checkpoint
        .entries
        .iter()
        .filter(|it| it.role == Role::Buffer);
    Value::list(buffers.map(|entry| Value::from(&entry.name)))
}

/// A scheduler's state for the groups that are kept. torch's schedulers have these lists, with an item for each group.
fn scheduler_of_groups(state: &Value, is_kept: &[bool]) -> Value {
    const LISTS: [&str; 5] = ["base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"];
    let mut state = state.clone();
    for key in LISTS {
        let items = state
            .get(key)
            .and_then(|list| list.items())
            .unwrap_or_default();
        if items.len() == is_kept.len() && is_kept.contains(&false) {
            let kept = items
                .into_iter()
                .zip(is_kept)
                .filter(|(_, is_kept)| **is_kept);
            state = state.with_entry(key, Value::list(kept.map(|(item, _)| item)));
        }
    }
    state
}
