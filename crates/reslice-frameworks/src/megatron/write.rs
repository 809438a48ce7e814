//! Describing an iteration's files for a layout.

use std::collections::BTreeMap;

use reslice_conventions::megatron;
use reslice_core::{
    Checkpoint, Error, Loss, LossKind, Notes, Output, OutputFile, Placement, Result, Setting,
    Training, Value, message,
};
use reslice_discovery::Tracker;
use reslice_plan::edit::{self, subject};
use reslice_torch_zip::describe;

use super::args::Args;
use super::experts::ExpertForm;
use super::files::MODEL_FILE;
use super::job_flags::{Job, Resumption};
use super::names::{self, MTP_LAYER, Numbered, OLD_MTP_LAYER};
use super::optimizer::write::JobOptimizer;
use super::optimizer::{chain, coalesced};
use super::pipeline::{Pipeline, Stages};
use super::ranks::{Place, Ranks};
use super::sharing::{self, Chunks, SharedModel};
use super::{NAME, completeness, core_names, experts, order, stacked, stages, vocabulary};
use crate::common::tensor_parallel::{
    self, ParallelSizes, Param, RANK_LIMIT, cannot_carry, own_placement,
};
use crate::{MegatronOptions, WriteOptions, Writer};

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

    let ranks = ranks(&checkpoint, grid, &options.megatron)?;
    check_folders(ranks)?;
    let params = ordered_params(&checkpoint, &args, ranks, options)?;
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
    let grouped_experts = are_experts_grouped(&params, options, placement, &args)?;
    let form = match grouped_experts {
        Some(true) => ExpertForm::Grouped,
        _ => ExpertForm::Sequential,
    };
    let has_engine_names = params
        .iter()
        .any(|param| param.local.contains(".layer_norm_"));
    let model = SharedModel::new(params, &pipeline, ranks, form, &args)?;

    let mut job = Job {
        ranks,
        pipeline: &pipeline,
        grouped_experts,
        has_engine_names,
        vocabulary_rows,
        resumption: Resumption::default(),
    };
    job.record(&mut args);
    let links = chain::of_job(&args, ranks.has_expert_optimizer());
    let optimizer = JobOptimizer::new(&checkpoint, links, &args)?;
    let step = resumed_step(training, notes);
    job.resumption = Resumption::new(step, optimizer.as_ref());
    job.resumption.record(&mut args);
    let shared = shared_entries(training, &args, step);

    let mut output = Output::default();
    for place in ranks.places() {
        let chunks = model.of_rank(place)?;
        let mut root = shared.clone();
        root.extend(state_dicts(&chunks)?);
        let mut buffers = None;
        if let Some(optimizer) = &optimizer {
            root.push((megatron::OPTIMIZER.into(), optimizer.of_rank(&chunks)?));
            if optimizer.is_distributed {
                buffers = Some(optimizer.buffers_of_rank(&chunks, place, ranks)?);
            }
        }
        let files = files_of_rank(step, ranks, place, &Value::dict(root), buffers)?;
        output.files.extend(files);
    }
    let mut tracker = tracker(step);
    tracker.job_flags = job.flags(&args);
    output.files.push(tracker);
    Ok(output)
}

