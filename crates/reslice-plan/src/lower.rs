//! From an operator stack to copies.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use reslice_core::{
    Complaint, DType, ElementOp, Error, Kernel, Op, Pieces, Rank, Region, Replicas, Result, Span,
    Tensor, row_major_strides,
};
use smallvec::SmallVec;

use crate::choice::Compare;
use crate::lattice::Lattice;
use crate::tiling::Tiling;
use crate::{Choice, Comparison, Computation, Extent, Operand, Step, StridedCopy, Work};

/// One element of the widest dtype, which padding repeats.
static ZERO: LazyLock<Span> = LazyLock::new(|| Span::memory("zeros", [0; 16]));
/// Stands in for the buffer in which copies were compared, or a tile was computed.
static SCRATCH: LazyLock<Span> = LazyLock::new(|| Span::memory("scratch", []));
/// To compute fewer elements than this on their own costs more than to compute their unwanted neighbours too.
const LEAST_COMPUTED: u64 = 16 << 10;

/// The work that puts `elements` of `tensor`, counted row-major, at the start of a buffer.
///
/// Opens the files that hold them, and fails if any element has no holder.
pub fn lower(tensor: &Tensor, elements: Range<u64>, choice: &Choice) -> Result<Work> {
    Lowering::new(choice, None, Purpose::Run).run(tensor, elements)
}

/// As [`lower`] of the whole tensor, to see what it reads. Arithmetic is not cut into tiles, so do not run this work.
pub fn outline(tensor: &Tensor, choice: &Choice) -> Result<Work> {
    Lowering::new(choice, None, Purpose::Outline).run(tensor, 0..tensor.element_count())
}

/// As [`outline`], but replicas are not opened: their ranks are added to `groups`.
pub(crate) fn outline_up_to_replicas(
    tensor: &Tensor,
    groups: &mut BTreeSet<Vec<Rank>>,
) -> Result<Work> {
    Lowering::new(&Choice::default(), Some(groups), Purpose::Outline)
        .run(tensor, 0..tensor.element_count())
}

#[derive(Clone, Copy)]
enum Purpose {
    Run,
    Outline,
}

struct Lowering<'a> {
    choice: &'a Choice,
    groups: Option<&'a mut BTreeSet<Vec<Rank>>>,
    purpose: Purpose,
    work: Work,
    /// The element functions above the tensor at hand, outermost first.
    steps: SmallVec<[Step; 2]>,
}

impl<'a> Lowering<'a> {
    fn new(
        choice: &'a Choice,
        groups: Option<&'a mut BTreeSet<Vec<Rank>>>,
        purpose: Purpose,
    ) -> Self {
        Self {
            choice,
            groups,
            purpose,
            work: Work::default(),
            steps: SmallVec::new(),
        }
    }

    /// The work that fills a scratch buffer with the elements `wanted` of `tensor`.
    fn apart(&mut self, tensor: &Tensor, wanted: Lattice, rank: Option<Rank>) -> Result<Work> {
        let mut lowering = Lowering::new(self.choice, self.groups.as_deref_mut(), self.purpose);
        lowering.visit(tensor, wanted, rank)?;
        Ok(lowering.work)
    }

    fn run(mut self, tensor: &Tensor, elements: Range<u64>) -> Result<Work> {
        if let Some(why) = tensor.refusal() {
            return Err(why.clone());
        }
        if elements.end > tensor.element_count() {
            return Err(Error::invalid(format!(
                "{tensor} has no elements {elements:?}"
            )));
        }
        if !elements.is_empty() {
            Lattice::range(elements)
                .unflatten(tensor.shape(), &mut |part| self.visit(tensor, part, None))?;
        }
        Ok(self.work)
    }

    fn visit(&mut self, tensor: &Tensor, mut wanted: Lattice, rank: Option<Rank>) -> Result<()> {
        match tensor.op() {
            Op::Stored(stored) => self.copy(tensor, &stored.span, &stored.strides, &wanted, rank),
            Op::Zeros => self.copy(tensor, &ZERO, &vec![0; tensor.ndim()], &wanted, None),
            Op::Pieces(pieces) => self.pieces(tensor, pieces.as_ref(), &wanted, rank)?,
            Op::AnyReplica(replicas) => self.any_replica(tensor, replicas.as_ref(), wanted)?,
            Op::Matching { copies, complaint } => {
                let copies: Vec<_> = copies.iter().map(|copy| (copy.clone(), rank)).collect();
                self.matching(&copies, complaint.clone(), wanted)?;
            }
            Op::Slice { input, start } => {
                wanted
                    .start
                    .iter_mut()
                    .zip(start)
                    .for_each(|(index, shift)| *index += shift);
                self.visit(input, wanted, rank)?;
            }
            Op::Concat { inputs, dim, ends } => {
                let bounds = wanted.bounds(*dim);
                let first = ends.partition_point(|&end| end <= bounds.start);
                let ranges = inputs
                    .iter()
                    .zip(ends)
                    .skip(first)
                    .map(|(input, &end)| (input, end - input.shape()[*dim]..end));
                for (input, range) in ranges.take_while(|(_, range)| range.start < bounds.end) {
                    wanted
                        .clone()
                        .clip(*dim, &range, &mut |part| self.visit(input, part, rank))?;
                }
            }
            Op::Reshape(input) => {
                wanted
                    .flattened(tensor.shape())
                    .unflatten(input.shape(), &mut |part| self.visit(input, part, rank))?;
            }
            Op::Permute { input, dims } => self.visit(input, wanted.unpermuted(dims), rank)?,
            Op::Map { input, op } => {
                self.steps.push(Step {
                    op: *op,
                    dtype: tensor.dtype(),
                });
                self.visit(input, wanted, rank)?;
                self.steps.pop();
            }
            Op::Compute { kernel, .. } => self.compute(tensor, kernel, wanted, rank)?,
            Op::Refused(why) => return Err(why.as_ref().clone()),
        }
        Ok(())
    }

