//! A folder's data files, and the items in them. Each file is opened when it is first needed.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use reslice_core::{
    DType, Error, Location, Rank, Region, Result, SavedValue, Span, Tensor, ValueContent,
};
use reslice_safetensors::{Header, SNIFF_BYTES, is_safetensors};
use reslice_store::Codec;
use reslice_torch_zip::{Archive, is_torch, tensor_of};

use super::index::rank_of;
use super::metadata::{Encoding, Metadata, Place};

/// How much larger than its elements a compressed chunk may be once decoded. The zip adds under 2 kB.
const ZIP_OVERHEAD_LIMIT: u64 = 1 << 20;
/// The most that a compressed bytes item may decode to.
const DECODED_ITEM_LIMIT: u64 = 1 << 30;
/// How many times its size the items of a file may add up to. Real items do not overlap at all.
const OVERLAP_LIMIT: u64 = 16;

pub(super) struct DataFiles {
    folder: Location,
    files: Vec<DataFile>,
}

struct DataFile {
    name: String,
    /// The lengths of its items, added up.
    claimed: u64,
    span: OnceLock<Result<Span>>,
    /// The safetensors blob that ends the file, and where it starts.
    blob: Mutex<Option<(u64, Arc<Blob>)>>,
}

/// The tensors of a safetensors blob, each with its first corner in the whole tensor where that is recorded.
pub(super) struct Blob(pub(super) HashMap<String, (Tensor, Option<Vec<u64>>)>);

/// What the metadata says of a chunk.
#[derive(Clone, Copy)]
pub(super) struct Expected<'a> {
    pub(super) fqn: &'a str,
    pub(super) dtype: DType,
    pub(super) region: &'a Region,
}

impl Expected<'_> {
    fn byte_len(&self) -> u64 {
        self.region
            .element_count()
            .saturating_mul(self.dtype.size())
    }
}

impl DataFiles {
    pub(super) fn new(folder: &Location, metadata: &Metadata) -> Self {
        let file = |(name, _): &(String, u64)| DataFile {
            name: name.clone(),
            claimed: 0,
            span: OnceLock::new(),
            blob: Mutex::default(),
        };
        let mut files: Vec<_> = metadata.files.iter().map(file).collect();
        for place in metadata.items.iter().flat_map(|item| item.places()) {
            files[place.file].claimed = files[place.file].claimed.saturating_add(place.length);
        }
        Self {
            folder: folder.clone(),
            files,
        }
    }

    pub(super) fn is_remote(&self) -> bool {
        self.folder.store().is_remote()
    }

    pub(super) fn rank(&self, place: &Place) -> Option<Rank> {
        rank_of(&self.files[place.file].name)
    }

    /// The `torch.save` file that a bytes item is.
    pub(super) fn bytes_item(&self, place: &Place) -> Result<Span> {
        self.decoded(place, DECODED_ITEM_LIMIT)
    }

    /// The elements of a chunk.
    pub(super) fn chunk(&self, place: &Place, expected: Expected) -> Result<Tensor> {
        let Expected { fqn, dtype, region } = expected;
        let wrong = |found: &str| {
            let file = self.folder.join(&self.files[place.file].name);
            let at = place.offset;
            let expected = format!(
                "the chunk {region} should be {dtype} {:?} at byte {at}",
                region.shape()
            );
            Error::damaged(
                file,
                format!("{expected}, but {found} is there; is the file of another save or rank?"),
            )
        };
        let tensor = match self.blob(place, expected)? {
            Some(blob) => match blob.0.get(fqn) {
                Some((_, Some(start))) if *start != region.start() => {
                    return Err(wrong("another chunk"));
                }
                found => found.map(|(tensor, _)| tensor.clone()),
            },
            None => tensor_of(&self.archive(place, expected)?.root()),
        };
        let tensor = tensor.ok_or_else(|| wrong("no such tensor"))?;
        match tensor.refusal() {
            Some(why) => Err(why.clone()),
            None if tensor.dtype() != dtype || tensor.shape() != region.shape() => {
                Err(wrong(&tensor.to_string()))
            }
            None => Ok(tensor),
        }
    }

