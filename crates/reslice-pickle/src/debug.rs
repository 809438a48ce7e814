//! A short, Python-like rendering of a value, for messages.

use crate::value::{Children, Sequence, Value, View};
use std::fmt::{self, Formatter};

const MAX_DEPTH: usize = 8;
const MAX_NODES: usize = 200;
const MAX_CHARS: usize = 200;

impl fmt::Debug for Value {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        Printer {
            out,
            nodes_left: MAX_NODES,
        }
        .node(self.view(), 0)
    }
}

struct Printer<'a, 'b> {
    out: &'a mut Formatter<'b>,
    nodes_left: usize,
}

impl Printer<'_, '_> {
    fn node(&mut self, view: View<'_>, depth: usize) -> fmt::Result {
        if depth > MAX_DEPTH || self.nodes_left == 0 {
            return self.out.write_str("...");
        }
        self.nodes_left -= 1;
        match view {
            View::None => self.out.write_str("None"),
            View::Bool(value) => self.out.write_str(if value { "True" } else { "False" }),
            View::Int(value) => write!(self.out, "{value}"),
            View::BigInt(bytes) => write!(self.out, "<integer of {} bytes>", bytes.len()),
            View::Float(value) => write!(self.out, "{value:?}"),
            View::Str(text) => write!(self.out, "\"{}\"", clip(text)),
            View::Bytes(bytes) | View::ByteArray(bytes) => {
                write!(self.out, "<{} bytes>", bytes.len())
            }
            View::Sequence(Sequence::Tuple, items) => self.children(["(", ", ", ")"], items, depth),
            View::Sequence(Sequence::List, items) => self.children(["[", ", ", "]"], items, depth),
            View::Sequence(_, items) => self.children(["{", ", ", "}"], items, depth),
            View::Dict(entries) => self.children(["{", ": ", "}"], entries, depth),
            View::Global(module, name) => write!(self.out, "{}.{}", clip(module), clip(name)),
            View::Call(call) => call
                .parts()
                .iter()
                .flatten()
                .try_for_each(|part| self.node(part.view(), depth + 1)),
            View::Persistent(id) => {
                self.out.write_str("persistent ")?;
                self.node(id.view(), depth + 1)
            }
            View::Opaque(_) => self.out.write_str("<opaque>"),
        }
    }

    fn children(
        &mut self,
        [open, within_pair, close]: [&str; 3],
        items: Children<'_>,
        depth: usize,
    ) -> fmt::Result {
        self.out.write_str(open)?;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out
                    .write_str(if index % 2 == 1 { within_pair } else { ", " })?;
            }
            let is_last_shown = self.nodes_left == 0 || depth >= MAX_DEPTH;
            self.node(item.view(), depth + 1)?;
            if is_last_shown {
                break;
            }
        }
        self.out.write_str(close)
    }
}

fn clip(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", text[..end].escape_debug()),
        None => text.escape_debug().to_string(),
    }
}
