//! The weighted mean, summed in fp64 in the order of the inputs.

use reslice_core::DType;

use super::matrix::{CHUNK, chunks};
use super::{Input, Tile};

#[inline(always)]
pub(super) fn mean(inputs: &[Input], weights: &[f64], tile: &mut Tile) {
    // With weights that sum to 1, no sum overflows.
    let total: f64 = weights.iter().sum();
    let shares: Vec<f64> = weights.iter().map(|weight| weight / total).collect();
    if tile.dtype == DType::F64 || inputs.iter().any(|input| input.dtype == DType::F64) {
        return mean_of_doubles(inputs, &shares, tile);
    }
    let mut firsts = [0.0; CHUNK];
    let mut numbers = [0.0; CHUNK];
    let mut sums = [0.0; CHUNK];
    // The bits in which any input differs from the first.
    let mut changes = [0; CHUNK];
    for chunk in chunks(tile.element_count(), CHUNK) {
        let len = chunk.len().min(CHUNK);
        inputs[0].read(chunk.start, &mut firsts[..len]);
        for at in 0..len {
            sums[at] = shares[0] * f64::from(firsts[at]);
            changes[at] = 0;
        }
        for (input, &share) in inputs.iter().zip(&shares).skip(1) {
            input.read(chunk.start, &mut numbers[..len]);
            for at in 0..len {
                sums[at] += share * f64::from(numbers[at]);
                changes[at] |= numbers[at].to_bits() ^ firsts[at].to_bits();
            }
        }
        for at in 0..len {
            let mean = sums[at] as f32;
            numbers[at] = if changes[at] == 0 { firsts[at] } else { mean };
        }
        tile.write(chunk.start, &numbers[..len]);
    }
}

/// The same for tensors in fp64, which are rare and small.
fn mean_of_doubles(inputs: &[Input], shares: &[f64], tile: &mut Tile) {
    for chunk in chunks(tile.element_count(), CHUNK) {
        let mut all = Vec::new();
        for input in inputs {
            input.dtype.widen(input.bytes_of(chunk.clone()), &mut all);
        }
        for (at, element) in chunk.clone().enumerate() {
            let numbers = all[at..].iter().step_by(chunk.len());
            let first = all[at];
            let mean = match numbers.clone().all(|x| x.to_bits() == first.to_bits()) {
                true => first,
                false => numbers.zip(shares).map(|(x, share)| share * x).sum(),
            };
            match tile.dtype {
                DType::F64 => tile.bytes[8 * element..][..8].copy_from_slice(&mean.to_le_bytes()),
                _ => tile.write(element, &[mean as f32]),
            }
        }
    }
}
