//! A whole tensor made of chunks, each of which is opened when it is first needed.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use reslice_core::{DType, Error, Piece, Pieces, Rank, Region, Replicas, Result, Tensor, Tiles};

use super::data::{DataFiles, Expected};
use super::metadata::{Chunked, Place};
use crate::common::replicas::is_named_as_trained;
use crate::common::support::in_parallel;

/// The tensor that `stored` describes. A fault is kept in it, to be met only if it is selected.
pub(super) fn tensor(files: &Arc<DataFiles>, fqn: &str, stored: Chunked) -> Tensor {
    let Chunked {
        dtype,
        shape,
        chunks,
    } = stored;
    let owner = Owner {
        files: files.clone(),
        fqn: fqn.into(),
        dtype,
    };
    let build = || {
        let tiles = Tiles::new(join_replicas(&owner, &shape, chunks)?)?;
        Tensor::from_pieces(dtype, shape.clone(), Chunks { owner, tiles })
    };
    build().unwrap_or_else(|why| Tensor::refused(dtype, shape, why))
}

/// A box of the tensor that no chunk holds.
pub(super) fn hole(stored: &Chunked) -> Result<Option<Region>> {
    let regions: HashMap<Region, ()> = stored
        .chunks
        .iter()
        .map(|(region, _)| (region.clone(), ()))
        .collect();
    Ok(Tiles::new(regions.into_iter().collect())?.hole(&Region::whole(&stored.shape)))
}

pub(super) fn hole_error(hole: &Region) -> Error {
    Error::incomplete(format!(
        "no chunk holds the region {hole}; the files of a rank may be missing"
    ))
}

fn join_replicas(
    owner: &Owner,
    shape: &[u64],
    mut chunks: Vec<(Region, Place)>,
) -> Result<Vec<(Region, Tile)>> {
    let corners = |region: &Region| {
        region
            .iter()
            .map(|range| (range.start, range.end))
            .collect::<Vec<_>>()
    };
    chunks.sort_by_cached_key(|(region, place)| (corners(region), owner.files.rank(place)));
    let mut tiles = Vec::with_capacity(chunks.len());
    for same in chunks.chunk_by(|(a, _), (b, _)| a == b) {
        let (region, first) = &same[0];
        // What every rank holds whole may be a buffer that differs among them, and then the lowest rank's is taken.
        let are_replicas =
            same.len() > 1 && (region.shape() != shape || is_named_as_trained(&owner.fqn));
        let ranked =
            |(_, place): &(Region, Place)| Some((owner.files.rank(place)?, Chunk::new(place)));
        let mut copies: Vec<_> = if are_replicas {
            same.iter().filter_map(ranked).collect()
        } else {
            Vec::new()
        };
        copies.dedup_by_key(|(rank, _)| *rank);
        let tile = if copies.len() > 1 {
            let copies = Copies {
                owner: owner.clone(),
                region: region.clone(),
                copies,
            };
            Tile::Replicated(Tensor::any_replica(owner.dtype, region.shape(), copies)?)
        } else {
            Tile::Single(Chunk::new(first))
        };
        tiles.push((region.clone(), tile));
    }
    Ok(tiles)
}

/// The tensor that a chunk belongs to.
#[derive(Clone)]
struct Owner {
    files: Arc<DataFiles>,
    fqn: Arc<str>,
    dtype: DType,
}

enum Tile {
    Single(Chunk),
    Replicated(Tensor),
}

struct Chunk {
    place: Place,
    opened: OnceLock<Result<Tensor, Box<Error>>>,
}

impl Chunk {
    fn new(place: &Place) -> Self {
        Self {
            place: place.clone(),
            opened: OnceLock::new(),
        }
    }

    fn open(&self, owner: &Owner, region: &Region) -> Result<Tensor> {
        let expected = Expected {
            fqn: &owner.fqn,
            dtype: owner.dtype,
            region,
        };
        let opened = self
            .opened
            .get_or_init(|| Ok(owner.files.chunk(&self.place, expected)?));
        opened.clone().map_err(|error| *error)
    }
}

struct Chunks {
    owner: Owner,
    tiles: Tiles<Tile>,
}

impl Pieces for Chunks {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        if let Some(hole) = self.tiles.hole(region) {
            return Err(hole_error(&hole));
        }
        let piece = |(region, tile): &&(Region, Tile)| {
            let (data, rank) = match tile {
                Tile::Single(chunk) => (
                    chunk.open(&self.owner, region)?,
                    self.owner.files.rank(&chunk.place),
                ),
                Tile::Replicated(data) => (data.clone(), None),
            };
            Ok(Piece {
                region: region.clone(),
                data,
                rank,
            })
        };
        let found = self.tiles.within(region);
        let is_shut = |(_, tile): &&&(Region, Tile)| matches!(tile, Tile::Single(chunk) if chunk.opened.get().is_none());
        if self.owner.files.is_remote() && found.iter().filter(is_shut).count() > 1 {
            return in_parallel(&found, piece).into_iter().collect();
        }
        found.iter().map(piece).collect()
    }
}

/// One region as several ranks stored it, ascending.
struct Copies {
    owner: Owner,
    region: Region,
    copies: Vec<(Rank, Chunk)>,
}

impl Replicas for Copies {
    fn ranks(&self) -> Vec<Rank> {
        self.copies.iter().map(|(rank, _)| *rank).collect()
    }

    fn load(&self, rank: Rank) -> Result<Option<Tensor>> {
        let found = self
            .copies
            .binary_search_by_key(&rank, |(rank, _)| *rank)
            .ok();
        found
            .map(|at| self.copies[at].1.open(&self.owner, &self.region))
            .transpose()
    }

    fn absent(&self) -> Error {
        hole_error(&self.region)
    }
}
