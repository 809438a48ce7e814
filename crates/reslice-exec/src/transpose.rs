//! Transposes a matrix between two strided views of memory.
//!
//! Rows of real tensors lie a power of two apart, and so compete for the same few places in the processor's cache.
//! A large matrix therefore goes patch by patch through a small buffer, from which whole runs go to the output.

use reslice_plan::Extent;

/// The side of the squares that are transposed in registers.
const TILE: usize = 8;
/// The rows of a patch.
const PATCH_ROWS: usize = 64;
/// The bytes in each of them.
const PATCH_BYTES: usize = 256;
/// How far apart they lie in the buffer: no power of two.
const PATCH_STRIDE: usize = PATCH_BYTES + 64;

/// A matrix as the output has it. In the source, each of its columns is a run.
#[derive(Clone, Copy)]
struct Matrix {
    rows: usize,
    columns: usize,
    source_stride: usize,
    out_stride: usize,
}

/// Moves elements of `N` bytes. `rows` runs along the source and `columns` along the output.
pub(crate) fn transpose<const N: usize>(
    rows: Extent,
    columns: Extent,
    source: &[u8],
    out: &mut [u8],
) {
    let matrix = Matrix {
        rows: rows.len as usize,
        columns: columns.len as usize,
        source_stride: columns.from as usize,
        out_stride: rows.to as usize,
    };
    if matrix.rows < PATCH_ROWS || matrix.columns * N < PATCH_BYTES {
        return directly::<N>(matrix, source, out);
    }
    let mut buffer = [0; PATCH_ROWS * PATCH_STRIDE];
    for row in (0..matrix.rows).step_by(PATCH_ROWS) {
        for column in (0..matrix.columns).step_by(PATCH_BYTES / N) {
            let patch = Matrix {
                rows: PATCH_ROWS.min(matrix.rows - row),
                columns: (PATCH_BYTES / N).min(matrix.columns - column),
                out_stride: PATCH_STRIDE,
                ..matrix
            };
            let source = &source[column * matrix.source_stride + row * N..];
            directly::<N>(patch, source, &mut buffer);
            let len = patch.columns * N;
            for (down, run) in buffer.chunks(PATCH_STRIDE).take(patch.rows).enumerate() {
                out[(row + down) * matrix.out_stride + column * N..][..len]
                    .copy_from_slice(&run[..len]);
            }
        }
    }
}

