//! Fusing, unfusing, stacking and unstacking single tensors.

use reslice_core::{Error, Result, Tensor};
use reslice_layout::cut::split_by_ratio;

/// The most tensors that one may be unstacked into.
const STACK_LIMIT: u64 = 1 << 16;

/// Cuts `fused` along `dim` in the ratio `sizes`, within each of `groups` equal groups.
///
/// With sizes `[2, 1]` and 2 groups, the rows `0 1 2 3 4 5` become `0 1 3 4` and `2 5`.
pub fn unfuse(fused: &Tensor, dim: usize, sizes: &[u64], groups: u64) -> Result<Vec<Tensor>> {
    if groups == 1 {
        return split_by_ratio(fused, dim, sizes);
    }
    let parts = split_by_ratio(&grouped(fused, dim, groups)?, dim + 1, sizes).map_err(|_| {
        Error::mismatch(format!(
            "dimension {dim} of {fused} does not divide into {groups} groups of the ratio {sizes:?}"
        ))
    })?;
    parts.iter().map(|part| ungrouped(part, dim)).collect()
}

/// The reverse of [`unfuse`]: the first group of each part, then the second of each, and so on.
pub fn fuse(parts: &[Tensor], dim: usize, groups: u64) -> Result<Tensor> {
    let end_to_end = Tensor::concat(parts.to_vec(), dim)?;
    if groups == 1 {
        return Ok(end_to_end);
    }
    let parts = parts
        .iter()
        .map(|part| grouped(part, dim, groups))
        .collect::<Result<_>>()?;
    ungrouped(&Tensor::concat(parts, dim + 1)?, dim)
}

/// One tensor for each index along `dim`, without that dimension.
pub fn unstack(stacked: &Tensor, dim: usize) -> Result<Vec<Tensor>> {
    let count = stacked.len_of(dim)?;
    if count > STACK_LIMIT {
        return Err(Error::limit(format!(
            "{stacked} would unstack into more than {STACK_LIMIT} tensors"
        )));
    }
    let mut shape = stacked.shape().to_vec();
    shape.remove(dim);
    (0..count)
        .map(|index| {
            stacked
                .narrow(dim, index..index + 1)?
                .reshape(shape.clone())
        })
        .collect()
}

/// The reverse of [`unstack`] along dimension 0.
pub fn stack(parts: &[Tensor]) -> Result<Tensor> {
    let lifted = |part: &Tensor| part.reshape([&[1], part.shape()].concat());
    Tensor::concat(parts.iter().map(lifted).collect::<Result<_>>()?, 0)
}

/// Dimension `dim` as two: the group, and the place within it.
fn grouped(tensor: &Tensor, dim: usize, groups: u64) -> Result<Tensor> {
    let len = tensor.len_of(dim)?;
    if len.checked_rem(groups) != Some(0) {
        return Err(Error::mismatch(format!(
            "dimension {dim} of {tensor} does not divide into {groups} groups"
        )));
    }
    let mut shape = tensor.shape().to_vec();
    shape.splice(dim..=dim, [groups, len / groups]);
    tensor.reshape(shape)
}

fn ungrouped(tensor: &Tensor, dim: usize) -> Result<Tensor> {
    let mut shape = tensor.shape().to_vec();
    shape[dim] *= shape[dim + 1];
    shape.remove(dim + 1);
    tensor.reshape(shape)
}
