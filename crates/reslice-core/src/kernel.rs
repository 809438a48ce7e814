//! Arithmetic: the operator whose elements come from several inputs.
//!
//! Every kernel makes a matrix from matrices, a tile at a time. It computes in fp32 or wider, and rounds once: a
//! [cast](Tensor::cast) of its result only changes the dtype that it rounds to, and a kernel that takes the result of
//! another gets it unrounded.

use std::ops::Range;
use std::sync::Arc;

use crate::{DType, Error, Op, Region, Result, Tensor};

/// How many values of a row share one scale in MXFP4 and in Q8_0.
pub const GROUP_LEN: u64 = 32;

/// How a matrix is computed. Each variant names its inputs in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// The weighted mean of any number of inputs.
    Mean {
        /// One for each input. Their sum is positive.
        weights: Arc<[f64]>,
    },
    /// `base + scale * left x right`.
    LowRank {
        /// The factor of the product.
        scale: f32,
    },
    /// Each row of `values`, stretched to the length that the column `norms` gives it.
    RowNorms,
    /// Each of `values`, times the one of `scales` that belongs to its block.
    BlockScaled {
        /// The rows and columns of a block. The last blocks may be short.
        block: [u64; 2],
    },
    /// `values` in e4m3, each block stretched so that its largest magnitude is 448.
    ToFp8 {
        /// The rows and columns of a block.
        block: [u64; 2],
    },
    /// For each block of `values`, the factor that undoes the stretching of [`ToFp8`](Self::ToFp8).
    Fp8Scales {
        /// The rows and columns of a block.
        block: [u64; 2],
    },
    /// The 4-bit floats in `packed`, low nibble first, times the power of two in `scales` for each group.
    FromMxfp4,
    /// The groups of `values` as elements of [`DType::Q8_0`].
    ToQ8_0,
    /// The values that `groups` stand for.
    FromQ8_0,
}

impl Kernel {
    /// The rows and columns of the result that can only be computed together, if it has `columns` columns.
    pub fn grain(&self, columns: u64) -> [u64; 2] {
        match self {
            Self::RowNorms => [1, columns],
            Self::ToFp8 { block } => *block,
            Self::FromMxfp4 | Self::FromQ8_0 => [1, GROUP_LEN],
            _ => [1, 1],
        }
    }

    /// What `tile` of the result needs of input number `input`, which has this shape. The tile cuts no grain.
    pub fn needs(&self, tile: &Region, input: usize, shape: &[u64]) -> Region {
        let rows = tile[0].clone();
        let columns = tile[1].clone();
        let coarser = |range: Range<u64>, by: u64| range.start / by..range.end.div_ceil(by);
        let finer =
            |range: Range<u64>, by: u64, len: u64| range.start * by..len.min(range.end * by);
        let ranges = match (self, input) {
            (Self::LowRank { .. } | Self::RowNorms, 1) => [rows, 0..shape[1]],
            (Self::LowRank { .. }, 2) => [0..shape[0], columns],
            (Self::BlockScaled { block }, 1) => {
                [coarser(rows, block[0]), coarser(columns, block[1])]
            }
            (Self::Fp8Scales { block }, _) => [
                finer(rows, block[0], shape[0]),
                finer(columns, block[1], shape[1]),
            ],
            (Self::FromMxfp4, 0) => [rows, coarser(columns, 2)],
            (Self::FromMxfp4 | Self::FromQ8_0, _) => [rows, coarser(columns, GROUP_LEN)],
            (Self::ToQ8_0, _) => [rows, finer(columns, GROUP_LEN, shape[1])],
            _ => [rows, columns],
        };
        ranges.into_iter().collect()
    }
}

