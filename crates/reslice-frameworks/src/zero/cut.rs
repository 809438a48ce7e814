//! One flat tensor over all its ranks: checking their lengths, and taking it apart into parameters.

use std::sync::Arc;

use reslice_core::{Error, Rank, Result, Tensor};
use reslice_layout::flat::Partition;

use super::model_file::Declared;
use super::optimizer_file::{Flat, RankState};
use super::pieces::joined;

/// The ranks that share one flat tensor, in order.
pub(super) type Holders<'a> = [(Rank, &'a RankState)];

/// Where the parameters of one flat tensor lie (`runtime/zero/stage_1_and_2.py` and `stage3.py`, DeepSpeed 0.20.3).
pub(super) struct Cut<'a> {
    declared: &'a [Declared],
    ranks: Rank,
    /// How the whole group is cut; `None` at stage 3.
    group: Option<Partition>,
    /// Where each parameter starts: in the whole group, or at stage 3 in each rank's flat tensor.
    starts: Vec<u64>,
    /// The length of each rank's flat tensor, with its padding.
    padded_len: u64,
}

impl<'a> Cut<'a> {
    pub(super) fn new(
        cuts_parameters: bool,
        declared: &'a [Declared],
        gaps: &[u64],
        ranks: Rank,
    ) -> Self {
        let mut starts = Vec::with_capacity(declared.len());
        let mut end = 0u64;
        for (param, gap) in declared.iter().zip(gaps) {
            starts.push(end);
            let piece = Partition::of_parameter(
                param.element_count,
                if cuts_parameters { ranks } else { 1 },
            );
            end = end.saturating_add(piece.piece_len() + gap);
        }
        let group = if cuts_parameters {
            None
        } else {
            Some(Partition::of_group(end, ranks))
        };
        Self {
            declared,
            ranks,
            group,
            starts,
            padded_len: group.map_or(end, Partition::piece_len),
        }
    }

    /// Each holder's flat tensor of one kind, checked against the lengths that the shapes demand.
    pub(super) fn gather(
        &self,
        holders: &Holders,
        flat: usize,
        key: &str,
        pick: impl Fn(&Flat) -> Option<&Tensor>,
    ) -> Result<Arc<[(Rank, Tensor)]>> {
        let dtype = pick(&holders[0].1.flats[flat]).map(Tensor::dtype);
        let checked = |(index, (rank, state)): (Rank, &(Rank, &RankState))| {
            let what = format_args!("the {key} of flat tensor {flat} on rank {rank}");
            let tensor = pick(&state.flats[flat])
                .ok_or_else(|| Error::damaged(&state.file, format!("{what} is absent")))?;
            if let Some(why) = tensor.refusal() {
                return Err(why.clone());
            }
            // Whether the padding at the end is saved depends on the optimizer and the release.
            let needed = self.padded_len - self.group.map_or(0, |group| group.padding_of(index));
            let fits = matches!(tensor.shape(), [len] if (needed..=self.padded_len).contains(len));
            if fits && Some(tensor.dtype()) == dtype {
                return Ok((*rank, tensor.clone()));
            }
            let file = &state.file;
            let ranks = self.ranks;
            let dtype = dtype.unwrap_or(tensor.dtype());
            Err(Error::mismatch(format!(
                "{file}: {what} is {tensor}, but `param_shapes` on {ranks} ranks gives {dtype} [{needed}]; \
                 the file may belong to another save"
            )))
        };
        (0..).zip(holders).map(checked).collect()
    }

    /// The whole parameters in `flats`.
    pub(super) fn take_apart(&self, flats: Arc<[(Rank, Tensor)]>) -> Result<Vec<Tensor>> {
        let dtype = flats[0].1.dtype();
        let join = |partition, start: u64| {
            let flats = flats.clone();
            joined(dtype, partition, move |index, len| {
                let (rank, flat) = &flats[index];
                Ok((*rank, flat.narrow(0, start..start + len)?))
            })
        };
        let group = self.group.map(|partition| join(partition, 0)).transpose()?;
        let whole = |(param, &start): (&Declared, &u64)| {
            let elements = match &group {
                Some(group) => group.narrow(0, start..start + param.element_count),
                None => join(
                    Partition::of_parameter(param.element_count, self.ranks),
                    start,
                ),
            };
            elements?.reshape(param.shape.clone())
        };
        self.declared.iter().zip(&self.starts).map(whole).collect()
    }
}
