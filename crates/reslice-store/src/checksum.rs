//! The checksums that files record, and which bytes of a source each one covers.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::{Lent, Location, Result, Source, Span};

/// A CRC-32 that a file records for some of its bytes.
#[derive(Clone, Debug)]
pub struct Checksum {
    /// What it covers, for the error: `record archive/data/0`.
    pub subject: String,
    /// The bytes; see [`Span::chain`] if they lie apart. Its name is the file's.
    pub span: Span,
    /// How many of those bytes lie in the file. A format may sum others along with them.
    pub stored_len: u64,
    /// The recorded value.
    pub crc32: u32,
}

impl Checksum {
    /// A checksum of bytes that all lie in the file.
    pub fn new(subject: impl Into<String>, span: Span, crc32: u32) -> Self {
        Self {
            subject: subject.into(),
            stored_len: span.len(),
            span,
            crc32,
        }
    }

    /// What to tell the user if the bytes sum to `actual`, unless that is the recorded value.
    pub fn mismatch(&self, actual: u32) -> Option<String> {
        let Self { subject, crc32, .. } = self;
        (actual != *crc32).then(|| {
            format!("the CRC-32 of {subject} is {actual:08x}, but {crc32:08x} is recorded")
        })
    }
}

/// Checksums in a compact form. A file may have one for each of a hundred thousand records.
pub trait ChecksumList: Send + Sync {
    /// The checksum at `index`, spelled out.
    fn get(&self, index: usize) -> Checksum;
    /// Its numbers alone, which cost less.
    fn numbers(&self, index: usize) -> ChecksumNumbers;
}

/// What a [`Checksum`] says, without its subject and its bytes.
#[derive(Clone, Copy, Debug)]
pub struct ChecksumNumbers {
    /// How many bytes it covers.
    pub len: u64,
    /// How many of those lie in the file.
    pub stored_len: u64,
    /// The recorded value.
    pub crc32: u32,
}

/// A list of one.
impl ChecksumList for Checksum {
    fn get(&self, _: usize) -> Checksum {
        self.clone()
    }

    fn numbers(&self, _: usize) -> ChecksumNumbers {
        ChecksumNumbers {
            len: self.span.len(),
            stored_len: self.stored_len,
            crc32: self.crc32,
        }
    }
}

/// One checksum of a list. Cheap to clone.
#[derive(Clone)]
pub struct ChecksumRef {
    list: Arc<dyn ChecksumList>,
    index: usize,
}

/// Equal for references to one checksum, while one of them lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChecksumId(usize, usize);

impl ChecksumRef {
    /// The checksum at `index`, which `list` must have.
    pub fn new(list: Arc<dyn ChecksumList>, index: usize) -> Self {
        Self { list, index }
    }

    /// The checksum, spelled out.
    pub fn get(&self) -> Checksum {
        self.list.get(self.index)
    }

    /// Its numbers alone.
    pub fn numbers(&self) -> ChecksumNumbers {
        self.list.numbers(self.index)
    }

    /// What tells it from other checksums.
    pub fn id(&self) -> ChecksumId {
        ChecksumId(Arc::as_ptr(&self.list).addr(), self.index)
    }
}

impl From<Arc<Checksum>> for ChecksumRef {
    fn from(checksum: Arc<Checksum>) -> Self {
        Self::new(checksum, 0)
    }
}

impl fmt::Debug for ChecksumRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// A range of a source whose bytes go into a checksum.
#[derive(Clone, Debug)]
pub struct Covered {
    /// The range.
    pub range: Range<u64>,
    /// The checksum.
    pub checksum: ChecksumRef,
    /// Where the range starts in the checksum's [span](Checksum::span).
    pub position: u64,
}

impl Covered {
    /// The parts of `range` of `source` that checksums cover, in order.
    pub fn within(source: &dyn Source, mut range: Range<u64>) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            let covered = source.first_covered(range.clone())?;
            let part = covered.range.start.max(range.start)..covered.range.end.min(range.end);
            range.start = part.end;
            Some(Self {
                position: covered.position + (part.start - covered.range.start),
                range: part,
                checksum: covered.checksum,
            })
        })
    }

    /// The first of `all`, which are in order and apart, that has bytes of `range`.
    pub(crate) fn first_of(all: &[Self], range: Range<u64>) -> Option<Self> {
        let first = all.partition_point(|covered| covered.range.end <= range.start);
        let found = all.get(first)?;
        (found.range.start < range.end).then(|| found.clone())
    }
}

impl Span {
    /// The same bytes, in a source that tells its readers of these checksums. The ranges must lie apart.
    pub fn with_coverage(&self, mut coverage: Vec<Covered>) -> Self {
        coverage.retain(|covered| !covered.range.is_empty());
        coverage.sort_unstable_by_key(|covered| covered.range.start);
        Self::new(Arc::new(WithCoverage {
            span: self.clone(),
            coverage: coverage.into(),
        }))
    }

    /// The same bytes, in a source that tells its readers that they start with those of `checksum`.
    pub fn with_checksum(&self, checksum: Arc<Checksum>) -> Self {
        self.with_coverage(vec![Covered {
            range: 0..checksum.span.len(),
            checksum: checksum.into(),
            position: 0,
        }])
    }
}

struct WithCoverage {
    span: Span,
    coverage: Box<[Covered]>,
}

impl Source for WithCoverage {
    fn name(&self) -> &str {
        self.span.name()
    }

    fn size(&self) -> u64 {
        self.span.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.span.read_at(offset, buffer)
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        let start = self.span.slice(offset, len as u64).ok()?.start();
        self.span.source().lend(start, len)
    }

    fn check_unchanged(&self) -> Result<()> {
        self.span.source().check_unchanged()
    }

    fn is_remote(&self) -> bool {
        self.span.source().is_remote()
    }

    fn whole(&self) -> Option<&Arc<dyn Source>> {
        let source = self.span.source();
        Some(source.whole().unwrap_or(source))
    }

    fn offset_in_whole(&self, offset: u64) -> Result<u64> {
        self.span
            .source()
            .offset_in_whole(self.span.start() + offset)
    }

    fn location(&self) -> Option<Location> {
        self.span.source().location()
    }

    fn first_covered(&self, range: Range<u64>) -> Option<Covered> {
        Covered::first_of(&self.coverage, range)
    }
}
