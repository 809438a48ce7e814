//! Streams an object up in parts, within a fixed budget of memory for all uploads together.

use std::path::Path;
use std::sync::Mutex;

use bytes::Bytes;
use memmap2::MmapMut;
use object_store::multipart::PartId;
use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, GetOptions, MultipartId, ObjectStoreExt, PutMultipartOptions,
};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::{JoinError, JoinSet};

use super::Fault;
use super::bucket::Bucket;
use crate::remote::{failure, lock};
use crate::{Error, Result, Sink, Store, Upload};

const MIB: u64 = 1 << 20;
/// S3's limits. Only the last part may be smaller.
const SMALLEST_PART: u64 = 5 * MIB;
const LARGEST_PART: u64 = 5 << 30;
const MOST_PARTS: u64 = 10_000;

/// The budget, for parts being filled, parts being sent, and small objects that wait whole to go in one request.
/// They are apart so that a part being filled never waits for memory that only its own sending would free.
const FILLING_BYTES: u64 = 40 * MIB;
const SENDING_BYTES: u64 = 50 * MIB;
const WAITING_BYTES: u64 = 6 * MIB;
const SMALL_OBJECT: u64 = MIB;
static SENDING: Semaphore = Semaphore::const_new(SENDING_BYTES as usize);
static WAITING: Semaphore = Semaphore::const_new(WAITING_BYTES as usize);

fn part_len(object_len: u64) -> u64 {
    object_len
        .div_ceil(MOST_PARTS)
        .next_multiple_of(MIB)
        .max(SMALLEST_PART)
}

pub(super) fn files_at_once(largest: u64) -> usize {
    (FILLING_BYTES / part_len(largest)).max(1) as usize
}

pub(super) struct ObjectUpload {
    store: Bucket,
    key: Key,
    url: String,
    len: u64,
    /// Stored with the object, to tell it from an earlier one when the answer to publishing is lost.
    token: String,
    /// Present if the object waits whole in `part`.
    waiting: Option<SemaphorePermit<'static>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    written: u64,
    /// Mapped, so that its memory goes back to the system when it has been sent.
    part: Option<MmapMut>,
    /// Present while there is something to abort.
    id: Option<MultipartId>,
    sending: JoinSet<Result<(usize, PartId), Fault>>,
    sent: Vec<(usize, PartId)>,
}

impl ObjectUpload {
    pub(super) fn new(store: &Bucket, path: &Path, len: u64) -> Result<Self> {
        let key = store.key(path)?;
        let url = store.display(path);
        if part_len(len) > LARGEST_PART {
            return Err(Error::refused(
                url,
                "it is too large for one object; write smaller shards",
            ));
        }
        let pages = len.next_multiple_of(rustix::param::page_size() as u64);
        let waiting = if len <= SMALL_OBJECT {
            WAITING.try_acquire_many(pages as u32).ok()
        } else {
            None
        };
        let token = format!("{:016x}-{}", fastrand::u64(..), std::process::id());
        Ok(Self {
            store: store.clone(),
            key,
            url,
            len,
            token,
            waiting,
            state: Mutex::default(),
        })
    }

    fn failed(&self, fault: Fault) -> Error {
        self.store.error("write", &self.url, &fault)
    }

    async fn begin(&self) -> Result<MultipartId, Fault> {
        let attributes = Attributes::from_iter([(token_attribute(), self.token.clone())]);
        let options = PutMultipartOptions {
            attributes,
            ..Default::default()
        };
        let begun = self.store.client.create_multipart_opts(&self.key, options);
        Ok(begun.await?)
    }

    async fn send(&self, state: &mut State, part: Bytes) -> Result<(), Fault> {
        while let Some(outcome) = state.sending.try_join_next() {
            state.note(outcome)?;
        }
        let id = match &state.id {
            Some(id) => id.clone(),
            None => state.id.insert(self.begin().await?).clone(),
        };
        let permit = SENDING
            .acquire_many((part.len() as u64).min(SENDING_BYTES) as u32)
            .await;
        let store = self.store.clone();
        let key = self.key.clone();
        let index = state.sent.len() + state.sending.len();
        state.sending.spawn(async move {
            let _permit = permit;
            let put = store.client.put_part(&key, &id, index, part.into());
            Ok((index, put.await?))
        });
        Ok(())
    }