    fn copy(
        &mut self,
        tensor: &Tensor,
        span: &Span,
        strides: &[u64],
        wanted: &Lattice,
        rank: Option<Rank>,
    ) {
        let copy = self.strided_copy(tensor.dtype(), span, strides, wanted, rank);
        let last = self.work.copies.last_mut();
        if !last.is_some_and(|last| last.absorb(&copy)) {
            self.work.copies.push(copy);
        }
    }

    fn strided_copy(
        &self,
        dtype: DType,
        span: &Span,
        strides: &[u64],
        wanted: &Lattice,
        rank: Option<Rank>,
    ) -> StridedCopy {
        let size = dtype.size();
        let out_size = self.steps.first().map_or(size, |step| step.dtype.size());
        let first: u64 = wanted
            .start
            .iter()
            .zip(strides)
            .map(|(index, stride)| index * stride)
            .sum();
        let extents = wanted.runs.iter().map(|run| Extent {
            len: run.len,
            from: run.step * strides[run.dim] * size,
            to: run.out_step * out_size,
        });
        StridedCopy {
            source: span.source().clone(),
            offset: span.start() + first * size,
            out: wanted.out * out_size,
            extents: extents.collect(),
            dtype,
            steps: self.steps.iter().rev().copied().collect(),
            rank,
        }
        .simplified()
    }

    fn compute(
        &mut self,
        result: &Tensor,
        kernel: &Kernel,
        wanted: Lattice,
        rank: Option<Rank>,
    ) -> Result<()> {
        // The kernel does a cast of its result itself, so that each number is rounded once.
        let cast = self.steps.last().copied();
        let cast = cast.filter(|step| step.op == ElementOp::Cast);
        if cast.is_some() {
            self.steps.pop();
        }
        let dtype = cast.map_or(result.dtype(), |step| step.dtype);
        let tiling = Tiling::new(result, kernel);
        wanted.without_gaps(LEAST_COMPUTED, &mut |part| {
            let cover = tiling.cover(&part.hull());
            let mut tiles = Vec::new();
            match self.purpose {
                Purpose::Run => tiling.cut(cover, &mut tiles),
                Purpose::Outline => tiles.push(cover),
            }
            for tile in tiles {
                let placements = self.placements_from(&tile, dtype, &part)?;
                if placements.is_empty() {
                    continue;
                }
                let (reads, operands) = self.operands(result, kernel, &tile, rank)?;
                self.work.computations.push(Computation {
                    kernel: kernel.clone(),
                    tile,
                    dtype,
                    reads,
                    operands,
                    placements,
                });
            }
            Ok(())
        })?;
        self.steps.extend(cast);
        Ok(())
    }

    /// The copies that take those elements of `wanted` that lie in `tile` to the buffer.
    fn placements_from(
        &self,
        tile: &Region,
        dtype: DType,
        wanted: &Lattice,
    ) -> Result<Vec<StridedCopy>> {
        let strides = row_major_strides(&tile.shape());
        let mut placements = Vec::new();
        wanted.clone().within(tile, &mut |part| {
            placements.push(self.strided_copy(dtype, &SCRATCH, &strides, &part, None));
            Ok(())
        })?;
        Ok(placements)
    }

    /// What `tile` of `result` needs of each input, and the work that puts those end to end in a buffer.
    fn operands(
        &mut self,
        result: &Tensor,
        kernel: &Kernel,
        tile: &Region,
        rank: Option<Rank>,
    ) -> Result<(Work, Vec<Operand>)> {
        let mut reads = Work::default();
        let mut operands = Vec::new();
        let mut start = 0u64;
        for (index, input) in result.op().inputs().iter().enumerate() {
            let needed = kernel.needs(tile, index, input.shape());
            reads.append(self.apart(input, Lattice::region(&needed), rank)?, start);
            let end = start + needed.element_count() * input.dtype().size();
            operands.push(Operand {
                dtype: input.dtype(),
                shape: [0, 1].map(|dim| needed[dim].end - needed[dim].start),
                bytes: start..end,
            });
            start = end;
        }
        Ok((reads, operands))
    }

