//! From the optimizer of the whole model to each rank's numbered parameters.

use std::collections::HashMap;

use reslice_conventions::{megatron, torch};
use reslice_core::{DType, Group, Member, Rank, Result, Role, Span, Tensor, Training, Value};
use reslice_torch_zip::tensor_value;

use super::{Grouping, has_master, with_contents};
use crate::common::tensor_parallel::{Param, cannot_carry, own_placement};

/// Describes the optimizer in each rank's file.
pub(crate) struct OptimizerWriter<'a> {
    groups: &'a [Group],
    /// Each parameter, and the number of its group.
    members: HashMap<&'a str, (usize, &'a Member)>,
    /// The source's dict without state, groups and masters.
    empty: Value,
    grouping: Grouping,
}

impl<'a> OptimizerWriter<'a> {
    /// The writer for `params`, or `None` if they have no state and the run has no optimizer of this family's.
    ///
    /// A job matches state to parameters by their order alone, and two like moments that are swapped load without an
    /// error. Only the rank files of the family `owner` show that order, so any other source's state is refused.
    pub(crate) fn new(
        training: &'a Training,
        owner: &str,
        params: &[Param],
        grouping: Grouping,
    ) -> Result<Option<Self>> {
        let is_own = own_placement(training, owner).is_some();
        let empty = training.remainder.get(owner, megatron::OPTIMIZER);
        let (true, Some(empty), [optimizer]) = (is_own, empty, training.optimizers.as_slice())
        else {
            if params.iter().all(|param| param.state.is_empty()) {
                return Ok(None);
            }
            return Err(cannot_carry(if is_own {
                "the optimizer, which holds tensors that belong to no parameter"
            } else {
                "the optimizer, whose order of parameters in the job is not known"
            }));
        };
        let mut members = HashMap::new();
        for (index, group) in optimizer.groups.iter().enumerate() {
            for member in &group.members {
                members.extend(member.name().map(|name| (name, (index, member))));
            }
        }
        Ok(Some(Self {
            groups: &optimizer.groups,
            members,
            empty: with_loss_scale(empty, training)?,
            grouping,
        }))
    }

    /// The optimizer of the tensor-parallel rank `tp_rank` of a stage that holds `params`.
    pub(crate) fn of_rank(&self, params: &[Param], tp_rank: Rank) -> Result<Value> {
        let mut groups: Vec<_> = self.groups.iter().map(|it| (it, Vec::new())).collect();
        for param in params {
            groups[self.group_of(param)?].1.push(param);
        }
        let plain_state = |param: &Param| {
            let member = self.members.get(param.weight.name.as_str());
            Ok(member.map_or(Vec::new(), |(_, it)| it.plain_state.clone()))
        };
        optimizer_dict(&self.empty, &groups, plain_state, tp_rank)
    }

    /// The group in which the job builds `param`. Its state must come from that group.
    fn group_of(&self, param: &Param) -> Result<usize> {
        let name = param.weight.name.as_str();
        let Some(in_job) = (self.grouping)(self.groups, &param.weight) else {
            return Err(cannot_carry(&format!(
                "the optimizer, which has no single group for {name}"
            )));
        };
        match self.members.get(name) {
            Some(&(in_source, _)) if in_source == in_job => Ok(in_job),
            None if param.state.is_empty() => Ok(in_job),
            _ => Err(cannot_carry(&format!(
                "the state of {name}, which the job would put in another group"
            ))),
        }
    }
}

/// `empty`, which is an optimizer's dict, with the loss scale of `training`.
pub(crate) fn with_loss_scale(empty: &Value, training: &Training) -> Result<Value> {
    let Some(loss_scale) = &training.loss_scale else {
        return Ok(empty.clone());
    };
    let bytes = (loss_scale.scale as f32).to_le_bytes().to_vec();
    let scale = Tensor::stored(Span::memory("the loss scale", bytes), DType::F32, vec![1])?;
    Ok(megatron::write_loss_scale(
        empty,
        loss_scale,
        tensor_value(scale),
    ))
}

/// `empty` with these groups, and with what the rank `tp_rank` holds of their parameters' state.
pub(crate) fn optimizer_dict(
    empty: &Value,
    filled_groups: &[(&Group, Vec<&Param>)],
    plain_state: impl Fn(&Param) -> Result<Vec<(String, Value)>>,
    tp_rank: Rank,
) -> Result<Value> {
    let mut state = Vec::new();
    let mut groups = Vec::new();
    let mut masters = Vec::new();
    let mut first_number = 0;
    for (group, params) in filled_groups {
        let numbers = first_number..first_number + params.len();
        first_number = numbers.end;
        let mut own_masters = Vec::new();
        for (number, param) in numbers.clone().zip(params) {
            let mut own = plain_state(param)?;
            own.extend(state_of(param, tp_rank, &mut own_masters)?);
            if !own.is_empty() {
                state.push((number, Value::dict(own)));
            }
        }
        groups.push(torch::write_group(
            group,
            Value::list(numbers.map(Value::from)),
        ));
        masters.push(Value::list(own_masters));
    }
    Ok(with_contents(
        empty,
        Value::dict(state),
        Value::list(groups),
        Value::list(masters),
    ))
}

/// One rank's tensors of the state of `param`. Its master goes to `masters`.
fn state_of(
    param: &Param,
    tp_rank: Rank,
    masters: &mut Vec<Value>,
) -> Result<Vec<(String, Value)>> {
    let name = param.weight.name.as_str();
    let mut own = Vec::new();
    for entry in &param.state {
        let Role::State { key, .. } = &entry.role else {
            continue;
        };
        let piece = param.piece(entry, tp_rank)?;
        if key != megatron::MASTER_KEY {
            own.push((key.clone(), piece));
        } else if has_master(&param.weight) {
            masters.push(piece);
        } else {
            let dtype = param.weight.tensor.dtype();
            return Err(cannot_carry(&format!(
                "the optimizer: {name} would be {dtype}, but the optimizer is one for 16 bits"
            )));
        }
    }
    Ok(own)
}
