//! The elements wanted of a tensor, in a form that survives every operator.
//!
//! A box does not: columns 1..3 of a 4 x 5 tensor are four separate ranges of its flat form. As a lattice they stay
//! one thing, "from 1: 4 steps of 5, and within each 2 steps of 1", so a column cut of a flat partition is one copy
//! for each piece and not one for each row.

use std::ops::Range;

use reslice_core::{Region, Result, row_major_strides};
use smallvec::{SmallVec, smallvec};

/// Takes each part of a lattice that had to be cut.
type Emit<'a> = &'a mut dyn FnMut(Lattice) -> Result<()>;

/// A set of a tensor's elements, and the place of each in the output. Never empty.
///
/// The runs along one dimension nest: each step is longer than all shorter runs reach together.
#[derive(Clone, Debug)]
pub(crate) struct Lattice {
    /// The index of the first element.
    pub(crate) start: SmallVec<[u64; 4]>,
    pub(crate) runs: SmallVec<[Run; 4]>,
    /// The first element's place in the output, in elements.
    pub(crate) out: u64,
}

/// `len` (at least 2) positions, `step` apart along `dim` and `out_step` apart in the output.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) len: u64,
    pub(crate) dim: usize,
    pub(crate) step: u64,
    pub(crate) out_step: u64,
}

impl Run {
    fn reach(&self) -> u64 {
        (self.len - 1) * self.step
    }
}

impl Lattice {
    /// A non-empty range of a 1-D tensor, going to the start of the output.
    pub(crate) fn range(elements: Range<u64>) -> Self {
        let run = Run {
            len: elements.end - elements.start,
            dim: 0,
            step: 1,
            out_step: 1,
        };
        Self {
            start: smallvec![elements.start],
            runs: [run].into_iter().filter(|run| run.len > 1).collect(),
            out: 0,
        }
    }

    /// A non-empty box, going to the start of the output in row-major order.
    pub(crate) fn region(region: &Region) -> Self {
        let shape = region.shape();
        let runs = shape.iter().zip(row_major_strides(&shape)).enumerate();
        let runs = runs.map(|(dim, (&len, out_step))| Run {
            len,
            dim,
            step: 1,
            out_step,
        });
        Self {
            start: region.start().into(),
            runs: runs.filter(|run| run.len > 1).collect(),
            out: 0,
        }
    }

    /// Cuts it apart where it skips most rows of a matrix, unless the parts would have under `least` elements.
    pub(crate) fn without_gaps(self, least: u64, emit: Emit) -> Result<()> {
        let rows = self.bounds(0);
        let row_runs = self.runs.iter().filter(|run| run.dim == 0);
        let rows_taken: u64 = row_runs.map(|run| run.len).product();
        let is_sparse = 2 * rows_taken <= rows.end - rows.start;
        match self.longest_step(|run| run.dim == 0) {
            Some((index, run)) if is_sparse && self.element_count() / run.len >= least => (0..run
                .len)
                .try_for_each(|at| self.part(index, at..at + 1).without_gaps(least, emit)),
            _ => emit(self),
        }
    }

    pub(crate) fn element_count(&self) -> u64 {
        self.runs.iter().map(|run| run.len).product()
    }

    /// The least range along `dim` that holds every element.
    pub(crate) fn bounds(&self, dim: usize) -> Range<u64> {
        let reach: u64 = self
            .runs
            .iter()
            .filter(|run| run.dim == dim)
            .map(Run::reach)
            .sum();
        self.start[dim]..self.start[dim] + reach + 1
    }

    /// The least box that holds every element.
    pub(crate) fn hull(&self) -> Region {
        (0..self.start.len()).map(|dim| self.bounds(dim)).collect()
    }

    /// The same elements, packed at the start of the output.
    pub(crate) fn packed(mut self) -> Self {
        self.runs.sort_unstable_by_key(|run| run.out_step);
        let mut out_step = 1;
        for run in &mut self.runs {
            run.out_step = out_step;
            out_step *= run.len;
        }
        Self { out: 0, ..self }
    }

    /// The same elements of the input of a permutation whose dimension `d` is the input's `dims[d]`.
    pub(crate) fn unpermuted(mut self, dims: &[usize]) -> Self {
        for (&dim, start) in dims.iter().zip(self.start.clone()) {
            self.start[dim] = start;
        }
        self.runs.iter_mut().for_each(|run| run.dim = dims[run.dim]);
        self
    }

    /// The same elements of the flat form of a tensor of this shape.
    pub(crate) fn flattened(mut self, shape: &[u64]) -> Self {
        let strides = row_major_strides(shape);
        self.start = smallvec![
            self.start
                .iter()
                .zip(&strides)
                .map(|(index, stride)| index * stride)
                .sum()
        ];
        self.runs
            .iter_mut()
            .for_each(|run| (run.step, run.dim) = (run.step * strides[run.dim], 0));
        self.runs.sort_unstable_by_key(|run| run.step);
        self.runs.dedup_by(|outer, inner| {
            let continues = outer.step == inner.step * inner.len
                && outer.out_step == inner.out_step * inner.len;
            inner.len *= if continues { outer.len } else { 1 };
            continues
        });
        self
    }

