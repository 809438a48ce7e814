//! Casts among the wide floats, as torch does them: to nearest, ties to even, and always by way of fp32.

use half::f16;
use reslice_core::DType;

/// Elements that pass through fp32 at a time when neither side is fp32.
const CHUNK: usize = 1024;

/// Casts dense little-endian elements. `source` and `out` hold equally many.
pub(crate) fn cast(from: DType, to: DType, source: &[u8], out: &mut [u8]) {
    if from == DType::F32 || to == DType::F32 {
        return cast_once(from, to, source, out);
    }
    let size = from.size() as usize;
    let out_size = to.size() as usize;
    let mut single = [0; 4 * CHUNK];
    for (source, out) in source
        .chunks(CHUNK * size)
        .zip(out.chunks_mut(CHUNK * out_size))
    {
        let single = &mut single[..source.len() / size * 4];
        cast_once(from, DType::F32, source, single);
        cast_once(DType::F32, to, single, out);
    }
}

/// Whether the cast of `source` to the fp16 elements `halves` turned a finite number into an infinity.
pub(crate) fn overflows_f16(from: DType, source: &[u8], halves: &[u8]) -> bool {
    let is_infinite =
        |half: &[u8; 2]| u16::from_le_bytes(*half) & 0x7FFF == f16::INFINITY.to_bits();
    let halves = halves.as_chunks().0;
    // With no early exit, this loop becomes vector instructions.
    if !halves
        .iter()
        .fold(false, |found, half| found | is_infinite(half))
    {
        return false;
    }
    let originals = source.chunks_exact(from.size() as usize);
    halves
        .iter()
        .zip(originals)
        .any(|(half, original)| is_infinite(half) && is_finite(original))
}

/// `element` is a bfloat16, an fp32 or an fp64.
fn is_finite(element: &[u8]) -> bool {
    match *element {
        [a, b] => half::bf16::from_le_bytes([a, b]).is_finite(),
        [a, b, c, d] => f32::from_le_bytes([a, b, c, d]).is_finite(),
        _ => element
            .try_into()
            .is_ok_and(|bytes| f64::from_le_bytes(bytes).is_finite()),
    }
}

fn cast_once(from: DType, to: DType, source: &[u8], out: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        // SAFETY: the processor has both features.
        return unsafe { x86::cast_once(from, to, source, out) };
    }
    portable(from, to, source, out);
}

/// Plain loops, which the compiler turns into the vector instructions of the function that they are inlined in.
#[inline(always)]
fn portable(from: DType, to: DType, source: &[u8], out: &mut [u8]) {
    match (from, to) {
        (DType::F32, DType::BF16) => each(source, out, |x| {
            to_bf16(u32::from_le_bytes(x)).to_le_bytes()
        }),
        (DType::F32, DType::F16) => each(source, out, |x| {
            f16::from_f32(f32::from_le_bytes(x)).to_le_bytes()
        }),
        (DType::F32, _) => each(source, out, |x| {
            f64::from(f32::from_le_bytes(x)).to_le_bytes()
        }),
        (DType::BF16, _) => each(source, out, |x| {
            (u32::from(u16::from_le_bytes(x)) << 16).to_le_bytes()
        }),
        (DType::F16, _) => each(source, out, |x| {
            f16::from_le_bytes(x).to_f32().to_le_bytes()
        }),
        _ => each(source, out, |x| {
            (f64::from_le_bytes(x) as f32).to_le_bytes()
        }),
    }
}

#[inline(always)]
fn each<const FROM: usize, const TO: usize>(
    source: &[u8],
    out: &mut [u8],
    cast: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for (out, source) in out.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0) {
        *out = cast(*source);
    }
}

#[inline(always)]
fn to_bf16(bits: u32) -> u16 {
    const INFINITY: u32 = 0x7F80_0000;
    const QUIET: u32 = 0x0040_0000;
    // Rounding could carry a NaN into infinity, or cut all of its payload.
    let rounded = if bits & 0x7FFF_FFFF > INFINITY {
        bits | QUIET
    } else {
        bits.wrapping_add(0x7FFF + (bits >> 16 & 1))
    };
    (rounded >> 16) as u16
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{DType, each, portable};

    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn cast_once(from: DType, to: DType, source: &[u8], out: &mut [u8]) {
        let done = match (from, to) {
            (DType::F32, DType::F16) => {
                // SAFETY: vectors and byte arrays of one size are the same thing.
                each(source, out, |x| unsafe {
                    transmute::<__m128i, [u8; 16]>(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
                        transmute::<[u8; 32], __m256>(x),
                    ))
                });
                source.len() / 32 * 8
            }
            (DType::F16, DType::F32) => {
                // SAFETY: as above.
                each(source, out, |x| unsafe {
                    transmute::<__m256, [u8; 32]>(_mm256_cvtph_ps(transmute::<[u8; 16], __m128i>(
                        x,
                    )))
                });
                source.len() / 16 * 8
            }
            _ => 0,
        };
        portable(
            from,
            to,
            &source[done * from.size() as usize..],
            &mut out[done * to.size() as usize..],
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each upper half with the lower halves around a tie of either 16-bit type.
    fn hard_singles() -> Vec<f32> {
        let lows = [
            0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF,
        ];
        (0..=0xFFFFu32)
            .flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)))
            .skip(3)
            .collect()
    }

    #[test]
    fn narrowing_agrees_with_the_half_crate_on_every_tie() {
        let singles = hard_singles();
        let source: Vec<u8> = singles.iter().flat_map(|x| x.to_le_bytes()).collect();
        let references = [
            (
                DType::BF16,
                (|x| half::bf16::from_f32_const(x).to_bits()) as fn(f32) -> u16,
            ),
            (DType::F16, |x| f16::from_f32_const(x).to_bits()),
        ];
        for (dtype, reference) in references {
            let expected: Vec<u8> = singles
                .iter()
                .flat_map(|&x| reference(x).to_le_bytes())
                .collect();
            for kernel in [cast, portable] {
                let mut out = vec![0; expected.len()];
                kernel(DType::F32, dtype, &source, &mut out);
                assert!(out == expected, "{dtype}");
            }
        }
    }

    #[test]
    fn widening_is_exact_for_every_half() {
        let source: Vec<u8> = (1..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let mut out = vec![0; source.len() * 4];
        cast(DType::F16, DType::F64, &source, &mut out);
        for (bits, double) in (1..=u16::MAX).zip(out.as_chunks().0) {
            let expected = f16::from_bits(bits).to_f64_const();
            let found = f64::from_le_bytes(*double);
            assert!(
                expected.to_bits() == found.to_bits() || (expected.is_nan() && found.is_nan()),
                "{bits:#x}"
            );
        }
    }
}
