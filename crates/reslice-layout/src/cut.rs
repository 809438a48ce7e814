//! Even cuts over tensor-parallel ranks.

use reslice_core::{Complaint, Error, Rank, Region, Result, Tensor};

/// How the ranks of a tensor-parallel group share one tensor: each holds one of several equal blocks.
///
/// ```
/// use reslice_core::{Complaint, DType, Tensor};
/// use reslice_layout::cut::Cut;
///
/// let cut = Cut::along(1, 4);
/// let piece = cut.piece(&Tensor::zeros(DType::F32, vec![3, 8])?, 2)?;
/// assert_eq!(piece.shape(), [3, 2]);
/// assert_eq!(cut.join(&vec![piece; 4], || "copies differ".into())?.shape(), [3, 8]);
/// # Ok::<(), reslice_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
    /// A rank is a row-major index in this grid.
    grid: Vec<Rank>,
    /// The dimensions that are cut, ascending, each with its grid axes, slowest first.
    dims: Vec<(usize, Vec<usize>)>,
    /// The ratio of the tensors that are fused along the only dimension that is cut.
    parts: Vec<u64>,
    /// The only ranks that are read, ascending.
    trusted: Option<Vec<Rank>>,
}

impl Cut {
    /// Every rank holds the whole tensor.
    pub fn whole(ranks: Rank) -> Self {
        Self {
            grid: vec![ranks.max(1)],
            dims: Vec::new(),
            parts: Vec::new(),
            trusted: None,
        }
    }

    /// Equal blocks along `dim`, in rank order.
    pub fn along(dim: usize, ranks: Rank) -> Self {
        Self {
            dims: vec![(dim, vec![0])],
            ..Self::whole(ranks)
        }
    }

    /// Tensors that are fused along `dim` in the ratio `parts`, each cut on its own.
    ///
    /// With parts `[2, 1]` and two ranks, of the rows `a0 a1 a2 a3 b0 b1` rank 0 holds `a0 a1 b0`.
    pub fn fused(dim: usize, parts: &[u64], ranks: Rank) -> Self {
        Self {
            parts: if parts.len() > 1 {
                lowest_terms(parts)
            } else {
                Vec::new()
            },
            ..Self::along(dim, ranks)
        }
    }

    /// `axes` lists, for each dimension, the axes of `grid` that cut it, slowest first.
    ///
    /// With the axes `[[1, 0]]` on the grid `[2, 2]`, rank `(i, j)` holds block `2j + i` of 4.
    pub fn on_grid(grid: &[Rank], axes: &[Vec<usize>]) -> Result<Self> {
        if grid
            .iter()
            .try_fold(1, |ranks: Rank, &len| ranks.checked_mul(len))
            .is_none_or(|ranks| ranks == 0)
        {
            return Err(Error::invalid(format!("{grid:?} is no grid of ranks")));
        }
        let mut used = vec![false; grid.len()];
        for &axis in axes.iter().flatten() {
            match used.get_mut(axis) {
                None => {
                    return Err(Error::invalid(format!(
                        "the grid {grid:?} has no axis {axis}"
                    )));
                }
                Some(true) => {
                    return Err(Error::invalid(format!(
                        "the grid's axis {axis} is used twice"
                    )));
                }
                Some(used) => *used = true,
            }
        }
        let dims = axes
            .iter()
            .cloned()
            .enumerate()
            .filter(|(_, axes)| !axes.is_empty())
            .collect();
        Ok(Self {
            grid: grid.to_vec(),
            dims,
            parts: Vec::new(),
            trusted: None,
        })
    }

    /// The same cut, of which [`join`](Self::join) reads only `ranks`.
    pub fn reading_only(self, ranks: &[Rank]) -> Result<Self> {
        if let Some(rank) = ranks.iter().find(|&&rank| rank >= self.rank_count()) {
            let count = self.rank_count();
            return Err(Error::invalid(format!(
                "`ranks` lists {rank}, but there are {count} tensor-parallel ranks"
            )));
        }
        let mut trusted = ranks.to_vec();
        trusted.sort_unstable();
        trusted.dedup();
        Ok(Self {
            trusted: Some(trusted),
            ..self
        })
    }

    /// The number of ranks.
    pub fn rank_count(&self) -> Rank {
        self.grid.iter().product()
    }

    /// The lengths of the grid of ranks. It has one axis unless the cut is [`on_grid`](Self::on_grid).
    pub fn grid(&self) -> &[Rank] {
        &self.grid
    }

    /// The dimensions that are cut, ascending, each with the grid axes that cut it, slowest first.
    pub fn dims(&self) -> &[(usize, Vec<usize>)] {
        &self.dims
    }

    /// The ratio of a [`fused`](Self::fused) cut. Empty for others.
    pub fn parts(&self) -> &[u64] {
        &self.parts
    }

    /// The lowest rank that holds each block, ascending: enough to cover the tensor.
    pub fn first_holders(&self) -> Vec<Rank> {
        let mut ranks: Vec<Rank> = self
            .holders()
            .iter()
            .filter_map(|ranks| ranks.first().copied())
            .collect();
        ranks.sort_unstable();
        ranks
    }

    /// What `rank` holds of `whole`.
    pub fn piece(&self, whole: &Tensor, rank: Rank) -> Result<Tensor> {
        match self.fused_dim() {
            Some(dim) => {
                let parts = self.parts_of(whole, dim)?;
                Tensor::concat(
                    parts
                        .iter()
                        .map(|part| self.block(part, rank))
                        .collect::<Result<_>>()?,
                    dim,
                )
            }
            None => self.block(whole, rank),
        }
    }

