//! Where the executor puts bytes.

use crate::Result;

/// Makes the files of one output.
pub trait Destination: Sync {
    /// Begins a file of exactly `len` bytes. `path` is relative to the output, and empty if the output is one file.
    fn create(&self, path: &str, len: u64) -> Result<Box<dyn Sink>>;
    /// Whether each file must get its bytes from first to last, each of them once.
    fn in_order(&self) -> bool;
    /// How many files may be unfinished at a time.
    fn files_at_once(&self) -> usize;
}

/// A file being written. Dropping it unfinished abandons it.
pub trait Sink: Send + Sync {
    /// Writes `bytes` at `offset`. Many threads call this at once, unless [`Destination::in_order`] holds.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()>;
    /// Called once, after the last write.
    fn finish(&self) -> Result<()>;
}
