//! Megatron-Bridge's `run_config.yaml`, which its saves have in place of Megatron-LM's `args`.

use std::collections::{BTreeMap, HashMap};

use reslice_core::{Error, Location, Result, Value};
use yaml_rust2::Yaml;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

pub(super) const FILE: &str = "run_config.yaml";
const BYTE_LIMIT: u64 = 4 << 20;
const DEPTH_LIMIT: usize = 64;
/// The longest list that counts as a setting. One may have an item for each layer.
const LIST_LIMIT: usize = 4096;
/// Settings that `args` have under another name.
const RENAMED: [(&str, &str); 6] = [
    ("num_moe_experts", "num_experts"),
    ("layernorm_epsilon", "norm_epsilon"),
    ("seq_length", "max_position_embeddings"),
    ("rope_scaling", "use_rope_scaling"),
    // Llama 3.1's in early releases.
    ("scale_factor", "rope_scaling_factor"),
    ("vocab_size", "padded_vocab_size"),
];

/// The `args` of a Megatron-LM job with the same model, if the file describes one.
pub(super) fn read_args(file: &Location) -> Result<Option<Value>> {
    if file.open()?.len() > BYTE_LIMIT {
        return Err(Error::limit(format!(
            "{file} has more than {BYTE_LIMIT} bytes"
        )));
    }
    let text = file.read_text()?;
    let root = parse(&text).map_err(|why| Error::damaged(file, why))?;
    let model = root.get("model").unwrap_or_default();
    // Newer releases nest the `TransformerConfig`.
    let sections = [model.get("transformer").unwrap_or_default(), model];
    let mut settings = BTreeMap::new();
    for (key, value) in sections.iter().filter_map(Value::entries).flatten() {
        if let Some(key) = key.as_str().filter(|_| !value.is_none()) {
            settings.insert(key.to_owned(), value);
        }
    }
    if !settings.contains_key("tensor_model_parallel_size") {
        return Ok(None);
    }
    translate(&mut settings);
    settings.retain(|key, value| !key.starts_with('_') && is_plain(value));
    let class = Value::new_global("argparse", "Namespace");
    Ok(Some(Value::new_object(class, Value::dict(settings))))
}

/// The reverse of `core_transformer_config_from_args` in megatron-core 0.19's `training/arguments.py`.
fn translate(settings: &mut BTreeMap<String, Value>) {
    for (own, name) in RENAMED {
        if let Some(value) = settings.get(own).cloned() {
            settings.entry(name.into()).or_insert(value);
        }
    }
    let is_on = |name: &str| settings.get(name).and_then(Value::as_bool) == Some(true);
    let count = |name: &str| settings.get(name)?.as_u64();
    let activation = settings
        .get("activation_func")
        .map(|it| it.get("_target_").unwrap_or(it.clone()))
        .unwrap_or_default();
    let activation = activation.as_str().unwrap_or_default().rsplit('.').next();
    let is_gated_by = |name: &str| is_on("gated_linear_unit") && activation == Some(name);
    let switches = [
        ("swiglu", is_gated_by("silu")),
        ("quick_geglu", is_gated_by("quick_gelu")),
        ("group_query_attention", count("num_query_groups").is_some()),
        (
            "untie_embeddings_and_output_weights",
            !is_on("share_embeddings_and_output_weights"),
        ),
        (
            "use_rope_scaling",
            is_on("use_rope_scaling") || settings.contains_key("scale_factor"),
        ),
    ];
    let padded_rows = || {
        let tp = count("tensor_model_parallel_size")?;
        let multiple = count("make_vocab_size_divisible_by")?.checked_mul(tp)?;
        count("vocab_size")?.checked_next_multiple_of(multiple)
    };
    if let Some(rows) = padded_rows().filter(|_| is_on("should_pad_vocab")) {
        settings.insert("padded_vocab_size".into(), rows.into());
    }
    for (name, is_on) in switches {
        settings.insert(name.into(), is_on.into());
    }
}

/// Whether it is a scalar, or a short list of them.
fn is_plain(value: &Value) -> bool {
    let is_scalar = |it: &Value| {
        it.as_bool().is_some() || it.as_f64().is_some() || it.as_str().is_some() || it.is_none()
    };
    if value.item(LIST_LIMIT).is_some() {
        return false;
    }
    is_scalar(value)
        || value
            .items()
            .is_some_and(|items| items.iter().all(is_scalar))
}

/// The first document. An alias shares its anchor's value, so no file grows by being read.
fn parse(text: &str) -> Result<Value, String> {
    let mut parser = Parser::new_from_str(text);
    let mut anchors = HashMap::<usize, Value>::new();
    // The lists and mappings that have not ended yet, each with its anchor.
    let mut open: Vec<(usize, Vec<Value>)> = Vec::new();
    loop {
        let (event, _) = parser.next_token().map_err(|why| why.to_string())?;
        let (anchor, value) = match event {
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                if open.len() == DEPTH_LIMIT {
                    return Err(format!("it nests deeper than {DEPTH_LIMIT} levels"));
                }
                open.push((anchor, Vec::new()));
                continue;
            }
            Event::SequenceEnd => {
                let (anchor, items) = open.pop().unwrap_or_default();
                (anchor, Value::list(items))
            }
            Event::MappingEnd => {
                let (anchor, items) = open.pop().unwrap_or_default();
                let named =
                    |[key, value]: &[Value; 2]| Some((key.as_str()?.to_owned(), value.clone()));
                let pairs = items.as_chunks().0.iter().filter_map(named);
                (anchor, Value::dict(pairs))
            }
            Event::Scalar(text, TScalarStyle::Plain, anchor, _) => (anchor, scalar(&text)),
            Event::Scalar(text, _, anchor, _) => (anchor, text.as_str().into()),
            Event::Alias(anchor) => (0, anchors.get(&anchor).cloned().unwrap_or_default()),
            Event::StreamEnd => return Err("it is empty".into()),
            _ => continue,
        };
        // 0 stands for no anchor.
        if anchor != 0 {
            anchors.insert(anchor, value.clone());
        }
        match open.last_mut() {
            Some((_, items)) => items.push(value),
            None => return Ok(value),
        }
    }
}

fn scalar(text: &str) -> Value {
    match Yaml::from_str(text) {
        Yaml::Null => Value::none(),
        Yaml::Boolean(value) => value.into(),
        Yaml::Integer(value) => value.into(),
        real @ Yaml::Real(_) => real.as_f64().into(),
        _ => text.into(),
    }
}
