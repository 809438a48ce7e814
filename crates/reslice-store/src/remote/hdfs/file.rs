//! An HDFS file that is being read. It keeps to the blocks that it had when it was opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use hdfs_native::HdfsError;
use hdfs_native::file::FileReader;

use super::{Hdfs, stat_of, text};
use crate::remote::cached::Cached;
use crate::{Error, Location, Result, Source, Stat, Store};

/// The client tries each replica by itself. These pauses, in milliseconds, come between rounds of that.
const PAUSES: [u64; 4] = [50, 400, 2000, 5000];

struct HdfsFile {
    store: Hdfs,
    path: PathBuf,
    url: String,
    stat: Stat,
    reader: FileReader,
}

pub(super) fn open(store: &Hdfs, path: &Path) -> Result<Arc<dyn Source>> {
    let url = store.display(path);
    // In this order, so that a file replaced between the two calls fails the later check.
    let stat = stat_of(&store.call("open", path, store.client.get_file_info(&text(path)))?);
    if stat.is_folder {
        return Err(Error::refused(url, "it is a folder, but a file is needed"));
    }
    let reader = store.call("open", path, store.client.read(&text(path)))?;
    if reader.file_length() as u64 != stat.len {
        return Err(Error::Changed { path: url });
    }
    Ok(Arc::new(Cached::new(
        HdfsFile {
            store: store.clone(),
            path: path.into(),
            url,
            stat,
            reader,
        },
        None,
        Vec::new(),
    )))
}

impl HdfsFile {
    async fn fill(&self, offset: u64, mut buffer: &mut [u8]) -> hdfs_native::Result<()> {
        let wrong_length =
            || HdfsError::DataTransferError("its blocks do not add up to its length".into());
        let mut chunks =
            std::pin::pin!(self.reader.read_range_stream(offset as usize, buffer.len()));
        while let Some(chunk) = chunks.try_next().await? {
            buffer
                .split_off_mut(..chunk.len())
                .ok_or_else(wrong_length)?
                .copy_from_slice(&chunk);
        }
        if buffer.is_empty() {
            Ok(())
        } else {
            Err(wrong_length())
        }
    }
}

impl Source for HdfsFile {
    fn name(&self) -> &str {
        &self.url
    }

    fn size(&self) -> u64 {
        self.stat.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut pauses = PAUSES.into_iter();
        while let Err(error) = self
            .store
            .call("read", &self.path, self.fill(offset, buffer))
        {
            self.check_unchanged()?;
            std::thread::sleep(Duration::from_millis(pauses.next().ok_or(error)?));
        }
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        if self.store.stat(&self.path)? == Some(self.stat) {
            Ok(())
        } else {
            Err(Error::Changed {
                path: self.url.clone(),
            })
        }
    }

    fn location(&self) -> Option<Location> {
        Some(Location::new(Arc::new(self.store.clone()), &self.path))
    }
}
