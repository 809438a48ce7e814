//! Torch's optimizer dict, in which parameters have numbers and no names.
//!
//! It is `{state: {number: {key: value}}, param_groups: [{params: [number]}]}`. Mixed precision wraps it as
//! `{optimizer: that, fp32_from_fp16_params: [[master]]}`, with a master for each 16-bit parameter of each group.

use std::collections::HashMap;

use reslice_core::{DType, Entry, Rank, Result, Role, Value};
use reslice_plan::edit::is_scalar_state;
use reslice_torch_zip::{named_tensors, tensor_of};

use super::Param;

const MASTERS: &str = "fp32_from_fp16_params";
/// The key of a master among its parameter's state, as in Megatron's `torch_dist`.
const MASTER_KEY: &str = "fp32_param";

/// Which of the optimizer's groups holds a weight, if that can be told.
pub(crate) type Grouping = fn(&[Value], &Entry) -> Option<usize>;

/// One rank's optimizer, under the names of that rank's weights.
pub(crate) struct RankOptimizer {
    pub(crate) entries: Vec<Entry>,
    pub(crate) rest: Optimizer,
}

/// All of an optimizer but its tensors: enough to write it again for other ranks.
#[derive(Clone, Debug)]
pub(crate) struct Optimizer {
    wrapper: Option<Value>,
    inner: Value,
    groups: Vec<Value>,
    /// Each parameter's state that is no tensor, such as `step` before torch 1.12.
    plain: HashMap<String, Vec<(Value, Value)>>,
    /// That state, if all parameters agree in it: what one gets that an edit has renamed.
    usual: Option<Vec<(Value, Value)>>,
}

impl RankOptimizer {
    /// Names the state by the order of `weights` within each group, or says why that cannot be done.
    pub(crate) fn name(
        value: &Value,
        weights: &[Entry],
        grouping: Grouping,
    ) -> Result<Self, String> {
        let wrapper = value.get("optimizer").map(|_| value.clone());
        let inner = value.get("optimizer").unwrap_or_else(|| value.clone());
        let groups = inner.get("param_groups").and_then(|groups| groups.items());
        let (Some(groups), Some(state)) =
            (groups, inner.get("state").and_then(|state| state.entries()))
        else {
            return Err("it is not one torch optimizer with `state` and `param_groups`".into());
        };
        let mut state: HashMap<_, _> = state
            .into_iter()
            .filter_map(|(key, it)| Some((key.as_i64()?, it)))
            .collect();
        let members = members(&groups, weights, |weight| weight, grouping).ok_or_else(|| {
            format!(
                "its {} parameter groups do not show which tensor has which number",
                groups.len()
            )
        })?;
        let (mut entries, mut plain) = (Vec::new(), HashMap::new());
        for (index, (group, members)) in groups.iter().zip(&members).enumerate() {
            let numbers = group
                .get("params")
                .and_then(|params| params.items())
                .unwrap_or_default();
            if numbers.len() != members.len() {
                return Err(format!(
                    "a group has {} parameters for {} tensors",
                    numbers.len(),
                    members.len()
                ));
            }
            for (number, weight) in numbers.iter().zip(members) {
                let own = number
                    .as_i64()
                    .and_then(|number| state.remove(&number))
                    .and_then(|own| own.entries());
                for (key, value) in own.unwrap_or_default() {
                    match key.as_str().zip(tensor_of(&value)) {
                        Some((key, tensor)) => {
                            entries.push(checked(Entry::state(&weight.name, key, tensor), weight)?)
                        }
                        None if named_tensors(&value).is_ok_and(|nested| nested.is_empty()) => {
                            plain
                                .entry(weight.name.clone())
                                .or_insert_with(Vec::new)
                                .push((key, value));
                        }
                        None => {
                            return Err(format!(
                                "the state of {} holds nested tensors",
                                weight.name
                            ));
                        }
                    }
                }
            }
            if let Some(masters) = value.get(MASTERS) {
                entries.extend(name_masters(
                    &masters
                        .item(index)
                        .and_then(|it| it.items())
                        .unwrap_or_default(),
                    members,
                )?);
            }
        }
        if !state.is_empty() {
            return Err("it has state for parameters that are in no group".into());
        }
        Ok(Self {
            entries,
            rest: Optimizer {
                wrapper,
                inner,
                groups,
                plain,
                usual: None,
            },
        })
    }

    /// The tensors under their paths, for a save of one rank whose names are unknown.
    pub(crate) fn nameless(value: &Value) -> Result<Vec<Entry>> {
        let named = named_tensors(value)?.into_iter();
        Ok(named
            .map(|it| {
                Entry::new(
                    format!("optimizer.{}", it.name()),
                    it.tensor,
                    Role::Optimizer,
                )
            })
            .collect())
    }
}

