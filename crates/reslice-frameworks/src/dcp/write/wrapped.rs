//! The keys for any source: the model under the user's wrappers, and the rest of the run beside it.
//!
//! The optimizer is arranged as `get_state_dict` arranges it (torch 2.13, `distributed/checkpoint/state_dict.py`).

use std::collections::HashSet;

use reslice_conventions::names::{join, optimizer_depth, text};
use reslice_conventions::torch::{STATE, STEP};
use reslice_core::{
    Checkpoint, DType, Entry, Group, Key, Loss, LossKind, Member, Notes, Optimizer, OptimizerKeys,
    OptimizerKind, Result, Span, Tensor,
};

use super::{key_within_optimizer, named_state};
use crate::common::dcp_folder::{Contents, KeyedTensor};
use crate::common::distributed::flatten::{Leaves, extended, flatten, keyed};
use crate::common::distributed::optimizer;
use crate::common::distributed::pickled::Budget;
use crate::common::distributed::run;

/// One folder that is being filled.
pub(super) struct Wrapped<'a> {
    checkpoint: &'a Checkpoint,
    /// The keys around the dict that holds the model, the optimizer and the step.
    outer: Vec<Key>,
    /// The keys so far.
    taken: HashSet<String>,
    pub(super) contents: Contents,
}

/// Whether the optimizer's groups were written.
#[derive(PartialEq, Eq)]
pub(super) enum Groups {
    Written,
    /// The source does not say which parameters they have, or has none.
    Unknown,
    /// They refer to the parameters in another way than the state does.
    Mismatched,
}

impl<'a> Wrapped<'a> {
    /// The tensors of `checkpoint`, with the model under `wrap`.
    pub(super) fn new(checkpoint: &'a Checkpoint, wrap: &[String]) -> Self {
        let model = extended(&[], wrap.iter().map(String::as_str));
        let mut wrapped = Self {
            checkpoint,
            outer: run::around(&model).to_vec(),
            taken: HashSet::new(),
            contents: Contents::default(),
        };
        for entry in &checkpoint.entries {
            let path = wrapped.path_of(entry, &model);
            wrapped.push_tensor(path, entry.tensor.clone());
        }
        wrapped
    }

    fn optimizer_path(&self) -> Vec<Key> {
        extended(&self.outer, ["optimizer"])
    }

    fn path_of(&self, entry: &Entry, model: &[Key]) -> Vec<Key> {
        if let Some((of, key)) = named_state(entry) {
            return extended(&self.optimizer_path(), [STATE, of, key]);
        }
        // The wrappers take the place of the keys that the source nests the model under.
        let name = if model.is_empty() {
            entry.flat_name()
        } else {
            entry.name.as_str().into()
        };
        // Where the name spells out the source's nesting, that is kept. torch makes a dict's keys strings.
        let own: Vec<Key> = match &entry.path {
            Some(path) if !path.is_empty() && join(path) == name => {
                path.iter().map(|key| Key::Name(key.to_string())).collect()
            }
            _ => vec![Key::Name(name.into())],
        };
        if entry.role.is_model() {
            [model, &own].concat()
        } else if !entry.role.is_optimizer() || optimizer_depth(&own).is_some() {
            [&self.outer[..], &own].concat()
        } else {
            extended(
                &self.optimizer_path(),
                [key_within_optimizer(entry).as_str()],
            )
        }
    }

    fn push_tensor(&mut self, path: Vec<Key>, tensor: Tensor) {
        let fqn = join(&path);
        self.taken.insert(fqn.clone());
        self.contents
            .tensors
            .push(KeyedTensor { fqn, path, tensor });
    }

    /// Adds the leaves but for those that the source gave as entries too, such as a rate that is a tensor.
    fn add(&mut self, leaves: Leaves) {
        for (path, tensor) in leaves.tensors {
            if !self.taken.contains(&join(&path)) {
                self.push_tensor(path, tensor);
            }
        }
        for value in leaves.values.into_iter().map(keyed) {
            if self.taken.insert(value.key.clone()) {
                self.contents.values.push(value);
            }
        }
    }