    async fn complete(&self, id: &MultipartId, parts: Vec<PartId>) -> Result<(), Fault> {
        let client = &self.store.client;
        let Err(error) = client.complete_multipart(&self.key, id, parts).await else {
            return Ok(());
        };
        let head = client.get_opts(&self.key, GetOptions::new().with_head(true));
        let found = head.await.ok();
        let token = found.and_then(|answer| answer.attributes.get(&token_attribute()).cloned());
        if token.is_some_and(|token| token.as_ref() == self.token) {
            Ok(())
        } else {
            Err(error.into())
        }
    }
}

fn token_attribute() -> Attribute {
    Attribute::Metadata("reslice-upload".into())
}

impl State {
    fn note(
        &mut self,
        outcome: Result<Result<(usize, PartId), Fault>, JoinError>,
    ) -> Result<(), Fault> {
        self.sent
            .push(outcome.map_err(|cause| Fault::Other(cause.to_string()))??);
        Ok(())
    }
}

impl Sink for ObjectUpload {
    fn write_at(&self, offset: u64, mut bytes: &[u8]) -> Result<()> {
        let state = &mut *lock(&self.state);
        if offset != state.written || bytes.len() as u64 > self.len - offset {
            return Err(failure(
                "write",
                &self.url,
                "an object takes its bytes in order, and no more than it has",
            ));
        }
        while !bytes.is_empty() {
            let within = state.written % part_len(self.len);
            let len = part_len(self.len).min(self.len - (state.written - within)) as usize;
            let part = state.part.take().map_or_else(|| MmapMut::map_anon(len), Ok);
            let mut part = part.map_err(|cause| Error::io("write", &self.url, cause))?;
            let room = &mut part[within as usize..];
            let (head, rest) = bytes.split_at(room.len().min(bytes.len()));
            room[..head.len()].copy_from_slice(head);
            state.written += head.len() as u64;
            bytes = rest;
            if head.len() < room.len() || self.waiting.is_some() {
                state.part = Some(part);
            } else {
                self.store
                    .runtime
                    .wait(self.send(state, Bytes::from_owner(part)))
                    .map_err(|fault| self.failed(fault))?;
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        while let Some(outcome) = self.store.runtime.wait(state.sending.join_next()) {
            state.note(outcome).map_err(|fault| self.failed(fault))?;
        }
        let has_all_parts = self.waiting.is_some()
            || state.sent.len() as u64 == self.len.div_ceil(part_len(self.len));
        if state.written < self.len || !has_all_parts {
            return Err(failure(
                "write",
                &self.url,
                "some of its bytes were not written",
            ));
        }
        Ok(())
    }
}

impl Upload for ObjectUpload {
    fn publish(&self) -> Result<()> {
        let store = &self.store;
        let state = &mut *lock(&self.state);
        if let Some(id) = &state.id {
            state.sent.sort_unstable_by_key(|(index, _)| *index);
            let parts = state.sent.iter().map(|(_, part)| part.clone()).collect();
            store
                .runtime
                .wait(self.complete(id, parts))
                .map_err(|fault| self.failed(fault))?;
            state.id = None;
            return Ok(());
        }
        let bytes = Bytes::copy_from_slice(state.part.as_deref().unwrap_or_default());
        let put = store.client.put(&self.key, bytes.into());
        store
            .runtime
            .wait(put)
            .map(drop)
            .map_err(|error| self.failed(error.into()))
    }
}

impl Drop for ObjectUpload {
    fn drop(&mut self) {
        let store = &self.store;
        let state = &mut *lock(&self.state);
        let Some(id) = &state.id else { return };
        store.runtime.wait(state.sending.shutdown());
        match store
            .runtime
            .wait(store.client.abort_multipart(&self.key, id))
            .map_err(Fault::from)
        {
            Err(fault) if !fault.is_absent() => {
                tracing::warn!("{}", store.error("abort the upload of", &self.url, &fault))
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_keep_to_the_limits_of_s3_and_to_the_budget() {
        for len in [
            1,
            SMALLEST_PART * MOST_PARTS,
            SMALLEST_PART * MOST_PARTS + 1,
            140 << 30,
            390 << 30,
            5 << 40,
        ] {
            assert!(
                (SMALLEST_PART..=LARGEST_PART).contains(&part_len(len))
                    && len.div_ceil(part_len(len)) <= MOST_PARTS
            );
            assert!(files_at_once(len) as u64 * part_len(len) <= FILLING_BYTES || len > 390 << 30);
        }
    }
}
