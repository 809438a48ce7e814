//! Compares a file with its description: the executor makes the bytes as usual, and they go to a comparison.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reslice_core::{Location, OutputFile, Result, Segment, Span};
use reslice_store::{Destination, Error as StoreError, Sink};

use crate::context::Context;

const CHECKSUM_LEN: usize = 4;

/// Whether `place` holds every byte of `file`. It stops at the first that differs.
pub(super) fn has_same_bytes(
    context: &Context,
    file: &OutputFile,
    place: &Location,
) -> Result<bool> {
    let found = match place.open() {
        Ok(found) if found.len() == file.byte_len() => found,
        Ok(_) | Err(StoreError::NotFound { .. }) => return Ok(false),
        Err(error) => return Err(error.into()),
    };
    tracing::debug!(%place, "comparing every byte");
    let comparison = Comparison(Arc::new(Found {
        bytes: found,
        checksums: checksum_offsets(file),
        wrong_checksums: Mutex::default(),
        differs: AtomicBool::new(false),
    }));
    let plan = context.plan(vec![file.clone()])?;
    let result = context.executor.write(&plan, &comparison);
    if comparison.0.differs.load(Ordering::Acquire) {
        return Ok(false);
    }
    result?;
    Ok(comparison.0.wrong_checksums().is_empty())
}

fn checksum_offsets(file: &OutputFile) -> BTreeSet<u64> {
    let mut offsets = BTreeSet::new();
    let mut offset = 0;
    for segment in &file.segments {
        if matches!(segment, Segment::Crc32 { .. }) {
            offsets.insert(offset);
        }
        offset += segment.byte_len();
    }
    offsets
}

#[derive(Clone)]
struct Comparison(Arc<Found>);

struct Found {
    bytes: Span,
    checksums: BTreeSet<u64>,
    /// The executor may write a checksum before it knows the value, and again later. Only the last write counts.
    wrong_checksums: Mutex<BTreeSet<u64>>,
    differs: AtomicBool,
}

impl Found {
    fn wrong_checksums(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.wrong_checksums
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn holds(&self, offset: u64, bytes: &[u8]) -> Result<bool, StoreError> {
        let mut found = match self.bytes.slice(offset, bytes.len() as u64)?.read_all() {
            // Another job has replaced it just now.
            Err(StoreError::Changed { .. } | StoreError::NotFound { .. }) => return Ok(false),
            found => found?,
        };
        for &checksum in self.checksums.range(offset..offset + bytes.len() as u64) {
            let start = (checksum - offset) as usize;
            let range = start..bytes.len().min(start + CHECKSUM_LEN);
            if found[range.clone()] == bytes[range.clone()] {
                self.wrong_checksums().remove(&checksum);
            } else {
                self.wrong_checksums().insert(checksum);
                found[range.clone()].copy_from_slice(&bytes[range]);
            }
        }
        Ok(found == bytes)
    }
}

impl Destination for Comparison {
    fn create(&self, _path: &str, _len: u64) -> Result<Box<dyn Sink>, StoreError> {
        Ok(Box::new(self.clone()))
    }

    fn in_order(&self) -> bool {
        false
    }

    fn files_at_once(&self) -> usize {
        1
    }
}

impl Sink for Comparison {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<(), StoreError> {
        if self.0.holds(offset, bytes)? {
            return Ok(());
        }
        self.0.differs.store(true, Ordering::Release);
        // Any error stops the executor.
        Err(StoreError::Exists {
            path: self.0.bytes.name().into(),
        })
    }

    fn finish(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
