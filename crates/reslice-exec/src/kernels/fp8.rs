//! Block FP8: e4m3 values, and a scale for each block.
//!
//! Quantizing follows `Fp8Quantize` in transformers 5.27 (`integrations/finegrained_fp8.py`) to the bit.

use super::matrix::chunks;
use super::{Input, Tile};

/// The largest e4m3 number.
const LARGEST: f32 = 448.0;
/// The least normal one.
const LEAST_NORMAL: f32 = 1.0 / 64.0;
/// The difference between the exponent biases of fp32 and e4m3, at its place in an fp32.
const REBIAS: u32 = (127 - 7) << 23;
const MAGNITUDE: u32 = 0x7FFF_FFFF;
const NAN: u32 = 0x7F;

#[inline(always)]
pub(super) fn from_e4m3(byte: u8) -> f32 {
    let magnitude = u32::from(byte & 0x7F);
    let normal = (magnitude << 20) + REBIAS;
    let subnormal = (magnitude as i32 as f32 * (LEAST_NORMAL / 8.0)).to_bits();
    let finite = if magnitude < 8 { subnormal } else { normal };
    let bits = if magnitude == NAN {
        f32::NAN.to_bits()
    } else {
        finite
    };
    f32::from_bits(bits | u32::from(byte & 0x80) << 24)
}

/// To nearest, ties to even. What lies beyond the largest number becomes that.
#[inline(always)]
fn to_e4m3(number: f32) -> u8 {
    // Next to this number, fp32 has the spacing of e4m3's subnormals, so the sum rounds to one.
    const SHIFT: f32 = 16384.0;
    let bits = number.to_bits() & MAGNITUDE;
    let held = bits.min(LARGEST.to_bits());
    let subnormal = (f32::from_bits(held) + SHIFT).to_bits() - SHIFT.to_bits();
    let normal = (held + 0x7_FFFF + (held >> 20 & 1)).wrapping_sub(REBIAS) >> 20;
    let finite = if held < LEAST_NORMAL.to_bits() {
        subnormal
    } else {
        normal
    };
    let is_nan = bits > f32::INFINITY.to_bits();
    let magnitude = if is_nan { NAN } else { finite };
    (magnitude | number.to_bits() >> 24 & 0x80) as u8
}

/// The bits of the largest magnitude. They order as the numbers do, and a NaN is the largest.
#[inline(always)]
pub(super) fn largest_magnitude(numbers: &[f32]) -> u32 {
    let mut largest = 0;
    for number in numbers {
        largest = largest.max(number.to_bits() & MAGNITUDE);
    }
    largest
}

#[inline(always)]
pub(super) fn scale_blocks(values: &Input, scales: &Input, block: [u64; 2], tile: &mut Tile) {
    let [height, width] = block.map(|len| len as usize);
    let [top, left] = tile.corner;
    // The tile may start within a block.
    let first_width = (width - left % width).min(tile.columns);
    let all_scales = scales.to_vec();
    let mut numbers = vec![0.0; tile.columns];
    for row in 0..tile.rows {
        let block_row = (top + row) / height - top / height;
        let row_scales = &all_scales[block_row * scales.columns..];
        values.read(row * tile.columns, &mut numbers);
        let (first, rest) = numbers.split_at_mut(first_width);
        for number in first {
            *number *= row_scales[0];
        }
        for (numbers, scale) in rest.chunks_mut(width).zip(&row_scales[1..]) {
            for number in numbers {
                *number *= scale;
            }
        }
        tile.write(row * tile.columns, &numbers);
    }
}

#[inline(always)]
pub(super) fn quantize(values: &Input, block: [u64; 2], tile: &mut Tile) {
    let [height, width] = block.map(|len| len as usize);
    let mut numbers = vec![0.0; values.columns];
    for rows in chunks(values.rows, height) {
        let factors = factors(values, rows.clone(), width, &mut numbers);
        for row in rows {
            values.read(row * values.columns, &mut numbers);
            let out = &mut tile.bytes[row * values.columns..][..values.columns];
            let blocks = out.chunks_mut(width).zip(numbers.chunks(width));
            for ((out, numbers), factor) in blocks.zip(&factors) {
                for (byte, number) in out.iter_mut().zip(numbers) {
                    *byte = to_e4m3(number * factor);
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn scales(values: &Input, block: [u64; 2], tile: &mut Tile) {
    let [height, width] = block.map(|len| len as usize);
    let mut numbers = vec![0.0; values.columns];
    for (block_row, rows) in chunks(values.rows, height).enumerate() {
        let factors = factors(values, rows, width, &mut numbers);
        let scales: Vec<f32> = factors.into_iter().map(f32::recip).collect();
        tile.write(block_row * tile.columns, &scales);
    }
}

/// What each block of `rows` is multiplied by. `numbers` is room for a row.
#[inline(always)]
fn factors(
    values: &Input,
    rows: std::ops::Range<usize>,
    width: usize,
    numbers: &mut [f32],
) -> Vec<f32> {
    let mut largest = vec![0; values.columns.div_ceil(width)];
    for row in rows {
        values.read(row * values.columns, numbers);
        for (largest, numbers) in largest.iter_mut().zip(numbers.chunks(width)) {
            *largest = largest_magnitude(numbers).max(*largest);
        }
    }
    let factor = |largest| {
        // torch divides a number by a tensor in these two steps.
        let factor = f32::from_bits(largest).recip() * LARGEST;
        // Below 1e-36 transformers' factor is infinite and its values NaN. Such a block becomes zeros here.
        if factor.is_finite() { factor } else { 1.0 }
    };
    largest.into_iter().map(factor).collect()
}

#[cfg(test)]
mod tests {
    use reslice_core::DType;

    use super::*;

    #[test]
    fn every_e4m3_number_is_read_and_written_back() {
        for byte in 0..=u8::MAX {
            let mut expected = Vec::new();
            DType::F8E4M3.widen(&[byte], &mut expected);
            let found = from_e4m3(byte);
            assert_eq!(
                format!("{:?}", f64::from(found)),
                format!("{:?}", expected[0])
            );
            assert_eq!(to_e4m3(found), byte);
        }
    }

    #[test]
    fn ties_go_to_the_even_neighbour() {
        for below in 0..0x7E {
            let tie = (from_e4m3(below) + from_e4m3(below + 1)) / 2.0;
            assert_eq!(to_e4m3(tie), below + below % 2);
            assert_eq!(to_e4m3(tie.next_down()), below);
            assert_eq!(to_e4m3(tie.next_up()), below + 1);
        }
        assert_eq!(to_e4m3(f32::NEG_INFINITY), 0xFE);
    }
}
