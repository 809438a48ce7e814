//! The presets `megatron-to-hf`, `hf-to-megatron` and `hf-to-megatron-local`.
//!
//! The steps are in the model files. This picks the file, and holds Megatron's `args` against the model's config.

use std::collections::HashSet;

use reslice_conventions::megatron::ARGS;
use reslice_core::{
    Checkpoint, DType, Entry, Error, Notes, Remainder, Result, Setting, Tensor, Value, message,
};
use reslice_models::Architecture;
use reslice_plan::edit::{leave_out, subject};
use serde_json::{Value as Json, json};

use super::args::{Args, Heads};
use super::cuts::Cuts;
use super::names::Numbered;
use super::{NAME, config, core_names};
use crate::common::model::{self, Model};
use crate::common::tensor_parallel::config::{Config, derive_if_absent};
use crate::{Preset, PresetOptions};

const TO_HF: &str = "megatron-to-hf";
/// The preset that gives Transformer Engine's names.
pub(super) const FROM_HF: &str = "hf-to-megatron";
/// What the model files call Megatron's form.
const FORM: &str = "megatron";

pub(super) const PRESETS: &[Preset] = &[
    Preset {
        name: TO_HF,
        implied_by_hf: is_implied,
        apply: to_hf,
    },
    Preset {
        name: FROM_HF,
        implied_by_hf: |_| false,
        apply: with_engine_names,
    },
    Preset {
        name: "hf-to-megatron-local",
        implied_by_hf: |_| false,
        apply: with_local_names,
    },
];

/// Switches that change what the same values mean, each under all its names.
pub(super) const MEANINGS: [&[&str]; 3] = [
    &["rotary_interleaved"],
    &["attention_output_gate"],
    &["layernorm_zero_centered_gamma", "apply_layernorm_1p"],
];

fn is_implied(checkpoint: &Checkpoint) -> bool {
    let extras = &checkpoint.extras;
    let is_megatrons = extras.training.remainder.of(NAME).is_some()
        || Args::of(extras)
            .count("tensor_model_parallel_size")
            .is_some();
    is_megatrons && core_names::has_megatron_names(checkpoint)
}

pub(super) fn to_hf(
    mut checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    reslice_conventions::mindformers::refuse_fused_mlp(&checkpoint)?;
    let args = Args::of(&checkpoint.extras);
    let present = Config::find("config.json", &checkpoint, options)?;
    core_names::to_core(&mut checkpoint)?;
    check_gates(&checkpoint, &args)?;

    let import = |checkpoint: &mut Checkpoint, file: &Architecture, config: &Json| {
        check_agreement(
            &args,
            &args_of(file, config, &Checkpoint::default(), |_| Ok(()))?,
            present.as_ref(),
        )?;
        file.import(checkpoint, FORM, config, notes)
    };
    match model::described(present.as_ref(), options, FORM)? {
        Some(Model { file, config }) => {
            import(&mut checkpoint, file, &config.json)?;
            drop_idle_biases(&mut checkpoint, file, &config.json)?;
        }
        None => {
            let sketch = sketch(&args, present.as_ref(), &checkpoint)?;
            let file = model::file_for(&sketch, options)?;
            import(&mut checkpoint, file, &sketch).map_err(with_advice)?;
        }
    }
    derive_if_absent(
        &mut checkpoint,
        present.as_ref(),
        |checkpoint| config::derive(&args, checkpoint),
        notes,
    );
    Ok(checkpoint)
}

fn with_advice(error: Error) -> Error {
    error.within(message!(
        "{TO_HF} takes this for a model like Llama; for another, give {} a folder with its config.json", Setting::Assets
    ))
}

