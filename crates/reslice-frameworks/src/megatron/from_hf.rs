//! The presets `hf-to-megatron` and `hf-to-megatron-local`.

use std::collections::{HashMap, HashSet};

use reslice_core::{
    Allow, Checkpoint, DType, Entry, Error, Notes, Remainder, Result, Setting, Tensor, Value,
    message,
};
use reslice_plan::edit::{self, is_scalar_state, subject};
use reslice_plan::rules::Rules;

use super::NAME;
use super::args::{Args, Heads};
use super::names::{EMBEDDING, ENGINE_NORMS, Numbered, OUTPUT};
use super::to_hf::{IN_LAYERS, OUTSIDE_LAYERS};
use crate::PresetOptions;
use crate::common::tensor_parallel::config::{Config, belongs_to_model, no_name};

const PRESET: &str = "hf-to-megatron";
/// Others, such as Gemma, have the same names and compute something else.
const MODEL_TYPES: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"];
const LAYER_LIMIT: u64 = 1 << 16;

pub(super) fn with_engine_names(
    checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    apply(checkpoint, true, options, notes)
}

pub(super) fn with_local_names(
    checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    apply(checkpoint, false, options, notes)
}

fn apply(
    mut checkpoint: Checkpoint,
    has_engine: bool,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    let config = Config::find("config.json", &checkpoint, options)?.ok_or_else(|| {
        Error::invalid(message!(
            "{PRESET} needs the model's config.json; give its folder with {}",
            Setting::Assets
        ))
    })?;
    let model_type = config
        .get("model_type")
        .and_then(|it| it.as_str())
        .unwrap_or_default();
    if !MODEL_TYPES.contains(&model_type) || config.get("hidden_act").is_some_and(|it| it != "silu")
    {
        let known = MODEL_TYPES.join(", ");
        return Err(Error::unsupported(format!(
            "{}: {PRESET} knows only {known}, with silu",
            config.file
        )));
    }
    let [queries, groups, size] = config.heads()?;
    let heads = Heads::new(queries, groups, size).map_err(|error| error.within(&config.file))?;
    check_rows(&checkpoint, heads, &config)?;
    let args = args(&config, heads, has_engine, &checkpoint, notes)?;

    edit::apply_rules(&mut checkpoint, &fusing(heads)?, &Notes::default())?;
    let has_experts = args.is_on("num_experts");
    let rename = |name: &str| {
        megatron_name(name).map(|it| {
            if has_engine {
                engine_name(it, has_experts)
            } else {
                it
            }
        })
    };
    let mut names = checkpoint
        .entries
        .iter()
        .filter(|entry| belongs_to_model(entry))
        .map(subject);
    if let Some(name) = names.find(|name| megatron_name(name).is_none()) {
        return Err(no_name(PRESET, name));
    }
    edit::rename_with(&mut checkpoint, rename);
    if args.is_on("add_bias_linear") {
        add_absent_biases(&mut checkpoint)?;
    }
    if args.is_tied() {
        fold_tied_head(&mut checkpoint, &config)?;
    }
    // The model is no longer the one that an earlier Megatron job described.
    if checkpoint.extras.training.remainder.of(NAME).is_some() {
        checkpoint.extras.training.remainder = Remainder::default();
    }
    checkpoint.extras.entries.retain(|(key, _)| key != "args");
    checkpoint.extras.entries.push(("args".into(), args.0));
    Ok(checkpoint)
}

fn check_rows(checkpoint: &Checkpoint, heads: Heads, config: &Config) -> Result<()> {
    for entry in checkpoint
        .entries
        .iter()
        .filter(|entry| !is_scalar_state(entry))
    {
        let count = match subject(entry).rsplit('.').nth(1) {
            Some("q_proj") => heads.queries,
            Some("k_proj" | "v_proj") => heads.groups,
            _ => continue,
        };
        if entry.tensor.shape().first() != Some(&(count * heads.size)) {
            let name = &entry.name;
            let file = &config.file;
            let size = heads.size;
            return Err(Error::mismatch(format!(
                "{name} is {}, but {file} has {count} heads of {size}",
                entry.tensor
            )));
        }
    }
    Ok(())
}

fn fusing(heads: Heads) -> Result<Rules> {
    let text = format!(
        "[[drop]]
         name = '*.rotary_emb.inv_freq'
         [[fuse]]
         from = ['*.q_proj.*', '*.k_proj.*', '*.v_proj.*']
         to = '*.linear_qkv.*'
         dim = 0
         groups = {}
         [[fuse]]
         from = ['*.gate_proj.*', '*.up_proj.*']
         to = '*.linear_fc1.*'
         dim = 0
         [[fuse]]
         from = ['*.w1.*', '*.w3.*']
         to = '*.linear_fc1.*'
         dim = 0",
        heads.groups
    );
    Rules::parse(&text, PRESET)
}