/// A rank's own file, and that of its distributed optimizer if it has `buffers`.
pub(super) fn files_of_rank(
    step: Option<u64>,
    ranks: Ranks,
    place: Place,
    root: &Value,
    buffers: Option<Value>,
) -> Result<Vec<OutputFile>> {
    let folder = format!("{}/{}", folder_of(step), ranks.folder(place));
    let file = |name: &str, content: &Value| -> Result<OutputFile> {
        let file = OutputFile::new(format!("{folder}/{name}"), describe(content)?);
        Ok(file.of_rank(ranks.rank(place)))
    };
    let mut files = vec![file(MODEL_FILE, root)?];
    if let Some(buffers) = buffers {
        files.push(file(coalesced::FILE, &buffers)?);
    }
    Ok(files)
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

/// The ranks of the job that will load the output.
pub(super) fn ranks(
    checkpoint: &Checkpoint,
    grid: ParallelSizes,
    options: &MegatronOptions,
) -> Result<Ranks> {
    let names = checkpoint.entries.iter().map(|entry| entry.name.as_str());
    let mut of_experts = names.filter(|name| Numbered::expert(name).is_some());
    let has_experts = of_experts.clone().next().is_some();
    // Megatron does not cut experts that have biases (`TransformerConfig.__post_init__` in megatron-core 0.19).
    let has_biases = of_experts.any(|name| name.ends_with(".bias"));
    let by_default = if has_biases { 1 } else { grid.tp };
    let expert_tp = options.expert_tensor_parallel_size.unwrap_or(by_default);
    let ep = options.ep.unwrap_or(1);

    let total = u64::from(expert_tp) * u64::from(ep);
    let fault = if !has_experts && (ep != 1 || expert_tp != grid.tp) {
        "the model has no experts".into()
    } else if has_biases && expert_tp > 1 {
        "Megatron does not cut experts that have biases".into()
    } else if !(1..=RANK_LIMIT).contains(&total.saturating_mul(grid.pp.into())) {
        format!("the experts must lie on 1 to {RANK_LIMIT} ranks")
    } else {
        return Ok(Ranks {
            grid,
            ep,
            expert_tp,
        });
    };
    Err(Error::invalid(message!(
        "{} with {}: {fault}",
        Setting::Ep.to(ep),
        Setting::ExpertTensorParallelSize.to(expert_tp)
    )))
}

/// A folder's name has no number for a part of an expert, so only some sizes give each rank a folder with its own.
fn check_folders(ranks: Ranks) -> Result<()> {
    let tp = ranks.grid.tp;
    let per_stage = ranks.per_stage();
    if tp.is_multiple_of(ranks.expert_tp)
        && per_stage.is_multiple_of(tp)
        && per_stage.is_multiple_of(ranks.per_expert_copy())
    {
        return Ok(());
    }
    Err(Error::invalid(message!(
        "Megatron's rank files cannot hold {} with {} and {}; give {}",
        Setting::Tp.to(tp),
        Setting::Ep.to(ranks.ep),
        Setting::ExpertTensorParallelSize.to(ranks.expert_tp),
        Setting::To.to("torch_dist")
    )))
}

/// The model's tensors. If they have optimizer state, they are in the order in which the job builds them.
fn ordered_params(
    checkpoint: &Checkpoint,
    args: &Args,
    ranks: Ranks,
    options: &WriteOptions,
) -> Result<Vec<Param>> {
    let mut params = sharing::params(checkpoint, args, ranks, options)?;
    let training = &checkpoint.extras.training;
    if !is_megatrons(training) || params.iter().all(|param| param.state.is_empty()) {
        return Ok(params);
    }
    if own_placement(training, NAME).is_some() {
        order::gather_experts(&mut params);
    } else if let Err(why) = order::sort(&mut params) {
        return Err(cannot_carry(&format!("the optimizer: {why}")));
    }
    Ok(params)
}

/// The stages that the source's rank files show.
pub(super) fn source_stages(training: &Training) -> Option<Stages> {
    let sizes = own_placement(training, NAME)?.stage_sizes.clone()?;
    let pp = ParallelSizes::of_source(training, NAME).pp;
    Some(Stages { pp, sizes })
}

/// The state dict of each of a rank's virtual stages, under its key.
fn state_dicts(chunks: &Chunks) -> Result<Vec<(String, Value)>> {
    let mut entries = Vec::new();
    for (number, chunk) in chunks.iter().enumerate() {
        let key = if chunks.len() == 1 {
            "model".into()
        } else {
            format!("model{number}")
        };
        let tensors = tensor_parallel::model_of_rank(chunk, 0)?;
        entries.push((key, state_dict(tensors)));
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

/// Whether the job's experts are grouped. `None` for a model without experts.
fn are_experts_grouped(
    params: &[Param],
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
    experts::are_grouped(options.megatron.moe_grouped_gemm, in_files, args).map(Some)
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
