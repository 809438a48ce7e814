//! An arena while the machine fills it.

use super::{Fault, Step};
use crate::arena::{Arena, Call, Id, Node, Packed, Run};
use crate::build::narrow;
use crate::value::{CallForm, Sequence, Shared};
use std::collections::HashMap;

/// A longer key equals only itself. Otherwise one long string, used as a key again and again, would take quadratic time.
const MAX_COMPARED_KEY_BYTES: usize = 1024;

/// Globals can share their names in a pickle, but each is written out in full.
const MAX_NAME_BYTES: usize = 512;

pub(crate) struct Graph {
    pub(super) arena: Arena,
    /// No node before this may be freed or moved, since `encoded` or [`Arena::regrown`] may name it.
    pub(super) settled: u32,
    /// The bytes of each string that was passed to `_codecs.encode`, so that none is stored twice.
    encoded: HashMap<Id, Option<Id>>,
}

impl Graph {
    pub(super) fn new(context: Option<Shared>) -> Graph {
        Graph {
            arena: Arena::new(context),
            settled: 0,
            encoded: HashMap::new(),
        }
    }

    #[inline]
    pub(super) fn add(&mut self, node: Node) -> Id {
        // There are no more nodes than bytes of input, which `MAX_PICKLE_BYTES` keeps under 2^31.
        let id = Id(self.arena.nodes.len() as u32);
        self.arena.nodes.push(node);
        id
    }

    #[inline]
    pub(super) fn int(&mut self, value: i64) -> Id {
        Id::inline(value).unwrap_or_else(|| self.add(Node::Int(Packed(value))))
    }

    pub(super) fn big_int(&mut self, bytes: &[u8]) -> Step<Id> {
        match narrow(bytes) {
            Ok(value) => Ok(self.int(value)),
            Err(bytes) => {
                append(&mut self.arena.bytes, bytes).map(|run| self.add(Node::BigInt(run)))
            }
        }
    }

    pub(super) fn str(&mut self, text: &str) -> Step<Id> {
        let run = run(self.arena.text.len(), text.len())?;
        self.arena.text.push_str(text);
        Ok(self.add(Node::Str(run)))
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) -> Step<Id> {
        append(&mut self.arena.bytes, bytes).map(|run| self.add(Node::Bytes(run)))
    }

    pub(super) fn byte_array(&mut self, bytes: &[u8]) -> Step<Id> {
        append(&mut self.arena.bytes, bytes).map(|run| self.add(Node::ByteArray(run)))
    }

    pub(super) fn python2_str(&mut self, bytes: &[u8]) -> Step<Id> {
        match std::str::from_utf8(bytes) {
            Ok(text) => self.str(text),
            Err(_) => self.bytes(bytes),
        }
    }

    #[inline(always)]
    pub(super) fn sequence(&mut self, kind: Sequence, items: &[Id]) -> Step<Id> {
        append(&mut self.arena.edges, items).map(|run| self.add(Node::Sequence(kind, run)))
    }

    pub(super) fn global(&mut self, module: Id, name: Id) -> Step<Id> {
        let is_name = |id: Id| {
            self.arena
                .str(id)
                .is_some_and(|name| name.len() <= MAX_NAME_BYTES)
        };
        if !(is_name(module) && is_name(name)) {
            return Err(Fault::Malformed(
                "a global whose name is no string of at most 512 bytes",
            ));
        }
        Ok(self.add(Node::Global(module, name)))
    }

    #[inline(always)]
    pub(super) fn call(&mut self, form: CallForm, callee: Id, args: Id, kwargs: Id) -> Step<Id> {
        let Node::Sequence(Sequence::Tuple, arguments) = self.arena.node(args) else {
            return Err(Fault::Malformed("a call whose arguments are no tuple"));
        };
        if matches!(arguments.len, 0 | 2)
            && form == CallForm::Reduce
            && let Some(bytes) = self.spelled_bytes(callee, arguments)?
        {
            return Ok(bytes);
        }
        if form == CallForm::Reduce {
            return Ok(self.add(Node::Reduce(callee, args)));
        }
        let index = self.add_call(Call {
            kwargs,
            ..Call::new(form, callee, args)
        });
        Ok(self.add(Node::Call(index)))
    }

