//! The pickle machine, run on data alone.

mod graph;
mod text;

use crate::arena::{Arena, Id, Node};
use crate::error::Error;
use crate::opcode::*;
use crate::value::{CallForm, Ref, Sequence, Shared, Value};
use graph::Graph;
use std::collections::HashMap;
use std::sync::Arc;

/// The longest pickle that is read or written. Memory use is linear in a pickle's length.
pub const MAX_PICKLE_BYTES: usize = (1 << 31) - 64;

/// Reads the pickle (protocol 0 to 5) at the start of `bytes`, and says how many bytes it took.
///
/// # Errors
/// [`Error::Truncated`] if the bytes end first, and [`Error::Malformed`] if they are no pickle.
pub fn parse(bytes: &[u8]) -> Result<(Value, usize), Error> {
    run(bytes, None)
}

/// Like [`parse`], and every node gives `context` back from [`Value::context`].
pub fn parse_with_context(bytes: &[u8], context: Shared) -> Result<(Value, usize), Error> {
    run(bytes, Some(context))
}

fn run(bytes: &[u8], context: Option<Shared>) -> Result<(Value, usize), Error> {
    let (graph, end) = run_machine(bytes, context);
    let (root, used) = end?;
    let arena = Arc::new(graph.finish().map_err(|_| Error::TooLarge)?);
    Ok((Ref::Parsed(&arena, root).to_value(), used))
}

/// Every node that the pickle makes before its end or its first fault, and how many bytes it took.
pub(crate) fn all_nodes(bytes: &[u8]) -> Result<(Arena, Result<usize, Error>), Error> {
    let (graph, end) = run_machine(bytes, None);
    let arena = graph.finish().map_err(|_| Error::TooLarge)?;
    Ok((arena, end.map(|(_, used)| used)))
}

/// The nodes, with the root and the number of bytes taken.
fn run_machine(bytes: &[u8], context: Option<Shared>) -> (Graph, Result<(Id, usize), Error>) {
    let input = bytes.get(..MAX_PICKLE_BYTES).unwrap_or(bytes);
    let mut machine = Machine {
        rest: input,
        graph: Graph::new(context),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Memo::default(),
    };
    let end = loop {
        let offset = input.len() - machine.rest.len();
        match machine.step() {
            Ok(None) => {}
            Ok(Some(root)) => break Ok((root, input.len() - machine.rest.len())),
            Err(Fault::Truncated) if input.len() == bytes.len() => break Err(Error::Truncated),
            Err(Fault::Truncated | Fault::TooLarge) => break Err(Error::TooLarge),
            Err(Fault::Malformed(problem)) => break Err(Error::Malformed { offset, problem }),
        }
    };
    (machine.graph, end)
}

/// Whether Python's unpickler fails at this fault too, so that nothing after it can run.
pub(crate) fn stops_python(problem: &str) -> bool {
    [UNKNOWN_OPCODE, LACKS_OPERANDS, NEVER_STORED, NEWER_PROTOCOL].contains(&problem)
}

const UNKNOWN_OPCODE: &str = "an unknown opcode";
const LACKS_OPERANDS: &str = "an opcode lacks its operands";
const NEVER_STORED: &str = "a reference to a value that was never stored";
const NEWER_PROTOCOL: &str = "a protocol newer than 5";

enum Fault {
    Truncated,
    TooLarge,
    Malformed(&'static str),
}

type Step<T = ()> = Result<T, Fault>;

const EMPTY_STACK: Fault = Fault::Malformed(LACKS_OPERANDS);

/// Picklers count their memo keys up from 0 or 1. Any other key goes to a map, so that it allocates no table.
#[derive(Default)]
struct Memo {
    counted: Vec<Id>,
    scattered: HashMap<usize, Id>,
}

impl Memo {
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

    fn len(&self) -> usize {
        self.counted.len() + self.scattered.len()
    }
}

struct Machine<'a> {
    rest: &'a [u8],
    graph: Graph,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Memo,
}

