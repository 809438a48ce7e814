//! What the machine remembers of the values that it has made.

use super::graph::Graph;
use super::{Fault, NEVER_STORED, Step};
use crate::arena::Id;
use std::collections::HashMap;

/// A pickle's memo. One that frees values must also know what becomes of them, which the other methods tell it.
pub(super) trait Memo {
    /// The key under which MEMOIZE stores.
    fn next_key(&mut self) -> usize;
    fn put(&mut self, key: usize, id: Id);
    fn get(&self, key: usize) -> Step<Id>;

    /// A value is pushed a second time.
    fn share(&mut self, _graph: &Graph, _id: Id) {}
    /// A value is about to get items or a state.
    fn change(&self, _id: Id) -> Step {
        Ok(())
    }
    /// An object has been made, and waits for its state.
    fn open(&mut self, _graph: &Graph, _object: Id) {}
    /// An object has its state. Gives what stands for it from now on.
    fn close(&mut self, _graph: &mut Graph, object: Id) -> Id {
        object
    }
}

/// Keeps everything.
///
/// Picklers count their memo keys up from 0 or 1. Any other key goes to a map, so that it allocates no table.
#[derive(Default)]
pub(super) struct FullMemo {
    counted: Vec<Id>,
    scattered: HashMap<usize, Id>,
}

impl Memo for FullMemo {
    fn next_key(&mut self) -> usize {
        self.counted.len() + self.scattered.len()
    }

    fn put(&mut self, key: usize, id: Id) {
        if let Some(slot) = self.counted.get_mut(key) {
            *slot = id;
        } else if key == self.counted.len() && self.scattered.is_empty() {
            self.counted.push(id);
        } else {
            self.scattered.insert(key, id);
        }
    }

    fn get(&self, key: usize) -> Step<Id> {
        let found = self.counted.get(key).or_else(|| self.scattered.get(&key));
        found.copied().ok_or(Fault::Malformed(NEVER_STORED))
    }
}
