//! Describing an iteration's files for a layout.

use std::collections::BTreeMap;

use reslice_conventions::megatron;
use reslice_core::{
    Checkpoint, Error, Loss, LossKind, Notes, Output, OutputFile, Placement, Rank, Result, Setting,
    Tensor, Training, Value, message,
};
use reslice_discovery::Tracker;
use reslice_layout::cut::Cut;
use reslice_plan::edit::{self, subject};
use reslice_torch_zip::describe;

use super::args::Args;
use super::cuts::Cuts;
use super::files::{MODEL_FILE, Place};
use super::job_flags::{Job, Resumption};
use super::names::{self, MTP_LAYER, Numbered, OLD_MTP_LAYER};
use super::pipeline::{Pipeline, Stages};
use super::{NAME, completeness, core_names, experts, stacked, stages, vocabulary};
use crate::common::tensor_parallel::{self, OptimizerWriter, ParallelSizes, Param, own_placement};
use crate::{WriteOptions, Writer};

pub(super) const WRITER: Writer = Writer {
    pads_vocabulary: true,
    default_preset,
    ..tensor_parallel::writer(NAME, convert, reshard)
};

pub(super) fn default_preset(checkpoint: &Checkpoint) -> Option<&'static str> {
    // A vision tower may have these names in Megatron too.
    let is_hugging_faces =
        |name: &str| name.contains(".self_attn.") && name.ends_with("_proj.weight");
    let has_such = checkpoint
        .entries
        .iter()
        .any(|it| is_hugging_faces(&it.name));
    (has_such && !core_names::has_megatron_names(checkpoint)).then_some("hf-to-megatron")
}

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    write(checkpoint.clone(), ParallelSizes::ONE, options, notes)
}

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let training = &checkpoint.extras.training;
    let grid = ParallelSizes::requested(options, training, NAME)?;
    lose_foreign_run(checkpoint, notes);
    write(checkpoint.clone(), grid, options, notes)
}

pub(super) fn lose_foreign_run(checkpoint: &Checkpoint, notes: &Notes) {
    if !is_megatrons(&checkpoint.extras.training) {
        let reason = "Megatron takes only the weights of another trainer's run, as a `release`";
        tensor_parallel::lose_run(checkpoint, &[megatron::ARGS], reason, notes);
    }
}

/// Whether Megatron saved the source, as rank files or as `torch_dist`.
pub(super) fn is_megatrons(training: &Training) -> bool {
    training.remainder.of(NAME).is_some()
}

fn write(
    mut checkpoint: Checkpoint,
    grid: ParallelSizes,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let mut args = Args::of(&checkpoint.extras);
    prepare_names(&mut checkpoint, &args, notes)?;
    check_heads(&args, grid)?;
    follow_cast(&checkpoint, &mut args, options);
    let vocabulary_rows = vocabulary::pad(&mut checkpoint, &args, grid, options)?;
    let training = &checkpoint.extras.training;
    let placement = own_placement(training, NAME);

    let expert_tp = expert_tp(&checkpoint, grid);
    let mut params = params(&checkpoint, &args, grid, expert_tp, options)?;
    let optimizer = OptimizerWriter::new(training, NAME, &params, megatron::group_of)?;
    let layers = stages::count_layers(params.iter().map(|it| it.local.as_str()), grid.pp, &args)?;
    // What Megatron itself saved is whole, whatever kind of model it is.
    if options.has_edits || !is_megatrons(training) {
        completeness::check(&checkpoint, &args, notes)?;
    }
    let source_stages = source_stages(training);
    let pipeline = Pipeline::new(
        layers,
        grid.pp,
        &options.megatron,
        &args,
        source_stages.as_ref(),
    )?;
    let grouped_experts = arrange_experts(&mut params, options, placement, &args)?;
    let has_engine_names = params
        .iter()
        .any(|param| param.local.contains(".layer_norm_"));
    let chunks = stages::share_out(params, &pipeline, &args);

    let step = resumed_step(training, notes);
    let job = Job {
        grid,
        pipeline: &pipeline,
        grouped_experts,
        expert_tp,
        has_engine_names,
        vocabulary_rows,
        resumption: Resumption {
            resumes: step.is_some(),
            has_optimizer: optimizer.is_some(),
        },
    };
    job.record(&mut args);
    let shared = shared_entries(training, &args, step);

    let folder = folder_of(step);
    let mut output = Output::default();
    for (tp_rank, stage) in grid.places() {
        let own_chunks: Vec<_> = chunks
            .iter()
            .skip(stage as usize)
            .step_by(grid.pp as usize)
            .collect();
        let mut root = shared.clone();
        root.extend(entries_of_rank(&own_chunks, optimizer.as_ref(), tp_rank)?);
        let place = Place {
            tp_rank,
            stage,
            expert: 0,
        };
        let path = format!("{folder}/{}/{MODEL_FILE}", place.folder(grid, 1));
        let file = OutputFile::new(path, describe(&Value::dict(root))?);
        output.files.push(file.of_rank(grid.rank(tp_rank, stage)));
    }
    let mut tracker = tracker(step);
    tracker.job_flags = job.flags(&args);
    output.files.push(tracker);
    Ok(output)
}

