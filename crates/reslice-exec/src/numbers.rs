//! Elements as numbers, for statistics and comparisons.

use reslice_core::DType;

use crate::cast::cast;

/// Elements that are widened at a time, few enough to stay in the first cache.
const CHUNK: usize = 2048;

/// Counts, and sums over the finite numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it all")]
#[non_exhaustive]
pub struct Moments {
    pub finite: u64,
    pub nan: u64,
    pub infinite: u64,
    pub min: f64,
    pub max: f64,
    pub sum: f64,
    pub sum_of_squares: f64,
}

impl Default for Moments {
    fn default() -> Self {
        Self {
            finite: 0,
            nan: 0,
            infinite: 0,
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            sum: 0.0,
            sum_of_squares: 0.0,
        }
    }
}

impl Moments {
    /// Those of the elements in `bytes`.
    pub fn of(dtype: DType, bytes: &[u8]) -> Self {
        let mut all = Self::default();
        let mut singles = [0; 4 * CHUNK];
        let mut numbers = Vec::new();
        for chunk in bytes.chunks(CHUNK * dtype.size() as usize) {
            let quick = match dtype {
                DType::F32 => of_finite_singles(chunk),
                DType::F16 | DType::BF16 => {
                    cast(dtype, DType::F32, chunk, &mut singles[..chunk.len() * 2]);
                    of_finite_singles(&singles[..chunk.len() * 2])
                }
                _ => None,
            };
            all = all.join(quick.unwrap_or_else(|| {
                numbers.clear();
                dtype.widen(chunk, &mut numbers);
                numbers
                    .iter()
                    .map(|&number| Self::of_one(number))
                    .fold(Self::default(), Self::join)
            }));
        }
        all
    }

    /// Those of both sets of numbers together.
    pub fn join(self, other: Self) -> Self {
        Self {
            finite: self.finite + other.finite,
            nan: self.nan + other.nan,
            infinite: self.infinite + other.infinite,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            sum: self.sum + other.sum,
            sum_of_squares: self.sum_of_squares + other.sum_of_squares,
        }
    }

    fn of_one(x: f64) -> Self {
        match x.is_finite() {
            true => Self {
                finite: 1,
                min: x,
                max: x,
                sum: x,
                sum_of_squares: x * x,
                ..Self::default()
            },
            false => Self {
                nan: x.is_nan().into(),
                infinite: x.is_infinite().into(),
                ..Self::default()
            },
        }
    }
}

/// The moments of whole groups of fp32 numbers, by vector instructions; `None` if there are others, or one is not finite.
#[cfg(target_arch = "x86_64")]
fn of_finite_singles(bytes: &[u8]) -> Option<Moments> {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    #[target_feature(enable = "avx2")]
    fn run(groups: &[[u8; 32]]) -> Moments {
        let mut min = _mm256_set1_ps(f32::INFINITY);
        let mut max = _mm256_set1_ps(f32::NEG_INFINITY);
        let mut sums = [_mm256_setzero_pd(); 2];
        let mut squares = [_mm256_setzero_pd(); 2];
        for &group in groups {
            // SAFETY: any 32 bytes are a vector.
            let x = unsafe { transmute::<[u8; 32], __m256>(group) };
            min = _mm256_min_ps(min, x);
            max = _mm256_max_ps(max, x);
            for (half, x) in [_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x)]
                .into_iter()
                .enumerate()
            {
                let x = _mm256_cvtps_pd(x);
                (sums[half], squares[half]) = (
                    _mm256_add_pd(sums[half], x),
                    _mm256_add_pd(squares[half], _mm256_mul_pd(x, x)),
                );
            }
        }
        // SAFETY: vectors are arrays of their lanes.
        let ([min, max], [sums, squares]) = unsafe {
            (
                transmute::<[__m256; 2], [[f32; 8]; 2]>([min, max]),
                transmute::<[[__m256d; 2]; 2], [[f64; 8]; 2]>([sums, squares]),
            )
        };
        Moments {
            finite: groups.len() as u64 * 8,
            min: min.into_iter().fold(f32::INFINITY, f32::min).into(),
            max: max.into_iter().fold(f32::NEG_INFINITY, f32::max).into(),
            sum: sums.iter().sum(),
            sum_of_squares: squares.iter().sum(),
            ..Moments::default()
        }
    }

    let (groups, []) = bytes.as_chunks() else {
        return None;
    };
    // SAFETY: `run` is called only if the processor has AVX2.
    let moments = is_x86_feature_detected!("avx2").then(|| unsafe { run(groups) })?;
    // Squares of finite singles cannot overflow a double, so any NaN or infinity shows here.
    moments.sum_of_squares.is_finite().then_some(moments)
}

#[cfg(not(target_arch = "x86_64"))]
fn of_finite_singles(_bytes: &[u8]) -> Option<Moments> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_number_among_thousands_is_counted_and_left_out_of_the_sums() {
        let mut values: Vec<f32> = (1..=5001).map(|x| x as f32).collect();
        values[2999] = f32::NAN;
        values[0] = f32::NEG_INFINITY;
        let moments = Moments::of(
            DType::F32,
            &values
                .iter()
                .flat_map(|x| x.to_le_bytes())
                .collect::<Vec<_>>(),
        );
        assert_eq!(
            (moments.nan, moments.infinite, moments.finite),
            (1, 1, 4999)
        );
        assert_eq!(
            (moments.min, moments.max, moments.sum),
            (2.0, 5001.0, 5001.0 * 2501.0 - 3001.0)
        );
    }
}
