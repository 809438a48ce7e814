//! torchtune (`training/checkpointing/_checkpointer.py`, torchtune 0.4 to 0.6).
//!
//! Since 0.5 a save is `epoch_N/`, a Hugging Face folder. The optimizer of the newest save alone lies beside those, in
//! `recipe_state/`. An asynchronous save is the DCP folder `dist_epoch_N/`.
//!
//! Before 0.5 the shards of all epochs lie in one folder, with no index: see [`EpochShard`].

use crate::{Convention, Folders, Keys, decimal};

/// torchtune's names.
pub static CONVENTION: Convention = Convention {
    keys: Keys {
        step: &["steps_run"],
        epoch: &["epochs_run"],
        ..Keys::NONE
    },
    folders: Folders {
        unread_optimizers: &["recipe_state/recipe_state.pt", "recipe_state.pt"],
        ..Folders::NONE
    },
    ..Convention::named("torchtune")
};

/// What the name `hf_model_0001_3.pt` or `model-00001-of-00002_3.safetensors` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EpochShard {
    /// The epoch, from 0.
    pub epoch: u64,
    /// Which shard it is, from 1.
    pub number: u16,
    /// The number of shards, which only the names of safetensors files have.
    pub count: Option<u16>,
}

impl EpochShard {
    /// `None` for any other name.
    pub fn parse(name: &str) -> Option<Self> {
        let (stem, extension) = name.rsplit_once('.')?;
        let (shard, epoch) = stem.rsplit_once('_')?;
        let (number, count) = match extension {
            "pt" => (shard.strip_prefix("hf_model_")?, None),
            "safetensors" => {
                let (number, count) = shard.strip_prefix("model-")?.split_once("-of-")?;
                (number, Some(decimal(count)?))
            }
            _ => return None,
        };
        let shard = Self {
            epoch: decimal(epoch)?,
            number: decimal(number)?,
            count,
        };
        (shard.number > 0 && shard.name_of(shard.number) == name).then_some(shard)
    }

    /// The name of another shard of the same save.
    pub fn name_of(self, number: u16) -> String {
        let epoch = self.epoch;
        match self.count {
            Some(count) => format!("model-{number:05}-of-{count:05}_{epoch}.safetensors"),
            None => format!("hf_model_{number:04}_{epoch}.pt"),
        }
    }
}
