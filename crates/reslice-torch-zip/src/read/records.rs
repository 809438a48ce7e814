//! A file's records as one source, which has their bytes end to end.
//!
//! A record then costs a row and no object of its own, and neighbours are read together. The header in front of a
//! record is read only when its bytes are first wanted.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use byteorder::{ByteOrder, LittleEndian};
use reslice_core::{Checksum, Covered, Location, Span};
use reslice_store::{ChecksumList, ChecksumNumbers, ChecksumRef, Error, Lent, Result, Source};

use super::window::Window;
use super::zipped::MAGIC;

/// The most bytes that are read at once for several records. They stay in the processor's cache until they are sorted out.
const JOINED_BYTES: u64 = 100 << 10;
/// Records are read together only if no more than this lies between them.
const JOINED_GAP: u64 = 4 << 10;

/// What lies in front of a record's bytes.
#[derive(Clone, Copy)]
pub(super) enum Header {
    /// A zip's local header, whose length only it knows.
    Zip,
    /// A legacy storage's number of elements, which are this wide.
    Count { element_size: u8 },
}

impl Header {
    const LONGEST_FIXED: usize = 30;

    fn fixed_len(self) -> u64 {
        if let Self::Zip = self { 30 } else { 8 }
    }

    /// Its whole length, if `fixed` is a sound start of it for a record of `len` bytes.
    fn len(self, fixed: &[u8], len: u64) -> Option<u32> {
        let field = |at: usize| u32::from(LittleEndian::read_u16(&fixed[at..]));
        match self {
            Self::Zip => fixed.starts_with(MAGIC).then(|| 30 + field(26) + field(28)),
            Self::Count { element_size } => {
                (LittleEndian::read_u64(fixed) == len / u64::from(element_size)).then_some(8)
            }
        }
    }
}

/// What a file says of one record.
pub(super) struct Record<'a> {
    /// Its name, after the prefix that all share.
    pub(super) key: &'a str,
    pub(super) header: Header,
    /// Where its header starts.
    pub(super) offset: u64,
    pub(super) len: u64,
    /// 0 if there is none.
    pub(super) crc32: u32,
}

struct Row {
    header: Header,
    offset: u64,
    /// Where its bytes end among those of all records.
    end: u64,
    /// Where its key ends among all keys.
    key_end: u32,
    crc32: u32,
    /// 0 until the header has been read.
    header_len: AtomicU32,
}

pub(crate) struct Records {
    /// The file, up to where all records must end.
    file: Span,
    /// What the name of each record starts with.
    prefix: Box<str>,
    keys: String,
    rows: Vec<Row>,
    this: Weak<Self>,
}

/// Making the list.
impl Records {
    /// No records yet. They must all end by `limit`.
    pub(super) fn new(window: &Window, limit: u64, prefix: &str) -> Result<Self> {
        Ok(Self {
            file: window.span.slice(0, limit.min(window.span.len()))?,
            prefix: prefix.into(),
            keys: String::new(),
            rows: Vec::new(),
            this: Weak::new(),
        })
    }

    /// Adds `record`, and gives its index. Its header is checked now if `window` holds it.
    pub(super) fn push(&mut self, window: &Window, record: Record) -> Result<usize> {
        let Record {
            header,
            offset,
            len,
            ..
        } = record;
        self.file
            .slice(offset.saturating_add(header.fixed_len()), len)?;
        self.keys.push_str(record.key);
        let too_many = || self.refusal("it has too many records".into());
        let row = Row {
            header,
            offset,
            end: self.size().checked_add(len).ok_or_else(too_many)?,
            key_end: u32::try_from(self.keys.len()).map_err(|_| too_many())?,
            crc32: record.crc32,
            header_len: AtomicU32::new(0),
        };
        let index = self.rows.len();
        self.rows.push(row);
        if let Some(fixed) = window.held(offset, header.fixed_len()) {
            self.take_header(index, fixed)?;
        }
        Ok(index)
    }