impl<'a> Machine<'a> {
    /// Runs one opcode. At STOP, gives the result.
    fn step(&mut self) -> Step<Option<Id>> {
        let [opcode] = self.array()?;
        match opcode {
            STOP => return self.pop().map(Some),
            PROTO if self.number(1)? > 5 => return Err(Fault::Malformed(NEWER_PROTOCOL)),
            PROTO => {}
            FRAME => _ = self.take(8)?,
            MARK => self.marks.push(self.stack.len()),
            POP if self.floor() < self.stack.len() => _ = self.pop()?,
            POP | POP_MARK => {
                let start = self.pop_mark()?;
                self.stack.truncate(start);
            }
            PUT | BINPUT | LONG_BINPUT | MEMOIZE => {
                let key = self.memo_key(opcode)?;
                self.memo.put(key, self.top()?);
            }
            APPEND => self.add_items(Sequence::List, self.last(1)?)?,
            APPENDS | ADDITEMS => {
                let start = self.pop_mark()?;
                self.add_items(
                    if opcode == APPENDS {
                        Sequence::List
                    } else {
                        Sequence::Set
                    },
                    start,
                )?;
            }
            SETITEM => self.add_entries(self.last(2)?)?,
            SETITEMS => {
                let start = self.pop_mark()?;
                self.add_entries(start)?;
            }
            BUILD => {
                let state = self.pop()?;
                self.graph.set_state(self.top()?, state)?;
            }
            _ => {
                let id = self.value(opcode)?;
                self.stack.push(id);
            }
        }
        Ok(None)
    }

