//! The preset `megatron-to-hf`.

use reslice_core::{Checkpoint, Entry, Error, Notes, Result, Setting, message};
use reslice_plan::edit::{self, is_scalar_state, subject};
use reslice_plan::rules::Rules;

use super::args::{Args, Heads};
use super::names::{self, Gates, Numbered};
use super::{NAME, config, stacked};
use crate::PresetOptions;
use crate::common::tensor_parallel::config::{Config, belongs_to_model, derive_if_absent, no_name};

pub(super) const PRESET: &str = "megatron-to-hf";

/// Megatron Core's modules, and Hugging Face's.
pub(super) const OUTSIDE_LAYERS: [(&str, &str); 3] = [
    ("embedding.word_embeddings", "model.embed_tokens"),
    ("decoder.final_layernorm", "model.norm"),
    ("output_layer", "lm_head"),
];
/// The same within a layer. Fused modules keep Megatron's word until they are unfused.
pub(super) const IN_LAYERS: [(&str, &str); 8] = [
    ("input_layernorm", "input_layernorm"),
    ("self_attention.linear_proj", "self_attn.o_proj"),
    ("self_attention.linear_qkv", "self_attn.linear_qkv"),
    ("self_attention.q_layernorm", "self_attn.q_norm"),
    ("self_attention.k_layernorm", "self_attn.k_norm"),
    ("pre_mlp_layernorm", "post_attention_layernorm"),
    ("mlp.linear_fc1", "mlp.linear_fc1"),
    ("mlp.linear_fc2", "mlp.down_proj"),
];
/// Settings under which the same values would mean something else to a Hugging Face model.
const REFUSED: [&str; 4] = [
    "rotary_interleaved",
    "attention_output_gate",
    "layernorm_zero_centered_gamma",
    "apply_layernorm_1p",
];

pub(super) fn is_implied(checkpoint: &Checkpoint) -> bool {
    let extras = &checkpoint.extras;
    let is_megatrons = extras.training.remainder.of(NAME).is_some()
        || Args::of(extras)
            .count("tensor_model_parallel_size")
            .is_some();
    let has_megatron_name = |name: &str| {
        let stems = [
            "decoder.layers.",
            "decoder.final_layernorm.",
            "embedding.word_embeddings.",
            "output_layer.",
        ];
        let name = names::modern(name);
        stems.iter().any(|stem| name.starts_with(stem))
    };
    is_megatrons
        && checkpoint
            .entries
            .iter()
            .any(|entry| has_megatron_name(subject(entry)))
}

pub(super) fn apply(
    mut checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    reslice_conventions::mindformers::refuse_fused_mlp(&checkpoint)?;
    let args = Args::of(&checkpoint.extras);
    let present = Config::find("config.json", &checkpoint, options)?;
    if let Some(setting) = REFUSED.into_iter().find(|name| args.is_on(name)) {
        return Err(Error::unsupported(format!(
            "{PRESET} cannot convert a model with {setting}: its values would mean something else to Hugging Face"
        )));
    }
    stacked::unstack(&mut checkpoint)?;
    edit::rename_with(&mut checkpoint, |name| {
        Some(names::local(&names::modern(name)))
    });
    let heads = heads(&args, present.as_ref())?;
    let has_qk_norms = args.is_on("qk_layernorm")
        || checkpoint
            .entries
            .iter()
            .any(|it| it.name.contains(".q_layernorm."));
    let gates = Gates::new(&checkpoint.entries, str::to_owned, args.is_gated());
    for entry in checkpoint
        .entries
        .iter()
        .filter(|entry| belongs_to_model(entry))
    {
        let name = subject(entry);
        if hf_name(name, has_qk_norms).is_none() {
            return Err(no_name(PRESET, name));
        }
        if name.contains(".linear_fc1.") && !gates.is_gated(name) {
            return Err(no_name(PRESET, &format!("{name}, which has no gate")));
        }
        if name.contains(".linear_qkv.") && !is_scalar_state(entry) {
            check_rows(entry, heads)?;
        }
    }
    edit::rename_with(&mut checkpoint, |name| hf_name(name, has_qk_norms));
    edit::apply_rules(&mut checkpoint, &unfusing(heads)?, &Notes::default())?;
    derive_if_absent(
        &mut checkpoint,
        present.as_ref(),
        |checkpoint| config::derive(&args, checkpoint),
        notes,
    );
    Ok(checkpoint)
}

