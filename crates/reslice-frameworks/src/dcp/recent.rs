//! The metadata of the last large folders, since one call checks and reads a folder several times.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use reslice_core::{Location, Result};
use reslice_discovery::Folder;
use reslice_pickle::Audit;
use reslice_store::{Entry, Store};

use super::index::METADATA_FILE;
use super::metadata::{Content, Metadata};

/// A model's folder and its optimizer's.
const FOLDER_LIMIT: usize = 2;
/// Fewer chunks than this are parsed again in a few milliseconds.
const MIN_CHUNKS: usize = 1 << 14;
/// A copy shares its chunks but not its keys, so it is cheap only where each key has at least this many chunks.
const MIN_CHUNKS_PER_KEY: usize = 8;

static RECENT: Mutex<VecDeque<Parsed>> = Mutex::new(VecDeque::new());

struct Parsed {
    /// Each path or URL that a caller gives opens a store of its own, so callers do not see each other's.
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
    let is_same =
        |known: &Parsed| known.store.ptr_eq(&store) && known.folder == folder.location.path();
    {
        let mut recent = lock();
        let is_outdated = |known: &Parsed| is_same(known) && known.files != files;
        recent.retain(|known| known.store.strong_count() > 0 && !is_outdated(known));
        if let Some(known) = recent.iter().find(|known| is_same(known)) {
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

/// What the pickle in `file` names, if that is a `.metadata` which is kept here.
pub(super) fn names_in(file: &Location) -> Option<Audit> {
    let store = Arc::downgrade(file.store());
    let recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
    let known = recent.iter().find(|known| {
        known.store.ptr_eq(&store) && known.folder.join(METADATA_FILE) == file.path()
    })?;
    known.metadata.names.clone()
}

fn is_worth_keeping(metadata: &Metadata) -> bool {
    let counts = metadata.items.iter().map(|item| match &item.content {
        Content::Tensor(tensor) => tensor.chunks.len(),
        _ => 0,
    });
    counts.sum::<usize>() >= MIN_CHUNKS.max(MIN_CHUNKS_PER_KEY * metadata.items.len())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use reslice_core::{DType, Region};

    use super::*;
    use crate::dcp::metadata::{ChunkList, Chunked, Encoding, Item, Place};

    fn large() -> Metadata {
        let place = Place {
            file: 0,
            offset: 0,
            length: 4,
            encoding: Encoding::Plain,
        };
        let mut chunks = ChunkList::default();
        chunks.extend((0..MIN_CHUNKS as u64).map(|row| (Region::at(&[row], &[1]), place.clone())));
        let item = Item {
            fqn: "weight".into(),
            path: Vec::new(),
            content: Content::Tensor(Chunked {
                dtype: DType::F32,
                shape: vec![MIN_CHUNKS as u64],
                chunks: Arc::new(chunks),
            }),
        };
        Metadata {
            items: vec![item],
            names: Some(Audit::default()),
            ..Metadata::default()
        }
    }

    #[test]
    fn a_folder_is_parsed_again_if_it_changed_or_for_another_caller() {
        let scratch = tempfile::tempdir().unwrap();
        let write = |text| std::fs::write(scratch.path().join(METADATA_FILE), text).unwrap();
        let parses = Cell::new(0);
        let parses_after_loading = |location: &Location| {
            let parse = || {
                parses.set(parses.get() + 1);
                Ok(large())
            };
            or_parse(&Folder::list(location).unwrap(), |_| true, parse).unwrap();
            parses.get()
        };
        let ours = Location::local(scratch.path());
        let theirs = Location::local(scratch.path());
        write("one");
        assert_eq!(parses_after_loading(&ours), 1);
        assert_eq!(parses_after_loading(&ours), 1);
        assert!(names_in(&ours.join(METADATA_FILE)).is_some());
        assert!(names_in(&ours.join("meta.pt")).is_none());
        assert!(names_in(&theirs.join(METADATA_FILE)).is_none());
        write("another");
        assert_eq!(parses_after_loading(&ours), 2);
        assert_eq!(parses_after_loading(&theirs), 3);
    }
}
