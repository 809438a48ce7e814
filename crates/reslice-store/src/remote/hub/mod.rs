//! A model on the Hugging Face hub, as a store that can only be read.
//!
//! The first call pins the revision to a commit and gets that commit's list of files. Each file is then read from the
//! local hub cache if it is there, and else from the hub.

mod address;
mod cache;
mod client;
mod fault;
mod file;
mod listing;
mod settings;
mod transport;

use std::fmt::{self, Debug};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use self::address::{Address, is_commit};
use self::cache::Cache;
use self::client::Client;
use self::fault::Fault;
use self::file::RemoteFile;
use self::listing::Listing;
use super::cached::Cached;
use super::{failure, lock, normalize};
use crate::{Entry, Error, Location, Result, Source, Stat, Store};

/// `text` is what follows `hf://`.
pub(crate) fn locate(text: &str) -> Result<Location> {
    let (address, path) =
        Address::parse(text).map_err(|reason| Error::refused(format!("hf://{text}"), reason))?;
    let cache = Cache::new(&settings::cache_folder(), &address);
    let offline = settings::offline_variable().map(|name| format!("{name} is set"));
    Ok(Hub::new(address, cache, offline).at(Path::new(path)))
}

pub(crate) fn locate_in_cache(model: &str, revision: Option<&str>) -> Result<Option<Location>> {
    locate_in(&settings::cache_folder(), model, revision)
}

fn locate_in(folder: &Path, model: &str, revision: Option<&str>) -> Result<Option<Location>> {
    let Ok(address) = Address::new(model, revision) else {
        return Ok(None);
    };
    let cache = Cache::new(folder, &address);
    if cache.commit(address.revision())?.is_none() {
        return Ok(None);
    }
    let offline = format!("the hub is asked only if you give {address}");
    let hub = Hub::new(address, cache, Some(offline));
    Ok(Some(hub.at(Path::new("/"))))
}

#[derive(Clone)]
struct Hub(Arc<Model>);

struct Model {
    address: Address,
    cache: Cache,
    /// Why the hub may not be asked.
    offline: Option<String>,
    pinned: Mutex<Option<Arc<Commit>>>,
}

/// The commit that all reads go to.
struct Commit {
    hash: String,
    listing: Listing,
    /// Whether the listing is the hub's, and not just what happens to be in the cache.
    is_whole: bool,
    /// The way to the hub, or why there is none.
    client: Result<Arc<Client>, String>,
}

impl Hub {
    fn new(address: Address, cache: Cache, offline: Option<String>) -> Self {
        Self(Arc::new(Model {
            address,
            cache,
            offline,
            pinned: Mutex::default(),
        }))
    }

    fn at(&self, path: &Path) -> Location {
        Location::new(Arc::new(self.clone()), normalize(path))
    }

    fn commit(&self) -> Result<Arc<Commit>> {
        let mut pinned = lock(&self.0.pinned);
        if let Some(commit) = &*pinned {
            return Ok(commit.clone());
        }
        let commit = Arc::new(self.0.pin()?);
        *pinned = Some(commit.clone());
        Ok(commit)
    }
}

impl Model {
    fn pin(&self) -> Result<Commit> {
        if let Some(reason) = &self.offline {
            return self.pin_in_cache(reason.clone());
        }
        let client = Client::from_environment().map_err(|cause| self.failure(cause))?;
        match self.ask_hub(&client) {
            Ok((hash, listing)) => Ok(Commit {
                hash,
                listing,
                is_whole: true,
                client: Ok(Arc::new(client)),
            }),
            // Many compute nodes have no way out, and `from_pretrained` goes on from the cache there too.
            Err(fault) if fault.is_outage() => self.pin_in_cache(client.explain(&fault)),
            Err(fault) => Err(self.failure(client.explain(&fault))),
        }
    }

    fn ask_hub(&self, client: &Client) -> Result<(String, Listing), Fault> {
        let revision = self.address.revision();
        let hash = if is_commit(revision) {
            revision.to_ascii_lowercase()
        } else {
            client.commit(&self.address)?
        };
        let listing = match self.cache.recorded_listing(&hash) {
            Some(listing) => listing,
            None => client.listing(&self.address, &hash)?,
        };
        Ok((hash, listing))
    }