fn heads(args: &Args, config: Option<&Config>) -> Result<Option<Heads>> {
    let own = args.heads()?;
    let listed = config.filter(|config| config.get("num_attention_heads").is_some());
    let Some(config) = listed else { return Ok(own) };
    let [queries, groups, size] = config.heads()?;
    let theirs = Heads::new(queries, groups, size).map_err(|error| error.within(&config.file))?;
    match own {
        Some(own) if own != theirs => Err(Error::mismatch(format!(
            "{} is another model's: it has {queries} heads of size {size} in {groups} groups, but the save {} of \
             size {} in {}",
            config.file, own.queries, own.size, own.groups
        ))),
        _ => Ok(Some(theirs)),
    }
}

fn check_rows(fused: &Entry, heads: Option<Heads>) -> Result<()> {
    let Some(heads) = heads else {
        return Err(Error::invalid(message!(
            "{PRESET} needs the head counts to unfuse {}, and the source has no `args`; give {} a folder with \
             the model's config.json",
            &fused.name,
            Setting::Assets
        )));
    };
    if fused.tensor.shape().first() != Some(&heads.fused_rows()) {
        let name = &fused.name;
        let rows = heads.fused_rows();
        return Err(Error::mismatch(format!(
            "{name} is {}, but the model's heads take {rows} rows",
            fused.tensor
        )));
    }
    Ok(())
}

/// Experts take Qwen3-MoE's names if there are q and k norms, and else Mixtral's.
fn hf_name(name: &str, has_qk_norms: bool) -> Option<String> {
    let (module, leaf) = name
        .rsplit_once('.')
        .filter(|(_, leaf)| matches!(*leaf, "weight" | "bias"))?;
    let look_up = |table: &[(&str, &'static str)], module: &str| {
        table.iter().find(|it| it.0 == module).map(|it| it.1)
    };
    let Some(layer) = Numbered::layer(name).filter(|layer| layer.before == "decoder.layers.")
    else {
        return Some(format!("{}.{leaf}", look_up(&OUTSIDE_LAYERS, module)?));
    };
    let module = layer.rest.rsplit_once('.')?.0;
    let block = if has_qk_norms {
        "mlp"
    } else {
        "block_sparse_moe"
    };
    let module = match Numbered::expert(module)
        .filter(|expert| expert.before == "mlp.experts.local_experts.")
    {
        Some(Numbered {
            number,
            rest: "linear_fc1",
            ..
        }) => format!("{block}.experts.{number}.linear_fc1"),
        Some(Numbered {
            number,
            rest: "linear_fc2",
            ..
        }) => {
            format!(
                "{block}.experts.{number}.{}",
                if has_qk_norms { "down_proj" } else { "w2" }
            )
        }
        _ if module == "mlp.router" => format!("{block}.gate"),
        _ => look_up(&IN_LAYERS, module)?.into(),
    };
    Some(format!("model.layers.{}.{module}.{leaf}", layer.number))
}

/// QKV rows come group by group: the group's query heads, its key head, its value head. Gate comes before up.
fn unfusing(heads: Option<Heads>) -> Result<Rules> {
    let (ratio, groups) =
        heads.map_or((1, 1), |heads| (heads.queries / heads.groups, heads.groups));
    let text = format!(
        "[[unfuse]]
         from = '*.linear_qkv.*'
         to = ['*.q_proj.*', '*.k_proj.*', '*.v_proj.*']
         dim = 0
         sizes = [{ratio}, 1, 1]
         groups = {groups}
         [[unfuse]]
         from = '*.block_sparse_moe.*.linear_fc1.*'
         to = ['*.block_sparse_moe.*.w1.*', '*.block_sparse_moe.*.w3.*']
         dim = 0
         sizes = [1, 1]
         [[unfuse]]
         from = '*.linear_fc1.*'
         to = ['*.gate_proj.*', '*.up_proj.*']
         dim = 0
         sizes = [1, 1]"
    );
    Rules::parse(&text, PRESET)
}
