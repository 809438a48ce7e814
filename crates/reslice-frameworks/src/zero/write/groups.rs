//! Gathering a checkpoint's weights and optimizer state into the groups that DeepSpeed flattens.

use std::collections::{HashMap, HashSet};

use reslice_conventions::torch;
use reslice_core::{
    Checkpoint, DType, Entry, Error, Member, Optimizer, OptimizerKind, Result, Role, Tensor, Value,
};
use reslice_torch_zip::tensor_value;

use crate::WriteOptions;
use crate::common::support::in_parallel;
use crate::zero::groups::{Group, Param};
use crate::zero::job::Job;
use crate::zero::optimizer_file::{STEP, Scalar};

/// The state under which Megatron keeps a weight's master.
const MASTER_STATE: &str = "fp32_param";

type Scalars = Vec<(String, Scalar)>;

pub(super) struct Gatherer<'a> {
    checkpoint: &'a Checkpoint,
    weights: HashMap<&'a str, &'a Entry>,
    /// Each parameter's optimizer state, by key.
    states: HashMap<&'a str, Vec<(&'a str, &'a Tensor)>>,
    left_out: &'a [String],
    is_deepspeed: bool,
}

impl<'a> Gatherer<'a> {
    pub(super) fn new(checkpoint: &'a Checkpoint, job: &Job, options: &'a WriteOptions) -> Self {
        let mut weights = HashMap::new();
        let mut states: HashMap<_, Vec<_>> = HashMap::new();
        for entry in &checkpoint.entries {
            if let Role::State { of, key } = &entry.role {
                states
                    .entry(&**of)
                    .or_default()
                    .push((&**key, &entry.tensor));
            } else if entry.role.is_model() {
                weights.insert(&*entry.name, entry);
            }
        }
        Self {
            checkpoint,
            weights,
            states,
            left_out: &options.changes.left_out,
            is_deepspeed: job.is_deepspeed(),
        }
    }

    /// A group for each of `optimizer`'s, in order.
    pub(super) fn groups(&self, optimizer: &Optimizer) -> Result<Vec<Group>> {
        let groups = optimizer
            .groups
            .iter()
            .map(|group| self.group(group, optimizer.kind));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        self.check_all_state_is_placed(&groups)?;
        Ok(groups)
    }

    fn group(&self, group: &reslice_core::Group, kind: OptimizerKind) -> Result<Group> {
        let mut members = Vec::new();
        for member in &group.members {
            let name = member.name().unwrap_or_default();
            let Some(&weight) = self.weights.get(name) else {
                return Err(Error::incomplete(format!(
                    "the optimizer trains {name}, but there is no such weight; a job needs both to resume"
                )));
            };
            // torch lets a group list a frozen weight. DeepSpeed leaves it out of the flat tensor.
            let is_frozen = weight.parameter.is_some_and(|parameter| parameter.frozen);
            if !is_frozen || self.states.contains_key(name) {
                members.push((member, weight));
            }
        }
        let scalar_keys = self.scalar_keys(&members);
        let params = members
            .iter()
            .map(|(_, weight)| self.param(weight, &scalar_keys));
        let params = params.collect::<Result<Vec<_>>>()?;
        let has_stepped = group.step.is_some_and(|step| step > 0);
        check_moments(&params, kind == OptimizerKind::Adam && has_stepped)?;

        let mut scalars = self.shared_scalars(&members, &scalar_keys)?;
        // Apex counts in the group, and a DeepSpeed job with Apex goes on doing so.
        let counts_in_group = self.is_deepspeed && group.setting(STEP).is_some();
        let has_step = scalars.iter().any(|(key, _)| key == STEP);
        if let Some(step) = group.step
            && !has_step
            && !counts_in_group
        {
            scalars.insert(0, (STEP.into(), Scalar::of_step(step)));
        }

        let settings = if !group.settings.is_empty() {
            Some(torch::write_group(group, Value::none()))
        } else if self.is_deepspeed {
            None
        } else {
            return Err(Error::unsupported(
                "the source does not record its optimizer's learning rate and other settings, which DeepSpeed loads",
            ));
        };
        Ok(Group {
            settings,
            scalars,
            parts: vec![params],
        })
    }

    fn state_of(&self, weight: &Entry) -> &[(&'a str, &'a Tensor)] {
        self.states.get(&*weight.name).map_or(&[], Vec::as_slice)
    }

