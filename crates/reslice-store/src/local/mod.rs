//! Files on this machine.

mod buckets;
mod claim;
mod descriptors;
mod file;
mod folders;
mod mapping;
mod permissions;
mod sink;
pub(crate) mod system;

use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::file::LocalFile;
pub use self::mapping::guard_mappings;
use crate::{Entry, Error, Permissions, Result, Source, Stat, Store, Writer};

#[derive(Debug)]
pub(crate) struct Local;

fn stat_of(metadata: &Metadata) -> Stat {
    Stat {
        is_folder: metadata.is_dir(),
        len: metadata.len(),
        modified: metadata.modified().ok(),
        etag: None,
    }
}

impl Store for Local {
    fn display(&self, path: &Path) -> String {
        path.display().to_string()
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let metadata = unless_absent(fs::metadata(path), path)?;
        Ok(metadata.as_ref().map(stat_of))
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let entry = |found: io::Result<fs::DirEntry>| {
            let found = found?;
            let broken_link = Stat {
                is_folder: false,
                len: 0,
                modified: None,
                etag: None,
            };
            let stat =
                fs::metadata(found.path()).map_or(broken_link, |metadata| stat_of(&metadata));
            Ok(Entry {
                name: found.file_name().to_string_lossy().into_owned(),
                stat,
            })
        };
        fs::read_dir(path)
            .and_then(|all| all.map(entry).collect())
            .map_err(|cause| Error::io("list", path.display(), cause))
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(LocalFile::open(path)?))
    }

    fn permissions(&self, path: &Path) -> Result<Option<Permissions>> {
        unless_absent(permissions::read(path), path)
    }

    fn canonical(&self, path: &Path) -> PathBuf {
        fs::canonicalize(path).unwrap_or_else(|_| match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if parent.as_os_str().is_empty() => {
                self.canonical(Path::new(".")).join(name)
            }
            (Some(parent), Some(name)) => self.canonical(parent).join(name),
            _ => path.to_owned(),
        })
    }

    fn writer(&self) -> Option<Writer> {
        Some(Writer::Folders(Arc::new(Self)))
    }
}

/// What a look at `path` found, or `None` if nothing is there.
fn unless_absent<T>(found: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match found {
        Ok(found) => Ok(Some(found)),
        Err(cause) => match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(None),
            _ => Err(Error::io("look at", path.display(), cause)),
        },
    }
}
