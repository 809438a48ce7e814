//! The pickle of a DTensor or a ShardedTensor, with other contents.
//!
//! Either is `_rebuild_from_type_v2(function, class, (class, dtype, shape, strides, offset, layout, device, ...), state)`.

use reslice_core::{Error, Region, Result, Tensor, Value};
use reslice_layout::placement::LocalShard;
use reslice_torch_zip::{shape_of, tensor_value};

use crate::common::distributed::pickled::field;

/// Where the device stands among the arguments of `_rebuild_wrapper_subclass`.
const DEVICE_ARGUMENT: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    DTensor,
    ShardedTensor,
}

impl Class {
    pub(super) fn of(node: &Value) -> Result<Self> {
        match node.arg(1).as_ref().and_then(Value::global) {
            Some((_, "DTensor")) => Ok(Self::DTensor),
            Some((_, "ShardedTensor")) => Ok(Self::ShardedTensor),
            _ => Err(malformed("shard")),
        }
    }
}

pub(super) fn malformed(what: &str) -> Error {
    Error::unsupported(format!(
        "its {what} is not pickled as in the state dicts of torch 2.1 to 2.13"
    ))
}

pub(super) fn state(node: &Value) -> Value {
    node.arg(3).unwrap_or_default()
}

/// `node` with another state, on the CPU.
///
/// Our storages load there. Were the wrapper still to name a GPU, `Optimizer.load_state_dict` would see nothing to move.
pub(super) fn with_state(node: &Value, state: Value) -> Value {
    let [function, class, arguments] = [0, 1, 2].map(|at| node.arg(at).unwrap_or_default());
    let mut arguments = arguments.items().unwrap_or_default();
    if let Some(device) = arguments.get_mut(DEVICE_ARGUMENT) {
        *device = cpu();
    }
    node.with_args([function, class, Value::tuple(arguments), state])
}

pub(super) fn cpu() -> Value {
    Value::reduce(Value::new_global("torch", "device"), ["cpu".into()])
}

/// A DTensor's `_spec`.
pub(super) fn spec(node: &Value) -> Value {
    field(&node.with_state(state(node)), "_spec").unwrap_or_default()
}

pub(super) fn dtensor(node: &Value, spec: Value, local: Tensor) -> Value {
    let object = node
        .with_state(state(node))
        .with_attr("_spec", spec)
        .with_attr("_local_tensor", tensor_value(local));
    with_state(node, object.state().unwrap_or_default())
}

/// The local tensor that `shard` makes of `whole`.
pub(super) fn local_tensor(whole: &Tensor, shard: &LocalShard) -> Result<Tensor> {
    let blocks = shard.blocks.iter().map(|block| whole.slice(&block.whole));
    let mut blocks = blocks.collect::<Result<Vec<_>>>()?;
    let local = match blocks.as_slice() {
        [] => Tensor::zeros(whole.dtype(), shard.shape.clone())?,
        [_] => blocks.remove(0),
        // A `_StridedShard` has several runs along one dimension.
        [first, ..] => {
            let mut lengths = first.shape().iter().zip(&shard.shape);
            let dim = lengths.position(|(of_block, of_all)| of_block != of_all);
            Tensor::concat(blocks, dim.unwrap_or(0))?
        }
    };
    if local.shape() != shard.shape {
        return Err(Error::unsupported(
            "its shards are strided along several dimensions",
        ));
    }
    Ok(local)
}

/// A ShardedTensor whose shards stay where they are, and hold the elements of `whole`.
pub(super) fn sharded_tensor(node: &Value, whole: &Tensor) -> Result<Value> {
    let mut parts = state(node).items().unwrap_or_default();
    let shards = parts.first_mut().ok_or_else(|| malformed("state"))?;
    let mut filled = Vec::new();
    for shard in shards.items().unwrap_or_default() {
        let metadata = field(&shard, "metadata").unwrap_or_default();
        let [start, sizes] =
            ["shard_offsets", "shard_sizes"].map(|name| shape_of(&field(&metadata, name)?));
        let (start, sizes) = start.zip(sizes).ok_or_else(|| malformed("shard"))?;
        let local = if sizes.contains(&0) {
            Tensor::zeros(whole.dtype(), sizes)?
        } else {
            whole.slice(&Region::at(&start, &sizes))?
        };
        filled.push(shard.with_attr("tensor", tensor_value(local)));
    }
    *shards = Value::list(filled);
    Ok(with_state(node, Value::tuple(parts)))
}
