//! An optimizer's keys that are not tensors, to `Training` and back.
//!
//! | form | groups | a parameter's plain state |
//! | --- | --- | --- |
//! | nested | `param_groups`, G, K | `state`, P, K |
//! | before torch 2.4 | `param_groups`, as one value | the same |
//! | flattened | `param_groups.P.K`, for each parameter | `state.P.K` |
//!
//! The last is that of `_flatten_optim_state_dict` (torch 2.13, `distributed/checkpoint/state_dict.py`).

use std::collections::{BTreeMap, HashMap, HashSet};

use reslice_conventions::names::{join, text};
use reslice_conventions::torch::{self, PARAM_GROUPS, PARAM_NAMES, STATE, STEP};
use reslice_core::{
    Checkpoint, Group, Key, KeyedValue, Member, MemberId, Nesting, Optimizer, OptimizerKeys,
    Optional, Parameter, Result, Value, ValueContent,
};

use super::flatten::{Leaves, extended, flatten, key_text, keyed, load, nest};
use super::pickled::Budget;
use crate::common::support::in_parallel;

/// The most optimizers whose keys are told apart.
pub(crate) const OPTIMIZER_LIMIT: usize = 64;
/// The most keys of one optimizer that are opened, and the most bytes in them. Beyond, they are only carried.
const KEY_LIMIT: usize = 1 << 20;
const BYTE_LIMIT: u64 = 1 << 30;
/// The most different settings among the parameters of a flattened optimizer.
const GROUP_LIMIT: usize = 4096;

/// Reads the groups of the optimizers in `nesting`, and marks the keys that they came from.
pub(super) fn read(checkpoint: &mut Checkpoint, nesting: &mut Nesting) -> Result<()> {
    let folder = nesting
        .optimizer_folder
        .as_mut()
        .unwrap_or(&mut nesting.main_folder);
    let mut without_groups = Vec::new();
    for keys in std::mem::take(&mut nesting.optimizers) {
        match read_one(&keys, &mut folder.values)? {
            Some(optimizer) => {
                checkpoint.extras.training.optimizers.push(optimizer);
                nesting.optimizers.push(keys);
            }
            None => without_groups.push(keys),
        }
    }
    nesting.optimizers.extend(without_groups);
    mark_trained_weights(checkpoint);
    Ok(())
}

/// Whether the keys within an optimizer are those of the flattened form.
pub(crate) fn is_flattened(inner: &[Key]) -> bool {
    let first = inner.first().map(text).unwrap_or_default();
    flattened_key(first, STATE).is_some() || flattened_key(first, PARAM_GROUPS).is_some()
}

/// Whether the keys within an optimizer lead to its groups, in any form.
pub(crate) fn is_in_groups(inner: &[Key]) -> bool {
    section(inner) == PARAM_GROUPS
}

fn section(inner: &[Key]) -> &str {
    let first = inner.first().map(text).unwrap_or_default();
    first.split('.').next().unwrap_or_default()
}

/// P and K in `SECTION.P.K`.
fn flattened_key<'a>(key: &'a str, section: &str) -> Option<(&'a str, &'a str)> {
    key.strip_prefix(section)?
        .strip_prefix('.')?
        .rsplit_once('.')
}

fn read_one(keys: &OptimizerKeys, all: &mut [KeyedValue]) -> Result<Option<Optimizer>> {
    let depth = keys.path.len();
    let is_its = |value: &&mut KeyedValue| {
        let inner = value.path.strip_prefix(keys.path.as_slice());
        inner.is_some_and(|inner| [STATE, PARAM_GROUPS].contains(&section(inner)))
    };
    let mut values: Vec<&mut KeyedValue> = all.iter_mut().filter(is_its).collect();
    let Some(loaded) = load_all(&values)? else {
        return Ok(None);
    };
    let paths = values.iter().map(|value| &value.path[depth..]);
    let state_dict = nest(paths.zip(loaded.iter().cloned()).collect());
    let optimizer = if keys.is_flattened {
        read_flattened_groups(&state_dict)
    } else {
        state_dict
            .get(PARAM_GROUPS)
            .as_ref()
            .and_then(torch::read_optimizer)
    };
    let Some(mut optimizer) = optimizer else {
        return Ok(None);
    };
    add_plain_state(&mut optimizer, &state_dict);

    let current = CurrentValues::of(&optimizer, keys)?;
    for (value, loaded) in values.iter_mut().zip(loaded) {
        if current.at(&value.path).is_some() {
            value.in_optimizer = Some(loaded);
        }
    }
    Ok(Some(optimizer))
}

