//! What lowering gives: copies with strides on both sides.

use std::ops::Range;
use std::sync::Arc;

use reslice_core::{Complaint, DType, ElementOp, Kernel, Rank, Region};
use reslice_store::Source;
use smallvec::SmallVec;

/// All that must be done to fill one buffer.
#[derive(Default)]
pub struct Work {
    /// These, the comparisons and the computations together write each byte of the buffer once.
    pub copies: Vec<StridedCopy>,
    /// The elements that are read from several places.
    pub comparisons: Vec<Comparison>,
    /// The elements that come from arithmetic.
    pub computations: Vec<Computation>,
}

/// One tile of a computed matrix.
pub struct Computation {
    /// The arithmetic.
    pub kernel: Kernel,
    /// The part of the matrix that is computed.
    pub tile: Region,
    /// What the result is rounded to.
    pub dtype: DType,
    /// Fills a scratch buffer with the operands.
    pub reads: Work,
    /// What the tile needs of each of the kernel's inputs.
    pub operands: Vec<Operand>,
    /// How the wanted elements of the tile go to the work's buffer: at least one. Their source stands in for the tile.
    pub placements: Vec<StridedCopy>,
}

/// A dense matrix in the scratch buffer of a [`Computation`].
pub struct Operand {
    /// The type of its elements.
    pub dtype: DType,
    /// Its rows and columns.
    pub shape: [u64; 2],
    /// Where in the buffer it lies.
    pub bytes: Range<u64>,
}

impl Computation {
    /// The size of the scratch buffer for the operands.
    pub fn input_len(&self) -> u64 {
        self.operands.last().map_or(0, |operand| operand.bytes.end)
    }

    /// The size of the tile.
    pub fn result_len(&self) -> u64 {
        self.tile.element_count() * self.dtype.size()
    }
}

/// Several ways to fill a scratch buffer, which must give the same bytes.
pub struct Comparison {
    /// The size of the scratch buffer.
    pub byte_len: u64,
    /// The ways, at least two.
    pub versions: Vec<Work>,
    /// How the first one's bytes then go to the work's buffer. Its source only stands in for the scratch buffer.
    pub placement: StridedCopy,
    /// What to say if they differ.
    pub complaint: Complaint,
}

/// Elements of one source that go to a buffer. Offsets and strides count bytes.
#[derive(Clone)]
pub struct StridedCopy {
    /// Where they lie.
    pub source: Arc<dyn Source>,
    /// The first element's offset in the source.
    pub offset: u64,
    /// The first element's offset in the buffer.
    pub out: u64,
    /// The loops, outermost in the buffer first. None for a single element.
    pub extents: SmallVec<[Extent; 3]>,
    /// The type of the elements in the source.
    pub dtype: DType,
    /// What is done to each element on the way, in order.
    pub steps: SmallVec<[Step; 2]>,
    /// The rank that holds them, where one does.
    pub rank: Option<Rank>,
}

/// One loop of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// How often it runs.
    pub len: u64,
    /// Its stride in the source.
    pub from: u64,
    /// Its stride in the buffer.
    pub to: u64,
}

/// A function of each element, and the dtype of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The function.
    pub op: ElementOp,
    /// The dtype after it.
    pub dtype: DType,
}

impl StridedCopy {
    /// The type of the elements in the buffer.
    pub fn out_dtype(&self) -> DType {
        self.steps.last().map_or(self.dtype, |step| step.dtype)
    }

    /// The number of elements.
    pub fn element_count(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).product()
    }

    /// How many of the source's bytes it takes.
    pub fn source_len(&self) -> u64 {
        self.element_count() * self.dtype.size()
    }

    /// The least range of the source that holds them.
    pub fn source_range(&self) -> Range<u64> {
        let reach: u64 = self
            .extents
            .iter()
            .map(|extent| (extent.len - 1) * extent.from)
            .sum();
        self.offset..self.offset + reach + self.dtype.size()
    }

    /// Equal for copies from the same source.
    pub fn source_id(&self) -> usize {
        source_id(&self.source)
    }

    /// Whether the elements follow each other on both sides.
    pub(crate) fn is_run(&self) -> bool {
        match self.extents.as_slice() {
            [] => true,
            [only] => (only.from, only.to) == (self.dtype.size(), self.out_dtype().size()),
            _ => false,
        }
    }

    /// Whether it is a run of bytes that go through unchanged.
    pub fn is_plain(&self) -> bool {
        self.steps.is_empty() && self.is_run()
    }

    /// Whether it writes the element at byte `offset` of the buffer.
    pub fn writes(&self, offset: u64) -> bool {
        let within =
            |rest: u64, extent: &Extent| (rest / extent.to < extent.len).then(|| rest % extent.to);
        offset
            .checked_sub(self.out)
            .and_then(|rest| self.extents.iter().try_fold(rest, within))
            == Some(0)
    }

    /// Orders the loops, and joins those that continue each other on both sides.
    pub(crate) fn simplified(mut self) -> Self {
        self.extents.sort_unstable_by_key(|extent| extent.to);
        self.extents.dedup_by(|outer, inner| {
            let continues =
                outer.from == inner.from * inner.len && outer.to == inner.to * inner.len;
            inner.len *= if continues { outer.len } else { 1 };
            continues
        });
        self.extents.reverse();
        self
    }

    /// Takes in `next`, if both are runs and it starts where this ends.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let count = self.element_count();
        let from = self.dtype.size();
        let to = self.out_dtype().size();
        let follows = (self.offset + count * from, self.out + count * to)
            == (next.offset, next.out)
            && (self.source_id(), self.dtype, self.rank, &self.steps)
                == (next.source_id(), next.dtype, next.rank, &next.steps)
            && self.is_run()
            && next.is_run();
        if follows {
            self.extents = smallvec::smallvec![Extent {
                len: count + next.element_count(),
                from,
                to
            }];
        }
        follows
    }
}

pub(crate) fn source_id(source: &Arc<dyn Source>) -> usize {
    Arc::as_ptr(source).cast::<()>() as usize
}

impl Work {
    /// Every copy, those of the comparisons and computations too.
    pub fn for_each_copy(&self, visit: &mut impl FnMut(&StridedCopy)) {
        self.copies.iter().for_each(&mut *visit);
        for version in self
            .comparisons
            .iter()
            .flat_map(|comparison| &comparison.versions)
        {
            version.for_each_copy(visit);
        }
        for computation in &self.computations {
            computation.reads.for_each_copy(visit);
        }
    }

    /// The copies whose bytes end up in the buffer, or in its arithmetic.
    pub(crate) fn used_copies(&self) -> Vec<&StridedCopy> {
        let compared = self
            .comparisons
            .iter()
            .flat_map(|comparison| comparison.versions[0].used_copies());
        let computed = self
            .computations
            .iter()
            .flat_map(|computation| computation.reads.used_copies());
        self.copies.iter().chain(compared).chain(computed).collect()
    }

    /// Takes in `other`, whose buffer starts at byte `offset` of this one's.
    pub fn append(&mut self, other: Self, offset: u64) {
        for mut copy in other.copies {
            copy.out += offset;
            self.copies.push(copy);
        }
        for mut comparison in other.comparisons {
            comparison.placement.out += offset;
            self.comparisons.push(comparison);
        }
        for mut computation in other.computations {
            for placement in &mut computation.placements {
                placement.out += offset;
            }
            self.computations.push(computation);
        }
    }
}
