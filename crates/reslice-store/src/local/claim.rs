//! Tells a live run's work folder from a dead one's, by a lock that the kernel drops when a process dies.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use super::system::{self, host_name};

/// A lock on a network file system may not reach other machines, so their work must also lie untouched this long.
const IDLE: Duration = Duration::from_secs(3600);

pub(super) fn claim(lock: &Path) -> io::Result<Option<File>> {
    let Some((mut file, _)) = try_lock(lock)? else {
        return Ok(None);
    };
    if system::is_on_network(&file) {
        file.write_all(host_name().as_bytes())?;
    }
    Ok(Some(file))
}

pub(super) fn reclaim(lock: &Path) -> io::Result<Option<File>> {
    let folder = lock.parent().unwrap_or(lock);
    let lock_tells = !system::is_on_network(&File::open(folder)?)
        || fs::read_to_string(lock).is_ok_and(|name| name == host_name());
    let is_idle = is_idle(folder);
    if !lock_tells && !is_idle {
        return Ok(None);
    }
    Ok(try_lock(lock)?.and_then(|(file, is_locked)| (is_locked || is_idle).then_some(file)))
}

/// The open file, and whether the file system has locks at all; `None` if another run holds it.
fn try_lock(lock: &Path) -> io::Result<Option<(File, bool)>> {
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NOFOLLOW)
        .open(lock)?;
    let is_locked = match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        result => result.is_ok(),
    };
    // Its last holder may have removed it between the open and the lock.
    let is_current = fs::symlink_metadata(lock)?.ino() == file.metadata()?.ino();
    Ok(is_current.then_some((file, is_locked)))
}

fn is_idle(path: &Path) -> bool {
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return false;
    };
    let all_idle = |mut children: fs::ReadDir| {
        children.all(|child| child.is_ok_and(|child| is_idle(&child.path())))
    };
    metadata
        .modified()
        .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > IDLE))
        && (!metadata.is_dir() || fs::read_dir(path).is_ok_and(all_idle))
}