/// `None` if they are too many, or if one is damaged.
fn load_all(values: &[&mut KeyedValue]) -> Result<Option<Vec<Value>>> {
    let mut bytes = 0u64;
    for value in values {
        if let ValueContent::Saved(saved) = &value.content {
            bytes = bytes.saturating_add(saved.stored_len());
        }
    }
    if values.len() > KEY_LIMIT || bytes > BYTE_LIMIT {
        return Ok(None);
    }
    let loaded = in_parallel(values, |value| load(&value.content).optional());
    loaded.into_iter().collect()
}

/// The flattened form records no groups, so parameters with equal settings make one.
fn read_flattened_groups(state_dict: &Value) -> Option<Optimizer> {
    let mut names = Vec::new();
    let mut settings_by_name: HashMap<String, BTreeMap<String, Value>> = HashMap::new();
    for (key, value) in state_dict.entries()? {
        let Some((name, setting)) = flattened_key(key.as_str()?, PARAM_GROUPS) else {
            continue;
        };
        let settings = settings_by_name.entry(name.into()).or_default();
        if settings.is_empty() {
            names.push(name.to_owned());
        }
        settings.insert(setting.into(), value);
    }

    let mut groups: Vec<Group> = Vec::new();
    for name in names {
        let settings: Vec<_> = settings_by_name.remove(&name)?.into_iter().collect();
        let known = groups.iter().rposition(|group| group.settings == settings);
        let number = known.unwrap_or(groups.len());
        if number == GROUP_LIMIT {
            return None;
        }
        if known.is_none() {
            groups.push(torch::read_group(&Value::dict(settings))?);
        }
        groups[number].members.push(Member::named(name));
    }
    if groups.is_empty() {
        return None;
    }
    groups.iter_mut().for_each(sort_by_param_names);
    Some(torch::optimizer_of(groups))
}

/// Keys are recorded rank by rank, so only `param_names` shows the order of a flattened group.
fn sort_by_param_names(group: &mut Group) {
    let Some(names) = group.setting(PARAM_NAMES).and_then(Value::items) else {
        return;
    };
    let positions: HashMap<&str, usize> = names.iter().filter_map(Value::as_str).zip(0..).collect();
    group
        .members
        .sort_by_key(|member| positions.get(member.name()?).copied());
}

fn add_plain_state(optimizer: &mut Optimizer, state_dict: &Value) {
    let mut by_parameter: HashMap<String, Vec<(String, Value)>> = HashMap::new();
    for (parameter, state) in state_dict
        .get(STATE)
        .and_then(|state| state.entries())
        .unwrap_or_default()
    {
        let known = by_parameter.entry(key_text(&parameter)).or_default();
        for (key, value) in state.entries().unwrap_or_default() {
            known.push((key_text(&key), value));
        }
    }
    for (key, value) in state_dict.entries().unwrap_or_default() {
        if let Some((parameter, key)) = key.as_str().and_then(|key| flattened_key(key, STATE)) {
            by_parameter
                .entry(parameter.into())
                .or_default()
                .push((key.into(), value));
        }
    }
    for member in optimizer
        .groups
        .iter_mut()
        .flat_map(|group| &mut group.members)
    {
        member.plain_state = by_parameter.remove(&key_of(member)).unwrap_or_default();
    }
}

/// What the optimizer's state calls a member.
fn key_of(member: &Member) -> String {
    match &member.id {
        MemberId::Name(name) => name.clone(),
        MemberId::Position(position) => position.to_string(),
    }
}

/// A weight that no group lists may be frozen, a buffer or a tied alias, and the save does not say which.
fn mark_trained_weights(checkpoint: &mut Checkpoint) {
    let members = checkpoint
        .extras
        .training
        .groups()
        .flat_map(|group| &group.members);
    let trained: HashSet<&str> = members.filter_map(Member::name).collect();
    for entry in &mut checkpoint.entries {
        if entry.role.is_model() && trained.contains(entry.name.as_str()) {
            entry.parameter = Some(Parameter {
                working: entry.tensor.dtype(),
                frozen: false,
                has_master: false,
            });
        }
    }
}