/// As much of a config as the names and the order of rows depend on, for a save that has none of a known type.
///
/// Experts take Qwen3-MoE's names if there are q and k norms, and else Mixtral's.
fn sketch(args: &Args, present: Option<&Config>, checkpoint: &Checkpoint) -> Result<Json> {
    let has = |part: &str| {
        checkpoint
            .entries
            .iter()
            .any(|entry| subject(entry).contains(part))
    };
    let has_experts = has(".local_experts.") || has(".router.");
    let has_head_norms = args.is_on("qk_layernorm") || has(".q_layernorm.");
    let model_type = match (has_experts, has_head_norms) {
        (false, _) => "llama",
        (true, false) => "mixtral",
        (true, true) => "qwen3_moe",
    };
    let layers = checkpoint
        .entries
        .iter()
        .filter_map(|entry| Numbered::layer(subject(entry)));
    let mut sketch = json!({
        "model_type": model_type,
        "num_hidden_layers": layers.map(|layer| layer.number + 1).max(),
        "num_experts": args.count("num_experts"),
    });
    let heads = match present.filter(|config| config.get("num_attention_heads").is_some()) {
        Some(config) => {
            let [queries, groups, size] = config.heads()?;
            Some(Heads::new(queries, groups, size).map_err(|error| error.within(&config.file))?)
        }
        None => args.heads()?,
    };
    if let Some(heads) = heads {
        sketch["num_attention_heads"] = heads.queries.into();
        sketch["num_key_value_heads"] = heads.groups.into();
        sketch["head_dim"] = heads.size.into();
    } else if has(".linear_qkv.") {
        return Err(Error::invalid(message!(
            "{TO_HF} needs the head counts to unfuse linear_qkv, and the source has no `args`; give {} a folder with \
             the model's config.json",
            Setting::Assets
        )));
    }
    Ok(sketch)
}

/// Every known language model has a gate in each feed-forward block.
fn check_gates(checkpoint: &Checkpoint, args: &Args) -> Result<()> {
    let cuts = Cuts::of_model(&checkpoint.entries, args, 1);
    let by_default = args.is_gated() || !args.is_known();
    let mut names = checkpoint.entries.iter().map(subject);
    let lacks_gate = |name: &&str| {
        let block = name.split_once(".linear_fc1.").map(|(block, _)| block);
        let block = block.filter(|block| !block.starts_with("vision_model."));
        block.is_some_and(|block| !cuts.shows_gate(block).unwrap_or(by_default))
    };
    match names.find(lacks_gate) {
        Some(name) => Err(Error::unsupported(message!(
            "{TO_HF} has no name for {name}, which has no gate; leave it out with {}, or write a rules file",
            Setting::Exclude
        ))),
        None => Ok(()),
    }
}

/// Refuses a save whose `args` give its values another meaning than those that the config calls for.
fn check_agreement(saved: &Args, expected: &Args, config: Option<&Config>) -> Result<()> {
    if !saved.is_known() {
        return Ok(());
    }
    for names in MEANINGS {
        let setting_of = |args: &Args| names.iter().find(|name| args.is_on(name));
        let fault = match (setting_of(saved), setting_of(expected)) {
            (Some(name), None) => format!("with {name}"),
            (None, Some(name)) => format!("of this type without {name}"),
            _ => continue,
        };
        return Err(Error::unsupported(format!(
            "{TO_HF} cannot convert a model {fault}: its values would mean something else to Hugging Face"
        )));
    }
    // Latent attention has heads of other sizes, which the shapes show.
    if expected.is_on("multi_latent_attention") {
        return Ok(());
    }
    match (saved.heads()?, expected.heads()?, config) {
        (Some(ours), Some(theirs), Some(config)) if ours != theirs => {
            Err(Error::mismatch(format!(
                "{} is another model's: it has {} heads of size {} in {} groups, but the save {} of size {} in {}",
                config.file,
                theirs.queries,
                theirs.size,
                theirs.groups,
                ours.queries,
                ours.size,
                ours.groups
            )))
        }
        _ => Ok(()),
    }
}

fn with_engine_names(
    checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    let mut checkpoint = from_hf(checkpoint, "transformer_engine", options, notes)?;
    core_names::to_engine(&mut checkpoint);
    Ok(checkpoint)
}

fn with_local_names(
    checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    from_hf(checkpoint, "local", options, notes)
}