    /// Runs an opcode that pushes one value.
    fn value(&mut self, opcode: u8) -> Step<Id> {
        match opcode {
            DUP => self.top(),
            GET | BINGET | LONG_BINGET => self.memo_key(opcode).and_then(|key| self.memo.get(key)),
            EMPTY_TUPLE => Ok(Id::EMPTY_TUPLE),
            EMPTY_LIST => self.sequence(Sequence::List, self.stack.len()),
            EMPTY_SET => self.sequence(Sequence::Set, self.stack.len()),
            EMPTY_DICT => Ok(self.graph.add(Node::Dict(Default::default()))),
            TUPLE1 | TUPLE2 | TUPLE3 => self.sequence(
                Sequence::Tuple,
                self.last(usize::from(opcode - TUPLE1) + 1)?,
            ),
            TUPLE => self.marked(Sequence::Tuple),
            LIST => self.marked(Sequence::List),
            FROZENSET => self.marked(Sequence::FrozenSet),
            DICT => {
                let start = self.pop_mark()?;
                let dict = self.graph.add(Node::Dict(Default::default()));
                self.graph
                    .add_entries(dict, self.stack.drain(start..).as_slice())?;
                Ok(dict)
            }
            GLOBAL => self.global_lines(),
            STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                self.graph.global(module, name)
            }
            REDUCE | NEWOBJ | NEWOBJ_EX | INST | OBJ => self.call(opcode),
            BINPERSID | PERSID => {
                let id = if opcode == PERSID {
                    self.text_line()?
                } else {
                    self.pop()?
                };
                Ok(self.graph.add(Node::Persistent(id)))
            }
            _ => self.scalar(opcode),
        }
    }

    fn scalar(&mut self, opcode: u8) -> Step<Id> {
        match opcode {
            NONE => Ok(Id::NONE),
            NEWTRUE => Ok(Id::TRUE),
            NEWFALSE => Ok(Id::FALSE),
            BININT => self
                .array()
                .map(|bytes| self.graph.int(i32::from_le_bytes(bytes).into())),
            BININT1 => self.array().map(|[byte]| self.graph.int(byte.into())),
            BININT2 => self
                .array()
                .map(|bytes| self.graph.int(u16::from_le_bytes(bytes).into())),
            LONG1 | LONG4 => self
                .counted(opcode)
                .and_then(|bytes| self.graph.big_int(bytes)),
            INT | LONG => match self.line()? {
                b"00" if opcode == INT => Ok(Id::FALSE),
                b"01" if opcode == INT => Ok(Id::TRUE),
                line => self.graph.big_int(&text::integer(line)?),
            },
            BINFLOAT => self
                .array()
                .map(|bytes| self.graph.add(Node::Float(f64::from_be_bytes(bytes)))),
            FLOAT => text::number(self.line()?).map(|value| self.graph.add(Node::Float(value))),
            SHORT_BINUNICODE | BINUNICODE | BINUNICODE8 => self
                .counted(opcode)
                .and_then(|bytes| self.graph.str(&String::from_utf8_lossy(bytes))),
            UNICODE => self
                .line()
                .and_then(|line| self.graph.str(&text::unicode(line)?)),
            SHORT_BINBYTES | BINBYTES | BINBYTES8 => self
                .counted(opcode)
                .and_then(|bytes| self.graph.bytes(bytes)),
            BYTEARRAY8 => self
                .counted(opcode)
                .and_then(|bytes| self.graph.byte_array(bytes)),
            SHORT_BINSTRING | BINSTRING => self
                .counted(opcode)
                .and_then(|bytes| self.graph.python2_str(bytes)),
            STRING => self
                .line()
                .and_then(|line| self.graph.python2_str(&text::quoted(line)?)),
            EXT1 | EXT2 | EXT4 => Err(Fault::Malformed(
                "an extension code, which only its writer can resolve",
            )),
            NEXT_BUFFER | READONLY_BUFFER => {
                Err(Fault::Malformed("a buffer that is kept outside the pickle"))
            }
            _ => Err(Fault::Malformed(UNKNOWN_OPCODE)),
        }
    }

    fn call(&mut self, opcode: u8) -> Step<Id> {
        let kwargs = if opcode == NEWOBJ_EX {
            self.pop()?
        } else {
            Id::NONE
        };
        let (args, callee) = match opcode {
            INST => (self.marked(Sequence::Tuple)?, self.global_lines()?),
            OBJ => {
                let start = self.pop_mark()?;
                if start == self.stack.len() {
                    return Err(EMPTY_STACK);
                }
                (self.sequence(Sequence::Tuple, start + 1)?, self.pop()?)
            }
            _ => (self.pop()?, self.pop()?),
        };
        let form = if matches!(opcode, NEWOBJ | NEWOBJ_EX) {
            CallForm::New
        } else {
            CallForm::Reduce
        };
        self.graph.call(form, callee, args, kwargs)
    }

    fn global_lines(&mut self) -> Step<Id> {
        let module = self.text_line()?;
        let name = self.text_line()?;
        self.graph.global(module, name)
    }

    fn memo_key(&mut self, opcode: u8) -> Step<usize> {
        match opcode {
            MEMOIZE => Ok(self.memo.len()),
            BINPUT | BINGET => self.number(1),
            LONG_BINPUT | LONG_BINGET => self.number(4),
            _ => text::number(self.line()?),
        }
    }

    fn marked(&mut self, kind: Sequence) -> Step<Id> {
        let start = self.pop_mark()?;
        self.sequence(kind, start)
    }

    fn sequence(&mut self, kind: Sequence, start: usize) -> Step<Id> {
        self.graph
            .sequence(kind, self.stack.drain(start..).as_slice())
    }

    fn add_items(&mut self, kind: Sequence, start: usize) -> Step {
        let target = self.below(start)?;
        self.graph
            .add_items(target, kind, self.stack.drain(start..).as_slice())
    }

    fn add_entries(&mut self, start: usize) -> Step {
        let target = self.below(start)?;
        self.graph
            .add_entries(target, self.stack.drain(start..).as_slice())
    }

    /// No opcode may reach under the newest mark.
    fn floor(&self) -> usize {
        self.marks.last().copied().unwrap_or(0)
    }

    /// Where the last `count` values start.
    fn last(&self, count: usize) -> Step<usize> {
        self.stack
            .len()
            .checked_sub(count)
            .filter(|start| *start >= self.floor())
            .ok_or(EMPTY_STACK)
    }

    fn below(&self, start: usize) -> Step<Id> {
        if start > self.floor() {
            Ok(self.stack[start - 1])
        } else {
            Err(EMPTY_STACK)
        }
    }

    fn top(&self) -> Step<Id> {
        self.below(self.stack.len())
    }

    fn pop(&mut self) -> Step<Id> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    fn pop_mark(&mut self) -> Step<usize> {
        self.marks.pop().ok_or(EMPTY_STACK)
    }

    fn take(&mut self, count: usize) -> Step<&'a [u8]> {
        self.rest.split_off(..count).ok_or(Fault::Truncated)
    }

    fn array<const N: usize>(&mut self) -> Step<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| Fault::Truncated)
    }

    /// An unsigned little-endian number of `width` bytes.
    fn number(&mut self, width: usize) -> Step<usize> {
        let number = self
            .take(width)?
            .iter()
            .rev()
            .fold(0, |number, byte| number << 8 | u64::from(*byte));
        number.try_into().map_err(|_| Fault::TooLarge)
    }

    /// The bytes of an opcode that gives their count first.
    fn counted(&mut self, opcode: u8) -> Step<&'a [u8]> {
        let count = self.number(match opcode {
            LONG1 | SHORT_BINUNICODE | SHORT_BINBYTES | SHORT_BINSTRING => 1,
            BINUNICODE8 | BINBYTES8 | BYTEARRAY8 => 8,
            _ => 4,
        })?;
        self.take(count)
    }

    fn line(&mut self) -> Step<&'a [u8]> {
        let end = self
            .rest
            .iter()
            .position(|byte| *byte == b'\n')
            .ok_or(Fault::Truncated)?;
        Ok(&self.take(end + 1)?[..end])
    }

    fn text_line(&mut self) -> Step<Id> {
        let line = std::str::from_utf8(self.line()?)
            .map_err(|_| Fault::Malformed("a name that is not UTF-8"))?;
        self.graph.str(line)
    }
}
