//! The optimizer in one rank's files, under that rank's own names.

use std::collections::{HashMap, HashSet};

use reslice_conventions::megatron::OPTIMIZER;
use reslice_conventions::torch::{self, STATE, STEP};
use reslice_core::{Entry, Error, Group, Location, Member, Optimizer, Result, Value};

use super::buffers::{Holder, SavedBuffer};
use super::chain::{self, Kind, Link};
use super::renewal::Renewal;
use super::{FORM_KEY, coalesced, groups};
use crate::common::tensor_parallel::{self, Param};
use crate::megatron::files::Iteration;
use crate::megatron::names;
use crate::megatron::ranks::Place;
use crate::megatron::sharing::Chunks;

/// One rank of a save.
pub(in crate::megatron) struct SavedRank<'a> {
    pub(in crate::megatron) iteration: &'a Iteration,
    pub(in crate::megatron) place: Place,
    /// Its `model_optim_rng.pt`.
    pub(in crate::megatron) file: &'a Location,
    /// What that has under `optimizer`.
    pub(in crate::megatron) saved: &'a Value,
    pub(in crate::megatron) chunks: &'a Chunks,
}

/// Whether the state lies in another file. A save that was converted may keep `args` that say otherwise.
pub(in crate::megatron) fn is_distributed(saved: &Value) -> bool {
    let first = chain::parts(saved).into_iter().next().unwrap_or_default();
    let inner = first.get(OPTIMIZER);
    inner.is_some_and(|inner| inner.get(STATE).is_none())
}

/// The dict of the first optimizer in `saved`, as [`record`](super::record) wants it.
pub(in crate::megatron) fn first_dict(saved: &Value) -> Value {
    let first = chain::parts(saved).into_iter().next().unwrap_or_default();
    match is_distributed(saved) {
        true => first.with_entry(FORM_KEY, coalesced::FILE),
        false => first,
    }
}

