//! DTensor placements on a device mesh.
//!
//! ```
//! use reslice_core::Region;
//! use reslice_layout::placement::{MeshAxis, Placement, local_shard};
//!
//! // 13 rows on 3 ranks are 5, 5 and 3.
//! let last = MeshAxis { placement: Placement::Shard { dim: 0 }, size: 3, coordinate: 2 };
//! let shard = local_shard(&[13, 4], &[last])?;
//! assert_eq!(shard.shape, [3, 4]);
//! assert_eq!(shard.blocks[0].whole, Region::from(vec![10..13, 0..4]));
//! # Ok::<(), reslice_core::Error>(())
//! ```

use std::ops::Range;

use reslice_core::{Error, Region, Result};

/// The most separate blocks in one rank's shard. A packed projection has two or three.
const BLOCK_LIMIT: u64 = 1 << 14;

/// What one axis of a mesh does to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Every rank along the axis holds the same elements.
    Replicate,
    /// Each rank holds its [`part`] of a dimension.
    Shard {
        /// The dimension that is cut.
        dim: usize,
    },
    /// A dimension is first cut in sections, and each rank holds its [`part`] of every section.
    ///
    /// Of 12 rows in 2 sections, the second of 3 ranks holds rows 2, 3, 8 and 9. FSDP2 puts this before the `Shard`
    /// of tensor parallelism, which then picks one section.
    StridedShard {
        /// The dimension that is cut.
        dim: usize,
        /// The number of sections.
        split_factor: u64,
    },
}

/// One axis of a mesh, as one rank sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MeshAxis {
    /// What it does to the tensor.
    pub placement: Placement,
    /// How many ranks lie along it.
    pub size: u64,
    /// Which of them this rank is.
    pub coordinate: u64,
}

/// What one rank holds of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LocalShard {
    /// The shape of its local tensor.
    pub shape: Vec<u64>,
    /// The boxes that make it up; none if it has no elements.
    pub blocks: Vec<Block>,
}

/// A box that lies in one piece both in the whole tensor and in a rank's local tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// Where it lies in the whole tensor.
    pub whole: Region,
    /// Where it lies in the local tensor.
    pub local: Region,
}

/// Part `index` of `count` parts of `len` items, as `torch.chunk` cuts them.
///
/// Parts are as long as the longest must be, so late ones are short or empty: 5 items in 4 parts are 2, 2, 1 and 0.
pub fn part(len: u64, count: u64, index: u64) -> Range<u64> {
    let full = len.div_ceil(count.max(1));
    let start = full.saturating_mul(index).min(len);
    start..start.saturating_add(full).min(len)
}

/// What a rank holds of a tensor of this shape. The axes of its mesh apply from left to right.
pub fn local_shard(shape: &[u64], mesh: &[MeshAxis]) -> Result<LocalShard> {
    let mut held: Vec<Runs> = shape.iter().map(|&len| Runs(vec![0..len])).collect();
    for &MeshAxis {
        placement,
        size,
        coordinate,
    } in mesh
    {
        if coordinate >= size {
            return Err(Error::mismatch(format!(
                "the coordinate {coordinate} lies outside a mesh axis of {size}"
            )));
        }
        let (dim, sections) = match placement {
            Placement::Replicate => continue,
            Placement::Shard { dim } => (dim, 1),
            Placement::StridedShard { dim, split_factor } => (dim, split_factor),
        };
        let Some(runs) = held.get_mut(dim).filter(|_| sections > 0) else {
            return Err(Error::mismatch(format!(
                "{placement:?} does not apply to the shape {shape:?}"
            )));
        };
        check_block_count(sections.saturating_add(runs.0.len() as u64))?;
        let len = runs.len();
        *runs = runs.select((0..sections).map(|section| {
            let section = part(len, sections, section);
            let own = part(section.end - section.start, size, coordinate);
            section.start + own.start..section.start + own.end
        }));
    }
    Ok(LocalShard {
        shape: held.iter().map(Runs::len).collect(),
        blocks: blocks(&held)?,
    })
}

/// Ascending indices along one dimension, as runs.
struct Runs(Vec<Range<u64>>);

impl Runs {
    fn len(&self) -> u64 {
        self.0.iter().map(|run| run.end - run.start).sum()
    }

    /// Each run, and the places in the list of indices that it takes.
    fn placed(&self) -> impl Iterator<Item = (Range<u64>, Range<u64>)> {
        self.0
            .iter()
            .filter(|run| !run.is_empty())
            .scan(0, |end, run| {
                let start = *end;
                *end += run.end - run.start;
                Some((run.clone(), start..*end))
            })
    }

