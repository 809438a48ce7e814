//! The state of a training run, in no framework's form.
//!
//! Tensors are not here: a parameter's moments are entries of the checkpoint, with [`Role::State`](crate::Role::State).

use std::collections::{HashMap, HashSet};

use crate::{DType, Rank, Value};

/// All that a job needs to resume, beside its tensors. Each reader fills in what its save records.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Training {
    /// How far the job is.
    pub progress: Progress,
    /// Most jobs have one.
    pub optimizers: Vec<Optimizer>,
    /// The learning-rate schedulers. Most jobs have one.
    pub schedulers: Vec<Scheduler>,
    /// The scale of the loss, in fp16 training.
    pub loss_scale: Option<LossScale>,
    /// The samples in a step.
    pub batch: Option<Batch>,
    /// The job's ranks along each axis.
    pub grid: Option<Grid>,
    /// What only the same family will want back.
    pub remainder: Remainder,
}

impl Training {
    /// Every group of every optimizer.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.optimizers
            .iter()
            .flat_map(|optimizer| &optimizer.groups)
    }

    /// Follows an edit, which has made each parameter in `successors` into none, one or several.
    ///
    /// Those take its place in its group. A parameter that several are fused into takes the place of the first.
    pub fn follow(&mut self, successors: &HashMap<String, Vec<String>>) {
        for optimizer in &mut self.optimizers {
            let mut placed = HashSet::new();
            for group in &mut optimizer.groups {
                let before = std::mem::take(&mut group.members);
                for member in &before {
                    let Some(names) = member.name().and_then(|name| successors.get(name)) else {
                        group.members.push(member.clone());
                        continue;
                    };
                    for name in names.iter().filter(|name| placed.insert(*name)) {
                        let id = MemberId::Name(name.clone());
                        group.members.push(Member {
                            id,
                            ..member.clone()
                        });
                    }
                }
                if group.members != before {
                    group.renew_param_names();
                }
            }
        }
    }
}

/// The job's own counters. The optimizer and the scheduler count for themselves, and differ after a skipped step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Steps done.
    pub step: Option<u64>,
    /// The epoch.
    pub epoch: Option<u64>,
    /// Samples seen.
    pub samples: Option<u64>,
    /// Tokens seen.
    pub tokens: Option<u64>,
    /// Steps that an overflow of the gradients cut short.
    pub skipped_steps: Option<u64>,
}

/// One optimizer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Optimizer {
    /// Which algorithm its state belongs to.
    pub kind: OptimizerKind,
    /// Its parameter groups, in the job's order.
    pub groups: Vec<Group>,
}

/// An optimizer's algorithm, as far as its state and its settings show it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Adam, AdamW, and any other with two moments for each element.
    Adam,
    /// Stochastic gradient descent, with or without momentum.
    Sgd,
    /// Another, or one that the save does not show.
    #[default]
    Other,
}

/// Parameters that share their settings.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Group {
    /// Its parameters, in the order in which the job builds the group.
    pub members: Vec<Member>,
    /// The learning rate and so on, under torch's names and in the job's order. Empty if the save lacks them.
    pub settings: Vec<(String, Value)>,
    /// How many updates the optimizer has made to its parameters, if that is known and the same for all.
    pub step: Option<u64>,
    /// Where the list of parameters stands among the settings, so that a group is saved again as it was.
    pub members_position: Option<usize>,
}

impl Group {
    /// The setting of this name.
    pub fn setting(&self, key: &str) -> Option<&Value> {
        let found = self.settings.iter().find(|(name, _)| name == key);
        found.map(|(_, value)| value)
    }

    /// An optimizer that was given `named_parameters()` lists the names among a group's settings (torch 2.13,
    /// `optim/optimizer.py`).
    fn renew_param_names(&mut self) {
        let names = self
            .members
            .iter()
            .map(|member| member.name().map(Value::from));
        let Some(names) = names.collect::<Option<Vec<_>>>() else {
            return;
        };
        let setting = self
            .settings
            .iter_mut()
            .find(|(key, _)| key == "param_names");
        if let Some((_, value)) = setting {
            *value = Value::list(names);
        }
    }

    /// The learning rate of the next step.
    pub fn lr(&self) -> Option<f64> {
        self.setting("lr")?.as_f64()
    }

    /// The decay rates of Adam's two moments.
    pub fn betas(&self) -> Option<[f64; 2]> {
        let betas = self.setting("betas")?;
        Some([betas.item(0)?.as_f64()?, betas.item(1)?.as_f64()?])
    }

    /// What Adam adds to its denominator.
    pub fn eps(&self) -> Option<f64> {
        self.setting("eps")?.as_f64()
    }

    /// The weight decay.
    pub fn weight_decay(&self) -> Option<f64> {
        self.setting("weight_decay")?.as_f64()
    }
}

