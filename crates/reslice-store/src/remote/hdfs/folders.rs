//! The write side of HDFS.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bytes::Bytes;
use hdfs_native::WriteOptions;
use hdfs_native::file::FileWriter;

use super::{Hdfs, claim, text};
use crate::remote::{failure, lock};
use crate::{Claim, Error, Folders, Kind, Rename, Result, Sink, Stat, Store};

/// Each has a queue of packets in memory.
const FILES_AT_ONCE: usize = 4;

impl Folders for Hdfs {
    fn kind(&self, path: &Path) -> Result<Option<Kind>> {
        Ok(self.stat(path)?.map(kind_of))
    }

    fn children(&self, folder: &Path) -> Result<Vec<(OsString, Kind)>> {
        Ok(self
            .list(folder)?
            .into_iter()
            .map(|entry| (entry.name.into(), kind_of(entry.stat)))
            .collect())
    }

    fn create(&self, path: &Path, len: u64, will_sync: bool) -> Result<Box<dyn Sink>> {
        let options = WriteOptions::default()
            .create_parent(false)
            .permission(0o666 & !self.umask);
        let writer = self.call("create", path, self.client.create(&text(path), options))?;
        Ok(Box::new(HdfsSink {
            store: self.clone(),
            path: path.into(),
            len,
            will_sync,
            state: Mutex::new((writer, 0)),
        }))
    }

    fn create_folder(&self, path: &Path) -> Result<bool> {
        match self.kind(path)? {
            Some(Kind::Folder) => Ok(false),
            Some(_) => Err(failure(
                "make the folder",
                &self.display(path),
                "a file has that name",
            )),
            None => self
                .call(
                    "make the folder",
                    path,
                    self.client.mkdirs(&text(path), 0o777 & !self.umask, false),
                )
                .map(|()| true),
        }
    }

    fn copy_permissions(&self, from: &Path, to: &Path) {
        let Ok(Some(status)) = self.status(from) else {
            return;
        };
        let mut mode = u32::from(status.permission);
        if self
            .call(
                "write",
                to,
                self.client.set_owner(&text(to), None, Some(&status.group)),
            )
            .is_err()
        {
            // What one group was allowed is not handed to another.
            mode &= !0o070 | (mode & 0o007) << 3;
        }
        let _ = self.call("write", to, self.client.set_permission(&text(to), mode));
        let _ = self.call(
            "write",
            to,
            self.client.set_owner(&text(to), Some(&status.owner), None),
        );
    }

    fn remove_permissions(&self, path: &Path, bits: u32) -> Result<()> {
        let mode = u32::from(
            self.call("look at", path, self.client.get_file_info(&text(path)))?
                .permission,
        );
        if mode & bits == 0 {
            return Ok(());
        }
        self.call(
            "set the permissions of",
            path,
            self.client.set_permission(&text(path), mode & !bits),
        )
    }

    /// On HDFS a new file always gets the group of its folder.
    fn inherit_group(&self, from: &Path, folder: &Path) {
        let Ok(Some(status)) = self.status(from) else {
            return;
        };
        let _ = self.call(
            "write",
            folder,
            self.client
                .set_owner(&text(folder), None, Some(&status.group)),
        );
    }

    fn link(&self, from: &Path, _: &Path) -> Result<()> {
        Err(Error::io(
            "link",
            self.display(from),
            ErrorKind::Unsupported.into(),
        ))
    }

    fn rename(&self, from: &Path, to: &Path, mode: Rename) -> Result<()> {
        if mode == Rename::Exchange {
            return Err(Error::io(
                "rename to",
                self.display(to),
                ErrorKind::Unsupported.into(),
            ));
        }
        self.call(
            "rename to",
            to,
            self.client
                .rename(&text(from), &text(to), mode == Rename::Replace),
        )
    }

    fn remove(&self, path: &Path, _: Kind) -> Result<()> {
        self.call("remove", path, self.client.delete(&text(path), false))
            .map(drop)
    }

    /// A file is synced when it is finished, and the name node logs each change before it answers.
    fn sync(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn claim(&self, lock: &Path) -> Result<Option<Claim>> {
        claim::claim(self, lock).map(Some)
    }

    fn reclaim(&self, lock: &Path) -> Result<Option<Claim>> {
        Ok(claim::is_abandoned(self, lock)?.then(|| Box::new(()) as Claim))
    }

    fn has_missed_heartbeats(&self, lock: &Path) -> bool {
        claim::has_missed_heartbeats(self, lock)
    }

    fn has_same_owner(&self, one: &Path, other: &Path) -> bool {
        match (self.status(one), self.status(other)) {
            (Ok(Some(one)), Ok(Some(other))) => one.owner == other.owner,
            _ => false,
        }
    }

    /// The parent of a home folder is not the user's to write in.
    fn is_pinned(&self, folder: &Path) -> bool {
        let owner = |path: &Path| Some(self.status(path).ok()??.owner);
        folder
            .parent()
            .is_none_or(|parent| owner(parent) != owner(folder))
    }

    fn free_bytes(&self, _: &Path) -> Option<u64> {
        None
    }

    fn in_order(&self) -> bool {
        true
    }

    fn files_at_once(&self) -> usize {
        FILES_AT_ONCE
    }
}

fn kind_of(stat: Stat) -> Kind {
    if stat.is_folder {
        Kind::Folder
    } else {
        Kind::File
    }
}

struct HdfsSink {
    store: Hdfs,
    path: PathBuf,
    len: u64,
    will_sync: bool,
    /// With the number of bytes written.
    state: Mutex<(FileWriter, u64)>,
}

impl Sink for HdfsSink {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (writer, written) = &mut *lock(&self.state);
        if offset != *written {
            return Err(failure(
                "write",
                &self.store.display(&self.path),
                "HDFS takes a file's bytes in order",
            ));
        }
        self.store.call(
            "write",
            &self.path,
            writer.write_bytes(Bytes::copy_from_slice(bytes)),
        )?;
        *written += bytes.len() as u64;
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let (writer, written) = &mut *lock(&self.state);
        if *written != self.len {
            return Err(failure(
                "write",
                &self.store.display(&self.path),
                "some of its bytes were not written",
            ));
        }
        if self.will_sync {
            self.store.call("sync", &self.path, writer.hsync())?;
        }
        self.store.call("write", &self.path, writer.close())
    }
}
