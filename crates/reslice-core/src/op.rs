//! The operators that a tensor's stack is made of.

use std::fmt::Display;
use std::sync::Arc;

use crate::{Dims, Error, Kernel, Message, Region, Result, Span, Tensor, message};

/// A process of a training job.
pub type Rank = u32;

/// How a [`Tensor`]'s elements come about. Readers and edits use `Tensor`'s constructors; the planner matches on this.
pub enum Op {
    /// They lie in a file, or in memory.
    Stored(Stored),
    /// All bytes are 0.
    Zeros,
    /// They lie in pieces that are found on demand.
    Pieces(Arc<dyn Pieces>),
    /// Several ranks hold them. Any will do, and a job compares it with one other.
    AnyReplica(Arc<dyn Replicas>),
    /// Several copies hold them, and must be equal byte for byte.
    Matching {
        /// The first is the one read.
        copies: Vec<Tensor>,
        /// What to tell the user if they differ.
        complaint: Complaint,
    },
    /// A box of `input`.
    Slice {
        /// The tensor that is cut.
        input: Tensor,
        /// The box's first corner.
        start: Vec<u64>,
    },
    /// Tensors end to end.
    Concat {
        /// The tensors, none of them empty along `dim`.
        inputs: Vec<Tensor>,
        /// The dimension along which they follow each other.
        dim: usize,
        /// Where each input ends along `dim`.
        ends: Box<[u64]>,
    },
    /// The same elements in row-major order, in another shape.
    Reshape(Tensor),
    /// The dimensions of `input` in another order.
    Permute {
        /// The tensor whose dimensions are reordered.
        input: Tensor,
        /// Dimension `d` of the result is dimension `dims[d]` of the input.
        dims: Vec<usize>,
    },
    /// A function of each element of `input`.
    Map {
        /// The tensor whose elements are changed.
        input: Tensor,
        /// The function.
        op: ElementOp,
    },
    /// A matrix that is computed from other matrices.
    Compute {
        /// Those, in the order that the kernel names them.
        inputs: Vec<Tensor>,
        /// The arithmetic.
        kernel: Kernel,
    },
    /// They cannot be had. This is an error only if the tensor is selected.
    Refused(Box<Error>),
}

/// What to tell the user if copies that must match do not.
#[derive(Clone, Debug)]
pub struct Complaint {
    text: Arc<Message>,
    is_damage: bool,
}

impl Complaint {
    /// About pieces that are compared only for want of a rule. That they differ is no sign of damage.
    pub fn unknown_cut(text: impl Into<Message>) -> Self {
        Self {
            text: Arc::new(text.into()),
            is_damage: false,
        }
    }

    /// The same kind of complaint, with `text` in front.
    pub fn after(&self, text: impl Display) -> Self {
        Self {
            text: Arc::new(message!("{text}{}", &*self.text)),
            is_damage: self.is_damage,
        }
    }

    /// The error for a difference, which `found` describes.
    pub fn error(&self, found: impl Display) -> Error {
        let message = message!("{found}: {}", &*self.text);
        if self.is_damage {
            Error::mismatch(message)
        } else {
            Error::unknown_cut(message)
        }
    }

    /// Whether the pieces are known to be copies, so that a caller who allows damage may take the first.
    pub fn is_damage(&self) -> bool {
        self.is_damage
    }
}

impl<T: Into<Message>> From<T> for Complaint {
    fn from(text: T) -> Self {
        Self {
            text: Arc::new(text.into()),
            is_damage: true,
        }
    }
}

/// Elements in a span: element `(i0, i1, ...)` is the span's element `sum(i_k * strides[k])`.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The bytes, from the first element on.
    pub span: Span,
    /// In elements, one for each dimension.
    pub strides: Dims,
}

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementOp {
    /// To the dtype of the result: nearest, ties to even.
    Cast,
    /// From big-endian. Each half of a complex number is swapped on its own.
    SwapBytes,
    /// Negation.
    Neg,
    /// The complex conjugate.
    Conj,
    /// Plus 1, rounded once.
    AddOne,
    /// Minus 1, rounded once.
    SubtractOne,
}

/// A region of a tensor, and its elements.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Where in the whole tensor it belongs.
    pub region: Region,
    /// A tensor of the region's shape and the whole tensor's dtype.
    pub data: Tensor,
    /// The rank that holds it, where one does.
    pub rank: Option<Rank>,
}

/// Finds the pieces of one tensor, and opens their files when they are first needed.
///
/// It is asked once for every block that is copied, from many threads: answer by arithmetic or from an index
/// (see [`Tiles`](crate::Tiles)), and keep what was costly to find.
pub trait Pieces: Send + Sync {
    /// The pieces that `region` touches, uncut. They must not overlap. The planner refuses a region that they do
    /// not cover, but an error from here can say more: the rank or the file that is absent.
    fn within(&self, region: &Region) -> Result<Vec<Piece>>;
}

/// The ranks that may hold one and the same tensor. The planner chooses among them, so as to open few files.
pub trait Replicas: Send + Sync {
    /// Those ranks, ascending. Opens nothing.
    fn ranks(&self) -> Vec<Rank>;
    /// That rank's copy, or `None` if it has none. After `None` or an error the planner tries the next rank.
    fn load(&self, rank: Rank) -> Result<Option<Tensor>>;
    /// What to report if no rank has a copy.
    fn absent(&self) -> Error;
    /// Whether copies that differ are damaged. Each rank may have its own values of a buffer.
    fn must_match(&self) -> bool {
        true
    }
}
