//! One rank's `*optim_states.pt` file.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{DType, Error, Location, Optional, Rank, Result, Span, Tensor, Value};
use reslice_torch_zip::{tensor_of, tensor_value};

use super::files::load;
use super::model_file::{FLAT_LIMIT, named, rank_count};

pub(super) const STATE_DICT: &str = "optimizer_state_dict";
pub(super) const GROUP_MASTERS: &str = "single_partition_of_fp32_groups";
pub(super) const GROUP_OPTIMIZER: &str = "base_optimizer_state";
pub(super) const STAGE3_MASTERS: &str = "fp32_flat_groups";
pub(super) const STEP: &str = "step";
/// The most kinds of state for one parameter. Adam has three.
pub(super) const STATE_LIMIT: usize = 32;
/// The most settings of one parameter group.
const SETTING_LIMIT: usize = 256;

/// What is kept of each rank's file. It holds no part of the pickle.
pub(super) struct RankState {
    pub(super) file: Location,
    /// Stage 3 cuts each parameter; the others cut each group.
    pub(super) cuts_parameters: bool,
    pub(super) flats: Vec<Flat>,
}

/// A rank's part of a group or sub-group.
pub(super) struct Flat {
    pub(super) master: Tensor,
    pub(super) moments: Vec<(Arc<str>, Tensor)>,
    pub(super) step: Option<f64>,
    pub(super) partition_count: Option<Rank>,
}

pub(super) struct OptimizerFile {
    pub(super) location: Location,
    pub(super) root: Value,
    /// The ZeRO optimizer's own state dict.
    pub(super) zero: Value,
}

impl OptimizerFile {
    pub(super) fn open(location: &Location) -> Result<Self> {
        let root = load(location)?;
        let zero = root.get(STATE_DICT).filter(Value::is_mapping);
        let zero =
            zero.ok_or_else(|| Error::damaged(location, "it has no `optimizer_state_dict`"))?;
        if zero
            .get("ds_zero_partition_groups")
            .is_some_and(|groups| !groups.is_none())
        {
            return Err(auto_ep(location));
        }
        Ok(Self {
            location: location.clone(),
            root,
            zero,
        })
    }

    pub(super) fn rank_state(&self) -> Result<RankState> {
        let masters = self
            .zero
            .get(STAGE3_MASTERS)
            .or_else(|| self.zero.get(GROUP_MASTERS));
        let masters = masters.and_then(|list| list.items());
        let Some(masters) = masters.filter(|list| list.len() <= FLAT_LIMIT) else {
            return Err(self.damaged(format!(
                "it has no list `{GROUP_MASTERS}` or `{STAGE3_MASTERS}` of at most {FLAT_LIMIT} tensors"
            )));
        };
        let states = self.states();
        let counts = self.zero.get("partition_count");
        let shared_step = self.shared_step()?;
        let flat = |(index, master): (usize, &Value)| {
            let state = FlatState::of(&self.location, states.get(&index))?;
            let count = counts
                .as_ref()
                .map(|counts| counts.item(index).unwrap_or_else(|| counts.clone()));
            Ok(Flat {
                master: self.master(index, master)?,
                step: state.step().and_then(Scalar::number).or(shared_step),
                moments: state.moments,
                partition_count: count
                    .map(|count| rank_count(&self.location, "partition_count", &count))
                    .transpose()?,
            })
        };
        let flats = masters
            .iter()
            .enumerate()
            .map(flat)
            .collect::<Result<_>>()?;
        Ok(RankState {
            file: self.location.clone(),
            cuts_parameters: self.zero.get(STAGE3_MASTERS).is_some(),
            flats,
        })
    }

    /// The inner optimizer's state for each flat tensor that has one.
    pub(super) fn states(&self) -> HashMap<usize, Value> {
        let Some(inner) = self.inner() else {
            return HashMap::new();
        };
        match inner.items() {
            // An elastic save has a plain list.
            Some(states) => states.into_iter().enumerate().collect(),
            None => numbered_states(&inner),
        }
    }

