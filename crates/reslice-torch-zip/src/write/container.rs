//! A stored zip as segments. A tensor's CRC is not known yet, so it follows the data in a descriptor.

use reslice_core::{CrcEncoding, Error, Result, Segment, Tensor};

/// Data starts on a multiple of this, as in torch's own files, so that mapped tensors are aligned.
const ALIGNMENT: u64 = 64;
/// A size or offset from this up moves to a zip64 field, and this stands in its place.
const OVERFLOW: u64 = u32::MAX as u64;
const HAS_DESCRIPTOR: u64 = 1 << 3;
/// 1 January 1980, the earliest date that a zip can give.
const DATE: u64 = 0x21;
/// Far above any disk, and low enough that no offset overflows.
const MAX_BYTES: u64 = 1 << 60;

#[derive(Default)]
pub(super) struct Zip {
    segments: Vec<Segment>,
    len: u64,
    records: Vec<Record>,
}

struct Record {
    name: String,
    offset: u64,
    len: u64,
    crc: Crc,
}

#[derive(Clone, Copy)]
enum Crc {
    Known(u32),
    OfSegment(usize),
}

impl Record {
    fn version(&self) -> u64 {
        if self.len.max(self.offset) >= OVERFLOW {
            45
        } else {
            20
        }
    }

    fn flags(&self) -> u64 {
        if let Crc::OfSegment(_) = self.crc {
            HAS_DESCRIPTOR
        } else {
            0
        }
    }
}

impl Zip {
    /// Adds a record of under 4 GiB.
    pub(super) fn add_bytes(&mut self, name: &str, bytes: Vec<u8>) {
        let crc = Crc::Known(crc32fast::hash(&bytes));
        let record = Record {
            name: name.into(),
            offset: self.len,
            len: bytes.len() as u64,
            crc,
        };
        self.local_header(&record);
        self.bytes(&bytes);
        self.records.push(record);
    }

    pub(super) fn add_tensor(
        &mut self,
        record_name: &str,
        name: String,
        tensor: Tensor,
    ) -> Result<()> {
        let len = tensor.byte_len();
        if len == 0 {
            self.add_bytes(record_name, Vec::new());
            return Ok(());
        }
        if self.len + len > MAX_BYTES {
            return Err(Error::limit("the file would be larger than any disk"));
        }
        let mut record = Record {
            name: record_name.into(),
            offset: self.len,
            len,
            crc: Crc::OfSegment(0),
        };
        self.local_header(&record);
        record.crc = Crc::OfSegment(self.segments.len());
        self.push(Segment::tensor(name, tensor));
        self.bytes(b"PK\x07\x08");
        self.crc(record.crc);
        let width = if len >= OVERFLOW { 8 } else { 4 };
        self.fields(&[(len, width), (len, width)]);
        self.records.push(record);
        Ok(())
    }

    pub(super) fn finish(mut self) -> Vec<Segment> {
        let records = std::mem::take(&mut self.records);
        let start = self.len;
        records
            .iter()
            .for_each(|record| self.central_header(record));
        let count = records.len() as u64;
        let end = self.len;
        let size = end - start;
        if count >= 0xffff || end >= OVERFLOW {
            self.bytes(b"PK\x06\x06");
            self.fields(&[
                (44, 8),
                (45, 2),
                (45, 2),
                (0, 4),
                (0, 4),
                (count, 8),
                (count, 8),
                (size, 8),
                (start, 8),
            ]);
            self.bytes(b"PK\x06\x07");
            self.fields(&[(0, 4), (end, 8), (1, 4)]);
        }
        let count = count.min(0xffff);
        self.bytes(b"PK\x05\x06");
        self.fields(&[
            (0, 4),
            (count, 2),
            (count, 2),
            (size.min(OVERFLOW), 4),
            (start.min(OVERFLOW), 4),
            (0, 2),
        ]);
        self.segments
    }

    /// The extra field `FB` pads the header. At offset 0, 30 fixed bytes, the 16 of `archive/data.pkl` and the
    /// field's own 4 make 50, so it holds 14 more.
    fn local_header(&mut self, record: &Record) {
        let is_large = record.len >= OVERFLOW;
        let name_len = record.name.len() as u64;
        let zip64_len = if is_large { 20 } else { 0 };
        let unpadded = self.len + 30 + name_len + zip64_len + 4;
        let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
        let (crc, len) = match record.crc {
            Crc::Known(crc) => (crc.into(), record.len),
            Crc::OfSegment(_) => (0, if is_large { OVERFLOW } else { 0 }),
        };
        self.bytes(b"PK\x03\x04");
        self.fields(&[
            (record.version(), 2),
            (record.flags(), 2),
            (0, 2),
            (0, 2),
            (DATE, 2),
        ]);
        self.fields(&[
            (crc, 4),
            (len, 4),
            (len, 4),
            (name_len, 2),
            (zip64_len + 4 + padding, 2),
        ]);
        self.bytes(record.name.as_bytes());
        if is_large {
            self.fields(&[(1, 2), (16, 2), (0, 8), (0, 8)]);
        }
        self.bytes(b"FB");
        self.fields(&[(padding, 2)]);
        self.bytes(&[b'Z'; ALIGNMENT as usize][..padding as usize]);
    }

    fn central_header(&mut self, record: &Record) {
        let wide = [record.len, record.len, record.offset]
            .into_iter()
            .filter(|value| *value >= OVERFLOW);
        let wide: Vec<_> = wide.map(|value| (value, 8)).collect();
        let wide_len = 8 * wide.len() as u64;
        let len = record.len.min(OVERFLOW);
        let extra_len = if wide.is_empty() { 0 } else { 4 + wide_len };
        self.bytes(b"PK\x01\x02");
        self.fields(&[
            (record.version(), 2),
            (record.version(), 2),
            (record.flags(), 2),
            (0, 2),
            (0, 2),
            (DATE, 2),
        ]);
        self.crc(record.crc);
        self.fields(&[
            (len, 4),
            (len, 4),
            (record.name.len() as u64, 2),
            (extra_len, 2),
        ]);
        // No comment, disk number or attributes.
        self.bytes(&[0; 10]);
        self.fields(&[(record.offset.min(OVERFLOW), 4)]);
        self.bytes(record.name.as_bytes());
        if !wide.is_empty() {
            self.fields(&[(1, 2), (wide_len, 2)]);
            self.fields(&wide);
        }
    }

    fn crc(&mut self, crc: Crc) {
        match crc {
            Crc::Known(crc) => self.bytes(&crc.to_le_bytes()),
            Crc::OfSegment(at) => self.push(Segment::Crc32 {
                of: at..at + 1,
                encoding: CrcEncoding::LittleEndian,
            }),
        }
    }

    /// Little-endian numbers, each with its width in bytes.
    fn fields(&mut self, fields: &[(u64, usize)]) {
        fields
            .iter()
            .for_each(|&(value, width)| self.bytes(&value.to_le_bytes()[..width]));
    }

    fn bytes(&mut self, bytes: &[u8]) {
        match self.segments.last_mut() {
            Some(Segment::Literal(last)) => last.extend(bytes),
            _ => self.segments.push(Segment::Literal(bytes.into())),
        }
        self.len += bytes.len() as u64;
    }

    fn push(&mut self, segment: Segment) {
        if let Some(Segment::Literal(last)) = self.segments.last_mut() {
            last.shrink_to_fit();
        }
        self.len += segment.byte_len();
        self.segments.push(segment);
    }
}
