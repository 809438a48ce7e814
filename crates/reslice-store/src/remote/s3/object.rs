//! An object that is being read. Each request is pinned to the version that was opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore};

use super::S3;
use super::fault::Fault;
use super::retry::Backoff;
use crate::remote::cached::Cached;
use crate::{Error, Location, Result, Source, Store};

/// Opening costs a request in any case, so it fetches this much: all of a small file, or a large one's header.
const HEAD_LEN: u64 = 64 << 10;
const RANGE_NOT_SATISFIABLE: u16 = 416;
const PRECONDITION_FAILED: u16 = 412;

struct Object {
    store: S3,
    path: PathBuf,
    url: String,
    meta: ObjectMeta,
}

pub(super) fn open(store: &S3, path: &Path) -> Result<Arc<dyn Source>> {
    let key = store.key(path)?;
    let url = store.display(path);
    if key.as_ref().is_empty() {
        return Err(Error::refused(url, "it is a bucket, but a file is needed"));
    }
    match store.runtime.wait(fetch_head(store, &key)) {
        Ok((meta, head)) => {
            let version = meta
                .e_tag
                .as_ref()
                .map(|tag| format!("{tag} {} {url} {}", meta.size, store.settings.server()));
            Ok(Arc::new(Cached::new(
                Object {
                    store: store.clone(),
                    path: path.into(),
                    url,
                    meta,
                },
                version,
                head,
            )))
        }
        Err(fault) if fault.is_absent() => Err(Error::NotFound { path: url }),
        Err(fault) => Err(store.error("open", &url, &fault)),
    }
}

async fn fetch_head(store: &S3, key: &Key) -> Result<(ObjectMeta, Vec<u8>), Fault> {
    let fetch = || async {
        let answer = store
            .client
            .get_opts(key, GetOptions::new().with_range(Some(0..HEAD_LEN)))
            .await?;
        Ok((answer.meta.clone(), answer.bytes().await?.to_vec()))
    };
    match store.request(fetch).await {
        // An empty object has no range. Some servers say so, and others ignore the range.
        Err(fault)
            if fault.status() == Some(RANGE_NOT_SATISFIABLE)
                || matches!(fault, Fault::Other(_)) =>
        {
            Ok((store.head(key).await?, Vec::new()))
        }
        result => result,
    }
}

impl Object {
    /// Fills `buffer`. After a break it asks only for what is still missing.
    async fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Fault> {
        let mut filled = 0;
        let mut backoff = Backoff::default();
        while filled < buffer.len() {
            let before = filled;
            if let Err(fault) = self.receive(offset, buffer, &mut filled).await {
                if filled > before {
                    backoff = Backoff::default();
                }
                self.store.pause_after(fault, &mut backoff).await?;
            }
        }
        Ok(())
    }

    async fn receive(
        &self,
        offset: u64,
        buffer: &mut [u8],
        filled: &mut usize,
    ) -> Result<(), Fault> {
        let range = offset + *filled as u64..offset + buffer.len() as u64;
        let options = GetOptions::new()
            .with_range(Some(range))
            .with_if_match(self.meta.e_tag.clone());
        let answer = self
            .store
            .attempt(
                None,
                self.store.client.get_opts(&self.meta.location, options),
            )
            .await?;
        if !self.is_same(&answer.meta) {
            return Err(Fault::Answer {
                status: PRECONDITION_FAILED,
                code: String::new(),
                message: String::new(),
            });
        }
        let mut body = answer.into_stream();
        while let Some(chunk) = self.store.attempt(None, body.try_next()).await? {
            let room = buffer.get_mut(*filled..*filled + chunk.len());
            room.ok_or_else(|| Fault::Other("the server sent more than was asked for".into()))?
                .copy_from_slice(&chunk);
            *filled += chunk.len();
        }
        if *filled < buffer.len() {
            Err(Fault::Transport("the answer broke off".into()))
        } else {
            Ok(())
        }
    }

    fn is_same(&self, now: &ObjectMeta) -> bool {
        now.size == self.meta.size && now.e_tag == self.meta.e_tag
    }

    fn changed(&self) -> Error {
        Error::Changed {
            path: self.url.clone(),
        }
    }

    fn failed(&self, fault: Fault) -> Error {
        if fault.is_absent()
            || matches!(
                fault.status(),
                Some(PRECONDITION_FAILED | RANGE_NOT_SATISFIABLE)
            )
        {
            return self.changed();
        }
        self.store.error("read", &self.url, &fault)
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
        self.store
            .runtime
            .wait(self.fill(offset, buffer))
            .map_err(|fault| self.failed(fault))
    }

    fn check_unchanged(&self) -> Result<()> {
        let now = self
            .store
            .runtime
            .wait(self.store.head(&self.meta.location))
            .map_err(|fault| self.failed(fault))?;
        if self.is_same(&now) {
            Ok(())
        } else {
            Err(self.changed())
        }
    }

    fn location(&self) -> Option<Location> {
        Some(Location::new(Arc::new(self.store.clone()), &self.path))
    }
}