    pub(super) fn finish(mut self) -> Arc<Self> {
        self.rows.shrink_to_fit();
        self.keys.shrink_to_fit();
        Arc::new_cyclic(|this| {
            self.this = this.clone();
            self
        })
    }
}

/// Looking records up.
impl Records {
    pub(crate) fn count(&self) -> usize {
        self.rows.len()
    }

    pub(crate) fn key(&self, index: usize) -> &str {
        let start = index
            .checked_sub(1)
            .map_or(0, |last| self.rows[last].key_end);
        &self.keys[start as usize..self.rows[index].key_end as usize]
    }

    /// The bytes of a record, as a range of this source.
    pub(crate) fn bytes(self: &Arc<Self>, index: usize) -> Result<Span> {
        let range = self.range(index);
        Span::new(self.clone()).slice(range.start, range.end - range.start)
    }

    /// The same as a range of the file.
    pub(super) fn bytes_in_file(&self, index: usize) -> Result<Span> {
        let start = self.start_in_file(index, &Held::default())?;
        self.file.slice(start, self.len(index))
    }

    /// The checksums that are recorded, each with the offset of its record.
    pub(super) fn checksums(&self) -> impl Iterator<Item = (u64, Checksum)> {
        let summed = self
            .rows
            .iter()
            .enumerate()
            .filter(|(_, row)| row.crc32 != 0);
        summed.map(|(index, row)| (row.offset, self.get(index)))
    }

    fn range(&self, index: usize) -> Range<u64> {
        let start = index.checked_sub(1).map_or(0, |last| self.rows[last].end);
        start..self.rows[index].end
    }

    fn len(&self, index: usize) -> u64 {
        let range = self.range(index);
        range.end - range.start
    }

    /// The record that holds byte `offset`, or the number of records if none does.
    fn index_at(&self, offset: u64) -> usize {
        self.rows.partition_point(|row| row.end <= offset)
    }

    fn refusal(&self, reason: String) -> Error {
        let path = self.file.name().into();
        Error::Refused { path, reason }
    }
}

/// Some bytes of the file, in memory.
#[derive(Default)]
struct Held {
    range: Range<u64>,
    /// Kept from read to read, so it may be longer than the range.
    buffer: Vec<u8>,
}

impl Held {
    fn load(&mut self, file: &Span, range: Range<u64>) -> Result<()> {
        let len = (range.end - range.start) as usize;
        self.buffer.resize(self.buffer.len().max(len), 0);
        file.read_at(range.start, &mut self.buffer[..len])?;
        self.range = range;
        Ok(())
    }

    /// Fills `out` from `offset` of `file`, with no read if those bytes are held.
    fn read_at(&self, file: &Span, offset: u64, out: &mut [u8]) -> Result<()> {
        if offset < self.range.start || offset + out.len() as u64 > self.range.end {
            return file.read_at(offset, out);
        }
        out.copy_from_slice(&self.buffer[(offset - self.range.start) as usize..][..out.len()]);
        Ok(())
    }
}

/// Reading.
impl Records {
    /// Checks the fixed part of a record's header, and notes the header's length.
    fn take_header(&self, index: usize, fixed: &[u8]) -> Result<u32> {
        let row = &self.rows[index];
        let len = self.len(index);
        let fits = |header_len: &u32| row.offset + u64::from(*header_len) + len <= self.file.len();
        let Some(header_len) = row.header.len(fixed, len).filter(fits) else {
            let at = self.file.start() + row.offset;
            return Err(self.refusal(format!("the header of the record at byte {at} is damaged")));
        };
        row.header_len.store(header_len, Relaxed);
        Ok(header_len)
    }

    fn start_in_file(&self, index: usize, held: &Held) -> Result<u64> {
        let row = &self.rows[index];
        let mut header_len = row.header_len.load(Relaxed);
        if header_len == 0 {
            let fixed = &mut [0; Header::LONGEST_FIXED][..row.header.fixed_len() as usize];
            held.read_at(&self.file, row.offset, fixed)?;
            header_len = self.take_header(index, fixed)?;
        }
        Ok(row.offset + u64::from(header_len))
    }