    #[inline(always)]
    fn add_call(&mut self, call: Call) -> u32 {
        self.arena.calls.push(call);
        self.arena.calls.len() as u32 - 1
    }

    /// The node of `target`, which is about to be changed. A plain call first gets room for its other parts.
    #[inline(always)]
    fn prepare_change(&mut self, target: Id) -> Node {
        if let Node::Reduce(callee, args) = self.arena.node(target) {
            let index = self.add_call(Call::new(CallForm::Reduce, callee, args));
            self.arena.nodes[target.0 as usize] = Node::Call(index);
        }
        self.arena.node(target)
    }

    /// Below protocol 3, bytes are spelled `_codecs.encode(text, "latin1")` or `bytes()`.
    #[inline(never)]
    fn spelled_bytes(&mut self, callee: Id, arguments: Run) -> Step<Option<Id>> {
        let arena = &self.arena;
        let Node::Global(module, name) = arena.node(callee) else {
            return Ok(None);
        };
        match (
            arena.str(module),
            arena.str(name),
            &arena.edges[arguments.range()],
        ) {
            (Some("__builtin__" | "builtins"), Some("bytes"), []) => self.bytes(&[]).map(Some),
            (Some("_codecs"), Some("encode"), &[text, codec])
                if arena.str(codec) == Some("latin1") =>
            {
                if let Some(known) = self.encoded.get(&text) {
                    return Ok(*known);
                }
                let latin1 = |text: &str| {
                    text.chars()
                        .map(|c| u8::try_from(c).ok())
                        .collect::<Option<Vec<u8>>>()
                };
                let bytes = arena
                    .str(text)
                    .and_then(latin1)
                    .map(|bytes| self.bytes(&bytes))
                    .transpose()?;
                self.encoded.insert(text, bytes);
                self.settled = self.arena.nodes.len() as u32;
                Ok(bytes)
            }
            _ => Ok(None),
        }
    }

    #[inline(always)]
    pub(super) fn set_state(&mut self, target: Id, state: Id) -> Step {
        let Node::Call(index) = self.prepare_change(target) else {
            return Err(Fault::Malformed("a state for something that is no object"));
        };
        self.arena.calls[index as usize].state = state;
        Ok(())
    }

    pub(super) fn add_items(&mut self, target: Id, kind: Sequence, items: &[Id]) -> Step {
        let holder = match self.prepare_change(target) {
            Node::Sequence(found, _) if found == kind => target,
            Node::Call(index) if kind == Sequence::List => self.holder(
                index,
                |call| &mut call.list,
                Node::Sequence(kind, Run::default()),
            ),
            _ => {
                return Err(Fault::Malformed(
                    "items for something that cannot hold them",
                ));
            }
        };
        self.extend(holder, items)
    }

    pub(super) fn add_entries(&mut self, target: Id, keys_and_values: &[Id]) -> Step {
        let holder = match self.prepare_change(target) {
            _ if keys_and_values.len() % 2 == 1 => {
                return Err(Fault::Malformed("a key without a value"));
            }
            Node::Dict(_) => target,
            Node::Call(index) => {
                self.holder(index, |call| &mut call.dict, Node::Dict(Run::default()))
            }
            _ => {
                return Err(Fault::Malformed(
                    "entries for something that cannot hold them",
                ));
            }
        };
        self.extend(holder, keys_and_values)
    }

    /// The list or dict that keeps a call's items, made on first use.
    fn holder(&mut self, call: u32, part: fn(&mut Call) -> &mut Id, empty: Node) -> Id {
        let mut holder = *part(&mut self.arena.calls[call as usize]);
        if holder == Id::NONE {
            holder = self.add(empty);
            *part(&mut self.arena.calls[call as usize]) = holder;
        }
        holder
    }

