//! From a model's names to the keys that its `sharded_state_dict` asks for. It is the reverse of `stacked`.

use std::collections::{BTreeSet, HashMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Result, Value};
use reslice_plan::edit::{self, shapes};

use super::args::Args;
use super::cuts::Cuts;
use super::names::{self, ENGINE_NORMS, IN_PROJ_PARTS, MTP_LAYER, Numbered, OLD_MTP_LAYER};
use super::stacked::EXPERTS;

/// What a `torch_dist` folder needs besides its tensors.
pub(super) struct Keys {
    pub(super) are_layers_stacked: bool,
    /// The bytes items for the modules' `_extra_state`. They hold nothing, but the loader fails without them.
    pub(super) extra_states: BTreeSet<String>,
}

/// Where a tensor lies in a stack: its index and the stack's length, for each leading axis.
type Position = Vec<(u64, u64)>;

/// Gives `checkpoint`, which has only weights, the keys and shapes of `torch_dist`.
pub(super) fn arrange(checkpoint: &mut Checkpoint, args: &Args, has_engine: bool) -> Result<Keys> {
    if !has_engine {
        rename_local_norms(checkpoint);
    }
    if !args.is_on("hybrid_layer_pattern") && !args.is_on("hybrid_override_pattern") {
        edit::rename_with(checkpoint, |name| {
            Some(name.replace(MTP_LAYER, OLD_MTP_LAYER))
        });
    }
    split_delta_nets(checkpoint, args)?;

    let stacking = Stacking::new(&checkpoint.entries, args);
    let mut extra_states = BTreeSet::new();
    let mut stacks: Vec<(String, Vec<(Position, &Entry)>)> = Vec::new();
    let mut stack_of = HashMap::new();
    for entry in &checkpoint.entries {
        let (key, position) = stacking.place(&entry.name);
        for module in stateful_modules(&key, has_engine) {
            extra_states.insert(extra_state_key(&module, &position));
        }
        let at = *stack_of.entry(key.clone()).or_insert(stacks.len());
        if at == stacks.len() {
            stacks.push((key, Vec::new()));
        }
        stacks[at].1.push((position, entry));
    }
    let entries = stacks.into_iter().map(|(key, parts)| stack(key, parts));
    checkpoint.entries = entries.collect::<Result<_>>()?;
    Ok(Keys {
        are_layers_stacked: stacking.are_layers_stacked,
        extra_states,
    })
}

/// A layer without Transformer Engine saves its two norms under the engine's names, even before experts, unless it
/// has latent attention (`get_gpt_layer_local_submodules` in megatron-core 0.19).
fn rename_local_norms(checkpoint: &mut Checkpoint) {
    let latent_layers: HashSet<String> = checkpoint
        .entries
        .iter()
        .filter_map(|it| {
            it.name
                .strip_suffix(".self_attention.linear_kv_up_proj.weight")
        })
        .map(str::to_owned)
        .collect();
    edit::rename_with(checkpoint, |name| {
        ENGINE_NORMS[..2].iter().find_map(|(local, engine)| {
            let (layer, leaf) = name.split_once(local)?;
            (!latent_layers.contains(layer)).then(|| format!("{layer}{engine}{leaf}"))
        })
    });
}

fn split_delta_nets(checkpoint: &mut Checkpoint, args: &Args) -> Result<()> {
    let cuts = Cuts::of_model(&checkpoint.entries, args, 1);
    for entry in std::mem::take(&mut checkpoint.entries) {
        let fused = [
            (".in_proj.weight", 6),
            (".conv1d.weight", 3),
            (".conv1d.bias", 3),
        ];
        let found = fused.into_iter().find_map(|(end, count)| {
            let block = entry.name.strip_suffix(end)?;
            block.ends_with(".self_attention").then_some((block, count))
        });
        let Some((block, count)) = found else {
            checkpoint.entries.push(entry);
            continue;
        };
        let sizes = cuts
            .delta_parts(block)
            .ok_or_else(|| Error::incomplete(format!("{block} lacks A_log, conv1d or out_proj")))?;
        let parts = shapes::unfuse(&entry.tensor, 0, &sizes[..count], 1)
            .map_err(|error| error.in_tensor(&entry.name))?;
        for (part, end) in parts.into_iter().zip(IN_PROJ_PARTS) {
            let name = format!("{}.{end}", entry.name);
            checkpoint.entries.push(edit::derived(&entry, &name, part));
        }
    }
    Ok(())
}

/// Which tensors share a key.
struct Stacking {
    are_layers_stacked: bool,
    /// The length of each list of layers or experts, by the name up to the number.
    lengths: HashMap<String, u64>,
}

