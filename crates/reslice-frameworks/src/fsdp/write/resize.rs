//! One role's rank files, cut for another number of ranks. Rank 0's old pickles are the pattern for all.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_conventions::names::join;
use reslice_conventions::verl::{FSDP_CONFIG, FSDP_VERSION_KEY};
use reslice_core::{Key, Notes, Optional, OutputFile, Rank, Result, State, Tensor, Value};
use reslice_layout::placement::{MeshAxis, Placement, local_shard, part};
use reslice_torch_zip::{describe as describe_file, named_tensors, tensor_value};

use super::mesh::Mesh;
use super::nodes::{self, Class, malformed};
use super::{flat, only_as_dcp};
use crate::common::distributed::pickled::field;
use crate::common::like::with_leaves;
use crate::common::support::{in_parallel, read_json};
use crate::fsdp::files::{Kind, RankFiles, verl_name};
use crate::fsdp::holding::axis_sizes;
use crate::fsdp::merge::{Merged, merge};
use crate::fsdp::read::has_flat_parameters;

/// What is to be written.
pub(super) struct Job<'a> {
    /// The role's folder within the save.
    pub(super) prefix: &'a str,
    pub(super) state: State,
    pub(super) ranks: Rank,
    pub(super) only_rank: Option<Rank>,
}

/// A tensor of a state dict.
struct Item {
    path: Vec<Key>,
    whole: Tensor,
    cut: Cut,
}

/// How the ranks share a tensor. The values are its nodes in rank 0's old file.
enum Cut {
    Replicated,
    DTensor(Value, Placement),
    ShardedTensor(Value),
    /// A moment of one of FSDP1's flat parameters, padded to equal slices.
    Flat,
}

pub(super) fn describe(files: RankFiles, job: &Job, notes: &Notes) -> Result<Vec<OutputFile>> {
    let files = Arc::new(files);
    let kinds = files.kinds(job.state);
    if let Some(missing) = kinds.iter().find_map(|&kind| files.missing(kind)) {
        return Err(missing);
    }
    let model = merge(&files, Kind::Model, notes)?;
    let mut old_mesh = None;
    let weights = items(&model, &files, &mut old_mesh)?;
    let Some(old) = old_mesh else {
        return Err(only_as_dcp(format!(
            "{} has no sharded tensor, so nothing shows how its job cuts one",
            files.folder
        )));
    };
    let new = old.on(job.ranks)?;
    if !old.is_hybrid && job.ranks > files.world_size {
        notes.warn(format!(
            "the result is sharded over all {} ranks, so the job needs fsdp_size=-1",
            job.ranks
        ));
    }

    let mut is_fsdp1 = says_fsdp1(&files)?;
    let mut state_dicts = Vec::new();
    if kinds.contains(&Kind::Optimizer) {
        let optimizer = merge(&files, Kind::Optimizer, notes)?;
        // These come first, since slices of unequal lengths would else be reported as replicas that differ.
        let mut flat_moments = HashMap::new();
        if has_flat_parameters(&optimizer.tensors) {
            is_fsdp1 = true;
            flat_moments = flat::moments(&files, &model.tensors, old, new)?;
        }
        let mut state = items(&optimizer, &files, &mut old_mesh)?;
        for item in &mut state {
            if let Some(moment) = flat_moments.remove(&item.path) {
                item.whole = moment;
                item.cut = Cut::Flat;
            }
        }
        state_dicts.push((Kind::Optimizer, optimizer.root, state));
    }
    if kinds.contains(&Kind::Model) {
        let mut weights = weights;
        for item in &mut weights {
            // On one rank FSDP1 falls back on NO_SHARD, which loads a full state dict (`fsdp/_init_utils.py`, torch 2.13).
            if job.ranks == 1 && (is_fsdp1 || matches!(item.cut, Cut::ShardedTensor(_))) {
                item.cut = Cut::Replicated;
            }
        }
        state_dicts.insert(0, (Kind::Model, model.root, weights));
    }

    let is_wanted = |rank: &Rank| job.only_rank.is_none_or(|only| only == *rank);
    let ranks: Vec<Rank> = (0..job.ranks).filter(is_wanted).collect();
    let mut described = Vec::new();
    for (kind, root, items) in &state_dicts {
        let contents = in_parallel(&ranks, |&rank| {
            describe_file(&state_dict(root, items, new, rank)?)
        });
        for (&rank, segments) in ranks.iter().zip(contents) {
            let path = format!("{}{}", job.prefix, verl_name(*kind, job.ranks, rank));
            described.push(OutputFile::new(path, segments?).of_rank(rank));
        }
    }
    Ok(described)
}