    /// A chunk that is not in a [blob](Self::blob).
    pub(super) fn archive(&self, place: &Place, expected: Expected) -> Result<Archive> {
        let bytes = self.decoded(
            place,
            expected.byte_len().saturating_add(ZIP_OVERHEAD_LIMIT),
        )?;
        let archive = match &place.encoding {
            Encoding::Raw(pickle) => Archive::from_parts(pickle, bytes),
            _ => Archive::open(bytes),
        };
        archive.map_err(|error| {
            error.within(format_args!(
                "the chunk {} at byte {}",
                expected.region, place.offset
            ))
        })
    }

    /// The safetensors blob that holds a chunk, if one does. Opens nothing for an ordinary chunk.
    pub(super) fn blob(&self, place: &Place, expected: Expected) -> Result<Option<Arc<Blob>>> {
        // A blob's tensors all point at its start, and give only their own length. A zip is longer than its elements.
        if !matches!(place.encoding, Encoding::Plain) || place.length != expected.byte_len() {
            return Ok(None);
        }
        let span = self.open(place.file)?;
        let mut known = self.files[place.file]
            .blob
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some((start, blob)) = &*known {
            return Ok((*start == place.offset).then(|| blob.clone()));
        }
        let head = span.slice(place.offset, SNIFF_BYTES as u64)?.read_all()?;
        if is_torch(&head) || !is_safetensors(&head) {
            return Ok(None);
        }
        let blob = Arc::new(Blob::open(
            span.slice(place.offset, span.len() - place.offset)?,
        )?);
        *known = Some((place.offset, blob.clone()));
        Ok(Some(blob))
    }

    fn decoded(&self, place: &Place, limit: u64) -> Result<Span> {
        let file = self.open(place.file)?;
        let claimed = self.files[place.file].claimed;
        let stored = file.slice(place.offset, place.length)?;
        if claimed / OVERLAP_LIMIT > file.len() {
            let reason = format!(
                "it is cut short, or its items overlap: they take {claimed} bytes, and it has {}",
                file.len()
            );
            return Err(Error::damaged(file.name(), reason));
        }
        match &place.encoding {
            Encoding::Plain | Encoding::Raw(_) => Ok(stored),
            Encoding::Zstd => Ok(stored.decode_at_most(Codec::Zstd, limit)?),
            Encoding::Unknown(name) => Err(Error::unsupported(format!(
                "{}: its items went through the transform {name}; only stream.zstd/1 can be undone",
                stored.name()
            ))),
        }
    }

    fn open(&self, file: usize) -> Result<&Span> {
        let DataFile { name, span, .. } = &self.files[file];
        span.get_or_init(|| Ok(self.folder.inside(name)?.open()?))
            .as_ref()
            .map_err(Clone::clone)
    }
}

impl Blob {
    pub(super) fn open(span: Span) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct Sharding {
            saved_offsets: Vec<u64>,
        }
        let header = Header::open_embedded(span.clone())?;
        let text = header
            .metadata
            .get("DCP_SHARDING_INFO")
            .map_or("{}", String::as_str);
        let mut shardings: HashMap<String, Sharding> =
            serde_json::from_str(text).map_err(|cause| {
                Error::damaged(
                    span.name(),
                    format!("its DCP_SHARDING_INFO is not valid: {cause}"),
                )
            })?;
        let mut tensors = HashMap::new();
        for (name, tensor) in header.tensors {
            let start = shardings
                .remove(&name)
                .map(|sharding| sharding.saved_offsets);
            tensors.insert(name, (tensor, start));
        }
        Ok(Self(tensors))
    }
}

/// A bytes item, unread. Of the ranks' copies, the first counts.
pub(super) fn bytes_content(files: &Arc<DataFiles>, copies: &[Place]) -> ValueContent {
    ValueContent::Saved(Arc::new(BytesItem {
        files: files.clone(),
        place: copies.first().cloned(),
    }))
}

struct BytesItem {
    files: Arc<DataFiles>,
    place: Option<Place>,
}

impl SavedValue for BytesItem {
    fn stored_len(&self) -> u64 {
        self.place.as_ref().map_or(0, |place| place.length)
    }

    fn span(&self) -> Result<Span> {
        match &self.place {
            Some(place) => self.files.bytes_item(place),
            None => Err(Error::incomplete("the metadata names no file for it")),
        }
    }
}

impl fmt::Debug for BytesItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes in {}", self.stored_len(), self.files.folder)
    }
}
