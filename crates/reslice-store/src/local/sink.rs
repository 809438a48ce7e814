//! A local file that many threads write at once.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{PoisonError, RwLock};

use super::system;
use crate::{Error, Result, Sink};

/// Write-back starts early only for whole units of this size, since a neighbouring write shares the ragged ends.
const WRITE_BACK_UNIT: u64 = 64 << 10;

pub(super) struct LocalSink {
    name: String,
    file: RwLock<Option<File>>,
    will_sync: bool,
}

impl LocalSink {
    pub(super) fn create(path: &Path, len: u64, will_sync: bool) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::create_new(path).map_err(|cause| Error::io("create", &name, cause))?;
        system::preallocate(&file, len).map_err(|cause| Error::io("write", &name, cause))?;
        Ok(Self {
            name,
            file: RwLock::new(Some(file)),
            will_sync,
        })
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::io("write", &self.name, cause)
    }
}

impl Sink for LocalSink {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = self.file.read().unwrap_or_else(PoisonError::into_inner);
        let file = file
            .as_ref()
            .ok_or_else(|| self.failed(io::Error::other("it is finished already")))?;
        file.write_all_at(bytes, offset)
            .map_err(|cause| self.failed(cause))?;
        let start = offset.next_multiple_of(WRITE_BACK_UNIT);
        let end = (offset + bytes.len() as u64) / WRITE_BACK_UNIT * WRITE_BACK_UNIT;
        if self.will_sync && start < end {
            system::start_write_back(file, start, end - start);
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let Some(file) = self
            .file
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
        else {
            return Ok(());
        };
        if self.will_sync {
            system::start_write_back(&file, 0, 0);
        }
        system::close(file).map_err(|cause| self.failed(cause))
    }
}