/// Gives each group the `step` of its parameters, where they agree.
pub(super) fn read_steps(checkpoint: &mut Checkpoint, nesting: &Nesting) -> Result<()> {
    let optimizers = &mut checkpoint.extras.training.optimizers;
    for (optimizer, keys) in optimizers.iter_mut().zip(&nesting.optimizers) {
        let mut counters = Vec::new();
        for entry in &checkpoint.entries {
            let path = entry.path.as_deref().unwrap_or_default();
            let inner = join(path.strip_prefix(keys.path.as_slice()).unwrap_or_default());
            if let Some((parameter, STEP)) = flattened_key(&inner, STATE) {
                counters.push((parameter.to_owned(), &entry.tensor));
            }
        }
        let counts = in_parallel(&counters, |(_, tensor)| reslice_exec::read_count(tensor));
        let mut steps = HashMap::new();
        for ((parameter, _), count) in counters.into_iter().zip(counts) {
            steps.insert(parameter, count?);
        }
        for group in &mut optimizer.groups {
            group.step = group.step.or(common_step(group, &steps));
        }
    }
    Ok(())
}

fn common_step(group: &Group, tensor_steps: &HashMap<String, Option<u64>>) -> Option<u64> {
    let mut steps = HashSet::new();
    for member in &group.members {
        let plain = member.plain_state.iter().find(|(key, _)| key == STEP);
        steps.extend(plain.map(|(_, step)| step.as_u64()));
        steps.extend(tensor_steps.get(&key_of(member)).copied());
    }
    if steps.len() != 1 {
        return None;
    }
    steps.into_iter().next()?
}

/// The groups and the plain state of `optimizer`, as the keys of a save.
pub(crate) fn leaves(optimizer: &Optimizer, keys: &OptimizerKeys) -> Result<Leaves> {
    let members = optimizer.groups.iter().flat_map(|group| &group.members);
    let state_dict = if keys.is_flattened {
        flattened_state_dict(optimizer)
    } else {
        let plain_state =
            |member: &Member| (key_of(member), Value::dict(member.plain_state.clone()));
        Value::dict([
            (STATE, Value::dict(members.clone().map(plain_state))),
            (PARAM_GROUPS, torch::write_groups(optimizer)),
        ])
    };
    // As much as a file may describe that has a kilobyte for each parameter.
    let mut budget = Budget::new(PARAM_GROUPS, 1024 * members.count() as u64);
    flatten(&keys.path, &state_dict, &mut budget)
}

fn flattened_state_dict(optimizer: &Optimizer) -> Value {
    let mut entries = Vec::new();
    for group in &optimizer.groups {
        for member in &group.members {
            let name = key_of(member);
            for (key, value) in &member.plain_state {
                entries.push((format!("{STATE}.{name}.{key}"), value.clone()));
            }
            for (key, value) in &group.settings {
                entries.push((format!("{PARAM_GROUPS}.{name}.{key}"), value.clone()));
            }
        }
    }
    Value::dict(entries)
}

/// Brings the keys that `optimizer` was read from up to date. A value that has not changed keeps its bytes and place.
pub(crate) fn update(
    values: &mut Vec<KeyedValue>,
    optimizer: &Optimizer,
    keys: &OptimizerKeys,
) -> Result<()> {
    let current = CurrentValues::of(optimizer, keys)?;
    for mut value in std::mem::take(values) {
        if let Some(old) = &value.in_optimizer
            && value.path.starts_with(&keys.path)
        {
            match current.at(&value.path) {
                Some(new) if new == *old => {}
                Some(new) => value.content = ValueContent::Loaded(new),
                None => continue,
            }
        }
        values.push(value);
    }

    let present: HashSet<String> = values.iter().map(|value| join(&value.path)).collect();
    for (path, value) in current.leaves {
        let mut depths = keys.path.len() + 1..=path.len();
        if !depths.any(|depth| present.contains(&join(&path[..depth]))) {
            values.push(KeyedValue {
                in_optimizer: Some(value.clone()),
                ..keyed((path, value))
            });
        }
    }
    Ok(())
}

/// What each key of an optimizer should hold.
struct CurrentValues {
    leaves: Vec<(Vec<Key>, Value)>,
    by_key: HashMap<String, Value>,
}

impl CurrentValues {
    fn of(optimizer: &Optimizer, keys: &OptimizerKeys) -> Result<Self> {
        let leaves = leaves(optimizer, keys)?.values;
        let mut by_key = HashMap::new();
        for (path, value) in &leaves {
            by_key.insert(join(path), value.clone());
        }
        if !keys.is_flattened {
            // Before 2.4, torch entered only what has a tensor in it.
            let groups = torch::write_groups(optimizer);
            let key = join(&extended(&keys.path, [PARAM_GROUPS]));
            for (number, group) in groups.items().unwrap_or_default().into_iter().enumerate() {
                by_key.insert(format!("{key}.{number}"), group);
            }
            by_key.insert(key, groups);
        }
        Ok(Self { leaves, by_key })
    }

    fn at(&self, path: &[Key]) -> Option<Value> {
        self.by_key.get(&join(path)).cloned()
    }
}
