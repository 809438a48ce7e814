//! Stores across a network, behind the same blocking calls as a disk.

#[cfg(feature = "azure")]
pub(crate) mod azure;
mod cached;
#[cfg(feature = "gcs")]
pub(crate) mod gcs;
#[cfg(feature = "hdfs")]
pub(crate) mod hdfs;
#[cfg(feature = "hub")]
pub(crate) mod hub;
#[cfg(feature = "objects")]
mod objects;
mod runtime;
#[cfg(feature = "s3")]
pub(crate) mod s3;

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Error;

/// An absolute path without `.` and `..`. No remote store has links, so spelling settles it.
fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => _ = normal.pop(),
            _ => {}
        }
    }
    normal
}

fn failure(action: &'static str, url: &str, cause: impl Into<String>) -> Error {
    Error::io(action, url, io::Error::other(cause.into()))
}

fn denial(action: &'static str, url: &str, cause: String) -> Error {
    Error::io(
        action,
        url,
        io::Error::new(io::ErrorKind::PermissionDenied, cause),
    )
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
