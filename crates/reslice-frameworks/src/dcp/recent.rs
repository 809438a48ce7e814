//! The metadata of the last large folders, since one call checks and reads a folder several times.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use reslice_core::Result;
use reslice_discovery::Folder;
use reslice_store::{Entry, Store};

use super::metadata::{Content, Metadata};

/// A model's folder and its optimizer's.
const FOLDER_LIMIT: usize = 2;
/// Fewer chunks than this are parsed again in a few milliseconds.
const MIN_CHUNKS: usize = 1 << 14;
/// A copy shares its chunks but not its keys, so it is cheap only where each key has at least this many chunks.
const MIN_CHUNKS_PER_KEY: usize = 8;

static RECENT: Mutex<VecDeque<Parsed>> = Mutex::new(VecDeque::new());

struct Parsed {
    /// Each path or URL that a caller gives opens a store of its own, so nothing is carried from call to call.
    store: Weak<dyn Store>,
    folder: PathBuf,
    /// The names, sizes and times of the files that it was made from.
    files: Vec<Entry>,
    metadata: Metadata,
}

/// What `parse` gave before, unless a file of `folder` that it `depends_on` has changed.
pub(super) fn or_parse(
    folder: &Folder,
    depends_on: impl Fn(&str) -> bool,
    parse: impl FnOnce() -> Result<Metadata>,
) -> Result<Metadata> {
    let store = Arc::downgrade(folder.location.store());
    let mut files = folder.entries.clone();
    files.retain(|file| depends_on(&file.name));
    let lock = || RECENT.lock().unwrap_or_else(PoisonError::into_inner);
    let is_same = |known: &&Parsed| {
        known.store.ptr_eq(&store) && known.folder == folder.location.path() && known.files == files
    };
    {
        let mut recent = lock();
        recent.retain(|known| known.store.strong_count() > 0);
        if let Some(known) = recent.iter().find(is_same) {
            return Ok(known.metadata.clone());
        }
    }
    let metadata = parse()?;
    if is_worth_keeping(&metadata) && files.iter().all(|file| file.stat.modified.is_some()) {
        let mut recent = lock();
        recent.truncate(FOLDER_LIMIT - 1);
        recent.push_front(Parsed {
            store,
            folder: folder.location.path().into(),
            files,
            metadata: metadata.clone(),
        });
    }
    Ok(metadata)
}

fn is_worth_keeping(metadata: &Metadata) -> bool {
    let counts = metadata.items.iter().map(|item| match &item.content {
        Content::Tensor(tensor) => tensor.chunks.len(),
        _ => 0,
    });
    counts.sum::<usize>() >= MIN_CHUNKS.max(MIN_CHUNKS_PER_KEY * metadata.items.len())
}
