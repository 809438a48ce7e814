//! Cutting an arena back to what it was before an object was made.

use super::graph::Graph;
use crate::arena::{Arena, Call, Id, Node, Run};

/// The most nodes, edges or bytes of one object that is folded. Moving what is kept of it then takes constant time.
const MAX_FOLDED: usize = 4096;

/// How long each pool of an arena was.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) nodes: u32,
    pub(crate) edges: u32,
    calls: u32,
    text: u32,
    bytes: u32,
}

impl Extent {
    /// Whether `id` is a node that was made since.
    pub(crate) fn is_before(self, id: Id) -> bool {
        id.is_node() && id.0 >= self.nodes
    }
}

impl Graph {
    /// The extent before `call` was made, if that is the newest node.
    #[inline]
    pub(super) fn extent_before(&self, call: Id) -> Option<Extent> {
        let arena = &self.arena;
        let Node::Call(calls) = arena.node(call) else {
            return None;
        };
        Some(Extent {
            nodes: call.0,
            edges: arena.edges.len() as u32,
            calls,
            text: arena.text.len() as u32,
            bytes: arena.bytes.len() as u32,
        })
    }

    pub(super) fn can_rewind(&self, to: Extent) -> bool {
        let arena = &self.arena;
        let added = (arena.nodes.len() - to.nodes as usize)
            + (arena.edges.len() - to.edges as usize)
            + (arena.text.len() - to.text as usize)
            + (arena.bytes.len() - to.bytes as usize);
        added <= MAX_FOLDED && to.nodes >= self.settled
    }

    /// Drops every node since `to`, but for `kept` and what they lead to. Those move, and `kept` gets their new ids.
    pub(super) fn rewind(&mut self, to: Extent, kept: &mut [Id]) {
        let arena = &mut self.arena;
        let survivors = (!kept.is_empty()).then(|| Survivors::of(arena, to, kept));
        arena.nodes.truncate(to.nodes as usize);
        arena.edges.truncate(to.edges as usize);
        arena.calls.truncate(to.calls as usize);
        arena.text.truncate(to.text as usize);
        arena.bytes.truncate(to.bytes as usize);
        if let Some(Survivors { copy, .. }) = survivors {
            arena.nodes.extend(copy.nodes);
            arena.edges.extend(copy.edges);
            arena.calls.extend(copy.calls);
            arena.text.push_str(&copy.text);
            arena.bytes.extend(copy.bytes);
        }
    }
}

/// Copies of the nodes that stay, numbered as if they came right after `start`.
struct Survivors {
    start: Extent,
    /// The old id of each, in the new order.
    old_ids: Vec<Id>,
    /// By old id, counted from `start`.
    new_ids: Vec<Option<Id>>,
    copy: Arena,
}

impl Survivors {
    fn of(arena: &Arena, start: Extent, kept: &mut [Id]) -> Self {
        let mut survivors = Self {
            start,
            old_ids: Vec::new(),
            new_ids: vec![None; arena.nodes.len() - start.nodes as usize],
            copy: Arena::default(),
        };
        for id in kept {
            *id = survivors.new_id(*id);
        }
        while let Some(&old) = survivors.old_ids.get(survivors.copy.nodes.len()) {
            let node = survivors.copy_node(arena, arena.node(old));
            survivors.copy.nodes.push(node);
        }
        survivors
    }

    /// A node that is met for the first time joins those that are to be copied.
    fn new_id(&mut self, old: Id) -> Id {
        if !self.start.is_before(old) {
            return old;
        }
        let first = self.start.nodes;
        *self.new_ids[(old.0 - first) as usize].get_or_insert_with(|| {
            self.old_ids.push(old);
            Id(first + self.old_ids.len() as u32 - 1)
        })
    }

    fn copy_node(&mut self, arena: &Arena, node: Node) -> Node {
        match node {
            Node::None | Node::Bool(_) | Node::Int(_) | Node::Float(_) | Node::Folded(_) => node,
            Node::BigInt(run) => Node::BigInt(self.copy_bytes(arena, run)),
            Node::Bytes(run) => Node::Bytes(self.copy_bytes(arena, run)),
            Node::ByteArray(run) => Node::ByteArray(self.copy_bytes(arena, run)),
            Node::Str(run) => {
                let start = self.start.text + self.copy.text.len() as u32;
                self.copy.text.push_str(&arena.text[run.range()]);
                Node::Str(Run { start, ..run })
            }
            Node::Sequence(kind, run) => Node::Sequence(kind, self.copy_edges(arena, run)),
            Node::Dict(run) => Node::Dict(self.copy_edges(arena, run)),
            Node::Global(module, name) => Node::Global(self.new_id(module), self.new_id(name)),
            Node::Persistent(id) => Node::Persistent(self.new_id(id)),
            Node::Reduce(callee, args) => Node::Reduce(self.new_id(callee), self.new_id(args)),
            Node::Call(index) => {
                let old = arena.calls[index as usize];
                let call = Call {
                    form: old.form,
                    callee: self.new_id(old.callee),
                    args: self.new_id(old.args),
                    kwargs: self.new_id(old.kwargs),
                    state: self.new_id(old.state),
                    list: self.new_id(old.list),
                    dict: self.new_id(old.dict),
                };
                self.copy.calls.push(call);
                Node::Call(self.start.calls + self.copy.calls.len() as u32 - 1)
            }
        }
    }

    fn copy_bytes(&mut self, arena: &Arena, run: Run) -> Run {
        let start = self.start.bytes + self.copy.bytes.len() as u32;
        self.copy.bytes.extend(&arena.bytes[run.range()]);
        Run { start, ..run }
    }

    fn copy_edges(&mut self, arena: &Arena, run: Run) -> Run {
        let start = self.start.edges + self.copy.edges.len() as u32;
        for child in &arena.edges[run.range()] {
            let child = self.new_id(*child);
            self.copy.edges.push(child);
        }
        Run { start, ..run }
    }
}
