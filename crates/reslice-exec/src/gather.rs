//! Moves elements between two strided views of memory.

use reslice_plan::Extent;

use crate::transpose::transpose;

/// How many rows of one column are moved before those of the next: fewer than a cache has ways.
const BAND: usize = 4;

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

/// Copies the `rows` of several columns, which are dense in the source and start at these offsets on each side.
///
/// It goes across all columns a few rows at a time. One column after another, each row would cost a cache miss.
pub(crate) fn gather_columns(
    starts: &[(usize, usize)],
    rows: Extent,
    source: &[u8],
    out: &mut [u8],
) {
    match rows.from as usize {
        16 => in_bands(starts, rows, 16, source, out),
        32 => in_bands(starts, rows, 32, source, out),
        64 => in_bands(starts, rows, 64, source, out),
        128 => in_bands(starts, rows, 128, source, out),
        len => in_bands(starts, rows, len, source, out),
    }
}

/// Inlined, so that a row of a constant length moves without a call.
#[inline(always)]
fn in_bands(starts: &[(usize, usize)], rows: Extent, len: usize, source: &[u8], out: &mut [u8]) {
    let count = rows.len as usize;
    for first in (0..count).step_by(BAND) {
        for &(from, to) in starts {
            for row in first..count.min(first + BAND) {
                out[to + row * rows.to as usize..][..len]
                    .copy_from_slice(&source[from + row * rows.from as usize..][..len]);
            }
        }
    }
}
