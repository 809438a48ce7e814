//! The memory of an upload's part, taken from one budget for all uploads of the process.

use std::io;
use std::sync::{Condvar, Mutex, PoisonError};

use bytes::Bytes;
use memmap2::MmapMut;

use crate::budget;
use crate::remote::lock;

static USAGE: Mutex<Usage> = Mutex::new(Usage {
    bytes: 0,
    parts_being_sent: 0,
});
static FREED: Condvar = Condvar::new();

struct Usage {
    bytes: u64,
    parts_being_sent: usize,
}

pub(super) struct Part {
    /// Mapped, so that it goes back to the system when it has been sent.
    memory: MmapMut,
    is_being_sent: bool,
}

impl Part {
    /// Waits until the budget has room. It waits only for parts that are being sent, since one that is being filled
    /// may be waiting for this one.
    pub(super) fn new(len: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(len)?;
        let must_wait = |usage: &mut Usage| {
            usage.bytes + len as u64 > budget::PARTS && usage.parts_being_sent > 0
        };
        let usage = FREED.wait_while(lock(&USAGE), must_wait);
        usage.unwrap_or_else(PoisonError::into_inner).bytes += len as u64;
        Ok(Self {
            memory,
            is_being_sent: false,
        })
    }

    pub(super) fn room(&mut self) -> &mut [u8] {
        &mut self.memory
    }

    /// The body of a request. Its memory counts until the client drops it.
    pub(super) fn into_body(mut self) -> Bytes {
        lock(&USAGE).parts_being_sent += 1;
        self.is_being_sent = true;
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.memory
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let mut usage = lock(&USAGE);
        usage.bytes -= self.memory.len() as u64;
        usage.parts_being_sent -= usize::from(self.is_being_sent);
        FREED.notify_all();
    }
}
