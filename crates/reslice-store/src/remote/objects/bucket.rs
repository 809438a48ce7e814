//! A bucket or container as a store: keys as paths, and their prefixes as folders.

use std::fmt::{self, Debug};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::list::{PaginatedListOptions, PaginatedListResult};
use object_store::path::Path as Key;
use object_store::{Attribute, GetOptions, GetResult, ObjectMeta, ObjectStoreExt};

use super::{Client, Fault, Provider, Reader, upload};
use crate::remote::normalize;
use crate::remote::runtime::Runtime;
use crate::{
    Entry, Error, Existing, Location, Objects, Result, Source, Stat, Store, Upload, Writer,
};

const FOLDER: Stat = Stat {
    is_folder: true,
    len: 0,
    modified: None,
    etag: None,
};

/// The place `scheme://name/path`. `connect` builds the client once the name is known to be sound, or says why not.
pub(in crate::remote) fn locate<C: Client, P: Provider>(
    scheme: &str,
    name: &str,
    path: &str,
    connect: impl FnOnce() -> Result<(C, P), String>,
) -> Result<Location> {
    let root = format!("{scheme}://{name}");
    let refused = |reason: String| Error::refused(format!("{root}{path}"), reason);
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
    if name.is_empty() || !name.chars().all(is_allowed) {
        let reason = format!("it names no bucket; write {scheme}://BUCKET/KEY");
        return Err(refused(reason));
    }
    let runtime = Runtime::shared().map_err(|cause| refused(cause.to_string()))?;
    let (client, provider) = connect().map_err(refused)?;
    let bucket = Bucket {
        root: root.into(),
        client: Arc::new(client),
        provider: Arc::new(provider),
        runtime,
    };
    Ok(Location::new(Arc::new(bucket), normalize(Path::new(path))))
}

#[derive(Clone)]
pub(super) struct Bucket {
    /// Such as `s3://runs`.
    root: Arc<str>,
    pub(super) client: Arc<dyn Client>,
    pub(super) provider: Arc<dyn Provider>,
    pub(super) runtime: Runtime,
}

impl Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.root)
    }
}

impl Bucket {
    pub(super) fn key(&self, path: &Path) -> Result<Key> {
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

    pub(super) fn error(&self, action: &'static str, url: &str, fault: &Fault) -> Error {
        fault.error(action, url, &*self.provider)
    }

    pub(super) async fn head(&self, key: &Key) -> Result<ObjectMeta, Fault> {
        Ok(self.client.head(key).await?)
    }

    /// The same, with the object's metadata.
    pub(super) async fn describe(&self, key: &Key) -> Result<GetResult, Fault> {
        let options = GetOptions::new().with_head(true);
        Ok(self.client.get_opts(key, options).await?)
    }

    pub(super) async fn remove(&self, key: &Key) -> Result<(), Fault> {
        match self.client.delete(key).await.map_err(Fault::from) {
            Err(fault) if fault.is_absent() => Ok(()),
            result => result,
        }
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
        let page = self.client.list_paginated(prefix.as_deref(), options);
        Ok(page.await?)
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
        match futures_util::future::join(self.describe(key), self.is_folder(key)).await {
            // Hadoop and others mark a folder with an empty object of its name.
            (Ok(object), Ok(true)) if object.meta.size == 0 => Ok(Some(FOLDER)),
            (Ok(object), Ok(false)) if is_empty_folder(&object) => Ok(None),
            (Ok(object), _) => Ok(Some(stat_of(&object.meta))),
            (Err(_), Ok(true)) => Ok(Some(FOLDER)),
            (Err(fault), Ok(false)) if fault.is_absent() => Ok(None),
            (Err(fault), Ok(false)) | (Err(_), Err(fault)) => Err(fault),
        }
    }
}

/// Azure's hierarchical namespace keeps a folder after its last file has gone.
fn is_empty_folder(object: &GetResult) -> bool {
    let mark = Attribute::Metadata("hdi_isfolder".into());
    object.attributes.get(&mark).is_some()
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

impl Store for Bucket {
    fn display(&self, path: &Path) -> String {
        format!("{}{}", self.root, path.display())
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
        let key = self.key(path)?;
        let location = Location::new(Arc::new(self.clone()), path);
        if key.as_ref().is_empty() {
            let reason = "it is a bucket, but a file is needed";
            return Err(Error::refused(location, reason));
        }
        let reader = Reader {
            client: self.client.clone(),
            provider: self.provider.clone(),
            runtime: self.runtime.clone(),
        };
        reader.open(&key, location)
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

impl Objects for Bucket {
    fn upload(&self, path: &Path, len: u64, existing: Existing) -> Result<Arc<dyn Upload>> {
        upload::begin(self, path, len, existing)
    }

    fn adopt(&self, path: &Path, ticket: &str) -> Result<Arc<dyn Upload>> {
        super::adopted::adopt(self, path, ticket)
    }

    fn delete(&self, path: &Path) -> Result<()> {
        let key = self.key(path)?;
        let removed = self.runtime.wait(self.remove(&key));
        removed.map_err(|fault| self.error("remove", &self.display(path), &fault))
    }

    fn files_at_once(&self, largest: u64) -> usize {
        upload::files_at_once(largest)
    }
}
