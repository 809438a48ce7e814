//! Describing an iteration in the format `torch_dist`: a DCP folder that a job of any layout loads.

use reslice_conventions::megatron::{CONTENT_METADATA, MASTER_KEY, OPTIMIZER};
use reslice_core::{
    Checkpoint, Entry, Error, Key, KeyedValue, Notes, Output, OutputFile, Result, Role, Setting,
    Value, ValueContent, message,
};
use reslice_plan::edit;
use reslice_torch_zip::describe;

use super::args::Args;
use super::job_flags::{self, Resumption};
use super::optimizer::torch_dist::restacked_state;
use super::optimizer::write::JobOptimizer;
use super::optimizer::{STORED_MASTER, chain};
use super::ranks::Ranks;
use super::{completeness, dist_keys, names, stacked, stages, vocabulary, write};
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
    stages::count_layers(checkpoint.entries.iter().map(edit::subject), 1, &args)?;
    if options.has_edits || !write::is_megatrons(&checkpoint.extras.training) {
        completeness::check(&checkpoint, &args, notes)?;
    }

    let has_engine = write::has_engine(&checkpoint, &args);
    let ranks = ranks(&checkpoint, grid, options)?;
    // The job's virtual stages are its own to choose, so the first has no optimizer to itself.
    args.update(chain::SPLITS_FIRST_CHUNK, false);
    let links = chain::of_job(&args, ranks.has_expert_optimizer());
    let mut optimizer = None;
    if checkpoint.entries.iter().any(|it| it.role.is_optimizer()) {
        optimizer = JobOptimizer::new(&checkpoint, links, &args)?;
    }
    let state = checkpoint
        .entries
        .extract_if(.., |it| it.role.is_optimizer());
    let state: Vec<Entry> = state.collect();
    let keys = dist_keys::arrange(&mut checkpoint, &args, has_engine)?;
    let state = restacked_state(&checkpoint.entries, &state)?;

    let training = &checkpoint.extras.training;
    let step = write::resumed_step(training, notes);
    let resumption = Resumption::new(step, optimizer.as_ref());
    job_flags::record_torch_dist(&mut args, ranks, resumption, vocabulary_rows);
    let mut common = write::shared_entries(training, &args, step);
    let mut content = Vec::new();
    if let Some(optimizer) = &optimizer {
        let (saved, facts) = optimizer.for_any_layout()?;
        common.push((OPTIMIZER.into(), saved));
        content = facts;
    }
    if !keys.are_layers_stacked {
        // The loader hands this to the model, which then asks for single layers whatever its own settings are.
        content.push(("non_homogeneous_layers", true.into()));
    }
    if !content.is_empty() {
        common.push((CONTENT_METADATA.into(), Value::dict(content)));
    }

    let folder = write::folder_of(step);
    let mut contents = Contents {
        prefix: format!("{folder}/"),
        is_megatron: true,
        ..Contents::default()
    };
    let is_distributed = optimizer.is_some_and(|it| it.is_distributed);
    for entry in checkpoint.entries.iter().chain(&state) {
        contents.tensors.push(KeyedTensor {
            fqn: key_of(entry, is_distributed),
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

/// Without a choice, experts keep their expert-parallel size, since the job's chain of optimizers depends on it.
fn ranks(checkpoint: &Checkpoint, grid: ParallelSizes, options: &WriteOptions) -> Result<Ranks> {
    let mut chosen = options.megatron.clone();
    if checkpoint
        .entries
        .iter()
        .any(|it| names::is_of_experts(&it.name))
    {
        let source = checkpoint.extras.training.grid.as_ref();
        chosen.ep = chosen.ep.or(source.map(|grid| grid.ep));
    }
    let ranks = write::ranks(checkpoint, grid, &chosen)?;
    let count = Args::of(&checkpoint.extras).count("num_experts");
    if let Some(count) = count.filter(|count| !count.is_multiple_of(ranks.ep.into())) {
        return Err(Error::invalid(message!(
            "{} does not divide the model's {count} experts among its ranks",
            Setting::Ep.to(ranks.ep)
        )));
    }
    Ok(ranks)
}

fn key_of(entry: &Entry, is_distributed: bool) -> String {
    match &entry.role {
        Role::State { of, key } if key == MASTER_KEY && is_distributed => {
            format!("optimizer.state.{STORED_MASTER}.{of}")
        }
        Role::State { of, key } => format!("optimizer.state.{key}.{of}"),
        _ => entry.name.clone(),
    }
}

fn check_contents(checkpoint: &Checkpoint, options: &WriteOptions) -> Result<()> {
    if let Some(stage) = options.stage {
        return Err(Error::invalid(message!(
            "{FORMAT} holds a whole model, but {} reads only a part",
            Setting::Stage.to(stage)
        )));
    }
    for entry in &checkpoint.entries {
        if !entry.role.is_model() && !matches!(entry.role, Role::State { .. }) {
            let what = format!("{}, which belongs to no parameter", entry.name);
            return Err(tensor_parallel::cannot_carry(&what));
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
