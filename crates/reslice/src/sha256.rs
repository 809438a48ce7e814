//! The SHA-256 of whole files, for manifests that list them.

use std::sync::{Arc, Mutex, PoisonError};

use reslice_core::{Location, OutputFile, Result, Segment};
use reslice_store::{Destination, Sink};
use sha2::{Digest, Sha256};

use crate::job::Job;

impl Job<'_> {
    /// Fills the [slots](OutputFile::sha256_slots) of `files`. A file that is not among them is read from `target`.
    pub(crate) fn fill_sha256_slots(
        &self,
        files: &mut [OutputFile],
        target: &Location,
    ) -> Result<()> {
        for index in 0..files.len() {
            for (segment, path) in std::mem::take(&mut files[index].sha256_slots) {
                let digest = match files.iter().find(|file| file.path == path) {
                    Some(file) => self.sha256(file.clone())?,
                    None => self.sha256_of_stored(&target.inside(&path)?)?,
                };
                files[index].segments[segment] = Segment::Literal(digest.into_bytes());
            }
        }
        Ok(())
    }

    /// In hexadecimal.
    pub(crate) fn sha256_of_stored(&self, file: &Location) -> Result<String> {
        self.sha256(OutputFile::new(
            file.name(),
            vec![Segment::Copied(file.open()?)],
        ))
    }

    /// Has the executor make the file's bytes, and keeps only their digest.
    fn sha256(&self, file: OutputFile) -> Result<String> {
        let hashing = Hashing::default();
        self.executor.write(&self.plan(vec![file])?, &hashing)?;
        let hasher = hashing
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        Ok(hasher
            .finalize()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect())
    }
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
