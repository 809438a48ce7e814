//! The container from before torch 1.6: five pickles, then each storage behind its number of elements.

use std::sync::Arc;

use foldhash::HashMap;
use reslice_core::{Error, Result, Span, Value};
use reslice_pickle::{MAX_PICKLE_BYTES, parse, parse_with_context};

use super::Archive;
use super::records::{Header, Record, Records};
use super::window::Window;
use crate::storage::{Contents, StorageId, Storages, key_of};

const MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
const VERSION: i64 = 1001;

pub(super) fn has_magic(head: &[u8]) -> bool {
    parse(head.get(..64).unwrap_or(head)).is_ok_and(|(first, _)| first == Value::from(MAGIC))
}

pub(super) fn open(window: &Window) -> Result<Archive> {
    let file = window.span.name();
    let storages = Arc::new(Storages::new(file, false));
    let mut pickles = Pickles {
        span: &window.span,
        prefix: window.head().to_vec(),
        used: 0,
        storages: &storages,
    };
    let _magic = pickles.next()?;
    let version = pickles.next()?;
    if version.as_i64() != Some(VERSION) {
        return Err(Error::damaged(
            file,
            format!("its format version is {version:?}, not {VERSION}"),
        ));
    }
    let _system = pickles.next()?;
    let root = pickles.next()?;
    let keys = pickles.next()?;

    // The file does not say how wide a storage's elements are. The references to it do.
    let ids = root.reachable().filter_map(|value| StorageId::of(&value));
    let ids: HashMap<Box<str>, StorageId> = ids.map(|id| (id.key.clone(), id)).collect();
    let mut records = Records::new(window, window.span.len(), "")?;
    let mut offset = pickles.used as u64;
    for key in keys
        .items()
        .ok_or_else(|| Error::damaged(file, "its list of storages is missing"))?
    {
        let id = key_of(&key).and_then(|key| ids.get(&key));
        let id = id.ok_or_else(|| {
            Error::damaged(
                file,
                format!("the type of the storage {key:?} is not known"),
            )
        })?;
        let element_size = id.dtype.size() as u8;
        let record = Record {
            key: &id.key,
            header: Header::Count { element_size },
            offset,
            len: id.byte_len(),
            crc32: 0,
        };
        records.push(window, record)?;
        offset += 8 + id.byte_len();
    }
    let contents = Contents::by_key(records.finish(), HashMap::default());
    storages.contents.get_or_init(|| contents);
    Ok(Archive::without_checksums(root))
}

/// Nothing says how long a pickle is, so each is tried on a prefix of the file that grows until it fits.
struct Pickles<'a> {
    span: &'a Span,
    prefix: Vec<u8>,
    used: usize,
    storages: &'a Arc<Storages>,
}

impl Pickles<'_> {
    fn next(&mut self) -> Result<Value> {
        let limit = self.span.len().min(MAX_PICKLE_BYTES as u64) as usize;
        loop {
            match parse_with_context(&self.prefix[self.used..], self.storages.clone()) {
                Ok((value, used)) => {
                    self.used += used;
                    return Ok(value);
                }
                Err(error) if error.is_truncated() && self.prefix.len() < limit => {
                    let have = self.prefix.len();
                    self.prefix.resize(limit.min(4 * have), 0);
                    self.span.read_at(have as u64, &mut self.prefix[have..])?;
                }
                Err(error) => return Err(Error::damaged(self.span.name(), error)),
            }
        }
    }
}
