//! Where each parameter lies in the distributed optimizer's flat buffers. No file says so.
//!
//! The walk is that of `_compute_per_buffer_param_layout` in megatron-core 0.19's `optimizer/distrib_optimizer.py`,
//! without the padding at the end of each bucket, which no file has. A layout that was worked out for a save counts
//! only once it is proven: the lengths agree, and a sample of each master, rounded, is its weight.

use reslice_conventions::megatron::MASTER_KEY;
use reslice_core::{DType, Entry, Error, Result, Role, Tensor, Value};
use reslice_plan::edit::is_scalar_state;

use super::STORED_MASTER;
use super::chain::{Link, SPLITS_FIRST_CHUNK};
use crate::common::support::in_parallel;
use crate::common::tensor_parallel::{Param, cannot_carry};
use crate::megatron::args::Args;
use crate::megatron::names::{self, EMBEDDING, LEGACY_HEAD, OUTPUT};

/// Each parameter starts at a multiple of this within its bucket. Release 0.7 leaves no gaps.
const ALIGNMENT: u64 = 64;

/// What jobs are known to freeze. A frozen parameter is in no buffer, and no file lists the frozen ones.
const FROZEN: [fn(&str) -> bool; 6] = [
    |name| name.contains(".router."),
    |name| name.starts_with("vision_model."),
    names::is_tower,
    |name| name.starts_with("language_model."),
    |name| name.starts_with("language_model.") || name.starts_with("vision_model."),
    |name| !name.contains(".adapter."),
];

/// One buffer as a save has it.
#[derive(Clone)]
pub(in crate::megatron) struct SavedBuffer {
    /// The dtypes of its weights and of their gradients, as Megatron's dicts have them for a key.
    pub(super) dtypes: Value,
    /// The masters and each moment, with the buckets end to end.
    pub(super) state: Vec<(String, Tensor)>,
    /// The length of each bucket, if the save tells.
    pub(super) buckets: Option<Vec<u64>>,
}

/// The places of the parameters in one buffer.
#[derive(PartialEq)]
pub(in crate::megatron) struct Buffer {
    pub(super) dtype: DType,
    chunk: usize,
    /// Each parameter's number in that chunk, and its offset.
    slots: Vec<(usize, u64)>,
    len: u64,
}

/// One rank's part of a model.
pub(in crate::megatron) struct Holder<'a> {
    pub(in crate::megatron) chunks: &'a [Vec<Param>],
    pub(in crate::megatron) stage: u32,
    pub(in crate::megatron) args: &'a Args,
}

#[derive(Clone, Copy)]
enum BucketEnds<'a> {
    /// Once a bucket has reached this size, and around a shared embedding.
    AtSize(Option<u64>),
    /// As the save gives them.
    AtLengths(&'a [u64]),
}

