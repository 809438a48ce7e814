//! A borrowed look at a parsed node, which is cheap enough to take millions of times.

use crate::arena::{Arena, Call, Id, Node, Packed};
use crate::value::{Repr, Sequence, Value};

/// A node of a pickle that is parsed, or is being parsed. Its accessors are those of [`Value`] for plain objects.
#[derive(Clone, Copy)]
pub struct Peek<'a> {
    pub(crate) arena: &'a Arena,
    pub(crate) id: Id,
}

impl Value {
    /// This value borrowed, if it was parsed and is not `None`, a boolean or a number.
    pub fn peek(&self) -> Option<Peek<'_>> {
        match &self.0 {
            Repr::Parsed(arena, id) => Some(Peek { arena, id: *id }),
            _ => None,
        }
    }
}

impl<'a> Peek<'a> {
    /// The number that the fold of [`Stream::parse`](crate::Stream::parse) put in place of an object.
    #[inline]
    pub fn folded(self) -> Option<u32> {
        match self.node() {
            Node::Folded(number) => Some(number),
            _ => None,
        }
    }

    /// As [`Value::as_u64`].
    #[inline]
    pub fn as_u64(self) -> Option<u64> {
        match self.node() {
            Node::Int(Packed(value)) => value.try_into().ok(),
            Node::BigInt(run) => match &self.arena.bytes[run.range()] {
                [low @ .., 0] => low.try_into().ok().map(u64::from_le_bytes),
                _ => None,
            },
            _ => None,
        }
    }

    /// As [`Value::as_str`].
    #[inline]
    pub fn as_str(self) -> Option<&'a str> {
        self.arena.str(self.id)
    }

    /// As [`Value::global`].
    #[inline]
    pub fn global(self) -> Option<(&'a str, &'a str)> {
        let Node::Global(module, name) = self.node() else {
            return None;
        };
        self.arena.str(module).zip(self.arena.str(name))
    }

    /// The name of what a call calls, without its module.
    #[inline]
    pub fn callee_name(self) -> Option<&'a str> {
        match self.arena.node(self.call()?.callee) {
            Node::Global(_, name) => self.arena.str(name),
            _ => None,
        }
    }

    /// As [`Value::state`].
    #[inline]
    pub fn state(self) -> Option<Self> {
        self.unless_none(self.call()?.state)
    }

    /// The items of a tuple, list or set, of an object that was appended to, or of a call such as `torch.Size((2, 3))`.
    #[inline]
    pub fn items(self) -> Option<impl ExactSizeIterator<Item = Peek<'a>>> {
        let holder = match self.call() {
            None => self.id,
            Some(call) if call.list != Id::NONE => call.list,
            Some(call) => match self.arena.children(call.args) {
                &[only] => only,
                _ => return None,
            },
        };
        let Node::Sequence(..) = self.arena.node(holder) else {
            return None;
        };
        let items = self.arena.children(holder);
        Some(items.iter().map(move |id| self.at(*id)))
    }

    /// As [`Value::attr`] for each name, but an attribute that is `None` counts as absent. So do all of an object that
    /// has more than `limit`, which bounds the time that this takes.
    // Inlined, so that each name is compared as a constant.
    #[inline(always)]
    pub fn attrs<const N: usize>(self, names: [&str; N], limit: usize) -> [Option<Self>; N] {
        let mut found = [Id::NONE; N];
        let state = self.call().map_or(Id::NONE, |call| call.state);
        let tables = match (self.arena.node(state), self.arena.children(state)) {
            (Node::Sequence(Sequence::Tuple, _), &[dict, slots]) => {
                [self.entries(dict), self.entries(slots)]
            }
            _ => [self.entries(state), &[]],
        };
        if tables[0].len() + tables[1].len() <= limit {
            for table in tables {
                for [key, value] in table {
                    let Some(key) = self.arena.str_bytes(*key) else {
                        continue;
                    };
                    if let Some(at) = names.iter().position(|name| name.as_bytes() == key) {
                        found[at] = *value;
                    }
                }
            }
        }
        found.map(|id| self.unless_none(id))
    }

    /// The keys and values of a dict, or of an object that was given some.
    #[inline]
    fn entries(self, mapping: Id) -> &'a [[Id; 2]] {
        let dict = self.at(mapping).call().map_or(mapping, |call| call.dict);
        match self.arena.node(dict) {
            Node::Dict(_) => self.arena.children(dict).as_chunks().0,
            _ => &[],
        }
    }

    #[inline]
    fn call(self) -> Option<Call> {
        self.arena.call(self.node())
    }

    #[inline]
    fn node(self) -> Node {
        self.arena.node(self.id)
    }

    #[inline]
    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    #[inline]
    fn unless_none(self, id: Id) -> Option<Self> {
        (id != Id::NONE).then_some(self.at(id))
    }
}
