//! Describing an iteration's files for a layout.

use std::collections::{BTreeMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Notes, Output, OutputFile, Result, Tensor, Value};
use reslice_discovery::Tracker;
use reslice_layout::cut::Cut;
use reslice_plan::edit::{self, has_token_rows, is_scalar_state, subject};
use reslice_torch_zip::describe;

use super::args::Args;
use super::files::{MODEL_FILE, Place};
use super::names::{EMBEDDING, ENGINE_NORMS, Gates, LEGACY_EMBEDDING, LEGACY_HEAD, Numbered, OUTPUT};
use super::{NAME, Native, by_weight_decay, stacked};
use crate::dcp::is_torch_dist;
use crate::tensor_parallel::{self as common, Grid, Param};
use crate::{WriteOptions, Writer};

/// The most rows that padding may add to a vocabulary.
const PADDING_LIMIT: u64 = 1 << 16;

pub(super) const WRITER: Writer = Writer { pads_vocabulary: true, ..common::writer(NAME, convert, reshard) };

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    write(checkpoint.clone(), Grid::ONE, options, notes)
}

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let source = checkpoint.extras.native::<Native>().map(|native| native.grid);
    write(checkpoint.clone(), Grid::asked(options, source, NAME)?, options, notes)
}

fn write(mut checkpoint: Checkpoint, grid: Grid, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let mut args = Args::of(&checkpoint.extras);
    prepare_names(&mut checkpoint, &args)?;
    check_heads(&args, grid, notes)?;
    if args.is_known() && !args.is_tied() && !checkpoint.entries.iter().any(|entry| entry.name.ends_with(OUTPUT)) {
        notes.warn(format!("the embeddings are not tied, but there is no {OUTPUT}; Megatron would load it untrained"));
    }
    // `--dtype` may have cast the weights since the arguments were made.
    if let Some(matrix) = checkpoint.entries.iter().find(|entry| entry.role.is_model() && entry.tensor.ndim() == 2)
        && options.has_edits
        && args.is_known()
    {
        args.set_dtype(matrix.tensor.dtype());
    }
    pad_vocabulary(&mut checkpoint, &mut args, grid, options, notes)?;
    let (extras, native) = (&checkpoint.extras, checkpoint.extras.native::<Native>());
    let gates = Gates::new(&checkpoint.entries, str::to_owned, args.is_gated());
    // A tensor that was read from several ranks without a cut is known to be a copy.
    let may_copy = grid.tp == 1 || native.is_some_and(|native| native.grid.tp > 1);
    let cut_of = |name: &str, tensor: &Tensor| {
        let cut = options.rules.cut_for_writing(name, tensor.ndim(), grid.tp)?.or_else(|| gates.cut(name, grid.tp));
        cut.or(may_copy.then(|| Cut::whole(grid.tp))).ok_or_else(|| common::unknown_cut(name))
    };
    let params = common::params(&checkpoint, options, notes, cut_of)?;
    let optimizer = native.and_then(|native| native.optimizer.as_ref());
    common::check_state_has_a_place(&params, optimizer, options, notes)?;
    let stages = stages(params, grid, &args)?;

    // Megatron takes `release` for weights to start from, and loads no optimizer from it.
    let is_resumable = native.map_or(is_torch_dist(extras), |native| !native.is_release);
    let step = extras.step.filter(|&step| is_resumable && step > 0);
    if step.is_some() {
        let flags = if optimizer.is_some() { "--no-load-rng" } else { "--no-load-rng --no-load-optim" };
        notes.warn(format!("random states belong to the old ranks and are not carried; resume with {flags}"));
    }
    set_layout(&mut args, grid, optimizer.is_some(), notes);
    let mut shared: Vec<(String, Value)> = args.is_known().then(|| ("args".into(), args.0)).into_iter().collect();
    let iteration = extras.step.filter(|_| native.is_some()).or(step).unwrap_or(0);
    shared.extend([("checkpoint_version".into(), 3.0.into()), ("iteration".into(), iteration.into())]);
    let is_written = |key: &str| matches!(key, "args" | "checkpoint_version" | "iteration" | "param_groups");
    shared.extend(extras.entries.iter().filter(|(key, _)| native.is_some() && !is_written(key)).cloned());

    let folder = step.map_or("release".into(), |step| format!("iter_{step:07}"));
    let mut output = Output::default();
    for (column, stage) in grid.places() {
        let (params, mut root) = (&stages[stage as usize], shared.clone());
        root.push(("model".into(), state_dict(common::model_of_rank(params, column)?)));
        if let Some(optimizer) = optimizer {
            root.push(("optimizer".into(), optimizer.of_rank(params, column, by_weight_decay)?));
        }
        let path = format!("{folder}/{}/{MODEL_FILE}", Place { column, stage, expert: 0 }.folder(grid, 1));
        output.files.push(OutputFile::new(path, describe(&Value::dict(root))?).of_rank(grid.rank(column, stage)));
    }
    let tracker = step.map_or(folder, |step| step.to_string());
    output.files.push(OutputFile::literal(Tracker::STEP_FILE, tracker).marker());
    Ok(output)
}

