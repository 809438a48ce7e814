//! What each rank of a job holds of a whole model.

use std::collections::HashMap;

use reslice_core::{Checkpoint, Entry, Error, Result, Setting, Tensor, message};
use reslice_layout::cut::Cut;
use reslice_plan::edit::is_scalar_state;

use super::args::Args;
use super::cuts::Cuts;
use super::experts::{self, ExpertForm};
use super::names::Numbered;
use super::pipeline::Pipeline;
use super::ranks::{Place, Ranks};
use super::{NAME, stages};
use crate::WriteOptions;
use crate::common::tensor_parallel::{self, ParallelSizes, Param};

/// A rank's tensors for each of its virtual stages, in the job's order. They are that rank's pieces, and no longer cut.
pub(super) type Chunks = Vec<Vec<Param>>;

/// A model that is shared out among the ranks of a job.
pub(super) struct SharedModel {
    /// The whole tensors of every chunk of the pipeline.
    chunks: Vec<Vec<Param>>,
    ranks: Ranks,
    form: ExpertForm,
    pub(super) experts_per_rank: u64,
}

impl SharedModel {
    pub(super) fn new(
        params: Vec<Param>,
        pipeline: &Pipeline,
        ranks: Ranks,
        form: ExpertForm,
        args: &Args,
    ) -> Result<Self> {
        let numbers = params.iter().filter_map(|it| Numbered::expert(&it.local));
        let count = numbers.map(|expert| expert.number + 1).max().unwrap_or(0);
        let ep = u64::from(ranks.ep);
        if ep > 1 && (count == 0 || !count.is_multiple_of(ep)) {
            return Err(Error::invalid(message!(
                "{} does not divide the model's {count} experts among its ranks",
                Setting::Ep.to(ep)
            )));
        }
        Ok(Self {
            chunks: stages::share_out(params, pipeline, args),
            ranks,
            form,
            experts_per_rank: count / ep,
        })
    }

    /// The cut of each whole tensor, by its name.
    pub(super) fn cuts(&self) -> HashMap<&str, &Cut> {
        let params = self.chunks.iter().flatten();
        params
            .map(|param| (param.weight.name.as_str(), &param.cut))
            .collect()
    }

    pub(super) fn of_rank(&self, place: Place) -> Result<Chunks> {
        let of_stage = self.chunks.iter().skip(place.stage as usize);
        let mut chunks = Chunks::new();
        for whole in of_stage.step_by(self.ranks.grid.pp as usize) {
            let mut pieces = Vec::new();
            for param in whole {
                pieces.extend(self.piece(param, place)?);
            }
            chunks.push(experts::arrange(pieces, self.form)?);
        }
        Ok(chunks)
    }

    /// `None` for another rank's expert.
    fn piece(&self, param: &Param, place: Place) -> Result<Option<Param>> {
        let mut local = param.local.clone();
        let mut rank = place.tp_rank;
        if let Some(expert) = Numbered::expert(&param.local) {
            if expert.number / self.experts_per_rank != u64::from(place.expert) {
                return Ok(None);
            }
            local = expert.with(expert.number % self.experts_per_rank);
            rank = place.expert_tp_rank;
        }
        let cut = |entry: &Entry| -> Result<Entry> {
            let mut piece = entry.clone();
            if !is_scalar_state(entry) {
                let tensor = param.cut.piece(&entry.tensor, rank);
                piece.tensor = tensor.map_err(|error| error.in_tensor(&entry.name))?;
            }
            Ok(piece)
        };
        Ok(Some(Param {
            weight: cut(&param.weight)?,
            local,
            cut: Cut::whole(1),
            state: param.state.iter().map(cut).collect::<Result<_>>()?,
        }))
    }
}

/// The model's tensors, each with its cut.
pub(super) fn params(
    checkpoint: &Checkpoint,
    args: &Args,
    ranks: Ranks,
    options: &WriteOptions,
) -> Result<Vec<Param>> {
    let of_dense = Cuts::of_model(&checkpoint.entries, args, ranks.grid.tp);
    let of_experts = Cuts::of_model(&checkpoint.entries, args, ranks.expert_tp);
    // A tensor that was read from several ranks without a cut is known to be a copy.
    let source = ParallelSizes::of_source(&checkpoint.extras.training, NAME);
    tensor_parallel::params(checkpoint, options, |name: &str, tensor: &Tensor| {
        let (cuts, size) = match Numbered::expert(name) {
            Some(_) if ranks.expert_tp == 1 => return Ok(Cut::whole(1)),
            Some(_) => (&of_experts, ranks.expert_tp),
            None => (&of_dense, ranks.grid.tp),
        };
        let by_rule = options.rules.cut_for_writing(name, tensor.ndim(), size)?;
        match by_rule.or_else(|| cuts.cut(name)) {
            Some(cut) => Ok(cut),
            None if size == 1 || source.tp > 1 => Ok(Cut::whole(size)),
            None => Err(tensor_parallel::unknown_cut(name)),
        }
    })
}
