//! Opening a file: telling the containers apart, and parsing the pickle.

mod legacy;
mod records;
mod window;
mod zipped;

use std::fmt;
use std::sync::Arc;

use reslice_core::{Checksum, Error, Result, Span, Value};

use crate::storage::{Contents, Storages};
pub(crate) use records::Records;
use window::Window;

/// How many of a file's first bytes [`is_torch`] looks at.
pub const SNIFF_BYTES: usize = 262;

/// Whether a file that starts with `head` is meant as one of torch's. [`Archive::open`] may yet refuse it.
pub fn is_torch(head: &[u8]) -> bool {
    head.starts_with(zipped::MAGIC) || legacy::has_magic(head) || is_tar(head)
}

fn is_tar(head: &[u8]) -> bool {
    head.get(257..262) == Some(b"ustar")
}

/// The index of what `torch.save` wrote: a zip (stored or deflated), or the format from before torch 1.6.
#[derive(Clone)]
pub struct Archive {
    root: Value,
    records: Vec<Arc<Records>>,
    /// The checksums of deflated records, each with the offset of its record.
    deflated: Vec<(u64, Arc<Checksum>)>,
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Archive").field(&self.root).finish()
    }
}

impl Archive {
    /// Reads the pickle and the directory of `span`, which is a whole file or one archive within a file.
    ///
    /// That takes one read if it is small, and otherwise from two to a few. A storage's own header is read along
    /// with its first bytes. The pickle's checksum is checked here, and a storage's by the job that reads it.
    pub fn open(span: Span) -> Result<Self> {
        let window = Window::open(span.clone())?;
        let head = window.head();
        let problem = if head.starts_with(zipped::MAGIC) {
            return zipped::open(window);
        } else if legacy::has_magic(head) {
            return legacy::open(&window);
        } else if head.is_empty() {
            "it is empty"
        } else if head.starts_with(b"version https://git-lfs") {
            "it is a Git LFS pointer; fetch the file with `git lfs pull`"
        } else if is_tar(head) {
            "it is a tar archive; unpack it, or if torch 0.1 wrote it, load and save it with a later torch"
        } else if head.len() < 16 && matches!(head, [b'P' | 0x80, ..]) {
            "it is cut short"
        } else {
            "it is not a file that torch.save wrote"
        };
        Err(Error::damaged(span.name(), problem))
    }

    /// Reads a bare `data.pkl` whose one storage is `storage`, as ByteCheckpoint keeps a tensor.
    pub fn from_parts(pickle: &[u8], storage: Span) -> Result<Self> {
        let storages = Storages::new(storage.name(), false);
        storages.contents.get_or_init(|| Contents::Only(storage));
        Ok(Self::without_checksums(parse(pickle, storages)?))
    }

    fn without_checksums(root: Value) -> Self {
        Self {
            root,
            records: Vec::new(),
            deflated: Vec::new(),
        }
    }

    /// The object that was saved.
    pub fn root(&self) -> Value {
        self.root.clone()
    }

    /// The same, as the only thing that is left of the archive.
    pub fn into_root(self) -> Value {
        self.root
    }

    /// The CRC-32 of each record that has one. Legacy files have none, nor do those saved with checksums off.
    pub fn checksums(&self) -> Vec<Checksum> {
        let stored = self.records.iter().flat_map(|records| records.checksums());
        let mut all: Vec<_> = stored.collect();
        for (offset, checksum) in &self.deflated {
            all.push((*offset, Checksum::clone(checksum)));
        }
        all.sort_by_key(|(offset, _)| *offset);
        all.into_iter().map(|(_, checksum)| checksum).collect()
    }
}

fn parse(pickle: &[u8], storages: Storages) -> Result<Value> {
    let storages = Arc::new(storages);
    let parsed = reslice_pickle::parse_with_context(pickle, storages.clone());
    Ok(parsed
        .map_err(|error| Error::damaged(&storages.file, error))?
        .0)
}
