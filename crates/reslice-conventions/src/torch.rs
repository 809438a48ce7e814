//! torch's own state dicts, which nearly every trainer builds on.
//!
//! An optimizer's is `{state: {ID: {step, exp_avg, ..}}, param_groups: [{lr, .., params: [ID]}]}`. `Optimizer.state_dict`
//! makes each ID a number, and `torch.distributed.checkpoint.state_dict.get_state_dict` a name (torch 2.13).

use std::collections::{HashMap, HashSet};

use reslice_core::{
    Group, Key, LossScale, Member, MemberId, Optimizer, OptimizerKind, Scheduler, SchedulerKind,
    Value,
};

use crate::state::one_or_list;

/// The key of an optimizer's state for each parameter.
pub const STATE: &str = "state";
/// The key of an optimizer's groups.
pub const PARAM_GROUPS: &str = "param_groups";
/// The key of a group's parameters.
pub const PARAMS: &str = "params";
/// The key of their names, which a group has if the job gave the optimizer `named_parameters()`.
pub const PARAM_NAMES: &str = "param_names";
/// The key of the number of updates, in a parameter's state.
pub const STEP: &str = "step";

/// Whether `name` is that of a buffer of torch's or transformers' common layers, which most saves do not tell from weights.
pub fn is_usual_buffer(name: &str) -> bool {
    const ENDS: [&str; 6] = [
        "running_mean",
        "running_var",
        "inv_freq",
        "masked_bias",
        "e_score_correction_bias",
        "expert_bias",
    ];
    ENDS.iter().any(|end| name.ends_with(end))
}

/// Whether `value` is an optimizer's state dict.
pub fn is_state_dict(value: &Value) -> bool {
    // Such a dict has a few keys, so a long mapping is not scanned.
    let is_short = value.entry_count().is_some_and(|count| count <= 16);
    is_short && value.get(STATE).is_some() && value.get(PARAM_GROUPS).is_some()
}

/// The optimizer of a state dict, without its state. Its members are as the groups list them.
pub fn read_state_dict(state_dict: &Value) -> Option<Optimizer> {
    // A few bytes of pickle can list one long group any number of times.
    const MAX_ITEMS: usize = 1 << 22;
    let groups = state_dict.get(PARAM_GROUPS)?;
    let mut items = 0;
    for group in groups.items()? {
        items += group.entry_count()?;
        items += group
            .get(PARAMS)
            .and_then(|it| it.item_count())
            .unwrap_or(0);
        if items > MAX_ITEMS {
            return None;
        }
    }
    read_optimizer(&groups)
}

/// The optimizers' state dicts in `root`, each with its path: `root` itself, or its values and the items of its lists.
pub fn find_state_dicts(root: &Value) -> Vec<(Vec<Key>, Value)> {
    if is_state_dict(root) {
        return vec![(Vec::new(), root.clone())];
    }
    let mut found = Vec::new();
    // Many keys may share one value.
    let mut seen = HashSet::new();
    for (key, value) in named_entries(root) {
        if !seen.insert(value.identity()) {
            continue;
        }
        if is_state_dict(&value) {
            found.push((vec![Key::Name(key)], value));
        } else if value.item_count().is_some() {
            for (index, item) in (0..).zip(one_or_list(&value)) {
                if is_state_dict(&item) && seen.insert(item.identity()) {
                    found.push((vec![Key::Name(key.clone()), Key::Index(index)], item));
                }
            }
        }
    }
    found
}

/// The entries of a dict whose keys are strings that could name a setting.
pub fn named_entries(dict: &Value) -> Vec<(String, Value)> {
    // One shared string could be the key of any number of entries.
    const MAX_KEY_BYTES: usize = 1024;
    let mut named = Vec::new();
    for (key, value) in dict.entries().unwrap_or_default() {
        if let Some(key) = key.as_str().filter(|key| key.len() <= MAX_KEY_BYTES) {
            named.push((key.to_owned(), value));
        }
    }
    named
}

/// Puts names in place of the members' positions, if each group has [`PARAM_NAMES`]. Returns each position's name.
pub fn name_members(optimizer: &mut Optimizer) -> HashMap<i64, String> {
    let Some(names) = names_by_position(optimizer) else {
        return HashMap::new();
    };
    for group in &mut optimizer.groups {
        for member in &mut group.members {
            if let MemberId::Position(position) = member.id
                && let Some(name) = names.get(&position)
            {
                member.id = MemberId::Name(name.clone());
            }
        }
    }
    names
}

fn names_by_position(optimizer: &Optimizer) -> Option<HashMap<i64, String>> {
    let mut names = HashMap::new();
    for group in optimizer.groups.iter().filter(|it| !it.members.is_empty()) {
        let listed = group.setting(PARAM_NAMES)?.items()?;
        if listed.len() != group.members.len() {
            return None;
        }
        for (member, name) in group.members.iter().zip(listed) {
            let MemberId::Position(position) = member.id else {
                return None;
            };
            names.insert(position, name.as_str()?.to_owned());
        }
    }
    // Groups that were filled from two submodules can both have a `weight`.
    let distinct: HashSet<&String> = names.values().collect();
    if distinct.len() != names.len() {
        return None;
    }
    Some(names)
}

/// The optimizer that has these `param_groups`, if they are a list of dicts.
pub fn read_optimizer(param_groups: &Value) -> Option<Optimizer> {
    let groups = param_groups
        .items()?
        .iter()
        .map(read_group)
        .collect::<Option<_>>()?;
    Some(optimizer_of(groups))
}

