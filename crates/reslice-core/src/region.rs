//! Boxes of tensors.

use std::fmt;
use std::ops::{Deref, Range};

/// A box of a tensor: a half-open range in each dimension. A scalar's only region has no ranges.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region(Vec<Range<u64>>);

impl Region {
    /// All of a tensor of this shape.
    pub fn whole(shape: &[u64]) -> Self {
        shape.iter().map(|&len| 0..len).collect()
    }

    /// The box of `shape` whose first corner is `start`.
    pub fn at(start: &[u64], shape: &[u64]) -> Self {
        start
            .iter()
            .zip(shape)
            .map(|(&start, &len)| start..start.saturating_add(len))
            .collect()
    }

    /// Its first corner.
    pub fn start(&self) -> Vec<u64> {
        self.iter().map(|range| range.start).collect()
    }

    /// Its length in each dimension.
    pub fn shape(&self) -> Vec<u64> {
        self.lengths().collect()
    }

    /// How many elements it holds, or `u64::MAX` if more.
    pub fn element_count(&self) -> u64 {
        self.lengths().fold(1, u64::saturating_mul)
    }

    /// Whether it holds no elements.
    pub fn is_void(&self) -> bool {
        self.iter().any(Range::is_empty)
    }

    /// Whether it lies within a tensor of this shape.
    pub fn fits(&self, shape: &[u64]) -> bool {
        self.len() == shape.len()
            && self
                .iter()
                .zip(shape)
                .all(|(range, &len)| range.start <= range.end && range.end <= len)
    }

    /// Whether some element is in both.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.iter()
            .zip(other.iter())
            .all(|(a, b)| a.start.max(b.start) < a.end.min(b.end))
    }

    /// The elements in both, if there are any.
    pub(crate) fn intersect(&self, other: &Self) -> Option<Self> {
        let common = self
            .iter()
            .zip(other.iter())
            .map(|(a, b)| a.start.max(b.start)..a.end.min(b.end));
        self.overlaps(other).then(|| common.collect())
    }

    /// The same box with another range in dimension `dim`.
    pub fn with(&self, dim: usize, range: Range<u64>) -> Self {
        self.iter()
            .enumerate()
            .map(|(d, old)| if d == dim { range.clone() } else { old.clone() })
            .collect()
    }

    fn lengths(&self) -> impl Iterator<Item = u64> {
        self.iter()
            .map(|range| range.end.saturating_sub(range.start))
    }
}

impl Deref for Region {
    type Target = [Range<u64>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl From<Vec<Range<u64>>> for Region {
    fn from(ranges: Vec<Range<u64>>) -> Self {
        Self(ranges)
    }
}

impl FromIterator<Range<u64>> for Region {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        Self(ranges.into_iter().collect())
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges: Vec<_> = self
            .iter()
            .map(|range| format!("{}:{}", range.start, range.end))
            .collect();
        write!(f, "[{}]", ranges.join(", "))
    }
}

/// The product of `shape`, unless it overflows.
pub fn element_count(shape: &[u64]) -> Option<u64> {
    shape
        .iter()
        .try_fold(1u64, |count, &len| count.checked_mul(len))
}

/// The strides, in elements, of a dense row-major tensor of this shape.
pub fn row_major_strides(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1u64; shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim].saturating_mul(shape[dim].max(1));
    }
    strides
}
