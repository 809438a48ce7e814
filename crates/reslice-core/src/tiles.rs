//! An index of boxes, for tensors whose pieces are listed and follow no formula.

use std::ops::Range;

use crate::{Error, Piece, Pieces, Region, Result};

/// The most boxes that no straight cut may separate. They are compared in pairs; real layouts have none.
const TANGLE_LIMIT: usize = 1024;
/// The most cuts within cuts. A mesh needs one for each dimension.
const DEPTH_LIMIT: usize = 128;

/// Regions that do not overlap, each with a value, searched in logarithmic time.
///
/// ```
/// use reslice_core::{Region, Tiles};
///
/// let tiles = Tiles::new(vec![(Region::from(vec![0..3]), "rank 0"), (Region::from(vec![5..8]), "rank 2")])?;
/// assert_eq!(tiles.within(&Region::from(vec![6..7]))[0].1, "rank 2");
/// assert_eq!(tiles.hole(&Region::from(vec![0..8])), Some(Region::from(vec![3..5])));
/// # Ok::<(), reslice_core::Error>(())
/// ```
pub struct Tiles<T> {
    tiles: Vec<(Region, T)>,
    root: Node,
}

enum Node {
    /// A run of `tiles`.
    Leaf(Range<usize>),
    /// Groups that lie apart along `dim`, in order.
    Cut {
        dim: usize,
        groups: Vec<(Range<u64>, Node)>,
    },
}

impl<T> Tiles<T> {
    /// Indexes `tiles`, leaving out those without elements. Fails if two overlap, so join replicas first.
    pub fn new(mut tiles: Vec<(Region, T)>) -> Result<Self> {
        tiles.retain(|(region, _)| !region.is_void());
        if let Some([(a, _), (b, _)]) = tiles
            .array_windows()
            .find(|[(a, _), (b, _)]| a.len() != b.len())
        {
            return Err(Error::mismatch(format!(
                "the pieces {a} and {b} differ in their number of dimensions"
            )));
        }
        tiles.shrink_to_fit();
        let root = build(&mut tiles, 0, 0)?;
        Ok(Self { tiles, root })
    }

    /// Every tile.
    pub fn all(&self) -> &[(Region, T)] {
        &self.tiles
    }

    /// The tiles that `region` touches.
    pub fn within(&self, region: &Region) -> Vec<&(Region, T)> {
        let mut found = Vec::new();
        let mut nodes = vec![&self.root];
        while let Some(node) = nodes.pop() {
            match node {
                Node::Leaf(run) => found.extend(
                    self.tiles[run.clone()]
                        .iter()
                        .filter(|(tile, _)| tile.overlaps(region)),
                ),
                Node::Cut { dim, groups } => {
                    let Some(wanted) = region.get(*dim) else {
                        continue;
                    };
                    let from = groups.partition_point(|(range, _)| range.end <= wanted.start);
                    let to = groups
                        .partition_point(|(range, _)| range.start < wanted.end)
                        .max(from);
                    nodes.extend(groups[from..to].iter().rev().map(|(_, node)| node));
                }
            }
        }
        found
    }

    /// A box within `region` that no tile touches, if there is one.
    pub fn hole(&self, region: &Region) -> Option<Region> {
        let covered = |region: &Region| {
            let parts = self
                .within(region)
                .into_iter()
                .filter_map(|(tile, _)| tile.intersect(region));
            parts
                .map(|part| part.element_count())
                .fold(0, u64::saturating_add)
                == region.element_count()
        };
        let mut suspect = Some(region.clone()).filter(|region| !covered(region))?;
        // Cut at the edge of a tile, and keep a side that is not covered, until no tile is left in it.
        loop {
            let touching = self.within(&suspect);
            let Some((tile, _)) = touching.get(touching.len() / 2) else {
                return Some(suspect);
            };
            let inner_edge = |(dim, (tile, range)): (usize, (&Range<u64>, &Range<u64>))| {
                [tile.start, tile.end]
                    .into_iter()
                    .find(|&edge| range.start < edge && edge < range.end)
                    .map(|edge| (dim, edge))
            };
            let Some((dim, edge)) = tile
                .iter()
                .zip(suspect.iter())
                .enumerate()
                .find_map(inner_edge)
            else {
                return Some(suspect);
            };
            let before = suspect.with(dim, suspect[dim].start..edge);
            suspect = if covered(&before) {
                suspect.with(dim, edge..suspect[dim].end)
            } else {
                before
            };
        }
    }
}

