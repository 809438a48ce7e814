//! The `.metadata` pickle: every key of a folder, and where its bytes lie.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{DType, Error, Key, Region, Result, Setting, Span, Value, message};
use reslice_pickle::MAX_PICKLE_BYTES;
use reslice_torch_zip::{dtype_of, shape_of};

use super::bytecheckpoint::{self, FlatParams};
use super::megatron;
use crate::common::distributed::pickled::{Budget, field};

/// The most keys that lead to one item.
const PATH_LIMIT: usize = 64;

#[derive(Default)]
pub(super) struct Metadata {
    pub(super) items: Vec<Item>,
    /// Each data file's relative path, and where its last item ends.
    pub(super) files: Vec<(String, u64)>,
    /// Whether it records the nesting of the state dict.
    pub(super) has_paths: bool,
    /// Whether it has a field that only Megatron-core adds.
    pub(super) has_megatron_fields: bool,
    /// The true shapes of the tensors that Megatron-core stored as flattened ranges.
    pub(super) unflattened_shapes: HashMap<String, Vec<u64>>,
    /// Present, though perhaps empty, if ByteCheckpoint wrote it.
    pub(super) flat_params: Option<FlatParams>,
}

/// One key of the flattened state dict.
pub(super) struct Item {
    pub(super) fqn: String,
    /// The keys that lead to it; just the fqn where they are not recorded.
    pub(super) path: Vec<Key>,
    pub(super) content: Content,
}

pub(super) enum Content {
    Tensor(Chunked),
    /// A tensor that cannot be read, with as much of its dtype and shape as is known.
    Refused(DType, Vec<u64>, Box<Error>),
    /// Any other object, as `torch.save` wrote it. Per-rank metadata gives a copy for each rank.
    Bytes(Vec<Place>),
}

pub(super) struct Chunked {
    pub(super) dtype: DType,
    pub(super) shape: Vec<u64>,
    /// Those that have elements. Replicas repeat a region.
    pub(super) chunks: Vec<(Region, Place)>,
}

/// Where a chunk or a bytes item lies.
#[derive(Clone)]
pub(super) struct Place {
    /// An index into [`Metadata::files`].
    pub(super) file: usize,
    pub(super) offset: u64,
    pub(super) length: u64,
    pub(super) encoding: Encoding,
}

#[derive(Clone)]
pub(super) enum Encoding {
    /// A `torch.save` zip, or a tensor of the safetensors blob that starts there.
    Plain,
    Zstd,
    /// A bare storage, and the pickle that says how to view it.
    Raw(Arc<[u8]>),
    /// The name of a transform that is not known.
    Unknown(Arc<str>),
}

impl Item {
    pub(super) fn is_tensor(&self) -> bool {
        !matches!(self.content, Content::Bytes(_))
    }

    pub(super) fn places(&self) -> impl Iterator<Item = &Place> {
        let (chunks, copies) = match &self.content {
            Content::Tensor(tensor) => (&tensor.chunks[..], &[][..]),
            Content::Bytes(copies) => (&[][..], &copies[..]),
            Content::Refused(..) => (&[][..], &[][..]),
        };
        chunks.iter().map(|(_, place)| place).chain(copies)
    }

    pub(super) fn places_mut(&mut self) -> Vec<&mut Place> {
        match &mut self.content {
            Content::Tensor(tensor) => tensor.chunks.iter_mut().map(|(_, place)| place).collect(),
            Content::Bytes(copies) => copies.iter_mut().collect(),
            Content::Refused(..) => Vec::new(),
        }
    }
}

impl Place {
    pub(super) fn end(&self) -> u64 {
        self.offset.saturating_add(self.length)
    }
}