fn directly<const N: usize>(matrix: Matrix, source: &[u8], out: &mut [u8]) {
    let mut tiles = Matrix {
        rows: matrix.rows / TILE * TILE,
        columns: matrix.columns / TILE * TILE,
        ..matrix
    };
    if !vector::transpose_tiles::<N>(tiles, source, out) {
        tiles.columns = 0;
    }
    // The rest goes element by element.
    for column in 0..matrix.columns {
        let first = if column < tiles.columns {
            tiles.rows
        } else {
            0
        };
        for row in first..matrix.rows {
            out[row * matrix.out_stride + column * N..][..N]
                .copy_from_slice(&source[column * matrix.source_stride + row * N..][..N]);
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod vector {
    pub(super) fn transpose_tiles<const N: usize>(
        _: super::Matrix,
        _: &[u8],
        _: &mut [u8],
    ) -> bool {
        false
    }
}

#[cfg(target_arch = "x86_64")]
mod vector {
    use std::arch::x86_64::*;
    use std::array::from_fn;
    use std::mem::transmute;

    use super::{Matrix, TILE};

    /// Transposes a matrix of whole tiles, if this processor has a way for elements of `N` bytes.
    pub(super) fn transpose_tiles<const N: usize>(
        matrix: Matrix,
        source: &[u8],
        out: &mut [u8],
    ) -> bool {
        if !matches!(N, 2 | 4) || !is_x86_feature_detected!("avx2") {
            return false;
        }
        // SAFETY: the processor has AVX2.
        unsafe { tiles::<N>(matrix, source, out) };
        true
    }

    #[target_feature(enable = "avx2")]
    fn tiles<const N: usize>(matrix: Matrix, source: &[u8], out: &mut [u8]) {
        let [from, to] = [matrix.source_stride, matrix.out_stride];
        for column in (0..matrix.columns).step_by(TILE) {
            for row in (0..matrix.rows).step_by(TILE) {
                let source = &source[column * from + row * N..];
                let out = &mut out[row * to + column * N..];
                if N == 2 {
                    halves(source, from, out, to)
                } else {
                    words(source, from, out, to)
                }
            }
        }
    }

    /// Three rounds of interleaving row `i` with row `i + 4` transpose eight rows of eight.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn halves(source: &[u8], from: usize, out: &mut [u8], to: usize) {
        // SAFETY: any 16 bytes are a vector.
        let mut rows: [__m128i; 8] =
            from_fn(|row| unsafe { transmute::<[u8; 16], _>(load(source, row * from)) });
        for _ in 0..3 {
            rows = from_fn(|row| match (rows[row / 2], rows[row / 2 + 4]) {
                (a, b) if row % 2 == 0 => _mm_unpacklo_epi16(a, b),
                (a, b) => _mm_unpackhi_epi16(a, b),
            });
        }
        for (row, vector) in rows.into_iter().enumerate() {
            // SAFETY: a vector is 16 bytes.
            out[row * to..][..16]
                .copy_from_slice(&unsafe { transmute::<__m128i, [u8; 16]>(vector) });
        }
    }

    /// Two rounds transpose the four 4 x 4 squares, and the last exchanges the two off the diagonal.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn words(source: &[u8], from: usize, out: &mut [u8], to: usize) {
        // SAFETY: any 32 bytes are a vector.
        let mut rows: [__m256i; 8] =
            from_fn(|row| unsafe { transmute::<[u8; 32], _>(load(source, row * from)) });
        for _ in 0..2 {
            rows = from_fn(|row| {
                match (
                    rows[row / 4 * 4 + row % 4 / 2],
                    rows[row / 4 * 4 + row % 4 / 2 + 2],
                ) {
                    (a, b) if row % 2 == 0 => _mm256_unpacklo_epi32(a, b),
                    (a, b) => _mm256_unpackhi_epi32(a, b),
                }
            });
        }
        for row in 0..8 {
            let a = rows[row % 4];
            let b = rows[row % 4 + 4];
            let vector = if row < 4 {
                _mm256_permute2x128_si256::<0x20>(a, b)
            } else {
                _mm256_permute2x128_si256::<0x31>(a, b)
            };
            // SAFETY: a vector is 32 bytes.
            out[row * to..][..32]
                .copy_from_slice(&unsafe { transmute::<__m256i, [u8; 32]>(vector) });
        }
    }

    #[inline(always)]
    fn load<const N: usize>(source: &[u8], at: usize) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&source[at..at + N]);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check<const N: usize>(rows: usize, columns: usize) {
        let [from, to] = [(rows + 3) * N, (columns + 5) * N];
        let mut random = fastrand::Rng::with_seed(0);
        let source: Vec<u8> = (0..columns * from).map(|_| random.u8(..)).collect();
        let mut expected = vec![0; rows * to];
        for row in 0..rows {
            for column in 0..columns {
                expected[row * to + column * N..][..N]
                    .copy_from_slice(&source[column * from + row * N..][..N]);
            }
        }
        let extent = |len: usize, from: usize, to: usize| Extent {
            len: len as u64,
            from: from as u64,
            to: to as u64,
        };
        let mut out = vec![0; rows * to];
        transpose::<N>(
            extent(rows, N, to),
            extent(columns, from, N),
            &source,
            &mut out,
        );
        assert!(out == expected, "{rows} x {columns} of {N} bytes");
    }

    #[test]
    fn every_element_arrives_at_the_edges_of_tiles_and_patches() {
        for rows in [2, 8, 13, 64, 139] {
            for columns in [3, 8, 64, 131, 267] {
                check::<1>(rows, columns);
                check::<2>(rows, columns);
                check::<4>(rows, columns);
                check::<8>(rows, columns);
                check::<128>(rows, columns);
            }
        }
    }
}
