//! The write side of the local store.

use std::ffi::OsString;
use std::fs::{self, File, FileType};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::sink::LocalSink;
use super::{Local, buckets, claim, permissions, system};
use crate::{Claim, Error, Folders, Kind, Rename, Result, Sink};

impl Folders for Local {
    fn kind(&self, path: &Path) -> Result<Option<Kind>> {
        match fs::symlink_metadata(path) {
            Ok(metadata) => Ok(Some(kind_of(metadata.file_type()))),
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            Err(cause) => Err(Error::io("look at", path.display(), cause)),
        }
    }

    fn children(&self, folder: &Path) -> Result<Vec<(OsString, Kind)>> {
        let child = |found: fs::DirEntry| Ok((found.file_name(), kind_of(found.file_type()?)));
        fs::read_dir(folder)
            .and_then(|all| all.map(|found| child(found?)).collect())
            .map_err(|cause| Error::io("list", folder.display(), cause))
    }

    fn create(&self, path: &Path, len: u64, will_sync: bool) -> Result<Box<dyn Sink>> {
        Ok(Box::new(LocalSink::create(path, len, will_sync)?))
    }

    fn create_folder(&self, path: &Path) -> Result<bool> {
        match fs::create_dir(path) {
            Ok(()) => Ok(true),
            Err(_) if path.is_dir() => Ok(false),
            Err(cause) => Err(Error::io("make the folder", path.display(), cause)),
        }
    }

    fn copy_permissions(&self, from: &Path, to: &Path) {
        let _ = permissions::copy(from, to);
    }

    fn remove_permissions(&self, path: &Path, bits: u32) -> Result<()> {
        permissions::remove(path, bits)
            .map_err(|cause| Error::io("set the permissions of", path.display(), cause))
    }

    fn inherit_group(&self, from: &Path, folder: &Path) {
        let _ = permissions::inherit_group(from, folder);
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        fs::hard_link(from, to).map_err(|cause| Error::io("link", from.display(), cause))
    }

    fn rename(&self, from: &Path, to: &Path, mode: Rename) -> Result<()> {
        let with = |flags| match renameat_with(CWD, from, CWD, to, flags) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                Err(io::Error::from(ErrorKind::Unsupported))
            }
            result => Ok(result?),
        };
        let result = match mode {
            Rename::Replace => fs::rename(from, to),
            Rename::Exchange => with(RenameFlags::EXCHANGE),
            Rename::NoReplace => with(RenameFlags::NOREPLACE).or_else(|cause| match cause.kind() {
                ErrorKind::Unsupported => rename_to_free_name(from, to),
                _ => Err(cause),
            }),
        };
        result.map_err(|cause| match cause.kind() {
            ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => Error::Exists {
                path: to.display().to_string(),
            },
            _ => Error::io("rename to", to.display(), cause),
        })
    }

    fn remove(&self, path: &Path, kind: Kind) -> Result<()> {
        let result = if kind == Kind::Folder {
            fs::remove_dir(path)
        } else {
            fs::remove_file(path)
        };
        result.map_err(|cause| Error::io("remove", path.display(), cause))
    }

    fn sync(&self, path: &Path) -> Result<()> {
        use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        match File::open(path).and_then(|file| file.sync_all()) {
            // Some file systems cannot sync a folder, and a drop box cannot be opened.
            Err(cause)
                if matches!(cause.kind(), InvalidInput | Unsupported | PermissionDenied)
                    && path.is_dir() =>
            {
                Ok(())
            }
            result => result.map_err(|cause| Error::io("sync", path.display(), cause)),
        }
    }

    fn claim(&self, lock: &Path) -> Result<Option<Claim>> {
        boxed(lock, claim::claim(lock))
    }

    fn reclaim(&self, lock: &Path) -> Result<Option<Claim>> {
        boxed(lock, claim::reclaim(lock))
    }

    fn has_same_owner(&self, one: &Path, other: &Path) -> bool {
        match (fs::symlink_metadata(one), fs::symlink_metadata(other)) {
            (Ok(one), Ok(other)) => one.uid() == other.uid(),
            _ => false,
        }
    }

    fn check_can_stage(&self, target: &Path) -> Result<()> {
        buckets::refuse_sequential(target)
    }

    fn is_pinned(&self, folder: &Path) -> bool {
        let is_writable = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
        let is_ours = |metadata: fs::Metadata| {
            [0, metadata.uid()].contains(&rustix::process::geteuid().as_raw())
        };
        // Swapping the working folder would leave the user's shell in a deleted one.
        std::env::current_dir().is_ok_and(|current| current.starts_with(folder))
            || system::is_mount_point(folder)
            || !(is_writable(folder) && folder.parent().is_some_and(is_writable))
            || !folder.metadata().is_ok_and(is_ours)
    }

    fn free_bytes(&self, folder: &Path) -> Option<u64> {
        // Mounted object stores report no blocks at all.
        let system = rustix::fs::statvfs(folder)
            .ok()
            .filter(|system| system.f_blocks > 0)?;
        Some(system.f_bavail.saturating_mul(system.f_frsize))
    }

    fn in_order(&self) -> bool {
        false
    }

    fn files_at_once(&self) -> usize {
        system::descriptor_share()
    }
}

fn kind_of(file_type: FileType) -> Kind {
    match file_type {
        found if found.is_file() => Kind::File,
        found if found.is_dir() => Kind::Folder,
        found if found.is_symlink() => Kind::Link,
        _ => Kind::Special,
    }
}

fn boxed(lock: &Path, claimed: io::Result<Option<File>>) -> Result<Option<Claim>> {
    match claimed {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::io("lock", lock.display(), cause)),
        Ok(file) => Ok(file.map(|file| Box::new(file) as Claim)),
    }
}

/// A hard link never replaces anything, and a folder never replaces more than an empty folder.
fn rename_to_free_name(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Ok(()) => fs::remove_file(from),
        Err(_) if fs::symlink_metadata(to).is_ok() => Err(ErrorKind::AlreadyExists.into()),
        Err(_) => fs::rename(from, to),
    }
}
