//! A checkpoint: named whole tensors, and all that is not a tensor.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use foldhash::{HashSet, HashSetExt};

use crate::{Error, Location, Nesting, Parameter, Rank, Result, Tensor, Training, Value};

/// What a reader makes of a save, what edits change, and what a writer describes files for.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    /// The tensors, in the source's order.
    pub entries: Vec<Entry>,
    /// All that is not a tensor.
    pub extras: Extras,
}

impl Checkpoint {
    /// The entry of this name. It searches them all, so build a map for many look-ups.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    /// Gives each tensor its [flat name](Entry::flat_name). This comes after all edits.
    pub fn flatten_names(&mut self) {
        for entry in &mut self.entries {
            let Some(prefix) = entry.prefix.take() else {
                continue;
            };
            match &mut entry.role {
                Role::State { of, .. } => of.insert_str(0, &prefix),
                _ => entry.name.insert_str(0, &prefix),
            }
        }
    }

    /// Fails if two tensors have one name.
    pub fn check_names(&self) -> Result<()> {
        let mut seen = HashSet::with_capacity(self.entries.len());
        match self
            .entries
            .iter()
            .find(|entry| !seen.insert(entry.flat_name()))
        {
            Some(entry) => Err(Error::invalid(format!(
                "two tensors would be named {}",
                entry.flat_name()
            ))),
            None => Ok(()),
        }
    }
}

/// A named whole tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// For a weight, the model's own name for it, whatever the source nests the model under.
    pub name: String,
    /// Its elements. Tied weights hold [the same](Tensor::same) tensor.
    pub tensor: Tensor,
    /// What it is to the job.
    pub role: Role,
    /// The keys that lead to it in the source's nested state dict, where the source records them.
    /// An edit that renames the entry clears them.
    pub path: Option<Vec<Key>>,
    /// For a weight and its state: what a flat output puts before the weight's name, to tell the model from the rest
    /// of the state. It spells the keys that the source nests the model under, as in `app.model.`.
    pub prefix: Option<Arc<str>>,
    /// For a weight: how the job holds it, where the save tells.
    pub parameter: Option<Parameter>,
}

impl Entry {
    /// An entry with no nested path.
    pub fn new(name: impl Into<String>, tensor: Tensor, role: Role) -> Self {
        Self {
            name: name.into(),
            tensor,
            role,
            path: None,
            prefix: None,
            parameter: None,
        }
    }

    /// Its name in a flat output.
    pub fn flat_name(&self) -> Cow<'_, str> {
        match &self.prefix {
            Some(prefix) if self.role.is_model() => format!("{prefix}{}", self.name).into(),
            _ => self.name.as_str().into(),
        }
    }

    /// The optimizer's state `key` for the parameter `of`, under its usual name: `optimizer.OF.KEY`.
    pub fn state(of: &str, key: &str, tensor: Tensor) -> Self {
        Self::new(
            format!("optimizer.{of}.{key}"),
            tensor,
            Role::State {
                of: of.into(),
                key: key.into(),
            },
        )
    }
}

/// What a tensor is to the job that saved it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A parameter, or a model tensor of which the source does not say more.
    Weight,
    /// A model tensor that is not trained.
    Buffer,
    /// Optimizer state that belongs to a parameter, and is edited along with it.
    State {
        /// The parameter's name. It need not be among the entries.
        of: String,
        /// Such as `exp_avg`.
        key: String,
    },
    /// Optimizer state whose parameter is not known, or that has none.
    Optimizer,
    /// Anything else: counters, random states.
    Other,
}

impl Role {
    /// Whether it is part of the model.
    pub fn is_model(&self) -> bool {
        matches!(self, Self::Weight | Self::Buffer)
    }

    /// Whether it is part of the optimizer.
    pub fn is_optimizer(&self) -> bool {
        matches!(self, Self::State { .. } | Self::Optimizer)
    }
}

/// Which tensors are wanted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Weights and buffers.
    #[default]
    Model,
    /// The optimizer's.
    Optimizer,
    /// Every tensor.
    All,
}

impl State {
    /// Whether a tensor of this role is wanted.
    pub fn wants(self, role: &Role) -> bool {
        match self {
            Self::Model => role.is_model(),
            Self::Optimizer => role.is_optimizer(),
            Self::All => true,
        }
    }
}

/// One step into a nested state dict.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// A string key.
    Name(String),
    /// An integer key, or a place in a list.
    Index(i64),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Index(index) => index.fmt(f),
        }
    }
}

/// All of a checkpoint that is not a tensor.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Extras {
    /// The family that read it, such as `zero`.
    pub format: &'static str,
    /// The number by which its run knows the save: the step, or the epoch where a family counts those.
    pub step: Option<u64>,
    /// The state of the run.
    pub training: Training,
    /// How the job's state was nested, if the save is a table of keys.
    pub nesting: Option<Arc<Nesting>>,
    /// Whether the save shows the order in which the job builds its weights, so that the entries are in that order.
    pub has_model_order: bool,
    /// How many ranks saved it.
    pub world_size: Option<Rank>,
    /// How it is cut, in a few words for `inspect`: `stage 3`, `tp 2 x pp 4`.
    pub layout: Option<String>,
    /// Inert values under the source's own top-level keys: `epoch`, `hyper_parameters`, `args`, `lr_scheduler`.
    /// The optimizer's groups are under `param_groups`, as they were saved: those that follow edits are in `training`.
    pub entries: Vec<(String, Value)>,
    /// Texts from a file's header, such as safetensors' `__metadata__` and MindSpore's strings.
    pub metadata: BTreeMap<String, String>,
    /// The save's other files, which a resumed job needs: `trainer_state.json`, `meta.pt`.
    pub side_files: Vec<SideFile>,
    /// Folders that may hold the model's `config.json` and tokenizer, best first.
    pub asset_folders: Vec<Location>,
    /// A `config.json` worked out from the source, for when no folder has one.
    pub derived_config: Option<String>,
    /// The text of `config.json` as an edit has left it, which counts in place of any folder's.
    pub edited_config: Option<String>,
}

impl Extras {
    /// The inert value under `key`.
    pub fn entry(&self, key: &str) -> Option<&Value> {
        self.entries
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value)
    }
}

/// A file that travels with a save, unread.
#[derive(Clone, Debug)]
pub struct SideFile {
    /// Its path relative to the save.
    pub path: String,
    /// Where it is now.
    pub location: Location,
}
