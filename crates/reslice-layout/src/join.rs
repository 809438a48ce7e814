//! From a whole tensor to one rank's piece, and from the pieces to the whole. Neither reads anything.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use reslice_core::{DType, Error, Piece, Pieces, Rank, Region, Replicas, Result, Tensor};

use crate::{Layout, Rows};

/// From this many replicas on, their list is kept: every destination rank asks for it again.
const MANY_REPLICAS: Rank = 8;

/// The pieces of one tensor, as its ranks saved them.
pub trait Holdings: Send + Sync {
    /// That rank's piece, or `None` if it did not save one.
    fn load(&self, rank: Rank) -> Result<Option<Tensor>>;

    /// Whether it is worth asking that rank. Opens nothing.
    fn may_hold(&self, _rank: Rank) -> bool {
        true
    }

    /// Whether replicas that differ are damaged. Each rank may have its own values of a buffer.
    fn must_match(&self) -> bool {
        true
    }

    /// What to report if none of `holders` has its piece.
    fn absent(&self, holders: &[Rank]) -> Error {
        Error::incomplete(format!("none of the ranks {holders:?} has its piece"))
    }
}

impl Layout {
    /// The piece of `whole` that `rank` holds.
    pub fn cut(&self, whole: &Tensor, rank: Rank) -> Result<Tensor> {
        if let Some(why) = whole.refusal() {
            return Err(why.clone());
        }
        self.check(whole.shape())?;
        let region = self.region(&self.block_of(rank), whole.shape());
        match self.rows() {
            Rows::Fields(fields) if !self.is_whole() => {
                let len = region.element_count() / fields;
                let start = len * u64::from(rank % self.ranks());
                let by_field = whole.reshape(vec![*fields, whole.element_count() / fields])?;
                by_field
                    .narrow(1, start..start + len)?
                    .reshape(region.shape())
            }
            _ => whole.slice(&region),
        }
    }

    /// The whole tensor whose pieces the ranks from `first_rank` on hold. A piece is loaded when it is needed,
    /// from whichever replica the planner prefers.
    pub fn join(
        self: &Arc<Self>,
        first_rank: Rank,
        dtype: DType,
        shape: Vec<u64>,
        holdings: impl Holdings + 'static,
    ) -> Result<Tensor> {
        self.check(&shape)?;
        let layout = self.clone();
        let holdings = Box::new(holdings);
        let joined = Joined(Arc::new(Spread {
            layout,
            first_rank,
            dtype,
            shape: shape.clone(),
            holdings,
            offered: Mutex::default(),
        }));
        match self.rows() {
            &Rows::Fields(fields) if !self.is_whole() => {
                Tensor::from_pieces(dtype, shape, ByField { joined, fields })
            }
            _ => Tensor::from_pieces(dtype, shape, joined),
        }
    }
}

struct Spread {
    layout: Arc<Layout>,
    first_rank: Rank,
    dtype: DType,
    shape: Vec<u64>,
    holdings: Box<dyn Holdings>,
    /// For each block that was asked for, the replicas that may hold it.
    offered: Mutex<HashMap<Vec<u64>, Vec<Rank>>>,
}

struct Joined(Arc<Spread>);

impl Joined {
    fn piece(&self, index: Vec<u64>) -> Result<Piece> {
        let region = self.0.layout.region(&index, &self.0.shape);
        let data = Tensor::any_replica(
            self.0.dtype,
            region.shape(),
            Block {
                of: self.0.clone(),
                index,
            },
        )?;
        Ok(Piece {
            region,
            data,
            rank: None,
        })
    }
}

impl Pieces for Joined {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        self.0
            .layout
            .blocks_within(region, &self.0.shape)?
            .into_iter()
            .map(|index| self.piece(index))
            .collect()
    }
}

/// A cut by [fields](Rows::Fields), put together only when it is read, since a strategy may claim any number of ranks.
struct ByField {
    joined: Joined,
    fields: u64,
}

impl Pieces for ByField {
    fn within(&self, _: &Region) -> Result<Vec<Piece>> {
        let Spread { layout, shape, .. } = &*self.joined.0;
        let by_field = |rank| {
            let piece = self.joined.piece(layout.block_of(rank))?.data;
            piece.reshape(vec![self.fields, piece.element_count() / self.fields])
        };
        let data = Tensor::concat((0..layout.ranks()).map(by_field).collect::<Result<_>>()?, 1)?;
        Ok(vec![Piece {
            region: Region::whole(shape),
            data: data.reshape(shape.clone())?,
            rank: None,
        }])
    }
}

struct Block {
    of: Arc<Spread>,
    index: Vec<u64>,
}

impl Block {
    fn holders(&self) -> impl Iterator<Item = Rank> {
        self.of
            .layout
            .holders(&self.index)
            .into_iter()
            .map(|rank| self.of.first_rank + rank)
    }
}

impl Replicas for Block {
    fn ranks(&self) -> Vec<Rank> {
        let find = || {
            self.holders()
                .filter(|&rank| self.of.holdings.may_hold(rank))
                .collect()
        };
        if self.of.layout.replicas() < MANY_REPLICAS {
            return find();
        }
        let mut offered = self
            .of
            .offered
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        offered
            .entry(self.index.clone())
            .or_insert_with(find)
            .clone()
    }

    fn load(&self, rank: Rank) -> Result<Option<Tensor>> {
        self.of.holdings.load(rank)
    }

    fn absent(&self) -> Error {
        self.of.holdings.absent(&self.holders().collect::<Vec<_>>())
    }

    fn must_match(&self) -> bool {
        self.of.holdings.must_match()
    }
}
