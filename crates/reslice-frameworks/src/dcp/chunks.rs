//! A whole tensor made of chunks, each of which is opened when it is first needed.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock};

use reslice_core::{DType, Error, Piece, Pieces, Rank, Region, Replicas, Result, Tensor, Tiles};

use super::data::{DataFiles, Expected};
use super::metadata::{ChunkList, Chunked, Cut, Place};
use crate::common::replicas::is_named_as_trained;
use crate::common::support::in_parallel;

/// The cuts whose regions have been found not to overlap. Most tensors of a save are cut as another is.
pub(super) type CheckedCuts = HashSet<Cut>;

/// The tensor that `stored` describes. A fault is kept in it, to be met only if it is selected.
pub(super) fn tensor(
    files: &Arc<DataFiles>,
    fqn: &str,
    stored: Chunked,
    checked: &mut CheckedCuts,
) -> Tensor {
    let Chunked {
        dtype,
        shape,
        chunks,
    } = stored;
    let build = || {
        if chunks.len() > 1 && !checked.contains(&chunks.cut()) {
            distinct_regions(&chunks)?;
            checked.insert(chunks.cut());
        }
        let owner = Owner {
            files: files.clone(),
            fqn: fqn.into(),
            dtype,
        };
        let tiles = LazyLock::new({
            let (owner, shape) = (owner.clone(), shape.clone());
            move || {
                let joined = join_replicas(&owner, &shape, chunks.iter().collect());
                joined.and_then(Tiles::new).map_err(Box::new)
            }
        });
        Tensor::from_pieces(dtype, shape.clone(), Chunks { owner, tiles })
    };
    build().unwrap_or_else(|why| Tensor::refused(dtype, shape, why))
}

/// A box of the tensor that no chunk holds.
pub(super) fn hole(stored: &Chunked) -> Result<Option<Region>> {
    Ok(distinct_regions(&stored.chunks)?.hole(&Region::whole(&stored.shape)))
}

/// Fails if two regions overlap without being replicas.
fn distinct_regions(chunks: &ChunkList) -> Result<Tiles<()>> {
    let mut regions: Vec<_> = chunks.regions().map(|region| (region, ())).collect();
    regions.sort_by(|(a, ()), (b, ())| by_corners(a, b));
    regions.dedup();
    Tiles::new(regions)
}

fn by_corners(a: &Region, b: &Region) -> Ordering {
    let corners = |range: &Range<u64>| (range.start, range.end);
    a.iter().map(corners).cmp(b.iter().map(corners))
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
    chunks.sort_by(|(a, at), (b, other)| {
        by_corners(a, b).then_with(|| owner.files.rank(at).cmp(&owner.files.rank(other)))
    });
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

type Indexed = Result<Tiles<Tile>, Box<Error>>;

struct Chunks<F> {
    owner: Owner,
    /// Many times the size of the list that it is made from, so it is made only for a tensor that is read.
    tiles: LazyLock<Indexed, F>,
}

impl<F: FnOnce() -> Indexed + Send> Pieces for Chunks<F> {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        let tiles = self.tiles.as_ref().map_err(|why| Error::clone(why))?;
        if let Some(hole) = tiles.hole(region) {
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
        let found = tiles.within(region);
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