/// One parameter of a group.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Member {
    /// Which parameter it is.
    pub id: MemberId,
    /// Its state that the job saved as plain values and not as tensors, such as `step` with DeepSpeed's own Adam.
    pub plain_state: Vec<(String, Value)>,
}

/// How a save refers to a parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum MemberId {
    /// By the name of its weight.
    Name(String),
    /// By a number, as torch's `Optimizer.state_dict` does. Which weight that is, the save does not say.
    Position(i64),
}

impl Member {
    /// A member with no plain state.
    pub fn new(id: MemberId) -> Self {
        let plain_state = Vec::new();
        Self { id, plain_state }
    }

    /// The parameter of this name.
    pub fn named(name: impl Into<String>) -> Self {
        Self::new(MemberId::Name(name.into()))
    }

    /// The name of its weight, if the save tells it.
    pub fn name(&self) -> Option<&str> {
        match &self.id {
            MemberId::Name(name) => Some(name),
            MemberId::Position(_) => None,
        }
    }
}

/// How a job holds one weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// The dtype that the job computes it in.
    pub working: DType,
    /// Whether the job does not train it.
    pub frozen: bool,
    /// Whether the entry's tensor is the optimizer's master, from which the working copy is rounded.
    pub has_master: bool,
}

/// A learning-rate scheduler. Its curve is code, and is in no save.
#[derive(Clone, Debug, PartialEq)]
pub struct Scheduler {
    /// Whose keys `state` has.
    pub kind: SchedulerKind,
    /// Its state dict.
    pub state: Value,
}

/// The families of schedulers, each of which counts in its own way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SchedulerKind {
    /// `last_epoch` counts steps, and lists have an item for each group.
    Torch,
    /// `last_batch_iteration` is one less than the steps.
    DeepSpeed,
    /// `num_steps` counts samples.
    Megatron,
    /// The job's own.
    Other,
}

/// The factor by which fp16 training multiplies its loss.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LossScale {
    /// The factor of the next step.
    pub scale: f64,
    /// Whether it falls after an overflow, and grows after many steps without one.
    pub is_dynamic: bool,
    /// Steps since it last overflowed or grew.
    pub good_steps: Option<u64>,
}

/// The samples in one step. Any two of these give the third, with the number of data-parallel ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// On all ranks together.
    pub global: Option<u64>,
    /// In one forward pass of one rank.
    pub micro: Option<u64>,
    /// Forward passes in a step.
    pub accumulation: Option<u64>,
}

/// A job's ranks along each axis of parallelism.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// Data-parallel ranks, if the save tells.
    pub dp: Option<Rank>,
    /// Tensor-parallel ranks.
    pub tp: Rank,
    /// Pipeline stages.
    pub pp: Rank,
    /// Expert-parallel ranks.
    pub ep: Rank,
    /// How the ranks' files hold the model, for a save with a file of pieces for each of these ranks.
    pub placement: Option<Placement>,
}

/// Where a job with a file for each tensor- and pipeline-parallel rank keeps the parts of its model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The virtual stages of each rank, if the save tells.
    pub virtual_stages: Option<u32>,
    /// The layers in each virtual stage of each rank, in the model's order, for a model with one stack of layers.
    pub stage_sizes: Option<Vec<u64>>,
    /// The weights that the first of several stages holds, where the family has no rule for that.
    pub in_first_stage: HashSet<String>,
    /// The same for the last stage. A tied embedding is in both.
    pub in_last_stage: HashSet<String>,
    /// The dimension along which the token embedding is cut, where the family has no rule for that.
    pub embedding_dim: Option<usize>,
    /// Whether a rank's experts are one module, and not a module each.
    pub has_grouped_experts: bool,
}

impl Default for Grid {
    fn default() -> Self {
        Self {
            dp: None,
            tp: 1,
            pp: 1,
            ep: 1,
            placement: None,
        }
    }
}

/// Inert values that only the family that read them will want back, such as DeepSpeed's `ds_config`.
///
/// They never say where bytes lie, and no weight or moment is among them.
#[derive(Clone, Debug, Default)]
pub struct Remainder {
    owner: &'static str,
    values: Vec<(String, Value)>,
}

impl Remainder {
    /// `values` for the trainer or the format called `owner`.
    pub fn new(owner: &'static str, values: Vec<(String, Value)>) -> Self {
        Self { owner, values }
    }

    /// The values, if they are `owner`'s.
    pub fn of(&self, owner: &str) -> Option<&[(String, Value)]> {
        (self.owner == owner).then_some(&self.values)
    }

    /// The value under `key`, if they are `owner`'s.
    pub fn get(&self, owner: &str, key: &str) -> Option<&Value> {
        let found = self.of(owner)?.iter().find(|(name, _)| name == key);
        found.map(|(_, value)| value)
    }
}
