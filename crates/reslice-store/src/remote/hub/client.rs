//! The requests that are made of the hub. They are those of `snapshot_download` in huggingface_hub 2.8.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::http::HttpBuilder;
use object_store::{GetOptions, GetResult, ObjectStore, RetryConfig};
use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::address::{Address, is_commit};
use super::fault::Fault;
use super::listing::{File, Listing};
use super::settings::{self, Token};
use super::transport::{Next, Transport};
use crate::remote::runtime::Runtime;

/// The hub has 1000 entries on a page.
const PAGE_LIMIT: usize = 10_000;

pub(super) struct Client {
    transport: Transport,
    token: Option<Token>,
    runtime: Runtime,
}

#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    size: Option<u64>,
    oid: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: Option<String>,
}

/// A hub that has not yet answered may be out of reach for good, and the cache may do without it.
fn few_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 4,
        retry_timeout: Duration::from_secs(8),
        ..RetryConfig::default()
    }
}

impl Client {
    pub(super) fn from_environment() -> Result<Self, String> {
        let endpoint = settings::endpoint()?;
        let token = settings::token()?;
        let runtime = Runtime::shared().map_err(|cause| cause.to_string())?;
        // This fails if the program has chosen a provider already, which is as good.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, which the hub does not require"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = reqwest::Client::builder()
            .user_agent(concat!("reslice/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            // HTTP/2 would put all reads on one connection.
            .http1_only()
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(settings::timeout())
            .build()
            .map_err(|cause| format!("cannot set up HTTPS: {cause:?}"))?;
        let transport = Transport {
            http,
            endpoint,
            token: token.as_ref().map(|token| token.header.clone()),
        };
        Ok(Self {
            transport,
            token,
            runtime,
        })
    }

    pub(super) fn explain(&self, fault: &Fault) -> String {
        let server = self.transport.endpoint.origin().ascii_serialization();
        fault.explain(&server, self.token.as_ref())
    }

    /// The commit that the revision stands for now.
    pub(super) fn commit(&self, address: &Address) -> Result<String, Fault> {
        let url = self.api_url(address, "revision", address.revision());
        let (info, _) = self.json::<ModelInfo>(&url)?;
        if !is_commit(&info.sha) {
            return Err(Fault::Invalid("it names no commit".into()));
        }
        Ok(info.sha)
    }

    pub(super) fn listing(&self, address: &Address, commit: &str) -> Result<Listing, Fault> {
        let mut first = self.api_url(address, "tree", commit);
        first.set_query(Some("recursive=true&expand=false"));
        let mut listing = Listing::default();
        let mut seen = HashSet::new();
        let mut next = Some(first);
        while let Some(url) = next {
            if !seen.insert(url.clone()) || seen.len() > PAGE_LIMIT {
                return Err(Fault::Invalid("its list of files has no end".into()));
            }
            let (entries, link) = self.json::<Vec<TreeEntry>>(&url)?;
            for entry in entries.into_iter().filter(|entry| entry.kind == "file") {
                let no_size = || Fault::Invalid(format!("{:?} has no size", entry.path));
                let file = File {
                    size: entry.size.ok_or_else(no_size)?,
                    blob_id: entry.oid,
                    lfs_sha256: entry.lfs.and_then(|lfs| lfs.oid),
                };
                listing.add(entry.path, file).map_err(Fault::Invalid)?;
            }
            next = link;
        }
        Ok(listing)
    }

    pub(super) fn file_url(&self, address: &Address, commit: &str, path: &str) -> Url {
        let model = address.model.split('/');
        self.url(model.chain(["resolve", commit]).chain(path.split('/')))
    }

    /// Where the hub sends those who ask for `url`, if that is another host.
    pub(super) fn redirect(&self, url: &Url) -> Result<Option<Url>, Fault> {
        let options = GetOptions::new().with_head(true);
        let answer = self.get(url, options, RetryConfig::default())?;
        Ok(next_of(&answer))
    }

    /// Fills `buffer` from `offset` of a file of `size` bytes.
    pub(super) fn read(
        &self,
        url: &Url,
        size: u64,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<(), Fault> {
        let len = buffer.len() as u64;
        // Some mirrors serve ranges only of large files.
        let is_small_and_whole = len == size && size <= 1 << 20;
        let range = (!is_small_and_whole).then_some(offset..offset + len);
        let options = GetOptions::new().with_range(range);
        let answer = self.get(url, options, RetryConfig::default())?;
        if answer.meta.size != size {
            return Err(Fault::Invalid(format!(
                "the file has {} bytes, but is listed with {size}",
                answer.meta.size
            )));
        }
        let mut chunks = answer.into_stream();
        let mut filled = 0;
        while let Some(chunk) = self.runtime.wait(chunks.try_next())? {
            let Some(room) = buffer.get_mut(filled..filled + chunk.len()) else {
                return Err(Fault::Invalid("it is longer than was asked for".into()));
            };
            room.copy_from_slice(&chunk);
            filled += chunk.len();
        }
        if filled < buffer.len() {
            return Err(Fault::Transport("the answer broke off".into()));
        }
        Ok(())
    }

    /// One page, and the link to the next.
    fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Fault> {
        let answer = self.get(url, GetOptions::new(), few_retries())?;
        let next = next_of(&answer);
        let bytes = self.runtime.wait(answer.bytes())?;
        let value = serde_json::from_slice(&bytes).map_err(|_| {
            Fault::Invalid("it is not the JSON that a hub sends; check HF_ENDPOINT".into())
        })?;
        Ok((value, next))
    }

    fn get(
        &self,
        url: &Url,
        options: GetOptions,
        retries: RetryConfig,
    ) -> Result<GetResult, Fault> {
        // A store for one URL costs nothing, since the connections belong to the transport.
        let store = HttpBuilder::new()
            .with_url(url.as_str())
            .with_retry(retries)
            .with_http_connector(self.transport.clone())
            .build()?;
        let itself = object_store::path::Path::default();
        Ok(self.runtime.wait(store.get_opts(&itself, options))?)
    }

    fn api_url(&self, address: &Address, route: &str, revision: &str) -> Url {
        let model = ["api", "models"]
            .into_iter()
            .chain(address.model.split('/'));
        self.url(model.chain([route, revision]))
    }

    /// The endpoint with these segments, each percent-encoded.
    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.transport.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }
}

fn next_of(answer: &GetResult) -> Option<Url> {
    let next = answer.extensions.get::<Next>()?;
    Some(next.0.clone())
}