    /// Absent from elastic saves.
    pub(super) fn param_groups(&self) -> Option<Value> {
        self.inner()?.get("param_groups")
    }

    fn inner(&self) -> Option<Value> {
        self.zero
            .get(GROUP_OPTIMIZER)
            .or_else(|| self.zero.get(STATE_DICT))
    }

    /// Apex's optimizers count steps in the group.
    fn shared_step(&self) -> Result<Option<f64>> {
        let step = self
            .zero
            .get("base_optimizer_state_step")
            .or_else(|| self.param_groups()?.item(0)?.get(STEP));
        let step = Scalar::of(&step.unwrap_or_default()).optional()?.flatten();
        Ok(step.and_then(|step| step.number()))
    }

    fn master(&self, index: usize, value: &Value) -> Result<Tensor> {
        let master = tensor_of(value)
            .ok_or_else(|| self.damaged(format!("its flat tensor {index} is no tensor")))?;
        match master.refusal() {
            Some(why) => Err(why.clone()),
            None if master.ndim() != 1 => {
                Err(self.damaged(format!("its flat tensor {index} is {master}, not 1-D")))
            }
            None => Ok(master),
        }
    }

    fn damaged(&self, reason: String) -> Error {
        Error::damaged(&self.location, reason)
    }
}

pub(super) fn auto_ep(file: &Location) -> Error {
    Error::unsupported(format!(
        "{file}: saves of AutoEP jobs are not supported; use DeepSpeed's ds_to_universal.py"
    ))
}

/// The `state` of a torch optimizer's state dict.
pub(super) fn numbered_states(optimizer: &Value) -> HashMap<usize, Value> {
    let states = optimizer
        .get("state")
        .and_then(|state| state.entries())
        .unwrap_or_default();
    states
        .into_iter()
        .filter_map(|(index, state)| Some((index.as_u64()? as usize, state)))
        .collect()
}

/// A parameter group's settings, and the numbers of its flat tensors.
pub(super) struct Membership {
    pub(super) settings: Option<Value>,
    pub(super) flats: Vec<usize>,
}

/// The groups that `flat_count` flat tensors belong to. Without `param_groups` each is a group of its own.
pub(super) fn memberships(
    file: &Location,
    param_groups: Option<Value>,
    flat_count: usize,
) -> Result<Vec<Membership>> {
    let Some(groups) = param_groups else {
        return Ok((0..flat_count)
            .map(|flat| Membership {
                settings: None,
                flats: vec![flat],
            })
            .collect());
    };
    let unfit = || {
        Error::damaged(
            file,
            format!("its `param_groups` do not list {flat_count} flat tensors in order"),
        )
    };
    let mut found = Vec::new();
    let mut next = 0;
    for group in groups
        .items()
        .filter(|groups| groups.len() <= FLAT_LIMIT)
        .ok_or_else(unfit)?
    {
        let setting_count = group
            .entry_count()
            .filter(|count| *count <= SETTING_LIMIT)
            .ok_or_else(unfit)?;
        // Before torch 1.6 the list held addresses, so only its length counts.
        let count = group
            .get("params")
            .and_then(|params| params.item_count())
            .ok_or_else(unfit)?;
        if count > flat_count - next {
            return Err(unfit());
        }
        found.push(Membership {
            settings: (setting_count > 1).then_some(group),
            flats: (next..next + count).collect(),
        });
        next += count;
    }
    if next == flat_count {
        Ok(found)
    } else {
        Err(unfit())
    }
}

/// The inner optimizer's state for one flat tensor.
#[derive(Default)]
pub(super) struct FlatState {
    pub(super) moments: Vec<(Arc<str>, Tensor)>,
    pub(super) scalars: Vec<(String, Scalar)>,
}

