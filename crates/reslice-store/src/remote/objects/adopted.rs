//! An upload that a killed run finished, made again from its ticket.
//!
//! A ticket's lines are the token and, for an upload in parts, its id and then the id of each part.

use std::path::Path;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use object_store::MultipartId;
use object_store::multipart::PartId;

use super::Fault;
use super::bucket::Bucket;
use super::target::Target;
use super::upload::MOST_PARTS;
use crate::remote::{failure, lock};
use crate::{Error, Existing, Result, Sink, Standing, Upload};

/// The ticket of an upload whose `parts`, in order, have all been sent under `id`.
pub(super) fn ticket(target: &Target, id: &MultipartId, parts: &[PartId]) -> String {
    let mut lines = vec![target.token.as_str(), id];
    lines.extend(parts.iter().map(|part| part.content_id.as_str()));
    lines.join("\n")
}

pub(super) fn adopt(bucket: &Bucket, path: &Path, ticket: &str) -> Result<Arc<dyn Upload>> {
    let mut lines = ticket.lines().map(str::to_owned);
    // Its size matters only for writing.
    let mut target = Target::new(bucket, path, 0, Existing::Keep)?;
    target.token = lines.next().unwrap_or_default();
    let id = Mutex::new(lines.next());
    Ok(Arc::new(Adopted {
        target,
        ticket: ticket.to_owned(),
        id,
        parts: lines.map(|content_id| PartId { content_id }).collect(),
    }))
}

struct Adopted {
    target: Target,
    ticket: String,
    /// Present while there is something to abort.
    id: Mutex<Option<MultipartId>>,
    parts: Vec<PartId>,
}

impl Adopted {
    async fn look(&self, id: Option<MultipartId>) -> Result<Standing, Fault> {
        match self.target.is_ours().await {
            Ok(true) => return Ok(Standing::Published),
            Err(fault) if !fault.is_absent() => return Err(fault),
            _ => {}
        }
        let Some(id) = id.filter(|_| (self.parts.len() as u64) < MOST_PARTS) else {
            return Ok(Standing::Gone);
        };
        // The library cannot list parts, so one more is sent. Completing drops a part that it does not name.
        let client = &self.target.bucket.client;
        let byte = Bytes::from_static(b"?").into();
        let sent = client.put_part(&self.target.key, &id, self.parts.len(), byte);
        match sent.await.map_err(Fault::from) {
            Ok(_) => Ok(Standing::Waiting),
            Err(fault) if fault.is_absent() => Ok(Standing::Gone),
            Err(fault) => Err(fault),
        }
    }

    fn refusal(&self) -> Error {
        failure("write", &self.target.url, "its upload has ended")
    }
}

impl Sink for Adopted {
    fn write_at(&self, _: u64, _: &[u8]) -> Result<()> {
        Err(self.refusal())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

impl Upload for Adopted {
    fn publish(&self) -> Result<()> {
        let target = &self.target;
        let mut waiting = lock(&self.id);
        let id = waiting.as_ref().ok_or_else(|| self.refusal())?;
        target.wait(target.complete(&target.key, id, self.parts.clone()))?;
        *waiting = None;
        Ok(())
    }

    fn ticket(&self) -> Option<String> {
        Some(self.ticket.clone())
    }

    fn standing(&self) -> Result<Standing> {
        let mut id = lock(&self.id);
        let standing = self.target.wait(self.look(id.clone()))?;
        if standing == Standing::Published {
            *id = None;
        }
        Ok(standing)
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        if let Some(id) = &*lock(&self.id) {
            self.target.abort(&self.target.key, id);
        }
    }
}
