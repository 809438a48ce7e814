//! Describing an iteration in the format `torch_dist`: a DCP folder that a job of any layout loads.

use reslice_core::{
    Checkpoint, Error, Key, KeyedValue, Notes, Output, OutputFile, Result, Setting, Value,
    ValueContent, message,
};
use reslice_plan::edit;
use reslice_torch_zip::describe;

use super::args::Args;
use super::job_flags::{self, Resumption};
use super::{completeness, dist_keys, stacked, stages, vocabulary, write};
use crate::common::dcp_folder::{Contents, KeyedTensor, Shares};
use crate::common::tensor_parallel::{self, ParallelSizes, RANK_LIMIT};
use crate::{WriteOptions, Writer};

const FORMAT: &str = "torch_dist";
/// What `dist_checkpointing.save` writes last (`dist_checkpointing/core.py` in megatron-core 0.16.1).
const BACKENDS: &str = r#"{"sharded_backend": "torch_dist", "sharded_backend_version": 1, "common_backend": "torch", "common_backend_version": 1}"#;

pub(super) const WRITER: Writer = Writer {
    pads_vocabulary: true,
    default_preset: write::default_preset,
    settings: &[Setting::MaxShardSize],
    ..tensor_parallel::writer(FORMAT, convert, reshard)
};

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    options.refuse(
        &[Setting::ZeroStage, Setting::DsConfig, Setting::ToStrategy],
        message!("{FORMAT}, which loads into any layout"),
    )?;
    write::lose_foreign_run(checkpoint, notes);
    convert(checkpoint, options, notes)
}

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    check_contents(checkpoint, options)?;
    let grid = ParallelSizes {
        tp: options.tp.unwrap_or(1),
        pp: options.pp.unwrap_or(1),
    };
    let shares = shares(grid, options)?;
    let mut checkpoint = checkpoint.clone();
    let mut args = Args::of(&checkpoint.extras);
    stacked::unstack(&mut checkpoint)?;
    write::check_names(&checkpoint)?;
    if super::core_names::is_legacy(&checkpoint) {
        return Err(Error::unsupported(message!(
            "a legacy model cannot load {FORMAT}; give {}",
            Setting::To.to(super::NAME)
        )));
    }
    write::follow_cast(&checkpoint, &mut args, options);
    let vocabulary_rows = vocabulary::pad(&mut checkpoint, &args, grid, options)?;
    let names = checkpoint.entries.iter().map(|entry| entry.name.as_str());
    stages::count_layers(names, 1, &args)?;
    if options.has_edits || !write::is_megatrons(&checkpoint.extras.training) {
        completeness::check(&checkpoint, &args, notes)?;
    }

    let has_engine = write::has_engine(&checkpoint, &args);
    let keys = dist_keys::arrange(&mut checkpoint, &args, has_engine)?;
    let training = &checkpoint.extras.training;
    let step = write::resumed_step(training, notes);
    let resumption = Resumption {
        resumes: step.is_some(),
        has_optimizer: false,
    };
    job_flags::record_torch_dist(&mut args, grid, vocabulary_rows);
    let mut common = write::shared_entries(training, &args, step);
    if !keys.are_layers_stacked {
        // The loader hands this to the model, which then asks for single layers whatever its own settings are.
        let content = Value::dict([("non_homogeneous_layers", true.into())]);
        common.push(("content_metadata".into(), content));
    }

    let folder = write::folder_of(step);
    let mut contents = Contents {
        prefix: format!("{folder}/"),
        is_megatron: true,
        ..Contents::default()
    };
    for entry in &checkpoint.entries {
        contents.tensors.push(KeyedTensor {
            fqn: entry.name.clone(),
            path: Vec::new(),
            tensor: entry.tensor.clone(),
        });
    }
    for key in keys.extra_states {
        contents.values.push(KeyedValue {
            path: vec![Key::Name(key.as_str().into())],
            key,
            content: ValueContent::Loaded(Value::list([Value::none()])),
            in_optimizer: None,
        });
    }
    let mut files = contents.describe(shares)?;
    let common = describe(&Value::dict(common))?;
    files.push(OutputFile::new(format!("{folder}/common.pt"), common));
    files.push(OutputFile::literal(format!("{folder}/metadata.json"), BACKENDS).marker());
    let mut tracker = write::tracker(step);
    tracker.job_flags = job_flags::of_torch_dist(&args, has_engine, vocabulary_rows, resumption);
    files.push(tracker);
    Ok(Output { files })
}

fn check_contents(checkpoint: &Checkpoint, options: &WriteOptions) -> Result<()> {
    if let Some(stage) = options.stage {
        return Err(Error::invalid(message!(
            "{FORMAT} holds a whole model, but {} reads only a part",
            Setting::Stage.to(stage)
        )));
    }
    for entry in &checkpoint.entries {
        if !entry.role.is_model() {
            return Err(Error::unsupported(message!(
                "cannot carry {} into a new {FORMAT} save; give {} to write the weights alone. A save that is {FORMAT} \
                 already keeps its optimizer in a reshard without {}",
                &entry.name,
                Setting::State.to("model"),
                Setting::To
            )));
        }
        edit::check_readable(entry)?;
    }
    Ok(())
}

/// The layout only says how many files there are.
fn shares(grid: ParallelSizes, options: &WriteOptions) -> Result<Shares> {
    let ranks = options.world_size.map_or(grid.size(), u64::from);
    if grid.size() == 0 || !(1..=RANK_LIMIT).contains(&ranks) {
        return Err(Error::invalid(format!(
            "{FORMAT} is written for 1 to {RANK_LIMIT} ranks"
        )));
    }
    Ok(Shares::new(ranks as u32, options.max_shard_size))
}
