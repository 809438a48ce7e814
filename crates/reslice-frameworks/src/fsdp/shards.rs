//! A whole tensor made of the ranks' shards.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{
    DType, Error, Op, Piece, Pieces, Rank, Region, Replicas, Result, Span, Tensor, Tiles,
};
use reslice_layout::placement::LocalShard;

use super::files::{Kind, RankFiles};

/// How many files an error names.
const FILES_NAMED: usize = 8;

/// One rank's local tensor. There may be millions, so a dense one is kept as just its bytes.
pub(super) enum Local {
    Dense(Span),
    View(Tensor),
}

impl Local {
    pub(super) fn new(tensor: Tensor) -> Self {
        let dense = reslice_core::row_major_strides(tensor.shape());
        let is_dense = |strides: &[u64]| {
            (0..dense.len()).all(|dim| tensor.shape()[dim] == 1 || strides[dim] == dense[dim])
        };
        match tensor.op() {
            Op::Stored(stored) if is_dense(&stored.strides) => Self::Dense(stored.span.clone()),
            _ => Self::View(tensor),
        }
    }
}

/// Which ranks hold each box of a tensor. Tensors that are cut alike share one.
pub(super) struct Arrangement {
    /// Each local tensor's rank and place, ascending by rank.
    holders: Vec<(Rank, Arc<LocalShard>)>,
    /// For each box, the holders that have it, and as which of their blocks.
    tiles: Tiles<Vec<(usize, usize)>>,
    origin: Origin,
}

/// The files that shards come from.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) files: Arc<RankFiles>,
    pub(super) kind: Kind,
    /// No mesh has all the ranks. Equal coordinates may then be those of different pipeline stages, so what seem to be
    /// replicas are compared.
    pub(super) is_disjoint: bool,
}

impl Arrangement {
    pub(super) fn new(holders: Vec<(Rank, Arc<LocalShard>)>, origin: Origin) -> Result<Self> {
        let mut tiles = Vec::new();
        let mut numbers = HashMap::new();
        for (holder, (_, shard)) in holders.iter().enumerate() {
            for (block, placed) in shard.blocks.iter().enumerate() {
                let number = *numbers.entry(&placed.whole).or_insert(tiles.len());
                if number == tiles.len() {
                    tiles.push((placed.whole.clone(), Vec::new()));
                }
                tiles[number].1.push((holder, block));
            }
        }
        Ok(Self {
            tiles: Tiles::new(tiles)?,
            holders,
            origin,
        })
    }

    fn explain(&self, hole: &Region) -> Error {
        let most_held = self
            .tiles
            .all()
            .iter()
            .max_by_key(|(_, copies)| copies.len());
        let why = match (self.origin.files.missing(self.origin.kind), most_held) {
            (Some(missing), _) => missing.to_string(),
            (None, Some((region, copies))) if copies.len() > 1 => {
                let ranks = copies
                    .iter()
                    .take(FILES_NAMED)
                    .map(|&(holder, _)| self.holders[holder].0);
                let files: Vec<_> = ranks
                    .map(|rank| {
                        self.origin
                            .files
                            .file_of(self.origin.kind, rank)
                            .to_string()
                    })
                    .collect();
                format!(
                    "{} all claim {region}; is one a copy of another rank's file?",
                    files.join(" and ")
                )
            }
            _ => "are the files all of one save?".into(),
        };
        Error::incomplete(format!("no rank holds the region {hole}: {why}"))
    }
}

/// The local tensors are in the order of the arrangement's holders.
pub(super) fn tensor(
    dtype: DType,
    shape: Vec<u64>,
    arrangement: Arc<Arrangement>,
    locals: Vec<Local>,
) -> Result<Tensor> {
    Tensor::from_pieces(
        dtype,
        shape,
        Sharded {
            dtype,
            arrangement,
            locals: locals.into(),
        },
    )
}

#[derive(Clone)]
struct Sharded {
    dtype: DType,
    arrangement: Arc<Arrangement>,
    locals: Arc<[Local]>,
}

impl Sharded {
    fn rank(&self, (holder, _): (usize, usize)) -> Rank {
        self.arrangement.holders[holder].0
    }

    fn block(&self, (holder, block): (usize, usize)) -> Result<Tensor> {
        let shard = &self.arrangement.holders[holder].1;
        let local = match &self.locals[holder] {
            Local::Dense(span) => Tensor::stored(span.clone(), self.dtype, shard.shape.clone())?,
            Local::View(tensor) => tensor.clone(),
        };
        local.slice(&shard.blocks[block].local)
    }

    fn compared(&self, copies: &[(usize, usize)]) -> Result<Tensor> {
        let complaint = "ranks on separate meshes use this name for different values, as pipeline stages do; save \
                     with DCP, under names that are unique in the model";
        Tensor::matching(
            copies
                .iter()
                .map(|&copy| self.block(copy))
                .collect::<Result<_>>()?,
            complaint,
        )
    }
}

impl Pieces for Sharded {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        let tiles = &self.arrangement.tiles;
        if let Some(hole) = tiles.hole(region) {
            return Err(self.arrangement.explain(&hole));
        }
        let piece = |(region, copies): &(Region, Vec<(usize, usize)>)| {
            let (data, rank) = match copies.as_slice() {
                &[only] => (self.block(only)?, Some(self.rank(only))),
                _ if self.arrangement.origin.is_disjoint => (self.compared(copies)?, None),
                _ => {
                    let copies = Copies {
                        of: self.clone(),
                        copies: copies.clone(),
                    };
                    (
                        Tensor::any_replica(self.dtype, region.shape(), copies)?,
                        None,
                    )
                }
            };
            Ok(Piece {
                region: region.clone(),
                data,
                rank,
            })
        };
        tiles.within(region).into_iter().map(piece).collect()
    }
}

/// One box, as the ranks with equal coordinates hold it.
struct Copies {
    of: Sharded,
    copies: Vec<(usize, usize)>,
}

impl Replicas for Copies {
    fn ranks(&self) -> Vec<Rank> {
        self.copies.iter().map(|&copy| self.of.rank(copy)).collect()
    }

    fn load(&self, rank: Rank) -> Result<Option<Tensor>> {
        let found = self
            .copies
            .binary_search_by_key(&rank, |&copy| self.of.rank(copy))
            .ok();
        found.map(|at| self.of.block(self.copies[at])).transpose()
    }

    fn absent(&self) -> Error {
        Error::incomplete(format!(
            "no file in {} holds this shard",
            self.of.arrangement.origin.files.folder
        ))
    }
}
