//! What Python would import and call to load a pickle, and which of that is code rather than data.

mod names;

use std::collections::{BTreeMap, BTreeSet};

use crate::arena::{Arena, Id, Node};
use crate::error::Error;
use crate::peek::Peek;
use crate::read::{Extent, Stream, all_nodes, run_machine, value_at};
use crate::value::Value;
use names::Class;

/// The longest chain of `getattr` calls that is followed.
const MAX_ATTRIBUTES: usize = 32;
/// How a tensor's storage is pickled outside `torch.save`. It unpickles its argument.
const LOAD_FROM_BYTES: (&str, &str) = ("torch.storage", "_load_from_bytes");

/// The names in one or more pickles.
#[derive(Clone, Debug, Default)]
pub struct Audit {
    /// Classes and functions of other modules than the standard library's, such as `omegaconf.DictConfig`.
    pub classes: BTreeSet<String>,
    /// All that is no data: the standard library beyond a list of data types, and other modules' loaders of code.
    pub code: BTreeSet<String>,
    /// The names without dots that have been judged.
    judged: BTreeSet<String>,
}

impl Audit {
    /// Adds the pickle at the start of `bytes`, and says how many bytes it took.
    ///
    /// Every opcode counts, also those whose result is dropped. `nested` gets each `bytes` value, which may be a
    /// pickle in turn, and whether loading this pickle is known to load that one.
    ///
    /// # Errors
    /// As [`parse`](crate::parse). What comes before the fault has been added, since Python would run it.
    pub fn add(
        &mut self,
        bytes: &[u8],
        nested: &mut dyn FnMut(&[u8], bool),
    ) -> Result<usize, Error> {
        let (graph, end) = run_machine(bytes, None);
        self.add_arena(&all_nodes(graph)?, nested);
        end.map(|(_, used)| used)
    }

    /// Like [`add`](Self::add), for a pickle that may be too large to hold.
    ///
    /// # Errors
    /// As [`Stream::parse`].
    pub fn add_stream<E>(
        &mut self,
        stream: &Stream<E>,
        nested: &mut dyn FnMut(&[u8], bool),
    ) -> Result<Result<usize, Error>, E> {
        let read = self.run(stream, nested, &mut |_| Some(0))?;
        Ok(read.map(|(_, _, used)| used))
    }

    /// [`add_stream`](Self::add_stream) and [`Stream::parse`] in one reading. `fold` sees only objects of classes from
    /// outside the standard library, and only those that add nothing to the audit.
    ///
    /// # Errors
    /// As [`Stream::parse`].
    pub fn add_and_parse<E>(
        &mut self,
        stream: &Stream<E>,
        nested: &mut dyn FnMut(&[u8], bool),
        fold: &mut dyn FnMut(Peek) -> Option<u32>,
    ) -> Result<Result<(Value, usize), Error>, E> {
        let read = self.run(stream, nested, fold)?;
        Ok(read.map(|(arena, root, used)| (value_at(arena, root), used)))
    }

    /// Gives the nodes, the root and the number of bytes taken.
    fn run<E>(
        &mut self,
        stream: &Stream<E>,
        nested: &mut dyn FnMut(&[u8], bool),
        fold: &mut dyn FnMut(Peek) -> Option<u32>,
    ) -> Result<Result<(Arena, Id, usize), Error>, E> {
        let mut plain = PlainObjects::default();
        let (graph, end) = stream.run(&mut |arena, id, before| {
            plain
                .contains(arena, before)
                .then(|| fold(Peek { arena, id }))?
        })?;
        Ok(all_nodes(graph).and_then(|arena| {
            self.add_arena(&arena, nested);
            end.map(|(root, used)| (arena, root, used))
        }))
    }

    fn add_arena(&mut self, arena: &Arena, nested: &mut dyn FnMut(&[u8], bool)) {
        let mut loaded = BTreeSet::new();
        for index in 0..arena.nodes.len() {
            self.add_node(arena, Id(index as u32), &mut loaded);
        }
        self.add_passed_functions(arena);
        for (index, node) in arena.nodes.iter().enumerate() {
            if let Node::Bytes(run) | Node::ByteArray(run) = node {
                nested(&arena.bytes[run.range()], loaded.contains(&(index as u32)));
            }
        }
    }

    /// Adds all that `other` found.
    pub fn merge(&mut self, other: Audit) {
        self.classes.extend(other.classes);
        self.code.extend(other.code);
    }

    fn add_node(&mut self, arena: &Arena, id: Id, loaded: &mut BTreeSet<u32>) {
        if let Some((module, name)) = name_of(arena, id) {
            return self.add_name(module, &name);
        }
        let Some(call) = arena.call(arena.node(id)) else {
            return;
        };
        if is_getattr(arena, call.callee) {
            self.add_method(arena, id);
        } else if global(arena, call.callee) == Some(LOAD_FROM_BYTES) {
            match arguments(arena, call.args) {
                &[bytes] if matches!(arena.node(bytes), Node::Bytes(_)) => loaded.insert(bytes.0),
                _ => self
                    .code
                    .insert("torch.storage._load_from_bytes of computed bytes".into()),
            };
        } else if name_of(arena, call.callee).is_none() && !is_legacy_class(arena, call.callee) {
            self.code.insert("a computed function".into());
        }
    }

