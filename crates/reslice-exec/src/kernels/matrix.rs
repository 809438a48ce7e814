//! The matrices that kernels read and write, a chunk of fp32 numbers at a time.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use reslice_core::{DType, Region};
use reslice_plan::Operand;

use super::fp8::from_e4m3;
use crate::cast::{cast, overflows_f16};

// Numbers in memory are viewed as the bytes of a file.
const _: () = assert!(cfg!(target_endian = "little"));

/// Elements that pass through fp32 at a time.
pub(super) const CHUNK: usize = 1024;

/// `0..len` in ranges of `step`, of which the last may be short.
pub(super) fn chunks(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..len).step_by(step);
    starts.map(move |start| start..len.min(start + step))
}

/// The part of an input that one tile needs, row-major.
pub(crate) struct Input<'a> {
    pub(super) dtype: DType,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) bytes: &'a [u8],
}

impl<'a> Input<'a> {
    pub(crate) fn new(operand: &Operand, inputs: &'a [u8]) -> Self {
        Self {
            dtype: operand.dtype,
            rows: operand.shape[0] as usize,
            columns: operand.shape[1] as usize,
            bytes: &inputs[operand.bytes.start as usize..operand.bytes.end as usize],
        }
    }

    pub(super) fn bytes_of(&self, elements: Range<usize>) -> &[u8] {
        let size = self.dtype.size() as usize;
        &self.bytes[elements.start * size..elements.end * size]
    }

    /// Fills `numbers` with the elements from `first` on. A `uint8` is an exponent.
    #[inline(always)]
    pub(super) fn read(&self, first: usize, numbers: &mut [f32]) {
        let bytes = self.bytes_of(first..first + numbers.len());
        match self.dtype {
            DType::F32 => cast_slice_mut(numbers).copy_from_slice(bytes),
            DType::F16 | DType::BF16 | DType::F64 => {
                cast(self.dtype, DType::F32, bytes, cast_slice_mut(numbers))
            }
            DType::F8E4M3 => {
                for (number, &byte) in numbers.iter_mut().zip(bytes) {
                    *number = from_e4m3(byte);
                }
            }
            DType::U8 => read_slowly(DType::F8E8M0, bytes, numbers),
            rare => read_slowly(rare, bytes, numbers),
        }
    }

    /// Calls `update` with each of `targets`, at most a chunk, and the matching element from `first` on.
    #[inline(always)]
    pub(super) fn fold_into<T>(
        &self,
        first: usize,
        targets: &mut [T],
        update: impl Fn(&mut T, f32),
    ) {
        // Most weights are bf16, which a shift widens on the way.
        if self.dtype == DType::BF16 {
            let elements = self.bytes_of(first..first + targets.len()).as_chunks().0;
            for (target, element) in targets.iter_mut().zip(elements) {
                let bits = u32::from(u16::from_le_bytes(*element)) << 16;
                update(target, f32::from_bits(bits));
            }
            return;
        }
        let mut numbers = [0.0; CHUNK];
        self.read(first, &mut numbers[..targets.len()]);
        for (target, number) in targets.iter_mut().zip(&numbers) {
            update(target, *number);
        }
    }

    /// All elements of a small input.
    pub(super) fn to_vec(&self) -> Vec<f32> {
        let mut numbers = vec![0.0; self.rows * self.columns];
        self.read(0, &mut numbers);
        numbers
    }
}

fn read_slowly(dtype: DType, bytes: &[u8], numbers: &mut [f32]) {
    let mut doubles = Vec::with_capacity(numbers.len());
    dtype.widen(bytes, &mut doubles);
    for (number, double) in numbers.iter_mut().zip(doubles) {
        *number = double as f32;
    }
}

/// The part of the result that is being computed, row-major.
pub(crate) struct Tile<'a> {
    pub(super) dtype: DType,
    /// Where in the whole result it starts.
    pub(super) corner: [usize; 2],
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) bytes: &'a mut [u8],
    /// Whether a finite number has become infinite in fp16.
    pub(super) overflowed: bool,
}

impl<'a> Tile<'a> {
    pub(crate) fn new(region: &Region, dtype: DType, bytes: &'a mut [u8]) -> Self {
        let [rows, columns] = [0, 1].map(|dim| (region[dim].end - region[dim].start) as usize);
        Self {
            dtype,
            corner: [0, 1].map(|dim| region[dim].start as usize),
            rows,
            columns,
            bytes,
            overflowed: false,
        }
    }

    pub(super) fn element_count(&self) -> usize {
        self.rows * self.columns
    }

    /// Rounds `numbers` into the elements from `first` on.
    pub(super) fn write(&mut self, first: usize, numbers: &[f32]) {
        let size = self.dtype.size() as usize;
        let out = &mut self.bytes[first * size..][..numbers.len() * size];
        let source = cast_slice(numbers);
        if self.dtype == DType::F32 {
            return out.copy_from_slice(source);
        }
        cast(DType::F32, self.dtype, source, out);
        self.overflowed |= self.dtype == DType::F16 && overflows_f16(DType::F32, source, out);
    }
}
