//! A local file that is being read.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::descriptors::Slot;
use super::mapping::Window;
use super::system;
use crate::{Error, Lent, Location, Result, Source, Stat};

pub(super) struct LocalFile {
    name: String,
    path: PathBuf,
    /// For opening it again, whatever the working folder is by then.
    absolute: PathBuf,
    version: Version,
    stat: Stat,
    is_on_network: bool,
    slot: Arc<Slot>,
    /// Set once a mapping showed zeros for bytes that were gone.
    was_cut: Arc<AtomicBool>,
}

#[derive(PartialEq)]
struct Version {
    len: u64,
    modified: (i64, i64),
    /// Network file systems may number a file anew once it is closed.
    inode: Option<(u64, u64)>,
}

impl Version {
    fn of(metadata: &Metadata, is_on_network: bool) -> Self {
        let inode = (!is_on_network).then(|| (metadata.dev(), metadata.ino()));
        Self {
            len: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            inode,
        }
    }
}

impl LocalFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let failed = |cause| Error::io("open", &name, cause);
        let absolute = std::path::absolute(path).map_err(failed)?;
        let (file, metadata) = open_regular(path).map_err(failed)?;
        let is_on_network = system::is_on_network(&file);
        let slot = Arc::<Slot>::default();
        slot.fill(file);
        let version = Version::of(&metadata, is_on_network);
        Ok(Self {
            name,
            path: path.to_owned(),
            absolute,
            version,
            stat: super::stat_of(&metadata),
            is_on_network,
            slot,
            was_cut: Arc::default(),
        })
    }

    fn file(&self) -> Result<Arc<File>> {
        if let Some(file) = self.slot.get() {
            return Ok(file);
        }
        let (file, metadata) = open_regular(&self.absolute).map_err(|cause| self.failed(cause))?;
        self.check_version(&metadata)?;
        Ok(self.slot.fill(file))
    }

    fn check_version(&self, metadata: &Metadata) -> Result<()> {
        if Version::of(metadata, self.is_on_network) == self.version {
            Ok(())
        } else {
            Err(self.changed())
        }
    }

    fn changed(&self) -> Error {
        Error::Changed {
            path: self.name.clone(),
        }
    }

    fn failed(&self, cause: io::Error) -> Error {
        match cause.kind() {
            ErrorKind::NotFound | ErrorKind::UnexpectedEof | ErrorKind::StaleNetworkFileHandle => {
                self.changed()
            }
            _ => Error::io("read", &self.name, cause),
        }
    }
}

fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let regular = |metadata: Metadata| match metadata.file_type() {
        found if found.is_file() => Ok(metadata),
        found if found.is_dir() => Err(io::Error::new(
            ErrorKind::IsADirectory,
            "it is a folder, but a file is needed",
        )),
        _ => Err(io::Error::new(
            ErrorKind::InvalidInput,
            "it is not a regular file",
        )),
    };
    regular(fs::metadata(path)?)?;
    // Should a pipe take its place just now, the open still must not wait for a writer.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    let metadata = regular(file.metadata()?)?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty())?;
    system::widen_read_ahead(&file);
    Ok((file, metadata))
}

impl Source for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.version.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let needed = offset.saturating_add(buffer.len() as u64);
        if needed > self.size() {
            return Err(Error::Short {
                path: self.name.clone(),
                len: self.size(),
                needed,
            });
        }
        self.file()?
            .read_exact_at(buffer, offset)
            .map_err(|cause| self.failed(cause))
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        if self.is_on_network || len == 0 || offset.checked_add(len as u64)? > self.size() {
            return None;
        }
        Some(Lent::Mapped(Box::new(Window::map(
            &*self.file().ok()?,
            offset,
            len,
            &self.was_cut,
        )?)))
    }

    fn check_unchanged(&self) -> Result<()> {
        if self.was_cut.load(Ordering::Acquire) {
            return Err(self.changed());
        }
        // A file that was only deleted is still whole while it is open. One that was replaced is refused, because
        // files opened later may belong to the save that replaced it.
        let metadata =
            fs::metadata(&self.absolute).or_else(|cause| self.slot.get().ok_or(cause)?.metadata());
        self.check_version(&metadata.map_err(|cause| self.failed(cause))?)
    }

    fn stat_when_opened(&self) -> Option<Stat> {
        Some(self.stat)
    }

    fn location(&self) -> Option<Location> {
        Some(Location::local(&self.path))
    }
}