impl SavedRank<'_> {
    /// The groups and the state of all optimizers that train tensors of `kind`.
    pub(in crate::megatron) fn read(&self, kind: Kind) -> Result<(Optimizer, Vec<Entry>)> {
        let parts = chain::parts(self.saved);
        let links = chain::of_length(&self.iteration.args, parts.len())?;
        let mut buffers = vec![None; links.len()];
        if is_distributed(self.saved) {
            buffers = self.saved_buffers(&links)?;
        }
        let mut groups = Vec::new();
        let mut entries = Vec::new();
        for ((link, part), buffers) in links.iter().zip(&parts).zip(buffers) {
            if ![Kind::All, kind].contains(&link.kind) && kind != Kind::All {
                continue;
            }
            let (own_groups, state) = match buffers {
                Some(buffers) => self
                    .read_distributed(link, part, &buffers)
                    .map_err(in_file)?,
                None if is_distributed(self.saved) => continue,
                None => self.read_plain(link, part)?,
            };
            groups.extend(own_groups);
            entries.extend(state);
        }
        Ok((torch::optimizer_of(groups), entries))
    }

    /// The rank's `distrib_optim.pt` with the state of `chunks`, which have the parameters of its own in their order.
    pub(in crate::megatron) fn renew_buffers(&self, chunks: &Chunks) -> Result<Value> {
        let links = chain::of_length(&self.iteration.args, chain::parts(self.saved).len())?;
        let mut parts = Vec::new();
        for (link, saved) in links.iter().zip(self.saved_buffers(&links)?) {
            let Some(saved) = saved else {
                parts.push(Value::none());
                continue;
            };
            let buffers = self.holder(self.chunks).locate(link, &saved)?;
            parts.push(coalesced::renew(&self.holder(chunks), &buffers, &saved)?);
        }
        Ok(chain::listed(parts))
    }

    /// What the rank has under `optimizer`, with the new run's groups and with the state of `chunks`.
    pub(in crate::megatron) fn renew(&self, chunks: &Chunks, renewal: &Renewal) -> Result<Value> {
        let parts = chain::parts(self.saved);
        let links = chain::of_length(&self.iteration.args, parts.len())?;
        let params = chunks.iter().flatten();
        let params: HashMap<&str, &Param> =
            params.map(|it| (it.weight.name.as_str(), it)).collect();
        let mut renewed = Vec::new();
        for (link, part) in links.iter().zip(&parts) {
            let part = renewal.part(part)?;
            if is_distributed(self.saved) {
                renewed.push(part);
                continue;
            }
            let (groups, _) = self.read_plain(link, &part)?;
            let mut filled = Vec::new();
            let mut with_plain_step = HashSet::new();
            for group in &groups {
                let names = group.members.iter().filter_map(Member::name);
                filled.push((group, names.map(|name| params[name]).collect()));
                let counting = group.members.iter().filter(|it| !it.plain_state.is_empty());
                with_plain_step.extend(counting.filter_map(Member::name));
            }
            // A handover has refused any other plain state than the step.
            let plain_state =
                |param: &Param| match with_plain_step.contains(param.weight.name.as_str()) {
                    true => Ok(vec![(STEP.into(), renewal.step()?.into())]),
                    false => Ok(Vec::new()),
                };
            renewed.push(tensor_parallel::optimizer_dict(
                &part,
                &filled,
                plain_state,
                0,
            )?);
        }
        Ok(chain::listed(renewed))
    }

    fn holder<'a>(&'a self, chunks: &'a Chunks) -> Holder<'a> {
        Holder {
            chunks,
            stage: self.place.stage,
            args: &self.iteration.args,
        }
    }

    /// The buffers of each optimizer, or `None` where another rank saves them.
    fn saved_buffers(&self, links: &[Link]) -> Result<Vec<Option<Vec<SavedBuffer>>>> {
        let root = tensor_parallel::open(&self.file.parent().join(coalesced::FILE))?;
        let parts = root.items().unwrap_or(vec![root]);
        if parts.len() != links.len() {
            return Err(in_file(Error::mismatch(format!(
                "it has {} optimizers, but the rank's own file {}",
                parts.len(),
                links.len()
            ))));
        }
        let mut buffers = Vec::new();
        for (link, part) in links.iter().zip(parts) {
            let is_saved = link.is_saved_at(self.place, self.iteration.ranks);
            let saved = is_saved.then(|| coalesced::read(&part));
            buffers.push(saved.transpose().map_err(in_file)?);
        }
        Ok(buffers)
    }

    fn read_distributed(
        &self,
        link: &Link,
        part: &Value,
        saved: &[SavedBuffer],
    ) -> Result<(Vec<Group>, Vec<Entry>)> {
        let holder = self.holder(self.chunks);
        let buffers = holder.locate(link, saved)?;
        let empty_groups = groups::read(part)?;
        let mut groups = empty_groups.clone();
        let mut entries = Vec::new();
        for (param, state) in holder.state(&buffers, saved)? {
            let weight = &param.weight;
            let ndim = weight.tensor.ndim();
            if let Some(index) = groups::by_rule(&empty_groups, &weight.name, ndim, holder.args) {
                groups[index].members.push(Member::named(&weight.name));
            }
            entries.extend(state);
        }
        Ok((groups, entries))
    }

    fn read_plain(&self, link: &Link, part: &Value) -> Result<(Vec<Group>, Vec<Entry>)> {
        let mut weights = Vec::new();
        for (chunk, params) in self.chunks.iter().enumerate() {
            let own = params.iter().filter(|it| link.has(chunk, &it.local));
            let own = own.filter(|it| !names::is_buffer(&it.local));
            weights.extend(own.map(|param| param.weight.clone()));
        }
        let grouping = |groups: &[Group], weight: &Entry| {
            groups::by_rule(
                groups,
                &weight.name,
                weight.tensor.ndim(),
                &self.iteration.args,
            )
        };
        let named = tensor_parallel::name_state(part, &weights, grouping);
        let (optimizer, entries) = named.map_err(Error::unsupported)?;
        Ok((optimizer.groups, entries))
    }
}

fn in_file(error: Error) -> Error {
    error.within(format!("the {} beside it", coalesced::FILE))
}
