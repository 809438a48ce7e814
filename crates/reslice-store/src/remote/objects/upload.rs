//! Streams an object up in parts, or holds a small one back whole.

use std::path::Path;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use object_store::MultipartId;
use object_store::multipart::PartId;
use object_store::path::Path as Key;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::{JoinError, JoinSet};

use super::Fault;
use super::bucket::Bucket;
use super::part::Part;
use super::target::Target;
use crate::remote::{failure, lock};
use crate::{Error, Existing, Result, Sink, Store, Upload, budget};

const MIB: u64 = 1 << 20;
/// The limits of S3 and GCS, where only the last part may be smaller. Azure allows more parts, up to this size.
const SMALLEST_PART: u64 = 5 * MIB;
const LARGEST_PART: u64 = 4000 * MIB;
pub(super) const MOST_PARTS: u64 = 10_000;

/// Parts being filled take no more of the budget than this, so that others are sent meanwhile.
const FILLING_BYTES: u64 = budget::PARTS * 2 / 3;
const SMALL_OBJECT: u64 = MIB;
static SMALL_OBJECTS: Semaphore = Semaphore::const_new(budget::SMALL_OBJECTS as usize);

fn part_len(object_len: u64) -> u64 {
    object_len
        .div_ceil(MOST_PARTS)
        .next_multiple_of(MIB)
        .max(SMALLEST_PART)
}

pub(super) fn files_at_once(largest: u64) -> usize {
    (FILLING_BYTES / part_len(largest)).max(1) as usize
}

pub(super) fn begin(
    bucket: &Bucket,
    path: &Path,
    len: u64,
    existing: Existing,
) -> Result<Arc<dyn Upload>> {
    if part_len(len) > LARGEST_PART {
        let reason = "it is too large for one object; write smaller shards";
        return Err(Error::refused(bucket.display(path), reason));
    }
    let target = Target::new(bucket, path, len, existing)?;
    if len <= SMALL_OBJECT
        && let Ok(permit) = SMALL_OBJECTS.try_acquire_many(len as u32)
    {
        return Ok(Arc::new(Whole {
            target,
            bytes: Mutex::new(Vec::with_capacity(len as usize)),
            _permit: permit,
        }));
    }
    Ok(Arc::new(Multipart {
        target,
        state: Mutex::default(),
    }))
}

fn check_order(target: &Target, written: u64, offset: u64, bytes: &[u8]) -> Result<()> {
    if offset != written || bytes.len() as u64 > target.len - offset {
        let cause = "an object takes its bytes in order, and no more than it has";
        return Err(failure("write", &target.url, cause));
    }
    Ok(())
}

fn unfinished(target: &Target) -> Error {
    failure("write", &target.url, "some of its bytes were not written")
}

/// A small object, which goes in one request when it is published.
struct Whole {
    target: Target,
    bytes: Mutex<Vec<u8>>,
    _permit: SemaphorePermit<'static>,
}

impl Sink for Whole {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut all = lock(&self.bytes);
        check_order(&self.target, all.len() as u64, offset, bytes)?;
        all.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        if (lock(&self.bytes).len() as u64) < self.target.len {
            return Err(unfinished(&self.target));
        }
        Ok(())
    }
}

impl Upload for Whole {
    fn publish(&self) -> Result<()> {
        let bytes = Bytes::copy_from_slice(&lock(&self.bytes));
        self.target.put(bytes)
    }

    fn ticket(&self) -> Option<String> {
        Some(self.target.token.clone())
    }
}

struct Multipart {
    target: Target,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    written: u64,
    part: Option<Part>,
    /// Where the parts go. Present while there is something to abort.
    begun: Option<(Key, MultipartId)>,
    sending: JoinSet<Result<(usize, PartId), Fault>>,
    sent: Vec<(usize, PartId)>,
}

impl State {
    /// Those that have been sent, in order.
    fn parts(&self) -> Vec<PartId> {
        let mut sent = self.sent.clone();
        sent.sort_unstable_by_key(|(index, _)| *index);
        sent.into_iter().map(|(_, part)| part).collect()
    }

    fn note(
        &mut self,
        outcome: Result<Result<(usize, PartId), Fault>, JoinError>,
    ) -> Result<(), Fault> {
        self.sent
            .push(outcome.map_err(|cause| Fault::Other(cause.to_string()))??);
        Ok(())
    }
}

impl Multipart {
    async fn send(&self, state: &mut State, part: Part) -> Result<(), Fault> {
        while let Some(outcome) = state.sending.try_join_next() {
            state.note(outcome)?;
        }
        let (key, id) = match &state.begun {
            Some(begun) => begun.clone(),
            None => state.begun.insert(self.target.begin().await?).clone(),
        };
        let client = self.target.bucket.client.clone();
        let index = state.sent.len() + state.sending.len();
        let body = part.into_body();
        state.sending.spawn(async move {
            let id = client.put_part(&key, &id, index, body.into()).await?;
            Ok((index, id))
        });
        Ok(())
    }
}

impl Sink for Multipart {
    fn write_at(&self, offset: u64, mut bytes: &[u8]) -> Result<()> {
        let target = &self.target;
        let state = &mut *lock(&self.state);
        check_order(target, state.written, offset, bytes)?;
        while !bytes.is_empty() {
            let within = state.written % part_len(target.len);
            let len = part_len(target.len).min(target.len - (state.written - within)) as usize;
            let part = state.part.take().map_or_else(|| Part::new(len), Ok);
            let mut part = part.map_err(|cause| Error::io("write", &target.url, cause))?;
            let room = &mut part.room()[within as usize..];
            let (head, rest) = bytes.split_at(room.len().min(bytes.len()));
            room[..head.len()].copy_from_slice(head);
            state.written += head.len() as u64;
            bytes = rest;
            if head.len() < room.len() {
                state.part = Some(part);
            } else {
                target.wait(self.send(state, part))?;
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let target = &self.target;
        let state = &mut *lock(&self.state);
        target.wait(async {
            while let Some(outcome) = state.sending.join_next().await {
                state.note(outcome)?;
            }
            Ok(())
        })?;
        if state.sent.len() as u64 != target.len.div_ceil(part_len(target.len)) {
            return Err(unfinished(target));
        }
        Ok(())
    }
}

impl Upload for Multipart {
    fn publish(&self) -> Result<()> {
        let target = &self.target;
        let state = &mut *lock(&self.state);
        let (key, id) = state.begun.as_ref().ok_or_else(|| unfinished(target))?;
        target.wait(target.complete(key, id, state.parts()))?;
        state.begun = None;
        Ok(())
    }

    fn ticket(&self) -> Option<String> {
        // Such parts belong to no upload of their own, so nothing shows later whose they are.
        if self.target.bucket.provider.keeps_parts_with_the_object() {
            return None;
        }
        let state = lock(&self.state);
        let (_, id) = state.begun.as_ref()?;
        Some(super::adopted::ticket(&self.target, id, &state.parts()))
    }
}

impl Drop for Multipart {
    fn drop(&mut self) {
        let bucket = &self.target.bucket;
        let state = &mut *lock(&self.state);
        let Some((key, id)) = &state.begun else {
            return;
        };
        bucket.runtime.wait(state.sending.shutdown());
        self.target.abort(key, id);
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
            290 << 30,
            5 << 40,
        ] {
            assert!(
                (SMALLEST_PART..=LARGEST_PART).contains(&part_len(len))
                    && len.div_ceil(part_len(len)) <= MOST_PARTS
            );
            assert!(files_at_once(len) as u64 * part_len(len) <= budget::PARTS || len > 290 << 30);
        }
    }
}
