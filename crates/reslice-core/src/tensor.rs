//! Lazy tensors, and the constructors that keep their stacks sound.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::{
    Complaint, DType, Dims, ElementOp, Error, Op, Pieces, Region, Replicas, Result, Span, Stored,
};
use crate::{element_count, row_major_strides};

/// The most dimensions that a tensor may have; torch's own limit.
const NDIM_LIMIT: usize = 64;
/// The most bytes that one tensor may have, so that sums and offsets of them cannot overflow.
const BYTE_LIMIT: u64 = 1 << 48;
/// How much larger than its stored bytes a tensor may be, by strides that repeat elements.
const EXPANSION_LIMIT: u64 = 4 << 30;
/// The most operators in one stack.
const DEPTH_LIMIT: u16 = 256;

/// A dtype, a shape, and a stack of operators that says where the elements come from. Cheap to clone.
#[derive(Clone)]
pub struct Tensor(Arc<Node>);

struct Node {
    dtype: DType,
    depth: u16,
    is_computed: bool,
    shape: Dims,
    op: Op,
}

/// Where elements come from.
impl Tensor {
    /// Dense row-major elements that fill `span` exactly.
    pub fn stored(span: Span, dtype: DType, shape: Vec<u64>) -> Result<Self> {
        let needed = checked_byte_len(dtype, &shape).map_err(|error| error.within(span.name()))?;
        if needed != span.len() {
            let reason = format!(
                "{dtype} {shape:?} takes {needed} bytes, but {} are stored",
                span.len()
            );
            return Err(Error::damaged(span.name(), reason));
        }
        let strides = row_major_strides(&shape).into();
        Self::new(dtype, shape, Op::Stored(Stored { span, strides }))
    }

    /// A view of a storage, as torch keeps one. `offset` and `strides` count elements.
    pub fn strided(
        storage: &Span,
        dtype: DType,
        shape: Vec<u64>,
        offset: u64,
        mut strides: Vec<u64>,
    ) -> Result<Self> {
        let bytes =
            checked_byte_len(dtype, &shape).map_err(|error| error.within(storage.name()))?;
        let outside = || {
            let view = format!("{dtype} {shape:?} at offset {offset} with strides {strides:?}");
            Error::damaged(
                storage.name(),
                format!("{view} does not fit its storage of {} bytes", storage.len()),
            )
        };
        if strides.len() != shape.len() {
            return Err(outside());
        }
        if bytes == 0 {
            return Self::zeros(dtype, shape);
        }
        let reach = |reach: u64, (&len, &stride): (&u64, &u64)| {
            reach.checked_add((len - 1).checked_mul(stride)?)
        };
        let span = (shape.iter().zip(&strides).try_fold(1, reach))
            .and_then(|reach| {
                storage
                    .slice(
                        offset.checked_mul(dtype.size())?,
                        reach.checked_mul(dtype.size())?,
                    )
                    .ok()
            })
            .ok_or_else(outside)?;
        if bytes.saturating_sub(span.len()) > EXPANSION_LIMIT {
            let file = span.name();
            let stored = span.len();
            let reason = format!(
                "{file}: {stored} stored bytes expand to {bytes}, over {EXPANSION_LIMIT} more"
            );
            return Ok(Self::refused(dtype, shape, Error::limit(reason)));
        }
        // The stride of a dimension of length 1 can be anything, and must not take part in arithmetic.
        for (stride, &len) in strides.iter_mut().zip(&shape) {
            if len == 1 {
                *stride = 0;
            }
        }
        let strides = strides.into();
        Self::new(dtype, shape, Op::Stored(Stored { span, strides }))
    }

    /// All bytes 0: padding.
    pub fn zeros(dtype: DType, shape: Vec<u64>) -> Result<Self> {
        Self::new(dtype, shape, Op::Zeros)
    }

    /// A whole tensor that lies in pieces.
    pub fn from_pieces(
        dtype: DType,
        shape: Vec<u64>,
        pieces: impl Pieces + 'static,
    ) -> Result<Self> {
        Self::new(dtype, shape, Op::Pieces(Arc::new(pieces)))
    }

    /// A tensor that any one of several ranks can give.
    pub fn any_replica(
        dtype: DType,
        shape: Vec<u64>,
        replicas: impl Replicas + 'static,
    ) -> Result<Self> {
        Self::new(dtype, shape, Op::AnyReplica(Arc::new(replicas)))
    }

    /// Copies that must be equal byte for byte. Whoever reads the result compares them, and fails with `complaint`.
    pub fn matching(copies: Vec<Tensor>, complaint: impl Into<Complaint>) -> Result<Self> {
        let complaint = complaint.into();
        let first = copies
            .first()
            .ok_or_else(|| Error::incomplete("no rank holds a copy"))?
            .clone();
        if let Some(other) = copies
            .iter()
            .find(|copy| copy.dtype() != first.dtype() || copy.shape() != first.shape())
        {
            return Err(complaint.error(format_args!("one copy is {first} and another {other}")));
        }
        if copies.len() == 1 {
            return Ok(first);
        }
        Self::new(
            first.dtype(),
            first.shape().into(),
            Op::Matching { copies, complaint },
        )
    }

