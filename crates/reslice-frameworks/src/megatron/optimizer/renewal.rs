//! The dict of a template's optimizer, with the groups' settings, the step and the loss scale of another run.

use reslice_conventions::megatron::{GRAD_SCALER, OPTIMIZER};
use reslice_conventions::torch::{self, PARAM_GROUPS, STATE, STEP};
use reslice_core::{Error, Group, Loss, LossKind, Member, Notes, Result, Training, Value};
use reslice_handover::Handover;
use reslice_torch_zip::tensor_of;

use super::groups;
use super::torch_dist::COMMON_STEP;
use super::write::step_tensor;
use crate::common::tensor_parallel;
use crate::megatron::NAME;
use crate::megatron::write::is_megatrons;

/// A job finds its groups in a save by these settings, so they must stay the template's (`param_group_identifier_keys`
/// in megatron-core 0.19's `optimizer/optimizer.py`). A handover leaves the other such keys alone anyway.
const IDENTIFIERS: [&str; 4] = ["max_lr", "min_lr", "start_wd", "end_wd"];
/// The overflows that a loss scale still bears before it falls.
const HYSTERESIS: &str = "hysteresis_tracker";

pub(in crate::megatron) struct Renewal<'a> {
    /// Each of the template's groups that has parameters: as it was saved, and with the source's settings.
    groups: Vec<(Group, &'a Group)>,
    handover: &'a Handover,
}

impl<'a> Renewal<'a> {
    /// `template` is the run that the template was saved with.
    pub(in crate::megatron) fn new(
        template: &Training,
        handover: &'a Handover,
        notes: &Notes,
    ) -> Result<Self> {
        let pairs = template
            .groups()
            .cloned()
            .zip(handover.checkpoint.extras.training.groups());
        let groups: Vec<_> = pairs.filter(|(old, _)| !old.members.is_empty()).collect();
        let renewal = Self { groups, handover };
        for (old, new) in &renewal.groups {
            if renewal
                .successor(old)
                .is_some_and(|first| !groups::are_alike(first, new, &[STEP]))
            {
                return Err(Error::mismatch(format!(
                    "the source gives {} other settings than the parameters of a group that the template cannot tell from its own",
                    first_name(new)
                )));
            }
            renewal.report_overridden(old, new, notes);
        }
        Ok(renewal)
    }

    /// Megatron's scheduler sets each group's weight decay from the job's own flags as soon as it is loaded.
    fn report_overridden(&self, old: &Group, new: &Group, notes: &Notes) {
        let has_own_scheduler = !is_megatrons(&self.handover.source.training);
        let decay = has_own_scheduler.then_some("weight_decay");
        for key in IDENTIFIERS.into_iter().chain(decay) {
            let [theirs, ours] = [old, new].map(|group| group.setting(key).and_then(Value::as_f64));
            if let Some((theirs, ours)) = theirs.zip(ours).filter(|(theirs, ours)| theirs != ours) {
                let why = format!(
                    "Megatron takes this from the job's flags, so the group of {} goes from {ours} to {theirs}; a job whose schedule differs needs --override-opt-param-scheduler",
                    first_name(new)
                );
                notes.lose(Loss::new(LossKind::Groups, why).of([key]));
            }
        }
    }

    /// The dict of one optimizer of the chain. It may hold only the groups, or only the loss scale.
    pub(in crate::megatron) fn part(&self, part: &Value) -> Result<Value> {
        let part = match part.get(OPTIMIZER) {
            Some(inner) => part.with_entry(OPTIMIZER, self.torch_dict(&inner)?),
            None => self.torch_dict(part)?,
        };
        let part =
            tensor_parallel::with_loss_scale(&part, &self.handover.checkpoint.extras.training)?;
        let source = self.handover.source.training.remainder.get(NAME, OPTIMIZER);
        let hysteresis = source.and_then(|it| it.get(GRAD_SCALER)?.get(HYSTERESIS));
        let scaler = part
            .get(GRAD_SCALER)
            .filter(|it| it.get(HYSTERESIS).is_some());
        Ok(match scaler.zip(hysteresis) {
            Some((scaler, count)) => {
                part.with_entry(GRAD_SCALER, scaler.with_entry(HYSTERESIS, count))
            }
            None => part,
        })
    }

    fn torch_dict(&self, saved: &Value) -> Result<Value> {
        let Some(list) = saved.get(PARAM_GROUPS) else {
            return Ok(saved.clone());
        };
        let read = torch::read_optimizer(&list).unwrap_or_default().groups;
        let mut dicts = list.items().unwrap_or_default();
        for (dict, old) in dicts.iter_mut().zip(&read) {
            let settings = self.successor(old).map_or(&[][..], |new| &new.settings);
            for (key, value) in settings {
                if key != STEP && !IDENTIFIERS.contains(&key.as_str()) {
                    *dict = dict.with_entry(key, value.clone());
                }
            }
            // An empty group counts too, and the loader wants one step in all of them.
            if let Some(step) = old.setting(STEP).filter(|step| !step.is_none()) {
                *dict = dict.with_entry(STEP, self.step_like(step)?);
            }
        }
        let mut renewed = saved.with_entry(PARAM_GROUPS, Value::list(dicts));
        if let Some(state) = saved.get(STATE)
            && let Some(step) = state.get(COMMON_STEP)
        {
            renewed =
                renewed.with_entry(STATE, state.with_entry(COMMON_STEP, self.step_like(&step)?));
        }
        Ok(renewed)
    }

    /// What has become of a group. Ranks list their groups in different orders, so the settings must tell which it is.
    fn successor(&self, saved: &Group) -> Option<&'a Group> {
        let mut pairs = self.groups.iter();
        let found = pairs.find(|(old, _)| groups::are_alike(old, saved, &[STEP]));
        found.map(|(_, new)| *new)
    }

    /// The updates that every parameter has had.
    pub(super) fn step(&self) -> Result<u64> {
        let first = self.groups.first().and_then(|(_, new)| new.step);
        let mut groups = self.groups.iter();
        let other = groups.find(|(_, new)| new.step.is_none() || new.step != first);
        match (first, other) {
            (Some(step), None) => Ok(step),
            _ => Err(Error::mismatch(format!(
                "Megatron counts one step for all parameters, but the source has none, or another one, in the group of {}",
                other.map_or("", |(_, new)| first_name(new))
            ))),
        }
    }

    fn step_like(&self, old: &Value) -> Result<Value> {
        let step = self.step()?;
        match (tensor_of(old), old.as_i64()) {
            (Some(_), _) => step_tensor(step),
            (None, Some(_)) => Ok(step.into()),
            (None, None) => Ok((step as f64).into()),
        }
    }
}

fn first_name(group: &Group) -> &str {
    group
        .members
        .first()
        .and_then(Member::name)
        .unwrap_or_default()
}
