//! Describing the files of one epoch for a layout.

use reslice_conventions::colossalai::{self, EPOCH, MODEL, OPTIMIZER};
use reslice_core::{
    Checkpoint, Error, Notes, Output, OutputFile, Placement, Result, Setting, Tensor, Value,
    message,
};
use reslice_layout::cut::Cut;
use reslice_plan::rules::{Placed, StageNames};
use reslice_torch_zip::describe;

use super::files::FileName;
use super::{MODULES, NAME, SUFFIX};
use crate::common::tensor_parallel::{self, OptimizerWriter, ParallelSizes, Param};
use crate::{WriteOptions, Writer};

pub(super) const WRITER: Writer = tensor_parallel::writer(NAME, convert, reshard);

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    write(checkpoint, ParallelSizes::ONE, options, notes)
}

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let training = &checkpoint.extras.training;
    let grid = ParallelSizes::requested(options, training, NAME)?;
    if training.remainder.of(NAME).is_none() {
        let reason = "ColossalAI's files take only the weights of another trainer's run";
        tensor_parallel::lose_run(checkpoint, &[], reason, notes);
    }
    write(checkpoint, grid, options, notes)
}

fn write(
    checkpoint: &Checkpoint,
    grid: ParallelSizes,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let training = &checkpoint.extras.training;
    let rules = &options.rules;
    if grid.tp > 1 && !rules.has_splits() {
        return Err(Error::invalid(message!(
            "no rule says how to cut tensors over {} ranks. Give {} a file with rules such as\n    \
             [[split]]\n    name = \"*.up.weight\"\n    dim = 0",
            grid.tp.to_string(),
            Setting::Rules
        )));
    }
    let cut_of = |name: &str, tensor: &Tensor| {
        Ok(rules
            .cut_for_writing(name, tensor.ndim(), grid.tp)?
            .unwrap_or(Cut::whole(grid.tp)))
    };
    let params = tensor_parallel::params(checkpoint, options, cut_of)?;
    let optimizer = OptimizerWriter::new(training, NAME, &params, colossalai::group_of)?;
    if optimizer.is_none() {
        notes.warn("the files have no optimizer, so the job must load them with finetune=True");
    }

    let module_paths = training
        .remainder
        .get(NAME, MODULES)
        .and_then(Value::items)
        .unwrap_or_default();
    let model = StageNames {
        tensors: params.iter().map(|param| param.local.clone()).collect(),
        modules: module_paths
            .iter()
            .filter_map(Value::as_str)
            .map(str::to_owned)
            .collect(),
    };
    let placement = tensor_parallel::own_placement(training, NAME)
        .cloned()
        .unwrap_or_default();
    let chunks = placement.virtual_stages.unwrap_or(1);
    let (places, modules) = rules.spread_layers(&model, grid.pp, chunks)?;
    let stages = stages(params, places, grid.pp, &placement, notes);
    // Another family's save is numbered by its step.
    let epoch = checkpoint.extras.step.unwrap_or(0);
    let suffix = training
        .remainder
        .get(NAME, SUFFIX)
        .and_then(Value::as_str)
        .unwrap_or_default();

    let mut output = Output::default();
    for (tp_rank, stage) in grid.places() {
        let params = &stages[stage as usize];
        let tensors = tensor_parallel::model_of_rank(params, tp_rank)?;
        let model = Value::ordered_dict(tensors).with_state(metadata(&modules, stage));
        let mut root = vec![(Value::from(EPOCH), epoch.into()), (MODEL.into(), model)];
        if let Some(optimizer) = &optimizer {
            root.push((OPTIMIZER.into(), optimizer.of_rank(params, tp_rank)?));
        }
        root.extend(colossalai::write_training(training));
        let name = FileName {
            epoch,
            tp_rank,
            stage,
            suffix,
        };
        let file = OutputFile::new(name.to_string(), describe(&Value::dict(root))?);
        output.files.push(file.of_rank(grid.rank(tp_rank, stage)));
    }
    Ok(output)
}

/// Each stage's tensors. One of no layer stays at the ends of the pipeline where the source had it, such as an
/// embedding that is tied to the head.
fn stages(
    params: Vec<Param>,
    places: Vec<Placed>,
    pp: u32,
    source: &Placement,
    notes: &Notes,
) -> Vec<Vec<Param>> {
    let mut stages = vec![Vec::new(); pp as usize];
    for (param, place) in params.into_iter().zip(places) {
        let is_first = source.in_first_stage.contains(&place.name);
        let is_last = source.in_last_stage.contains(&place.name);
        let homes = match (is_first, is_last) {
            _ if place.is_layer || pp == 1 => vec![place.stage],
            (true, true) => vec![0, pp - 1],
            (true, false) => vec![0],
            (false, true) => vec![pp - 1],
            (false, false) => {
                notes.warn(format!(
                    "{} is in no layer; by its place it goes to stage {}",
                    place.name, place.stage
                ));
                vec![place.stage]
            }
        };
        for home in homes {
            stages[home as usize].push(Param {
                local: place.name.clone(),
                ..param.clone()
            });
        }
    }
    stages
}

/// Lists every layer, so that one without tensors still counts when the files are read.
fn metadata(modules: &[Placed], stage: u32) -> Value {
    let paths = modules
        .iter()
        .filter(|module| module.stage == stage)
        .map(|module| module.name.as_str());
    let versions = [""]
        .into_iter()
        .chain(paths)
        .map(|path| (path, Value::dict([("version", 1.into())])));
    Value::dict([("_metadata", Value::ordered_dict(versions))])
}
