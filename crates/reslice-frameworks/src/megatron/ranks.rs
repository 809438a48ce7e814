//! The model-parallel ranks of a job, and which of them save.

use reslice_core::Rank;

use crate::common::tensor_parallel::ParallelSizes;

/// A job's sizes in each kind of model parallelism.
#[derive(Clone, Copy)]
pub(super) struct Ranks {
    pub(super) grid: ParallelSizes,
    /// The expert-parallel size.
    pub(super) ep: u32,
    /// The ranks that each expert is cut over. For rank files it is at most `grid.tp`.
    pub(super) expert_tp: u32,
}

/// A rank, by its place in each kind of parallelism.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) tp_rank: u32,
    pub(super) stage: u32,
    pub(super) expert: u32,
    pub(super) expert_tp_rank: u32,
    /// Its number among the ranks of its stage.
    pub(super) in_stage: Rank,
}

impl Ranks {
    /// The ranks that save. Tensor-parallel ranks are the fastest, and stages the slowest.
    pub(super) fn places(self) -> impl Iterator<Item = Place> {
        let per_stage = self.per_stage();
        (0..self.world_size()).map(move |rank| self.place(rank / per_stage, rank % per_stage))
    }

    pub(super) fn place(self, stage: u32, in_stage: Rank) -> Place {
        Place {
            tp_rank: in_stage % self.grid.tp,
            expert: in_stage / self.expert_tp % self.ep,
            expert_tp_rank: in_stage % self.expert_tp,
            stage,
            in_stage,
        }
    }

    /// A rank saves if it is in the first copy of the experts or of the other tensors (`save_checkpoint` in
    /// megatron-core 0.19). So if the two are cut differently, the folders do not fill a rectangle.
    pub(super) fn per_stage(self) -> Rank {
        self.grid.tp.max(self.per_expert_copy())
    }

    /// The ranks of a stage that together hold each expert once.
    pub(super) fn per_expert_copy(self) -> Rank {
        self.expert_tp * self.ep
    }

    pub(super) fn rank(self, place: Place) -> Rank {
        place.stage * self.per_stage() + place.in_stage
    }

    pub(super) fn world_size(self) -> Rank {
        self.per_stage() * self.grid.pp
    }

    /// Whether experts have an optimizer of their own (`use_expert_pgs` in megatron-core 0.19's
    /// `tensor_parallel/layers.py`). Release 0.16 gives them one only if `ep` is above 1.
    pub(super) fn has_expert_optimizer(self) -> bool {
        self.ep > 1 || self.expert_tp != self.grid.tp
    }

    pub(super) fn folder(self, place: Place) -> String {
        let mut name = format!("mp_rank_{:02}", place.tp_rank);
        for (size, index) in [(self.grid.pp, place.stage), (self.ep, place.expert)] {
            if size > 1 {
                name.push_str(&format!("_{index:03}"));
            }
        }
        name
    }
}

impl std::fmt::Display for Ranks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.grid.fmt(f)?;
        if self.ep > 1 {
            write!(f, " x ep {}", self.ep)?;
        }
        Ok(())
    }
}
