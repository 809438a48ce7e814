//! A verl job's rank files, written again with another run's values.

use std::collections::HashMap;

use reslice_conventions::names::join;
use reslice_core::{
    Error, Key, Location, Notes, Output, OutputFile, Result, Segment, Tensor, Value,
};
use reslice_discovery::Save;
use reslice_handover::Handover;
use reslice_torch_zip::{describe, named_tensors, tensor_value};

use super::nodes::{self, Class};
use super::side_files;
use crate::common::distributed::pickled::{Budget, field};
use crate::common::like::{plain_values, unfit, with_leaves};
use crate::common::support::in_parallel;
use crate::fsdp::files::{Kind, Scheme};
use crate::fsdp::holding::{RankState, Share};
use crate::fsdp::read::{entry_path, parameter_names};

/// The new whole tensors, by their entries' paths.
type Tensors<'a> = HashMap<&'a [Key], &'a Tensor>;

pub(in crate::fsdp) fn write(
    template: &Save,
    handover: &Handover,
    notes: &Notes,
) -> Result<Output> {
    let rank_files = crate::fsdp::rank_files(template)?;
    if !matches!(rank_files.scheme, Scheme::Verl(_)) {
        let why = "of per-rank FSDP files only verl's are written; let the job save DCP";
        return Err(unfit(template, why));
    }
    let nesting = handover.checkpoint.extras.nesting.clone();
    let nesting = nesting.unwrap_or_default();
    if let Some(why) = &nesting.listing_error {
        return Err(why.clone().within("the template's other files"));
    }
    if let Some((other, _)) = nesting.other_folders.first() {
        let why =
            format!("it has another model in {other}; hand each role's folder over on its own");
        return Err(unfit(template, &why));
    }

    let entries = handover.checkpoint.entries.iter();
    let tensors: Tensors = entries
        .filter_map(|entry| Some((entry.path.as_deref()?, &entry.tensor)))
        .collect();
    let mut files = Vec::new();
    for kind in [Kind::Model, Kind::Optimizer] {
        if let Some(missing) = rank_files.missing(kind) {
            return Err(missing);
        }
        let present = rank_files.present(kind);
        let contents = in_parallel(&present, |(_, file)| {
            refilled(file, kind, &tensors, handover)
        });
        for ((rank, file), segments) in present.into_iter().zip(contents) {
            let path = format!("{}{}", nesting.main_folder.prefix, file.name());
            files.push(OutputFile::new(path, segments?).of_rank(rank));
        }
    }
    files.extend(side_files::like(handover, notes)?);
    Ok(Output { files })
}

fn refilled(
    file: &Location,
    kind: Kind,
    tensors: &Tensors,
    handover: &Handover,
) -> Result<Vec<Segment>> {
    let state = RankState::open(file)?;
    let root = &state.root;
    let names = parameter_names(root, &mut Budget::new(&file.name(), state.file_len))?;
    let mut leaves = Vec::new();
    for (named, (path, holding)) in named_tensors(root)?.into_iter().zip(state.tensors) {
        let whole = tensors.get(entry_path(kind, &path, &names).as_slice());
        let whole = whole.ok_or_else(|| Error::damaged(file, "no other rank has this tensor"));
        let node = whole.and_then(|whole| refilled_node(&named.value, holding.share?, whole));
        let node = node.map_err(|why| why.in_tensor(&join(&path)))?;
        leaves.push((path, node));
    }
    let optimizers = &handover.checkpoint.extras.training.optimizers;
    if let Some(optimizer) = optimizers.first().filter(|_| kind == Kind::Optimizer) {
        leaves.extend(plain_values(&[], root, optimizer));
    }
    describe(&with_leaves(root, &leaves))
}

fn refilled_node(node: &Value, share: Share, whole: &Tensor) -> Result<Value> {
    let Share::Shards(shards) = share else {
        return Ok(tensor_value(whole.clone()));
    };
    if Class::of(node)? == Class::ShardedTensor {
        return nodes::sharded_tensor(node, whole);
    }
    let local = match shards.first() {
        Some((shard, _)) => nodes::local_tensor(whole, shard)?,
        None => {
            let empty = field(&node.with_state(nodes::state(node)), "_local_tensor");
            let empty = empty.as_ref().and_then(reslice_torch_zip::tensor_of);
            empty.ok_or_else(|| nodes::malformed("local tensor"))?
        }
    };
    Ok(nodes::dtensor(node, nodes::spec(node), local))
}
