//! Tensors that several ranks saved whole. Weights and moments must then be equal, but buffers need not be.

use reslice_core::{Error, Rank, Replicas, Result, Tensor};

/// The last parts of names that torch and MindSpore give to parameters, and torch's optimizers to their moments.
const TRAINED: [&str; 9] = [
    "weight",
    "bias",
    "gamma",
    "beta",
    "embedding_table",
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
];

/// Whether `name` shows a weight or a moment, for saves that do not record which tensors are buffers.
pub(crate) fn is_named_as_trained(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    TRAINED.contains(&last) || last.ends_with("_weight")
}

/// The tensor of which `copies` has each rank's replica, ascending.
pub(crate) fn any_of(copies: Vec<(Rank, Tensor)>) -> Result<Tensor> {
    match copies.as_slice() {
        [] => Err(Listed(copies).absent()),
        [(_, only)] => Ok(only.clone()),
        [(_, first), ..] => {
            Tensor::any_replica(first.dtype(), first.shape().into(), Listed(copies))
        }
    }
}

struct Listed(Vec<(Rank, Tensor)>);

impl Replicas for Listed {
    fn ranks(&self) -> Vec<Rank> {
        self.0.iter().map(|(rank, _)| *rank).collect()
    }

    fn load(&self, rank: Rank) -> Result<Option<Tensor>> {
        let found = self.0.binary_search_by_key(&rank, |(rank, _)| *rank).ok();
        Ok(found.map(|index| self.0[index].1.clone()))
    }

    fn absent(&self) -> Error {
        Error::incomplete("no rank holds a copy")
    }
}