impl FlatState {
    pub(super) fn of(file: &Location, dict: Option<&Value>) -> Result<Self> {
        let mut state = Self::default();
        let Some(dict) = dict else { return Ok(state) };
        if dict.entry_count().is_some_and(|count| count > STATE_LIMIT) {
            return Err(Error::limit(format!(
                "{file}: a parameter has over {STATE_LIMIT} kinds of optimizer state"
            )));
        }
        for (key, value) in named(file, "state", dict)? {
            match tensor_of(&value) {
                Some(tensor) if tensor.ndim() > 0 && key != STEP => {
                    state.moments.push((key.into(), tensor))
                }
                _ => match Scalar::of(&value)? {
                    Some(scalar) => state.scalars.push((key, scalar)),
                    None => state.moments.push((
                        key.as_str().into(),
                        not_elementwise(file, &key, DType::F32, &[0]),
                    )),
                },
            }
        }
        Ok(state)
    }

    fn step(&self) -> Option<&Scalar> {
        self.scalars
            .iter()
            .find(|(key, _)| key == STEP)
            .map(|(_, step)| step)
    }
}

/// State that does not have one element for each of the master's, such as the scales of an 8-bit optimizer.
pub(super) fn not_elementwise(file: &Location, key: &str, dtype: DType, shape: &[u64]) -> Tensor {
    let why = format!(
        "{file}: the optimizer state `{key}` is not laid out like the weights, so it cannot be joined"
    );
    Tensor::refused(dtype, shape.into(), Error::unsupported(why))
}

/// State that is the same on all ranks, such as Adam's step. It keeps the type that it was saved in.
#[derive(Clone, PartialEq)]
pub(super) enum Scalar {
    Tensor {
        dtype: DType,
        shape: Vec<u64>,
        bytes: Vec<u8>,
    },
    Plain(Value),
}

impl Scalar {
    /// A step as torch's Adam keeps it.
    pub(super) fn of_step(step: u64) -> Self {
        Self::Tensor {
            dtype: DType::F32,
            shape: Vec::new(),
            bytes: (step as f32).to_le_bytes().into(),
        }
    }

    pub(super) fn of(value: &Value) -> Result<Option<Self>> {
        let Some(tensor) = tensor_of(value) else {
            let is_plain = value.is_none() || value.as_bool().is_some() || value.as_f64().is_some();
            return Ok(is_plain.then(|| Self::Plain(value.clone())));
        };
        if tensor.element_count() != 1 {
            return Ok(None);
        }
        let bytes = reslice_exec::read_checked(&tensor)?;
        Ok(Some(Self::Tensor {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            bytes,
        }))
    }

    pub(super) fn number(&self) -> Option<f64> {
        match self {
            Self::Plain(value) => value.as_f64(),
            Self::Tensor { dtype, bytes, .. } => match dtype {
                DType::F32 => Some(f32::from_le_bytes(bytes[..].try_into().ok()?).into()),
                DType::F64 => Some(f64::from_le_bytes(bytes[..].try_into().ok()?)),
                DType::I32 => Some(i32::from_le_bytes(bytes[..].try_into().ok()?).into()),
                DType::I64 => Some(i64::from_le_bytes(bytes[..].try_into().ok()?) as f64),
                _ => None,
            },
        }
    }

    /// A new tensor each time: torch's Adam would advance a shared one once for each of its holders.
    pub(super) fn to_tensor(&self) -> Result<Option<Tensor>> {
        let (dtype, shape, bytes) = match self {
            Self::Tensor {
                dtype,
                shape,
                bytes,
            } => (*dtype, shape.clone(), bytes.clone()),
            Self::Plain(value) => match (value.as_i64(), value.as_f64()) {
                (Some(number), _) => (DType::I64, Vec::new(), number.to_le_bytes().into()),
                (_, Some(number)) => (DType::F64, Vec::new(), number.to_le_bytes().into()),
                _ => return Ok(None),
            },
        };
        Tensor::stored(Span::memory("the optimizer's state", bytes), dtype, shape).map(Some)
    }

    pub(super) fn to_value(&self) -> Result<Value> {
        match self {
            Self::Plain(value) => Ok(value.clone()),
            Self::Tensor { .. } => Ok(self.to_tensor()?.map(tensor_value).unwrap_or_default()),
        }
    }
}
