//! An object that is being read. Each request is pinned to the version that was opened.

use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::{Fault, Provider};
use crate::remote::cached::Cached;
use crate::remote::runtime::Runtime;
use crate::{Error, Location, Result, Source};

/// Opening costs a request in any case, so it fetches this much: all of a small file, or a large one's header.
const HEAD_LEN: u64 = 64 << 10;
const RANGE_NOT_SATISFIABLE: u16 = 416;
const PRECONDITION_FAILED: u16 = 412;

/// Reads byte ranges through any client, which need not be able to list or write.
#[derive(Clone)]
pub(in crate::remote) struct Reader {
    pub(in crate::remote) client: Arc<dyn ObjectStore>,
    pub(in crate::remote) provider: Arc<dyn Provider>,
    pub(in crate::remote) runtime: Runtime,
}

impl Reader {
    /// Opens the object `key`, which the user knows as `location`.
    pub(in crate::remote) fn open(&self, key: &Key, location: Location) -> Result<Arc<dyn Source>> {
        let url = location.to_string();
        let (meta, head) = match self.runtime.wait(self.fetch_head(key)) {
            Ok(found) => found,
            Err(fault) if fault.is_absent() => return Err(Error::NotFound { path: url }),
            Err(fault) => return Err(fault.error("open", &url, &*self.provider)),
        };
        let version = meta
            .e_tag
            .as_ref()
            .map(|tag| format!("{tag} {} {url} {}", meta.size, self.provider.server()));
        let object = Object {
            reader: self.clone(),
            location,
            url,
            meta,
        };
        Ok(Arc::new(Cached::new(object, version, head)))
    }

    async fn fetch_head(&self, key: &Key) -> Result<(ObjectMeta, Vec<u8>), Fault> {
        let options = GetOptions::new().with_range(Some(0..HEAD_LEN));
        let fault = match self.client.get_opts(key, options).await {
            Ok(answer) => return Ok((answer.meta.clone(), answer.bytes().await?.to_vec())),
            Err(error) => Fault::from(error),
        };
        // An empty object has no range. Some servers say so, and others ignore the range.
        if fault.status() == Some(RANGE_NOT_SATISFIABLE) || matches!(fault, Fault::Other(_)) {
            return Ok((self.client.head(key).await?, Vec::new()));
        }
        Err(fault)
    }
}

struct Object {
    reader: Reader,
    location: Location,
    url: String,
    meta: ObjectMeta,
}

impl Object {
    /// After a break, the library asks only for what is still missing.
    async fn fill(&self, offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let options = GetOptions::new()
            .with_range(Some(offset..offset + buffer.len() as u64))
            .with_if_match(self.meta.e_tag.clone());
        let answer = self.reader.client.get_opts(&self.meta.location, options);
        let answer = answer.await.map_err(|error| self.failed(error.into()))?;
        self.check_is_same(&answer.meta)?;
        let mut body = answer.into_stream();
        let failed = |error: object_store::Error| self.failed(error.into());
        while let Some(chunk) = body.try_next().await.map_err(failed)? {
            let Some(room) = buffer.split_off_mut(..chunk.len()) else {
                let fault = Fault::Other("the server sent more than was asked for".into());
                return Err(self.failed(fault));
            };
            room.copy_from_slice(&chunk);
        }
        if !buffer.is_empty() {
            return Err(self.failed(Fault::Transport("the answer broke off".into())));
        }
        Ok(())
    }

    fn check_is_same(&self, now: &ObjectMeta) -> Result<()> {
        if now.size == self.meta.size && now.e_tag == self.meta.e_tag {
            Ok(())
        } else {
            Err(self.changed())
        }
    }

    fn changed(&self) -> Error {
        Error::Changed {
            path: self.url.clone(),
        }
    }

    fn failed(&self, fault: Fault) -> Error {
        let is_other_version = matches!(
            fault.status(),
            Some(PRECONDITION_FAILED | RANGE_NOT_SATISFIABLE)
        );
        if fault.is_absent() || is_other_version {
            return self.changed();
        }
        fault.error("read", &self.url, &*self.reader.provider)
    }
}

impl Source for Object {
    fn name(&self) -> &str {
        &self.url
    }

    fn size(&self) -> u64 {
        self.meta.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        self.reader.runtime.wait(self.fill(offset, buffer))
    }

    fn check_unchanged(&self) -> Result<()> {
        let head = self.reader.client.head(&self.meta.location);
        let now = self.reader.runtime.wait(head);
        self.check_is_same(&now.map_err(|error| self.failed(error.into()))?)
    }

    fn location(&self) -> Option<Location> {
        Some(self.location.clone())
    }
}
