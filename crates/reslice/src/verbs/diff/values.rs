//! Compares the elements of two tensors, block by block.

use reslice_core::{DType, Tensor};
use reslice_exec::{Moments, Summary};

use super::sums::Sums;
use crate::request::Tolerance;

/// Elements that are widened at a time.
const CHUNK: usize = 2048;

/// The elements that differ, and the largest difference among them.
#[derive(Clone, Copy, Default)]
pub(super) struct Gap {
    pub(super) count: u64,
    pub(super) largest: f64,
    /// The flat index of the largest.
    pub(super) at: u64,
}

impl Gap {
    fn join(self, after: Self) -> Self {
        let larger = if self.count == 0 || after.largest > self.largest {
            after
        } else {
            self
        };
        Self {
            count: self.count + after.count,
            ..larger
        }
    }
}

/// Whether the size of a difference between these means anything. Narrower floats and integers lack their scales.
pub(super) fn have_norms(a: DType, b: DType) -> bool {
    a.is_wide_float() && b.is_wide_float()
}

/// Finds the gap between the two tensors of each row.
pub(super) struct Comparison<'a> {
    pub(super) rows: &'a [Vec<Tensor>],
    pub(super) tolerance: Option<Tolerance>,
}

/// How many numbers an element holds.
pub(super) fn numbers_in(dtype: DType) -> usize {
    if dtype.is_complex() || matches!(dtype, DType::F4x2 | DType::I4x2) {
        2
    } else {
        1
    }
}

impl Comparison<'_> {
    /// How far apart two numbers are, if too far.
    fn distance(&self, a: f64, b: f64) -> Option<f64> {
        if a == b || (a.is_nan() && b.is_nan()) {
            return None;
        }
        if a.is_nan() || b.is_nan() {
            return Some(f64::INFINITY);
        }
        let distance = (a - b).abs();
        let allowed = match self.tolerance {
            Some(tolerance) if distance.is_finite() => {
                tolerance.absolute + tolerance.relative * b.abs()
            }
            _ => 0.0,
        };
        if distance > allowed {
            Some(distance)
        } else {
            None
        }
    }
}

impl Summary for Comparison<'_> {
    type Part = (Gap, Sums);

    fn of(&self, row: usize, first: u64, blocks: &[&[u8]]) -> Self::Part {
        let dtype_a = self.rows[row][0].dtype();
        let dtype_b = self.rows[row][1].dtype();
        let size = dtype_a.size() as usize;
        let width = numbers_in(dtype_a);
        let is_exact = self.tolerance.is_none() && dtype_a == dtype_b;
        let chunks_a = blocks[0].chunks(CHUNK * size);
        let chunks_b = blocks[1].chunks(CHUNK * dtype_b.size() as usize);
        let has_norms = have_norms(dtype_a, dtype_b);
        let mut gap = Gap::default();
        let mut sums = Sums::default();
        let mut numbers_a = Vec::new();
        let mut numbers_b = Vec::new();
        for (chunk, (bytes_a, bytes_b)) in chunks_a.zip(chunks_b).enumerate() {
            if dtype_a == dtype_b && bytes_a == bytes_b {
                if has_norms {
                    let squares = Moments::of(dtype_a, bytes_a).sum_of_squares;
                    sums = sums.join(Sums::of_equal(squares));
                }
                continue;
            }
            numbers_a.clear();
            numbers_b.clear();
            dtype_a.widen(bytes_a, &mut numbers_a);
            dtype_b.widen(bytes_b, &mut numbers_b);
            if has_norms {
                sums = sums.join(Sums::of(&numbers_a, &numbers_b));
            }
            for (index, (a, b)) in numbers_a
                .chunks(width)
                .zip(numbers_b.chunks(width))
                .enumerate()
            {
                let distances = a.iter().zip(b).filter_map(|(&a, &b)| self.distance(a, b));
                let bytes = index * size..(index + 1) * size;
                let largest = match distances.reduce(f64::max) {
                    Some(largest) => largest,
                    // Doubles hide the sign of a zero, and the last bits of a large integer.
                    None if is_exact && a == b && bytes_a[bytes.clone()] != bytes_b[bytes] => 0.0,
                    None => continue,
                };
                let at = first + (chunk * CHUNK + index) as u64;
                gap = gap.join(Gap {
                    count: 1,
                    largest,
                    at,
                });
            }
        }
        (gap, sums)
    }

    fn join(&self, before: Self::Part, after: Self::Part) -> Self::Part {
        (before.0.join(after.0), before.1.join(after.1))
    }
}