    /// Where byte `offset` of the records lies in the source of the file.
    fn start_in_source(&self, offset: u64) -> Result<u64> {
        let index = self.index_at(offset);
        if index == self.rows.len() {
            return Ok(self.file.start() + self.file.len());
        }
        let start = self.start_in_file(index, &Held::default())?;
        Ok(self.file.start() + start + (offset - self.range(index).start))
    }

    /// The range of the file with the small records from `first` on that start before `end`, if there are several.
    ///
    /// No header need be known for that, since a record ends before the next one's header.
    fn neighbours(&self, first: usize, end: u64) -> Option<Range<u64>> {
        let start = self.rows[first].offset;
        let joins = |&index: &usize| {
            let offset = self.rows[index].offset;
            let next = self.rows[index + 1].offset;
            self.range(index).start < end
                && (offset..=offset + self.len(index) + JOINED_GAP).contains(&next)
                && next - start <= JOINED_BYTES
        };
        let count = (first..self.rows.len() - 1).take_while(joins).count();
        (count > 1).then(|| start..self.rows[first + count].offset)
    }
}

impl Source for Records {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.rows.last().map_or(0, |row| row.end)
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let end = offset.saturating_add(buffer.len() as u64);
        if end > self.size() {
            return Err(Error::Short {
                path: self.name().into(),
                len: self.size(),
                needed: end,
            });
        }
        let mut held = Held::default();
        let mut index = self.index_at(offset);
        while offset < end {
            let range = self.range(index);
            if !range.is_empty() {
                if !held.range.contains(&self.rows[index].offset)
                    && let Some(neighbours) = self.neighbours(index, end)
                {
                    held.load(&self.file, neighbours)?;
                }
                let part;
                (part, buffer) = buffer.split_at_mut((range.end.min(end) - offset) as usize);
                let start = self.start_in_file(index, &held)? + (offset - range.start);
                held.read_at(&self.file, start, part)?;
                offset = range.end;
            }
            index += 1;
        }
        Ok(())
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        let record_end = self.rows.get(self.index_at(offset))?.end;
        if len as u64 > record_end - offset {
            return None;
        }
        let start = self.start_in_source(offset).ok()?;
        self.file.source().lend(start, len)
    }

    fn check_unchanged(&self) -> Result<()> {
        self.file.source().check_unchanged()
    }

    fn is_remote(&self) -> bool {
        self.file.source().is_remote()
    }

    fn whole(&self) -> Option<&Arc<dyn Source>> {
        let source = self.file.source();
        Some(source.whole().unwrap_or(source))
    }

    fn offset_in_whole(&self, offset: u64) -> Result<u64> {
        self.file
            .source()
            .offset_in_whole(self.start_in_source(offset)?)
    }

    fn location(&self) -> Option<Location> {
        self.file.source().location()
    }

    fn first_covered(&self, range: Range<u64>) -> Option<Covered> {
        let index = (self.index_at(range.start)..self.rows.len())
            .take_while(|&index| self.range(index).start < range.end)
            .find(|&index| self.rows[index].crc32 != 0 && self.len(index) > 0)?;
        Some(Covered {
            range: self.range(index),
            checksum: ChecksumRef::new(self.this.upgrade()?, index),
            position: 0,
        })
    }
}

impl ChecksumList for Records {
    fn get(&self, index: usize) -> Checksum {
        let bytes = self.this.upgrade().and_then(|this| this.bytes(index).ok());
        let bytes = bytes.expect("a finished list holds the bytes of each of its records");
        let subject = format!("record {}{}", self.prefix, self.key(index));
        Checksum::new(subject, bytes, self.rows[index].crc32)
    }

    fn numbers(&self, index: usize) -> ChecksumNumbers {
        ChecksumNumbers {
            len: self.len(index),
            stored_len: self.len(index),
            crc32: self.rows[index].crc32,
        }
    }
}
