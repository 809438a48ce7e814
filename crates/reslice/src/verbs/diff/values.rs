//! Compares the elements of two tensors, block by block.

use reslice_core::{DType, Tensor};
use reslice_exec::Summary;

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
    type Part = Gap;

    fn of(&self, row: usize, first: u64, blocks: &[&[u8]]) -> Gap {
        let dtype_a = self.rows[row][0].dtype();
        let dtype_b = self.rows[row][1].dtype();
        let size = dtype_a.size() as usize;
        let width = numbers_in(dtype_a);
        let is_exact = self.tolerance.is_none() && dtype_a == dtype_b;
        let chunks_a = blocks[0].chunks(CHUNK * size);
        let chunks_b = blocks[1].chunks(CHUNK * dtype_b.size() as usize);
        let mut gap = Gap::default();
        let mut numbers_a = Vec::new();
        let mut numbers_b = Vec::new();
        for (chunk, (bytes_a, bytes_b)) in chunks_a.zip(chunks_b).enumerate() {
            if dtype_a == dtype_b && bytes_a == bytes_b {
                continue;
            }
            numbers_a.clear();
            numbers_b.clear();
            dtype_a.widen(bytes_a, &mut numbers_a);
            dtype_b.widen(bytes_b, &mut numbers_b);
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
                gap = self.join(
                    gap,
                    Gap {
                        count: 1,
                        largest,
                        at,
                    },
                );
            }
        }
        gap
    }

    fn join(&self, before: Gap, after: Gap) -> Gap {
        let larger = if before.count == 0 || after.largest > before.largest {
            after
        } else {
            before
        };
        Gap {
            count: before.count + after.count,
            ..larger
        }
    }
}
