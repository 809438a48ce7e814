//! Keeps the open sources within a share of the process's limit, by closing those not read lately.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::system;

/// The slots that hold a file, oldest first. Only opening a file takes this lock.
static OPEN: Mutex<VecDeque<Weak<Slot>>> = Mutex::new(VecDeque::new());

/// One source's descriptor, which may be taken away between reads.
#[derive(Default)]
pub(super) struct Slot {
    file: Mutex<Option<Arc<File>>>,
    was_used: AtomicBool,
}

impl Slot {
    pub(super) fn get(&self) -> Option<Arc<File>> {
        self.was_used.store(true, Ordering::Relaxed);
        self.lock().clone()
    }

    pub(super) fn fill(self: &Arc<Self>, file: File) -> Arc<File> {
        let file = Arc::new(file);
        if self.lock().replace(file.clone()).is_none() {
            let closing = admit(self);
            // A close can wait for the network, so it comes after the lock is released.
            drop(closing);
        }
        file
    }

    fn lock(&self) -> MutexGuard<'_, Option<Arc<File>>> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Adds `slot`, and returns the files that make room for it. One that was read lately gets a second chance.
fn admit(slot: &Arc<Slot>) -> Vec<Arc<File>> {
    let capacity = system::descriptor_share();
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut closing = Vec::new();
    let mut chances = open.len();
    while open.len() >= capacity {
        let Some(oldest) = open.pop_front().and_then(|oldest| oldest.upgrade()) else {
            continue;
        };
        if chances > 0 && oldest.was_used.swap(false, Ordering::Relaxed) {
            chances -= 1;
            open.push_back(Arc::downgrade(&oldest));
        } else {
            closing.extend(oldest.lock().take());
        }
    }
    open.push_back(Arc::downgrade(slot));
    closing
}
