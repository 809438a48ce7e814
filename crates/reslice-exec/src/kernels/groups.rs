//! MXFP4 and Q8_0, which give each group of 32 values in a row one scale.

use bytemuck::cast_slice;
use half::f16;
use reslice_core::{DType, GROUP_LEN};

use super::fp8::largest_magnitude;
use super::matrix::{CHUNK, chunks};
use super::{Input, Tile};
use crate::cast::{cast, overflows_f16};

const GROUP: usize = GROUP_LEN as usize;
const GROUPS_IN_A_CHUNK: usize = CHUNK / GROUP;
/// An fp16 scale, and then a byte for each value.
const Q8_0_BYTES: usize = DType::Q8_0.size() as usize;

#[inline(always)]
pub(super) fn from_mxfp4(packed: &Input, scales: &Input, tile: &mut Tile) {
    const VALUES: [f32; 16] = [
        0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0,
    ];
    let groups = packed.bytes.as_chunks::<{ GROUP / 2 }>().0;
    let mut factors = [0.0; GROUPS_IN_A_CHUNK];
    let mut numbers = [[0.0; GROUP]; GROUPS_IN_A_CHUNK];
    for chunk in chunks(groups.len(), GROUPS_IN_A_CHUNK) {
        scales.read(chunk.start, &mut factors[..chunk.len()]);
        for (at, bytes) in groups[chunk.clone()].iter().enumerate() {
            for (pair, byte) in numbers[at].as_chunks_mut().0.iter_mut().zip(bytes) {
                let low = VALUES[usize::from(byte & 0xF)];
                let high = VALUES[usize::from(byte >> 4)];
                *pair = [low * factors[at], high * factors[at]];
            }
        }
        tile.write(chunk.start * GROUP, numbers[..chunk.len()].as_flattened());
    }
}

/// As `quantize_row_q8_0_ref` in llama.cpp's `ggml-quants.c`.
#[inline(always)]
pub(super) fn to_q8_0(values: &Input, tile: &mut Tile) {
    // A whole number that is added to this one lies in the low bits of the sum.
    const SHIFT: f32 = 12_582_912.0;
    let groups = tile.bytes.as_chunks_mut::<Q8_0_BYTES>().0;
    let mut numbers = [[0.0; GROUP]; GROUPS_IN_A_CHUNK];
    let mut scales = [0.0f32; GROUPS_IN_A_CHUNK];
    let mut factors = [0.0f32; GROUPS_IN_A_CHUNK];
    let mut halves = [[0; 2]; GROUPS_IN_A_CHUNK];
    for chunk in chunks(groups.len(), GROUPS_IN_A_CHUNK) {
        let len = chunk.len();
        values.read(chunk.start * GROUP, numbers[..len].as_flattened_mut());
        for (scale, numbers) in scales.iter_mut().zip(&numbers) {
            *scale = f32::from_bits(largest_magnitude(numbers));
        }
        for (scale, factor) in scales.iter_mut().zip(&mut factors) {
            *scale /= 127.0;
            *factor = if *scale == 0.0 { 0.0 } else { scale.recip() };
        }
        let singles = cast_slice(&scales[..len]);
        let rounded = halves[..len].as_flattened_mut();
        cast(DType::F32, DType::F16, singles, rounded);
        tile.overflowed |= overflows_f16(DType::F32, singles, rounded);
        for (at, group) in groups[chunk].iter_mut().enumerate() {
            group[..2].copy_from_slice(&halves[at]);
            for (byte, number) in group[2..].iter_mut().zip(&numbers[at]) {
                *byte = ((number * factors[at]).round() + SHIFT).to_bits() as u8;
            }
        }
    }
}

#[inline(always)]
pub(super) fn from_q8_0(groups: &Input, tile: &mut Tile) {
    let groups = groups.bytes.as_chunks::<Q8_0_BYTES>().0;
    let mut numbers = [[0.0; GROUP]; GROUPS_IN_A_CHUNK];
    for chunk in chunks(groups.len(), GROUPS_IN_A_CHUNK) {
        for (numbers, group) in numbers.iter_mut().zip(&groups[chunk.clone()]) {
            let scale = f16::from_le_bytes([group[0], group[1]]).to_f32();
            for (number, byte) in numbers.iter_mut().zip(&group[2..]) {
                *number = scale * f32::from(byte.cast_signed());
            }
        }
        tile.write(chunk.start * GROUP, numbers[..chunk.len()].as_flattened());
    }
}