impl Metadata {
    pub(super) fn parse(span: &Span) -> Result<Self> {
        let root = unpickle(span)?;
        let budget = &mut Budget::new(span.name(), span.len());
        let table = |name| {
            let entries = field(&root, name).and_then(|table| table.entries());
            entries.ok_or_else(|| {
                Error::damaged(
                    span.name(),
                    format!("it is no DCP metadata: it has no {name}"),
                )
            })
        };
        let keys = table("state_dict_metadata")?;
        let mut numbers = HashMap::with_capacity(keys.len());
        for (number, (fqn, _)) in keys.iter().enumerate() {
            numbers.insert(
                fqn.as_str()
                    .ok_or_else(|| budget.damaged("one of its keys is not a string"))?,
                number,
            );
        }

        let mut places = Places {
            numbers: &numbers,
            found: HashMap::new(),
            files: Vec::new(),
        };
        places.read(table("storage_data")?, budget)?;
        let raw_pickles = table("all_tensor_metadata").ok();
        let mut flat_params = None;
        if raw_pickles.is_some() {
            flat_params = Some(bytecheckpoint::flat_params(&root, budget)?);
        }
        places.mark_raw(raw_pickles.unwrap_or_default(), budget)?;

        let mut paths = vec![None; keys.len()];
        let recorded = table("planner_data").ok();
        let has_paths = recorded.is_some();
        for (fqn, path) in recorded.unwrap_or_default() {
            if let Some(&number) = fqn.as_str().and_then(|fqn| numbers.get(fqn)) {
                paths[number] = path_of(&path, budget)?;
            }
        }

        let mut items = Vec::with_capacity(keys.len());
        for (number, ((fqn, described), path)) in keys.iter().zip(paths).enumerate() {
            let fqn = budget.text(fqn.as_str().unwrap_or_default())?;
            let content = places.content(number, &fqn, described, budget)?;
            items.push(Item {
                path: path.unwrap_or_else(|| vec![Key::Name(fqn.clone())]),
                fqn,
                content,
            });
        }
        Ok(Self {
            items,
            files: places.files,
            has_paths,
            has_megatron_fields: ["mcore_data", "all_local_plans"]
                .iter()
                .any(|name| field(&root, name).is_some()),
            unflattened_shapes: megatron::unflattened_shapes(&root, budget)?,
            flat_params,
        })
    }
}