/// An edit may have cast the weights since the arguments were made.
pub(super) fn follow_cast(checkpoint: &Checkpoint, args: &mut Args, options: &WriteOptions) {
    let mut entries = checkpoint.entries.iter();
    if let Some(matrix) = entries.find(|entry| entry.role.is_model() && entry.tensor.ndim() == 2)
        && options.has_edits
        && args.is_known()
    {
        args.set_dtype(matrix.tensor.dtype());
    }
}

/// The output's iteration, or `None` for `release`. Megatron takes that for weights to start from, and loads no
/// optimizer from it.
pub(super) fn resumed_step(training: &Training, notes: &Notes) -> Option<u64> {
    let step = training.progress.step?;
    if step == 0 || !is_megatrons(training) {
        return None;
    }
    let loss = Loss::new(
        LossKind::RandomState,
        "random states belong to the old ranks",
    );
    notes.lose(loss.of([megatron::RANDOM_STATE]));
    Some(step)
}

/// The top-level entries that belong to no rank.
pub(super) fn shared_entries(
    training: &Training,
    args: &Args,
    step: Option<u64>,
) -> Vec<(String, Value)> {
    // The files of a `release` keep the iteration that they had.
    let saved = training.remainder.get(NAME, megatron::ITERATION);
    let iteration = step.or(saved.and_then(Value::as_u64)).unwrap_or(0);
    megatron::write_training(training, args.0.clone(), iteration)
}

pub(super) fn folder_of(step: Option<u64>) -> String {
    step.map_or("release".into(), |step| format!("iter_{step:07}"))
}

pub(super) fn tracker(step: Option<u64>) -> OutputFile {
    let text = step.map_or("release".into(), |step| step.to_string());
    OutputFile::literal(Tracker::STEP_FILE, text).marker()
}

/// The ranks that each expert is cut over. Megatron does not cut experts that have biases
/// (`TransformerConfig.__post_init__` in megatron-core 0.19).
fn expert_tp(checkpoint: &Checkpoint, grid: ParallelSizes) -> Rank {
    let is_experts_bias = |name: &str| name.ends_with(".bias") && Numbered::expert(name).is_some();
    let mut entries = checkpoint.entries.iter();
    match entries.any(|entry| is_experts_bias(&entry.name)) {
        true => 1,
        false => grid.tp,
    }
}

/// The model's tensors, each with its cut.
fn params(
    checkpoint: &Checkpoint,
    args: &Args,
    grid: ParallelSizes,
    expert_tp: Rank,
    options: &WriteOptions,
) -> Result<Vec<Param>> {
    let cuts = Cuts::of_model(&checkpoint.entries, args, grid.tp);
    // A tensor that was read from several ranks without a cut is known to be a copy.
    let source = ParallelSizes::of_source(&checkpoint.extras.training, NAME);
    let may_copy = grid.tp == 1 || source.tp > 1;
    tensor_parallel::params(checkpoint, options, |name: &str, tensor: &Tensor| {
        if expert_tp == 1 && Numbered::expert(name).is_some() {
            return Ok(Cut::whole(grid.tp));
        }
        let by_rule = options
            .rules
            .cut_for_writing(name, tensor.ndim(), grid.tp)?;
        match by_rule.or_else(|| cuts.cut(name)) {
            Some(cut) => Ok(cut),
            None if may_copy => Ok(Cut::whole(grid.tp)),
            None => Err(tensor_parallel::unknown_cut(name)),
        }
    })
}

/// The stages that the source's rank files show.
fn source_stages(training: &Training) -> Option<Stages> {
    let sizes = own_placement(training, NAME)?.stage_sizes.clone()?;
    let pp = ParallelSizes::of_source(training, NAME).pp;
    Some(Stages { pp, sizes })
}

/// The model and the optimizer of the tensor-parallel rank `tp_rank` of a stage that holds `chunks`.
fn entries_of_rank(
    chunks: &[&Vec<Param>],
    optimizer: Option<&OptimizerWriter>,
    tp_rank: Rank,
) -> Result<Vec<(String, Value)>> {
    let mut entries = Vec::new();
    for (number, chunk) in chunks.iter().enumerate() {
        let key = if chunks.len() == 1 {
            "model".into()
        } else {
            format!("model{number}")
        };
        let tensors = tensor_parallel::model_of_rank(chunk, tp_rank)?;
        entries.push((key, state_dict(tensors)));
    }
    if let Some(optimizer) = optimizer {
        let params: Vec<Param> = chunks.iter().copied().flatten().cloned().collect();
        entries.push((
            megatron::OPTIMIZER.into(),
            optimizer.of_rank(&params, tp_rank)?,
        ));
    }
    Ok(entries)
}

