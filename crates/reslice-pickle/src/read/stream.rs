//! A pickle that is read through a window, and whose small objects are folded.

use super::folding::{Fold, Folding, Survey};
use super::graph::Graph;
use super::lexer::{Visitor, scan};
use super::machine::Machine;
use super::memo::{FullMemo, Memo};
use super::{End, Fault, MAX_PICKLE_BYTES, Step, into_value, outcome};
use crate::arena::Id;
use crate::error::Error;
use crate::peek::Peek;
use crate::value::Value;

/// The first read of a long file, most of which may lie after the pickle.
const FIRST_READ: usize = 256 << 10;

type ReadAt<'a, E> = dyn Fn(u64, &mut [u8]) -> Result<(), E> + 'a;

/// A file that starts with a pickle too large to hold. Reading it fails with an `E`.
pub struct Stream<'a, E> {
    /// The length of the file.
    pub len: u64,
    /// How many bytes are held at a time, unless one value is longer. A longer pickle is read twice.
    pub window: usize,
    /// Fills a buffer from an offset.
    pub read_at: &'a ReadAt<'a, E>,
}

impl<E> Stream<'_, E> {
    /// Like [`parse`](crate::parse), in little memory where the pickle is mostly small objects.
    ///
    /// `fold` sees an object when it has its state, and may give a number below 2^30. The object is then freed, and
    /// wherever it stood [`Peek::folded`] gives that number. Any object may stay unfolded all the same: a large one,
    /// and all of a pickle that has a cycle or is older than protocol 2.
    ///
    /// ```
    /// use reslice_pickle::Stream;
    ///
    /// // pickle.dumps([argparse.Namespace(step=7)], protocol=2)
    /// let bytes = b"\x80\x02]cargparse\nNamespace\n)\x81}X\x04\0\0\0stepK\x07sba.";
    /// let read_at = |offset: u64, buffer: &mut [u8]| {
    ///     std::io::Read::read_exact(&mut &bytes[offset as usize..], buffer)
    /// };
    /// let stream = Stream { len: bytes.len() as u64, window: 16, read_at: &read_at };
    /// let (list, _) = stream.parse(&mut |object| {
    ///     let [step] = object.attrs(["step"], 8);
    ///     step?.as_u64()?.try_into().ok()
    /// })??;
    /// assert_eq!(list.item(0).and_then(|item| item.peek()?.folded()), Some(7));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The outer one is that of `read_at`, and the inner one as for [`parse`](crate::parse).
    pub fn parse(
        &self,
        fold: &mut dyn FnMut(Peek) -> Option<u32>,
    ) -> Result<Result<(Value, usize), Error>, E> {
        let (graph, end) = self.run(&mut |arena, id, _| fold(Peek { arena, id }))?;
        Ok(into_value(graph, end))
    }

    pub(crate) fn run(&self, fold: Fold) -> Result<(Graph, End), E> {
        let mut failure = None;
        let mut fill = |offset: usize, buffer: &mut [u8]| {
            if failure.is_none() {
                failure = (self.read_at)(offset as u64, buffer).err();
            }
            failure.is_none()
        };
        let window = Window {
            fill: &mut fill,
            len: self.len.min(MAX_PICKLE_BYTES as u64) as usize,
            is_cut: self.len > MAX_PICKLE_BYTES as u64,
            size: self.window.max(1),
            start: 0,
            bytes: Vec::new(),
        };
        let result = window.run(fold);
        failure.map_or(Ok(result), Err)
    }
}

struct Window<'a> {
    /// Says whether the read succeeded.
    fill: &'a mut dyn FnMut(usize, &mut [u8]) -> bool,
    len: usize,
    /// Whether the file goes on after `len`.
    is_cut: bool,
    size: usize,
    /// Where in the file `bytes` lie.
    start: usize,
    bytes: Vec<u8>,
}

impl Window<'_> {
    fn run(mut self, fold: Fold) -> (Graph, End) {
        let mut survey = Survey::new(self.len);
        // Any other fault is the machine's to report, which meets it too.
        let is_surveyed = !matches!(self.scan(&mut survey).1, Err(Fault::Unfoldable));
        if is_surveyed
            && let Some(folding) = Folding::new(survey, fold)
            && let (graph, offset, step) = self.run_with(folding)
            && !matches!(step, Err(Fault::Unfoldable))
        {
            return (graph, outcome(offset, step, self.is_cut));
        }
        let (graph, offset, step) = self.run_with(FullMemo::default());
        (graph, outcome(offset, step, self.is_cut))
    }

    fn run_with(&mut self, memo: impl Memo) -> (Graph, usize, Step<Id>) {
        let mut machine = Machine::new(None, memo);
        let (offset, step) = self.scan(&mut machine);
        (machine.graph, offset, step.map(|()| machine.root))
    }

    /// Like [`scan`], over the whole file.
    fn scan(&mut self, visitor: &mut impl Visitor) -> (usize, Step) {
        if self.start > 0 {
            self.start = 0;
            self.bytes.clear();
        }
        let mut offset = 0;
        loop {
            let (taken, step) = scan(&self.bytes[offset - self.start..], visitor);
            offset += taken;
            if !matches!(step, Err(Fault::Truncated)) || !self.read_more(offset) {
                return (offset, step);
            }
        }
    }

    /// Keeps the bytes from `needed` on. Says whether there were more.
    fn read_more(&mut self, needed: usize) -> bool {
        let end = self.start + self.bytes.len();
        if end == self.len {
            return false;
        }
        if self.bytes.len() >= self.size {
            self.bytes.drain(..needed - self.start);
            self.start = needed;
        }
        let held = self.bytes.len();
        let mut count = self.size.saturating_sub(held);
        if self.len > self.size {
            count = count.min(end.saturating_mul(3).max(FIRST_READ));
        }
        // A value that does not fit doubles the window.
        let count = count.max(end - needed).min(self.len - end);
        self.bytes.reserve_exact(count);
        self.bytes.resize(held + count, 0);
        let is_read = (self.fill)(end, &mut self.bytes[held..]);
        if !is_read {
            self.bytes.truncate(held);
        }
        is_read
    }
}
