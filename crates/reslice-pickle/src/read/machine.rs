//! The pickle machine, run on data alone.

use super::graph::Graph;
use super::lexer::{Visitor, array, memo_key};
use super::memo::Memo;
use super::{Fault, LACKS_OPERANDS, NEWER_PROTOCOL, Step, UNKNOWN_OPCODE, text};
use crate::arena::{Id, Node, Packed};
use crate::opcode::*;
use crate::value::{CallForm, Sequence, Shared};

const EMPTY_STACK: Fault = Fault::Malformed(LACKS_OPERANDS);

pub(super) struct Machine<M> {
    pub(super) graph: Graph,
    /// The result, once STOP has run.
    pub(super) root: Id,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: M,
}

impl<M: Memo> Visitor for Machine<M> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn visit(&mut self, opcode: u8, operand: &[u8]) -> Step<bool> {
        match opcode {
            STOP => {
                self.root = self.pop()?;
                return Ok(true);
            }
            PROTO if array(operand)? > [5] => return Err(Fault::Malformed(NEWER_PROTOCOL)),
            PROTO | FRAME => {}
            MARK => self.marks.push(self.stack.len()),
            POP if self.floor() < self.stack.len() => _ = self.pop()?,
            POP | POP_MARK => {
                let start = self.pop_mark()?;
                self.stack.truncate(start);
            }
            MEMOIZE => {
                let key = self.memo.next_key();
                self.memo.put(key, self.top()?);
            }
            PUT | BINPUT | LONG_BINPUT => self.memo.put(memo_key(opcode, operand)?, self.top()?),
            DUP => self.push_again(self.top()?),
            GET | BINGET | LONG_BINGET => {
                self.push_again(self.memo.get(memo_key(opcode, operand)?)?)
            }
            APPEND => self.add_items(Sequence::List, self.last(1)?)?,
            APPENDS => {
                let start = self.pop_mark()?;
                self.add_items(Sequence::List, start)?;
            }
            ADDITEMS => {
                let start = self.pop_mark()?;
                self.add_items(Sequence::Set, start)?;
            }
            SETITEM => self.add_entries(self.last(2)?)?,
            SETITEMS => {
                let start = self.pop_mark()?;
                self.add_entries(start)?;
            }
            BUILD => self.build()?,
            _ => {
                let id = self.value(opcode, operand)?;
                self.stack.push(id);
            }
        }
        Ok(false)
    }
}

impl<M: Memo> Machine<M> {
    pub(super) fn new(context: Option<Shared>, memo: M) -> Self {
        Self {
            graph: Graph::new(context),
            root: Id::NONE,
            stack: Vec::new(),
            marks: Vec::new(),
            memo,
        }
    }

