//! What LoRA and DoRA do to a weight.

use super::matrix::{CHUNK, chunks};
use super::{Input, Tile};

/// The rows and columns of the product that are made at a time. They stay in the second cache.
const ROWS: usize = 128;
const COLUMNS: usize = CHUNK / 2;

#[inline(always)]
pub(super) fn add_product(base: &Input, left: &Input, right: &Input, scale: f32, tile: &mut Tile) {
    let inner = left.columns;
    let left = left.to_vec();
    let right = right.to_vec();
    let mut product = vec![0.0; ROWS.min(tile.rows) * COLUMNS.min(tile.columns)];
    for rows in chunks(tile.rows, ROWS) {
        for columns in chunks(tile.columns, COLUMNS) {
            let width = columns.len();
            let product = &mut product[..rows.len() * width];
            let left = &left[rows.start * inner..rows.end * inner];
            let right = &right[columns.start..];
            // SAFETY: `left` has `rows.len()` rows of `inner`. `right` has `inner` rows that lie `tile.columns` apart,
            // each with at least `width` elements from here on. `product` has `rows.len()` rows of `width`.
            unsafe {
                matrixmultiply::sgemm(
                    rows.len(),
                    inner,
                    width,
                    1.0,
                    left.as_ptr(),
                    inner as isize,
                    1,
                    right.as_ptr(),
                    tile.columns as isize,
                    1,
                    0.0,
                    product.as_mut_ptr(),
                    width as isize,
                    1,
                );
            }
            for (row, numbers) in rows.clone().zip(product.chunks_exact_mut(width)) {
                let first = row * tile.columns + columns.start;
                base.fold_into(first, numbers, |update, weight| {
                    *update = weight + scale * *update
                });
                tile.write(first, numbers);
            }
        }
    }
}

#[inline(always)]
pub(super) fn set_row_norms(values: &Input, norms: &Input, tile: &mut Tile) {
    let mut numbers = vec![0.0; tile.columns];
    for (row, wanted) in norms.to_vec().into_iter().enumerate() {
        values.read(row * tile.columns, &mut numbers);
        let found = norm(&numbers);
        // A row of zeros has no direction, and stays as it is.
        let factor = if found == 0.0 {
            0.0
        } else {
            f64::from(wanted) / found
        };
        for number in &mut numbers {
            *number = (f64::from(*number) * factor) as f32;
        }
        tile.write(row * tile.columns, &numbers);
    }
}

#[inline(always)]
fn norm(numbers: &[f32]) -> f64 {
    // Several sums side by side, since the compiler may not reorder one.
    let mut sums = [0.0; 16];
    for numbers in numbers.chunks(sums.len()) {
        for (sum, &number) in sums.iter_mut().zip(numbers) {
            *sum += f64::from(number) * f64::from(number);
        }
    }
    sums.iter().sum::<f64>().sqrt()
}