/// Arithmetic, none of which reads anything. `dtype` is the wide float that the result is rounded to.
impl Tensor {
    /// The mean of `inputs`, which have one shape, by `weights`, which are finite and have a positive sum.
    ///
    /// An element that has the same bits in every input keeps them.
    pub fn mean(inputs: &[Tensor], weights: &[f64], dtype: DType) -> Result<Self> {
        let total: f64 = weights.iter().sum();
        if inputs.len() != weights.len() || !total.is_finite() || total <= 0.0 {
            return Err(Error::invalid(format!(
                "{weights:?} are no weights for a mean of {} tensors",
                inputs.len()
            )));
        }
        let shape = inputs[0].shape();
        let mut matrices = Vec::new();
        let mut counted = Vec::new();
        for (input, &weight) in inputs.iter().zip(weights) {
            input.expect_shape(shape)?;
            // An input without weight has no part in the mean, even where it is infinite.
            if weight != 0.0 {
                matrices.push(input.operand()?.as_matrix()?);
                counted.push(weight);
            }
        }
        let kernel = Kernel::Mean {
            weights: counted.into(),
        };
        let matrix = matrices[0].matrix_shape()?;
        Self::computed(kernel, matrices, wide(dtype)?, matrix)?.reshape(shape.into())
    }

    /// This matrix plus `scale` times the product of `left` and `right`.
    pub fn plus_product(
        &self,
        left: &Self,
        right: &Self,
        scale: f32,
        dtype: DType,
    ) -> Result<Self> {
        let [rows, columns] = self.matrix_shape()?;
        let [inner, _] = right.matrix_shape()?;
        left.expect_shape(&[rows, inner])?;
        right.expect_shape(&[inner, columns])?;
        if inner == 0 {
            return self.cast(dtype);
        }
        let inputs = vec![self.operand()?, left.operand()?, right.operand()?];
        let kernel = Kernel::LowRank { scale };
        Self::computed(kernel, inputs, wide(dtype)?, [rows, columns])
    }

    /// This matrix with each row stretched to the Euclidean length that the vector `norms` gives it.
    pub fn with_row_norms(&self, norms: &Self, dtype: DType) -> Result<Self> {
        let [rows, columns] = self.matrix_shape()?;
        norms.expect_shape(&[rows])?;
        let inputs = vec![self.operand()?, norms.operand()?.reshape(vec![rows, 1])?];
        Self::computed(Kernel::RowNorms, inputs, wide(dtype)?, [rows, columns])
    }

    /// This matrix of floats, of 8 bits or more, with each block multiplied by its element of `scales`.
    ///
    /// A scale in `uint8` is an exponent, as in [`DType::F8E8M0`].
    pub fn scaled_by_blocks(&self, scales: &Self, block: [u64; 2], dtype: DType) -> Result<Self> {
        let shape = self.matrix_shape()?;
        let (block, blocks) = fit_blocks(shape, block)?;
        scales.expect_shape(&blocks)?;
        let values = match self.dtype().is_fp8() {
            true => self.clone(),
            false => self.operand()?,
        };
        let scales = match scales.dtype() {
            DType::U8 | DType::F8E8M0 => scales.clone(),
            _ => scales.operand()?,
        };
        let kernel = Kernel::BlockScaled { block };
        Self::computed(kernel, vec![values, scales], wide(dtype)?, shape)
    }

    /// This matrix in e4m3, and the fp32 scales with which [`scaled_by_blocks`](Self::scaled_by_blocks) gives it back.
    pub fn to_fp8(&self, block: [u64; 2]) -> Result<(Self, Self)> {
        let shape = self.matrix_shape()?;
        let (block, blocks) = fit_blocks(shape, block)?;
        let inputs = vec![self.operand()?];
        let values = Self::computed(
            Kernel::ToFp8 { block },
            inputs.clone(),
            DType::F8E4M3,
            shape,
        )?;
        let scales = Self::computed(Kernel::Fp8Scales { block }, inputs, DType::F32, blocks)?;
        Ok((values, scales))
    }

    /// The matrix that MXFP4 stands for. Both inputs are matrices of bytes: `packed` has two values in each, and
    /// `scales` an exponent for each [group](GROUP_LEN).
    pub fn from_mxfp4(packed: &Self, scales: &Self, dtype: DType) -> Result<Self> {
        let [rows, groups] = scales.matrix_shape()?;
        packed.expect_shape(&[rows, groups * GROUP_LEN / 2])?;
        if !matches!(packed.dtype(), DType::U8 | DType::F4x2)
            || !matches!(scales.dtype(), DType::U8 | DType::F8E8M0)
        {
            return Err(Error::mismatch(format!(
                "{packed} with scales of {scales} is not MXFP4"
            )));
        }
        let inputs = vec![packed.clone(), scales.clone()];
        let shape = [rows, groups * GROUP_LEN];
        Self::computed(Kernel::FromMxfp4, inputs, wide(dtype)?, shape)
    }