fn says_fsdp1(files: &RankFiles) -> Result<bool> {
    let config = read_json::<serde_json::Value>(&files.folder.join(FSDP_CONFIG)).optional()?;
    Ok(config.is_some_and(|config| config[FSDP_VERSION_KEY] == 1))
}

/// The tensors of `merged`. `mesh` becomes the one that all the sharded ones lie on.
fn items(merged: &Merged, files: &RankFiles, mesh: &mut Option<Mesh>) -> Result<Vec<Item>> {
    let mut nodes: HashMap<Vec<Key>, Value> = named_tensors(&merged.root)?
        .into_iter()
        .map(|named| (named.path, named.value))
        .collect();
    let mut items = Vec::new();
    for whole in &merged.tensors {
        let name = join(&whole.path);
        if let Some(why) = whole.tensor.refusal() {
            return Err(why.clone().in_tensor(&name));
        }
        let unfit = |why: &str| only_as_dcp(format!("{name} in {} {why}", files.folder));
        let node = nodes.remove(&whole.path);
        let node = node.ok_or_else(|| unfit("is not on every rank"))?;
        let mut cut = Cut::Replicated;
        if whole.is_sharded {
            let found = match Class::of(&node).map_err(|why| why.in_tensor(&name))? {
                Class::DTensor => cut_of_dtensor(node, files.world_size),
                Class::ShardedTensor => cut_of_sharded_tensor(node, files.world_size),
            };
            let found = found.filter(|(its, _)| mesh.is_none_or(|known| known == *its));
            let why = "is not cut by FSDP or HSDP alone, so the new job's mesh cannot be told without one of its saves";
            let (its_mesh, its_cut) = found.ok_or_else(|| unfit(why))?;
            *mesh = Some(its_mesh);
            cut = its_cut;
        }
        items.push(Item {
            path: whole.path.clone(),
            whole: whole.tensor.clone(),
            cut,
        });
    }
    Ok(items)
}

fn cut_of_dtensor(node: Value, ranks: Rank) -> Option<(Mesh, Cut)> {
    let spec = nodes::spec(&node);
    let pickled = field(&spec, "mesh")?;
    let mesh = Mesh::of_sizes(&axis_sizes(&pickled)?, ranks)?;
    let placements = field(&spec, "placements")?.items()?;
    let (last, outer) = placements.split_last()?;
    if outer.iter().any(|it| it.class_name() != Some("Replicate")) {
        return None;
    }
    let placement = match last.class_name()? {
        "Replicate" => Placement::Replicate,
        "Shard" => Placement::Shard {
            dim: field(last, "dim")?.as_u64()?.try_into().ok()?,
        },
        _ => return None,
    };
    Some((mesh, Cut::DTensor(node, placement)))
}

/// FSDP1 without a mesh cuts rows over its process group (`fsdp/_shard_utils.py`, torch 2.13).
fn cut_of_sharded_tensor(node: Value, ranks: Rank) -> Option<(Mesh, Cut)> {
    let group = nodes::state(&node).item(2)?;
    let has_all_ranks = field(&group, "local_world_size")?.as_u64()? == u64::from(ranks);
    has_all_ranks.then(|| (Mesh::flat(ranks), Cut::ShardedTensor(node)))
}