    fn extend(&mut self, holder: Id, children: &[Id]) -> Step {
        let Arena {
            nodes,
            edges,
            regrown,
            ..
        } = &mut self.arena;
        let (Node::Sequence(_, run) | Node::Dict(run)) = &mut nodes[holder.0 as usize] else {
            return Ok(());
        };
        if run.len == 0 {
            *run = append(edges, children)?;
        } else if run.len != Run::REGROWN && run.range().end == edges.len() {
            run.len += append(edges, children)?.len;
        } else {
            regrown
                .entry(holder.0)
                .or_insert_with(|| edges[run.range()].to_vec())
                .extend(children);
            run.len = Run::REGROWN;
            self.settled = self.settled.max(holder.0 + 1);
        }
        Ok(())
    }

    /// The arena with every entry that a dict was given, also those that a later one replaces.
    pub(super) fn into_arena(self) -> Step<Arena> {
        let mut arena = self.arena;
        for (holder, children) in std::mem::take(&mut arena.regrown) {
            if let Node::Sequence(_, run) | Node::Dict(run) = &mut arena.nodes[holder as usize] {
                *run = append(&mut arena.edges, &children)?;
            }
        }
        Ok(arena)
    }
}

impl Arena {
    /// Leaves each dict with the entries that Python's would have.
    pub(super) fn finish(self) -> Arena {
        let mut arena = self;
        let mut edges = std::mem::take(&mut arena.edges);
        for index in 0..arena.nodes.len() {
            if let Node::Dict(run) = arena.nodes[index] {
                let len = settle_repeated_keys(&arena, &mut edges[run.range()]) as u32;
                arena.nodes[index] = Node::Dict(Run { len, ..run });
            }
        }
        arena.edges = edges;
        arena.shrink();
        arena
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Int(i64),
    Str(&'a str),
    Bytes(&'a [u8]),
    Node(Id),
}

fn key(arena: &Arena, id: Id) -> Key<'_> {
    match arena.node(id) {
        Node::Bool(value) => Key::Int(value.into()),
        Node::Int(Packed(value)) => Key::Int(value),
        Node::Str(run) if run.range().len() <= MAX_COMPARED_KEY_BYTES => {
            Key::Str(&arena.text[run.range()])
        }
        Node::Bytes(run) if run.range().len() <= MAX_COMPARED_KEY_BYTES => {
            Key::Bytes(&arena.bytes[run.range()])
        }
        _ => Key::Node(id),
    }
}

/// As in Python, a repeated key keeps its first place and its last value. Gives the length that remains.
fn settle_repeated_keys(arena: &Arena, entries: &mut [Id]) -> usize {
    // Nearly all dicts are the few fields of an object, for which a scan beats hashing.
    const SCANNED: usize = 8;
    let mut few = [None; SCANNED];
    let mut many = HashMap::new();
    let mut kept = 0;
    for index in 0..entries.len() / 2 {
        let id = entries[2 * index];
        let value = entries[2 * index + 1];
        let key = key(arena, id);
        // One number may stand for several objects, so a folded key equals no other.
        let place = if id.is_folded() {
            kept
        } else if entries.len() <= 2 * SCANNED {
            few[kept] = Some(key);
            few.iter()
                .position(|earlier| *earlier == Some(key))
                .unwrap_or(kept)
        } else {
            *many.entry(key).or_insert(kept)
        };
        if place == kept {
            entries[2 * place] = id;
            kept += 1;
        }
        entries[2 * place + 1] = value;
    }
    2 * kept
}

#[inline(always)]
fn append<T: Copy>(pool: &mut Vec<T>, items: &[T]) -> Step<Run> {
    let run = run(pool.len(), items.len())?;
    pool.extend_from_slice(items);
    Ok(run)
}

fn run(start: usize, len: usize) -> Step<Run> {
    u32::try_from(start + len)
        .map(|_| Run {
            start: start as u32,
            len: len as u32,
        })
        .map_err(|_| Fault::TooLarge)
}
