//! The trait that each place for files implements.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::{Permissions, Result, Source, Writer};

/// A place that keeps files. Most callers use it through [`Location`](crate::Location).
pub trait Store: Debug + Send + Sync {
    /// How a user would write `path`.
    fn display(&self, path: &Path) -> String;
    /// What is at `path`, following links; `None` if nothing is.
    fn stat(&self, path: &Path) -> Result<Option<Stat>>;
    /// What the folder holds, in any order.
    fn list(&self, path: &Path) -> Result<Vec<Entry>>;
    /// Opens a file for reading.
    fn open(&self, path: &Path) -> Result<Arc<dyn Source>>;
    /// Who may use what is at `path`, following links; `None` if nothing is there, or the store keeps no permissions.
    fn permissions(&self, _path: &Path) -> Result<Option<Permissions>> {
        Ok(None)
    }
    /// The one spelling of `path`, which need not exist: absolute, and through all links.
    fn canonical(&self, path: &Path) -> PathBuf {
        path.to_owned()
    }
    /// Whether each call crosses a network.
    fn is_remote(&self) -> bool {
        false
    }
    /// Why files may be missing from this store's listings, if they may, as from a cache that stands in for a server.
    fn why_partial(&self) -> Result<Option<String>> {
        Ok(None)
    }
    /// How files are made here; `None` if the store can only be read.
    fn writer(&self) -> Option<Writer> {
        None
    }
}

/// What is known of a file or folder without opening it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stat {
    /// A folder, or else a file.
    pub is_folder: bool,
    /// A file's size in bytes.
    pub len: u64,
    /// The time of the last change, where the store keeps one.
    pub modified: Option<SystemTime>,
    /// A hash of an object's ETag. It tells apart two objects that were written within one second.
    pub etag: Option<u32>,
}

/// One file or folder of a listing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Its name within the folder listed.
    pub name: String,
    /// What it is. A broken link shows as an empty file, so that opening it names the fault.
    pub stat: Stat,
}
