//! The objects that `.metadata` has for each chunk, as records of a few bytes.
//!
//! An object becomes a record while the pickle is read, and is freed. One that was left as it is, because it is odd or
//! faulty, goes through the same functions when its table is read, and is reported then.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use reslice_core::{Result, Value};
use reslice_pickle::Peek;
use reslice_torch_zip::MAX_NDIM;

use super::Encoding;
use super::packed::{List, push, take};
use crate::common::distributed::pickled::{Budget, fields};

/// Where a record starts.
pub(super) type Record = u32;

/// The first byte of a record.
#[derive(Clone, Copy)]
enum Kind {
    Unused,
    Chunk,
    Index,
    Storage,
    Properties,
}

/// The record of every object that nothing reads.
const UNUSED: Record = 0;

const PLAIN: u64 = 0;
const ZSTD: u64 = 1;
/// Plus the number of the text that names it.
const UNKNOWN: u64 = 2;

/// A `_StorageInfo`.
pub(super) struct Storage {
    /// The number of the text that is its `relative_path`.
    pub(super) path: usize,
    pub(super) offset: u64,
    pub(super) length: u64,
    pub(super) encoding: Encoding,
}

pub(super) struct Records {
    bytes: Vec<u8>,
    /// Each rank's objects have their own copies of a name, and here it is kept once.
    texts: Vec<Arc<str>>,
    text_numbers: HashMap<Arc<str>, usize>,
    /// The number of the last `relative_path`, which saves a search: the items of a file come in a row.
    last_path: usize,
}

impl Records {
    pub(super) fn new() -> Self {
        Self {
            bytes: vec![Kind::Unused as u8],
            texts: Vec::new(),
            text_numbers: HashMap::new(),
            last_path: 0,
        }
    }

    /// The record that takes the place of a complete object, if it is of a class that comes in great numbers.
    pub(super) fn fold(&mut self, object: Peek, budget: &mut Budget) -> Option<Record> {
        let record = match object.callee_name()? {
            "ChunkStorageMetadata" => self.add_chunk(object, budget),
            "MetadataIndex" => self.add_index(object, budget),
            "_StorageInfo" => self.add_storage(object, budget),
            "TensorProperties" => self.add_properties(object, budget),
            // Megatron adds every rank's plan, with one of these for each chunk.
            "WriteItem" => Ok(Some(UNUSED)),
            _ => Ok(None),
        };
        record.ok().flatten()
    }

    /// `None` unless it has `offsets` and `sizes` of one length.
    pub(super) fn add_chunk(
        &mut self,
        object: Peek,
        budget: &mut Budget,
    ) -> Result<Option<Record>> {
        self.add(Kind::Chunk, object, budget, |records, _| {
            let [Some(start), Some(sizes)] = fields(object, ["offsets", "sizes"]) else {
                return Ok(false);
            };
            let ndim = records.push_shape(start);
            Ok(ndim.is_some() && ndim == records.push_shape(sizes))
        })
    }

    /// Its first corner and its sizes.
    pub(super) fn chunk(&self, record: Record) -> (List<'_>, List<'_>) {
        let bytes = &mut self.body(record);
        (List::take(bytes), List::take(bytes))
    }

    /// `None` unless it has an `fqn`, and an `offset` that is a shape or absent.
    pub(super) fn add_index(
        &mut self,
        object: Peek,
        budget: &mut Budget,
    ) -> Result<Option<Record>> {
        self.add(Kind::Index, object, budget, |records, budget| {
            let [fqn, start] = fields(object, ["fqn", "offset"]);
            let Some(fqn) = fqn.and_then(Peek::as_str) else {
                return Ok(false);
            };
            let fqn = records.number_of(fqn, budget)?;
            push(&mut records.bytes, fqn);
            let Some(start) = start else {
                push(&mut records.bytes, 0);
                return Ok(true);
            };
            Ok(records.push_shape(start).is_some())
        })
    }

    /// The number of the text that is its fqn, and a chunk's first corner. A bytes item has none, as a scalar has.
    pub(super) fn index(&self, record: Record) -> (usize, List<'_>) {
        let bytes = &mut self.body(record);
        (take(bytes) as usize, List::take(bytes))
    }