    /// The values in [`DType::Q8_0`]. The last dimension must hold whole [groups](GROUP_LEN), and then counts them.
    pub fn quantized_to_q8_0(&self) -> Result<Self> {
        let values = self.operand()?.as_matrix()?;
        let [rows, columns] = values.matrix_shape()?;
        if !columns.is_multiple_of(GROUP_LEN) {
            return Err(Error::mismatch(format!(
                "the rows of {self} do not divide into groups of {GROUP_LEN}"
            )));
        }
        let groups = columns / GROUP_LEN;
        Self::computed(Kernel::ToQ8_0, vec![values], DType::Q8_0, [rows, groups])?
            .reshape(with_last(self.shape(), groups))
    }

    /// The values that this tensor of [`DType::Q8_0`] stands for.
    pub fn dequantized_from_q8_0(&self, dtype: DType) -> Result<Self> {
        if self.dtype() != DType::Q8_0 {
            return Err(Error::mismatch(format!("{self} is not in Q8_0")));
        }
        let matrix = self.as_matrix()?;
        let [rows, groups] = matrix.matrix_shape()?;
        let columns = groups * GROUP_LEN;
        Self::computed(
            Kernel::FromQ8_0,
            vec![matrix],
            wide(dtype)?,
            [rows, columns],
        )?
        .reshape(with_last(self.shape(), columns))
    }

    /// How many elements in a row are best filled together, since a part of them costs as much as all.
    pub fn grain(&self) -> u64 {
        match self.op() {
            Op::Reshape(input) => input.grain(),
            Op::Compute { kernel, .. } => match kernel.grain(self.shape()[1]) {
                [1, _] => 1,
                [rows, _] => rows * self.shape()[1],
            },
            _ => 1,
        }
    }

    /// The same elements as rows of the last dimension.
    pub fn as_matrix(&self) -> Result<Self> {
        let (columns, leading) = self.shape().split_last().unwrap_or((&1, &[]));
        self.reshape(vec![leading.iter().product(), *columns])
    }

    fn computed(kernel: Kernel, inputs: Vec<Self>, dtype: DType, shape: [u64; 2]) -> Result<Self> {
        Self::new(dtype, shape.into(), Op::Compute { inputs, kernel })
    }

    /// This wide float as a kernel's input: unrounded, if it is computed itself.
    fn operand(&self) -> Result<Self> {
        match wide(self.dtype())? {
            DType::F16 | DType::BF16 if self.is_computed() => self.cast(DType::F32),
            _ => Ok(self.clone()),
        }
    }

    fn matrix_shape(&self) -> Result<[u64; 2]> {
        let shape = self.shape().try_into();
        shape.map_err(|_| Error::mismatch(format!("{self} is no matrix")))
    }

    fn expect_shape(&self, shape: &[u64]) -> Result<()> {
        if self.shape() == shape {
            return Ok(());
        }
        Err(Error::mismatch(format!(
            "it has the shape {:?} where {shape:?} is expected",
            self.shape()
        )))
    }
}

fn wide(dtype: DType) -> Result<DType> {
    if dtype.is_wide_float() {
        return Ok(dtype);
    }
    Err(Error::unsupported(format!("cannot compute with {dtype}")))
}

/// `block`, but no larger than a matrix of `shape`, and how many such blocks that has in each dimension.
fn fit_blocks(shape: [u64; 2], block: [u64; 2]) -> Result<([u64; 2], [u64; 2])> {
    if block.contains(&0) {
        return Err(Error::invalid(format!("a block of {block:?} is empty")));
    }
    let block = [0, 1].map(|dim| block[dim].min(shape[dim].max(1)));
    Ok((block, [0, 1].map(|dim| shape[dim].div_ceil(block[dim]))))
}

fn with_last(shape: &[u64], len: u64) -> Vec<u64> {
    let leading = &shape[..shape.len().saturating_sub(1)];
    [leading, &[len]].concat()
}