/// Megatron's loader passes over names that it does not know, so they are checked here.
fn prepare_names(checkpoint: &mut Checkpoint, args: &Args) -> Result<()> {
    stacked::unstack(checkpoint)?;
    if is_torch_dist(&checkpoint.extras) {
        // `torch_dist` has Transformer Engine's names for every model, also before experts, where no model does.
        let is_local = args.text("transformer_impl").is_some_and(|it| it == "local");
        let routers = checkpoint.entries.iter().filter_map(|entry| entry.name.strip_suffix(".mlp.router.weight"));
        let with_experts: HashSet<String> = routers.map(str::to_owned).collect();
        edit::rename_with(checkpoint, |name| {
            let (local, (layer, leaf)) =
                ENGINE_NORMS.iter().find_map(|(it, engine)| Some((it, name.split_once(engine)?)))?;
            (is_local || (local.contains("mlp") && with_experts.contains(layer)))
                .then(|| format!("{layer}{local}{leaf}"))
        });
    }
    if !checkpoint.entries.iter().any(|entry| Numbered::layer(subject(entry)).is_some()) {
        return Err(Error::Invalid(
            "the tensors do not have Megatron's names, such as decoder.layers.0.mlp.linear_fc1.weight; for a Hugging \
             Face model give --rules hf-to-megatron, or hf-to-megatron-local without Transformer Engine"
                .into(),
        ));
    }
    Ok(())
}

fn check_heads(args: &Args, grid: Grid, notes: &Notes) -> Result<()> {
    let tp = u64::from(grid.tp);
    match args.heads()? {
        Some(heads) if heads.queries % tp != 0 || (heads.groups % tp != 0 && tp % heads.groups != 0) => {
            let (queries, groups) = (heads.queries, heads.groups);
            return Err(Error::Invalid(format!("--tp {tp} does not divide {queries} heads in {groups} query groups")));
        }
        Some(_) => {}
        None => notes.warn("the source has no Megatron `args`, so heads are not checked, nor the vocabulary padded"),
    }
    Ok(())
}