    /// The whole tensor, from each rank's piece. Where ranks hold copies, reading it fails with `complaint` if
    /// they differ.
    pub fn join(&self, pieces: &[Tensor], complaint: impl Fn() -> Complaint) -> Result<Tensor> {
        if pieces.len() != self.rank_count() as usize {
            return Err(Error::mismatch(format!(
                "{} pieces for {} ranks",
                pieces.len(),
                self.rank_count()
            )));
        }
        let mut blocks = Vec::new();
        for ranks in self.holders() {
            let is_read = |rank: &&Rank| {
                self.trusted
                    .as_ref()
                    .is_none_or(|only| only.binary_search(rank).is_ok())
            };
            let copies: Vec<_> = ranks
                .iter()
                .filter(is_read)
                .map(|&rank| pieces[rank as usize].clone())
                .collect();
            blocks.push(match copies.as_slice() {
                [] => {
                    return Err(Error::invalid(format!(
                        "`ranks` leaves a block out: add one of {ranks:?}"
                    )));
                }
                [only] => only.clone(),
                _ => Tensor::matching(copies, complaint())?,
            });
        }
        if let Some([a, b]) = blocks.array_windows().find(|[a, b]| a.shape() != b.shape()) {
            return Err(Error::mismatch(format!(
                "one rank holds {a} and another {b}, but a cut has equal blocks"
            )));
        }
        if let Some(dim) = self.fused_dim() {
            let parts = blocks
                .iter()
                .map(|block| self.parts_of(block, dim))
                .collect::<Result<Vec<_>>>()?;
            let in_order =
                (0..self.parts.len()).flat_map(|part| parts.iter().map(move |of| of[part].clone()));
            return Tensor::concat(in_order.collect(), dim);
        }
        for (dim, axes) in self.dims.iter().rev() {
            let rows = blocks.chunks(self.block_count(axes) as usize);
            blocks = rows
                .map(|row| Tensor::concat(row.to_vec(), *dim))
                .collect::<Result<_>>()?;
        }
        blocks
            .pop()
            .ok_or_else(|| Error::incomplete("no rank holds a piece"))
    }

    fn fused_dim(&self) -> Option<usize> {
        self.dims
            .first()
            .map(|(dim, _)| *dim)
            .filter(|_| self.parts.len() > 1)
    }

    fn parts_of(&self, tensor: &Tensor, dim: usize) -> Result<Vec<Tensor>> {
        split_by_ratio(tensor, dim, &self.parts)
            .map_err(|error| error.within(format!("tp {}", self.rank_count())))
    }

    fn block(&self, whole: &Tensor, rank: Rank) -> Result<Tensor> {
        let mut region = Region::whole(whole.shape());
        for (dim, axes) in &self.dims {
            let len = whole.len_of(*dim)?;
            let count = u64::from(self.block_count(axes));
            if len % count != 0 {
                return Err(Error::mismatch(format!(
                    "a length of {len} in dimension {dim} cannot be cut into {count} equal blocks for tp {}",
                    self.rank_count()
                )));
            }
            let start = u64::from(self.block_index(axes, rank)) * (len / count);
            region = region.with(*dim, start..start + len / count);
        }
        whole.slice(&region)
    }

    /// The ranks that hold each block, with the blocks in row-major order.
    fn holders(&self) -> Vec<Vec<Rank>> {
        let axes: Vec<usize> = self
            .dims
            .iter()
            .flat_map(|(_, axes)| axes.iter().copied())
            .collect();
        let mut holders = vec![Vec::new(); self.block_count(&axes) as usize];
        for rank in 0..self.rank_count() {
            holders[self.block_index(&axes, rank) as usize].push(rank);
        }
        holders
    }

    fn block_count(&self, axes: &[usize]) -> Rank {
        axes.iter().map(|&axis| self.grid[axis]).product()
    }

    fn block_index(&self, axes: &[usize], rank: Rank) -> Rank {
        let coordinate =
            |axis: usize| rank / self.grid[axis + 1..].iter().product::<Rank>() % self.grid[axis];
        axes.iter()
            .fold(0, |index, &axis| index * self.grid[axis] + coordinate(axis))
    }
}

/// `tensor` cut along `dim` into lengths that have this ratio. `[16, 8]` means the same as `[2, 1]`.
pub fn split_by_ratio(tensor: &Tensor, dim: usize, ratio: &[u64]) -> Result<Vec<Tensor>> {
    let len = tensor.len_of(dim)?;
    let terms = lowest_terms(ratio);
    let total = terms
        .iter()
        .try_fold(0u64, |total, &term| total.checked_add(term));
    let Some(total) = total.filter(|&total| total > 0 && len % total == 0) else {
        return Err(Error::mismatch(format!(
            "a length of {len} in dimension {dim} does not divide in the ratio {ratio:?}"
        )));
    };
    let mut end = 0;
    let next = |term: &u64| {
        let start = end;
        end += term * (len / total);
        tensor.narrow(dim, start..end)
    };
    terms.iter().map(next).collect()
}

fn lowest_terms(ratio: &[u64]) -> Vec<u64> {
    fn gcd(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let divisor = ratio.iter().copied().fold(0, gcd).max(1);
    ratio.iter().map(|term| term / divisor).collect()
}