/// Sorts `tiles`, which start at index `first` of them all, into the order of the node that it returns.
fn build<T>(tiles: &mut [(Region, T)], first: usize, depth: usize) -> Result<Node> {
    let ndim = if tiles.len() > 1 && depth < DEPTH_LIMIT {
        tiles[0].0.len()
    } else {
        0
    };
    for dim in 0..ndim {
        tiles.sort_by_key(|(region, _)| region[dim].start);
        let mut groups: Vec<(Range<u64>, Range<usize>)> = Vec::new();
        for (index, (region, _)) in tiles.iter().enumerate() {
            match groups.last_mut() {
                Some((range, run)) if region[dim].start < range.end => {
                    range.end = range.end.max(region[dim].end);
                    run.end = index + 1;
                }
                _ => groups.push((region[dim].clone(), index..index + 1)),
            }
        }
        if groups.len() > 1 {
            let child = |(range, run): (_, Range<usize>)| {
                Ok((
                    range,
                    build(&mut tiles[run.clone()], first + run.start, depth + 1)?,
                ))
            };
            return Ok(Node::Cut {
                dim,
                groups: groups.into_iter().map(child).collect::<Result<_>>()?,
            });
        }
    }
    if tiles.len() > TANGLE_LIMIT {
        return Err(Error::limit(format!(
            "more than {TANGLE_LIMIT} pieces overlap or follow no grid"
        )));
    }
    for (index, (a, _)) in tiles.iter().enumerate() {
        if let Some((b, _)) = tiles[..index].iter().find(|(b, _)| a.overlaps(b)) {
            return Err(Error::mismatch(format!("the pieces {b} and {a} overlap")));
        }
    }
    Ok(Node::Leaf(first..first + tiles.len()))
}

/// Pieces whose files are open already: each tile's elements, and the rank that holds them.
impl Pieces for Tiles<(crate::Tensor, Option<crate::Rank>)> {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        if let Some(hole) = self.hole(region) {
            return Err(Error::incomplete(format!(
                "no piece holds the region {hole}"
            )));
        }
        let found = Tiles::within(self, region).into_iter();
        Ok(found
            .map(|(region, (data, rank))| Piece {
                region: region.clone(),
                data: data.clone(),
                rank: *rank,
            })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tiles(boxes: &[[Range<u64>; 2]]) -> Result<Tiles<usize>> {
        Tiles::new(
            boxes
                .iter()
                .enumerate()
                .map(|(index, ranges)| (Region::from(ranges.to_vec()), index))
                .collect(),
        )
    }

    #[test]
    fn a_pinwheel_has_a_hole_in_the_middle() {
        let pinwheel = tiles(&[[0..1, 0..2], [0..2, 2..3], [2..3, 1..3], [1..3, 0..1]]).unwrap();
        assert_eq!(
            pinwheel.hole(&Region::whole(&[3, 3])),
            Some(Region::from(vec![1..2, 1..2]))
        );
        assert_eq!(pinwheel.hole(&Region::from(vec![0..1, 0..3])), None);
    }

    #[test]
    fn an_overlap_that_makes_up_for_a_hole_is_refused() {
        let error = tiles(&[[0..2, 0..4], [1..3, 0..4]]).err().unwrap();
        assert_eq!(
            error.to_string(),
            "the pieces [0:2, 0:4] and [1:3, 0:4] overlap"
        );
    }
}
