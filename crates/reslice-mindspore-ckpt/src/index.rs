//! Indexes a `.ckpt` by the heads of its records.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use reslice_core::{
    Checksum, Covered, DType, Error, Result, Setting, Span, Tensor, element_count, message,
};

use crate::wire::{Cursor, Field};
use crate::{Kind, types};

/// The most records in one file.
const RECORD_LIMIT: usize = 1 << 21;
/// The most bytes in the name of a tensor or a type.
const NAME_LIMIT: u64 = 64 << 10;
/// The most bytes in a string record.
const TEXT_LIMIT: u64 = 64 << 20;
/// The most dimensions of a tensor.
const NDIM_LIMIT: usize = 64;

/// The trailer is this and a big-endian number of 10 bytes, of which a CRC-32 fills the last 4.
pub(crate) const TRAILER_MARK: &[u8] = b"crc_num\0\0\0\0\0\0";
const TRAILER_LEN: u64 = 17;

/// What a `.ckpt` holds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Index {
    /// The tensors, in the file's order. A hash table, or an unknown type, is a [refused](Tensor::refused) one.
    pub tensors: Vec<(String, Tensor)>,
    /// The strings that were saved through `append_dict`.
    pub texts: Vec<(String, String)>,
    /// What the CRC trailer promises, if there is one. The job that reads the tensors checks it.
    pub checksum: Option<Checksum>,
    /// The file along with that checksum. If there is one, the tensors lie in this.
    pub covered: Option<Span>,
}

/// One record, or the consecutive records of one tensor.
#[derive(Default)]
struct Record {
    name: String,
    is_table: bool,
    dims: Vec<u64>,
    type_name: String,
    contents: Vec<Range<u64>>,
}

impl Index {
    /// Reads the head of each record, and checks that every tensor has as many bytes as its shape needs.
    pub fn open(file: &Span) -> Result<Self> {
        let mut cursor = Cursor::new(file);
        check_kind(
            file,
            Kind::of_head(cursor.peek(file.len().min(Kind::HEAD_LEN))?),
        )?;
        let mut index = Self::default();
        let mut records = Vec::<Record>::new();
        let mut count = 0;
        let mut tables = Vec::new();
        while cursor.at < file.len() {
            let start = cursor.at;
            if let Some(crc32) = trailer(&mut cursor, file)? {
                index.cover(file, start, &tables, crc32)?;
                break;
            }
            count += 1;
            if count > RECORD_LIMIT {
                return Err(Error::limit(format!(
                    "{} has more than {RECORD_LIMIT} records",
                    file.name()
                )));
            }
            let record = Record::read(&mut cursor, file)?;
            if record.is_table {
                tables.push(start..cursor.at);
            }
            match records.last_mut().filter(|last| last.name == record.name) {
                Some(last) => last
                    .extend(record)
                    .map_err(|reason| cursor.damaged(reason))?,
                None => records.push(record),
            }
        }
        let mut names = HashSet::new();
        if let Some(twice) = records
            .iter()
            .find(|record| !names.insert(record.name.as_str()))
        {
            return Err(Error::damaged(
                file.name(),
                format!("it holds two tensors named {}", twice.name),
            ));
        }
        let file = index.covered.as_ref().unwrap_or(file);
        for record in records {
            if record.type_name == types::TEXT {
                index.texts.push((record.name.clone(), record.text(file)?));
            } else {
                index
                    .tensors
                    .push((record.name.clone(), record.tensor(file)?));
            }
        }
        Ok(index)
    }

    /// The trailer sums the records before `end`, but for those of hash tables (`_exec_save` in MindSpore 2.10's
    /// train/serialization.py).
    fn cover(&mut self, file: &Span, end: u64, tables: &[Range<u64>], crc32: u32) -> Result<()> {
        let starts = [0].into_iter().chain(tables.iter().map(|table| table.end));
        let ends = tables.iter().map(|table| table.start).chain([end]);
        let ranges: Vec<_> = starts.zip(ends).map(|(start, end)| start..end).collect();
        let spans = ranges
            .iter()
            .map(|range| file.slice(range.start, range.end - range.start));
        let checksum = Checksum::new(
            "the records",
            Span::chain(spans.collect::<Result<_, _>>()?),
            crc32,
        );
        let shared = Arc::new(checksum.clone());
        let mut coverage = Vec::new();
        let mut position = 0;
        for range in ranges {
            let len = range.end - range.start;
            coverage.push(Covered {
                range,
                checksum: shared.clone().into(),
                position,
            });
            position += len;
        }
        self.covered = Some(file.with_coverage(coverage));
        self.checksum = Some(checksum);
        Ok(())
    }
}

fn check_kind(file: &Span, kind: Kind) -> Result<()> {
    let name = file.name();
    Err(match kind {
        Kind::Checkpoint => return Ok(()),
        Kind::Encrypted(cipher) => Error::unsupported(format!(
            "{name} is encrypted with {cipher}; load it in MindSpore with its key, and save it without one"
        )),
        Kind::Strategy => Error::invalid(message!(
            "{name} is a MindSpore strategy and holds no tensors; pass it as {}, or to `strategy show`",
            Setting::Strategy
        )),
        Kind::Empty => Error::damaged(name, "it is empty"),
        Kind::Safetensors | Kind::Other => {
            Error::damaged(name, "it does not start like a MindSpore checkpoint")
        }
    })
}

