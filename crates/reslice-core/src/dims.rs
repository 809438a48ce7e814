//! A number for each dimension of a tensor.

use std::fmt;
use std::ops::Deref;

/// Most tensors are vectors or matrices.
const INLINE: usize = 2;

/// A shape or its strides, read as a slice. Those of a matrix take no allocation, since a job may have millions.
#[derive(Clone)]
pub struct Dims(Numbers);

#[derive(Clone)]
enum Numbers {
    Few { len: u8, numbers: [u64; INLINE] },
    Many(Box<[u64]>),
}

impl From<Vec<u64>> for Dims {
    fn from(all: Vec<u64>) -> Self {
        if all.len() > INLINE {
            return Self(Numbers::Many(all.into()));
        }
        let mut numbers = [0; INLINE];
        numbers[..all.len()].copy_from_slice(&all);
        let len = all.len() as u8;
        Self(Numbers::Few { len, numbers })
    }
}

impl Deref for Dims {
    type Target = [u64];

    #[inline]
    fn deref(&self) -> &[u64] {
        match &self.0 {
            Numbers::Few { len, numbers } => &numbers[..usize::from(*len)],
            Numbers::Many(numbers) => numbers,
        }
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
