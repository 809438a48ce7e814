//! A Universal checkpoint, which DeepSpeed loads on any number of ranks and at any stage.

use std::collections::HashSet;

use reslice_core::{Checkpoint, Error, Location, Notes, Output, OutputFile, Result, Tensor, Value};
use reslice_torch_zip::{self as torch, size_value, tensor_value};

use super::model::{Module, Params};
use super::optimizer::{kept, loss_scaling, scalars, version};
use super::source::{Source, state_name, without_cast};
use super::{refuse_foreign_options, side_files};
use crate::WriteOptions;
use crate::zero::UNIVERSAL;
use crate::zero::files::{Name, UNIVERSAL_FOLDER};
use crate::zero::find::{LATEST_UNIVERSAL, UNIVERSAL_SUFFIX, step_in};
use crate::zero::frozen::{FRAGMENTS, SHAPES};
use crate::zero::groups::{Group, Optimizer, Param};
use crate::zero::opened::Opened;
use crate::zero::optimizer_file::{STATE_DICT, STEP};
use crate::zero::slices::INFO;
use crate::zero::state_dict::Origin;
use crate::zero::universal::{MASTER, OPTIMIZER_FILE, folder_of};

/// Each group, with its parameters from all pipeline stages.
type Groups<'a> = Vec<(&'a Group, Vec<&'a Param>)>;

pub(in crate::zero) fn describe(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    refuse_foreign_options(options, UNIVERSAL)?;
    if options.world_size.is_some() || options.zero_stage.is_some() || options.ds_config.is_some() {
        return Err(Error::invalid(format!(
            "{UNIVERSAL} loads on any number of ranks and at any stage; leave out --world-size, --zero-stage and --ds-config"
        )));
    }
    let source = Source::of(checkpoint, UNIVERSAL)?;
    let (optimizer, groups) = groups(&source.native.run)?;
    let mut files = model_files(&source, &groups)?;
    files.push(file(
        &format!("{UNIVERSAL_FOLDER}/{OPTIMIZER_FILE}"),
        &optimizer_state(&source, optimizer, &groups)?,
    )?);
    for (group, params) in &groups {
        for param in params {
            files.extend(
                param_files(&source, group, param).map_err(|error| error.in_tensor(&param.name))?,
            );
        }
    }
    let own = &source.native.tag;
    // Lightning loads the tag `checkpoint`, whatever the tracker says.
    let tag = step_in(own).map_or_else(
        || own.clone(),
        |step| format!("global_step{step}{UNIVERSAL_SUFFIX}"),
    );
    for file in &mut files {
        file.path = format!("{tag}/{}", file.path);
    }
    files.extend(side_files::carried(checkpoint, [own, &tag], None, notes)?);
    files.push(OutputFile::literal(LATEST_UNIVERSAL, tag).marker());
    warn_of_the_loader(&source, &groups, notes);
    Ok(Output { files })
}

fn file(path: &str, root: &Value) -> Result<OutputFile> {
    Ok(OutputFile::new(path, torch::describe(root)?))
}

fn groups(run: &Opened) -> Result<(&Optimizer, Groups<'_>)> {
    let refuse = |why: &str| {
        Error::unsupported(format!(
            "{} cannot become {UNIVERSAL}: {why}",
            run.files.folder.location
        ))
    };
    let stages: Vec<_> = run
        .stages_of(0)
        .filter_map(|shard| shard.optimizer.as_ref())
        .collect();
    let first = *stages
        .first()
        .ok_or_else(|| refuse("it has no ZeRO optimizer, and so no names for its state"))?;
    if run.has_experts() {
        return Err(refuse(
            "DeepSpeed would give every rank the same experts (MoE); use reshard",
        ));
    }
    if run.grid.tp > 1 && !run.config.uses_auto_tp() {
        return Err(refuse(
            "of tensor-parallel jobs, only AutoTP knows how to cut whole tensors again; use reshard",
        ));
    }
    if stages
        .iter()
        .any(|stage| stage.groups.len() != first.groups.len())
    {
        return Err(refuse(
            "its pipeline stages have different parameter groups; use reshard",
        ));
    }
    let mut seen = HashSet::new();
    let groups = first.groups.iter().enumerate().map(|(index, group)| {
        let params = stages
            .iter()
            .flat_map(|stage| stage.groups[index].parts.iter().flatten());
        (
            group,
            params.filter(|param| seen.insert(&param.name)).collect(),
        )
    });
    Ok((first, groups.collect()))
}