/// The trailer's CRC, if it is all that is left. Looking only between records, we never take a tensor's end for one.
fn trailer(cursor: &mut Cursor, file: &Span) -> Result<Option<u32>> {
    if file.len() - cursor.at != TRAILER_LEN {
        return Ok(None);
    }
    let number = cursor
        .peek(TRAILER_LEN)?
        .strip_prefix(TRAILER_MARK)
        .and_then(|number| number.try_into().ok());
    Ok(number.map(u32::from_be_bytes))
}

impl Record {
    fn read(cursor: &mut Cursor, file: &Span) -> Result<Self> {
        // The end is held against the file's size below, once the tensor's name is known.
        let (1, Field::BytesUntil(end)) = cursor.field(u64::MAX)? else {
            return Err(cursor.damaged("a record was expected"));
        };
        let mut record = Self::default();
        let outcome = record.read_value(cursor, end);
        if end > file.len() {
            let place = if record.name.is_empty() {
                "a record".into()
            } else {
                format!("tensor {}", record.name)
            };
            let reason = format!(
                "it is cut short in {place}: it has {} bytes, but {end} are needed",
                file.len()
            );
            return Err(Error::damaged(file.name(), reason));
        }
        outcome?;
        if !record.is_table && record.type_name.is_empty() {
            return Err(cursor.damaged(format!("the record {:?} holds no tensor", record.name)));
        }
        Ok(record)
    }

    fn read_value(&mut self, cursor: &mut Cursor, end: u64) -> Result<()> {
        while cursor.at < end {
            let (number, Field::BytesUntil(until)) = cursor.field(end)? else {
                continue;
            };
            match number {
                1 => self.name = cursor.text(until, NAME_LIMIT)?,
                2 => self.read_tensor(cursor, until)?,
                3 => self.is_table = true,
                _ => {}
            }
            cursor.at = until;
        }
        Ok(())
    }

    fn read_tensor(&mut self, cursor: &mut Cursor, end: u64) -> Result<()> {
        while cursor.at < end {
            match cursor.field(end)? {
                (1, Field::Number(len)) => self.dims.push(len),
                (1, Field::BytesUntil(until)) => {
                    while cursor.at < until && self.dims.len() <= NDIM_LIMIT {
                        self.dims.push(cursor.varint()?);
                    }
                }
                (2, Field::BytesUntil(until)) => self.type_name = cursor.text(until, NAME_LIMIT)?,
                (3, Field::BytesUntil(until)) => {
                    (self.contents, cursor.at) = (vec![cursor.at..until], until)
                }
                (_, Field::BytesUntil(until)) => cursor.at = until,
                (_, Field::Number(_)) => {}
            }
            if self.dims.len() > NDIM_LIMIT {
                return Err(cursor.damaged(format!(
                    "tensor {} has more than {NDIM_LIMIT} dimensions",
                    self.name
                )));
            }
        }
        Ok(())
    }

    fn extend(&mut self, slice: Self) -> Result<(), String> {
        if (self.is_table, &self.dims, &self.type_name)
            != (slice.is_table, &slice.dims, &slice.type_name)
        {
            return Err(format!(
                "the slices of tensor {} differ in shape or type",
                self.name
            ));
        }
        self.contents.extend(slice.contents);
        Ok(())
    }

    fn content(&self, file: &Span) -> Result<Span> {
        let slices = self
            .contents
            .iter()
            .map(|range| file.slice(range.start, range.end - range.start));
        Ok(Span::chain(slices.collect::<Result<_, _>>()?))
    }

    fn text(&self, file: &Span) -> Result<String> {
        let bad = || {
            Error::damaged(
                file.name(),
                format!(
                    "the string {} is not UTF-32 of at most {TEXT_LIMIT} bytes",
                    self.name
                ),
            )
        };
        let bytes = Some(self.content(file)?)
            .filter(|content| content.len() <= TEXT_LIMIT)
            .ok_or_else(bad)?
            .read_all()?;
        let (units, []) = bytes.as_chunks::<4>() else {
            return Err(bad());
        };
        let text: Option<String> = units
            .iter()
            .map(|&unit| char::from_u32(u32::from_le_bytes(unit)))
            .collect();
        // numpy pads a string with NULs.
        Ok(text.ok_or_else(bad)?.trim_end_matches('\0').to_owned())
    }

    fn tensor(self, file: &Span) -> Result<Tensor> {
        let Some(dtype) = types::dtype_named(&self.type_name).filter(|_| !self.is_table) else {
            let what = match self.is_table {
                true => "a hash table (MapParameter)".into(),
                false => format!("of the unknown type {:?}", self.type_name),
            };
            let why = message!(
                "{} in {} is {what}; leave it out with {}",
                &self.name,
                file.name(),
                Setting::Exclude
            );
            return Ok(Tensor::refused(
                DType::U8,
                self.dims,
                Error::unsupported(why),
            ));
        };
        let content = self.content(file)?;
        // Older releases give a scalar the dims [0], so only the content tells it from an empty vector.
        let shape = if self.dims == [0] && !content.is_empty() {
            Vec::new()
        } else {
            self.dims
        };
        let needed = element_count(&shape).and_then(|count| count.checked_mul(dtype.size()));
        if needed != Some(content.len()) {
            let needed = needed.map_or("more".into(), |needed| needed.to_string());
            let reason = format!(
                "tensor {} has {} bytes, but {dtype} {shape:?} takes {needed}",
                self.name,
                content.len()
            );
            return Err(Error::damaged(file.name(), reason));
        }
        Tensor::stored(content, dtype, shape).map_err(|error| error.in_tensor(&self.name))
    }
}