    fn pieces(
        &mut self,
        tensor: &Tensor,
        pieces: &dyn Pieces,
        wanted: &Lattice,
        rank: Option<Rank>,
    ) -> Result<()> {
        let hull = wanted.hull();
        let mut covered = 0;
        for piece in pieces.within(&hull)? {
            if !piece.region.fits(tensor.shape()) {
                return Err(Error::mismatch(format!(
                    "the piece {} lies outside {tensor}",
                    piece.region
                )));
            }
            check_holding(&piece.data, tensor, &piece.region.shape(), piece.rank)?;
            wanted.clone().within(&piece.region, &mut |part| {
                covered += part.element_count();
                self.visit(&piece.data, part, piece.rank.or(rank))
            })?;
        }
        match wanted.element_count() {
            count if count == covered => Ok(()),
            count => Err(Error::incomplete(format!(
                "its pieces hold {covered} of the {count} elements needed in {hull}"
            ))),
        }
    }

    fn any_replica(
        &mut self,
        tensor: &Tensor,
        replicas: &dyn Replicas,
        wanted: Lattice,
    ) -> Result<()> {
        if let Some(groups) = &mut self.groups {
            groups.insert(replicas.ranks());
            return Ok(());
        }
        let choice = self.choice;
        let ranks = replicas.ranks();
        let (chosen, copy) = first_copy(replicas, choice.order(&ranks))?;
        check_holding(&copy, tensor, tensor.shape(), Some(chosen))?;
        let mut copies = vec![(copy, Some(chosen))];
        for rank in choice
            .others(&ranks, chosen)
            .take_while(|_| replicas.must_match())
        {
            // The output does not need this rank, so a file that is absent or cut short is passed over.
            let Ok(Some(other)) = replicas.load(rank) else {
                continue;
            };
            check_holding(&other, tensor, tensor.shape(), Some(rank))?;
            copies.push((other, None));
            if !choice.compares_all() {
                break;
            }
        }
        match copies.as_slice() {
            [(only, rank)] => self.visit(only, wanted, *rank),
            _ => self.matching(&copies, "its replicas differ".into(), wanted),
        }
    }

    fn matching(
        &mut self,
        copies: &[(Tensor, Option<Rank>)],
        complaint: Complaint,
        wanted: Lattice,
    ) -> Result<()> {
        let Some((first, rank)) = copies.first() else {
            return Err(Error::incomplete("it has no copy"));
        };
        if copies.len() == 1 || self.choice.compare == Compare::Nothing {
            return self.visit(first, wanted, *rank);
        }
        let packed = wanted.clone().packed();
        let mut versions = Vec::with_capacity(copies.len());
        for (copy, rank) in copies {
            versions.push(self.apart(copy, packed.clone(), *rank)?);
        }
        let placement = self.placement(first.dtype(), wanted);
        self.work.comparisons.push(Comparison {
            byte_len: placement.source_len(),
            versions,
            placement,
            complaint,
        });
        Ok(())
    }

    /// The copy that takes the elements of `wanted` from their [packed](Lattice::packed) form to the buffer.
    fn placement(&self, dtype: DType, mut wanted: Lattice) -> StridedCopy {
        let out_size = self.steps.first().map_or(dtype, |step| step.dtype).size();
        wanted.runs.sort_unstable_by_key(|run| run.out_step);
        let mut extents = SmallVec::new();
        let mut from = dtype.size();
        for run in &wanted.runs {
            extents.push(Extent {
                len: run.len,
                from,
                to: run.out_step * out_size,
            });
            from *= run.len;
        }
        let source = SCRATCH.source().clone();
        let steps = self.steps.iter().rev().copied().collect();
        StridedCopy {
            source,
            offset: 0,
            out: wanted.out * out_size,
            extents,
            dtype,
            steps,
            rank: None,
        }
        .simplified()
    }
}

/// The first of `ranks` that has a copy.
fn first_copy(
    replicas: &dyn Replicas,
    ranks: impl Iterator<Item = Rank>,
) -> Result<(Rank, Tensor)> {
    let mut first_fault = None;
    for rank in ranks {
        match replicas.load(rank) {
            Ok(Some(copy)) => return Ok((rank, copy)),
            Ok(None) => {}
            Err(fault) => first_fault = first_fault.or(Some(fault)),
        }
    }
    Err(first_fault.unwrap_or_else(|| replicas.absent()))
}

/// Fails unless `held` has the dtype of `whole`, and this shape.
fn check_holding(held: &Tensor, whole: &Tensor, shape: &[u64], rank: Option<Rank>) -> Result<()> {
    if let Some(why) = held.refusal() {
        return Err(why.clone());
    }
    if (held.dtype(), held.shape()) == (whole.dtype(), shape) {
        return Ok(());
    }
    let holder = rank.map_or("a file".into(), |rank| format!("rank {rank}"));
    Err(Error::mismatch(format!(
        "{holder} holds {held} where {} {shape:?} is expected",
        whole.dtype()
    )))
}
