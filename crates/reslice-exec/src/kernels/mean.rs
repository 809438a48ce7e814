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
    let has_negative_share = shares.iter().any(|share| *share < 0.0);
    let mut sums = [0.0; CHUNK];
    let mut means = [0.0; CHUNK];
    for chunk in chunks(tile.element_count(), CHUNK) {
        let sums = &mut sums[..chunk.len()];
        let means = &mut means[..chunk.len()];
        // A sum that starts from its first term, and not from 0, keeps -0.0.
        let share = shares[0];
        inputs[0].fold_into(chunk.start, sums, |sum, x| *sum = share * f64::from(x));
        for (input, &share) in inputs.iter().zip(&shares).skip(1) {
            input.fold_into(chunk.start, sums, |sum, x| *sum += share * f64::from(x));
        }
        for (mean, sum) in means.iter_mut().zip(sums) {
            *mean = *sum as f32;
        }
        if has_negative_share {
            restore_common_bits(inputs, chunk.start, means);
        }
        tile.write(chunk.start, means);
    }
}

/// Where all inputs agree, positive shares give that very number. Negative ones turn an infinity into NaN.
#[inline(always)]
fn restore_common_bits(inputs: &[Input], first: usize, means: &mut [f32]) {
    // For each element, the bits that every input has set, and those that any has.
    let mut bits = [[u32::MAX, 0]; CHUNK];
    for input in inputs {
        input.fold_into(first, &mut bits[..means.len()], |[every, any], x| {
            *every &= x.to_bits();
            *any |= x.to_bits();
        });
    }
    for (mean, [every, any]) in means.iter_mut().zip(&bits) {
        if every == any {
            *mean = f32::from_bits(*every);
        }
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