    /// `None` unless it has a `relative_path`, an `offset` and a `length`.
    pub(super) fn add_storage(
        &mut self,
        object: Peek,
        budget: &mut Budget,
    ) -> Result<Option<Record>> {
        self.add(Kind::Storage, object, budget, |records, budget| {
            let names = ["relative_path", "offset", "length", "transform_descriptors"];
            let [path, offset, length, transforms] = fields(object, names);
            let (Some(path), Some(offset), Some(length)) = (
                path.and_then(Peek::as_str),
                offset.and_then(Peek::as_u64),
                length.and_then(Peek::as_u64),
            ) else {
                return Ok(false);
            };
            budget.spend(path.len())?;
            if records
                .texts
                .get(records.last_path)
                .is_none_or(|last| **last != *path)
            {
                records.last_path = records.number_of(path, budget)? as usize;
            }
            let encoding = records.encoding_of(transforms, budget)?;
            for number in [records.last_path as u64, offset, length, encoding] {
                push(&mut records.bytes, number);
            }
            Ok(true)
        })
    }

    pub(super) fn storage(&self, record: Record) -> Storage {
        let bytes = &mut self.body(record);
        Storage {
            path: take(bytes) as usize,
            offset: take(bytes),
            length: take(bytes),
            encoding: match take(bytes) {
                PLAIN => Encoding::Plain,
                ZSTD => Encoding::Zstd,
                other => Encoding::Unknown(self.texts[(other - UNKNOWN) as usize].clone()),
            },
        }
    }

    /// The global that a `TensorProperties` has for its dtype.
    pub(super) fn dtype(&mut self, properties: Peek, budget: &mut Budget) -> Result<Option<Value>> {
        Ok(self.add_properties(properties, budget)?.map(|record| {
            let bytes = &mut self.body(record);
            let [module, name] = [take(bytes), take(bytes)].map(|text| self.text(text as usize));
            Value::new_global(module, name)
        }))
    }

    fn add_properties(&mut self, object: Peek, budget: &mut Budget) -> Result<Option<Record>> {
        self.add(Kind::Properties, object, budget, |records, budget| {
            let [dtype] = fields(object, ["dtype"]);
            let dtype = dtype.or_else(|| object.state()?.items()?.next());
            let Some((module, name)) = dtype.and_then(Peek::global) else {
                return Ok(false);
            };
            for text in [module, name] {
                let number = records.number_of(text, budget)?;
                push(&mut records.bytes, number);
            }
            Ok(true)
        })
    }

    pub(super) fn text(&self, number: usize) -> &str {
        &self.texts[number]
    }

    /// The number of a text, if a record has it.
    pub(super) fn find_text(&self, text: &str) -> Option<usize> {
        self.text_numbers.get(text).copied()
    }

    /// The record that `object` was folded into, or else a new one, which `write` fills if the object is sound.
    fn add(
        &mut self,
        kind: Kind,
        object: Peek,
        budget: &mut Budget,
        write: impl FnOnce(&mut Self, &mut Budget) -> Result<bool>,
    ) -> Result<Option<Record>> {
        if let Some(record) = object.folded() {
            return Ok((self.bytes[record as usize] == kind as u8).then_some(record));
        }
        let start = self.bytes.len();
        let record = Record::try_from(start).map_err(|_| budget.exceeded())?;
        self.bytes.push(kind as u8);
        let is_sound = write(self, budget)?;
        budget.spend(self.bytes.len() - start)?;
        Ok(is_sound.then_some(record))
    }

    fn body(&self, record: Record) -> &[u8] {
        &self.bytes[record as usize + 1..]
    }

    /// Adds the numbers of a `torch.Size`, a tuple or a list, and gives their count. `None` if it is no shape.
    fn push_shape(&mut self, shape: Peek) -> Option<usize> {
        let lengths = shape.items().filter(|items| items.len() <= MAX_NDIM)?;
        let ndim = lengths.len();
        push(&mut self.bytes, ndim as u64);
        for length in lengths {
            push(&mut self.bytes, length.as_u64()?);
        }
        Some(ndim)
    }

    fn encoding_of(&mut self, transforms: Option<Peek>, budget: &mut Budget) -> Result<u64> {
        let mut names = Vec::new();
        for transform in transforms.and_then(Peek::items).into_iter().flatten() {
            names.push(budget.text(transform.as_str().unwrap_or("?"))?);
        }
        Ok(match names.as_slice() {
            [] => PLAIN,
            [only] if only == "stream.zstd/1" => ZSTD,
            _ => UNKNOWN + self.number_of(&names.join(" + "), budget)?,
        })
    }

    fn number_of(&mut self, text: &str, budget: &mut Budget) -> Result<u64> {
        budget.spend(text.len())?;
        let number = self.find_text(text).unwrap_or_else(|| {
            let text: Arc<str> = text.into();
            self.text_numbers.insert(text.clone(), self.texts.len());
            self.texts.push(text);
            self.texts.len() - 1
        });
        Ok(number as u64)
    }
}
