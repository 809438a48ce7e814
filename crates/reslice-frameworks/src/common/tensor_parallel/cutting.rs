//! From whole tensors to each rank's.

use std::collections::HashMap;

use reslice_core::{
    Checkpoint, Entry, Error, Notes, Rank, Result, Role, Setting, Tensor, Value, message,
};
use reslice_layout::cut::Cut;
use reslice_plan::edit::{check_readable, is_scalar_state, subject};
use reslice_torch_zip::tensor_value;

use super::{Optimizer, RANK_LIMIT};
use crate::WriteOptions;

/// The tensor- and pipeline-parallel sizes of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub(crate) tp: u32,
    pub(crate) pp: u32,
}

impl Grid {
    pub(crate) const ONE: Self = Self { tp: 1, pp: 1 };

    /// The sizes that `reshard` is asked for. One that is not given stays as in `source`.
    pub(crate) fn asked(
        options: &WriteOptions,
        source: Option<Self>,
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
        if options.tp.or(options.pp).is_none() {
            return Err(Error::invalid(format!(
                "give the layout of the {format} files with --tp T and --pp P"
            )));
        }
        let source = source.unwrap_or(Self::ONE);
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
        (0..self.pp).flat_map(move |stage| (0..self.tp).map(move |column| (column, stage)))
    }

    pub(crate) fn rank(self, column: u32, stage: u32) -> Rank {
        stage * self.tp + column
    }
}

impl std::fmt::Display for Grid {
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
    /// What the tensor-parallel rank `column` holds of `entry`, which is the weight or some of its state.
    pub(super) fn piece(&self, entry: &Entry, column: Rank) -> Result<Value> {
        let piece = if is_scalar_state(entry) {
            Ok(entry.tensor.clone())
        } else {
            self.cut.piece(&entry.tensor, column)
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
    notes: &Notes,
    cut_of: impl Fn(&str, &Tensor) -> Result<Cut>,
) -> Result<Vec<Param>> {
    if let Some(stage) = options.stage {
        return Err(Error::invalid(format!(
            "these files make up a whole model, but --stage {stage} reads only a part; --rank or --part shares the work"
        )));
    }
    let param = |weight: &Entry| {
        check_readable(weight)?;
        let cut = cut_of(&weight.name, &weight.tensor)?;
        Ok(Param {
            weight: weight.clone(),
            local: weight.name.clone(),
            cut,
            state: Vec::new(),
        })
    };
    let (model, rest): (Vec<_>, Vec<_>) = checkpoint
        .entries
        .iter()
        .partition(|entry| entry.role.is_model());
    if model.is_empty() {
        return Err(Error::invalid(
            "a rank's file needs the model's tensors, and none is selected",
        ));
    }
    let mut params = model
        .iter()
        .copied()
        .map(param)
        .collect::<Result<Vec<_>>>()?;
    let index_of: HashMap<&str, usize> = model
        .iter()
        .enumerate()
        .map(|(at, it)| (it.name.as_str(), at))
        .collect();
    let mut strays = Vec::new();
    for entry in rest {
        let param = index_of
            .get(subject(entry))
            .filter(|_| matches!(entry.role, Role::State { .. }));
        match param.map(|&index| &mut params[index]) {
            Some(param)
                if is_scalar_state(entry)
                    || entry.tensor.shape() == param.weight.tensor.shape() =>
            {
                param.state.push(entry.clone());
            }
            Some(_) => check_readable(entry).map(|()| strays.push(entry.name.as_str()))?,
            None => strays.push(entry.name.as_str()),
        }
    }
    if let Some(first) = strays.first() {
        let what = format!(
            "{} tensors such as {first}, which fit no parameter",
            strays.len()
        );
        cannot_carry(&what, options, notes)?;
    }
    Ok(params)
}

/// The names and tensors of one rank's state dict.
pub(crate) fn model_of_rank(params: &[Param], column: Rank) -> Result<Vec<(String, Value)>> {
    params
        .iter()
        .map(|param| Ok((param.local.clone(), param.piece(&param.weight, column)?)))
        .collect()
}

/// Fails if `params` have state, but the source has no `optimizer` to put it in.
pub(crate) fn check_state_has_a_place(
    params: &[Param],
    optimizer: Option<&Optimizer>,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<()> {
    if optimizer.is_some() || params.iter().all(|param| param.state.is_empty()) {
        return Ok(());
    }
    cannot_carry(
        "the optimizer, whose order of parameters in the job is not known",
        options,
        notes,
    )
}

/// `what` has no place in the output, and is never dropped unasked.
pub(crate) fn cannot_carry(what: &str, _options: &WriteOptions, _notes: &Notes) -> Result<()> {
    Err(Error::unsupported(format!(
        "cannot carry {what}; give --state model to write the weights alone"
    )))
}

/// The refusal to guess how a family would cut a tensor that it is not known to have.
pub(crate) fn unknown_cut(name: &str) -> Error {
    Error::invalid(format!(
        "it is not known how {name} is cut. Give --rules a file with\n    [[split]]\n    name = {name:?}\n    \
         dim = D\n  where D is the dimension to cut, or with `ranks = [0]` in place of `dim` if each rank holds it whole"
    ))
}
