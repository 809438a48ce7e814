//! Unlinked temporary files that hold decoded bytes end to end. There are as many as decodes ever ran at once.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::process;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

const CHUNK: u64 = 64 << 10;
/// A packed byte pays for this many on disk, a little more than deflate can reach. Zeros take no disk, and are free.
const RATIO: u64 = 1100;
/// What all ranges together may take beyond [`RATIO`], since zstd packs a constant tensor far more tightly.
const ALLOWANCE: u64 = 256 << 20;
/// Decoding stops before it leaves the temporary folder's disk with less than this.
const RESERVE: u64 = 16 << 20;

/// The files that nobody is appending to, each with its length. A file closes with its last range.
static IDLE: Mutex<Vec<(Weak<File>, u64)>> = Mutex::new(Vec::new());
/// A forked child shares the files with its parent, so it appends to none of them.
static LAST_WRITER: AtomicU32 = AtomicU32::new(0);
static ALLOWANCE_USED: AtomicU64 = AtomicU64::new(0);

/// A range of a spill file.
pub(crate) struct Spilled {
    file: Arc<File>,
    start: u64,
    len: u64,
    allowance_used: u64,
}

impl Spilled {
    /// Stores all of `decoded`, which comes from `packed_len` bytes.
    pub(crate) fn write(decoded: impl Read, packed_len: u64) -> io::Result<Self> {
        let (file, start) = take_file().map_err(in_temporary_folder)?;
        let mut spilled = Self {
            file,
            start,
            len: 0,
            allowance_used: 0,
        };
        let result = spilled.append(decoded, packed_len.saturating_mul(RATIO));
        let idle = (Arc::downgrade(&spilled.file), start + spilled.len);
        IDLE.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(idle);
        result.map(|()| spilled)
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, self.start + offset)
    }

    fn append(&mut self, mut decoded: impl Read, mut paid_for: u64) -> io::Result<()> {
        let mut chunk = Vec::with_capacity(CHUNK as usize);
        while decoded.by_ref().take(CHUNK).read_to_end(&mut chunk)? > 0 {
            let offset = self.start + self.len;
            let len = chunk.len() as u64;
            self.len += len;
            if chunk.iter().any(|&byte| byte != 0) {
                self.take_room(len.saturating_sub(paid_for))?;
                paid_for = paid_for.saturating_sub(len);
                self.file
                    .write_all_at(&chunk, offset)
                    .map_err(in_temporary_folder)?;
            }
            chunk.clear();
        }
        self.file
            .set_len(self.start + self.len)
            .map_err(in_temporary_folder)
    }

    fn take_room(&mut self, unpaid: u64) -> io::Result<()> {
        self.allowance_used += unpaid;
        if unpaid > 0 && ALLOWANCE_USED.fetch_add(unpaid, Ordering::Relaxed) + unpaid > ALLOWANCE {
            return Err(io::Error::other(format!(
                "it grows over {RATIO} times, by more than {ALLOWANCE} bytes"
            )));
        }
        let disk = rustix::fs::fstatvfs(&*self.file);
        if disk.is_ok_and(|disk| {
            disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < RESERVE
        }) {
            return Err(in_temporary_folder(io::ErrorKind::StorageFull.into()));
        }
        Ok(())
    }
}

impl Drop for Spilled {
    fn drop(&mut self) {
        ALLOWANCE_USED.fetch_sub(self.allowance_used, Ordering::Relaxed);
    }
}

fn take_file() -> io::Result<(Arc<File>, u64)> {
    let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
    if LAST_WRITER.swap(process::id(), Ordering::Relaxed) != process::id() {
        idle.clear();
    }
    let open =
        std::iter::from_fn(|| idle.pop()).find_map(|(file, len)| Some((file.upgrade()?, len)));
    open.map_or_else(|| Ok((Arc::new(tempfile::tempfile()?), 0)), Ok)
}

fn in_temporary_folder(cause: io::Error) -> io::Error {
    io::Error::other(format!(
        "{cause} in {}; set TMPDIR to a folder with room",
        std::env::temp_dir().display()
    ))
}