    /// The kinds of state that are one number for a parameter, and not one for each of its elements.
    fn scalar_keys<'m>(&'m self, members: &[(&'m Member, &Entry)]) -> HashSet<&'m str> {
        let mut keys = HashSet::from([STEP]);
        for (member, weight) in members {
            keys.extend(member.plain_state.iter().map(|(key, _)| &**key));
            for (key, tensor) in self.state_of(weight) {
                let is_number = tensor.element_count() == 1 && tensor.refusal().is_none();
                if is_number && tensor.shape() != weight.tensor.shape() {
                    keys.insert(*key);
                }
            }
        }
        keys
    }

    fn param(&self, weight: &Entry, scalar_keys: &HashSet<&str>) -> Result<Param> {
        let name = &weight.name;
        let mut param = Param {
            name: name.clone(),
            master: self.widened(&weight.tensor)?,
            moments: Vec::new(),
        };
        for &(key, tensor) in self.state_of(weight) {
            if scalar_keys.contains(key) {
                continue;
            }
            if let Some(why) = tensor.refusal().or(weight.tensor.refusal()) {
                return Err(why.clone().in_tensor(name));
            }
            if tensor.shape() != weight.tensor.shape() {
                return Err(Error::unsupported(format!(
                    "{name} is {} but its {key} is {tensor}; ZeRO needs state that is shaped like its weight",
                    weight.tensor
                )));
            }
            if key == MASTER_STATE && !self.is_deepspeed {
                param.master = tensor.clone();
            } else {
                param.moments.push((key.into(), self.widened(tensor)?));
            }
        }
        Ok(param)
    }

    /// ZeRO's optimizer works in fp32, unless a DeepSpeed job chose otherwise.
    fn widened(&self, tensor: &Tensor) -> Result<Tensor> {
        if !self.is_deepspeed && matches!(tensor.dtype(), DType::F16 | DType::BF16) {
            tensor.cast(DType::F32)
        } else {
            Ok(tensor.clone())
        }
    }

    /// The step and the like, of which a flat tensor has one for all its parameters.
    fn shared_scalars(
        &self,
        members: &[(&Member, &Entry)],
        keys: &HashSet<&str>,
    ) -> Result<Scalars> {
        let each = in_parallel(members, |(member, weight)| {
            self.scalars(member, weight, keys)
        });
        let mut shared: Option<(&Entry, Scalars)> = None;
        for ((_, weight), scalars) in members.iter().zip(each) {
            let scalars = scalars?;
            match &shared {
                _ if scalars.is_empty() => {}
                None => shared = Some((weight, scalars)),
                Some((first, expected)) => {
                    if let Some((key, _)) = expected.iter().find(|it| !scalars.contains(it)) {
                        return Err(Error::unsupported(format!(
                            "{} and {} share a group but differ in their {key}, of which ZeRO keeps one for a group",
                            first.name, weight.name
                        )));
                    }
                }
            }
        }
        Ok(shared.map(|(_, scalars)| scalars).unwrap_or_default())
    }

    /// One parameter's, each in the type that it was saved in.
    fn scalars(&self, member: &Member, weight: &Entry, keys: &HashSet<&str>) -> Result<Scalars> {
        let mut scalars = Scalars::new();
        for &(key, tensor) in self.state_of(weight) {
            if keys.contains(key)
                && let Some(scalar) = Scalar::of(&tensor_value(tensor.clone()))?
            {
                scalars.push((key.into(), scalar));
            }
        }
        for (key, value) in &member.plain_state {
            let plain = Scalar::Plain(value.clone());
            match scalars.iter_mut().find(|(other, _)| other == key) {
                Some((_, scalar)) => *scalar = plain,
                None => scalars.push((key.clone(), plain)),
            }
        }
        Ok(scalars)
    }

    /// Fails if there is state outside the groups, or if an edit left out a moment of a weight within them.
    fn check_all_state_is_placed(&self, groups: &[Group]) -> Result<()> {
        let params = groups.iter().flat_map(|group| &group.parts[0]);
        let trained: HashSet<&str> = params.map(|param| &*param.name).collect();
        for entry in &self.checkpoint.entries {
            if let Role::State { of, .. } = &entry.role
                && !trained.contains(&**of)
            {
                return Err(Error::mismatch(format!(
                    "{} is state of {of}, which is in none of the optimizer's groups",
                    entry.name
                )));
            }
        }
        for name in self.left_out {
            let state = name
                .strip_prefix("optimizer.")
                .and_then(|rest| rest.rsplit_once('.'));
            if let Some((of, key)) = state
                && key != STEP
                && trained.contains(of)
            {
                return Err(Error::invalid(format!(
                    "{name} was left out, but the job needs it to go on training {of}"
                )));
            }
        }
        Ok(())
    }
}

/// Fails unless all of a group's parameters have the same moments, and Adam's two if it `needs_two`.
fn check_moments(params: &[Param], needs_two: bool) -> Result<()> {
    let Some(fullest) = params.iter().max_by_key(|param| param.moments.len()) else {
        return Ok(());
    };
    if needs_two && fullest.moments.len() < 2 {
        return Err(Error::incomplete(format!(
            "{} lacks Adam's two moments, which the job needs to go on training it",
            fullest.name
        )));
    }
    for (key, _) in &fullest.moments {
        if let Some(param) = params.iter().find(|param| param.moment(key).is_none()) {
            return Err(Error::incomplete(format!(
                "{} has no {key}, but others of its group do",
                param.name
            )));
        }
    }
    Ok(())
}
