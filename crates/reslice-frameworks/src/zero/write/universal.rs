//! A Universal checkpoint, which DeepSpeed loads on any number of ranks and at any stage.

use reslice_conventions::deepspeed::{self, VERSION};
use reslice_core::{
    Checkpoint, Error, Location, Notes, Output, OutputFile, Result, Setting, Value, message,
};
use reslice_torch_zip::{self as torch, size_value, tensor_value};

use super::model::{Module, Params};
use super::optimizer::{scalars, version};
use super::source::{self, Source};
use super::{check_request, foreign, neutral, side_files};
use crate::WriteOptions;
use crate::zero::UNIVERSAL;
use crate::zero::files::{Name, UNIVERSAL_FOLDER};
use crate::zero::find::{LATEST_UNIVERSAL, UNIVERSAL_SUFFIX, step_in};
use crate::zero::frozen::{FRAGMENTS, SHAPES};
use crate::zero::groups::{Group, Param};
use crate::zero::job::Job;
use crate::zero::optimizer_file::{STATE_DICT, STEP};
use crate::zero::slices::INFO;
use crate::zero::universal::{MASTER, OPTIMIZER_FILE, folder_of};

pub(in crate::zero) fn describe(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    check_request(checkpoint, options, UNIVERSAL)?;
    if options.world_size.is_some() || options.zero_stage.is_some() || options.ds_config.is_some() {
        return Err(Error::invalid(message!(
            "{UNIVERSAL} loads on any number of ranks and at any stage; leave out {}, {} and {}",
            Setting::WorldSize,
            Setting::ZeroStage,
            Setting::DsConfig
        )));
    }
    let training = &checkpoint.extras.training;
    let grid = training.grid.clone().unwrap_or_default();
    let saved = Job::from_remainder(&training.remainder);
    if let Some(why) = saved.as_ref().and_then(|job| obstacle(job, grid.tp)) {
        let name = source::name(options);
        return Err(Error::unsupported(format!(
            "{name} cannot become {UNIVERSAL}: {why}; use reshard"
        )));
    }
    let mut source = neutral::source(checkpoint, saved, UNIVERSAL, options, notes)?;
    if !source.job.is_deepspeed() {
        foreign::sort_out_buffers(&mut source, notes);
    }
    let module = Module {
        source: &source,
        items: source.first().module.as_deref().unwrap_or_default(),
    };

    let mut files = model_files(&module, grid.tp > 1 || grid.pp > 1)?;
    let path = format!("{UNIVERSAL_FOLDER}/{OPTIMIZER_FILE}");
    files.push(file(&path, &optimizer_state(&source)?)?);
    for group in source.groups() {
        for param in &group.parts[0] {
            files.extend(param_files(group, param).map_err(|error| error.in_tensor(&param.name))?);
        }
    }
    // Lightning loads the tag `checkpoint`, whatever the tracker says.
    let tag = match step_in(&source.job.tag) {
        Some(step) => format!("global_step{step}{UNIVERSAL_SUFFIX}"),
        None => source.job.tag.clone(),
    };
    for file in &mut files {
        file.path = format!("{tag}/{}", file.path);
    }
    files.extend(side_files::carried(
        checkpoint,
        &source.job,
        &tag,
        None,
        notes,
    )?);
    files.push(OutputFile::literal(LATEST_UNIVERSAL, tag).marker());
    warn_of_the_loader(&module, notes);
    Ok(Output { files })
}

fn file(path: &str, root: &Value) -> Result<OutputFile> {
    Ok(OutputFile::new(path, torch::describe(root)?))
}

/// Why `job`, which has `tp` tensor-parallel ranks, could not resume from a Universal checkpoint.
fn obstacle(job: &Job, tp: u32) -> Option<&'static str> {
    if job.has_experts {
        Some("DeepSpeed would give every rank the same experts (MoE)")
    } else if tp > 1 && !job.config().uses_auto_tp() {
        Some("of tensor-parallel jobs, only AutoTP knows how to cut whole tensors again")
    } else if job.has_uneven_stages {
        Some("its pipeline stages have different parameter groups")
    } else {
        None
    }
}

