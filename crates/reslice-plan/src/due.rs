//! Decides which of the sources' checksums a job must check.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use reslice_store::{ChecksumId, ChecksumRef, Covered};

use crate::StridedCopy;

/// How many bytes a job takes from under each checksum, in the order in which it first meets them.
#[derive(Clone, Default)]
pub struct Intake {
    taken: Vec<Taken>,
    /// The places of the first of those. The others are looked up only once more is added.
    index_of: HashMap<ChecksumId, usize>,
}

/// What a job takes from under one checksum.
#[derive(Clone, Debug)]
pub struct Taken {
    /// The checksum.
    pub checksum: ChecksumRef,
    /// The bytes taken. Those that are taken twice count twice.
    pub bytes: u64,
    /// The tensor that they are for, if there is only one.
    pub tensor: Option<Arc<str>>,
}

impl Taken {
    /// Whether the checksum must be checked. To read the rest then costs no more than the job itself.
    pub fn is_due(&self) -> bool {
        self.bytes >= self.checksum.numbers().stored_len.div_ceil(2)
    }
}

impl Intake {
    /// Counts what `copy` takes for the tensor `name`, if it is for one.
    pub fn add_copy(&mut self, copy: &StridedCopy, name: Option<&Arc<str>>) {
        let hull = copy.source_range();
        let hull_len = hull.end - hull.start;
        let taken = copy.source_len().min(hull_len);
        for Covered {
            range, checksum, ..
        } in Covered::within(&*copy.source, hull)
        {
            // A copy that reaches over several covered ranges is taken to be spread evenly.
            let bytes =
                u128::from(taken) * u128::from(range.end - range.start) / u128::from(hull_len);
            self.add(Taken {
                checksum,
                bytes: bytes as u64,
                tensor: name.cloned(),
            });
        }
    }

    /// Counts `more` along with what was taken earlier, and tells the place of its checksum in the order.
    pub fn add(&mut self, more: Taken) -> usize {
        for (place, taken) in self.taken.iter().enumerate().skip(self.index_of.len()) {
            self.index_of.insert(taken.checksum.id(), place);
        }
        match self.index_of.entry(more.checksum.id()) {
            Entry::Vacant(vacant) => {
                self.taken.push(more);
                *vacant.insert(self.taken.len() - 1)
            }
            Entry::Occupied(index) => {
                let known = &mut self.taken[*index.get()];
                known.bytes = known.bytes.saturating_add(more.bytes);
                if known.tensor != more.tensor {
                    known.tensor = None;
                }
                *index.get()
            }
        }
    }

    /// [Adds](Self::add) what another intake has counted, and tells the place of each with the bytes that it brought.
    pub(crate) fn add_all(&mut self, more: Vec<Taken>) -> Vec<(usize, u64)> {
        if self.taken.is_empty() {
            self.taken = more;
            return self
                .taken
                .iter()
                .map(|taken| taken.bytes)
                .enumerate()
                .collect();
        }
        let mut places = Vec::with_capacity(more.len());
        for taken in more {
            let bytes = taken.bytes;
            places.push((self.add(taken), bytes));
        }
        places
    }

    /// Frees what only adding needs.
    pub(crate) fn shrink(&mut self) {
        self.taken.shrink_to_fit();
        self.index_of = HashMap::default();
    }

    /// What is taken from under each checksum.
    pub fn into_vec(self) -> Vec<Taken> {
        self.taken
    }

    /// The same, for the checksums that must be checked.
    pub fn into_due(mut self) -> Vec<Taken> {
        self.taken.retain(Taken::is_due);
        self.taken
    }
}
