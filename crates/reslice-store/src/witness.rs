//! Remembers that a store failed, even where the caller took the failure for an absent file.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{Error, Lent, Location, Result, Source};

/// Shared by a location and all that come from it.
#[derive(Clone, Default)]
pub(crate) struct Witness(Arc<Mutex<Option<Error>>>);

impl Witness {
    pub(crate) fn see<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error) = &result
            && error.is_outage()
        {
            self.0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get_or_insert_with(|| error.clone());
        }
        result
    }

    pub(crate) fn take(&self) -> Option<Error> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    pub(crate) fn watch(&self, source: Arc<dyn Source>) -> Arc<dyn Source> {
        Arc::new(Watched {
            source,
            witness: self.clone(),
        })
    }
}

struct Watched {
    source: Arc<dyn Source>,
    witness: Witness,
}

impl Source for Watched {
    fn name(&self) -> &str {
        self.source.name()
    }

    fn size(&self) -> u64 {
        self.source.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.witness.see(self.source.read_at(offset, buffer))
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        self.source.lend(offset, len)
    }

    fn check_unchanged(&self) -> Result<()> {
        self.witness.see(self.source.check_unchanged())
    }

    fn is_remote(&self) -> bool {
        self.source.is_remote()
    }

    fn location(&self) -> Option<Location> {
        self.source.location()
    }
}