impl Holder<'_> {
    /// The buffers of a job that trains the parameters with state.
    pub(in crate::megatron) fn buffers(&self, link: &Link) -> Vec<Buffer> {
        let lists = self.lists(link, |param| !param.state.is_empty());
        let walk = |(chunk, list): &(usize, Vec<usize>)| {
            let ends = BucketEnds::AtSize(self.bucket_size(*chunk));
            self.walk(*chunk, list, ends, ALIGNMENT)
        };
        lists.iter().map(walk).collect()
    }

    /// The proven layout of `saved`.
    pub(in crate::megatron) fn locate(
        &self,
        link: &Link,
        saved: &[SavedBuffer],
    ) -> Result<Vec<Buffer>> {
        let mut tried: Vec<Vec<Buffer>> = Vec::new();
        let mut first_fault = None;
        let nothing: fn(&str) -> bool = |_| false;
        let others = FROZEN.into_iter().filter(|_| !saved.is_empty());
        for is_frozen in std::iter::once(nothing).chain(others) {
            let is_trained = |it: &Param| !names::is_buffer(&it.local) && !is_frozen(&it.local);
            let lists = self.lists(link, is_trained);
            for (has_limit, alignment) in [(true, ALIGNMENT), (false, ALIGNMENT), (true, 1)] {
                let mut buffers = Vec::new();
                for (number, (chunk, list)) in lists.iter().enumerate() {
                    let ends = match saved.get(number).and_then(|it| it.buckets.as_deref()) {
                        Some(lengths) => BucketEnds::AtLengths(lengths),
                        None => BucketEnds::AtSize(self.bucket_size(*chunk).filter(|_| has_limit)),
                    };
                    buffers.push(self.walk(*chunk, list, ends, alignment));
                }
                if tried.contains(&buffers) {
                    continue;
                }
                match self.fault(&buffers, saved)? {
                    Some(fault) => first_fault.get_or_insert(fault),
                    None => return Ok(buffers),
                };
                tried.push(buffers);
            }
        }
        Err(unproven(&first_fault.unwrap_or_default(), self.args))
    }

    /// The state of each parameter in `buffers`, which are those of `saved`.
    pub(in crate::megatron) fn state<'p>(
        &'p self,
        buffers: &[Buffer],
        saved: &[SavedBuffer],
    ) -> Result<Vec<(&'p Param, Vec<Entry>)>> {
        let mut found = Vec::new();
        for (buffer, saved) in buffers.iter().zip(saved) {
            for &(index, offset) in buffer.slots.iter().rev() {
                let param = &self.chunks[buffer.chunk][index];
                let mut entries = Vec::new();
                for (key, flat) in &saved.state {
                    let key = if key == STORED_MASTER {
                        MASTER_KEY
                    } else {
                        key
                    };
                    let tensor = part_of(flat, offset, &param.weight.tensor)?;
                    entries.push(Entry::state(&param.weight.name, key, tensor));
                }
                found.push((param, entries));
            }
        }
        Ok(found)
    }

    /// The masters and each moment of `buffer`, from the state of its parameters. The gaps hold zeros.
    pub(in crate::megatron) fn fill(&self, buffer: &Buffer) -> Result<Vec<(String, Tensor)>> {
        let params = &self.chunks[buffer.chunk];
        let mut keys = vec![MASTER_KEY];
        for entry in buffer
            .slots
            .iter()
            .flat_map(|(index, _)| &params[*index].state)
        {
            if let Role::State { key, .. } = &entry.role
                && !is_scalar_state(entry)
                && !keys.contains(&key.as_str())
            {
                keys.push(key);
            }
        }
        keys[1..].sort_unstable();

        let mut state = Vec::new();
        for key in keys {
            let mut parts = Vec::new();
            let mut end = 0;
            for &(index, offset) in &buffer.slots {
                let tensor = state_of(&params[index], key)?;
                parts.extend(gap(offset - end)?);
                parts.push(tensor.cast(DType::F32)?.flatten()?);
                end = offset + tensor.element_count();
            }
            parts.extend(gap(buffer.len - end)?);
            let key = if key == MASTER_KEY {
                STORED_MASTER
            } else {
                key
            };
            state.push((key.to_owned(), Tensor::concat(parts, 0)?));
        }
        Ok(state)
    }

    /// The chunk and the parameters of each buffer. Each chunk has one for each dtype.
    fn lists(&self, link: &Link, is_trained: impl Fn(&Param) -> bool) -> Vec<(usize, Vec<usize>)> {
        let mut lists = Vec::new();
        for (chunk, params) in self.chunks.iter().enumerate() {
            let mut by_dtype: Vec<(DType, Vec<usize>)> = Vec::new();
            for (index, param) in params.iter().enumerate() {
                if !link.has(chunk, &param.local) || !is_trained(param) {
                    continue;
                }
                let dtype = param.weight.tensor.dtype();
                match by_dtype.iter_mut().find(|(own, _)| *own == dtype) {
                    Some((_, list)) => list.push(index),
                    None => by_dtype.push((dtype, vec![index])),
                }
            }
            lists.extend(by_dtype.into_iter().map(|(_, list)| (chunk, list)));
        }
        lists
    }

    /// Places the parameters `list` of a chunk, from the last to the first.
    fn walk(&self, chunk: usize, list: &[usize], ends: BucketEnds, alignment: u64) -> Buffer {
        let params = &self.chunks[chunk];
        let shared = self.shared_embedding(params);
        let mut slots = Vec::new();
        let mut bucket = 0;
        let mut bucket_start = 0;
        let mut filled: u64 = 0;
        for &index in list.iter().rev() {
            let is_alone = shared == Some(index);
            filled = filled.next_multiple_of(alignment);
            let closed_length = match ends {
                BucketEnds::AtLengths(lengths) => {
                    lengths.get(bucket).copied().filter(|it| filled >= *it)
                }
                BucketEnds::AtSize(_) => is_alone.then_some(filled),
            };
            if let Some(length) = closed_length {
                bucket += 1;
                bucket_start += length;
                filled = 0;
            }
            slots.push((index, bucket_start + filled));
            filled += params[index].weight.tensor.element_count();
            if let BucketEnds::AtSize(size) = ends
                && (is_alone || size.is_some_and(|size| filled >= size))
            {
                bucket_start += filled;
                filled = 0;
            }
        }
        Buffer {
            dtype: params[list[0]].weight.tensor.dtype(),
            chunk,
            slots,
            len: bucket_start + filled,
        }
    }

    /// The parameter of a chunk that another stage has a copy of (`setup_embeddings_and_output_layer`).
    fn shared_embedding(&self, params: &[Param]) -> Option<usize> {
        let has_stages = self.args.count("pipeline_model_parallel_size") > Some(1);
        let position = |end: &str| params.iter().position(|it| it.local.ends_with(end));
        if has_stages && self.args.is_tied() {
            return [EMBEDDING, OUTPUT, LEGACY_HEAD]
                .into_iter()
                .find_map(position);
        }
        position(EMBEDDING).filter(|_| has_stages && self.args.is_on("mtp_num_layers"))
    }

    /// Only the first chunk of the first stage has a limit (`get_model` in `training/training.py`).
    fn bucket_size(&self, chunk: usize) -> Option<u64> {
        let args = self.args;
        let is_first = chunk == 0 && self.stage == 0;
        if !is_first || !args.is_on("overlap_grad_reduce") || args.is_on(SPLITS_FIRST_CHUNK) {
            return None;
        }
        let Some(buckets) = args.count("ddp_num_buckets") else {
            return Some(args.bucket_size());
        };
        let params = self.chunks.iter().flatten();
        let params = params.filter(|param| !names::is_buffer(&param.local));
        let count: u64 = params.map(|it| it.weight.tensor.element_count()).sum();
        count.checked_div(buckets)
    }

    /// What shows that `saved` is not laid out as `buffers` say, if anything does.
    fn fault(&self, buffers: &[Buffer], saved: &[SavedBuffer]) -> Result<Option<String>> {
        if buffers.len() != saved.len() {
            return Ok(Some(format!(
                "it has {} buffers, but the weights make {}",
                saved.len(),
                buffers.len()
            )));
        }
        let mut pairs = Vec::new();
        for (buffer, saved) in buffers.iter().zip(saved) {
            let mut state = saved.state.iter();
            if let Some((key, flat)) = state.find(|(_, flat)| flat.shape() != [buffer.len]) {
                return Ok(Some(format!(
                    "its `{key}` has {} elements, but the weights make {}",
                    flat.element_count(),
                    buffer.len
                )));
            }
            let Some((_, masters)) = saved.state.iter().find(|(key, _)| key == STORED_MASTER)
            else {
                return Ok(Some("it has no masters".into()));
            };
            for &(index, offset) in &buffer.slots {
                let param = &self.chunks[buffer.chunk][index];
                let weight = &param.weight.tensor;
                if offset + weight.element_count() > buffer.len {
                    return Ok(Some(format!("{} does not fit its bucket", param.local)));
                }
                pairs.push((
                    param.local.as_str(),
                    weight,
                    part_of(masters, offset, weight)?,
                ));
            }
        }
        first_unlike_master(&pairs)
    }
}