fn model_files(module: &Module, was_model_parallel: bool) -> Result<Vec<OutputFile>> {
    let shapes = |group: &Group| {
        let params = group.parts[0].iter();
        Value::ordered_dict(params.map(|param| (&param.name, size_value(param.master.shape()))))
    };
    let source = module.source;
    let mut root = source
        .first()
        .engine
        .with_entry("mp_world_size", 1)
        .with_entry("param_shapes", Value::list(source.groups().map(shapes)))
        .with_entry("buffer_names", module.buffer_names())
        .with_entry("shared_params", module.shared_params())
        .with_entry(SHAPES, Value::none())
        .with_entry(FRAGMENTS, Value::none());
    if was_model_parallel {
        root = root
            .without_entry("checkpoint_parallel_dimensions")
            .without_entry(INFO);
    }
    // Stages 1 and 2 look for the one name, and stage 3 for the other.
    let shared = Name::Model { mp: 0 }.text();
    let per_rank = Name::RankModel { mp: 0, dp: 0 }.text();
    Ok(vec![
        file(&shared, &module.put_in(&root, Params::Whole)?)?,
        file(&per_rank, &module.put_in(&root, Params::Placeholders)?)?,
    ])
}

fn optimizer_state(source: &Source) -> Result<Value> {
    let mut param_groups = Vec::new();
    let mut states = Vec::new();
    for (index, group) in source.groups().enumerate() {
        let settings = group.settings.clone().unwrap_or_else(Value::empty_dict);
        param_groups.push(settings.with_entry("params", Value::list([index.into()])));
        states.push((index, Value::dict(scalars(group)?)));
    }
    let param_groups = Value::list(param_groups);
    let inner = Value::dict([
        ("state", Value::dict(states)),
        ("param_groups", param_groups.clone()),
    ]);
    let mut entries = vec![
        (VERSION, version(&source.job)),
        ("param_groups", param_groups),
        (STATE_DICT, inner),
    ];
    let inert = &source.first().optimizer;
    entries.extend(deepspeed::scaler_entries(inert));
    if let Some(limit) = inert.get("clip_grad") {
        entries.push(("clip_grad", limit));
    }
    Ok(Value::dict(entries))
}

fn param_files(group: &Group, param: &Param) -> Result<Vec<OutputFile>> {
    let name = &param.name;
    let path = |key: &str| {
        // Both names come from a file.
        folder_of(&folder_of(&Location::local(UNIVERSAL_FOLDER), name)?, key)?;
        Ok::<_, Error>(format!("{UNIVERSAL_FOLDER}/{name}/{key}.pt"))
    };
    let mut states = vec![(MASTER, &param.master)];
    states.extend(param.moments.iter().map(|(key, tensor)| (&**key, tensor)));
    let mut files = Vec::new();
    for (key, tensor) in states {
        let root = Value::dict([("param", tensor_value(tensor.clone()))]);
        files.push(file(&path(key)?, &root)?);
    }
    if let Some(step) = group.step() {
        files.push(file(&path(STEP)?, &step.to_value()?)?);
    }
    Ok(files)
}

/// The files have these, but DeepSpeed's loader passes them over.
fn warn_of_the_loader(module: &Module, notes: &Notes) {
    let frozen = module.frozen();
    if let Some((name, _)) = frozen.iter().find(|(_, tensor)| tensor.element_count() > 0) {
        notes.warn(format!(
            "DeepSpeed restores no frozen weights, such as {name}, from a Universal checkpoint; reshard keeps them"
        ));
    }
    let settings = module
        .source
        .groups()
        .filter_map(|group| group.settings.as_ref());
    let settings: Vec<_> = settings.map(|it| it.without_entry("params")).collect();
    if settings.iter().any(|other| *other != settings[0]) {
        notes.warn(
            "at stage 3, DeepSpeed gives every parameter group of a Universal checkpoint the first one's learning rate \
             and weight decay; reshard keeps each group's own",
        );
    }
}
