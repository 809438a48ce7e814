//! The handle to a node, and the one borrowed view through which parsed and built nodes are both read.

use crate::arena::{Arena, Id, Node, Packed};
use std::any::Any;
use std::sync::Arc;

/// Something of the caller's that rides along: a parse's context, or an opaque node.
pub type Shared = Arc<dyn Any + Send + Sync>;

/// A node of a pickle graph, parsed or built. Cloning is cheap, and keeps the node's [`identity`](Value::identity).
///
/// A parsed value keeps its whole pickle in memory. `==` is [`Value::equals`].
#[derive(Clone, Default)]
pub struct Value(pub(crate) Repr);

#[derive(Clone, Default)]
pub(crate) enum Repr {
    #[default]
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Parsed(Arc<Arena>, Id),
    Built(Arc<Built>),
}

/// What a [`Value`] is. Each variant names the accessors that apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// `None`.
    None,
    /// [`Value::as_bool`].
    Bool,
    /// An integer that fits [`Value::as_i64`].
    Int,
    /// A wider integer: [`Value::as_big_int`].
    BigInt,
    /// [`Value::as_f64`].
    Float,
    /// [`Value::as_str`].
    Str,
    /// [`Value::as_bytes`].
    Bytes,
    /// [`Value::as_bytes`].
    ByteArray,
    /// [`Value::items`].
    Tuple,
    /// [`Value::items`].
    List,
    /// [`Value::items`].
    Set,
    /// [`Value::items`].
    FrozenSet,
    /// [`Value::entries`].
    Dict,
    /// The name of a class or function: [`Value::global`].
    Global,
    /// An object: [`Value::callee`], [`Value::args`], [`Value::state`], and perhaps items or entries.
    Call,
    /// A reference to something outside the pickle: [`Value::persistent_id`].
    Persistent,
    /// [`Value::as_opaque`].
    Opaque,
}

/// How Python would make the object of a call node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallForm {
    /// `callee(*args)`.
    Reduce,
    /// `callee.__new__(callee, *args, **kwargs)`.
    New,
}

/// Python's `id()`: equal for two handles to one node, for as long as a handle lives.
/// `None`, booleans and numbers have the identity of their value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity(usize, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sequence {
    Tuple,
    List,
    Set,
    FrozenSet,
}

pub(crate) enum Built {
    BigInt(Box<[u8]>),
    Str(Box<str>),
    Bytes(Box<[u8]>),
    Sequence(Sequence, Box<[Value]>),
    /// Keys and values, alternating.
    Dict(Box<[Value]>),
    Global(Box<[Box<str>; 2]>),
    /// Callee, args, kwargs, state, list items and dict items. `None` stands for an absent part.
    Call(CallForm, Box<[Value; 6]>),
    Persistent(Value),
    Opaque(Shared),
}

impl Built {
    fn release_children(&mut self, into: &mut Vec<Arc<Built>>) {
        let children = match self {
            Built::Sequence(_, children) | Built::Dict(children) => &mut children[..],
            Built::Call(_, parts) => &mut parts[..],
            Built::Persistent(id) => std::slice::from_mut(id),
            _ => return,
        };
        for child in children {
            if let Repr::Built(built) = std::mem::take(&mut child.0) {
                into.push(built);
            }
        }
    }
}

impl Drop for Built {
    // A loop, because the compiler's drop would recurse as deep as the graph.
    fn drop(&mut self) {
        let mut pending = Vec::new();
        self.release_children(&mut pending);
        while let Some(child) = pending.pop() {
            if let Some(mut last_handle) = Arc::into_inner(child) {
                last_handle.release_children(&mut pending);
            }
        }
    }
}

