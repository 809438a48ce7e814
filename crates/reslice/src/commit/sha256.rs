//! The SHA-256 of whole files, for manifests that list them.

use std::sync::{Arc, Mutex, PoisonError};

use reslice_core::{Location, OutputFile, Result, Segment};
use reslice_store::{Destination, Sink};
use sha2::{Digest, Sha256};

use super::Target;
use crate::context::Context;

/// Fills the [slots](OutputFile::sha256_slots) of `files`. A file that is not among them is read from `target`.
pub(super) fn fill_slots(target: Target, files: &mut [OutputFile]) -> Result<()> {
    for index in 0..files.len() {
        for (segment, path) in std::mem::take(&mut files[index].sha256_slots) {
            let digest = match files.iter().find(|file| file.path == path) {
                Some(file) => of_output(target.context, file.clone())?,
                None => of_stored(target.context, &target.location.inside(&path)?)?,
            };
            files[index].segments[segment] = Segment::Literal(digest.into_bytes());
        }
    }
    Ok(())
}

/// In hexadecimal.
pub(crate) fn of_stored(context: &Context, file: &Location) -> Result<String> {
    let copy = OutputFile::new(file.name(), vec![Segment::Copied(file.open()?)]);
    of_output(context, copy)
}

/// Has the executor make the file's bytes, and keeps only their digest.
fn of_output(context: &Context, file: OutputFile) -> Result<String> {
    let plan = context.plan(vec![file])?;
    let hashing = Hashing::default();
    context.executor.write(&plan, &hashing)?;
    let hasher = hashing.0.lock().unwrap_or_else(PoisonError::into_inner);
    let digest = hasher.clone().finalize();
    Ok(digest.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A destination for one file.
#[derive(Clone, Default)]
struct Hashing(Arc<Mutex<Sha256>>);

impl Destination for Hashing {
    fn create(&self, _path: &str, _len: u64) -> reslice_store::Result<Box<dyn Sink>> {
        Ok(Box::new(self.clone()))
    }

    fn in_order(&self) -> bool {
        true
    }

    fn files_at_once(&self) -> usize {
        1
    }
}

impl Sink for Hashing {
    fn write_at(&self, _offset: u64, bytes: &[u8]) -> reslice_store::Result<()> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .update(bytes);
        Ok(())
    }

    fn finish(&self) -> reslice_store::Result<()> {
        Ok(())
    }
}
