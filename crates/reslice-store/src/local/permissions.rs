//! Modes, groups and access control lists of local files.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use crate::Permissions;

/// On a folder: new files get the folder's group.
const SET_GROUP_ID: u32 = 0o2000;

pub(super) fn read(path: &Path) -> io::Result<Permissions> {
    let metadata = fs::metadata(path)?;
    let group = format!("local {} {:?}", metadata.gid(), listed_readers(path));
    Ok(Permissions {
        mode: metadata.mode() & 0o777,
        group,
    })
}

pub(super) fn remove(path: &Path, bits: u32) -> io::Result<()> {
    let mode = fs::metadata(path)?.mode();
    if mode & bits == 0 {
        return Ok(());
    }
    match fs::set_permissions(path, fs::Permissions::from_mode(mode & !bits)) {
        // The file is our own, so its file system keeps no modes: FAT, or a mounted object store.
        Err(cause)
            if matches!(
                cause.kind(),
                ErrorKind::PermissionDenied | ErrorKind::Unsupported
            ) =>
        {
            Ok(())
        }
        result => result,
    }
}

pub(super) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = fs::metadata(from)?;
    let _ = chown(to, Some(metadata.uid()), Some(metadata.gid()))
        .or_else(|_| chown(to, None, Some(metadata.gid())));
    let mut mode = metadata.mode();
    if read(from)?.group != read(to)?.group {
        // What one group was allowed is not handed to another.
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    fs::set_permissions(to, fs::Permissions::from_mode(mode))
}

pub(super) fn inherit_group(from: &Path, folder: &Path) -> io::Result<()> {
    let old = fs::metadata(from)?;
    let new = fs::metadata(folder)?;
    let passes_it_on = old.is_file() || old.mode() & SET_GROUP_ID != 0;
    if !passes_it_on || old.gid() == new.gid() {
        return Ok(());
    }
    chown(folder, None, Some(old.gid()))?;
    fs::set_permissions(
        folder,
        fs::Permissions::from_mode(new.mode() | SET_GROUP_ID),
    )
}

/// With an access control list, the group's bits are a mask over its entries. This gives each such entry's kind and
/// id, and whether it may read. The layout is that of Linux's `posix_acl_xattr.h`.
#[cfg(target_os = "linux")]
fn listed_readers(path: &Path) -> Vec<(u8, u32, bool)> {
    const NAMED_USER: u8 = 2;
    const OWNING_GROUP: u8 = 4;
    const NAMED_GROUP: u8 = 8;

    let mut list = vec![0u8; 64 << 10];
    let len = rustix::fs::getxattr(path, "system.posix_acl_access", &mut list[..]).unwrap_or(0);
    let (entries, _) = list.get(4..len).unwrap_or_default().as_chunks::<8>();
    let mut readers = Vec::new();
    for &[kind, _, bits, _, id @ ..] in entries {
        if matches!(kind, NAMED_USER | OWNING_GROUP | NAMED_GROUP) {
            readers.push((kind, u32::from_le_bytes(id), bits & 4 != 0));
        }
    }
    readers
}

#[cfg(not(target_os = "linux"))]
fn listed_readers(_: &Path) -> Vec<(u8, u32, bool)> {
    Vec::new()
}
