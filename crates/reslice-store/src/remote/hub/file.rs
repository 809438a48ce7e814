//! A file that is read from the hub in ranges.

use std::sync::{Arc, Mutex};

use reqwest::Url;

use super::client::Client;
use super::fault::Fault;
use crate::remote::{failure, lock};
use crate::{Location, Result, Source};

pub(super) struct RemoteFile {
    client: Arc<Client>,
    location: Location,
    name: String,
    size: u64,
    /// It names the commit, so its content never changes.
    url: Url,
    /// Where the bytes are served, once that is known. The hub allows a few thousand requests in five minutes, so a
    /// large file's ranges are asked of the host that it redirects to.
    download_url: Mutex<Option<Url>>,
}

impl RemoteFile {
    /// A file that `is_large` lies in the hub's storage for large files, and not in git.
    pub(super) fn new(
        client: Arc<Client>,
        location: Location,
        url: Url,
        size: u64,
        is_large: bool,
    ) -> Self {
        Self {
            client,
            name: location.to_string(),
            location,
            size,
            download_url: Mutex::new((!is_large).then(|| url.clone())),
            url,
        }
    }

    fn download_url(&self) -> Result<Url, Fault> {
        let mut known = lock(&self.download_url);
        if let Some(url) = &*known {
            return Ok(url.clone());
        }
        let redirect = self.client.redirect(&self.url)?;
        let url = redirect.unwrap_or_else(|| self.url.clone());
        *known = Some(url.clone());
        Ok(url)
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Fault> {
        let url = self.download_url()?;
        match self.client.read(&url, self.size, offset, buffer) {
            // A signed link expires within a long job, and the hub then gives another.
            Err(fault @ Fault::Answer { .. }) if url != self.url && !fault.is_outage() => {
                lock(&self.download_url).take_if(|known| *known == url);
                self.client.read(&self.url, self.size, offset, buffer)
            }
            result => result,
        }
    }
}

impl Source for RemoteFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        // A denial too is a failure, so that no caller takes a gated model's file for an absent one.
        self.fill(offset, buffer)
            .map_err(|fault| failure("read", &self.name, self.client.explain(&fault)))
    }

    fn location(&self) -> Option<Location> {
        Some(self.location.clone())
    }
}