fn megatron_name(name: &str) -> Option<String> {
    let (module, leaf) = name
        .rsplit_once('.')
        .filter(|(_, leaf)| matches!(*leaf, "weight" | "bias"))?;
    let look_up = |table: &[(&'static str, &str)], module: &str| {
        table.iter().find(|it| it.1 == module).map(|it| it.0)
    };
    let Some(layer) =
        Numbered::after("model.layers.", module).filter(|layer| layer.before == "model.layers.")
    else {
        return Some(format!("{}.{leaf}", look_up(&OUTSIDE_LAYERS, module)?));
    };
    let module = match Numbered::after(".experts.", layer.rest) {
        Some(Numbered {
            number,
            rest: "linear_fc1",
            ..
        }) => format!("mlp.experts.local_experts.{number}.linear_fc1"),
        Some(Numbered {
            number,
            rest: "down_proj" | "w2",
            ..
        }) => {
            format!("mlp.experts.local_experts.{number}.linear_fc2")
        }
        _ if matches!(layer.rest, "mlp.gate" | "block_sparse_moe.gate") => "mlp.router".into(),
        _ => look_up(&IN_LAYERS, layer.rest)?.into(),
    };
    Some(format!("decoder.layers.{}.{module}.{leaf}", layer.number))
}

/// Transformer Engine keeps a norm inside the linear layer that follows it, but not before experts.
fn engine_name(name: String, has_experts: bool) -> String {
    let norms = &ENGINE_NORMS[..if has_experts { 1 } else { 2 }];
    norms
        .iter()
        .fold(name, |name, (local, engine)| name.replace(local, engine))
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

/// A tied model has one tensor where a `.bin` file has two names.
fn fold_tied_head(checkpoint: &mut Checkpoint, config: &Config) -> Result<()> {
    let Some(head) = checkpoint.get(OUTPUT).map(|entry| entry.tensor.clone()) else {
        return Ok(());
    };
    let Some(embedding) = checkpoint
        .entries
        .iter_mut()
        .find(|entry| entry.name == EMBEDDING)
    else {
        return Ok(());
    };
    if !embedding.tensor.same(&head) {
        let complaint = format!(
            "lm_head.weight differs from the embedding, although {} ties them",
            config.file
        );
        embedding.tensor = Tensor::matching(vec![embedding.tensor.clone(), head], complaint)?;
    }
    checkpoint.entries.retain(|entry| subject(entry) != OUTPUT);
    let successors = HashMap::from([(OUTPUT.to_owned(), Vec::new())]);
    checkpoint.extras.training.follow(&successors);
    Ok(())
}

fn args(
    config: &Config,
    heads: Heads,
    has_engine: bool,
    checkpoint: &Checkpoint,
    notes: &Notes,
) -> Result<Args> {
    let has = |end: &str| {
        checkpoint
            .entries
            .iter()
            .any(|entry| entry.name.ends_with(end))
    };
    let dtype = checkpoint
        .entries
        .first()
        .map_or(DType::F32, |entry| entry.tensor.dtype());
    let epsilon = config.get("rms_norm_eps").and_then(|it| it.as_f64());
    let mut args = Args::new(vec![
        ("num_layers", config.required("num_hidden_layers")?.into()),
        ("hidden_size", config.required("hidden_size")?.into()),
        (
            "ffn_hidden_size",
            config.required("intermediate_size")?.into(),
        ),
        ("num_attention_heads", heads.queries.into()),
        (
            "group_query_attention",
            (heads.groups != heads.queries).into(),
        ),
        ("num_query_groups", heads.groups.into()),
        ("kv_channels", heads.size.into()),
        (
            "max_position_embeddings",
            config.count("max_position_embeddings").into(),
        ),
        ("position_embedding_type", "rope".into()),
        ("add_position_embedding", true.into()),
        ("rotary_percent", 1.0.into()),
        ("normalization", "RMSNorm".into()),
        ("norm_epsilon", epsilon.into()),
        ("layernorm_epsilon", epsilon.into()),
        ("swiglu", true.into()),
        (
            "add_bias_linear",
            (has("o_proj.bias") || has("down_proj.bias")).into(),
        ),
        ("add_qkv_bias", has("q_proj.bias").into()),
        ("qk_layernorm", has("q_norm.weight").into()),
        (
            "untie_embeddings_and_output_weights",
            (!config.is_on("tie_word_embeddings")).into(),
        ),
        ("vocab_size", config.count("vocab_size").into()),
        ("make_vocab_size_divisible_by", 128.into()),
        (
            "transformer_impl",
            if has_engine {
                "transformer_engine"
            } else {
                "local"
            }
            .into(),
        ),
    ]);
    args.set_dtype(dtype);
    if let Some(experts) = config
        .count("num_local_experts")
        .or(config.count("num_experts"))
    {
        let is_mixtral = config.get("model_type").is_some_and(|it| it == "mixtral");
        let has_dense = config
            .get("mlp_only_layers")
            .and_then(|it| it.as_array())
            .is_some_and(|it| !it.is_empty());
        if has_dense
            || config
                .count("decoder_sparse_step")
                .is_some_and(|step| step > 1)
        {
            return Err(Error::unsupported(format!(
                "{}: {PRESET} needs experts in every layer",
                config.file
            )));
        }
        args.set("num_experts", experts);
        args.set("moe_router_topk", config.required("num_experts_per_tok")?);
        args.set(
            "moe_ffn_hidden_size",
            config
                .count("moe_intermediate_size")
                .or(config.count("intermediate_size")),
        );
        args.set(
            "moe_router_pre_softmax",
            !is_mixtral && !config.is_on("norm_topk_prob"),
        );
    }
    set_positions(&mut args, config, notes)?;
    set_window(&mut args, config)?;
    Ok(args)
}

/// transformers 5 has `rope_parameters`, where 4 has `rope_theta` and `rope_scaling`.
fn set_positions(args: &mut Args, config: &Config, notes: &Notes) -> Result<()> {
    let rope = config.get("rope_scaling").or(config.get("rope_parameters"));
    let number = |key: &str| rope?.get(key)?.as_f64();
    let is_mixtral = config.get("model_type").is_some_and(|it| it == "mixtral");
    let base = number("rope_theta").or(config.get("rope_theta").and_then(|it| it.as_f64()));
    let base = base.unwrap_or(if is_mixtral { 1e6 } else { 1e4 });
    args.set(
        "rotary_base",
        if base.fract() == 0.0 {
            Value::from(base as i64)
        } else {
            base.into()
        },
    );
    let fixed = [
        "low_freq_factor",
        "high_freq_factor",
        "original_max_position_embeddings",
    ]
    .map(number);
    match rope.and_then(|rope| rope.get("rope_type").or(rope.get("type"))?.as_str()) {
        None | Some("default") => {}
        Some("linear") => args.set("rotary_seq_len_interpolation_factor", number("factor")),
        Some("llama3") if fixed == [Some(1.0), Some(4.0), Some(8192.0)] => {
            args.set("use_rope_scaling", true);
            args.set("rope_scaling_factor", number("factor"));
        }
        Some(other) => {
            let why = format!(
                "Megatron's flags cannot express its {other} rope scaling, so the job would run without"
            );
            notes.refuse(
                Allow::Missing,
                Error::unsupported(format!("{}: {why}", config.file)),
            )?;
            args.set("rope_type", other);
        }
    }
    Ok(())
}

/// Qwen2 and Qwen3 slide only in some layers (`configuration_qwen2.py` in transformers 5). Megatron takes a list with
/// 1 for each of those.
fn set_window(args: &mut Args, config: &Config) -> Result<()> {
    const DEFAULT_FULL_LAYERS: u64 = 28;
    let model_type = config
        .get("model_type")
        .and_then(|it| it.as_str())
        .unwrap_or_default();
    let is_used = !model_type.starts_with("qwen") || config.is_on("use_sliding_window");
    if !is_used {
        return Ok(());
    }
    let Some(window) = config.count("sliding_window") else {
        return Ok(());
    };
    if matches!(model_type, "qwen2" | "qwen3") {
        let layers = config.required("num_hidden_layers")?;
        if layers > LAYER_LIMIT {
            return Err(Error::limit(format!(
                "{}: a model may have up to {LAYER_LIMIT} layers",
                config.file
            )));
        }
        let full_layers = config
            .get("max_window_layers")
            .and_then(|it| it.as_u64())
            .unwrap_or(DEFAULT_FULL_LAYERS);
        let slides = |layer: u64| match config.get("layer_types") {
            Some(types) => types[layer as usize] == "sliding_attention",
            None => layer >= full_layers,
        };
        if !(0..layers).any(slides) {
            return Ok(());
        }
        args.set(
            "window_attn_skip_freq",
            Value::list((0..layers).map(|layer| Value::from(u64::from(slides(layer))))),
        );
    }
    args.set("window_size", Value::tuple([(window - 1).into(), 0.into()]));
    Ok(())
}