/// Megatron pads the vocabulary to a multiple of `make_vocab_size_divisible_by` * tp: 61 tokens take 64 rows with
/// 8 * 2, and 72 with 8 * 3.
fn pad_vocabulary(
    checkpoint: &mut Checkpoint,
    args: &mut Args,
    grid: Grid,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<()> {
    let is_by_token = |entry: &Entry| has_token_rows(subject(entry)) && !is_scalar_state(entry);
    let Some(first) = checkpoint.entries.iter().find(|entry| is_by_token(entry)) else { return Ok(()) };
    edit::check_readable(first)?;
    let rows = first.tensor.len_of(0).map_err(|error| error.in_tensor(&first.name))?;
    let size = options.vocab_size.unwrap_or(rows);
    let multiple = args.count("make_vocab_size_divisible_by").map_or(1, |it| it.saturating_mul(grid.tp.into()));
    let padded = size
        .checked_next_multiple_of(multiple)
        .filter(|&padded| padded > 0 && padded <= rows.saturating_add(PADDING_LIMIT));
    let Some(padded) = padded.filter(|_| size <= rows) else {
        let name = &first.name;
        return Err(Error::Invalid(format!("{name} has {rows} rows, not {size} tokens in a multiple of {multiple}")));
    };
    let old_tp = args.count("tensor_model_parallel_size");
    if options.vocab_size.is_none() && old_tp.is_some_and(|old| old != u64::from(grid.tp)) {
        notes.warn(format!(
            "the vocabulary gets {padded} rows, worked out from its {rows} padded ones; a job with tp {} pads the true \
             number of tokens, which may give fewer, so give that with --vocab-size",
            grid.tp
        ));
    }
    for entry in checkpoint.entries.iter_mut().filter(|entry| is_by_token(entry)) {
        entry.tensor = with_rows(&entry.tensor, padded).map_err(|error| error.in_tensor(&entry.name))?;
    }
    if args.is_known() {
        args.set("padded_vocab_size", padded);
    }
    Ok(())
}

fn with_rows(tensor: &Tensor, rows: u64) -> Result<Tensor> {
    let kept = tensor.narrow(0, 0..tensor.len_of(0)?.min(rows))?;
    let mut shape = kept.shape().to_vec();
    shape[0] = rows - shape[0];
    Tensor::concat(vec![kept, Tensor::zeros(tensor.dtype(), shape)?], 0)
}

/// Embeddings go to the first stage, layers in equal runs, and all else to the last.
fn stages(params: Vec<Param>, grid: Grid, args: &Args) -> Result<Vec<Vec<Param>>> {
    let layers: Vec<_> = params.iter().filter_map(|param| Numbered::layer(&param.local)).collect();
    let (count, pp) = (layers.iter().map(|layer| layer.number + 1).max().unwrap_or(0), u64::from(grid.pp));
    let is_one_stack = layers.iter().all(|layer| layer.before == layers[0].before);
    if let Some(expected) = args.layer_count().filter(|&expected| is_one_stack && expected != count) {
        return Err(Error::Mismatch(format!("there are tensors for {count} layers, but num_layers is {expected}")));
    }
    let numbers: HashSet<u64> = layers.iter().map(|layer| layer.number).collect();
    if let Some(absent) = (0..count).find(|number| !numbers.contains(number)) {
        return Err(Error::Mismatch(format!("layer {absent} has no tensors, and Megatron would load it untrained")));
    }
    if pp > 1 && !is_one_stack {
        return Err(Error::Unsupported("a model with several stacks of layers can only be written with --pp 1".into()));
    }
    if count == 0 || count % pp != 0 {
        return Err(Error::Invalid(format!("--pp {pp} does not divide {count} layers into equal stages")));
    }
    let has_output = params.iter().any(|param| param.local.ends_with(OUTPUT));
    let (mut stages, last) = (vec![Vec::new(); pp as usize], pp as usize - 1);
    let mut tied_copy = None;
    for param in params {
        let (stage, local) = match Numbered::layer(&param.local) {
            Some(layer) => ((layer.number / (count / pp)) as usize, layer.with(layer.number % (count / pp))),
            None if param.local.split('.').any(|part| part == "embedding") => (0, param.local.clone()),
            None => (last, param.local.clone()),
        };
        let head = [(EMBEDDING, OUTPUT), (LEGACY_EMBEDDING, LEGACY_HEAD)].into_iter().find(|(name, _)| *name == local);
        if let Some((_, head)) = head.filter(|_| pp > 1 && !has_output && (args.is_tied() || !args.is_known())) {
            tied_copy = Some(Param { local: head.into(), ..param.clone() });
        }
        stages[stage].push(Param { local, ..param });
    }
    stages[last].extend(tied_copy);
    Ok(stages)
}

fn set_layout(args: &mut Args, grid: Grid, has_optimizer: bool, notes: &Notes) {
    if !args.is_known() {
        return;
    }
    if args.count("expert_model_parallel_size").is_some_and(|size| size > 1) {
        notes.warn("each rank's file holds all experts, so the job must load it with --expert-model-parallel-size 1");
    }
    args.set("tensor_model_parallel_size", grid.tp);
    args.set("pipeline_model_parallel_size", grid.pp);
    args.update("expert_tensor_parallel_size", grid.tp);
    args.update("transformer_pipeline_model_parallel_size", grid.pp);
    args.update("expert_model_parallel_size", 1);
    args.update("ckpt_format", "torch");
    args.update("no_save_rng", true);
    args.update("no_save_optim", !has_optimizer);
    for name in ["use_dist_ckpt", "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"] {
        args.update(name, false);
    }
    for name in [
        "virtual_pipeline_model_parallel_size",
        "num_layers_per_virtual_pipeline_stage",
        "num_virtual_stages_per_pipeline_rank",
        "decoder_first_pipeline_num_layers",
        "decoder_last_pipeline_num_layers",
        "pipeline_model_parallel_layout",
    ] {
        args.update(name, Value::none());
    }
}

/// Megatron Core's is flat. A legacy model's is nested, down to the modules that load their own parts.
fn state_dict(tensors: Vec<(String, Value)>) -> Value {
    if !tensors.iter().any(|(name, _)| name.starts_with("language_model.")) {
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
            Some((head, rest)) => groups.entry(head.to_owned()).or_default().push((rest.to_owned(), tensor)),
            None => leaves.push((name, tensor)),
        }
    }
    let value = |(key, group): (String, Vec<_>)| match deeper {
        [next, deeper @ ..] if *next == key => (key, nested(group, deeper)),
        _ => (key, Value::ordered_dict(group)),
    };
    Value::dict(groups.into_iter().map(value).chain(leaves))
}
