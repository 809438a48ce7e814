//! The name that an upload goes to, and the requests that make it appear there.

use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use object_store::multipart::PartId;
use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, MultipartId, ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions,
};

use super::Fault;
use super::bucket::Bucket;
use super::transport::SLOW_REQUEST;
use crate::{Error, Existing, Result, Store};

/// Azure allows no hyphen in this name, and proxies drop headers with an underscore.
const TOKEN_NAME: &str = "resliceupload";
const COPY_POLL: Duration = Duration::from_millis(500);

pub(super) struct Target {
    pub(super) bucket: Bucket,
    pub(super) url: String,
    pub(super) len: u64,
    pub(super) key: Key,
    /// A key beside it that listings pass over.
    hidden: Key,
    existing: Existing,
    /// Stored with the object, to tell it from another when the answer to publishing is lost.
    pub(super) token: String,
}

impl Target {
    pub(super) fn new(bucket: &Bucket, path: &Path, len: u64, existing: Existing) -> Result<Self> {
        let token = format!("{:016x}-{}", fastrand::u64(..), std::process::id());
        let hidden = path.with_file_name(format!(".reslice-{token}.partial"));
        Ok(Self {
            bucket: bucket.clone(),
            url: bucket.display(path),
            len,
            key: bucket.key(path)?,
            hidden: bucket.key(&hidden)?,
            existing,
            token,
        })
    }

    /// Waits for some of the upload's requests.
    pub(super) fn wait<T>(&self, requests: impl Future<Output = Result<T, Fault>>) -> Result<T> {
        let result = self.bucket.runtime.wait(requests);
        result.map_err(|fault| self.bucket.error("write", &self.url, &fault))
    }

    /// Publishes the whole object in one request.
    pub(super) fn put(&self, bytes: Bytes) -> Result<()> {
        if self.wait(self.try_put(bytes))? {
            return Ok(());
        }
        Err(Error::Exists {
            path: self.url.clone(),
        })
    }

    /// False if another object has the name, and must keep it.
    async fn try_put(&self, bytes: Bytes) -> Result<bool, Fault> {
        let put = |mode| {
            let options = PutOptions {
                mode,
                attributes: self.attributes(),
                ..Default::default()
            };
            let client = &self.bucket.client;
            client.put_opts(&self.key, bytes.clone().into(), options)
        };
        if self.existing == Existing::Keep {
            use object_store::Error::{AlreadyExists, Precondition};

            match put(PutMode::Create).await {
                Ok(_) => return Ok(true),
                Err(AlreadyExists { .. } | Precondition { .. }) => return self.is_ours().await,
                Err(error) => match Fault::from(error) {
                    // Some servers that speak S3's protocol have no conditional writes.
                    Fault::Unsupported => {}
                    fault => return Err(fault),
                },
            }
        }
        put(PutMode::Overwrite).await?;
        Ok(true)
    }

    /// Begins an upload in parts, and says which key they go to.
    pub(super) async fn begin(&self) -> Result<(Key, MultipartId), Fault> {
        let client = &self.bucket.client;
        if !self.bucket.provider.keeps_parts_with_the_object() {
            let options = PutMultipartOptions {
                attributes: self.attributes(),
                ..Default::default()
            };
            let id = client.create_multipart_opts(&self.key, options).await?;
            return Ok((self.key.clone(), id));
        }
        // The commit deletes the object that is there now, and that would delete our parts too.
        let will_be_deleted = self.existing == Existing::Keep && self.is_taken().await?;
        let key = if will_be_deleted {
            &self.hidden
        } else {
            &self.key
        };
        Ok((key.clone(), client.create_multipart(key).await?))
    }

    /// Joins the parts that went to `key`, and publishes them.
    pub(super) async fn complete(
        &self,
        key: &Key,
        id: &MultipartId,
        parts: Vec<PartId>,
    ) -> Result<(), Fault> {
        let completed = self.bucket.client.complete_multipart(key, id, parts).await;
        if *key == self.hidden {
            let copied = self.copy_from_hidden().await;
            let removed = self.bucket.remove(key).await;
            // If only the answer to completing was lost, the copy has found the object.
            if copied.is_err() {
                completed?;
            }
            return copied.and(removed);
        }
        match completed {
            Ok(_) => Ok(()),
            Err(_) if self.is_ours().await.unwrap_or(false) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Drops the parts that went to `key`, or else warns.
    pub(super) fn abort(&self, key: &Key, id: &MultipartId) {
        let bucket = &self.bucket;
        let aborted = bucket.runtime.wait(bucket.client.abort_multipart(key, id));
        if let Err(fault) = aborted.map_err(Fault::from)
            && !fault.is_absent()
        {
            let error = bucket.error("abort the upload of", &self.url, &fault);
            tracing::warn!("{error}");
        }
    }

    async fn copy_from_hidden(&self) -> Result<(), Fault> {
        self.bucket.client.copy(&self.hidden, &self.key).await?;
        // Azure may go on copying after it has answered. The object is empty until it has finished.
        let start = Instant::now();
        while self.bucket.head(&self.key).await?.size != self.len {
            if start.elapsed() > SLOW_REQUEST {
                return Err(Fault::Other("the server did not finish copying it".into()));
            }
            tokio::time::sleep(COPY_POLL).await;
        }
        Ok(())
    }

    async fn is_taken(&self) -> Result<bool, Fault> {
        match self.bucket.head(&self.key).await {
            Ok(_) => Ok(true),
            Err(fault) if fault.is_absent() => Ok(false),
            Err(fault) => Err(fault),
        }
    }

    pub(super) async fn is_ours(&self) -> Result<bool, Fault> {
        let found = self.bucket.describe(&self.key).await?;
        let token = found
            .attributes
            .get(&Attribute::Metadata(TOKEN_NAME.into()));
        Ok(token.is_some_and(|token| token.as_ref() == self.token))
    }

    fn attributes(&self) -> Attributes {
        Attributes::from_iter([(Attribute::Metadata(TOKEN_NAME.into()), self.token.clone())])
    }
}