/// Gives the tensors the names that they have in the job's model.
fn prepare_names(checkpoint: &mut Checkpoint, args: &Args, notes: &Notes) -> Result<()> {
    let has = |part: &str| checkpoint.entries.iter().any(|it| it.name.contains(part));
    let has_old_mtp = has(OLD_MTP_LAYER);
    let has_mtp = has_old_mtp || has(MTP_LAYER);
    let training = &checkpoint.extras.training;
    let is_rank_files = own_placement(training, NAME).is_some();
    if is_megatrons(training) && !is_rank_files {
        // `torch_dist` has Transformer Engine's names for most models, also before experts, where no model does.
        let has_engine = has_engine(checkpoint, args);
        core_names::to_core(checkpoint)?;
        if has_engine {
            core_names::to_engine(checkpoint);
        }
    } else {
        stacked::unstack(checkpoint)?;
    }
    if is_rank_files && has_old_mtp {
        edit::rename_with(checkpoint, |name| {
            Some(name.replace(MTP_LAYER, OLD_MTP_LAYER))
        });
    } else if has_mtp && !is_rank_files {
        notes.warn(message!(
            "the MTP layers have the names of Megatron Core 0.17 and later, and an older job would leave them \
             untrained; {} suits every release",
            Setting::To.to("torch_dist")
        ));
    }
    check_names(checkpoint)
}

/// Whether the job's layers are Transformer Engine's.
pub(super) fn has_engine(checkpoint: &Checkpoint, args: &Args) -> bool {
    let is_local = args
        .text("transformer_impl")
        .is_some_and(|it| it == "local");
    let mut entries = checkpoint.entries.iter();
    !is_local && entries.any(|entry| entry.name.contains(".layer_norm_"))
}

/// Megatron's loader passes over names that it does not know, so they are checked here.
pub(super) fn check_names(checkpoint: &Checkpoint) -> Result<()> {
    if !checkpoint
        .entries
        .iter()
        .any(|entry| Numbered::staged_layer(subject(entry)).is_some())
    {
        return Err(Error::invalid(message!(
            "the tensors do not have Megatron's names, such as decoder.layers.0.mlp.linear_fc1.weight; for a Hugging \
             Face model give {}, or hf-to-megatron-local without Transformer Engine",
            Setting::Rules.to("hf-to-megatron")
        )));
    }
    Ok(())
}

/// Names the experts as the job does, and says whether that is grouped. `None` for a model without experts.
fn arrange_experts(
    params: &mut [Param],
    options: &WriteOptions,
    source: Option<&Placement>,
    args: &Args,
) -> Result<Option<bool>> {
    if !params
        .iter()
        .any(|param| Numbered::expert(&param.local).is_some())
    {
        return Ok(None);
    }
    let in_files = source.map(|source| source.has_grouped_experts);
    let are_grouped = experts::are_grouped(options.megatron.moe_grouped_gemm, in_files, args)?;
    experts::arrange(params, are_grouped);
    Ok(Some(are_grouped))
}

/// Without `args` the heads are not known, and it is the job that refuses a size which does not divide them.
fn check_heads(args: &Args, grid: ParallelSizes) -> Result<()> {
    let tp = u64::from(grid.tp);
    if let Some(heads) = args.count("linear_num_key_heads")
        && args.is_on("experimental_attention_variant")
        && heads % tp != 0
    {
        return Err(Error::invalid(message!(
            "{} does not divide the {heads} key heads of linear attention",
            Setting::Tp.to(tp)
        )));
    }
    match args.heads()? {
        Some(heads)
            if heads.queries % tp != 0 || (heads.groups % tp != 0 && tp % heads.groups != 0) =>
        {
            let queries = heads.queries;
            let groups = heads.groups;
            Err(Error::invalid(message!(
                "{} does not divide {queries} heads in {groups} query groups",
                Setting::Tp.to(tp)
            )))
        }
        _ => Ok(()),
    }
}

/// Megatron Core's is flat. A legacy model's is nested, down to the modules that load their own parts.
fn state_dict(tensors: Vec<(String, Value)>) -> Value {
    if !tensors.iter().any(|(name, _)| names::is_legacy(name)) {
        return Value::ordered_dict(tensors);
    }
    nested(tensors, &["language_model", "embedding"])
}

/// Groups by the first part of each name, and within the group `deeper[0]` again. The keys of each level sort into
/// the model's order: `embedding`, `encoder`, `output_layer`.
fn nested(tensors: Vec<(String, Value)>, deeper: &[&str]) -> Value {
    let (mut leaves, mut groups) = (Vec::new(), BTreeMap::<String, Vec<_>>::new());
    for (name, tensor) in tensors {
        match name.split_once('.') {
            Some((head, rest)) => groups
                .entry(head.to_owned())
                .or_default()
                .push((rest.to_owned(), tensor)),
            None => leaves.push((name, tensor)),
        }
    }
    let value = |(key, group): (String, Vec<_>)| match deeper {
        [next, deeper @ ..] if *next == key => (key, nested(group, deeper)),
        _ => (key, Value::ordered_dict(group)),
    };
    Value::dict(groups.into_iter().map(value).chain(leaves))
}
