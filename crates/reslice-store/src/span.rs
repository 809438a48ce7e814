//! Ranges of bytes that are read on demand.

use std::fmt::{self, Debug};
use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;

use crate::chain::Chain;
use crate::decode::Decoded;
use crate::{Codec, Covered, Error, Location, Result, Stat};

/// A range of a file, or of memory. Cloning and slicing read nothing.
#[derive(Clone)]
pub struct Span {
    source: Arc<dyn Source>,
    start: u64,
    len: u64,
}

/// An open file, or anything else that can be read at an offset.
pub trait Source: Send + Sync {
    /// What errors call it: its path or URL.
    fn name(&self) -> &str;
    /// Its size in bytes when it was opened.
    fn size(&self) -> u64;
    /// Fills all of `buffer` from `offset`.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    /// The bytes without a copy, if they can be had so. A mapping's pages are released when it is dropped.
    fn lend(&self, _offset: u64, _len: usize) -> Option<Lent<'_>> {
        None
    }
    /// Fails if the file was cut, written to or replaced since it was opened.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }
    /// Whether each read crosses a network.
    fn is_remote(&self) -> bool {
        false
    }
    /// The source that its bytes lie in, if it shows only some of another.
    fn whole(&self) -> Option<&Arc<dyn Source>> {
        None
    }
    /// Where in the [`whole`](Self::whole) its byte `offset` lies. Finding that out may take a read.
    fn offset_in_whole(&self, offset: u64) -> Result<u64> {
        Ok(offset)
    }
    /// The file behind it, if there is one.
    fn location(&self) -> Option<Location> {
        None
    }
    /// What the file was when it was opened, where it can still be read after another has taken its name.
    fn stat_when_opened(&self) -> Option<Stat> {
        None
    }
    /// Of the ranges that recorded checksums cover, which lie apart, the first that has bytes of `range`. It is uncut.
    fn first_covered(&self, _range: Range<u64>) -> Option<Covered> {
        None
    }
}

/// Bytes on loan from a [`Source`].
pub enum Lent<'a> {
    /// They were in memory already.
    Memory(&'a [u8]),
    /// They are mapped for as long as this lives.
    Mapped(Box<dyn Deref<Target = [u8]> + Send>),
}

impl Deref for Lent<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Memory(bytes) => bytes,
            Self::Mapped(mapping) => mapping,
        }
    }
}

impl Span {
    /// All of `source`.
    pub fn new(source: Arc<dyn Source>) -> Self {
        Self {
            len: source.size(),
            start: 0,
            source,
        }
    }

    /// Bytes in memory, which errors call `name`.
    pub fn memory(
        name: impl Into<String>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Arc::new(Memory {
            name: name.into(),
            bytes,
        }))
    }

    /// The spans end to end, as one.
    pub fn chain(mut spans: Vec<Span>) -> Self {
        match spans.pop() {
            Some(only) if spans.is_empty() => only,
            last => Self::new(Arc::new(Chain::new(
                spans.into_iter().chain(last).collect(),
            ))),
        }
    }

    /// What this span decompresses to, which must be `len` bytes. It is decoded once, when first read.
    pub fn decoded(&self, codec: Codec, len: u64) -> Self {
        Self::new(Arc::new(Decoded::new(self.clone(), codec, len)))
    }

    /// Decodes now a span whose decoded size is not recorded, and fails if that is over `limit` bytes.
    pub fn decode_at_most(&self, codec: Codec, limit: u64) -> Result<Self> {
        Ok(Self::new(Arc::new(Decoded::at_most(
            self.clone(),
            codec,
            limit,
        )?)))
    }

    /// The number of bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The path or URL of the file.
    pub fn name(&self) -> &str {
        self.source.name()
    }

    /// What this is a range of.
    pub fn source(&self) -> &Arc<dyn Source> {
        &self.source
    }

    /// Where in its source the range starts.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// `len` bytes from `offset`, or [`Error::Short`].
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        self.check_range(offset, len)?;
        Ok(Self {
            source: self.source.clone(),
            start: self.start + offset,
            len,
        })
    }

    /// Fills all of `buffer` from `offset`.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.check_range(offset, buffer.len() as u64)?;
        self.source.read_at(self.start + offset, buffer)
    }

    /// Reads it all into memory. The caller bounds [`len`](Self::len) first.
    pub fn read_all(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads it from the start, unbuffered.
    pub fn reader(&self) -> impl io::Read + use<> {
        Reader {
            span: self.clone(),
            at: 0,
        }
    }

    fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        let end = offset.saturating_add(len);
        if end <= self.len {
            return Ok(());
        }
        Err(Error::Short {
            path: self.name().into(),
            len: self.start + self.len,
            needed: self.start.saturating_add(end),
        })
    }
}

impl Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}[{}..{}]",
            self.name(),
            self.start,
            self.start + self.len
        )
    }
}

struct Memory<B> {
    name: String,
    bytes: B,
}

impl<B: AsRef<[u8]> + Send + Sync> Source for Memory<B> {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.as_ref().len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let needed = offset.saturating_add(buffer.len() as u64);
        let short = || Error::Short {
            path: self.name.clone(),
            len: self.size(),
            needed,
        };
        let bytes = self.lend(offset, buffer.len()).ok_or_else(short)?;
        buffer.copy_from_slice(&bytes);
        Ok(())
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        self.bytes
            .as_ref()
            .get(offset as usize..)?
            .get(..len)
            .map(Lent::Memory)
    }
}

struct Reader {
    span: Span,
    at: u64,
}

impl io::Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.span.len - self.at).min(buffer.len() as u64) as usize;
        self.span
            .read_at(self.at, &mut buffer[..count])
            .map_err(io::Error::other)?;
        self.at += count as u64;
        Ok(count)
    }
}