    /// The same elements, given in flat form, of a tensor of this shape.
    pub(crate) fn unflatten(mut self, shape: &[u64], emit: Emit) -> Result<()> {
        let first = self.start[0];
        self.start = smallvec![0; shape.len()];
        let Some(last) = shape.len().checked_sub(1) else {
            return emit(self);
        };
        self.start[last] = first;
        self.runs.iter_mut().for_each(|run| run.dim = last);
        self.carry(shape, last, emit)
    }

    /// Dimension `dim` holds a flat index over dimensions `0..=dim`: carries what exceeds its length to the left.
    fn carry(mut self, shape: &[u64], dim: usize, emit: Emit) -> Result<()> {
        if dim == 0 {
            return emit(self);
        }
        let row = shape[dim];
        let within_row = |run: &Run| run.dim == dim && !run.step.is_multiple_of(row);
        let column = self.start[dim] % row;
        let reach: u64 = self
            .runs
            .iter()
            .filter(|run| within_row(run))
            .map(Run::reach)
            .sum();
        let Some((index, run)) = self
            .longest_step(within_row)
            .filter(|_| column + reach >= row)
        else {
            self.start[dim - 1] = self.start[dim] / row;
            self.start[dim] = column;
            for run in self
                .runs
                .iter_mut()
                .filter(|run| run.dim == dim && run.step.is_multiple_of(row))
            {
                run.dim = dim - 1;
                run.step /= row;
            }
            return self.carry(shape, dim - 1, emit);
        };
        if !row.is_multiple_of(run.step) || column % run.step + (reach - run.reach()) >= run.step {
            // The run falls differently on each row, so there is no way but one position at a time.
            return (0..run.len)
                .try_for_each(|at| self.part(index, at..at + 1).carry(shape, dim, emit));
        }
        // The rest of the first row, whole rows, and the start of the last row.
        let per_row = row / run.step;
        let head = ((per_row - column / run.step) % per_row).min(run.len);
        let rows = (run.len - head) / per_row;
        let tail = head + rows * per_row;
        if head > 0 {
            self.part(index, 0..head).carry(shape, dim, emit)?;
        }
        if rows > 0 {
            let mut body = self.part(index, head..head + per_row);
            body.runs.extend((rows > 1).then_some(Run {
                len: rows,
                dim,
                step: row,
                out_step: run.out_step * per_row,
            }));
            body.carry(shape, dim, emit)?;
        }
        if tail < run.len {
            self.part(index, tail..run.len).carry(shape, dim, emit)?;
        }
        Ok(())
    }

    /// The elements that lie in `region`, with their indices counted from its corner.
    pub(crate) fn within(self, region: &[Range<u64>], emit: Emit) -> Result<()> {
        let Some((last, before)) = region.split_last() else {
            return emit(self);
        };
        self.within(before, &mut |part| part.clip(before.len(), last, emit))
    }

    /// The elements whose index along `dim` is in `range`, with that index counted from the range's start.
    pub(crate) fn clip(mut self, dim: usize, range: &Range<u64>, emit: Emit) -> Result<()> {
        let bounds = self.bounds(dim);
        if bounds.end <= range.start || range.end <= bounds.start || range.is_empty() {
            return Ok(());
        }
        let sticks_out = bounds.start < range.start || range.end < bounds.end;
        let Some((index, run)) = self
            .longest_step(|run| run.dim == dim)
            .filter(|_| sticks_out)
        else {
            self.start[dim] -= range.start;
            return emit(self);
        };
        // Positions `from..to` of the outermost run lie wholly inside, and the one on each side may in part.
        let first_end = bounds.end - run.reach();
        let from = range.start.saturating_sub(bounds.start).div_ceil(run.step);
        let to = range
            .end
            .checked_sub(first_end)
            .map_or(0, |room| (room / run.step + 1).min(run.len));
        let parts = [
            from.saturating_sub(1)..from,
            from..to,
            to.max(from)..(to + 1).min(run.len),
        ];
        parts
            .into_iter()
            .filter(|part| !part.is_empty())
            .try_for_each(|part| self.part(index, part).clip(dim, range, emit))
    }

    fn longest_step(&self, eligible: impl Fn(&Run) -> bool) -> Option<(usize, Run)> {
        self.runs
            .iter()
            .copied()
            .enumerate()
            .filter(|(_, run)| eligible(run))
            .max_by_key(|(_, run)| run.step)
    }

    /// Only these positions of run `index`.
    fn part(&self, index: usize, positions: Range<u64>) -> Self {
        let mut part = self.clone();
        let run = self.runs[index];
        part.start[run.dim] += positions.start * run.step;
        part.out += positions.start * run.out_step;
        part.runs[index].len = positions.end - positions.start;
        part.runs.retain(|run| run.len > 1);
        part
    }
}