    /// A tensor that can be listed but not read. Selecting it fails with `why`.
    pub fn refused(dtype: DType, shape: Vec<u64>, why: Error) -> Self {
        let shape = if checked_byte_len(dtype, &shape).is_ok() {
            shape
        } else {
            Vec::new()
        };
        Self(Arc::new(Node {
            dtype,
            depth: 0,
            is_computed: false,
            shape: shape.into(),
            op: Op::Refused(Box::new(why)),
        }))
    }

    pub(crate) fn new(dtype: DType, shape: Vec<u64>, op: Op) -> Result<Self> {
        checked_byte_len(dtype, &shape)?;
        let inputs = op.inputs();
        // A refusal must outlive edits that leave none of its elements.
        if let Some(why) = inputs.iter().find_map(Self::refusal) {
            return Ok(Self::refused(dtype, shape, why.clone()));
        }
        let depth = inputs
            .iter()
            .map(|input| input.0.depth + 1)
            .max()
            .unwrap_or(0);
        if depth > DEPTH_LIMIT {
            return Err(Error::limit(format!(
                "more than {DEPTH_LIMIT} edits of one tensor"
            )));
        }
        let is_computed = matches!(op, Op::Compute { .. }) || inputs.iter().any(Self::is_computed);
        Ok(Self(Arc::new(Node {
            dtype,
            depth,
            is_computed,
            shape: shape.into(),
            op,
        })))
    }
}

/// Edits, none of which reads anything.
impl Tensor {
    /// The elements in `region`.
    pub fn slice(&self, region: &Region) -> Result<Self> {
        if !region.fits(self.shape()) {
            return Err(Error::mismatch(format!(
                "the region {region} lies outside the shape {:?}",
                self.shape()
            )));
        }
        let shape = region.shape();
        let start = region.start();
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let op = match self.op() {
            Op::Slice {
                input,
                start: outer,
            } => Op::Slice {
                input: input.clone(),
                start: start.iter().zip(outer).map(|(a, b)| a + b).collect(),
            },
            _ => Op::Slice {
                input: self.clone(),
                start,
            },
        };
        Self::new(self.dtype(), shape, op)
    }

    /// The elements whose index along `dim` is in `range`.
    pub fn narrow(&self, dim: usize, range: Range<u64>) -> Result<Self> {
        self.len_of(dim)?;
        self.slice(&Region::whole(self.shape()).with(dim, range))
    }

    /// `inputs` end to end along `dim`. They must agree in dtype and in every other dimension.
    pub fn concat(mut inputs: Vec<Tensor>, dim: usize) -> Result<Self> {
        let first = inputs
            .first()
            .ok_or_else(|| Error::mismatch("there is nothing to join"))?
            .clone();
        first.len_of(dim)?;
        let agrees = |other: &Tensor| {
            let mut lengths = other.shape().iter().zip(first.shape()).enumerate();
            (other.dtype(), other.ndim()) == (first.dtype(), first.ndim())
                && lengths.all(|(d, (a, b))| d == dim || a == b)
        };
        if let Some(other) = inputs.iter().find(|other| !agrees(other)) {
            return Err(Error::mismatch(format!(
                "cannot join {first} and {other} along dimension {dim}"
            )));
        }
        inputs.retain(|input| input.shape()[dim] > 0 || input.refusal().is_some());
        if inputs.len() <= 1 {
            return Ok(inputs.pop().unwrap_or(first));
        }
        let mut shape = first.shape().to_vec();
        shape[dim] = 0;
        let mut ends = Vec::with_capacity(inputs.len());
        for input in &inputs {
            shape[dim] = shape[dim].saturating_add(input.shape()[dim]);
            ends.push(shape[dim]);
        }
        let ends = ends.into();
        Self::new(first.dtype(), shape, Op::Concat { inputs, dim, ends })
    }

    /// The same elements, in row-major order, in another shape.
    pub fn reshape(&self, shape: Vec<u64>) -> Result<Self> {
        if element_count(&shape) != Some(self.element_count()) {
            return Err(Error::mismatch(format!(
                "cannot view {:?} as {shape:?}",
                self.shape()
            )));
        }
        let input = if let Op::Reshape(input) = self.op() {
            input
        } else {
            self
        };
        if shape == input.shape() {
            return Ok(input.clone());
        }
        Self::new(self.dtype(), shape, Op::Reshape(input.clone()))
    }

    /// The same elements in one dimension.
    pub fn flatten(&self) -> Result<Self> {
        self.reshape(vec![self.element_count()])
    }

