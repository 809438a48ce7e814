//! The save that is being written anew, held against what edits have left of it.

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, DType, ElementOp, Entry, Error, Op, Result, Role, State, Tensor};

use crate::zero::optimizer_file::STEP;
use crate::zero::read::Native;
use crate::zero::state_dict::Slot;

pub(super) struct Source<'a> {
    pub(super) native: &'a Native,
    /// The checkpoint's entries.
    current: HashMap<&'a str, &'a Tensor>,
    /// The first entry whose values an edit has changed.
    edited: Option<&'a str>,
    /// For each tensor-parallel rank, the dtype that the job computes each parameter in.
    working: Vec<HashMap<&'a str, DType>>,
}

impl<'a> Source<'a> {
    pub(super) fn of(checkpoint: &'a Checkpoint, format: &str) -> Result<Self> {
        let native = checkpoint.extras.native::<Native>().ok_or_else(|| {
            Error::unsupported(format!(
                "the format {format} can only be written from a DeepSpeed save, which records the job's parameter \
                 groups; the source is {}",
                checkpoint.extras.format
            ))
        })?;
        if native.state != State::All {
            return Err(Error::invalid(format!(
                "a job resumes from weights and optimizer state, so {format} needs --state all"
            )));
        }
        let mut current: HashMap<_, _> = checkpoint
            .entries
            .iter()
            .map(|entry| (entry.name.as_str(), &entry.tensor))
            .collect();
        let mut edited = None;
        for entry in native.entries.iter().filter(|entry| is_needed(entry)) {
            let now = check_kept(entry, current.get(entry.name.as_str()).copied())?;
            edited = edited.or((!now.same(&entry.tensor)).then_some(entry.name.as_str()));
        }
        let read: HashSet<_> = native
            .entries
            .iter()
            .map(|entry| entry.name.as_str())
            .collect();
        if let Some(new) = checkpoint
            .entries
            .iter()
            .find(|entry| !read.contains(entry.name.as_str()))
        {
            return Err(Error::invalid(format!(
                "an edit has added {}, which the job has no place for",
                new.name
            )));
        }
        // What could not be joined stays refused, also if it was left out: one rank's slice must not stand in for it.
        for entry in &native.entries {
            current.entry(&entry.name).or_insert(&entry.tensor);
        }
        let dtype = |slot: &'a Slot| Some((slot.name.as_str(), slot.saved_tensor()?.dtype()));
        let working = native
            .slots
            .iter()
            .map(|slots| slots.iter().filter_map(dtype).collect())
            .collect();
        Ok(Self {
            native,
            current,
            edited,
            working,
        })
    }

    /// The shards of such saves are cut anew as they lie, without passing through whole tensors.
    pub(super) fn refuse_edits_of_parallel_saves(&self) -> Result<()> {
        match self.edited.filter(|_| !self.is_plain()) {
            Some(name) => Err(Error::unsupported(format!(
                "an edit has changed {name}, but pipeline, tensor-parallel, MoE and stage 0 saves are only resharded \
                 unchanged; leave the edits out, or use convert"
            ))),
            None => Ok(()),
        }
    }

    fn is_plain(&self) -> bool {
        let run = &self.native.run;
        run.grid.mp() == 1
            && !run.is_pipeline()
            && !run.has_experts()
            && run.first().optimizer.is_some()
    }

    /// The whole tensor that was read as the entry `name`.
    pub(super) fn whole(&self, name: &str, as_read: &Tensor) -> Tensor {
        self.current.get(name).copied().unwrap_or(as_read).clone()
    }

    /// What a shard holds of the entry `name`.
    pub(super) fn held(&self, name: &str, as_read: &Tensor) -> Tensor {
        if self.is_plain() {
            self.whole(name, as_read)
        } else {
            as_read.clone()
        }
    }

    /// The master of the parameter `name`. A cast is meant for the weights, so the master stays as exact as it was.
    pub(super) fn master(&self, name: &str, as_read: &Tensor) -> Tensor {
        without_cast(self.held(name, as_read))
    }

    pub(super) fn working_dtype(&self, mp: u32, name: &str) -> DType {
        let run = &self.native.run;
        let saved = self.working[(mp % run.grid.tp) as usize].get(name).copied();
        saved
            .or_else(|| run.config.precision())
            .unwrap_or(DType::F32)
    }
}

/// What `tensor` was before it was cast.
pub(super) fn without_cast(tensor: Tensor) -> Tensor {
    match tensor.op() {
        Op::Map {
            input,
            op: ElementOp::Cast,
        } => input.clone(),
        _ => tensor,
    }
}

/// The entry that holds the optimizer's state `key` for the parameter `name`.
pub(super) fn state_name(name: &str, key: &str, tensor: &Tensor) -> String {
    Entry::state(name, key, tensor.clone()).name
}

/// The step is carried in its own type. What could not be joined is cut anew in its slices, or fails when it is read.
fn is_needed(entry: &Entry) -> bool {
    entry.tensor.refusal().is_none()
        && !matches!(&entry.role, Role::State { key, .. } if key == STEP)
}

fn check_kept<'a>(entry: &Entry, now: Option<&'a Tensor>) -> Result<&'a Tensor> {
    let (name, was) = (&entry.name, entry.tensor.shape());
    let fault = match now {
        Some(now) if now.shape() == was => return Ok(now),
        Some(now) => format!(
            "an edit has reshaped {name} from {was:?} to {:?}",
            now.shape()
        ),
        None => format!("{name} was left out or renamed"),
    };
    Err(Error::invalid(format!(
        "{fault}, but the job needs it as it was to resume; leave the edits out, or use convert"
    )))
}
