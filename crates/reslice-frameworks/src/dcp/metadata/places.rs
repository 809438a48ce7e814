//! Joins each tensor's chunks with their places in `storage_data`.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use reslice_core::{DType, Error, Region, Result, Setting, Value, message};
use reslice_torch_zip::{dtype_of, shape_of};

use super::packed::List;
use super::records::{Record, Records};
use super::{ChunkList, Chunked, Content, Encoding, Place};
use crate::common::distributed::pickled::{Budget, field};

/// `storage_data`, indexed.
pub(super) struct Places {
    records: Records,
    /// By the number of an fqn's text: the index and the storage of each of its chunks.
    stored: Vec<Vec<(Record, Record)>>,
    /// The same for ByteCheckpoint's pickles.
    pickles: Vec<Vec<(Record, Arc<[u8]>)>>,
    files: Vec<(String, u64)>,
    /// By the number of a path's text: its index into `files`.
    file_numbers: Vec<Option<u32>>,
}

/// The places of one item, by a chunk's first corner.
type ByCorner<'a> = HashMap<List<'a>, Place>;

impl Places {
    pub(super) fn new(records: Records) -> Self {
        Self {
            records,
            stored: Vec::new(),
            pickles: Vec::new(),
            files: Vec::new(),
            file_numbers: Vec::new(),
        }
    }

    /// Each data file's relative path, and where its last item ends.
    pub(super) fn into_files(self) -> Vec<(String, u64)> {
        self.files
    }

    pub(super) fn read(
        &mut self,
        table: impl Iterator<Item = (Value, Value)>,
        budget: &mut Budget,
    ) -> Result<()> {
        for (index, info) in table {
            let added = info
                .peek()
                .map(|info| self.records.add_storage(info, budget));
            let Some(record) = added.transpose()?.flatten() else {
                return Err(budget.damaged(
                    "an item has no relative_path, offset and length, as torch's writers give",
                ));
            };
            let storage = self.records.storage(record);
            let file = *grown_to(&mut self.file_numbers, storage.path).get_or_insert_with(|| {
                self.files.push((self.records.text(storage.path).into(), 0));
                self.files.len() as u32 - 1
            });
            let end = &mut self.files[file as usize].1;
            *end = storage.offset.saturating_add(storage.length).max(*end);
            let (fqn, index) = self.index(&index, budget)?;
            grown_to(&mut self.stored, fqn).push((index, record));
        }
        Ok(())
    }

    pub(super) fn mark_raw(
        &mut self,
        pickles: impl Iterator<Item = (Value, Value)>,
        budget: &mut Budget,
    ) -> Result<()> {
        for (index, pickle) in pickles {
            let (fqn, index) = self.index(&index, budget)?;
            if let Some(pickle) = pickle.as_bytes() {
                budget.spend(pickle.len())?;
                grown_to(&mut self.pickles, fqn).push((index, pickle.into()));
            }
        }
        Ok(())
    }

    /// The number of the text that is a `MetadataIndex`'s fqn, and its record.
    fn index(&mut self, index: &Value, budget: &mut Budget) -> Result<(usize, Record)> {
        let added = index
            .peek()
            .map(|index| self.records.add_index(index, budget));
        let Some(record) = added.transpose()?.flatten() else {
            return Err(budget.damaged(
                "an item's index has no fqn, or an offset that is not a list of numbers",
            ));
        };
        let (fqn, start) = self.records.index(record);
        budget.spend(start.numbers().len() * size_of::<u64>())?;
        Ok((fqn, record))
    }

    fn by_corner(&self, fqn: &str, budget: &mut Budget) -> Result<ByCorner<'_>> {
        let Some(fqn) = self.records.find_text(fqn) else {
            return Ok(ByCorner::new());
        };
        let stored = self.stored.get(fqn).map_or(&[][..], Vec::as_slice);
        let pickles = self.pickles.get(fqn).map_or(&[][..], Vec::as_slice);
        budget.spend(size_of_val(stored) + size_of_val(pickles))?;
        let mut places = ByCorner::with_capacity(stored.len());
        for &(index, storage) in stored {
            let storage = self.records.storage(storage);
            let place = Place {
                file: self.file_numbers[storage.path].unwrap_or_default() as usize,
                offset: storage.offset,
                length: storage.length,
                encoding: storage.encoding,
            };
            places.insert(self.records.index(index).1, place);
        }
        for (index, pickle) in pickles {
            if let Some(place) = places.get_mut(&self.records.index(*index).1) {
                place.encoding = Encoding::Raw(pickle.clone());
            }
        }
        Ok(places)
    }

    pub(super) fn content(
        &mut self,
        fqn: &str,
        described: &Value,
        budget: &mut Budget,
    ) -> Result<Content> {
        if described.class_name() == Some("BytesStorageMetadata") {
            let place = self.by_corner(fqn, budget)?.remove(&List::EMPTY);
            return Ok(Content::Bytes(place.into_iter().collect()));
        }

        let shape = field(described, "size")
            .and_then(|size| shape_of(&size))
            .ok_or_else(|| budget.damaged(format!("{fqn} has no size")))?;
        let properties = field(described, "properties").unwrap_or_default();
        let named = properties.peek().map(|it| self.records.dtype(it, budget));
        let named = named.transpose()?.flatten().unwrap_or_default();
        let Some(dtype) = dtype_of(&named) else {
            let name = budget.text(named.global().map_or("of this tensor", |(_, name)| name))?;
            let why = Error::unsupported(message!(
                "the dtype {name} is not supported; leave it out with {}",
                Setting::Exclude
            ));
            return Ok(Content::Refused(DType::U8, shape, why.into()));
        };

        let listed = budget.items(field(described, "chunks"))?;
        budget.spend(
            listed.len() * (size_of::<(Region, Place)>() + 2 * size_of_val(shape.as_slice())),
        )?;
        let mut records = Vec::with_capacity(listed.len());
        for chunk in listed {
            let added = chunk.peek().map(|it| self.records.add_chunk(it, budget));
            records.push(added.transpose()?.flatten());
        }
        let places = self.by_corner(fqn, budget)?;
        Ok(match self.chunks(&records, &places, &shape) {
            Ok(chunks) => Content::Tensor(Chunked {
                dtype,
                shape,
                chunks: Arc::new(chunks),
            }),
            Err(fault) => Content::Refused(dtype, shape, budget.damaged(fault).into()),
        })
    }

    /// The chunks that have elements, of a tensor of this shape. The error says what is wrong with one.
    fn chunks(
        &self,
        records: &[Option<Record>],
        places: &ByCorner,
        shape: &[u64],
    ) -> Result<ChunkList, String> {
        let mut chunks = ChunkList::default();
        for record in records {
            let record = record.ok_or("a chunk has no offsets and sizes")?;
            let (start, sizes) = self.records.chunk(record);
            if sizes.numbers().any(|len| len == 0) {
                continue;
            }
            let ranges = start.numbers().zip(sizes.numbers());
            let region: Region = ranges
                .map(|(start, len)| start..start.saturating_add(len))
                .collect();
            if !region.fits(shape) {
                return Err(format!("the chunk {region} lies outside {shape:?}"));
            }
            match places.get(&start) {
                Some(place) => chunks.push(&region, place),
                None => return Err(format!("no file is named for the chunk {region}")),
            }
        }
        chunks.shrink_to_fit();
        Ok(chunks)
    }
}

/// The element at `index`, which is made if the table is too short.
fn grown_to<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
