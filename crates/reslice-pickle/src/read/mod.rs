//! Reading a pickle: the lexer hands opcodes to the machine, which fills a graph.

mod folding;
mod graph;
mod lexer;
mod machine;
mod memo;
mod rewind;
mod stream;
mod text;

use crate::arena::{Arena, Id};
use crate::error::Error;
use crate::value::{Ref, Shared, Value};
use graph::Graph;
use machine::Machine;
use memo::FullMemo;
pub(crate) use rewind::Extent;
use std::sync::Arc;
pub use stream::Stream;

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

/// The root and the number of bytes taken, or else the first fault.
type End = Result<(Id, usize), Error>;

fn run(bytes: &[u8], context: Option<Shared>) -> Result<(Value, usize), Error> {
    let (graph, end) = run_machine(bytes, context);
    into_value(graph, end)
}

fn into_value(graph: Graph, end: End) -> Result<(Value, usize), Error> {
    let (root, used) = end?;
    Ok((value_at(all_nodes(graph)?, root), used))
}

pub(crate) fn value_at(arena: Arena, root: Id) -> Value {
    Ref::Parsed(&Arc::new(arena.finish()), root).to_value()
}

/// Every node that the pickle made before its end or its first fault.
pub(crate) fn all_nodes(graph: Graph) -> Result<Arena, Error> {
    graph.into_arena().map_err(|_| Error::TooLarge)
}

pub(crate) fn run_machine(bytes: &[u8], context: Option<Shared>) -> (Graph, End) {
    let input = bytes.get(..MAX_PICKLE_BYTES).unwrap_or(bytes);
    let mut machine = Machine::new(context, FullMemo::default());
    let (offset, step) = lexer::scan(input, &mut machine);
    let end = outcome(
        offset,
        step.map(|()| machine.root),
        input.len() < bytes.len(),
    );
    (machine.graph, end)
}

/// What it means that the machine stopped at `offset`. `is_cut` says that it was not given all of the file.
fn outcome(offset: usize, root: Step<Id>, is_cut: bool) -> End {
    match root {
        Ok(root) => Ok((root, offset)),
        Err(Fault::Truncated) if !is_cut => Err(Error::Truncated),
        Err(Fault::Malformed(problem)) => Err(Error::Malformed { offset, problem }),
        Err(_) => Err(Error::TooLarge),
    }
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
    /// The pickle may be sound, but must be read again with nothing folded.
    Unfoldable,
    Malformed(&'static str),
}

type Step<T = ()> = Result<T, Fault>;
