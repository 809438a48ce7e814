//! The checksums that files record, and which bytes of a source each one covers.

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

/// A range of a source whose bytes go into a checksum.
#[derive(Clone, Debug)]
pub struct Covered {
    /// The range.
    pub range: Range<u64>,
    /// The checksum.
    pub checksum: Arc<Checksum>,
    /// Where the range starts in the checksum's [span](Checksum::span).
    pub position: u64,
}

impl Covered {
    /// The parts of `range` of `source` that checksums cover, in order.
    pub fn within(source: &dyn Source, range: Range<u64>) -> impl Iterator<Item = Self> {
        let all = source.coverage();
        let first = all.partition_point(|covered| covered.range.end <= range.start);
        all[first..]
            .iter()
            .take_while(move |covered| covered.range.start < range.end)
            .map(move |covered| {
                let part = covered.range.start.max(range.start)..covered.range.end.min(range.end);
                let position = covered.position + (part.start - covered.range.start);
                Self {
                    range: part,
                    checksum: covered.checksum.clone(),
                    position,
                }
            })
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
            checksum,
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

    fn start(&self) -> Result<u64> {
        Ok(self.span.source().start()? + self.span.start())
    }

    fn location(&self) -> Option<Location> {
        self.span.source().location()
    }

    fn coverage(&self) -> &[Covered] {
        &self.coverage
    }
}