    /// `reason` says why the hub is not used.
    fn pin_in_cache(&self, reason: String) -> Result<Commit> {
        let Some(hash) = self.cache.commit(self.address.revision())? else {
            return Err(self.failure(self.not_cached(&reason)));
        };
        let recorded = self.cache.recorded_listing(&hash);
        let is_whole = recorded.is_some();
        let listing = match recorded {
            Some(listing) => listing,
            None => self.cache.downloaded_files(&hash)?,
        };
        Ok(Commit {
            hash,
            listing,
            is_whole,
            client: Err(reason),
        })
    }

    fn not_cached(&self, reason: &str) -> String {
        format!(
            "it is not in the cache {}, and {reason}",
            self.cache.folder()
        )
    }

    fn failure(&self, cause: String) -> Error {
        failure("read", &self.address.to_string(), cause)
    }
}

/// A path as a listing spells it.
fn key(path: &Path) -> String {
    let path = normalize(path);
    path.to_string_lossy().trim_start_matches('/').into()
}

impl Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.address)
    }
}

impl Store for Hub {
    fn display(&self, path: &Path) -> String {
        match key(path).as_str() {
            "" => self.0.address.to_string(),
            key => format!("{}/{key}", self.0.address),
        }
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let commit = self.commit()?;
        Ok(commit.listing.stat(&key(path), &commit.hash))
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let commit = self.commit()?;
        let url = self.display(path);
        match self.stat(path)? {
            Some(stat) if stat.is_folder => Ok(commit.listing.entries(&key(path), &commit.hash)),
            Some(_) => Err(Error::refused(url, "it is a file, but a folder is needed")),
            None => Err(Error::NotFound { path: url }),
        }
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        let commit = self.commit()?;
        let key = key(path);
        let name = self.display(path);
        let Some(file) = commit.listing.file(&key) else {
            return Err(match self.stat(path)? {
                Some(_) => Error::refused(name, "it is a folder, but a file is needed"),
                None => Error::NotFound { path: name },
            });
        };
        if let Some(copy) = self.0.cache.find(&commit.hash, &key, file) {
            return copy.store().open(copy.path());
        }
        let client = match &commit.client {
            Ok(client) => client.clone(),
            Err(reason) => return Err(Error::refused(name, self.0.not_cached(reason))),
        };
        let url = client.file_url(&self.0.address, &commit.hash, &key);
        let version = url.to_string();
        let is_large = file.lfs_sha256.is_some();
        let remote = RemoteFile::new(client, self.at(path), url, file.size, is_large);
        Ok(Arc::new(Cached::new(remote, Some(version), Vec::new())))
    }

    fn canonical(&self, path: &Path) -> PathBuf {
        normalize(path)
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn why_partial(&self) -> Result<Option<String>> {
        let commit = self.commit()?;
        Ok(match &commit.client {
            Err(reason) if !commit.is_whole => Some(format!(
                "only the files of {} that are in the cache {} are seen, because {reason}",
                self.0.address,
                self.0.cache.folder()
            )),
            _ => None,
        })
    }
}

#[test]
fn a_name_is_found_in_the_cache_alone() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("models--org--base");
    let commit = "a".repeat(40);
    let snapshot = model.join("snapshots").join(&commit);
    std::fs::create_dir_all(&snapshot).unwrap();
    std::fs::create_dir_all(model.join("refs")).unwrap();
    std::fs::write(model.join("refs/main"), &commit).unwrap();
    std::fs::write(snapshot.join("config.json"), "{}").unwrap();

    let find = |name, revision| locate_in(folder.path(), name, revision).unwrap();
    for revision in [None, Some(commit.as_str())] {
        let config = find("org/base", revision).unwrap().join("config.json");
        assert_eq!(config.read_text().unwrap(), "{}");
    }
    assert!(find("org/base", Some("v2")).is_none());
    assert!(find("org/other", None).is_none());
    assert!(find("/data/org/base", None).is_none());
}
