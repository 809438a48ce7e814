//! The moments, the steps and the settings of each trained parameter.

use std::collections::{HashMap, HashSet};

use reslice_conventions::torch::{PARAM_NAMES, STEP};
use reslice_core::{Checkpoint, Entry, Error, Group, Notes, Result, Role, Tensor, Value};

use crate::Handover;
use crate::algorithm::{self, Algorithm};
use crate::names::Translation;
use crate::numbers::{count_tensor, count_value};
use crate::state::{NamedState, Side, is_master, weights};
use crate::weights::in_dtype_of;

/// Settings that say how a job runs its optimizer, or builds its groups, and not what the optimizer computes.
const SETTINGS_OF_JOB: [&str; 14] = [
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "decoupled_weight_decay",
    PARAM_NAMES,
    STEP,
    "name",
    "wd_mult",
    "lr_mult",
    "is_expert_parallel",
    "is_decoupled_lr",
    "default_config",
    "moe",
];

/// For each of the template's groups, the number of a source group with its parameters. `None` for an empty one.
pub(crate) type GroupMap = Vec<Option<usize>>;

/// `template` is the template under its parameters' names.
pub(crate) fn carry(
    handover: &mut Handover,
    template: &Checkpoint,
    notes: &Notes,
) -> Result<GroupMap> {
    let theirs = NamedState::of(template);
    theirs.check_all_are_in_groups(Side::Template)?;
    let source = closest_form(&handover.forms, &theirs);
    let ours = NamedState::of(source);
    ours.check_all_are_in_groups(Side::Source)?;
    let names = pair_up(&ours, &theirs)?;
    for &name in &theirs.trained {
        check_parameter(name, names[name], (source, &ours), (template, &theirs))?;
    }
    let steps = steps(&ours, &names)?;
    let source_weights: HashMap<&str, &Tensor> = weights(source)
        .map(|entry| (entry.name.as_str(), &entry.tensor))
        .collect();

    for (entry, named) in handover
        .checkpoint
        .entries
        .iter_mut()
        .zip(&template.entries)
    {
        let Role::State { of, key } = &named.role else {
            continue;
        };
        let Some(&own) = names.get(of.as_str()) else {
            continue;
        };
        entry.tensor = if key == STEP {
            count_tensor(step_of(of, &steps)?, &entry.tensor)?
        } else {
            let master = ours.master(own).or(source_weights.get(own).copied());
            let value = if is_master(key) {
                master
            } else {
                ours.tensor(own, key)
            };
            // The save may call it by its parameter's number, which says nothing in a message.
            new_state(&Entry::state(of, key, named.tensor.clone()), value, notes)?
        };
    }

    let source_groups: Vec<&Group> = source.extras.training.groups().collect();
    let groups = handover
        .checkpoint
        .extras
        .training
        .optimizers
        .iter_mut()
        .flat_map(|optimizer| &mut optimizer.groups);
    let mut map = GroupMap::new();
    for (group, named) in groups.zip(template.extras.training.groups()) {
        let members = named.members.iter().filter_map(|member| member.name());
        let trained: Vec<&str> = members.filter(|name| names.contains_key(name)).collect();
        let number = source_group(group, &trained, &names, &ours)?;
        carry_settings(
            group,
            source_groups.get(number.unwrap_or(0)).copied(),
            number.is_some(),
        );
        carry_steps(group, named, &trained, &steps)?;
        map.push(number);
    }
    Ok(map)
}

/// The first form in which the source has state for the most of the template's parameters.
fn closest_form<'a>(forms: &'a [Checkpoint], theirs: &NamedState) -> &'a Checkpoint {
    let fitting = |form: &&Checkpoint| {
        let ours = NamedState::of(form);
        let translation =
            Translation::new(theirs.trained.iter().copied(), ours.trained.iter().copied());
        let fits = |name: &&&str| {
            translation
                .of(name)
                .is_some_and(|own| ours.shape(own) == theirs.shape(name))
        };
        theirs.trained.iter().filter(fits).count()
    };
    forms.iter().rev().max_by_key(fitting).unwrap_or(&forms[0])
}

/// The source's name for each parameter that the template trains.
fn pair_up<'a>(
    ours: &NamedState<'a>,
    theirs: &NamedState<'a>,
) -> Result<HashMap<&'a str, &'a str>> {
    let only_in = |name: &str, side: Side| {
        Error::mismatch(format!(
            "only {side} trains {name}; the two jobs must train the same parameters, and each must have had a gradient"
        ))
    };
    let translation =
        Translation::new(theirs.trained.iter().copied(), ours.trained.iter().copied());
    let mut names = HashMap::new();
    for &name in &theirs.trained {
        names.insert(
            name,
            translation
                .of(name)
                .ok_or_else(|| only_in(name, Side::Template))?,
        );
    }
    let paired: HashSet<&str> = names.values().copied().collect();
    match ours.trained.iter().find(|name| !paired.contains(*name)) {
        Some(name) => Err(only_in(name, Side::Source)),
        None => Ok(names),
    }
}

