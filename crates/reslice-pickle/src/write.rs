//! Writing a graph as a protocol 2 pickle.

use crate::build::trim_sign;
use crate::error::Error;
use crate::opcode::*;
use crate::read::MAX_PICKLE_BYTES;
use crate::value::{CallForm, Children, Identity, Ref, Sequence, Value, View};
use std::collections::HashMap;
use std::hash::{Hash, Hasher};

/// Strings up to this length are shared by content, and longer ones by identity.
const MAX_INTERNED_BYTES: usize = 256;
/// A tuple or call on a cycle is entered again before it is finished. This, and four for each node, bounds the
/// work that is repeated.
const MAX_REPEATED_TASKS: usize = 1 << 18;
/// Each level of a nested class takes a call to write.
const MAX_CLASS_NESTING: usize = 16;
/// Items are added in batches, as Python does, to keep the reader's stack short.
const BATCH: usize = 1000;

/// Writes `root` with protocol 2, keeping shared nodes shared and cycles closed. Equal graphs give equal bytes.
///
/// `substitute` sees each node other than `None`, booleans and numbers once, parents first, and may give another
/// to write in its place. It is not asked about that replacement, but it is about the replacement's parts.
///
/// Only opcodes that `torch.load(weights_only=True)` knows are used, except for keyword arguments, integers over
/// 255 bytes, names with line breaks, and cycles through a tuple, a set or a call's arguments.
///
/// # Errors
/// If an opaque node is not replaced, if a cycle has no list, dict or object state on it, or if the pickle would be
/// longer than [`MAX_PICKLE_BYTES`].
pub fn write(
    root: &Value,
    substitute: &mut dyn FnMut(&Value) -> Option<Value>,
) -> Result<Vec<u8>, Error> {
    let mut writer = Writer {
        out: vec![PROTO, 2],
        tasks: vec![Task::Visit(root.clone())],
        ..Writer::default()
    };
    while let Some(task) = writer.tasks.pop() {
        match task {
            Task::Visit(value) => writer.visit(value, substitute)?,
            Task::Emit(opcodes) => writer.out.extend(opcodes),
            Task::Made(value, slot) => writer.made(value, slot),
            Task::Fill(holder, start) => writer.fill(holder, start),
        }
        if writer.out.len() + 5 * writer.gets.len() > MAX_PICKLE_BYTES {
            return Err(Error::TooLarge);
        }
    }
    writer.out.push(STOP);
    Ok(writer.insert_memo_opcodes())
}

enum Task {
    Visit(Value),
    Emit(&'static [u8]),
    /// The node is now on top of the stack, still without its state and items.
    Made(Value, usize),
    /// Add the children of this list or dict, from this index on, to the top of the stack.
    Fill(Value, usize),
}

/// A node as the memo tells it from others. Holding the node keeps its identity from being used again.
struct Key(Value);

impl Key {
    fn essence(&self) -> Result<(Option<&str>, &str), Identity> {
        match self.0.view() {
            View::Str(text) if text.len() <= MAX_INTERNED_BYTES => Ok((None, text)),
            View::Global(module, name) if module.len() + name.len() <= MAX_INTERNED_BYTES => {
                Ok((Some(module), name))
            }
            _ => Err(self.0.identity()),
        }
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.essence().hash(hasher);
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Key) -> bool {
        self.essence() == other.essence()
    }
}

impl Eq for Key {}

/// Which nodes are shared is known only at the end, so `out` has no memo opcodes until then.
#[derive(Default)]
struct Writer {
    out: Vec<u8>,
    tasks: Vec<Task>,
    slots: HashMap<Key, usize>,
    replacements: HashMap<usize, Value>,
    /// For each slot, the place in `out` at which its node is made.
    made_at: Vec<Option<u32>>,
    /// The place and slot of each later use of a node.
    gets: Vec<(u32, usize)>,
    repeated_tasks: usize,
}

impl Writer {
    fn visit(
        &mut self,
        value: Value,
        substitute: &mut dyn FnMut(&Value) -> Option<Value>,
    ) -> Result<(), Error> {
        if self.plain(&value) {
            return Ok(());
        }
        let (mut slot, mut is_new) = self.slot(&value);
        if is_new && let Some(replacement) = substitute(&value) {
            self.replacements.insert(slot, replacement);
        }
        let value = match self.replacements.get(&slot).cloned() {
            Some(replacement) if self.plain(&replacement) => return Ok(()),
            Some(replacement) => {
                let (own_slot, is_unseen) = self.slot(&replacement);
                slot = own_slot;
                is_new = is_unseen || is_new;
                replacement
            }
            None => value,
        };
        if self.made_at[slot].is_some() {
            self.gets.push((self.out.len() as u32, slot));
            return Ok(());
        }
        let before = self.tasks.len();
        self.tasks.push(Task::Made(value.clone(), slot));
        self.make(&value)?;
        if !is_new {
            self.repeated_tasks += self.tasks.len() - before;
        }
        if self.repeated_tasks > MAX_REPEATED_TASKS + 4 * self.made_at.len() {
            return Err(Error::Unwritable(
                "a value that must exist before it can be made",
            ));
        }
        Ok(())
    }

