//! The two ends of a file, held in memory while it is opened, since each read of a remote file takes a round trip.

use std::borrow::Cow;
use std::io::{self, Read, Seek, SeekFrom};

use reslice_core::{Error, Result, Span};

/// How much of each end is read at first: of a local file, and of a remote one.
const END_BYTES: (u64, u64) = (4 << 10, 128 << 10);
/// How far from a file's end its directory may start: room for about three million records.
const MAX_TAIL_BYTES: u64 = 256 << 20;

pub(super) struct Window {
    pub(super) span: Span,
    head: Vec<u8>,
    tail: Vec<u8>,
    position: u64,
    /// A failure of the store, which the zip library would turn into a complaint about the file.
    pub(super) failure: Option<Error>,
}

impl Window {
    pub(super) fn open(span: Span) -> Result<Self> {
        let end = if span.source().is_remote() {
            END_BYTES.1
        } else {
            END_BYTES.0
        };
        let head = span
            .slice(
                0,
                if span.len() <= 2 * end {
                    span.len()
                } else {
                    end
                },
            )?
            .read_all()?;
        Ok(Self {
            span,
            head,
            tail: Vec::new(),
            position: 0,
            failure: None,
        })
    }

    pub(super) fn head(&self) -> &[u8] {
        &self.head
    }

    /// The bytes, if they are in memory.
    pub(super) fn held(&self, offset: u64, len: u64) -> Option<&[u8]> {
        let offset = usize::try_from(offset).ok()?;
        let len = usize::try_from(len).ok()?;
        let in_tail = || {
            self.tail
                .get(offset.checked_sub(self.tail_start() as usize)?..)?
                .get(..len)
        };
        self.head
            .get(offset..)
            .and_then(|rest| rest.get(..len))
            .or_else(in_tail)
    }

    pub(super) fn bytes(&self, offset: u64, len: u64) -> Result<Cow<'_, [u8]>> {
        Ok(match self.held(offset, len) {
            Some(bytes) => bytes.into(),
            None => self.span.slice(offset, len)?.read_all()?.into(),
        })
    }

    /// The bytes from `offset` to the end. The tail grows fourfold at least, so that it takes few reads.
    pub(super) fn tail_from(&mut self, offset: u64) -> Result<&[u8]> {
        let wanted = self.span.len().saturating_sub(offset);
        if self.held(offset, wanted).is_none() && wanted > 0 {
            if wanted > MAX_TAIL_BYTES {
                let reason = format!(
                    "its zip directory is damaged, or over the limit of {MAX_TAIL_BYTES} bytes"
                );
                return Err(Error::damaged(self.span.name(), reason));
            }
            let len = wanted
                .max(4 * self.tail.len() as u64)
                .max(self.head.len() as u64)
                .min(self.span.len());
            let start = self.span.len() - len;
            let mut tail = self
                .span
                .slice(start, self.tail_start() - start)?
                .read_all()?;
            tail.append(&mut self.tail);
            self.tail = tail;
        }
        Ok(self.held(offset, wanted).unwrap_or_default())
    }

    fn tail_start(&self) -> u64 {
        self.span.len() - self.tail.len() as u64
    }
}

impl Read for Window {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.held(self.position, buffer.len() as u64) {
            Some(mut bytes) => bytes.read(buffer)?,
            None => match self.tail_from(self.position) {
                Ok(mut bytes) => bytes.read(buffer)?,
                Err(error) => return Err(io::Error::other(self.failure.insert(error).clone())),
            },
        };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Window {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(delta) => self.span.len().checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
