//! Reads a header from the front. Its length is known only at its end.

use std::fmt::Display;

use reslice_core::{Error, Result, Span};

use crate::MAX_HEADER_BYTES;

/// The least that one read fetches. Later ones double what is there, since a remote read is slow.
const FIRST_READ: u64 = 64 << 10;

pub(crate) struct Cursor<'a> {
    file: &'a Span,
    /// The file's first bytes.
    fetched: Vec<u8>,
    position: usize,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(file: &'a Span) -> Self {
        Self {
            file,
            fetched: Vec::new(),
            position: 0,
        }
    }

    pub(crate) fn position(&self) -> usize {
        self.position
    }

    /// The bytes that were taken since the position was `start`.
    pub(crate) fn since(&self, start: usize) -> &[u8] {
        &self.fetched[start..self.position]
    }

    pub(crate) fn damaged(&self, reason: impl Display) -> Error {
        Error::damaged(self.file.name(), reason)
    }

    pub(crate) fn take(&mut self, len: u64) -> Result<&[u8]> {
        let start = self.position;
        let end = len.saturating_add(start as u64);
        if end > self.fetched.len() as u64 {
            self.fetch_to(end)?;
        }
        self.position = end as usize;
        Ok(self.since(start))
    }

    fn fetch_to(&mut self, end: u64) -> Result<()> {
        if end > self.file.len() {
            return Err(self.damaged("it ends within its GGUF header"));
        }
        if end > MAX_HEADER_BYTES {
            return Err(Error::limit(format!(
                "{}: its header is over the limit of {MAX_HEADER_BYTES} bytes",
                self.file.name()
            )));
        }
        let have = self.fetched.len();
        let ahead = (2 * have as u64).clamp(FIRST_READ, MAX_HEADER_BYTES);
        let want = end.max(ahead).min(self.file.len());
        self.fetched.resize(want as usize, 0);
        Ok(self.file.read_at(have as u64, &mut self.fetched[have..])?)
    }

    pub(crate) fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// llama.cpp checks no text, and so neither does this.
    pub(crate) fn string(&mut self) -> Result<String> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }
}
