//! The single steps from which [`Staging`](crate::Staging) builds an atomic output.

use std::any::Any;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use crate::{Result, Sink};

/// How a store makes files.
#[derive(Clone)]
pub enum Writer {
    /// It has folders and renames, as a disk and HDFS have.
    Folders(Arc<dyn Folders>),
    /// It has only whole objects, as S3 has.
    Objects(Arc<dyn Objects>),
}

/// What lies at a path, without following a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A device, pipe or socket.
    Special,
}

/// What a rename does to something that has the new name already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rename {
    /// Fails with [`Error::Exists`](crate::Error::Exists).
    NoReplace,
    /// Replaces a file, or an empty folder.
    Replace,
    /// Swaps the two in one step, or fails with [`std::io::ErrorKind::Unsupported`].
    Exchange,
}

/// Marks a work folder as in use for as long as it lives.
pub type Claim = Box<dyn Any + Send + Sync>;

/// The write side of a store with folders. No call follows a link in the last part of a path.
pub trait Folders: Send + Sync {
    /// What is at `path`, if anything.
    fn kind(&self, path: &Path) -> Result<Option<Kind>>;
    /// All that a folder holds.
    fn children(&self, folder: &Path) -> Result<Vec<(OsString, Kind)>>;
    /// Begins a new file of `len` bytes. `will_sync` is a hint to start writing to the disk early.
    fn create(&self, path: &Path, len: u64, will_sync: bool) -> Result<Box<dyn Sink>>;
    /// Makes one folder. Returns whether it is new.
    fn create_folder(&self, path: &Path) -> Result<bool>;
    /// Gives `to` the owner and permissions of `from`, as far as that is allowed.
    fn copy_permissions(&self, from: &Path, to: &Path);
    /// Takes these bits of its mode from a file or folder that this run made.
    fn remove_permissions(&self, path: &Path, bits: u32) -> Result<()>;
    /// Has new files in `folder` get the group that the file `from` has, or that new files in the folder `from` get,
    /// as far as that is allowed.
    fn inherit_group(&self, from: &Path, folder: &Path);
    /// Gives a file a second name.
    fn link(&self, from: &Path, to: &Path) -> Result<()>;
    /// Renames a file or folder in one step.
    fn rename(&self, from: &Path, to: &Path, mode: Rename) -> Result<()>;
    /// Removes a file, or an empty folder.
    fn remove(&self, path: &Path, kind: Kind) -> Result<()>;
    /// Makes a finished file, or a folder's list of names, outlast a power cut.
    fn sync(&self, path: &Path) -> Result<()>;
    /// Marks a new work folder as this run's through the file `lock`. `None` if another run is clearing it.
    fn claim(&self, lock: &Path) -> Result<Option<Claim>>;
    /// Takes over another run's work folder, if that run is known to be dead.
    fn reclaim(&self, lock: &Path) -> Result<Option<Claim>>;
    /// Whether the run that holds `lock` has stopped giving signs of life, though it is not yet known to be dead.
    fn has_missed_heartbeats(&self, _lock: &Path) -> bool {
        false
    }
    /// Whether both are known to belong to one user.
    fn has_same_owner(&self, one: &Path, other: &Path) -> bool;
    /// Text that stays the same for as long as finished files that were not synced are safe, if there is such text.
    fn boot(&self) -> Option<String> {
        crate::local::system::boot_id()
    }
    /// Fails if the file system at `target` is known to lack what staging needs.
    fn check_can_stage(&self, _target: &Path) -> Result<()> {
        Ok(())
    }
    /// Whether this folder has to stay where it is, as a mount point does.
    fn is_pinned(&self, folder: &Path) -> bool;
    /// How many more bytes fit under this folder, if that is known.
    fn free_bytes(&self, folder: &Path) -> Option<u64>;
    /// See [`Destination::in_order`](crate::Destination::in_order).
    fn in_order(&self) -> bool;
    /// See [`Destination::files_at_once`](crate::Destination::files_at_once).
    fn files_at_once(&self) -> usize;
}

/// The write side of a store with no rename.
pub trait Objects: Send + Sync {
    /// Begins an object of `len` bytes, which takes them in order.
    fn upload(&self, path: &Path, len: u64, existing: Existing) -> Result<Arc<dyn Upload>>;
    /// The upload to `path` whose [ticket](Upload::ticket) a dead run has left. It takes no more bytes.
    fn adopt(&self, path: &Path, ticket: &str) -> Result<Arc<dyn Upload>>;
    /// Removes an object, if it is there.
    fn delete(&self, path: &Path) -> Result<()>;
    /// How many uploads may be unfinished at a time, if none has more than `largest` bytes.
    fn files_at_once(&self, largest: u64) -> usize;
}

/// What publishing an upload does to an object that has its name by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    /// The name should be free by then. If not, publishing fails with [`Error::Exists`](crate::Error::Exists),
    /// where the store can tell in the same request.
    Keep,
    /// The upload takes its place in one step.
    Replace,
}

/// An object that nobody sees until it is published. Dropping it before that aborts it.
pub trait Upload: Sink {
    /// Makes the finished object visible.
    fn publish(&self) -> Result<()>;
    /// Text with which another process can [adopt](Objects::adopt) the finished upload, if the store allows that.
    fn ticket(&self) -> Option<String>;
    /// Asks the store what has become of an adopted upload.
    fn standing(&self) -> Result<Standing> {
        Ok(Standing::Waiting)
    }
}

/// What has become of a finished [`Upload`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It can be published.
    Waiting,
    /// It is the object that has its name now.
    Published,
    /// It was aborted or replaced, or its bytes were only in the memory of a process that has ended.
    Gone,
}
