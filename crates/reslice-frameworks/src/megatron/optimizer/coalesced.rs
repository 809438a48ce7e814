//! The dict of `distrib_optim.pt`: `{buckets_coalesced: True, BUFFER: {DTYPES: {param, exp_avg, ..., numel_unpadded}}}`.
//!
//! See `get_parameter_state_dp_zero` in megatron-core 0.19's `optimizer/distrib_optimizer.py`.

use reslice_conventions::torch::named_entries;
use reslice_core::{Error, Result, Tensor, Value};
use reslice_torch_zip::{tensor_of, tensor_value};

use super::buffers::{Buffer, Holder, SavedBuffer};

pub(in crate::megatron) const FILE: &str = "distrib_optim.pt";
const MARK: &str = "buckets_coalesced";

pub(super) fn read(dict: &Value) -> Result<Vec<SavedBuffer>> {
    if dict.get(MARK).and_then(|mark| mark.as_bool()) != Some(true) {
        return Err(Error::unsupported(format!(
            "it has no `{MARK}`, as before Megatron Core 0.7; load and save it with a later Megatron"
        )));
    }
    let mut numbered = dict.entries().unwrap_or_default();
    numbered.retain(|(key, _)| key.as_u64().is_some());
    numbered.sort_by_key(|(key, _)| key.as_u64());
    let mut buffers = Vec::new();
    for (_, by_dtypes) in numbered {
        for (dtypes, state) in by_dtypes.entries().unwrap_or_default() {
            let tensors = named_entries(&state).into_iter();
            let tensors = tensors.filter_map(|(key, value)| Some((key, tensor_of(&value)?)));
            buffers.push(SavedBuffer {
                dtypes,
                state: tensors.collect(),
                buckets: None,
            });
        }
    }
    Ok(buffers)
}

/// The dict for the state of `holder`. Each buffer comes with its dtypes.
pub(super) fn write<'a>(
    holder: &Holder,
    buffers: impl Iterator<Item = (&'a Buffer, Value)>,
) -> Result<Value> {
    let mut dict = vec![(Value::from(MARK), Value::from(true))];
    for (number, (buffer, dtypes)) in buffers.enumerate() {
        let state = holder.fill(buffer)?;
        let length = state.first().map_or(0, |(_, flat)| flat.element_count());
        let entry = |(key, flat): (String, Tensor)| (key, tensor_value(flat));
        let state = Value::dict(state.into_iter().map(entry)).with_entry("numel_unpadded", length);
        dict.push((number.into(), Value::dict([(dtypes, state)])));
    }
    Ok(Value::dict(dict))
}

/// The dict of `saved` with the state of `holder`, whose parameters lie as `buffers` say.
pub(super) fn renew(holder: &Holder, buffers: &[Buffer], saved: &[SavedBuffer]) -> Result<Value> {
    let dtypes = saved.iter().map(|it| it.dtypes.clone());
    write(holder, buffers.iter().zip(dtypes))
}
