//! Mapped windows of files, and the signal handler that survives a file shrinking under one.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Arc, Once, OnceLock};
use std::{mem, ptr};

use memmap2::{Mmap, MmapOptions};

/// Up to this size a window's pages are mapped in one call, which is cheaper than a fault for each few.
const POPULATE_LIMIT: usize = 4 << 20;
/// Every page size is a multiple of this.
const UNIT: usize = 4096;
const LEN_BITS: u32 = 28;

/// The live windows, in a form that a signal handler can read. With none free, callers read instead.
static WATCHES: [Watch; 4096] = [const {
    Watch {
        was_cut: AtomicPtr::new(ptr::null_mut()),
        pages: AtomicU64::new(0),
    }
}; _];
static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

struct Watch {
    /// Null while this entry is free.
    was_cut: AtomicPtr<AtomicBool>,
    /// Start and length in one word, so that the handler never sees halves of two windows.
    pages: AtomicU64,
}

pub(super) struct Window {
    mapping: Mmap,
    watch: &'static Watch,
    _was_cut: Arc<AtomicBool>,
}

impl Window {
    pub(super) fn map(
        file: &File,
        offset: u64,
        len: usize,
        was_cut: &Arc<AtomicBool>,
    ) -> Option<Self> {
        let mut options = MmapOptions::new();
        if len <= POPULATE_LIMIT {
            options.populate();
        }
        // SAFETY: the bytes change if another process writes the file. They are only ever copied and converted, never
        // trusted as lengths, and `check_unchanged` then stops the result from being committed.
        let mapping = unsafe { options.offset(offset).len(len).map(file) }.ok()?;
        let pages = pack(mapping.as_ptr() as usize, len)?;
        let flag = Arc::as_ptr(was_cut).cast_mut();
        let take = |watch: &&Watch| {
            watch
                .was_cut
                .compare_exchange(ptr::null_mut(), flag, AcqRel, Relaxed)
                .is_ok()
        };
        let watch = WATCHES.iter().find(take)?;
        watch.pages.store(pages, Release);
        Some(Self {
            mapping,
            watch,
            _was_cut: was_cut.clone(),
        })
    }
}

impl Deref for Window {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.watch.pages.store(0, Release);
        self.watch.was_cut.store(ptr::null_mut(), Release);
    }
}

fn pack(address: usize, len: usize) -> Option<u64> {
    let page = rustix::param::page_size();
    let start = address / page * page;
    let first = (start / UNIT) as u64;
    let count = (address + len - start).div_ceil(UNIT) as u64;
    (first >> (64 - LEN_BITS) == 0 && count >> LEN_BITS == 0).then_some(first << LEN_BITS | count)
}

fn unpack(pages: u64) -> Range<usize> {
    let start = (pages >> LEN_BITS) as usize * UNIT;
    start..start + (pages % (1 << LEN_BITS)) as usize * UNIT
}

/// Makes a mapped file that shrinks an error instead of a crash, by handling SIGBUS for the whole process.
///
/// The lost bytes then read as zeros, and [`Source::check_unchanged`](crate::Source::check_unchanged) fails.
/// Any other SIGBUS goes to the handler that was there before. Calling this again does nothing.
pub fn guard_mappings() {
    static INSTALL: Once = Once::new();
    // SAFETY: all zeros is a valid `sigaction`, both pointers are to locals, and the handler has the signature that
    // SA_SIGINFO asks for.
    INSTALL.call_once(|| unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) =
            (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut previous);
        PREVIOUS_HANDLER.get_or_init(|| previous);
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    });
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and it has an address if the kernel itself raised the signal.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr() as usize) };
    if address.is_some_and(replace_with_zeros) {
        return;
    }
    if let Some(previous) = PREVIOUS_HANDLER.get() {
        // SAFETY: both calls are safe in a handler. A fault happens again on return; a signal that was sent does not.
        unsafe {
            libc::sigaction(signal, previous, ptr::null_mut());
            if address.is_none() {
                libc::raise(signal);
            }
        }
    }
}

fn replace_with_zeros(address: usize) -> bool {
    let mut windows = WATCHES
        .iter()
        .map(|watch| (watch, unpack(watch.pages.load(Acquire))));
    let Some((watch, range)) = windows.find(|(_, range)| range.contains(&address)) else {
        return false;
    };
    // SAFETY: the faulting thread is borrowing this window, so its flag is alive and its addresses are its own.
    unsafe {
        (*watch.was_cut.load(Acquire)).store(true, Release);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        libc::mmap(
            range.start as *mut c_void,
            range.len(),
            libc::PROT_READ,
            flags,
            -1,
            0,
        ) != libc::MAP_FAILED
    }
}