    /// Dimension `d` of the result is dimension `dims[d]` of this.
    pub fn permute(&self, dims: Vec<usize>) -> Result<Self> {
        if dims.len() != self.ndim() || !(0..self.ndim()).all(|dim| dims.contains(&dim)) {
            return Err(Error::mismatch(format!(
                "{dims:?} is no order of the dimensions of {:?}",
                self.shape()
            )));
        }
        let shape = dims.iter().map(|&dim| self.shape()[dim]).collect();
        Self::new(
            self.dtype(),
            shape,
            Op::Permute {
                input: self.clone(),
                dims,
            },
        )
    }

    /// The values in another dtype. Both must be [wide floats](DType::is_wide_float), unless they are the same.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        if !(dtype.is_wide_float() && self.dtype().is_wide_float()) {
            return Err(Error::unsupported(format!(
                "cannot cast {} to {dtype}",
                self.dtype()
            )));
        }
        Self::new(
            dtype,
            self.shape().into(),
            Op::Map {
                input: self.clone(),
                op: ElementOp::Cast,
            },
        )
    }

    /// `op` applied to each element, in the same dtype.
    pub fn map(&self, op: ElementOp) -> Result<Self> {
        use DType::{I8, I16, I32, I64, U8};
        let dtype = self.dtype();
        let negatable = dtype.is_wide_float()
            || dtype.is_complex()
            || matches!(dtype, U8 | I8 | I16 | I32 | I64);
        match op {
            ElementOp::Cast => Ok(self.clone()),
            ElementOp::Conj if !dtype.is_complex() => Ok(self.clone()),
            ElementOp::AddOne | ElementOp::SubtractOne if !dtype.is_wide_float() => {
                Err(Error::unsupported(format!("cannot add 1 to {dtype}")))
            }
            ElementOp::Neg if !negatable => {
                Err(Error::unsupported(format!("cannot negate {dtype}")))
            }
            _ => Self::new(
                dtype,
                self.shape().into(),
                Op::Map {
                    input: self.clone(),
                    op,
                },
            ),
        }
    }
}

/// What it is.
impl Tensor {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Its length in each dimension.
    pub fn shape(&self) -> &[u64] {
        &self.0.shape
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.0.shape.len()
    }

    /// Its length in `dim`, or an error if it has no such dimension.
    pub fn len_of(&self, dim: usize) -> Result<u64> {
        let lacking = || {
            Error::mismatch(format!(
                "the shape {:?} has no dimension {dim}",
                self.shape()
            ))
        };
        self.shape().get(dim).copied().ok_or_else(lacking)
    }

    /// The number of elements.
    pub fn element_count(&self) -> u64 {
        self.shape().iter().product()
    }

    /// Its size when written densely.
    pub fn byte_len(&self) -> u64 {
        self.element_count() * self.dtype().size()
    }

    /// The top of its stack.
    pub fn op(&self) -> &Op {
        &self.0.op
    }

    /// Whether its stack has [arithmetic](crate::Kernel) in it.
    pub fn is_computed(&self) -> bool {
        self.0.is_computed
    }

    /// Why it cannot be read, if that is known without opening anything.
    pub fn refusal(&self) -> Option<&Error> {
        if let Op::Refused(why) = self.op() {
            Some(why)
        } else {
            None
        }
    }

    /// Equal for clones of one tensor, and for no others while it lives. Tied weights are clones.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    /// Whether the two are clones of one tensor.
    pub fn same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Op {
    /// The tensors right below this operator, apart from those that are found on demand.
    pub fn inputs(&self) -> &[Tensor] {
        match self {
            Self::Matching { copies: inputs, .. }
            | Self::Concat { inputs, .. }
            | Self::Compute { inputs, .. } => inputs,
            Self::Slice { input, .. }
            | Self::Reshape(input)
            | Self::Permute { input, .. }
            | Self::Map { input, .. } => std::slice::from_ref(input),
            Self::Stored(_)
            | Self::Zeros
            | Self::Pieces(_)
            | Self::AnyReplica(_)
            | Self::Refused(_) => &[],
        }
    }
}

fn checked_byte_len(dtype: DType, shape: &[u64]) -> Result<u64> {
    if shape.len() > NDIM_LIMIT {
        return Err(Error::limit(format!(
            "a tensor has {} dimensions, over the limit of {NDIM_LIMIT}",
            shape.len()
        )));
    }
    // Dimensions of length 0 count as 1 here, so that no partial product of a valid shape overflows.
    let bound = shape
        .iter()
        .try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len.max(1)));
    match bound.filter(|&bytes| bytes <= BYTE_LIMIT) {
        Some(bytes) => Ok(if shape.contains(&0) { 0 } else { bytes }),
        None => Err(Error::limit(format!(
            "{dtype} {shape:?} is over the limit of {BYTE_LIMIT} bytes for one tensor"
        ))),
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype(), self.shape())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({self})")
    }
}