    fn add_name(&mut self, module: &str, name: &str) {
        let full = format!("{}.{name}", names::modern(module));
        // A DCP folder has a small pickle for each chunk, and all name the same few things.
        if !name.contains('.') && !self.judged.insert(full.clone()) {
            return;
        }
        match names::classify(module, name) {
            Class::Data => {}
            Class::Foreign => _ = self.classes.insert(full),
            Class::Code => _ = self.code.insert(full),
        }
    }

    /// `getattr(object, "name")` is how a bound method is pickled. That of another module's object passes.
    fn add_method(&mut self, arena: &Arena, id: Id) {
        let Some((object, attribute)) = attribute_of(arena, id) else {
            self.code
                .insert("builtins.getattr of a computed name".into());
            return;
        };
        let is_foreign = match arena.node(object) {
            // Only objects of foreign classes are folded.
            Node::Folded(_) => true,
            node => arena
                .call(node)
                .is_some_and(|call| is_foreign(arena, call.callee)),
        };
        if !is_foreign || names::is_special(attribute) {
            self.code
                .insert(format!("builtins.getattr(..., {attribute:?})"));
        }
    }

    /// These two are checked where they are called, so they may not be handed to something else that calls them.
    fn add_passed_functions(&mut self, arena: &Arena) {
        let states = arena.calls.iter().map(|call| call.state);
        for id in arena.edges.iter().copied().chain(states) {
            if is_getattr(arena, id) {
                self.code.insert("builtins.getattr".into());
            } else if global(arena, id) == Some(LOAD_FROM_BYTES) {
                self.code.insert("torch.storage._load_from_bytes".into());
            }
        }
    }
}

/// The objects that may be freed unseen: they are of a foreign class, and only call what has been named before them.
#[derive(Default)]
struct PlainObjects {
    /// Whether each class is foreign, by its node. An object that names a class is not freed, so the nodes stay.
    classes: BTreeMap<u32, bool>,
    /// The nodes before this have been searched for `getattr` and `_load_from_bytes`.
    searched: usize,
    /// Whether one of those has been named. Until then no object can hold one.
    has_checked_function: bool,
}

impl PlainObjects {
    /// Whether the object that was made since `before` is one.
    fn contains(&mut self, arena: &Arena, before: Extent) -> bool {
        let start = before.nodes as usize;
        let is_checked =
            |id: Id| is_getattr(arena, id) || global(arena, id) == Some(LOAD_FROM_BYTES);
        self.has_checked_function |= (self.searched..start).any(|at| is_checked(Id(at as u32)));
        self.searched = start.max(self.searched);
        let is_named = |callee: Id| matches!(arena.node(callee), Node::Global(..));
        let is_plain = |node: &Node| match *node {
            Node::Global(..) | Node::Bytes(_) | Node::ByteArray(_) => false,
            node => arena.call(node).is_none_or(|call| is_named(call.callee)),
        };
        let nodes = &arena.nodes[start..];
        let calls = nodes.iter().filter_map(|node| arena.call(*node));
        let edges = arena.edges[before.edges as usize..].iter().copied();
        let mut parts = edges.chain(calls.flat_map(|call| [call.callee, call.state]));
        if (self.has_checked_function && parts.any(is_checked)) || !nodes.iter().all(is_plain) {
            return false;
        }
        // Its nodes may be freed, and others take their places.
        self.searched = start;
        arena.call(nodes[0]).is_some_and(|object| {
            let known = self.classes.entry(object.callee.0);
            *known.or_insert_with(|| is_foreign(arena, object.callee))
        })
    }
}

fn is_foreign(arena: &Arena, class: Id) -> bool {
    name_of(arena, class)
        .is_some_and(|(module, name)| names::classify(module, &name) == Class::Foreign)
}

fn global(arena: &Arena, id: Id) -> Option<(&str, &str)> {
    let Node::Global(module, name) = arena.node(id) else {
        return None;
    };
    arena.str(module).zip(arena.str(name))
}

fn is_getattr(arena: &Arena, id: Id) -> bool {
    matches!(
        global(arena, id),
        Some(("builtins" | "__builtin__", "getattr"))
    )
}

fn arguments(arena: &Arena, tuple: Id) -> &[Id] {
    if let Node::Sequence(_, run) = arena.node(tuple) {
        &arena.edges[run.range()]
    } else {
        &[]
    }
}

/// torch's legacy format names a module's class inside a persistent id.
fn is_legacy_class(arena: &Arena, id: Id) -> bool {
    let Node::Persistent(reference) = arena.node(id) else {
        return false;
    };
    matches!(arguments(arena, reference), &[_, class, ..] if name_of(arena, class).is_some())
}

/// The object and the name of a call `getattr(object, "name")`.
fn attribute_of(arena: &Arena, id: Id) -> Option<(Id, &str)> {
    let call = arena.call(arena.node(id))?;
    let &[object, name] = arguments(arena, call.args) else {
        return None;
    };
    let name = arena.str(name).filter(|name| name.len() <= 128)?;
    is_getattr(arena, call.callee).then_some((object, name))
}

/// The module and dotted name of a global, or of an attribute of one.
fn name_of(arena: &Arena, mut id: Id) -> Option<(&str, String)> {
    let mut parts = Vec::new();
    while let Some((object, attribute)) =
        attribute_of(arena, id).filter(|_| parts.len() < MAX_ATTRIBUTES)
    {
        parts.push(attribute);
        id = object;
    }
    let (module, name) = global(arena, id)?;
    parts.push(name);
    parts.reverse();
    Some((module, parts.join(".")))
}