/// The optimizer of `groups`, whose settings show its kind.
pub fn optimizer_of(groups: Vec<Group>) -> Optimizer {
    let all_have =
        |key| !groups.is_empty() && groups.iter().all(|group| group.setting(key).is_some());
    let kind = if all_have("betas") && all_have("eps") {
        OptimizerKind::Adam
    } else if all_have("momentum") && all_have("nesterov") {
        OptimizerKind::Sgd
    } else {
        OptimizerKind::Other
    };
    Optimizer { kind, groups }
}

/// One of `param_groups`, if it is a dict with string keys.
pub fn read_group(saved: &Value) -> Option<Group> {
    let mut group = Group::default();
    for (key, value) in saved.entries()? {
        let key = key.as_str()?;
        if key == PARAMS {
            group.members_position = Some(group.settings.len());
            group.members = value
                .items()?
                .iter()
                .map(read_member)
                .collect::<Option<_>>()?;
        } else {
            group.settings.push((key.into(), value));
        }
    }
    // Apex's and Transformer Engine's optimizers count here, and not for each parameter.
    group.step = group.setting(STEP).and_then(Value::as_u64);
    Some(group)
}

fn read_member(id: &Value) -> Option<Member> {
    let id = match id.as_str() {
        Some(name) => MemberId::Name(name.into()),
        None => MemberId::Position(id.as_i64()?),
    };
    Some(Member::new(id))
}

/// The `param_groups` of `optimizer`, which refer to its parameters as its members do.
pub fn write_groups(optimizer: &Optimizer) -> Value {
    let id = |member: &Member| match &member.id {
        MemberId::Name(name) => Value::from(name),
        MemberId::Position(position) => Value::from(*position),
    };
    let groups = optimizer.groups.iter();
    Value::list(groups.map(|group| write_group(group, Value::list(group.members.iter().map(id)))))
}

/// The state dict of `optimizer` with its parameters numbered from 0, as `Optimizer.state_dict` gives it.
///
/// `states` has the state of each member, group by group. A parameter that has had no gradient has an empty one.
pub fn write_state_dict(optimizer: &Optimizer, states: Vec<Vec<(String, Value)>>) -> Value {
    let mut groups = Vec::new();
    let mut first = 0;
    for group in &optimizer.groups {
        let end = first + group.members.len();
        groups.push(write_group(
            group,
            Value::list((first..end).map(Value::from)),
        ));
        first = end;
    }
    let numbered = states.into_iter().enumerate();
    let state = numbered
        .filter(|(_, state)| !state.is_empty())
        .map(|(position, state)| (position, Value::dict(state)));
    Value::dict([
        (STATE, Value::dict(state)),
        (PARAM_GROUPS, Value::list(groups)),
    ])
}

/// One of `param_groups`, which lists `params`.
pub fn write_group(group: &Group, params: Value) -> Value {
    let mut entries = group.settings.clone();
    let position = group
        .members_position
        .unwrap_or(usize::MAX)
        .min(entries.len());
    entries.insert(position, (PARAMS.into(), params));
    Value::dict(entries)
}

/// The scheduler that has this state dict, whoever's it is.
pub fn read_scheduler(state: &Value) -> Option<Scheduler> {
    const COUNTERS: [(&str, SchedulerKind); 3] = [
        ("last_epoch", SchedulerKind::Torch),
        ("last_batch_iteration", SchedulerKind::DeepSpeed),
        ("num_steps", SchedulerKind::Megatron),
    ];
    if !state.is_mapping() {
        return None;
    }
    let counter = COUNTERS
        .into_iter()
        .find(|(key, _)| state.get(key).is_some());
    let kind = counter.map_or(SchedulerKind::Other, |(_, kind)| kind);
    Some(Scheduler {
        kind,
        state: state.clone(),
    })
}

/// The loss scale in a state dict of `torch.amp.GradScaler`, which is empty if scaling is off.
pub fn read_grad_scaler(state: &Value) -> Option<LossScale> {
    Some(LossScale {
        scale: state.get("scale")?.as_f64()?,
        is_dynamic: true,
        good_steps: state
            .get("_growth_tracker")
            .and_then(|steps| steps.as_u64()),
    })
}

/// The state dict `scaler` of a `torch.amp.GradScaler`, at `scale`.
pub fn write_grad_scaler(scaler: &Value, scale: LossScale) -> Value {
    let scaler = scaler.with_entry("scale", scale.scale);
    scaler.with_entry("_growth_tracker", scale.good_steps.unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_saved_again_as_they_were() {
        let betas = Value::list([0.9.into(), 0.95.into()]);
        let params = Value::list(["w".into(), "b".into()]);
        let group = Value::dict([
            ("lr", 0.5.into()),
            (PARAMS, params),
            ("betas", betas),
            ("eps", 1e-8.into()),
        ]);
        let saved = Value::list([group]);
        let optimizer = read_optimizer(&saved).unwrap();
        assert_eq!(optimizer.kind, OptimizerKind::Adam);
        assert_eq!(
            optimizer.groups[0].members,
            [Member::named("w"), Member::named("b")]
        );
        assert_eq!(optimizer.groups[0].betas(), Some([0.9, 0.95]));
        assert_eq!(write_groups(&optimizer), saved);
    }
}