/// A borrowed [`Value`].
#[derive(Clone, Copy)]
pub(crate) enum Ref<'a> {
    Parsed(&'a Arc<Arena>, Id),
    Value(&'a Value),
}

#[derive(Clone, Copy)]
pub(crate) enum View<'a> {
    None,
    Bool(bool),
    Int(i64),
    BigInt(&'a [u8]),
    Float(f64),
    Str(&'a str),
    Bytes(&'a [u8]),
    ByteArray(&'a [u8]),
    Sequence(Sequence, Children<'a>),
    Dict(Children<'a>),
    Global(&'a str, &'a str),
    Call(CallView<'a>),
    Persistent(Ref<'a>),
    Opaque(&'a Shared),
}

#[derive(Clone, Copy)]
pub(crate) struct CallView<'a> {
    pub(crate) form: CallForm,
    pub(crate) callee: Ref<'a>,
    pub(crate) args: Ref<'a>,
    pub(crate) kwargs: Option<Ref<'a>>,
    pub(crate) state: Option<Ref<'a>>,
    pub(crate) list: Option<Ref<'a>>,
    pub(crate) dict: Option<Ref<'a>>,
}

impl<'a> CallView<'a> {
    /// In the order of [`Built::Call`].
    pub(crate) fn parts(self) -> [Option<Ref<'a>>; 6] {
        [
            Some(self.callee),
            Some(self.args),
            self.kwargs,
            self.state,
            self.list,
            self.dict,
        ]
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Children<'a> {
    Parsed(&'a Arc<Arena>, &'a [Id]),
    Built(&'a [Value]),
}

impl<'a> Children<'a> {
    pub(crate) const EMPTY: Children<'static> = Children::Built(&[]);

    pub(crate) fn len(self) -> usize {
        match self {
            Children::Parsed(_, ids) => ids.len(),
            Children::Built(values) => values.len(),
        }
    }

    pub(crate) fn get(self, index: usize) -> Option<Ref<'a>> {
        match self {
            Children::Parsed(arena, ids) => ids.get(index).map(|id| Ref::Parsed(arena, *id)),
            Children::Built(values) => values.get(index).map(Ref::Value),
        }
    }

    pub(crate) fn iter(self) -> impl DoubleEndedIterator<Item = Ref<'a>> {
        (0..self.len()).filter_map(move |index| self.get(index))
    }

    pub(crate) fn pairs(self) -> impl Iterator<Item = (Ref<'a>, Ref<'a>)> {
        (0..self.len() / 2)
            .filter_map(move |index| self.get(2 * index).zip(self.get(2 * index + 1)))
    }

    pub(crate) fn to_vec(self) -> Vec<Value> {
        let mut values = Vec::with_capacity(self.len());
        values.extend(self.iter().map(Ref::to_value));
        values
    }
}

impl<'a> Ref<'a> {
    pub(crate) fn view(self) -> View<'a> {
        match self {
            Ref::Parsed(arena, id) => arena.view(id),
            Ref::Value(value) => value.view(),
        }
    }

    pub(crate) fn to_value(self) -> Value {
        match self {
            Ref::Value(value) => value.clone(),
            Ref::Parsed(arena, id) => Value(match arena.node(id) {
                Node::None => Repr::None,
                Node::Bool(value) => Repr::Bool(value),
                Node::Int(Packed(value)) => Repr::Int(value),
                Node::Float(Packed(value)) => Repr::Float(value),
                _ => Repr::Parsed(arena.clone(), id),
            }),
        }
    }

    /// The children of a tuple, list, set or dict; none for anything else.
    pub(crate) fn children(self) -> Children<'a> {
        match self.view() {
            View::Sequence(_, children) | View::Dict(children) => children,
            _ => Children::EMPTY,
        }
    }
}

impl Value {
    pub(crate) fn built(built: Built) -> Value {
        Value(Repr::Built(Arc::new(built)))
    }

    pub(crate) fn view(&self) -> View<'_> {
        let built = match &self.0 {
            Repr::None => return View::None,
            Repr::Bool(value) => return View::Bool(*value),
            Repr::Int(value) => return View::Int(*value),
            Repr::Float(value) => return View::Float(*value),
            Repr::Parsed(arena, id) => return arena.view(*id),
            Repr::Built(built) => &**built,
        };
        match built {
            Built::BigInt(bytes) => View::BigInt(bytes),
            Built::Str(text) => View::Str(text),
            Built::Bytes(bytes) => View::Bytes(bytes),
            Built::Sequence(kind, children) => View::Sequence(*kind, Children::Built(children)),
            Built::Dict(children) => View::Dict(Children::Built(children)),
            Built::Global(names) => View::Global(&names[0], &names[1]),
            Built::Call(form, parts) => {
                let part =
                    |index: usize| (!parts[index].is_none()).then_some(Ref::Value(&parts[index]));
                View::Call(CallView {
                    form: *form,
                    callee: Ref::Value(&parts[0]),
                    args: Ref::Value(&parts[1]),
                    kwargs: part(2),
                    state: part(3),
                    list: part(4),
                    dict: part(5),
                })
            }
            Built::Persistent(id) => View::Persistent(Ref::Value(id)),
            Built::Opaque(inner) => View::Opaque(inner),
        }
    }

    /// What this value is.
    pub fn kind(&self) -> Kind {
        match self.view() {
            View::None => Kind::None,
            View::Bool(_) => Kind::Bool,
            View::Int(_) => Kind::Int,
            View::BigInt(_) => Kind::BigInt,
            View::Float(_) => Kind::Float,
            View::Str(_) => Kind::Str,
            View::Bytes(_) => Kind::Bytes,
            View::ByteArray(_) => Kind::ByteArray,
            View::Sequence(Sequence::Tuple, _) => Kind::Tuple,
            View::Sequence(Sequence::List, _) => Kind::List,
            View::Sequence(Sequence::Set, _) => Kind::Set,
            View::Sequence(Sequence::FrozenSet, _) => Kind::FrozenSet,
            View::Dict(_) => Kind::Dict,
            View::Global(..) => Kind::Global,
            View::Call(_) => Kind::Call,
            View::Persistent(_) => Kind::Persistent,
            View::Opaque(_) => Kind::Opaque,
        }
    }

    /// A key by which a walk notices shared nodes and cycles.
    pub fn identity(&self) -> Identity {
        // No allocation lies at the addresses 0 to 3.
        match &self.0 {
            Repr::None => Identity(0, 0),
            Repr::Bool(value) => Identity(1, u64::from(*value)),
            Repr::Int(value) => Identity(2, value.cast_unsigned()),
            Repr::Float(value) => Identity(3, value.to_bits()),
            Repr::Parsed(arena, id) => Identity(Arc::as_ptr(arena).addr(), u64::from(id.0)),
            Repr::Built(built) => Identity(Arc::as_ptr(built).addr(), 0),
        }
    }

    /// What [`parse_with_context`](crate::parse_with_context) attached to this node's pickle, if it is a `T`.
    /// `None`, booleans, numbers and built nodes have no context.
    pub fn context<T: Any>(&self) -> Option<&T> {
        match &self.0 {
            Repr::Parsed(arena, _) => arena.context.as_deref()?.downcast_ref(),
            _ => None,
        }
    }
}