impl Optimizer {
    /// One optimizer for the whole model, from one rank's of each stage and how that stage's names change.
    pub(crate) fn join<F: Fn(&str) -> String>(
        stages: impl IntoIterator<Item = (Self, F)>,
    ) -> Option<Self> {
        let mut joined: Option<Self> = None;
        for (mut stage, global) in stages {
            let plain = std::mem::take(&mut stage.plain)
                .into_iter()
                .map(|(name, state)| (global(&name), state));
            joined.get_or_insert(stage).plain.extend(plain);
        }
        let mut joined = joined?;
        let any = joined.plain.values().next().cloned().unwrap_or_default();
        joined.usual = joined
            .plain
            .values()
            .all(|other| *other == any)
            .then_some(any);
        Some(joined)
    }

    /// The groups with their settings. Their lists of numbers are one rank's, so they are left out.
    pub(crate) fn param_groups(&self) -> Value {
        Value::list(
            self.groups
                .iter()
                .map(|group| group.without_entry("params")),
        )
    }

    /// The optimizer of the tensor-parallel rank `column` of a stage that holds `params`.
    pub(crate) fn of_rank(
        &self,
        params: &[Param],
        column: Rank,
        grouping: Grouping,
    ) -> Result<Value> {
        let lost =
            |why: String| reslice_core::Error::unsupported(format!("{why}; use --state model"));
        let members = members(&self.groups, params, |param| &param.weight, grouping)
            .ok_or_else(|| lost("the optimizer has no group for some of the tensors".into()))?;
        let (mut state, mut groups, mut masters, mut next) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        for (group, members) in self.groups.iter().zip(members) {
            let numbers = next..next + members.len();
            next = numbers.end;
            let mut own_masters = Vec::new();
            for (number, param) in numbers.clone().zip(members) {
                let mut own = Vec::new();
                for entry in &param.state {
                    match &entry.role {
                        Role::State { key, .. }
                            if key == MASTER_KEY && !has_master(&param.weight) =>
                        {
                            let (name, dtype) = (&param.weight.name, param.weight.tensor.dtype());
                            return Err(lost(format!(
                                "{name} would be {dtype}, but the optimizer is one for 16 bits"
                            )));
                        }
                        Role::State { key, .. } if key == MASTER_KEY => {
                            own_masters.push(param.piece(entry, column)?)
                        }
                        Role::State { key, .. } => {
                            own.push((key.into(), param.piece(entry, column)?))
                        }
                        _ => {}
                    }
                }
                if !own.is_empty() || self.plain.contains_key(&param.weight.name) {
                    let plain = self
                        .plain
                        .get(&param.weight.name)
                        .or(self.usual.as_ref())
                        .ok_or_else(|| {
                            lost(format!(
                                "the optimizer's step for the renamed {} is not known",
                                param.weight.name
                            ))
                        })?;
                    state.push((number, Value::dict(plain.iter().cloned().chain(own))));
                }
            }
            groups.push(group.with_entry("params", Value::list(numbers.map(Value::from))));
            masters.push(Value::list(own_masters));
        }
        let inner = self
            .inner
            .with_entry("state", Value::dict(state))
            .with_entry("param_groups", Value::list(groups));
        Ok(match &self.wrapper {
            Some(wrapper) if wrapper.get(MASTERS).is_some() => wrapper
                .with_entry("optimizer", inner)
                .with_entry(MASTERS, Value::list(masters)),
            Some(wrapper) => wrapper.with_entry("optimizer", inner),
            None => inner,
        })
    }
}

/// The items of each group, in order.
fn members<'a, T>(
    groups: &[Value],
    items: &'a [T],
    weight: impl Fn(&T) -> &Entry,
    grouping: Grouping,
) -> Option<Vec<Vec<&'a T>>> {
    let mut members = vec![Vec::new(); groups.len()];
    for item in items {
        members.get_mut(grouping(groups, weight(item))?)?.push(item);
    }
    Some(members)
}

fn has_master(weight: &Entry) -> bool {
    matches!(weight.tensor.dtype(), DType::F16 | DType::BF16)
}

fn name_masters(masters: &[Value], members: &[&Entry]) -> Result<Vec<Entry>, String> {
    let halves: Vec<_> = members.iter().filter(|it| has_master(it)).collect();
    if halves.len() != masters.len() {
        return Err(format!(
            "a group has {} fp32 masters for {} 16-bit tensors",
            masters.len(),
            halves.len()
        ));
    }
    let name = |(master, weight): (&Value, &&Entry)| {
        let tensor = tensor_of(master).ok_or("an fp32 master is no tensor")?;
        checked(Entry::state(&weight.name, MASTER_KEY, tensor), weight)
    };
    masters.iter().zip(halves).map(name).collect()
}

fn checked(state: Entry, weight: &Entry) -> Result<Entry, String> {
    if is_scalar_state(&state) || state.tensor.shape() == weight.tensor.shape() {
        return Ok(state);
    }
    Err(format!(
        "by its place {} would be state of {}, which is {}",
        state.tensor, weight.name, weight.tensor
    ))
}