    /// Runs an opcode that pushes one new value.
    #[inline(always)]
    fn value(&mut self, opcode: u8, operand: &[u8]) -> Step<Id> {
        match opcode {
            EMPTY_TUPLE => Ok(Id::EMPTY_TUPLE),
            EMPTY_LIST => self.sequence(Sequence::List, self.stack.len()),
            EMPTY_SET => self.sequence(Sequence::Set, self.stack.len()),
            EMPTY_DICT => Ok(self.graph.add(Node::Dict(Default::default()))),
            TUPLE1 => self.sequence(Sequence::Tuple, self.last(1)?),
            TUPLE2 => self.sequence(Sequence::Tuple, self.last(2)?),
            TUPLE3 => self.sequence(Sequence::Tuple, self.last(3)?),
            TUPLE => self.marked(Sequence::Tuple),
            LIST => self.marked(Sequence::List),
            FROZENSET => self.marked(Sequence::FrozenSet),
            DICT => {
                let start = self.pop_mark()?;
                let dict = self.graph.add(Node::Dict(Default::default()));
                self.graph.add_entries(dict, &self.stack[start..])?;
                self.stack.truncate(start);
                Ok(dict)
            }
            GLOBAL => self.global_lines(operand),
            STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                self.graph.global(module, name)
            }
            REDUCE | NEWOBJ | NEWOBJ_EX | INST | OBJ => self.call(opcode, operand),
            PERSID => {
                let id = self.name(operand)?;
                Ok(self.graph.add(Node::Persistent(id)))
            }
            BINPERSID => {
                let id = self.pop()?;
                Ok(self.graph.add(Node::Persistent(id)))
            }
            _ => scalar(&mut self.graph, opcode, operand),
        }
    }

    #[inline(always)]
    fn call(&mut self, opcode: u8, operand: &[u8]) -> Step<Id> {
        let kwargs = if opcode == NEWOBJ_EX {
            self.pop()?
        } else {
            Id::NONE
        };
        let (args, callee) = match opcode {
            INST => (self.marked(Sequence::Tuple)?, self.global_lines(operand)?),
            OBJ => {
                let start = self.pop_mark()?;
                if start == self.stack.len() {
                    return Err(EMPTY_STACK);
                }
                (self.sequence(Sequence::Tuple, start + 1)?, self.pop()?)
            }
            _ => (self.pop()?, self.pop()?),
        };
        if !matches!(opcode, NEWOBJ | NEWOBJ_EX) {
            return self.graph.call(CallForm::Reduce, callee, args, kwargs);
        }
        let object = self.graph.call(CallForm::New, callee, args, kwargs)?;
        self.memo.open(&self.graph, object);
        Ok(object)
    }

    #[inline(always)]
    fn build(&mut self) -> Step {
        let state = self.pop()?;
        let object = self.pop()?;
        self.memo.change(object)?;
        self.graph.set_state(object, state)?;
        let object = self.memo.close(&mut self.graph, object);
        self.stack.push(object);
        Ok(())
    }

    /// A module on one line, and a name on the next.
    fn global_lines(&mut self, operand: &[u8]) -> Step<Id> {
        let mut lines = operand.split(|byte| *byte == b'\n');
        let module = self.name(lines.next().unwrap_or_default())?;
        let name = self.name(lines.next().unwrap_or_default())?;
        self.graph.global(module, name)
    }

    fn name(&mut self, line: &[u8]) -> Step<Id> {
        let name =
            std::str::from_utf8(line).map_err(|_| Fault::Malformed("a name that is not UTF-8"))?;
        self.graph.str(name)
    }

    #[inline(always)]
    fn push_again(&mut self, id: Id) {
        self.memo.share(&self.graph, id);
        self.stack.push(id);
    }

    fn marked(&mut self, kind: Sequence) -> Step<Id> {
        let start = self.pop_mark()?;
        self.sequence(kind, start)
    }

    #[inline(always)]
    fn sequence(&mut self, kind: Sequence, start: usize) -> Step<Id> {
        let sequence = self.graph.sequence(kind, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(sequence)
    }

    fn add_items(&mut self, kind: Sequence, start: usize) -> Step {
        let target = self.below(start)?;
        self.memo.change(target)?;
        self.graph.add_items(target, kind, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(())
    }

    fn add_entries(&mut self, start: usize) -> Step {
        let target = self.below(start)?;
        self.memo.change(target)?;
        self.graph.add_entries(target, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(())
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
}

/// Runs an opcode whose value has no parts.
#[inline(always)]
fn scalar(graph: &mut Graph, opcode: u8, operand: &[u8]) -> Step<Id> {
    match opcode {
        NONE => Ok(Id::NONE),
        NEWTRUE => Ok(Id::TRUE),
        NEWFALSE => Ok(Id::FALSE),
        BININT => Ok(graph.int(i32::from_le_bytes(array(operand)?).into())),
        BININT1 => Ok(graph.int(u8::from_le_bytes(array(operand)?).into())),
        BININT2 => Ok(graph.int(u16::from_le_bytes(array(operand)?).into())),
        LONG1 | LONG4 => graph.big_int(operand),
        INT if operand == b"00" => Ok(Id::FALSE),
        INT if operand == b"01" => Ok(Id::TRUE),
        INT | LONG => graph.big_int(&text::integer(operand)?),
        BINFLOAT => Ok(graph.add(Node::Float(Packed(f64::from_be_bytes(array(operand)?))))),
        FLOAT => Ok(graph.add(Node::Float(Packed(text::number(operand)?)))),
        SHORT_BINUNICODE | BINUNICODE | BINUNICODE8 => match std::str::from_utf8(operand) {
            Ok(text) => graph.str(text),
            Err(_) => graph.str(&String::from_utf8_lossy(operand)),
        },
        UNICODE => graph.str(&text::unicode(operand)?),
        SHORT_BINBYTES | BINBYTES | BINBYTES8 => graph.bytes(operand),
        BYTEARRAY8 => graph.byte_array(operand),
        SHORT_BINSTRING | BINSTRING => graph.python2_str(operand),
        STRING => graph.python2_str(&text::quoted(operand)?),
        EXT1 | EXT2 | EXT4 => Err(Fault::Malformed(
            "an extension code, which only its writer can resolve",
        )),
        NEXT_BUFFER | READONLY_BUFFER => {
            Err(Fault::Malformed("a buffer that is kept outside the pickle"))
        }
        _ => Err(Fault::Malformed(UNKNOWN_OPCODE)),
    }
}
