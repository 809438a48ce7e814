//! Describing an iteration's files for a layout.

use std::collections::{BTreeMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Notes, Output, OutputFile, Result, Tensor, Value};
use reslice_discovery::Tracker;
use reslice_layout::cut::Cut;
use reslice_plan::edit::{self, has_token_rows, is_scalar_state, subject};
use reslice_torch_zip::describe;

use super::args::Args;
use super::files::{MODEL_FILE, Place};
use super::job_flags::Job;
use super::names::{ENGINE_NORMS, Gates, Numbered};
use super::pipeline::Pipeline;
use super::{NAME, Native, by_weight_decay, completeness, experts, stacked, stages};
use crate::common::tensor_parallel::{self as common, Grid, Param};
use crate::dcp::is_torch_dist;
use crate::{WriteOptions, Writer};

/// The most rows that padding may add to a vocabulary.
const PADDING_LIMIT: u64 = 1 << 16;

pub(super) const WRITER: Writer = Writer {
    pads_vocabulary: true,
    ..common::writer(NAME, convert, reshard)
};

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    write(checkpoint.clone(), Grid::ONE, options, notes)
}

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let source = checkpoint
        .extras
        .native::<Native>()
        .map(|native| native.grid);
    write(
        checkpoint.clone(),
        Grid::asked(options, source, NAME)?,
        options,
        notes,
    )
}

fn write(
    mut checkpoint: Checkpoint,
    grid: Grid,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let mut args = Args::of(&checkpoint.extras);
    prepare_names(&mut checkpoint, &args)?;
    check_heads(&args, grid)?;
    // `--dtype` may have cast the weights since the arguments were made.
    if let Some(matrix) = checkpoint
        .entries
        .iter()
        .find(|entry| entry.role.is_model() && entry.tensor.ndim() == 2)
        && options.has_edits
        && args.is_known()
    {
        args.set_dtype(matrix.tensor.dtype());
    }
    let vocabulary_rows = pad_vocabulary(&mut checkpoint, &args, grid, options)?;
    let (extras, native) = (&checkpoint.extras, checkpoint.extras.native::<Native>());
    let gates = Gates::new(&checkpoint.entries, str::to_owned, args.is_gated());
    // A tensor that was read from several ranks without a cut is known to be a copy.
    let may_copy = grid.tp == 1 || native.is_some_and(|native| native.grid.tp > 1);
    let cut_of = |name: &str, tensor: &Tensor| {
        let cut = options
            .rules
            .cut_for_writing(name, tensor.ndim(), grid.tp)?
            .or_else(|| gates.cut(name, grid.tp));
        cut.or(may_copy.then(|| Cut::whole(grid.tp)))
            .ok_or_else(|| common::unknown_cut(name))
    };
    let mut params = common::params(&checkpoint, options, notes, cut_of)?;
    let optimizer = native.and_then(|native| native.optimizer.as_ref());
    common::check_state_has_a_place(&params, optimizer, options, notes)?;
    let layers = stages::count_layers(&params, grid.pp, &args)?;
    // What Megatron itself saved is whole, whatever kind of model it is.
    if options.has_edits || !(native.is_some() || is_torch_dist(extras)) {
        completeness::check(&checkpoint, &args, notes)?;
    }
    let source_stages = native.and_then(|native| native.stages.as_ref());
    let pipeline = Pipeline::new(layers, grid.pp, &options.megatron, &args, source_stages)?;
    let grouped_experts = arrange_experts(&mut params, options, native, &args)?;
    let has_engine_names = params
        .iter()
        .any(|param| param.local.contains(".layer_norm_"));
    let chunks = stages::share_out(params, &pipeline, &args);

    // Megatron takes `release` for weights to start from, and loads no optimizer from it.
    let is_resumable = native.map_or(is_torch_dist(extras), |native| !native.is_release);
    let step = extras.step.filter(|&step| is_resumable && step > 0);
    if step.is_some() {
        notes.warn("random states belong to the old ranks, and are not carried");
    }
    let job = Job {
        grid,
        pipeline: &pipeline,
        grouped_experts,
        has_engine_names,
        vocabulary_rows,
        resumes: step.is_some(),
        has_optimizer: optimizer.is_some(),
    };
    job.record(&mut args);
    let job_flags = job.flags(&args);
    let mut shared: Vec<(String, Value)> = args
        .is_known()
        .then(|| ("args".into(), args.0))
        .into_iter()
        .collect();
    let iteration = extras
        .step
        .filter(|_| native.is_some())
        .or(step)
        .unwrap_or(0);
    shared.extend([
        ("checkpoint_version".into(), 3.0.into()),
        ("iteration".into(), iteration.into()),
    ]);
    let is_written = |key: &str| {
        matches!(
            key,
            "args" | "checkpoint_version" | "iteration" | "param_groups"
        )
    };
    shared.extend(
        extras
            .entries
            .iter()
            .filter(|(key, _)| native.is_some() && !is_written(key))
            .cloned(),
    );

    let folder = step.map_or("release".into(), |step| format!("iter_{step:07}"));
    let mut output = Output::default();
    for (column, stage) in grid.places() {
        let own_chunks: Vec<_> = chunks
            .iter()
            .skip(stage as usize)
            .step_by(grid.pp as usize)
            .collect();
        let mut root = shared.clone();
        for (number, chunk) in own_chunks.iter().enumerate() {
            let key = if own_chunks.len() == 1 {
                "model".into()
            } else {
                format!("model{number}")
            };
            root.push((key, state_dict(common::model_of_rank(chunk, column)?)));
        }
        if let Some(optimizer) = optimizer {
            let params: Vec<Param> = own_chunks.into_iter().flatten().cloned().collect();
            root.push((
                "optimizer".into(),
                optimizer.of_rank(&params, column, by_weight_decay)?,
            ));
        }
        let path = format!(
            "{folder}/{}/{MODEL_FILE}",
            Place {
                column,
                stage,
                expert: 0
            }
            .folder(grid, 1)
        );
        output.files.push(
            OutputFile::new(path, describe(&Value::dict(root))?).of_rank(grid.rank(column, stage)),
        );
    }
    let tracker = step.map_or(folder, |step| step.to_string());
    let mut tracker = OutputFile::literal(Tracker::STEP_FILE, tracker).marker();
    tracker.job_flags = job_flags;
    output.files.push(tracker);
    Ok(output)
}

