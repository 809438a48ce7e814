//! The compact store of a parsed pickle: 12 bytes a node, 4 an edge, and nothing for a small integer.

use crate::value::{CallForm, CallView, Children, Ref, Sequence, Shared, View};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

/// An index into [`Arena::nodes`] or, with the top bit set, a number below 2^30: an integer, or a folded object's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Id(pub(crate) u32);

impl Id {
    pub(crate) const NONE: Id = Id(0);
    pub(crate) const FALSE: Id = Id(1);
    pub(crate) const TRUE: Id = Id(2);
    pub(crate) const EMPTY_TUPLE: Id = Id(3);
    const INLINE: u32 = 1 << 31;
    const FOLDED: u32 = 3 << 30;
    const NUMBER: u32 = !Id::FOLDED;

    pub(crate) fn inline(value: i64) -> Option<Id> {
        u32::try_from(value)
            .ok()
            .filter(|value| *value <= Id::NUMBER)
            .map(|value| Id(value | Id::INLINE))
    }

    pub(crate) fn folded(number: u32) -> Option<Id> {
        (number <= Id::NUMBER).then_some(Id(number | Id::FOLDED))
    }

    #[inline]
    pub(crate) fn is_node(self) -> bool {
        self.0 < Id::INLINE
    }

    #[inline]
    pub(crate) fn is_folded(self) -> bool {
        self.0 >= Id::FOLDED
    }
}

/// A range of one of the arena's pools.
#[derive(Clone, Copy, Default)]
pub(crate) struct Run {
    pub(crate) start: u32,
    pub(crate) len: u32,
}

impl Run {
    /// The length of a container whose children are in [`Arena::regrown`].
    pub(crate) const REGROWN: u32 = u32::MAX;

    #[inline]
    pub(crate) fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// A number of eight bytes that is aligned to four, so that a node needs no padding.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(crate) struct Packed<T: Copy>(pub(crate) T);

#[derive(Clone, Copy)]
pub(crate) enum Node {
    None,
    Bool(bool),
    Int(Packed<i64>),
    BigInt(Run),
    Float(Packed<f64>),
    Str(Run),
    Bytes(Run),
    ByteArray(Run),
    Sequence(Sequence, Run),
    /// Keys and values, alternating.
    Dict(Run),
    Global(Id, Id),
    /// A callee and its arguments, as each tensor has two of. It becomes a [`Node::Call`] if it gets another part.
    Reduce(Id, Id),
    /// An index into [`Arena::calls`].
    Call(u32),
    Persistent(Id),
    /// What a fold put in place of an object.
    Folded(u32),
}

/// The parts of a call. [`Id::NONE`] stands for an absent part.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) form: CallForm,
    pub(crate) callee: Id,
    pub(crate) args: Id,
    pub(crate) kwargs: Id,
    pub(crate) state: Id,
    pub(crate) list: Id,
    pub(crate) dict: Id,
}

impl Call {
    #[inline]
    pub(crate) fn new(form: CallForm, callee: Id, args: Id) -> Self {
        Self {
            form,
            callee,
            args,
            kwargs: Id::NONE,
            state: Id::NONE,
            list: Id::NONE,
            dict: Id::NONE,
        }
    }
}

/// Every id and run in here was made by the reader, and is in range.
#[derive(Default)]
pub(crate) struct Arena {
    pub(crate) nodes: Vec<Node>,
    pub(crate) edges: Vec<Id>,
    pub(crate) calls: Vec<Call>,
    pub(crate) text: String,
    pub(crate) bytes: Vec<u8>,
    pub(crate) context: Option<Shared>,
    /// While the machine runs: the containers that got a second batch of items, and so no longer fit their run of edges.
    pub(crate) regrown: BTreeMap<u32, Vec<Id>>,
}