/// Gives `checkpoint` Megatron Core's names, and the `args` of a job with this `transformer_impl`.
fn from_hf(
    mut checkpoint: Checkpoint,
    transformer_impl: &str,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    let config = model::required_config(FROM_HF, &checkpoint, options)?;
    let model = Model::for_export(&config, options, FORM)?;
    model.publish(&mut checkpoint, options, notes)?;
    let is_tied = model.fold_tied_head(&mut checkpoint)?;

    let mut args = args_of(model.file, &config.json, &checkpoint, |fault| {
        Err(fault.within(&config.file))
    })?;
    args.set("untie_embeddings_and_output_weights", !is_tied);
    args.set("transformer_impl", transformer_impl);
    let first = checkpoint.entries.first();
    args.set_dtype(first.map_or(DType::F32, |entry| entry.tensor.dtype()));

    model
        .file
        .export(&mut checkpoint, FORM, &config.json, notes)?;
    if args.is_on("add_bias_linear") {
        add_absent_biases(&mut checkpoint)?;
    }
    // The model is no longer the one that an earlier Megatron job described.
    if checkpoint.extras.training.remainder.of(NAME).is_some() {
        checkpoint.extras.training.remainder = Remainder::default();
    }
    checkpoint.extras.entries.retain(|(key, _)| key != ARGS);
    checkpoint.extras.entries.push((ARGS.into(), args.0));
    Ok(checkpoint)
}

/// The `args` that `file` gives for `config`. `on_gap` gets the fault of each one that it cannot give.
fn args_of(
    file: &Architecture,
    config: &Json,
    published: &Checkpoint,
    on_gap: impl Fn(Error) -> Result<()>,
) -> Result<Args> {
    let mut args = Args::new(Vec::new());
    for (name, setting) in file.settings(FORM, config, published)? {
        match setting {
            // Megatron's parser makes this one a tuple.
            Ok(Json::Array(items)) if name == "window_size" => {
                args.set(&name, Value::tuple(items.iter().map(python_value)))
            }
            Ok(value) => args.set(&name, python_value(&value)),
            Err(fault) => on_gap(fault)?,
        }
    }
    Ok(args)
}

fn python_value(json: &Json) -> Value {
    match json {
        Json::Bool(is_on) => (*is_on).into(),
        Json::Number(number) => number.as_i64().map_or(number.as_f64().into(), Value::from),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::list(items.iter().map(python_value)),
        Json::Null | Json::Object(_) => Value::none(),
    }
}

/// `--add-bias-linear` is one switch for attention, the MLP and the router. Zeros leave the model as it is.
fn add_absent_biases(checkpoint: &mut Checkpoint) -> Result<()> {
    const MODULES: [&str; 5] = [
        ".linear_qkv",
        ".linear_proj",
        ".linear_fc1",
        ".linear_fc2",
        ".router",
    ];
    let present: HashSet<String> = checkpoint
        .entries
        .iter()
        .map(|entry| entry.name.clone())
        .collect();
    for entry in std::mem::take(&mut checkpoint.entries) {
        let module = entry
            .name
            .strip_suffix(".weight")
            .filter(|module| MODULES.iter().any(|it| module.ends_with(it)));
        let absent = module
            .map(|module| format!("{module}.bias"))
            .filter(|name| !present.contains(name));
        let mut bias = None;
        if let Some(name) = absent
            && entry.role.is_model()
        {
            let zeros = Tensor::zeros(entry.tensor.dtype(), vec![entry.tensor.len_of(0)?])?;
            bias = Some(Entry::new(name, zeros, entry.role.clone()));
        }
        checkpoint.entries.push(entry);
        checkpoint.entries.extend(bias);
    }
    Ok(())
}

/// The way back of [`add_absent_biases`]: leaves out the biases that the config lacks, if they are still zeros.
fn drop_idle_biases(published: &mut Checkpoint, file: &Architecture, config: &Json) -> Result<()> {
    let misfits = file.misfits(published, config)?.unwrap_or_default();
    let extra: HashSet<String> = misfits.extra.into_iter().collect();
    let mut idle = HashSet::new();
    for entry in &published.entries {
        let is_extra_bias = entry.name.ends_with(".bias")
            && entry.tensor.ndim() == 1
            && extra.contains(&entry.name);
        if is_extra_bias
            && reslice_exec::read(&entry.tensor)?
                .iter()
                .all(|byte| *byte == 0)
        {
            idle.insert(entry.name.clone());
        }
    }
    leave_out(published, |name| idle.contains(name));
    Ok(())
}
