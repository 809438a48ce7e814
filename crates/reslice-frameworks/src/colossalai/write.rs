//! Describing the files of one epoch for a layout.

use reslice_core::{Checkpoint, Error, Notes, Output, OutputFile, Result, Tensor, Value};
use reslice_layout::cut::Cut;
use reslice_plan::rules::{Placed, StageNames};
use reslice_torch_zip::describe;

use super::files::FileName;
use super::{NAME, Native, only_group};
use crate::common::tensor_parallel::{self as common, Grid, Param};
use crate::{WriteOptions, Writer};

pub(super) const WRITER: Writer = common::writer(NAME, convert, reshard);

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    write(checkpoint, Grid::ONE, options, notes)
}

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let source = checkpoint
        .extras
        .native::<Native>()
        .map(|native| native.grid);
    write(
        checkpoint,
        Grid::asked(options, source, NAME)?,
        options,
        notes,
    )
}

fn write(
    checkpoint: &Checkpoint,
    grid: Grid,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let (native, rules) = (checkpoint.extras.native::<Native>(), &options.rules);
    if grid.tp > 1 && !rules.has_splits() {
        return Err(Error::invalid(format!(
            "no rule says how to cut tensors over {} ranks. Give --rules a file with rules such as\n    \
             [[split]]\n    name = \"*.up.weight\"\n    dim = 0",
            grid.tp
        )));
    }
    let cut_of = |name: &str, tensor: &Tensor| {
        Ok(rules
            .cut_for_writing(name, tensor.ndim(), grid.tp)?
            .unwrap_or(Cut::whole(grid.tp)))
    };
    let params = common::params(checkpoint, options, notes, cut_of)?;
    let optimizer = native.and_then(|native| native.optimizer.as_ref());
    common::check_state_has_a_place(&params, optimizer, options, notes)?;
    if optimizer.is_none() {
        notes.warn("the files have no optimizer, so the job must load them with finetune=True");
    }

    let model = StageNames {
        tensors: params.iter().map(|param| param.local.clone()).collect(),
        modules: native
            .map(|native| native.modules.clone())
            .unwrap_or_default(),
    };
    let (places, modules) =
        rules.spread_layers(&model, grid.pp, native.map_or(1, |native| native.chunks))?;
    let stages = stages(params, places, grid, native, notes);
    let (epoch, suffix) = (
        checkpoint.extras.step.unwrap_or(0),
        native.map_or("", |native| &native.suffix),
    );
    let carried = |(key, _): &&(String, Value)| {
        native.is_some() && !matches!(key.as_str(), "epoch" | "param_groups")
    };

    let mut output = Output::default();
    for (column, stage) in grid.places() {
        let params = &stages[stage as usize];
        let model = Value::ordered_dict(common::model_of_rank(params, column)?)
            .with_state(metadata(&modules, stage));
        let mut root = vec![
            ("epoch".to_owned(), epoch.into()),
            ("model".to_owned(), model),
        ];
        if let Some(optimizer) = optimizer {
            root.push((
                "optimizer".into(),
                optimizer.of_rank(params, column, only_group)?,
            ));
        }
        root.extend(checkpoint.extras.entries.iter().filter(carried).cloned());
        let name = FileName {
            epoch,
            column,
            stage,
            suffix,
        }
        .to_string();
        output.files.push(
            OutputFile::new(name, describe(&Value::dict(root))?).of_rank(grid.rank(column, stage)),
        );
    }
    Ok(output)
}

/// Each stage's tensors. One of no layer stays at the ends of the pipeline where the source had it, such as an
/// embedding that is tied to the head.
fn stages(
    params: Vec<Param>,
    places: Vec<Placed>,
    grid: Grid,
    native: Option<&Native>,
    notes: &Notes,
) -> Vec<Vec<Param>> {
    let mut stages = vec![Vec::new(); grid.pp as usize];
    let pipeline = native.filter(|native| native.grid.pp > 1);
    for (param, place) in params.into_iter().zip(places) {
        let held =
            pipeline.and_then(|native| Some((native.stages.get(&place.name)?, native.grid.pp - 1)));
        let mut homes = match held {
            _ if place.is_layer || grid.pp == 1 => vec![place.stage],
            Some((&(first, last), end)) if first == 0 || last == end => (first == 0)
                .then_some(0)
                .into_iter()
                .chain((last == end).then_some(grid.pp - 1))
                .collect(),
            _ => {
                notes.warn(format!(
                    "{} is in no layer; by its place it goes to stage {}",
                    place.name, place.stage
                ));
                vec![place.stage]
            }
        };
        homes.dedup();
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