impl Arena {
    pub(crate) fn new(context: Option<Shared>) -> Arena {
        let empty_tuple = Node::Sequence(Sequence::Tuple, Run::default());
        let nodes = vec![Node::None, Node::Bool(false), Node::Bool(true), empty_tuple];
        Arena {
            nodes,
            context,
            ..Arena::default()
        }
    }

    #[inline]
    pub(crate) fn node(&self, id: Id) -> Node {
        if id.is_node() {
            self.nodes[id.0 as usize]
        } else if id.is_folded() {
            Node::Folded(id.0 & Id::NUMBER)
        } else {
            Node::Int(Packed(i64::from(id.0 & Id::NUMBER)))
        }
    }

    /// The parts of `node`, if it is a call.
    #[inline]
    pub(crate) fn call(&self, node: Node) -> Option<Call> {
        match node {
            Node::Reduce(callee, args) => Some(Call::new(CallForm::Reduce, callee, args)),
            Node::Call(index) => Some(self.calls[index as usize]),
            _ => None,
        }
    }

    /// The children of a tuple, list, set or dict; none for anything else.
    #[inline]
    pub(crate) fn children(&self, id: Id) -> &[Id] {
        match self.node(id) {
            Node::Sequence(_, run) | Node::Dict(run) if run.len == Run::REGROWN => {
                &self.regrown[&id.0]
            }
            Node::Sequence(_, run) | Node::Dict(run) => &self.edges[run.range()],
            _ => &[],
        }
    }

    #[inline]
    pub(crate) fn str(&self, id: Id) -> Option<&str> {
        match self.node(id) {
            Node::Str(run) => Some(&self.text[run.range()]),
            _ => None,
        }
    }

    /// The same as bytes, which spares the check that a string starts and ends at a character.
    #[inline]
    pub(crate) fn str_bytes(&self, id: Id) -> Option<&[u8]> {
        match self.node(id) {
            Node::Str(run) => Some(&self.text.as_bytes()[run.range()]),
            _ => None,
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.nodes.shrink_to_fit();
        self.edges.shrink_to_fit();
        self.calls.shrink_to_fit();
        self.text.shrink_to_fit();
        self.bytes.shrink_to_fit();
    }

    pub(crate) fn view<'a>(self: &'a Arc<Self>, id: Id) -> View<'a> {
        let children = |run: Run| Children::Parsed(self, &self.edges[run.range()]);
        let part = |id: Id| (id != Id::NONE).then_some(Ref::Parsed(self, id));
        let call = |call: Call| {
            View::Call(CallView {
                form: call.form,
                callee: Ref::Parsed(self, call.callee),
                args: Ref::Parsed(self, call.args),
                kwargs: part(call.kwargs),
                state: part(call.state),
                list: part(call.list),
                dict: part(call.dict),
            })
        };
        match self.node(id) {
            Node::None => View::None,
            Node::Bool(value) => View::Bool(value),
            Node::Int(Packed(value)) => View::Int(value),
            Node::BigInt(run) => View::BigInt(&self.bytes[run.range()]),
            Node::Float(Packed(value)) => View::Float(value),
            Node::Str(run) => View::Str(&self.text[run.range()]),
            Node::Bytes(run) => View::Bytes(&self.bytes[run.range()]),
            Node::ByteArray(run) => View::ByteArray(&self.bytes[run.range()]),
            Node::Sequence(kind, run) => View::Sequence(kind, children(run)),
            Node::Dict(run) => View::Dict(children(run)),
            Node::Global(module, name) => View::Global(
                self.str(module).unwrap_or_default(),
                self.str(name).unwrap_or_default(),
            ),
            Node::Reduce(callee, args) => call(Call::new(CallForm::Reduce, callee, args)),
            Node::Call(index) => call(self.calls[index as usize]),
            Node::Persistent(id) => View::Persistent(Ref::Parsed(self, id)),
            Node::Folded(_) => {
                static NOTHING: LazyLock<Shared> = LazyLock::new(|| Arc::new(()));
                View::Opaque(&NOTHING)
            }
        }
    }
}
