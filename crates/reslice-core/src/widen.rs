//! The numbers that the elements of each dtype stand for.

use half::{bf16, f16};

use crate::DType;

impl DType {
    /// Appends the numbers in `bytes`: one for each element, two for a complex or a packed one, and 32 for a group.
    pub fn widen(self, bytes: &[u8], numbers: &mut Vec<f64>) {
        fn each<const N: usize>(
            bytes: &[u8],
            numbers: &mut Vec<f64>,
            number: impl Fn([u8; N]) -> f64,
        ) {
            numbers.extend(bytes.as_chunks().0.iter().map(|&element| number(element)));
        }
        let nibbles = bytes.iter().flat_map(|byte| [byte & 0xF, byte >> 4]);
        match self {
            Self::Bool | Self::U8 => each(bytes, numbers, |x| u8::from_le_bytes(x).into()),
            Self::I8 => each(bytes, numbers, |x| i8::from_le_bytes(x).into()),
            Self::U16 => each(bytes, numbers, |x| u16::from_le_bytes(x).into()),
            Self::I16 => each(bytes, numbers, |x| i16::from_le_bytes(x).into()),
            Self::U32 => each(bytes, numbers, |x| u32::from_le_bytes(x).into()),
            Self::I32 => each(bytes, numbers, |x| i32::from_le_bytes(x).into()),
            Self::U64 => each(bytes, numbers, |x| u64::from_le_bytes(x) as f64),
            Self::I64 => each(bytes, numbers, |x| i64::from_le_bytes(x) as f64),
            Self::F16 | Self::C32 => each(bytes, numbers, |x| f16::from_le_bytes(x).to_f64()),
            Self::BF16 => each(bytes, numbers, |x| bf16::from_le_bytes(x).to_f32().into()),
            Self::F32 | Self::C64 => each(bytes, numbers, |x| f32::from_le_bytes(x).into()),
            Self::F64 | Self::C128 => each(bytes, numbers, f64::from_le_bytes),
            Self::F8E5M2 => each(bytes, numbers, |[x]| f16::from_le_bytes([0, x]).to_f64()),
            Self::F8E4M3 => each(bytes, numbers, |[x]| {
                if x & 0x7F == 0x7F {
                    f64::NAN
                } else {
                    small_float(x, 4, 3, 7)
                }
            }),
            Self::F8E4M3Fnuz => each(bytes, numbers, |[x]| {
                if x == 0x80 {
                    f64::NAN
                } else {
                    small_float(x, 4, 3, 8)
                }
            }),
            Self::F8E5M2Fnuz => each(bytes, numbers, |[x]| {
                if x == 0x80 {
                    f64::NAN
                } else {
                    small_float(x, 5, 2, 16)
                }
            }),
            Self::F8E8M0 => each(bytes, numbers, |[x]| {
                if x == 0xFF {
                    f64::NAN
                } else {
                    power_of_two(i32::from(x) - 127)
                }
            }),
            Self::F4x2 => numbers.extend(nibbles.map(|x| small_float(x, 2, 1, 1))),
            Self::I4x2 => numbers.extend(nibbles.map(|x| f64::from((x << 4).cast_signed() >> 4))),
            Self::Q8_0 => {
                for [low, high, values @ ..] in bytes.as_chunks::<34>().0 {
                    let scale = f16::from_le_bytes([*low, *high]).to_f64();
                    numbers.extend(values.map(|x| scale * f64::from(x.cast_signed())));
                }
            }
        }
    }
}

/// A sign bit, then an exponent and a mantissa of these widths.
fn small_float(bits: u8, exponent_bits: u32, mantissa_bits: u32, bias: i32) -> f64 {
    let exponent = i32::from(bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
    let mantissa = bits & ((1 << mantissa_bits) - 1);
    let significand = f64::from(mantissa)
        + if exponent == 0 {
            0.0
        } else {
            f64::from(1 << mantissa_bits)
        };
    let size = significand * power_of_two(exponent.max(1) - bias - mantissa_bits as i32);
    if bits >> (exponent_bits + mantissa_bits) & 1 == 1 {
        -size
    } else {
        size
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(dtype: DType, bytes: &[u8]) -> String {
        let mut numbers = Vec::new();
        dtype.widen(bytes, &mut numbers);
        format!("{numbers:?}")
    }

    #[test]
    fn narrow_floats_have_their_published_extremes() {
        assert_eq!(
            numbers(DType::F8E4M3, &[0x7E, 0x01, 0xB8, 0xFF]),
            "[448.0, 0.001953125, -1.0, NaN]"
        );
        assert_eq!(numbers(DType::F8E5M2, &[0x7B, 0x7C]), "[57344.0, inf]");
        assert_eq!(numbers(DType::F8E4M3Fnuz, &[0x7F, 0x80]), "[240.0, NaN]");
        assert_eq!(numbers(DType::F8E5M2Fnuz, &[0x7F, 0x80]), "[57344.0, NaN]");
        assert_eq!(numbers(DType::F8E8M0, &[127, 130, 255]), "[1.0, 8.0, NaN]");
        assert_eq!(numbers(DType::F4x2, &[0xF1]), "[0.5, -6.0]");
        assert_eq!(numbers(DType::I4x2, &[0x87]), "[7.0, -8.0]");
    }
}
