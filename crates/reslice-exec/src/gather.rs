//! Moves elements between two strided views of memory.

use reslice_plan::Extent;

/// The side of the squares in which a transpose is done: whole cache lines on both sides, and still in registers.
const TILE: usize = 8;

/// Calls `visit` with the offset on each side of every position of `extents`.
pub(crate) fn for_each_position(extents: &[Extent], visit: &mut impl FnMut(usize, usize)) {
    fn walk(extents: &[Extent], from: u64, to: u64, visit: &mut impl FnMut(usize, usize)) {
        match extents {
            [] => visit(from as usize, to as usize),
            [last] => (0..last.len).for_each(|at| {
                visit(
                    (from + at * last.from) as usize,
                    (to + at * last.to) as usize,
                )
            }),
            [outer, inner @ ..] => (0..outer.len)
                .for_each(|at| walk(inner, from + at * outer.from, to + at * outer.to, visit)),
        }
    }
    walk(extents, 0, 0, visit);
}

/// Copies elements of `size` bytes from the start of `source` to the start of `out`, as `extents` say.
pub(crate) fn gather(extents: &[Extent], size: u64, source: &[u8], out: &mut [u8]) {
    // Elements that follow each other on both sides move as one.
    let (extents, unit) = match extents.split_last() {
        Some((inner, outer)) if (inner.from, inner.to) == (size, size) => {
            (outer, (inner.len * size) as usize)
        }
        _ => (extents, size as usize),
    };
    match unit {
        1 => units::<1>(extents, source, out),
        2 => units::<2>(extents, source, out),
        4 => units::<4>(extents, source, out),
        8 => units::<8>(extents, source, out),
        16 => units::<16>(extents, source, out),
        32 => units::<32>(extents, source, out),
        64 => units::<64>(extents, source, out),
        128 => units::<128>(extents, source, out),
        _ => for_each_position(extents, &mut |from, to| {
            out[to..to + unit].copy_from_slice(&source[from..from + unit])
        }),
    }
}

fn units<const N: usize>(extents: &[Extent], source: &[u8], out: &mut [u8]) {
    let along_source = extents.iter().position(|extent| extent.from == N as u64);
    match (along_source, extents.split_last()) {
        (Some(index), Some((&along_out, outer)))
            if along_out.to == N as u64 && index < outer.len() =>
        {
            let others = [&outer[..index], &outer[index + 1..]].concat();
            for_each_position(&others, &mut |from, to| {
                transpose::<N>(outer[index], along_out, &source[from..], &mut out[to..])
            });
        }
        _ => for_each_position(extents, &mut |from, to| {
            out[to..to + N].copy_from_slice(&source[from..from + N])
        }),
    }
}

/// `rows` runs along the source and `columns` along the output.
fn transpose<const N: usize>(rows: Extent, columns: Extent, source: &[u8], out: &mut [u8]) {
    let row_count = rows.len as usize;
    let column_count = columns.len as usize;
    let out_stride = rows.to as usize;
    let source_stride = columns.from as usize;
    for row in (0..row_count).step_by(TILE) {
        for column in (0..column_count).step_by(TILE) {
            let source = &source[column * source_stride + row * N..];
            let out = &mut out[row * out_stride + column * N..];
            if row + TILE <= row_count
                && column + TILE <= column_count
                && vector::transpose_tile::<N>(source, source_stride, out, out_stride)
            {
                continue;
            }
            for down in 0..TILE.min(row_count - row) {
                for across in 0..TILE.min(column_count - column) {
                    out[down * out_stride + across * N..][..N]
                        .copy_from_slice(&source[across * source_stride + down * N..][..N]);
                }
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod vector {
    pub(super) fn transpose_tile<const N: usize>(
        _: &[u8],
        _: usize,
        _: &mut [u8],
        _: usize,
    ) -> bool {
        false
    }
}

#[cfg(target_arch = "x86_64")]
mod vector {
    use std::arch::x86_64::*;
    use std::array::from_fn;
    use std::mem::transmute;

    /// Transposes one whole tile, if this processor has a way for elements of `N` bytes.
    #[inline(always)]
    pub(super) fn transpose_tile<const N: usize>(
        source: &[u8],
        from: usize,
        out: &mut [u8],
        to: usize,
    ) -> bool {
        if !matches!(N, 2 | 4) || !is_x86_feature_detected!("avx2") {
            return false;
        }
        // SAFETY: the processor has AVX2.
        unsafe {
            if N == 2 {
                halves(source, from, out, to)
            } else {
                words(source, from, out, to)
            }
        }
        true
    }

    /// Three rounds of interleaving row `i` with row `i + 4` transpose eight rows of eight.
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