impl Stacking {
    fn new(entries: &[Entry], args: &Args) -> Self {
        let mut lengths = HashMap::<String, u64>::new();
        for entry in entries {
            let lists = [layer_of(&entry.name), Numbered::expert(&entry.name)];
            for item in lists.into_iter().flatten() {
                let length = lengths.entry(item.before.into()).or_default();
                *length = (item.number + 1).max(*length);
            }
        }
        Self {
            are_layers_stacked: !has_unlike_layers(args) && are_layers_alike(entries, &lengths),
            lengths,
        }
    }

    fn place(&self, name: &str) -> (String, Position) {
        let mut key = name.to_owned();
        let mut position = Position::new();
        if let Some(layer) = layer_of(name).filter(|_| self.are_layers_stacked) {
            position.push((layer.number, self.lengths[layer.before]));
            key = format!("{}{}", layer.before, layer.rest);
        }
        if let Some(expert) = Numbered::expert(name) {
            position.push((expert.number, self.lengths[expert.before]));
            let own = format!(".experts.local_experts.{}.", expert.number);
            key = key.replacen(&own, EXPERTS, 1);
        }
        (key, position)
    }
}

/// The layer of a `TransformerBlock` that `name` is in.
fn layer_of(name: &str) -> Option<Numbered<'_>> {
    Numbered::layer(name).filter(|_| !names::is_copied_tower(name))
}

/// Whether the job's settings keep it from stacking (`TransformerBlock.sharded_state_dict` in megatron-core 0.19).
fn has_unlike_layers(args: &Args) -> bool {
    let is_pattern = |value: Value| value.as_u64().is_none_or(|period| period > 1);
    let patterns = ["moe_layer_freq", "linear_attention_freq"];
    let switches = [
        "hetereogenous_dist_checkpoint",
        "heterogeneous_block_specs",
        "heterogeneous_layers_config_path",
        "hybrid_layer_pattern",
        "hybrid_override_pattern",
    ];
    patterns
        .iter()
        .any(|it| args.get(it).is_some_and(is_pattern))
        || switches.iter().any(|it| args.is_on(it))
}

/// Whether every layer of a list has the same tensors.
fn are_layers_alike(entries: &[Entry], lengths: &HashMap<String, u64>) -> bool {
    let mut counts = HashMap::<_, u64>::new();
    for entry in entries {
        if let Some(layer) = layer_of(&entry.name) {
            let kind = (layer.before, layer.rest, entry.tensor.shape());
            *counts.entry(kind).or_default() += 1;
        }
    }
    counts
        .iter()
        .all(|((list, ..), count)| lengths[*list] == *count)
}

fn stack(key: String, mut parts: Vec<(Position, &Entry)>) -> Result<Entry> {
    parts.sort_by(|a, b| a.0.cmp(&b.0));
    let (position, first) = &parts[0];
    if position.is_empty() && parts.len() == 1 {
        return Ok((*first).clone());
    }
    let mut shape: Vec<u64> = position.iter().map(|(_, length)| *length).collect();
    let expected = shape.iter().copied().fold(1, u64::saturating_mul);
    if parts.len() as u64 != expected {
        let count = parts.len();
        return Err(Error::incomplete(format!(
            "{key} stacks {expected} tensors, but there are {count}"
        )));
    }
    shape.extend(first.tensor.shape());
    let tensors: Vec<_> = parts.iter().map(|(_, it)| it.tensor.clone()).collect();
    let stacked = shapes::stack(&tensors).and_then(|stacked| stacked.reshape(shape));
    let stacked = stacked.map_err(|error| error.in_tensor(&key))?;
    Ok(edit::derived(first, &key, stacked))
}

/// The modules with an `_extra_state` that the tensor `key` shows the model to have: Megatron's linear layers, and
/// with Transformer Engine also its norms and the attention itself.
fn stateful_modules(key: &str, has_engine: bool) -> Vec<String> {
    let key = key.strip_suffix(".query").unwrap_or(key);
    let Some(path) = key.strip_suffix(".weight") else {
        return Vec::new();
    };
    if names::is_copied_tower(key) {
        return Vec::new();
    }
    let (block, module) = path.rsplit_once('.').unwrap_or(("", path));
    let is_linear =
        module.starts_with("linear_") || matches!(module, "in_proj" | "out_proj" | "eh_proj");
    let mut modules = Vec::new();
    if is_linear || (has_engine && module.ends_with("norm")) {
        modules.push(path.to_owned());
    }
    if has_engine && module == "linear_proj" {
        modules.push(format!("{block}.core_attention"));
    }
    modules
}

/// `ShardedObject.unique_key` in megatron-core 0.19.
fn extra_state_key(module: &str, position: &Position) -> String {
    if position.is_empty() {
        return format!("{module}._extra_state/shard_0_1");
    }
    let indices: Vec<_> = position.iter().map(|it| it.0.to_string()).collect();
    let lengths: Vec<_> = position.iter().map(|it| it.1.to_string()).collect();
    let indices = indices.join(".");
    let lengths = lengths.join(".");
    format!("{module}._extra_state/shard_{indices}_{lengths}")
}
