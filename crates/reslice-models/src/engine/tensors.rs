//! What the steps do to a single tensor.

use reslice_core::{Error, Result, Tensor};
use reslice_plan::edit::shapes;

/// The rows `0 1 2 3 4 5` of each head become `0 3 1 4 2 5`.
pub(super) fn halves_to_pairs(tensor: &Tensor, heads: u64) -> Result<Tensor> {
    let half = half_of_head(tensor, heads)?;
    with_swapped_rows(tensor, [heads, 2, half])
}

/// The rows `0 1 2 3 4 5` of each head become `0 2 4 1 3 5`.
pub(super) fn pairs_to_halves(tensor: &Tensor, heads: u64) -> Result<Tensor> {
    let half = half_of_head(tensor, heads)?;
    with_swapped_rows(tensor, [heads, half, 2])
}

fn half_of_head(tensor: &Tensor, heads: u64) -> Result<u64> {
    let rows = tensor.len_of(0)?;
    if rows == 0 || !rows.is_multiple_of(heads.saturating_mul(2)) {
        return Err(Error::mismatch(format!(
            "it is {tensor}, not {heads} heads of an even number of rows"
        )));
    }
    Ok(rows / heads / 2)
}

/// Views the rows as three dimensions, and swaps the last two.
fn with_swapped_rows(tensor: &Tensor, [heads, outer, inner]: [u64; 3]) -> Result<Tensor> {
    let columns = tensor.element_count() / (heads * outer * inner);
    let swapped = tensor
        .reshape(vec![heads, outer, inner, columns])?
        .permute(vec![0, 2, 1, 3])?;
    swapped.reshape(tensor.shape().into())
}

/// With its last two dimensions swapped.
pub(super) fn transposed(tensor: &Tensor) -> Result<Tensor> {
    tensor.len_of(1)?;
    let mut dims: Vec<usize> = (0..tensor.ndim()).collect();
    dims.swap(tensor.ndim() - 2, tensor.ndim() - 1);
    tensor.permute(dims)
}

/// `tensor`, transposed if that gives it these last two lengths.
pub(super) fn with_last_lengths(tensor: &Tensor, rows: u64, columns: u64) -> Result<Tensor> {
    if tensor.shape().ends_with(&[rows, columns]) {
        return Ok(tensor.clone());
    }
    if !tensor.shape().ends_with(&[columns, rows]) {
        return Err(Error::mismatch(format!(
            "it is {tensor}, but by the model's config it ends in [{rows}, {columns}] or [{columns}, {rows}]"
        )));
    }
    transposed(tensor)
}

/// Parts in another ratio than `sizes` would not come back, so they are refused.
pub(super) fn fused_in_ratio(
    parts: &[Tensor],
    dim: usize,
    sizes: &[u64],
    groups: u64,
) -> Result<Tensor> {
    let whole = shapes::fuse(parts, dim, groups)?;
    let again = shapes::unfuse(&whole, dim, sizes, groups)?;
    if again
        .iter()
        .zip(parts)
        .any(|(again, part)| again.shape() != part.shape())
    {
        return Err(Error::mismatch(format!(
            "their sizes are not in the ratio {sizes:?}"
        )));
    }
    Ok(whole)
}
