//! What a writer returns: a description of files, for the executor to make.

use std::ops::Range;
use std::sync::Arc;

use crate::{Rank, Result, Slice, Span, Tensor};

/// The files of one result.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// The files. If the result is a single file, there is one, and its path is empty.
    pub files: Vec<OutputFile>,
}

impl Output {
    /// A result that is one file.
    pub fn single(segments: Vec<Segment>) -> Self {
        Self {
            files: vec![OutputFile::new("", segments)],
        }
    }

    /// The command-line words that a job needs to load the result.
    pub fn job_flags(&self) -> Vec<String> {
        self.files
            .iter()
            .flat_map(|file| file.job_flags.clone())
            .collect()
    }

    /// Whether the result is one file, and not a folder.
    pub fn is_single_file(&self) -> bool {
        matches!(self.files.as_slice(), [only] if only.path.is_empty())
    }
}

/// One file to write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputFile {
    /// Its path relative to the result's folder, with `/` between the parts.
    pub path: String,
    /// Its content, in order.
    pub segments: Vec<Segment>,
    /// The destination rank that it belongs to, if one: a job for one rank picks by this.
    pub rank: Option<Rank>,
    /// Whether it tells readers that the result is complete, and so must be written last.
    pub is_marker: bool,
    /// Literal segments, by index, that stand for the SHA-256 in hexadecimal of another file of the result, by path.
    /// The caller fills them in before it plans.
    pub sha256_slots: Vec<(usize, String)>,
    /// The command-line words that a job needs to load the result through this file, such as a tracker.
    pub job_flags: Vec<String>,
}

impl OutputFile {
    /// A file that is no marker and belongs to no rank.
    pub fn new(path: impl Into<String>, segments: Vec<Segment>) -> Self {
        Self {
            path: path.into(),
            segments,
            rank: None,
            is_marker: false,
            sha256_slots: Vec::new(),
            job_flags: Vec::new(),
        }
    }

    /// A file of these very bytes.
    pub fn literal(path: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self::new(path, vec![Segment::Literal(bytes.into())])
    }

    /// The same file, as one of `rank`'s.
    pub fn of_rank(self, rank: Rank) -> Self {
        Self {
            rank: Some(rank),
            ..self
        }
    }

    /// The same file, as a marker.
    pub fn marker(self) -> Self {
        Self {
            is_marker: true,
            ..self
        }
    }

    /// Its size in bytes.
    pub fn byte_len(&self) -> u64 {
        self.segments
            .iter()
            .map(Segment::byte_len)
            .fold(0, u64::saturating_add)
    }

    /// Adds segments that were described as a file of their own, such as one zip among many.
    pub fn append(&mut self, segments: Vec<Segment>) {
        let first = self.segments.len();
        self.segments
            .extend(segments.into_iter().map(|segment| match segment {
                Segment::Crc32 { of, encoding } => Segment::Crc32 {
                    of: first + of.start..first + of.end,
                    encoding,
                },
                other => other,
            }));
    }
}

/// A run of an output file's bytes.
#[derive(Clone, Debug)]
pub enum Segment {
    /// Headers and padding.
    Literal(Vec<u8>),
    /// Bytes as they are elsewhere: a side file, or a storage that is carried over.
    Copied(Span),
    /// A tensor's elements, dense and row-major.
    Tensor {
        /// What errors call it. May be empty.
        name: Arc<str>,
        /// The elements.
        tensor: Tensor,
    },
    /// The same for a box of a tensor, in less memory. [`Slices`](crate::Slices) makes these.
    Slice(Slice),
    /// The CRC-32 of earlier segments of the file, none of them a checksum itself.
    Crc32 {
        /// Their indices.
        of: Range<usize>,
        /// How it is written.
        encoding: CrcEncoding,
    },
}

impl Segment {
    /// A tensor's elements, which errors call `name`.
    pub fn tensor(name: impl AsRef<str>, tensor: Tensor) -> Self {
        Self::Tensor {
            name: name.as_ref().into(),
            tensor,
        }
    }

    /// What errors call it, if it holds a tensor's elements.
    pub fn name(&self) -> Option<&Arc<str>> {
        match self {
            Self::Tensor { name, .. } => Some(name),
            Self::Slice(slice) => Some(slice.name()),
            Self::Literal(_) | Self::Copied(_) | Self::Crc32 { .. } => None,
        }
    }

    /// The tensor whose elements it holds, if it holds any.
    pub fn elements(&self) -> Result<Option<Tensor>> {
        match self {
            Self::Tensor { tensor, .. } => Ok(Some(tensor.clone())),
            Self::Slice(slice) => slice.tensor().map(Some),
            Self::Literal(_) | Self::Copied(_) | Self::Crc32 { .. } => Ok(None),
        }
    }

    /// Its size in bytes.
    pub fn byte_len(&self) -> u64 {
        match self {
            Self::Literal(bytes) => bytes.len() as u64,
            Self::Copied(span) => span.len(),
            Self::Tensor { tensor, .. } => tensor.byte_len(),
            Self::Slice(slice) => slice.byte_len(),
            Self::Crc32 { .. } => 4,
        }
    }
}

/// How a CRC-32 is written in its four bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrcEncoding {
    /// As in a zip.
    LittleEndian,
    /// As at the end of MindSpore's trailer.
    BigEndian,
}