fn state_dict(root: &Value, items: &[Item], mesh: Mesh, rank: Rank) -> Result<Value> {
    let mut meshes = HashMap::new();
    let mut leaves = Vec::new();
    for Item { path, whole, cut } in items {
        let node = match cut {
            Cut::Replicated => Ok(tensor_value(whole.clone())),
            Cut::Flat => {
                let index = rank % mesh.shards;
                let slice = part(whole.element_count(), mesh.shards.into(), index.into());
                whole.narrow(0, slice).map(tensor_value)
            }
            Cut::ShardedTensor(node) => sharded_tensor(node, whole, mesh.shards, rank),
            Cut::DTensor(node, placement) => {
                let spec = nodes::spec(node);
                let old = field(&spec, "mesh").unwrap_or_default();
                // Tensors that shared a mesh go on sharing it.
                let new = meshes.entry(old.identity());
                let new = new.or_insert_with(|| mesh.pickled(&old, rank)).clone()?;
                let axis = MeshAxis {
                    placement: *placement,
                    size: mesh.shards.into(),
                    coordinate: (rank % mesh.shards).into(),
                };
                let local = nodes::local_tensor(whole, &local_shard(whole.shape(), &[axis])?)?;
                Ok(nodes::dtensor(node, spec_on(&spec, mesh, new), local))
            }
        };
        let node = node.map_err(|why| why.in_tensor(&join(path)))?;
        leaves.push((path.clone(), node));
    }
    Ok(with_leaves(root, &leaves))
}

/// A `DTensorSpec` on `mesh`, which may have lost the axis of the replicas.
fn spec_on(old: &Value, mesh: Mesh, pickled_mesh: Value) -> Value {
    let placements = mesh.last_axes(&field(old, "placements").unwrap_or_default());
    let last_axis = Value::tuple([placements.len().saturating_sub(1).into()]);
    let spec = old
        .with_attr("mesh", pickled_mesh)
        .with_attr("placements", Value::tuple(placements));
    let Some(order) = field(old, "shard_order").and_then(|order| order.items()) else {
        return spec;
    };
    let on_last_axis =
        |entry: &Value| entry.with_args([entry.arg(0).unwrap_or_default(), last_axis.clone()]);
    spec.with_attr("shard_order", Value::tuple(order.iter().map(on_last_axis)))
}

/// The state is the rank's shards, the metadata of all, the process group, the sharding spec and a flag.
fn sharded_tensor(node: &Value, whole: &Tensor, ranks: Rank, rank: Rank) -> Result<Value> {
    let mut state = nodes::state(node).items().unwrap_or_default();
    let [shards, metadata, group, spec, ..] = state.as_mut_slice() else {
        return Err(malformed("state"));
    };
    let shard = shards.item(0).ok_or_else(|| malformed("shard"))?;
    let old_place = field(&shard, "metadata").unwrap_or_default();
    let old_device = field(&old_place, "placement").ok_or_else(|| malformed("shard"))?;
    let list = |numbers: Vec<u64>| Value::list(numbers.into_iter().map(Value::from));

    let mut devices = Vec::new();
    let mut places = Vec::new();
    for holder in 0..ranks {
        let rows = part(whole.len_of(0)?, ranks.into(), holder.into());
        if rows.is_empty() {
            break;
        }
        let mut offsets = vec![0; whole.ndim()];
        offsets[0] = rows.start;
        let mut sizes = whole.shape().to_vec();
        sizes[0] = rows.end - rows.start;
        let device = old_device
            .with_attr("_rank", holder)
            .with_attr("_device", nodes::cpu());
        let place = old_place
            .with_attr("shard_offsets", list(offsets))
            .with_attr("shard_sizes", list(sizes))
            .with_attr("placement", device.clone());
        devices.push(device);
        places.push(place);
    }
    let own = places.get(rank as usize);
    *shards = Value::list(own.map(|place| shard.with_attr("metadata", place)));
    *spec = match field(spec, "placements") {
        Some(_) => spec.with_attr("placements", Value::list(devices)),
        None => spec.with_attr("shards", Value::list(places.clone())),
    };
    *metadata = metadata.with_attr("shards_metadata", Value::list(places));
    *group = group
        .with_attr("local_rank", rank)
        .with_attr("global_rank", rank)
        .with_attr("local_world_size", ranks)
        .with_attr("global_world_size", ranks);
    nodes::sharded_tensor(&nodes::with_state(node, Value::tuple(state)), whole)
}
