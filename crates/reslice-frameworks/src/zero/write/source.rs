//! The run that is to be saved, in DeepSpeed's terms.

use reslice_core::{DType, Rank, Result, SideFile, Tensor, Value};

use crate::WriteOptions;
use crate::zero::config::Config;
use crate::zero::groups::Group;
use crate::zero::job::Job;

pub(super) struct Source {
    /// What errors call it.
    pub(super) name: String,
    pub(super) job: Job,
    /// The config that the caller gave for the job that will resume.
    pub(super) given_config: Option<Config>,
    /// The data-parallel ranks that it had, if that is known.
    pub(super) dp: Option<Rank>,
    pub(super) pp: Rank,
    pub(super) tp: Rank,
    pub(super) is_pipeline: bool,
    /// One for each model-parallel rank, so at least one.
    pub(super) shards: Vec<Shard>,
    /// Layers and experts, which lie whole in files of their own whatever the number of ranks.
    pub(super) whole_files: Vec<SideFile>,
}

pub(super) struct Shard {
    /// The dict of its model files.
    pub(super) engine: Value,
    /// Its state dict. `None` if `engine` has that already, as with pipelines and experts.
    pub(super) module: Option<Vec<Item>>,
    /// The entries of the ZeRO optimizer's state dict that do not depend on the ranks.
    pub(super) optimizer: Value,
    /// `None` without ZeRO.
    pub(super) groups: Option<Vec<Group>>,
}

/// One name of a state dict.
pub(super) struct Item {
    pub(super) name: String,
    pub(super) content: Content,
    /// The dtype of its placeholder at stage 3.
    pub(super) dtype: DType,
}

pub(super) enum Content {
    /// The working copy of a parameter that the optimizer has.
    Trained(Tensor),
    Frozen(Tensor),
    Buffer(Tensor),
    /// The same as the item of this name, which is one of the three kinds above.
    Alias(String),
    /// A parameter whose values were not saved.
    Absent,
    /// Not a tensor.
    Other(Value),
}

impl Source {
    pub(super) fn first(&self) -> &Shard {
        &self.shards[0]
    }

    /// The groups of all shards.
    pub(super) fn groups(&self) -> impl Iterator<Item = &Group> {
        self.shards
            .iter()
            .flat_map(|shard| shard.groups.iter().flatten())
    }
}

/// What errors call the save that was read.
pub(super) fn name(options: &WriteOptions) -> String {
    match &options.source {
        Some(save) => save.path.to_string(),
        None => "the checkpoint".into(),
    }
}

/// The config that the caller gave, which takes from `saved` what it leaves to a trainer.
pub(super) fn given_config(saved: &Config, options: &WriteOptions) -> Result<Option<Config>> {
    let file = options.ds_config.as_ref();
    file.map(|file| saved.replaced_by(file)).transpose()
}
