//! The ranks of a job, along its data, pipeline and tensor axes.

use reslice_core::{Error, Rank, Result};

use super::files::{Files, Name};
use super::model_file::{ModelFile, RANK_LIMIT, rank_count};

/// How many ranks a job has along each axis.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) dp: Rank,
    pub(super) pp: Rank,
    pub(super) tp: Rank,
}

impl Grid {
    /// The number of shards. Shard `mp` is pipeline stage `mp / tp` and tensor-parallel rank `mp % tp`.
    pub(super) fn mp(self) -> Rank {
        self.pp * self.tp
    }

    pub(super) fn world_size(self) -> Rank {
        self.dp * self.mp()
    }

    /// A process's rank in the whole job, whose axes are pipeline, data and tensor, outermost first.
    pub(super) fn rank(self, mp: Rank, dp: Rank) -> Rank {
        (mp / self.tp * self.dp + dp) * self.tp + mp % self.tp
    }

    pub(super) fn checked(self) -> Result<Self> {
        let ranks = u64::from(self.dp) * u64::from(self.pp) * u64::from(self.tp);
        if ranks > RANK_LIMIT.into() {
            return Err(Error::limit(format!(
                "{ranks} ranks are over the limit of {RANK_LIMIT}"
            )));
        }
        Ok(self)
    }

    pub(super) fn of(model: &ModelFile, files: &Files) -> Result<Self> {
        let highest = |number: fn(Name) -> Option<Rank>| {
            files
                .names()
                .filter_map(number)
                .max()
                .map(|n| n.saturating_add(1))
        };
        let optimizers = || {
            highest(|name| {
                if let Name::Optimizer { dp, .. } = name {
                    Some(dp)
                } else {
                    None
                }
            })
        };
        let dp = model
            .count("dp_world_size")?
            .or_else(optimizers)
            .unwrap_or(1);
        let mp = model.count("mp_world_size")?.unwrap_or(1);
        let recorded = model
            .get("checkpoint_parallel_dimensions")
            .and_then(|degrees| degrees.get("tp_degree"));
        let tp = match recorded {
            _ if model.get("module").is_some() => mp,
            Some(tp) => rank_count(&model.location, "tp_degree", &tp)?,
            None => highest(|name| {
                if let Name::Layer { tp, .. } = name {
                    Some(tp)
                } else {
                    None
                }
            })
            .unwrap_or(1),
        };
        if !mp.is_multiple_of(tp) {
            let reason =
                format!("{mp} model-parallel ranks cannot have a tensor-parallel size of {tp}");
            return Err(Error::damaged(&model.location, reason));
        }
        Self {
            dp,
            pp: mp / tp,
            tp,
        }
        .checked()
        .map_err(|error| error.within(&model.location))
    }
}