/// Megatron's loader passes over names that it does not know, so they are checked here.
fn prepare_names(checkpoint: &mut Checkpoint, args: &Args) -> Result<()> {
    stacked::unstack(checkpoint)?;
    if is_torch_dist(&checkpoint.extras) {
        // `torch_dist` has Transformer Engine's names for every model, also before experts, where no model does.
        let is_local = args
            .text("transformer_impl")
            .is_some_and(|it| it == "local");
        let routers = checkpoint
            .entries
            .iter()
            .filter_map(|entry| entry.name.strip_suffix(".mlp.router.weight"));
        let with_experts: HashSet<String> = routers.map(str::to_owned).collect();
        edit::rename_with(checkpoint, |name| {
            let (local, (layer, leaf)) = ENGINE_NORMS
                .iter()
                .find_map(|(it, engine)| Some((it, name.split_once(engine)?)))?;
            (is_local || (local.contains("mlp") && with_experts.contains(layer)))
                .then(|| format!("{layer}{local}{leaf}"))
        });
    }
    if !checkpoint
        .entries
        .iter()
        .any(|entry| Numbered::layer(subject(entry)).is_some())
    {
        return Err(Error::invalid(
            "the tensors do not have Megatron's names, such as decoder.layers.0.mlp.linear_fc1.weight; for a Hugging \
             Face model give --rules hf-to-megatron, or hf-to-megatron-local without Transformer Engine",
        ));
    }
    Ok(())
}

/// Names the experts as the job does, and says whether that is grouped. `None` for a model without experts.
fn arrange_experts(
    params: &mut [Param],
    options: &WriteOptions,
    native: Option<&Native>,
    args: &Args,
) -> Result<Option<bool>> {
    if !params
        .iter()
        .any(|param| Numbered::expert(&param.local).is_some())
    {
        return Ok(None);
    }
    let in_files = native.map(|native| native.has_grouped_experts);
    let are_grouped = experts::are_grouped(options.megatron.moe_grouped_gemm, in_files, args)?;
    experts::arrange(params, are_grouped);
    Ok(Some(are_grouped))
}

/// Without `args` the heads are not known, and it is the job that refuses a size which does not divide them.
fn check_heads(args: &Args, grid: Grid) -> Result<()> {
    let tp = u64::from(grid.tp);
    match args.heads()? {
        Some(heads)
            if heads.queries % tp != 0 || (heads.groups % tp != 0 && tp % heads.groups != 0) =>
        {
            let (queries, groups) = (heads.queries, heads.groups);
            Err(Error::invalid(format!(
                "--tp {tp} does not divide {queries} heads in {groups} query groups"
            )))
        }
        _ => Ok(()),
    }
}

/// Megatron pads the vocabulary to a multiple of `make_vocab_size_divisible_by` * tp: 61 tokens take 64 rows with
/// 8 * 2, and 72 with 8 * 3. Gives the number of rows, if there is an embedding.
fn pad_vocabulary(
    checkpoint: &mut Checkpoint,
    args: &Args,
    grid: Grid,
    options: &WriteOptions,
) -> Result<Option<u64>> {
    let is_by_token = |entry: &Entry| has_token_rows(subject(entry)) && !is_scalar_state(entry);
    let Some(first) = checkpoint.entries.iter().find(|entry| is_by_token(entry)) else {
        return Ok(None);
    };
    edit::check_readable(first)?;
    let rows = first
        .tensor
        .len_of(0)
        .map_err(|error| error.in_tensor(&first.name))?;
    let size = options.vocab_size.unwrap_or(rows);
    let multiple = args
        .count("make_vocab_size_divisible_by")
        .map_or(1, |it| it.saturating_mul(grid.tp.into()));
    let padded = size
        .checked_next_multiple_of(multiple)
        .filter(|&padded| padded > 0 && padded <= rows.saturating_add(PADDING_LIMIT));
    let Some(padded) = padded.filter(|_| size <= rows) else {
        let name = &first.name;
        return Err(Error::invalid(format!(
            "{name} has {rows} rows, not {size} tokens in a multiple of {multiple}"
        )));
    };
    for entry in checkpoint
        .entries
        .iter_mut()
        .filter(|entry| is_by_token(entry))
    {
        entry.tensor =
            with_rows(&entry.tensor, padded).map_err(|error| error.in_tensor(&entry.name))?;
    }
    Ok(Some(padded))
}

fn with_rows(tensor: &Tensor, rows: u64) -> Result<Tensor> {
    let kept = tensor.narrow(0, 0..tensor.len_of(0)?.min(rows))?;
    let mut shape = kept.shape().to_vec();
    shape[0] = rows - shape[0];
    Tensor::concat(vec![kept, Tensor::zeros(tensor.dtype(), shape)?], 0)
}

/// Megatron Core's is flat. A legacy model's is nested, down to the modules that load their own parts.
fn state_dict(tensors: Vec<(String, Value)>) -> Value {
    if !tensors
        .iter()
        .any(|(name, _)| name.starts_with("language_model."))
    {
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