fn unpickle(span: &Span) -> Result<Value> {
    if span.len() > MAX_PICKLE_BYTES as u64 {
        return Err(Error::limit(format!(
            "{} is over the limit of {MAX_PICKLE_BYTES} bytes",
            span.name()
        )));
    }
    let bytes = span.read_all()?;
    let reason = match reslice_pickle::parse(&bytes) {
        Ok((root, _)) => return Ok(root),
        Err(_) if bytes.is_empty() => "it is empty".into(),
        Err(_) if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull`".into()
        }
        Err(error) => error.to_string(),
    };
    Err(Error::damaged(span.name(), reason))
}

fn path_of(keys: &Value, budget: &mut Budget) -> Result<Option<Vec<Key>>> {
    let Some(count) = keys
        .item_count()
        .filter(|count| (1..=PATH_LIMIT).contains(count))
    else {
        return Ok(None);
    };
    let mut path = Vec::with_capacity(count);
    for key in budget.items(Some(keys.clone()))? {
        path.push(match (key.as_str(), key.as_i64()) {
            (Some(name), _) => Key::Name(budget.text(name)?),
            (_, Some(index)) => Key::Index(index),
            _ => return Ok(None),
        });
    }
    Ok(Some(path))
}

/// An item's number, and a chunk's first corner. A bytes item has none, as a scalar has.
type Address = (usize, Vec<u64>);

/// `storage_data`, indexed.
struct Places<'a> {
    numbers: &'a HashMap<&'a str, usize>,
    found: HashMap<Address, Place>,
    files: Vec<(String, u64)>,
}

impl Places<'_> {
    fn read(&mut self, table: Vec<(Value, Value)>, budget: &mut Budget) -> Result<()> {
        let mut file_numbers: HashMap<String, usize> = HashMap::new();
        self.found.reserve(table.len());
        for (index, info) in table {
            let path = field(&info, "relative_path").unwrap_or_default();
            let [offset, length] = ["offset", "length"].map(|name| field(&info, name)?.as_u64());
            let (Some(path), Some(offset), Some(length)) = (path.as_str(), offset, length) else {
                return Err(budget.damaged(
                    "an item has no relative_path, offset and length, as torch's writers give",
                ));
            };
            budget.spend(path.len())?;
            let file = file_numbers.get(path).copied().unwrap_or(self.files.len());
            if file == self.files.len() {
                file_numbers.insert(path.into(), file);
                self.files.push((path.into(), 0));
            }
            let place = Place {
                file,
                offset,
                length,
                encoding: encoding_of(&info, budget)?,
            };
            self.files[file].1 = self.files[file].1.max(place.end());
            if let Some(address) = self.address(&index, budget)? {
                self.found.insert(address, place);
            }
        }
        Ok(())
    }

    fn mark_raw(&mut self, pickles: Vec<(Value, Value)>, budget: &mut Budget) -> Result<()> {
        for (index, pickle) in pickles {
            let place = self
                .address(&index, budget)?
                .and_then(|address| self.found.get_mut(&address));
            if let (Some(place), Some(pickle)) = (place, pickle.as_bytes()) {
                budget.spend(pickle.len())?;
                place.encoding = Encoding::Raw(pickle.into());
            }
        }
        Ok(())
    }

    fn address(&self, index: &Value, budget: &mut Budget) -> Result<Option<Address>> {
        let fqn = field(index, "fqn").unwrap_or_default();
        let start = field(index, "offset").map_or(Some(Vec::new()), |offset| shape_of(&offset));
        let (Some(fqn), Some(start)) = (fqn.as_str(), start) else {
            return Err(budget.damaged(
                "an item's index has no fqn, or an offset that is not a list of numbers",
            ));
        };
        budget.spend(fqn.len() + size_of_val(start.as_slice()))?;
        Ok(self.numbers.get(fqn).map(|&number| (number, start)))
    }

    fn content(
        &self,
        number: usize,
        fqn: &str,
        described: &Value,
        budget: &mut Budget,
    ) -> Result<Content> {
        if described.class_name() == Some("BytesStorageMetadata") {
            return Ok(Content::Bytes(
                self.found
                    .get(&(number, Vec::new()))
                    .into_iter()
                    .cloned()
                    .collect(),
            ));
        }

        let shape = shape_in(described, "size")
            .ok_or_else(|| budget.damaged(format!("{fqn} has no size")))?;
        let properties = field(described, "properties").unwrap_or_default();
        let named = field(&properties, "dtype")
            .or_else(|| properties.state()?.item(0))
            .unwrap_or_default();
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
        let mut chunks = Vec::with_capacity(listed.len());
        for chunk in listed {
            match self.chunk(number, &chunk, &shape) {
                Ok(placed) => chunks.extend(placed),
                Err(fault) => {
                    return Ok(Content::Refused(dtype, shape, budget.damaged(fault).into()));
                }
            }
        }
        Ok(Content::Tensor(Chunked {
            dtype,
            shape,
            chunks,
        }))
    }

    /// Where a chunk of a tensor of this shape lies, unless it has no elements. The error says what is wrong with it.
    fn chunk(
        &self,
        number: usize,
        chunk: &Value,
        shape: &[u64],
    ) -> Result<Option<(Region, Place)>, String> {
        let (start, sizes) = match (shape_in(chunk, "offsets"), shape_in(chunk, "sizes")) {
            (Some(start), Some(sizes)) if start.len() == sizes.len() => (start, sizes),
            _ => return Err("a chunk has no offsets and sizes".into()),
        };
        if sizes.contains(&0) {
            return Ok(None);
        }
        let region = Region::at(&start, &sizes);
        if !region.fits(shape) {
            return Err(format!("the chunk {region} lies outside {shape:?}"));
        }
        match self.found.get(&(number, start)) {
            Some(place) => Ok(Some((region, place.clone()))),
            None => Err(format!("no file is named for the chunk {region}")),
        }
    }
}

fn shape_in(object: &Value, name: &str) -> Option<Vec<u64>> {
    shape_of(&field(object, name)?)
}

fn encoding_of(info: &Value, budget: &mut Budget) -> Result<Encoding> {
    let mut names = Vec::new();
    for transform in budget.items(field(info, "transform_descriptors"))? {
        names.push(budget.text(transform.as_str().unwrap_or("?"))?);
    }
    Ok(match names.as_slice() {
        [] => Encoding::Plain,
        [only] if only == "stream.zstd/1" => Encoding::Zstd,
        _ => Encoding::Unknown(names.join(" + ").into()),
    })
}
