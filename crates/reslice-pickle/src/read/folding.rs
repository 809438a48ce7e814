//! A memo that lets small objects be freed as soon as they are complete.
//!
//! Python memoizes every value, but fetches few again, and a first pass over the opcodes finds which. Between an
//! object's NEWOBJ and its BUILD only its own parts are made, so freeing it is cutting the arena back.

use super::graph::Graph;
use super::lexer::{Visitor, memo_key};
use super::memo::Memo;
use super::rewind::Extent;
use super::{Fault, NEVER_STORED, Step};
use crate::arena::{Arena, Id, Node};
use crate::opcode::*;

/// The most values of one object that may be fetched later, if it is to be folded.
const MAX_KEPT: usize = 256;

/// Gets a complete object, and the extent of the arena before it. Gives the number that replaces it, if any.
pub(crate) type Fold<'a> = &'a mut dyn FnMut(&Arena, Id, Extent) -> Option<u32>;

/// A set of small numbers.
#[derive(Default)]
struct Bits(Vec<u64>);

impl Bits {
    #[inline]
    fn insert(&mut self, number: usize) {
        if number / 64 >= self.0.len() {
            self.0.resize(number / 64 + 1, 0);
        }
        self.0[number / 64] |= 1 << (number % 64);
    }

    #[inline]
    fn contains(&self, number: usize) -> bool {
        let word = self.0.get(number / 64);
        word.is_some_and(|word| word >> (number % 64) & 1 == 1)
    }
}

/// The first pass: which keys of the memo are fetched.
pub(super) struct Survey {
    fetched: Bits,
    /// No pickler has more keys than bytes.
    key_limit: usize,
    has_counted_keys: bool,
    has_named_keys: bool,
}

impl Survey {
    pub(super) fn new(pickle_len: usize) -> Self {
        Self {
            fetched: Bits::default(),
            key_limit: pickle_len,
            has_counted_keys: false,
            has_named_keys: false,
        }
    }
}

impl Visitor for Survey {
    #[inline(always)]
    fn visit(&mut self, opcode: u8, operand: &[u8]) -> Step<bool> {
        match opcode {
            MEMOIZE => self.has_counted_keys = true,
            PUT | BINPUT | LONG_BINPUT => self.has_named_keys = true,
            GET | BINGET | LONG_BINGET => match memo_key(opcode, operand)? {
                key if key < self.key_limit => self.fetched.insert(key),
                _ => return Err(Fault::Unfoldable),
            },
            STOP => return Ok(true),
            MARK..=READONLY_BUFFER => {}
            // No opcode, so the machine stops here too.
            _ => return Ok(true),
        }
        Ok(false)
    }
}

/// An object that has no state yet.
struct Open {
    object: Id,
    before: Extent,
    /// How long [`Folding::filled`] was.
    filled: usize,
}

pub(super) struct Folding<'a> {
    fold: Fold<'a>,
    fetched: Bits,
    /// For each word of `fetched`, how many keys come before it.
    ranks: Vec<u32>,
    /// The value of each key that is fetched, in the order of the keys.
    slots: Vec<Option<Id>>,
    /// The slots that got a node, oldest first.
    filled: Vec<u32>,
    memoized: usize,
    open: Vec<Open>,
    /// The lists, dicts and objects that have been pushed twice.
    shared: Bits,
    /// Just past the newest of those. No node before it may be freed or moved.
    shared_end: u32,
}

impl<'a> Folding<'a> {
    /// `None` if the pickle mixes two ways to choose keys, for then MEMOIZE's key depends on the whole memo.
    pub(super) fn new(survey: Survey, fold: Fold<'a>) -> Option<Self> {
        if survey.has_counted_keys && survey.has_named_keys {
            return None;
        }
        let mut ranks = Vec::with_capacity(survey.fetched.0.len());
        let mut count = 0;
        for word in &survey.fetched.0 {
            ranks.push(count);
            count += word.count_ones();
        }
        Some(Self {
            fold,
            fetched: survey.fetched,
            ranks,
            slots: vec![None; count as usize],
            filled: Vec::new(),
            memoized: 0,
            open: Vec::new(),
            shared: Bits::default(),
            shared_end: 0,
        })
    }

    #[inline(always)]
    fn slot(&self, key: usize) -> Option<usize> {
        self.fetched.contains(key).then(|| {
            let earlier = self.fetched.0[key / 64] & ((1 << (key % 64)) - 1);
            (self.ranks[key / 64] + earlier.count_ones()) as usize
        })
    }

    /// Frees an object, but for those of its parts that are fetched later.
    fn free(&mut self, graph: &mut Graph, open: &Open, folded: Id) {
        if self.filled.len() == open.filled {
            return graph.rewind(open.before, &mut []);
        }
        let mut filled = self.filled.split_off(open.filled);
        filled.sort_unstable();
        filled.dedup();
        let mut kept = Vec::new();
        for slot in filled {
            match &mut self.slots[slot as usize] {
                Some(id) if *id == open.object => *id = folded,
                Some(id) if open.before.is_before(*id) => {
                    kept.push(*id);
                    self.filled.push(slot);
                }
                // An older value may yet be freed with an object around this one.
                _ => self.filled.insert(open.filled, slot),
            }
        }
        graph.rewind(open.before, &mut kept);
        let moved = &self.filled[self.filled.len() - kept.len()..];
        for (slot, id) in moved.iter().zip(kept) {
            self.slots[*slot as usize] = Some(id);
        }
    }
}

impl Memo for Folding<'_> {
    #[inline(always)]
    fn next_key(&mut self) -> usize {
        self.memoized += 1;
        self.memoized - 1
    }

    #[inline(always)]
    fn put(&mut self, key: usize, id: Id) {
        if let Some(slot) = self.slot(key) {
            self.slots[slot] = Some(id);
            self.filled.push(slot as u32);
        }
    }

    #[inline(always)]
    fn get(&self, key: usize) -> Step<Id> {
        let found = self.slot(key).and_then(|slot| self.slots[slot]);
        found.ok_or(Fault::Malformed(NEVER_STORED))
    }

    #[inline(always)]
    fn share(&mut self, graph: &Graph, id: Id) {
        if let Node::Sequence(..) | Node::Dict(_) | Node::Reduce(..) | Node::Call(_) =
            graph.arena.node(id)
        {
            self.shared.insert(id.0 as usize);
            self.shared_end = self.shared_end.max(id.0 + 1);
        }
    }

    /// A fold may have read what is shared. Picklers change such a value only to close a cycle.
    #[inline(always)]
    fn change(&self, id: Id) -> Step {
        if id.is_folded() || (id.0 < self.shared_end && self.shared.contains(id.0 as usize)) {
            return Err(Fault::Unfoldable);
        }
        Ok(())
    }

    #[inline]
    fn open(&mut self, graph: &Graph, object: Id) {
        if let Some(before) = graph.extent_before(object) {
            self.open.push(Open {
                object,
                before,
                filled: self.filled.len(),
            });
        }
    }

    fn close(&mut self, graph: &mut Graph, object: Id) -> Id {
        while self.open.pop_if(|open| open.object.0 > object.0).is_some() {}
        let Some(open) = self.open.pop_if(|open| open.object == object) else {
            return object;
        };
        let can_be_freed = object.0 >= self.shared_end
            && self.filled.len() - open.filled <= MAX_KEPT
            && graph.can_rewind(open.before);
        if !can_be_freed {
            return object;
        }
        let Some(folded) = (self.fold)(&graph.arena, object, open.before).and_then(Id::folded)
        else {
            return object;
        };
        self.free(graph, &open, folded);
        folded
    }
}
