//! Structural equality that ends on cycles.

use crate::value::{Children, Ref, Value, View};
use std::collections::HashSet;
use std::sync::Arc;

/// [`Value::equals`] gives up, and says no, after this many pairs of nodes. 64 bytes of text count as one.
pub const MAX_COMPARED: usize = 1 << 25;

impl Value {
    /// Whether both would pickle alike, sharing aside.
    ///
    /// This is stricter than Python's `==`: order counts in dicts and sets, `1` is not `1.0`, and floats go by their
    /// bits. Persistent ids are compared, but not what they refer to.
    pub fn equals(&self, other: &Value) -> bool {
        let mut comparison = Comparison {
            pending: Vec::new(),
            work: 0,
        };
        let mut seen = HashSet::new();
        let mut equal = comparison.shallow(self.view(), other.view());
        while equal && let Some((left, right)) = comparison.pending.pop() {
            let pair = (left.to_value().identity(), right.to_value().identity());
            if pair.0 != pair.1 && seen.insert(pair) {
                equal = comparison.shallow(left.view(), right.view())
                    && comparison.work <= MAX_COMPARED;
            }
        }
        equal
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Value) -> bool {
        self.equals(other)
    }
}

struct Comparison<'a> {
    pending: Vec<(Ref<'a>, Ref<'a>)>,
    work: usize,
}

impl<'a> Comparison<'a> {
    /// Compares two nodes, and queues their children.
    fn shallow(&mut self, left: View<'a>, right: View<'a>) -> bool {
        match (left, right) {
            (View::None, View::None) => true,
            (View::Bool(a), View::Bool(b)) => a == b,
            (View::Int(a), View::Int(b)) => a == b,
            (View::Float(a), View::Float(b)) => a.to_bits() == b.to_bits(),
            (View::Str(a), View::Str(b)) => self.bytes(a.as_bytes(), b.as_bytes()),
            (View::BigInt(a), View::BigInt(b))
            | (View::Bytes(a), View::Bytes(b))
            | (View::ByteArray(a), View::ByteArray(b)) => self.bytes(a, b),
            (View::Global(m, a), View::Global(n, b)) => {
                self.bytes(m.as_bytes(), n.as_bytes()) && self.bytes(a.as_bytes(), b.as_bytes())
            }
            (View::Sequence(k, a), View::Sequence(l, b)) => k == l && self.children(a, b),
            (View::Dict(a), View::Dict(b)) => self.children(a, b),
            (View::Persistent(a), View::Persistent(b)) => self.queue(a, b),
            (View::Opaque(a), View::Opaque(b)) => Arc::ptr_eq(a, b),
            (View::Call(a), View::Call(b)) => {
                let mut left = a.parts();
                let mut right = b.parts();
                // No items and an empty batch of items pickle alike.
                for items in left[4..].iter_mut().chain(&mut right[4..]) {
                    items.take_if(|items| items.children().len() == 0);
                }
                a.form == b.form
                    && left.into_iter().zip(right).all(|parts| match parts {
                        (Some(a), Some(b)) => self.queue(a, b),
                        (a, b) => a.is_none() && b.is_none(),
                    })
            }
            _ => false,
        }
    }

    fn bytes(&mut self, left: &[u8], right: &[u8]) -> bool {
        self.work += left.len() / 64;
        left == right
    }

    fn children(&mut self, left: Children<'a>, right: Children<'a>) -> bool {
        left.len() == right.len() && left.iter().zip(right.iter()).all(|(a, b)| self.queue(a, b))
    }

    fn queue(&mut self, left: Ref<'a>, right: Ref<'a>) -> bool {
        self.work += 1;
        self.pending.push((left, right));
        true
    }
}