    /// The indices at these ascending places in the list.
    fn select(&self, wanted: impl Iterator<Item = Range<u64>>) -> Self {
        let mut selected: Vec<Range<u64>> = Vec::new();
        let mut runs = self.placed().peekable();
        for mut wanted in wanted {
            while let Some((run, places)) = runs.peek().filter(|_| !wanted.is_empty()) {
                if places.end <= wanted.start {
                    runs.next();
                    continue;
                }
                let until = wanted.end.min(places.end);
                let found =
                    run.start + (wanted.start - places.start)..run.start + (until - places.start);
                match selected.last_mut() {
                    Some(last) if last.end == found.start => last.end = found.end,
                    _ => selected.push(found),
                }
                wanted.start = until;
            }
        }
        Self(selected)
    }
}

/// Every choice of one run in each dimension.
fn blocks(held: &[Runs]) -> Result<Vec<Block>> {
    let extended = |region: &Region, range| region.iter().cloned().chain([range]).collect();
    let mut blocks = vec![Block {
        whole: Region::whole(&[]),
        local: Region::whole(&[]),
    }];
    for runs in held {
        check_block_count(blocks.len() as u64 * runs.0.len() as u64)?;
        let choices = blocks
            .iter()
            .flat_map(|block| runs.placed().map(move |run| (block, run)));
        blocks = choices
            .map(|(block, (whole, local))| Block {
                whole: extended(&block.whole, whole),
                local: extended(&block.local, local),
            })
            .collect();
    }
    Ok(blocks)
}

fn check_block_count(count: u64) -> Result<()> {
    if count > BLOCK_LIMIT {
        return Err(Error::limit(format!(
            "one rank's shard would lie in more than {BLOCK_LIMIT} blocks"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(len: u64, mesh: &[(Placement, u64, u64)]) -> Result<Vec<u64>> {
        let axis = |&(placement, size, coordinate)| MeshAxis {
            placement,
            size,
            coordinate,
        };
        let shard = local_shard(&[len], &mesh.iter().map(axis).collect::<Vec<_>>())?;
        let mut rows = Vec::new();
        for block in shard.blocks {
            assert_eq!(block.local[0].start, rows.len() as u64);
            rows.extend(block.whole[0].clone());
        }
        assert_eq!(shard.shape, [rows.len() as u64]);
        Ok(rows)
    }

    const SHARD: Placement = Placement::Shard { dim: 0 };

    fn strided(split_factor: u64) -> Placement {
        Placement::StridedShard {
            dim: 0,
            split_factor,
        }
    }

    #[test]
    fn late_parts_are_short_or_empty() {
        assert_eq!(
            [0, 1, 2, 3].map(|index| part(5, 4, index)),
            [0..2, 2..4, 4..5, 5..5]
        );
    }

    #[test]
    fn a_lone_strided_shard_holds_a_run_of_each_section() {
        assert_eq!(rows(12, &[(strided(2), 3, 1)]).unwrap(), [2, 3, 8, 9]);
    }

    #[test]
    fn fsdp_cuts_what_tensor_parallelism_left() {
        let held = |dp, tp| rows(8, &[(strided(2), 2, dp), (SHARD, 2, tp)]).unwrap();
        assert_eq!(
            [held(0, 0), held(1, 0), held(0, 1), held(1, 1)],
            [[0, 1], [2, 3], [4, 5], [6, 7]]
        );
    }

    #[test]
    fn impossible_meshes_are_refused() {
        assert!(rows(4, &[(SHARD, 2, 2)]).is_err());
        assert!(rows(4, &[(Placement::Shard { dim: 1 }, 2, 0)]).is_err());
        assert!(rows(4, &[(strided(0), 2, 0)]).is_err());
        assert!(matches!(
            rows(u64::MAX, &[(strided(u64::MAX), 2, 0)]),
            Err(Error::Limit(_))
        ));
    }

    #[test]
    fn runs_agree_with_lists_of_indices() {
        fn chunk(list: &[u64], count: u64, index: u64) -> &[u64] {
            list.chunks(list.len().div_ceil(count as usize).max(1))
                .nth(index as usize)
                .unwrap_or_default()
        }
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let len = random.u64(0..60);
            let mut mesh = Vec::new();
            let mut list = (0..len).collect::<Vec<_>>();
            for _ in 0..random.u8(0..4) {
                let sections = random.u64(1..5);
                let size = random.u64(1..5);
                let coordinate = random.u64(0..size);
                mesh.push((
                    if sections == 1 {
                        SHARD
                    } else {
                        strided(sections)
                    },
                    size,
                    coordinate,
                ));
                list = (0..sections)
                    .flat_map(|j| chunk(chunk(&list, sections, j), size, coordinate))
                    .copied()
                    .collect();
            }
            assert_eq!(rows(len, &mesh).unwrap(), list, "{len} rows on {mesh:?}");
        }
    }
}