fn check_parameter(
    name: &str,
    own_name: &str,
    source: (&Checkpoint, &NamedState),
    template: (&Checkpoint, &NamedState),
) -> Result<()> {
    fn algorithm<'a>(
        name: &str,
        (checkpoint, state): (&'a Checkpoint, &NamedState<'a>),
    ) -> Option<Algorithm<'a>> {
        let (_, group, _) = state.member(name)?;
        Some(Algorithm {
            state_keys: state.moments(name).map(|(key, _)| key).collect(),
            group,
            extras: &checkpoint.extras,
        })
    }
    match algorithm(own_name, source).zip(algorithm(name, template)) {
        Some((ours, _)) if ours.group.settings.is_empty() => Err(Error::incomplete(format!(
            "the source does not record the learning rate and the other settings of {own_name}"
        ))),
        Some((ours, theirs)) => algorithm::check_same(name, &ours, &theirs),
        None => Ok(()),
    }
}

/// How many updates each of the template's parameters has had, as far as the source counts them.
fn steps<'a>(ours: &NamedState, names: &HashMap<&'a str, &str>) -> Result<HashMap<&'a str, u64>> {
    let mut steps = HashMap::new();
    for (&name, &own) in names {
        let Some((_, group, member)) = ours.member(own) else {
            continue;
        };
        let plain = member.plain_state.iter().find(|(key, _)| key == STEP);
        let step = match (plain, group.step, ours.tensor(own, STEP)) {
            (Some((_, step)), ..) => step.as_f64().map(|step| step as u64),
            (None, None, Some(tensor)) => reslice_exec::read_count(tensor)?,
            (None, common, _) => common,
        };
        steps.extend(step.map(|step| (name, step)));
    }
    Ok(steps)
}

fn step_of(name: &str, steps: &HashMap<&str, u64>) -> Result<u64> {
    let step = steps.get(name).copied();
    step.ok_or_else(|| {
        Error::incomplete(format!(
            "the source does not record the optimizer's step for {name}, which the template has"
        ))
    })
}

fn new_state(entry: &Entry, value: Option<&Tensor>, notes: &Notes) -> Result<Tensor> {
    let Some(value) = value else {
        return Err(Error::mismatch(format!(
            "the source has nothing for {}",
            entry.name
        )));
    };
    if value.dtype().size() > entry.tensor.dtype().size() {
        notes.warn(format!(
            "the new job keeps the optimizer's state in {}, so the source's {} is rounded",
            entry.tensor.dtype(),
            value.dtype()
        ));
    }
    // ZeRO keeps a scalar such as NAdam's `mu_product` in another shape than torch does.
    if value.element_count() == 1 && entry.tensor.element_count() == 1 {
        return in_dtype_of(entry, &value.reshape(entry.tensor.shape().into())?);
    }
    in_dtype_of(entry, value)
}

/// The source group whose settings the parameters `trained` of `group` all have.
fn source_group(
    group: &Group,
    trained: &[&str],
    names: &HashMap<&str, &str>,
    ours: &NamedState,
) -> Result<Option<usize>> {
    let mut members = trained
        .iter()
        .filter_map(|name| Some((name, ours.member(names[name])?)));
    let Some((first, (number, settings, _))) = members.next() else {
        return Ok(None);
    };
    for (name, (_, other, _)) in members.filter(|(_, (own, ..))| *own != number) {
        let mut keys = group
            .settings
            .iter()
            .map(|(key, _)| key)
            .filter(|key| !SETTINGS_OF_JOB.contains(&key.as_str()));
        if let Some(key) = keys.find(|key| !are_equal(settings.setting(key), other.setting(key))) {
            return Err(Error::mismatch(format!(
                "the template has {first} and {name} in one group, but they differ in `{key}` in the source; give the new job the source's groups"
            )));
        }
    }
    Ok(Some(number))
}

/// A weight decay of 0 is one of 0.0.
fn are_equal(a: Option<&Value>, b: Option<&Value>) -> bool {
    let number = |value: Option<&Value>| value?.as_f64();
    a == b || (number(a).is_some() && number(a) == number(b))
}

/// An empty group takes only the rates, which a job may log.
fn carry_settings(group: &mut Group, source: Option<&Group>, has_parameters: bool) {
    for (key, value) in &mut group.settings {
        let is_carried =
            !SETTINGS_OF_JOB.contains(&key.as_str()) && (has_parameters || key.ends_with("lr"));
        if let Some(new) = source
            .and_then(|source| source.setting(key))
            .filter(|_| is_carried)
        {
            *value = new.clone();
        }
    }
}

/// Sets the steps that are no tensors: a parameter's plain one, and that of a group.
fn carry_steps(
    group: &mut Group,
    named: &Group,
    trained: &[&str],
    steps: &HashMap<&str, u64>,
) -> Result<()> {
    for (member, named) in group.members.iter_mut().zip(&named.members) {
        for (key, value) in &mut member.plain_state {
            let name = named.name().unwrap_or_default();
            if key != STEP {
                return Err(Error::unsupported(format!(
                    "the template's optimizer keeps `{key}` for {name}, which is no tensor and no step"
                )));
            }
            *value = count_value(step_of(name, steps)?, value)?;
        }
    }
    let Some(first) = trained.first() else {
        return Ok(());
    };
    let other = trained
        .iter()
        .find(|name| steps.get(*name) != steps.get(first));
    group.step = steps.get(first).copied().filter(|_| other.is_none());
    if let Some((_, value)) = group.settings.iter_mut().find(|(key, _)| key == STEP) {
        if let Some(other) = other {
            return Err(Error::mismatch(format!(
                "the template counts one step for {first} and {other}, but they differ in their step in the source"
            )));
        }
        *value = count_value(step_of(first, steps)?, value)?;
    }
    Ok(())
}
