//! A storage whose header is read only when its bytes are first wanted.

use std::sync::{Arc, OnceLock};

use byteorder::{ByteOrder, LittleEndian};
use reslice_core::{Location, Span};
use reslice_store::{Error, Lent, Result, Source};

use super::window::Window;
use super::zipped::MAGIC;

/// What lies in front of a record's bytes.
#[derive(Clone, Copy)]
pub(super) enum Header {
    /// A zip's local header, whose length only it knows.
    Zip,
    /// A legacy storage's number of elements, which must be this.
    Count(u64),
}

impl Header {
    fn fixed_len(self) -> usize {
        if let Self::Zip = self { 30 } else { 8 }
    }

    /// Its whole length, if `fixed` is a sound start of it.
    fn len(self, fixed: &[u8]) -> Option<u64> {
        let field = |at: usize| u64::from(LittleEndian::read_u16(&fixed[at..]));
        match self {
            Self::Zip => fixed.starts_with(MAGIC).then(|| 30 + field(26) + field(28)),
            Self::Count(count) => (LittleEndian::read_u64(fixed) == count).then_some(8),
        }
    }
}

/// The `len` bytes behind the header at `offset`, which must end by `limit`.
pub(super) fn open(
    window: &Window,
    header: Header,
    offset: u64,
    len: u64,
    limit: u64,
) -> Result<Span> {
    let room = window.span.slice(offset, limit.saturating_sub(offset))?;
    room.slice(header.fixed_len() as u64, len)?;
    let record = Record {
        room,
        header,
        len,
        data: OnceLock::new(),
    };
    match window.held(offset, header.fixed_len() as u64) {
        Some(fixed) => record.behind(fixed),
        None => Ok(Span::new(Arc::new(record))),
    }
}

struct Record {
    /// From the header on.
    room: Span,
    header: Header,
    len: u64,
    data: OnceLock<Span>,
}

impl Record {
    fn behind(&self, fixed: &[u8]) -> Result<Span> {
        let data = self
            .header
            .len(fixed)
            .and_then(|header| self.room.slice(header, self.len).ok());
        data.ok_or_else(|| Error::Refused {
            path: self.room.name().into(),
            reason: format!(
                "the header of the record at byte {} is damaged",
                self.room.start()
            ),
        })
    }

    fn data(&self) -> Result<&Span> {
        if let Some(data) = self.data.get() {
            return Ok(data);
        }
        let fixed = &mut [0; 30][..self.header.fixed_len()];
        self.room.read_at(0, fixed)?;
        let data = self.behind(fixed)?;
        Ok(self.data.get_or_init(|| data))
    }
}

impl Source for Record {
    fn name(&self) -> &str {
        self.room.name()
    }

    fn size(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.data()?.read_at(offset, buffer)
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        let start = self.data().ok()?.slice(offset, len as u64).ok()?.start();
        self.room.source().lend(start, len)
    }

    fn check_unchanged(&self) -> Result<()> {
        self.room.source().check_unchanged()
    }

    fn is_remote(&self) -> bool {
        self.room.source().is_remote()
    }

    fn whole(&self) -> Option<&Arc<dyn Source>> {
        Some(self.room.source())
    }

    fn start(&self) -> Result<u64> {
        Ok(self.data()?.start())
    }

    fn location(&self) -> Option<Location> {
        self.room.source().location()
    }
}