    fn slot(&mut self, value: &Value) -> (usize, bool) {
        let next = self.made_at.len();
        let slot = *self.slots.entry(Key(value.clone())).or_insert(next);
        if slot == next {
            self.made_at.push(None);
        }
        (slot, slot == next)
    }

    /// Writes a value that is never memoized, and says whether this was one.
    fn plain(&mut self, value: &Value) -> bool {
        match value.view() {
            View::None => self.out.push(NONE),
            View::Bool(value) => self.out.push(if value { NEWTRUE } else { NEWFALSE }),
            View::Int(value @ 0..=0xff) => self.opcode(BININT1, &value.to_le_bytes()[..1]),
            View::Int(value @ 0..=0xffff) => self.opcode(BININT2, &value.to_le_bytes()[..2]),
            View::Int(value) if i32::try_from(value).is_ok() => {
                self.opcode(BININT, &value.to_le_bytes()[..4])
            }
            View::Int(value) => self.long(trim_sign(&value.to_le_bytes())),
            View::Float(value) => self.opcode(BINFLOAT, &value.to_be_bytes()),
            View::Sequence(Sequence::Tuple, items) if items.len() == 0 => {
                self.out.push(EMPTY_TUPLE)
            }
            _ => return false,
        }
        true
    }

    /// Writes, or queues, what puts a node on the stack. Tasks run in the reverse of the order they are queued in.
    fn make(&mut self, value: &Value) -> Result<(), Error> {
        match value.view() {
            View::BigInt(bytes) => self.long(bytes),
            View::Str(text) => self.str(text),
            View::Bytes(bytes) => self.bytes(bytes),
            View::ByteArray(bytes) => {
                self.global("__builtin__", "bytearray");
                self.bytes(bytes);
                self.out.extend([TUPLE1, REDUCE]);
            }
            View::Global(_, name) if name.matches('.').count() > MAX_CLASS_NESTING => {
                return Err(Error::Unwritable("a class that is nested over 16 deep"));
            }
            View::Global(module, name) => self.global(module, name),
            View::Dict(_) => self.out.push(EMPTY_DICT),
            View::Sequence(Sequence::List, _) => self.out.push(EMPTY_LIST),
            View::Sequence(Sequence::Tuple, items) => match items.len() {
                1 => self.queue(items.iter(), &[TUPLE1]),
                2 => self.queue(items.iter(), &[TUPLE2]),
                3 => self.queue(items.iter(), &[TUPLE3]),
                _ => {
                    self.out.push(MARK);
                    self.queue(items.iter(), &[TUPLE]);
                }
            },
            View::Sequence(kind, items) => {
                self.global(
                    "__builtin__",
                    if kind == Sequence::Set {
                        "set"
                    } else {
                        "frozenset"
                    },
                );
                self.out.extend([EMPTY_LIST, MARK]);
                self.queue(items.iter(), &[APPENDS, TUPLE1, REDUCE]);
            }
            View::Call(call) => {
                let opcode: &[u8] = match (call.form, call.kwargs) {
                    (CallForm::Reduce, _) => &[REDUCE],
                    (CallForm::New, None) => &[NEWOBJ],
                    (CallForm::New, Some(_)) => &[NEWOBJ_EX],
                };
                self.queue(
                    [call.callee, call.args].into_iter().chain(call.kwargs),
                    opcode,
                );
            }
            View::Persistent(id) => self.queue([id].into_iter(), &[BINPERSID]),
            View::Opaque(_) => return Err(Error::Unwritable("an opaque value")),
            View::None | View::Bool(_) | View::Int(_) | View::Float(_) => _ = self.plain(value),
        }
        Ok(())
    }