/// Says which of these weights is the first that is not its master, rounded.
pub(super) fn first_unlike_master(pairs: &[(&str, &Tensor, Tensor)]) -> Result<Option<String>> {
    let agree = |(_, weight, master): &(&str, &Tensor, Tensor)| -> Result<bool> {
        if !master.dtype().is_wide_float() || !weight.dtype().is_wide_float() {
            return Ok(false);
        }
        reslice_exec::have_equal_ends(&master.cast(weight.dtype())?, weight)
    };
    for ((name, ..), agrees) in pairs.iter().zip(in_parallel(pairs, agree)) {
        if !agrees.map_err(|error| error.in_tensor(name))? {
            return Ok(Some(format!(
                "the master in the place of {name} is not that weight"
            )));
        }
    }
    Ok(None)
}

/// The refusal of a layout that `fault` disproves.
pub(super) fn unproven(fault: &str, args: &Args) -> Error {
    let cause = why_masters_differ(args).map(|it| format!("; {it}, which is not supported"));
    Error::mismatch(format!(
        "the distributed optimizer's state does not fit the weights: {fault}{}",
        cause.unwrap_or_default()
    ))
}

/// The setting under which a sound save has masters that do not round to their weights.
pub(super) fn why_masters_differ(args: &Args) -> Option<&'static str> {
    if args.is_on("fp8_param_gather") || args.is_on("fp8_param") {
        Some("the job kept its weights in fp8 (fp8_param_gather)")
    } else if args.is_on("use_precision_aware_optimizer") {
        Some(
            "with use_precision_aware_optimizer the job keeps only 16-bit remainders of its masters",
        )
    } else {
        None
    }
}

fn part_of(flat: &Tensor, offset: u64, weight: &Tensor) -> Result<Tensor> {
    flat.narrow(0, offset..offset + weight.element_count())?
        .reshape(weight.shape().into())
}

fn gap(length: u64) -> Result<Option<Tensor>> {
    let zeros = Tensor::zeros(DType::F32, vec![length])?;
    Ok((length > 0).then_some(zeros))
}

fn state_of<'a>(param: &'a Param, wanted: &str) -> Result<&'a Tensor> {
    let is_wanted = |it: &&Entry| matches!(&it.role, Role::State { key, .. } if key == wanted);
    match param.state.iter().find(is_wanted) {
        Some(entry) => Ok(&entry.tensor),
        None => Err(cannot_carry(&format!(
            "the distributed optimizer without `{wanted}` for {}",
            param.weight.name
        ))),
    }
}