/// Stages 1 and 2 look for the one name, and stage 3 for the other.
fn model_files(source: &Source, groups: &Groups) -> Result<Vec<OutputFile>> {
    let model = &source.native.run.first().model;
    let module = Module {
        source,
        model,
        slots: &source.native.slots[0],
        tensor: &|name, tensor| source.whole(name, tensor),
    };
    let shapes = |params: &Vec<&Param>| {
        Value::ordered_dict(params.iter().map(|param| {
            (
                &param.name,
                size_value(source.whole(&param.name, &param.master).shape()),
            )
        }))
    };
    let buffers = module
        .slots
        .iter()
        .filter(|slot| matches!(slot.origin, Origin::Buffer(_)));
    let mut root = (model.root.with_entry("mp_world_size", 1))
        .with_entry(
            "param_shapes",
            Value::list(groups.iter().map(|(_, params)| shapes(params))),
        )
        .with_entry(
            "buffer_names",
            Value::list(buffers.map(|slot| Value::from(&slot.name))),
        )
        .with_entry("shared_params", module.shared_params()?)
        .with_entry(SHAPES, Value::none())
        .with_entry(FRAGMENTS, Value::none());
    if source.native.run.grid.mp() > 1 {
        root = root
            .without_entry("checkpoint_parallel_dimensions")
            .without_entry(INFO);
    }
    [
        (Name::Model { mp: 0 }, Params::Whole),
        (Name::RankModel { mp: 0, dp: 0 }, Params::Placeholders),
    ]
    .into_iter()
    .map(|(name, params)| {
        file(
            &name.text(),
            &root.with_entry("module", module.build(params)?),
        )
    })
    .collect()
}

fn optimizer_state(source: &Source, optimizer: &Optimizer, groups: &Groups) -> Result<Value> {
    let param_groups = Value::list(groups.iter().enumerate().map(|(index, (group, _))| {
        group
            .settings
            .clone()
            .unwrap_or_else(Value::empty_dict)
            .with_entry("params", Value::list([index.into()]))
    }));
    let states = groups
        .iter()
        .enumerate()
        .map(|(index, (group, _))| Ok((index, Value::dict(scalars(group)?))));
    let inner = [
        ("state", Value::dict(states.collect::<Result<Vec<_>>>()?)),
        ("param_groups", param_groups.clone()),
    ];
    let entries = [
        ("ds_version", version(source)),
        ("param_groups", param_groups),
        (STATE_DICT, Value::dict(inner)),
    ];
    Ok(Value::dict(
        entries
            .into_iter()
            .chain(loss_scaling(optimizer))
            .chain(kept(optimizer, &["clip_grad"])),
    ))
}

fn param_files(source: &Source, group: &Group, param: &Param) -> Result<Vec<OutputFile>> {
    let name = &param.name;
    let path = |key: &str| {
        // Both names come from a file.
        folder_of(&folder_of(&Location::local(UNIVERSAL_FOLDER), name)?, key)?;
        Ok::<_, Error>(format!("{UNIVERSAL_FOLDER}/{name}/{key}.pt"))
    };
    let state = |key: &str, tensor: Tensor| {
        file(&path(key)?, &Value::dict([("param", tensor_value(tensor))]))
    };
    let mut files = vec![state(
        MASTER,
        without_cast(source.whole(name, &param.master)),
    )?];
    for (key, tensor) in &param.moments {
        files.push(state(
            key,
            source.whole(&state_name(name, key, tensor), tensor),
        )?);
    }
    if let Some((_, step)) = group.scalars.iter().find(|(key, _)| key == STEP) {
        files.push(file(&path(STEP)?, &step.to_value()?)?);
    }
    Ok(files)
}

fn warn_of_the_loader(source: &Source, groups: &Groups, notes: &Notes) {
    let is_frozen =
        |origin: &Origin| matches!(origin, Origin::Frozen(tensor) if tensor.element_count() > 0);
    if let Some(slot) = source.native.slots[0]
        .iter()
        .find(|slot| is_frozen(&slot.origin))
    {
        let name = &slot.name;
        notes.warn(format!(
            "DeepSpeed restores no frozen weights, such as {name}, from a Universal checkpoint; reshard keeps them"
        ));
    }
    let settings: Vec<_> = groups
        .iter()
        .filter_map(|(group, _)| Some(group.settings.as_ref()?.without_entry("params")))
        .collect();
    if settings.iter().any(|other| *other != settings[0]) {
        notes.warn(
            "at stage 3, DeepSpeed gives every parameter group of a Universal checkpoint the first one's learning rate \
             and weight decay; reshard keeps each group's own",
        );
    }
}