    /// Adds the step, the scheduler and the loss scale.
    pub(super) fn add_run(&mut self, notes: &Notes) -> Result<()> {
        let weights = self
            .checkpoint
            .entries
            .iter()
            .filter(|entry| entry.role.is_model());
        let weights: HashSet<_> = weights.map(|entry| entry.flat_name()).collect();
        for (kind, key, value) in run::values(&self.checkpoint.extras) {
            let path = extended(&self.outer, [key]);
            let fqn = join(&path);
            if self.taken.contains(&fqn) && weights.contains(fqn.as_str()) {
                notes.lose(Loss::new(kind, "a weight has its key").of([fqn]));
                continue;
            }
            self.add(flatten(&path, &value, &mut Budget::new(key, 0))?);
        }
        Ok(())
    }

    /// Adds the groups, if they refer to the parameters as the state does: both by name, or both by number.
    pub(super) fn add_groups(&mut self, notes: &Notes) -> Result<Groups> {
        let training = &self.checkpoint.extras.training;
        let with_state: HashSet<&str> = self
            .checkpoint
            .entries
            .iter()
            .filter_map(named_state)
            .map(|(name, _)| name)
            .collect();
        let members: Vec<&Member> = training.groups().flat_map(|group| &group.members).collect();
        let listed: HashSet<&str> = members.iter().filter_map(|member| member.name()).collect();
        for group in training.groups() {
            self.add_steps(group, &with_state)?;
        }
        if members.is_empty() {
            return Ok(Groups::Unknown);
        }

        let mut optimizers = training.optimizers.clone();
        let paths = if with_state.is_empty() {
            self.numbered_optimizers()
        } else {
            // State that has names lies in one optimizer, so all groups do.
            let groups = training.groups().cloned().collect();
            optimizers = vec![Optimizer {
                kind: OptimizerKind::Other,
                groups,
            }];
            vec![self.optimizer_path()]
        };
        let fits = if with_state.is_empty() {
            listed.is_empty() && paths.len() == optimizers.len()
        } else {
            with_state.is_subset(&listed) && members.iter().all(|member| member.name().is_some())
        };
        if !fits {
            return Ok(Groups::Mismatched);
        }
        for (optimizer, path) in optimizers.iter().zip(paths) {
            let keys = OptimizerKeys {
                path,
                is_flattened: false,
            };
            self.add(optimizer::leaves(optimizer, &keys)?);
        }
        if training.groups().any(|group| group.settings.is_empty()) {
            let why = "the source records their parameters but not their settings: set those in the job, and load \
                       with DefaultLoadPlanner(allow_partial_load=True)";
            notes.lose(Loss::new(LossKind::Groups, why));
        }
        Ok(Groups::Written)
    }

    /// torch's optimizers keep a float32 tensor `step` for each parameter (torch 2.13, `optim/adam.py`), and a job asks
    /// for that. Others count in the group, or in a plain number.
    fn add_steps(&mut self, group: &Group, with_state: &HashSet<&str>) -> Result<()> {
        if self.checkpoint.extras.nesting.is_some() {
            return Ok(());
        }
        let mut leaves = Leaves::default();
        for member in &group.members {
            let plain = member.plain_state.iter().find(|(key, _)| key == STEP);
            let step = plain.and_then(|(_, step)| step.as_u64()).or(group.step);
            if let (Some(name), Some(step)) = (member.name(), step)
                && with_state.contains(name)
            {
                let bytes = Span::memory(STEP, (step as f32).to_le_bytes());
                let path = extended(&self.optimizer_path(), [STATE, name, STEP]);
                leaves
                    .tensors
                    .push((path, Tensor::stored(bytes, DType::F32, Vec::new())?));
            }
        }
        self.add(leaves);
        Ok(())
    }

    /// The paths of the optimizers whose state is numbered, such as Lightning's `optimizer_states.0`.
    fn numbered_optimizers(&self) -> Vec<Vec<Key>> {
        let mut paths = Vec::new();
        let mut seen = HashSet::new();
        for (entry, KeyedTensor { path, .. }) in
            self.checkpoint.entries.iter().zip(&self.contents.tensors)
        {
            let depth = path
                .iter()
                .rposition(|key| text(key).split('.').next() == Some(STATE));
            if let Some(depth) = depth
                && entry.role.is_optimizer()
                && seen.insert(&path[..depth])
            {
                paths.push(path[..depth].to_vec());
            }
        }
        paths
    }
}
