//! Parameters that the optimizer lacks. Their only copy is in the model files, at stage 3 in pieces.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{DType, Error, Location, Op, Rank, Result, Span, Tensor};
use reslice_layout::flat::Partition;
use reslice_torch_zip::tensor_of;

use super::model_file::{Declared, ModelFile, declared};
use super::pieces::joined;
use super::problems::{Checked, all};
use crate::common::support::in_parallel;

pub(super) const SHAPES: &str = "frozen_param_shapes";
pub(super) const FRAGMENTS: &str = "frozen_param_fragments";

pub(super) fn declared_in(model: &ModelFile) -> Result<Vec<Declared>> {
    match model.get(SHAPES) {
        Some(shapes) => declared(&model.location, SHAPES, &shapes),
        None => Ok(Vec::new()),
    }
}

/// Below stage 3, where each fragment is a whole parameter.
pub(super) fn whole(model: &ModelFile, frozen: &[Declared]) -> Result<Vec<(String, Tensor)>> {
    let shaped = |(param, tensor): (&Declared, Tensor)| {
        Ok((param.name.clone(), tensor.reshape(param.shape.clone())?))
    };
    frozen
        .iter()
        .zip(fragments(model, frozen, 1)?)
        .map(shaped)
        .collect()
}

/// At stage 3. Checks each of `files` against `first`, and joins their fragments; if there are any, `files` are
/// those of all `ranks`.
pub(super) fn join(
    first: &ModelFile,
    frozen: &[Declared],
    files: &[(Rank, Location)],
    ranks: Rank,
) -> Checked<Vec<(String, Tensor)>> {
    let dtypes: Vec<_> = fragments(first, frozen, ranks)?
        .iter()
        .map(Tensor::dtype)
        .collect();
    let held: Arc<[RankFragments]> = all(in_parallel(files, |(rank, file)| {
        if file.path() == first.location.path() {
            return RankFragments::of(*rank, first, frozen, &dtypes, ranks);
        }
        let model = ModelFile::open(file)?;
        first.check_same_save(&model, *rank)?;
        RankFragments::of(*rank, &model, frozen, &dtypes, ranks)
    }))?
    .into();
    let whole = |(index, (param, &dtype)): (usize, (&Declared, &DType))| {
        let held = held.clone();
        let piece =
            move |dp: usize, len| Ok((held[dp].rank, held[dp].fragments[index].start(dtype, len)?));
        let elements = joined(
            dtype,
            Partition::of_parameter(param.element_count, ranks),
            piece,
        )?;
        Ok((param.name.clone(), elements.reshape(param.shape.clone())?))
    };
    Ok(frozen
        .iter()
        .zip(&dtypes)
        .enumerate()
        .map(whole)
        .collect::<Result<_>>()?)
}

/// The fragments of `frozen` in one of `ranks` files.
fn fragments(model: &ModelFile, frozen: &[Declared], ranks: Rank) -> Result<Vec<Tensor>> {
    let saved: HashMap<_, _> = model.named(FRAGMENTS)?.into_iter().collect();
    let fragment = |param: &Declared| {
        let name = &param.name;
        let len = Partition::of_parameter(param.element_count, ranks).piece_len();
        let damaged = |found: &str| {
            Error::damaged(
                &model.location,
                format!("the frozen {name} needs a fragment of {len} elements, but has {found}"),
            )
        };
        let tensor = saved
            .get(name)
            .and_then(tensor_of)
            .ok_or_else(|| damaged("none"))?;
        if tensor.element_count() == len {
            Ok(tensor)
        } else {
            Err(damaged(&tensor.to_string()))
        }
    };
    frozen.iter().map(fragment).collect()
}

struct RankFragments {
    rank: Rank,
    fragments: Vec<Fragment>,
}

impl RankFragments {
    fn of(
        rank: Rank,
        model: &ModelFile,
        frozen: &[Declared],
        dtypes: &[DType],
        ranks: Rank,
    ) -> Result<Self> {
        let keep = |((tensor, param), &dtype): ((Tensor, &Declared), &DType)| match tensor.op() {
            _ if tensor.dtype() != dtype => Err(Error::damaged(
                &model.location,
                format!("the frozen {} is {tensor}, not {dtype}", param.name),
            )),
            Op::Stored(stored) if matches!(stored.strides[..], [1]) => {
                Ok(Fragment::Dense(stored.span.clone()))
            }
            _ => Ok(Fragment::Other(tensor.flatten()?)),
        };
        let fragments = fragments(model, frozen, ranks)?
            .into_iter()
            .zip(frozen)
            .zip(dtypes);
        Ok(Self {
            rank,
            fragments: fragments.map(keep).collect::<Result<_>>()?,
        })
    }
}

/// There may be a million, so the usual kind is kept without a tensor around it.
enum Fragment {
    Dense(Span),
    Other(Tensor),
}

impl Fragment {
    fn start(&self, dtype: DType, len: u64) -> Result<Tensor> {
        match self {
            Self::Dense(span) => {
                Tensor::stored(span.slice(0, len * dtype.size())?, dtype, vec![len])
            }
            Self::Other(tensor) => tensor.narrow(0, 0..len),
        }
    }
}
