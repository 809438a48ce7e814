//! From whole tensors to each rank's.

use std::collections::HashMap;

use reslice_core::{
    Checkpoint, Entry, Error, Grid, Placement, Rank, Result, Role, Setting, Tensor, Training,
    Value, message,
};
use reslice_layout::cut::Cut;
use reslice_plan::edit::{check_readable, is_scalar_state, subject};
use reslice_torch_zip::tensor_value;

use super::{RANK_LIMIT, own_placement};
use crate::WriteOptions;

/// The tensor- and pipeline-parallel sizes of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ParallelSizes {
    pub(crate) tp: u32,
    pub(crate) pp: u32,
}

impl ParallelSizes {
    pub(crate) const ONE: Self = Self { tp: 1, pp: 1 };

    /// The source's sizes, if it is a save in the rank files of `family`. Any other source counts as one rank.
    pub(crate) fn of_source(training: &Training, family: &str) -> Self {
        match &training.grid {
            Some(grid) if own_placement(training, family).is_some() => Self {
                tp: grid.tp,
                pp: grid.pp,
            },
            _ => Self::ONE,
        }
    }

    /// Records that the save of `training` has a file for each of these ranks.
    pub(crate) fn record(self, training: &mut Training, placement: Placement) {
        let grid = training.grid.get_or_insert_with(Grid::default);
        grid.tp = self.tp;
        grid.pp = self.pp;
        grid.placement = Some(placement);
    }

    /// The sizes that `reshard` is asked for. One that is not given stays as in [the source](Self::of_source).
    pub(crate) fn requested(
        options: &WriteOptions,
        training: &Training,
        format: &str,
    ) -> Result<Self> {
        options.refuse(
            &[
                Setting::WorldSize,
                Setting::ZeroStage,
                Setting::DsConfig,
                Setting::ToStrategy,
            ],
            message!(
                "{format} files; give {} and {}",
                Setting::Tp.to("T"),
                Setting::Pp.to("P")
            ),
        )?;
        let experts = &options.megatron;
        let sizes = [
            options.tp,
            options.pp,
            experts.ep,
            experts.expert_tensor_parallel_size,
        ];
        if sizes.iter().all(Option::is_none) {
            return Err(Error::invalid(message!(
                "give the layout of the {format} files with {} and {}",
                Setting::Tp.to("T"),
                Setting::Pp.to("P")
            )));
        }
        let source = Self::of_source(training, format);
        let grid = Self {
            tp: options.tp.unwrap_or(source.tp),
            pp: options.pp.unwrap_or(source.pp),
        };
        if !(1..=RANK_LIMIT).contains(&grid.size()) {
            return Err(Error::invalid(format!(
                "{grid} must make 1 to {RANK_LIMIT} ranks"
            )));
        }
        Ok(grid)
    }

    pub(crate) fn size(self) -> u64 {
        u64::from(self.tp) * u64::from(self.pp)
    }

    /// Each (tensor-parallel rank, stage), in the order of the job's ranks.
    pub(crate) fn places(self) -> impl Iterator<Item = (u32, u32)> {
        (0..self.pp).flat_map(move |stage| (0..self.tp).map(move |tp_rank| (tp_rank, stage)))
    }

    pub(crate) fn rank(self, tp_rank: u32, stage: u32) -> Rank {
        stage * self.tp + tp_rank
    }
}

impl std::fmt::Display for ParallelSizes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "tp {} x pp {}", self.tp, self.pp)
    }
}

/// A tensor of the model that is to be written, with its cut and its optimizer state.
#[derive(Clone)]
pub(crate) struct Param {
    pub(crate) weight: Entry,
    /// Its name within its stage.
    pub(crate) local: String,
    pub(crate) cut: Cut,
    pub(crate) state: Vec<Entry>,
}

impl Param {
    /// What the tensor-parallel rank `tp_rank` holds of `entry`, which is the weight or some of its state.
    pub(super) fn piece(&self, entry: &Entry, tp_rank: Rank) -> Result<Value> {
        let piece = if is_scalar_state(entry) {
            Ok(entry.tensor.clone())
        } else {
            self.cut.piece(&entry.tensor, tp_rank)
        };
        piece
            .map(tensor_value)
            .map_err(|error| error.in_tensor(&entry.name))
    }
}

/// The model's tensors, in order. What belongs to none of them cannot be carried.
pub(crate) fn params(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    cut_of: impl Fn(&str, &Tensor) -> Result<Cut>,
) -> Result<Vec<Param>> {
    if let Some(stage) = options.stage {
        return Err(Error::invalid(message!(
            "these files make up a whole model, but {} reads only a part; {} or {} shares the work",
            Setting::Stage.to(stage),
            Setting::Rank,
            Setting::Part
        )));
    }
    let mut params = Vec::new();
    let mut index_of = HashMap::new();
    for weight in checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model())
    {
        check_readable(weight)?;
        index_of.insert(weight.name.as_str(), params.len());
        params.push(Param {
            weight: weight.clone(),
            local: weight.name.clone(),
            cut: cut_of(&weight.name, &weight.tensor)?,
            state: Vec::new(),
        });
    }
    if params.is_empty() {
        return Err(Error::invalid(
            "a rank's file needs the model's tensors, and none is selected",
        ));
    }

    let mut strays = Vec::new();
    for entry in checkpoint
        .entries
        .iter()
        .filter(|entry| !entry.role.is_model())
    {
        let (Role::State { .. }, Some(&index)) = (&entry.role, index_of.get(subject(entry))) else {
            strays.push(&entry.name);
            continue;
        };
        let param = &mut params[index];
        if is_scalar_state(entry) || entry.tensor.shape() == param.weight.tensor.shape() {
            param.state.push(entry.clone());
        } else {
            check_readable(entry)?;
            strays.push(&entry.name);
        }
    }
    if let Some(first) = strays.first() {
        let count = strays.len();
        return Err(cannot_carry(&format!(
            "{count} tensors such as {first}, which fit no parameter"
        )));
    }
    Ok(params)
}

/// The names and tensors of one rank's state dict.
pub(crate) fn model_of_rank(params: &[Param], tp_rank: Rank) -> Result<Vec<(String, Value)>> {
    params
        .iter()
        .map(|param| Ok((param.local.clone(), param.piece(&param.weight, tp_rank)?)))
        .collect()
}

/// The refusal to drop `what`, which has no place in the output.
pub(crate) fn cannot_carry(what: &str) -> Error {
    Error::unsupported(message!(
        "cannot carry {what}; give {} to write the weights alone",
        Setting::State.to("model")
    ))
}

/// The refusal to guess how a family would cut a tensor that it is not known to have.
pub(crate) fn unknown_cut(name: &str) -> Error {
    Error::invalid(message!(
        "it is not known how {name} is cut. Give {} a file with\n    [[split]]\n    name = {name:?}\n    \
         dim = D\n  where D is the dimension to cut, or with `ranks = [0]` in place of `dim` if each rank holds it whole",
        Setting::Rules
    ))
}
