//! Applies a copy's element functions on the way from the source's bytes to the buffer.

use reslice_core::{DType, ElementOp};
use reslice_plan::{Extent, Step, StridedCopy};
use smallvec::SmallVec;

use crate::cast::{cast, overflows_f16};
use crate::executor::room;
use crate::gather::{for_each_position, gather};

/// Runs shorter than this are packed before a function is applied to them.
const LEAST_RUN: u64 = 32;

/// Does `copy`, whose first element is at the start of `source` and goes to the start of `out`.
///
/// Returns whether a cast to fp16 turned a finite number into an infinity.
pub(crate) fn transform(
    copy: &StridedCopy,
    source: &[u8],
    out: &mut [u8],
    scratch: &mut [Vec<u8>; 2],
) -> bool {
    let mut overflowed = false;
    let size = copy.dtype.size();
    let out_size = copy.out_dtype().size();
    match (copy.steps.as_slice(), copy.extents.split_last()) {
        ([], _) => gather(&copy.extents, size, source, out),
        (&[step], Some((run, outer)))
            if (run.from, run.to) == (size, out_size) && run.len >= LEAST_RUN =>
        {
            let len = (run.len * size) as usize;
            let out_len = (run.len * out_size) as usize;
            for_each_position(outer, &mut |from, to| {
                overflowed |= apply(
                    step,
                    copy.dtype,
                    &source[from..][..len],
                    &mut out[to..][..out_len],
                )
            });
        }
        (steps, _) => {
            let [current, next] = scratch;
            let count = copy.element_count();
            let mut dtype = copy.dtype;
            gather(
                &packed(copy, size, |extent, to| Extent { to, ..extent }),
                size,
                source,
                room(current, count * size),
            );
            for &step in steps {
                overflowed |= apply(
                    step,
                    dtype,
                    room(current, count * dtype.size()),
                    room(next, count * step.dtype.size()),
                );
                std::mem::swap(current, next);
                dtype = step.dtype;
            }
            gather(
                &packed(copy, out_size, |extent, from| Extent { from, ..extent }),
                out_size,
                current,
                out,
            );
        }
    }
    overflowed
}

/// The copy's extents, with the strides of dense elements of `size` bytes put on one side.
fn packed(copy: &StridedCopy, size: u64, put: fn(Extent, u64) -> Extent) -> SmallVec<[Extent; 3]> {
    let mut extents = copy.extents.clone();
    let mut stride = size;
    for extent in extents.iter_mut().rev() {
        *extent = put(*extent, stride);
        stride *= extent.len;
    }
    extents
}

/// Returns whether it overflowed fp16.
fn apply(step: Step, dtype: DType, source: &[u8], out: &mut [u8]) -> bool {
    const SIGN: u8 = 0x80;
    if step.op == ElementOp::Cast {
        cast(dtype, step.dtype, source, out);
        return step.dtype == DType::F16 && overflows_f16(dtype, source, out);
    }
    if matches!(step.op, ElementOp::AddOne | ElementOp::SubtractOne) {
        let term = if step.op == ElementOp::AddOne {
            1.0
        } else {
            -1.0
        };
        add(term, dtype, source, out);
        return false;
    }
    out.copy_from_slice(source);
    let width = dtype.size() as usize / if dtype.is_complex() { 2 } else { 1 };
    let numbers = out.chunks_exact_mut(width);
    match step.op {
        ElementOp::SwapBytes => numbers.for_each(<[u8]>::reverse),
        ElementOp::Conj => numbers
            .skip(1)
            .step_by(2)
            .for_each(|imaginary| imaginary[width - 1] ^= SIGN),
        _ if dtype.is_wide_float() || dtype.is_complex() => {
            numbers.for_each(|number| number[width - 1] ^= SIGN)
        }
        _ => numbers.for_each(|integer| {
            let mut wide = [0; 8];
            wide[..width].copy_from_slice(integer);
            integer
                .copy_from_slice(&u64::from_le_bytes(wide).wrapping_neg().to_le_bytes()[..width]);
        }),
    }
    false
}

/// It serves only the vectors of a few norms, so it takes one element at a time.
fn add(term: f32, dtype: DType, source: &[u8], out: &mut [u8]) {
    let width = dtype.size() as usize;
    for (number, sum) in source.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
        if let Ok(double) = number.try_into() {
            sum.copy_from_slice(&(f64::from_le_bytes(double) + f64::from(term)).to_le_bytes());
            continue;
        }
        // `cast` is only for two different dtypes.
        if let Ok(single) = number.try_into() {
            sum.copy_from_slice(&(f32::from_le_bytes(single) + term).to_le_bytes());
            continue;
        }
        let mut single = [0; 4];
        cast(dtype, DType::F32, number, &mut single);
        let single = f32::from_le_bytes(single) + term;
        cast(DType::F32, dtype, &single.to_le_bytes(), sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_is_added_in_every_wide_float() {
        let cases: [(DType, &[u8], &[u8]); 4] = [
            (DType::F64, &0.5f64.to_le_bytes(), &1.5f64.to_le_bytes()),
            (DType::F32, &0.5f32.to_le_bytes(), &1.5f32.to_le_bytes()),
            (DType::F16, &[0x00, 0x38], &[0x00, 0x3E]),
            (DType::BF16, &[0x00, 0x3F], &[0xC0, 0x3F]),
        ];
        for (dtype, half, expected) in cases {
            let mut sum = vec![0; half.len()];
            add(1.0, dtype, half, &mut sum);
            assert_eq!(sum, expected, "{dtype}");
        }
    }
}