    fn made(&mut self, value: Value, slot: usize) {
        if self.made_at[slot].is_some() {
            // A cycle led back here, and made the node first. That one is the node that others refer to.
            self.out.push(POP);
            self.gets.push((self.out.len() as u32, slot));
            return;
        }
        self.made_at[slot] = Some(self.out.len() as u32);
        match value.view() {
            View::Dict(_) | View::Sequence(Sequence::List, _) => {
                self.tasks.push(Task::Fill(value, 0))
            }
            View::Call(call) => {
                if let Some(state) = call.state {
                    self.queue([state].into_iter(), &[BUILD]);
                }
                self.tasks.extend(
                    call.dict
                        .into_iter()
                        .chain(call.list)
                        .map(|items| Task::Fill(items.to_value(), 0)),
                );
            }
            _ => {}
        }
    }

    fn fill(&mut self, holder: Value, start: usize) {
        let children: Children<'_> = Ref::Value(&holder).children();
        let end = children.len().min(start + BATCH);
        if start == end {
            return;
        }
        self.tasks.push(Task::Fill(holder.clone(), end));
        self.out.push(MARK);
        let opcode: &[u8] = if matches!(holder.view(), View::Dict(_)) {
            &[SETITEMS]
        } else {
            &[APPENDS]
        };
        self.queue((start..end).filter_map(|index| children.get(index)), opcode);
    }

    fn queue<'a>(
        &mut self,
        operands: impl DoubleEndedIterator<Item = Ref<'a>>,
        then: &'static [u8],
    ) {
        self.tasks.push(Task::Emit(then));
        self.tasks.extend(
            operands
                .rev()
                .map(|operand| Task::Visit(operand.to_value())),
        );
    }

    fn opcode(&mut self, opcode: u8, argument: &[u8]) {
        self.out.push(opcode);
        self.out.extend(argument);
    }

    fn long(&mut self, bytes: &[u8]) {
        match u8::try_from(bytes.len()) {
            Ok(count) => self.opcode(LONG1, &[count]),
            Err(_) => self.opcode(LONG4, &(bytes.len() as u32).to_le_bytes()),
        }
        self.out.extend(bytes);
    }

    fn str(&mut self, text: &str) {
        self.opcode(BINUNICODE, &(text.len() as u32).to_le_bytes());
        self.out.extend(text.as_bytes());
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.global("_codecs", "encode");
        self.str(&bytes.iter().copied().map(char::from).collect::<String>());
        self.str("latin1");
        self.out.extend([TUPLE2, REDUCE]);
    }

    /// Protocol 2 cannot name a nested class, so `m.A.B` is written as `getattr(m.A, "B")`.
    fn global(&mut self, module: &str, name: &str) {
        let mut path = name.split('.');
        let outermost = path.next().unwrap_or_default();
        path.clone()
            .for_each(|_| self.opcode(GLOBAL, b"__builtin__\ngetattr\n"));
        if module.contains('\n') || outermost.contains('\n') {
            self.str(module);
            self.str(outermost);
            self.out.push(STACK_GLOBAL);
        } else {
            self.opcode(GLOBAL, format!("{module}\n{outermost}\n").as_bytes());
        }
        for inner in path {
            self.str(inner);
            self.out.extend([TUPLE2, REDUCE]);
        }
    }

    fn insert_memo_opcodes(self) -> Vec<u8> {
        let Writer {
            out: plain,
            made_at,
            gets,
            ..
        } = self;
        let mut puts: Vec<u32> = gets.iter().filter_map(|(_, slot)| made_at[*slot]).collect();
        puts.sort_unstable();
        puts.dedup();
        // No two nodes are made at one place, so a node's memo key can be the rank of its place.
        let key = |slot: usize| puts.partition_point(|place| Some(*place) < made_at[slot]);
        let mut insertions: Vec<_> = puts
            .iter()
            .enumerate()
            .map(|(key, place)| (*place, false, key))
            .collect();
        insertions.extend(gets.iter().map(|(place, slot)| (*place, true, key(*slot))));
        insertions.sort_by_key(|(place, is_get, _)| (*place, *is_get));

        let mut out = Vec::with_capacity(plain.len() + 5 * insertions.len());
        let mut copied = 0;
        for (place, is_get, key) in insertions {
            out.extend(&plain[copied..place as usize]);
            copied = place as usize;
            match u8::try_from(key) {
                Ok(key) => out.extend([if is_get { BINGET } else { BINPUT }, key]),
                Err(_) => {
                    out.push(if is_get { LONG_BINGET } else { LONG_BINPUT });
                    out.extend((key as u32).to_le_bytes());
                }
            }
        }
        out.extend(&plain[copied..]);
        out
    }
}
