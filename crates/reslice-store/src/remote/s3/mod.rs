//! Amazon S3, and the servers that speak its protocol.

mod fault;
mod object;
mod retry;
mod settings;
mod upload;

use std::fmt::{self, Debug};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStoreExt};

use self::fault::Fault;
use self::settings::Settings;
use super::runtime::Runtime;
use super::{denial, failure, normalize};
use crate::{Entry, Error, Location, Objects, Result, Source, Stat, Store, Upload, Writer};

const FOLDER: Stat = Stat {
    is_folder: true,
    len: 0,
    modified: None,
    etag: None,
};

pub(crate) fn locate(bucket: &str, path: &str) -> Result<Location> {
    let refused = |reason: String| Error::refused(format!("s3://{bucket}{path}"), reason);
    if bucket.is_empty()
        || !bucket
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter))
    {
        return Err(refused("it names no bucket; write s3://BUCKET/KEY".into()));
    }
    let settings = Settings::load(std::env::vars_os()).map_err(refused)?;
    let runtime = Runtime::shared().map_err(|cause| refused(cause.to_string()))?;
    let client = settings.client(bucket).map_err(refused)?;
    let bucket = Bucket {
        name: bucket.into(),
        client,
        settings,
        runtime,
        has_answered: AtomicBool::new(false),
    };
    Ok(Location::new(
        Arc::new(S3(Arc::new(bucket))),
        normalize(Path::new(path)),
    ))
}

#[derive(Clone)]
struct S3(Arc<Bucket>);

struct Bucket {
    name: String,
    client: AmazonS3,
    settings: Settings,
    runtime: Runtime,
    /// A server that has answered is worth waiting for. One that never has is more likely a typing mistake.
    has_answered: AtomicBool,
}

impl Deref for S3 {
    type Target = Bucket;

    fn deref(&self) -> &Bucket {
        &self.0
    }
}

impl Debug for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}", self.name)
    }
}

impl S3 {
    fn key(&self, path: &Path) -> Result<Key> {
        let key = normalize(path)
            .to_str()
            .and_then(|text| Key::parse(text).ok());
        key.ok_or_else(|| {
            Error::refused(
                self.display(path),
                "a key must be UTF-8 without control characters",
            )
        })
    }

    fn error(&self, action: &'static str, url: &str, fault: &Fault) -> Error {
        let cause = fault.explain(&self.name, &self.settings);
        if fault.is_denial() {
            denial(action, url, cause)
        } else {
            failure(action, url, cause)
        }
    }

    async fn head(&self, key: &Key) -> Result<ObjectMeta, Fault> {
        self.request(|| self.client.head(key)).await
    }

    async fn page(
        &self,
        folder: &Key,
        options: PaginatedListOptions,
    ) -> Result<PaginatedListResult, Fault> {
        let prefix = (!folder.as_ref().is_empty()).then(|| format!("{folder}/"));
        let options = PaginatedListOptions {
            delimiter: Some("/".into()),
            ..options
        };
        self.request(|| {
            self.client
                .list_paginated(prefix.as_deref(), options.clone())
        })
        .await
    }

    /// A folder exists for as long as some key lies under it.
    async fn is_folder(&self, key: &Key) -> Result<bool, Fault> {
        let mut page_token = None;
        loop {
            let page = self
                .page(
                    key,
                    PaginatedListOptions {
                        max_keys: Some(1),
                        page_token,
                        ..Default::default()
                    },
                )
                .await?;
            let is_empty = page.result.objects.is_empty() && page.result.common_prefixes.is_empty();
            // A page can be empty because it held only deleted versions.
            if !is_empty || page.page_token.is_none() {
                return Ok(!is_empty || key.as_ref().is_empty());
            }
            page_token = page.page_token;
        }
    }

    async fn find(&self, key: &Key) -> Result<Option<Stat>, Fault> {
        if key.as_ref().is_empty() {
            return self.is_folder(key).await.map(|_| Some(FOLDER));
        }
        // The answer to HEAD has no body, so only the listing can say why a request failed.
        match futures_util::future::join(self.head(key), self.is_folder(key)).await {
            // Hadoop and others mark a folder with an empty object of its name.
            (Ok(object), Ok(true)) if object.size == 0 => Ok(Some(FOLDER)),
            (Ok(object), _) => Ok(Some(stat_of(&object))),
            (Err(_), Ok(true)) => Ok(Some(FOLDER)),
            (Err(fault), Ok(false)) if fault.is_absent() => Ok(None),
            (Err(fault), Ok(false)) | (Err(_), Err(fault)) => Err(fault),
        }
    }
}

fn stat_of(object: &ObjectMeta) -> Stat {
    // Some servers quote it in a header, and not in a listing.
    let etag = object
        .e_tag
        .as_ref()
        .map(|etag| crc32fast::hash(etag.trim_matches('"').as_bytes()));
    Stat {
        is_folder: false,
        len: object.size,
        modified: Some(object.last_modified.into()),
        etag,
    }
}

impl Store for S3 {
    fn display(&self, path: &Path) -> String {
        format!("s3://{}{}", self.name, path.display())
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        self.runtime
            .wait(self.find(&self.key(path)?))
            .map_err(|fault| self.error("look at", &self.display(path), &fault))
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let folder = self.key(path)?;
        let url = self.display(path);
        let mut found = std::collections::BTreeMap::new();
        let mut page_token = None;
        loop {
            let page = self.runtime.wait(self.page(
                &folder,
                PaginatedListOptions {
                    page_token,
                    ..Default::default()
                },
            ));
            let page = page.map_err(|fault| self.error("list", &url, &fault))?;
            found.extend(
                page.result
                    .objects
                    .iter()
                    .map(|object| (object.location.clone(), stat_of(object))),
            );
            found.extend(
                page.result
                    .common_prefixes
                    .into_iter()
                    .map(|prefix| (prefix, FOLDER)),
            );
            page_token = page.page_token;
            if page_token.is_none() {
                break;
            }
        }
        if found.is_empty() && !folder.as_ref().is_empty() {
            return Err(Error::NotFound { path: url });
        }
        // Consoles make an empty folder as an object whose key ends in a slash.
        found.remove(&folder);
        Ok(found
            .into_iter()
            .filter_map(|(key, stat)| {
                Some(Entry {
                    name: key.filename()?.into(),
                    stat,
                })
            })
            .collect())
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        object::open(self, path)
    }

    fn canonical(&self, path: &Path) -> PathBuf {
        normalize(path)
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn writer(&self) -> Option<Writer> {
        Some(Writer::Objects(Arc::new(self.clone())))
    }
}

impl Objects for S3 {
    fn upload(&self, path: &Path, len: u64) -> Result<Arc<dyn Upload>> {
        Ok(Arc::new(upload::ObjectUpload::new(self, path, len)?))
    }

    fn delete(&self, path: &Path) -> Result<()> {
        let key = self.key(path)?;
        match self.runtime.wait(self.request(|| self.client.delete(&key))) {
            Err(fault) if !fault.is_absent() => {
                Err(self.error("remove", &self.display(path), &fault))
            }
            _ => Ok(()),
        }
    }

    fn files_at_once(&self, largest: u64) -> usize {
        upload::files_at_once(largest)
    }
}
