//! Finds the pickles in a file, whether it is bare, torch's legacy format or a zip, and audits them.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use reslice_core::{Error, OutputFile, Result, Segment, Span};
use reslice_pickle::{Audit, MAX_PICKLE_BYTES};
use reslice_store::Codec;
use zip::{CompressionMethod, ZipArchive};

use crate::with_stream;

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The fixed part of a zip's local header, which the record's name follows.
const HEADER_BYTES: usize = 30;
/// torch's legacy format has this many pickles in a row, and then its storages.
const LEGACY_PICKLES: usize = 5;
/// How deep pickles may lie in each other's `bytes` values.
const MAX_NESTING: usize = 4;
/// The pickles of one file may inflate to the first many bytes, and to the second times the file's size more.
const INFLATED: (u64, u64) = (16 << 20, 50);
/// A file of such a name is unpickled even if it does not start as a binary pickle does.
const PICKLE_EXTENSIONS: [&str; 6] = [".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".metadata"];

/// The names in the pickles of `file`: those that [`describe`](crate::describe) made, and those that are carried unread.
pub fn audit_output(file: &OutputFile) -> Result<Audit> {
    let mut search = Search::new(file.byte_len());
    // Else a segment is a part of some other format, and may look like a pickle by chance.
    let holds_whole_files = file.segments.len() == 1 || file.path.ends_with(".distcp");
    for segment in &file.segments {
        match segment {
            Segment::Literal(bytes) if file.path.ends_with(".metadata") => {
                search.whole_pickle(bytes, 0)
            }
            Segment::Literal(bytes) => search.first_record(bytes),
            Segment::Copied(span) if holds_whole_files => search.file(&file.path, span, 0)?,
            Segment::Copied(span) if head(span)?.starts_with(ZIP_MAGIC) => search.zip(span, 0)?,
            _ => {}
        }
    }
    Ok(search.audit)
}

/// The names in the pickles of the file `name`, if it has any.
pub fn audit_file(name: &str, span: &Span) -> Result<Audit> {
    let mut search = Search::new(span.len());
    search.file(name, span, 0)?;
    Ok(search.audit)
}

/// The names in bytes that may or may not be a pickle or a torch file.
pub fn audit_bytes(bytes: &[u8]) -> Audit {
    let mut search = Search::new(bytes.len() as u64);
    search.nested(bytes, false, 0);
    search.audit
}

struct Search {
    audit: Audit,
    /// How many more bytes may be inflated.
    budget: u64,
}

impl Search {
    fn new(len: u64) -> Self {
        Self {
            audit: Audit::default(),
            budget: len.saturating_mul(INFLATED.1).saturating_add(INFLATED.0),
        }
    }

    fn file(&mut self, name: &str, span: &Span, depth: usize) -> Result<()> {
        let head = head(span)?;
        if head.starts_with(ZIP_MAGIC) {
            return self.zip(span, depth);
        }
        let is_named = PICKLE_EXTENSIONS
            .iter()
            .any(|extension| name.ends_with(extension));
        let is_pickle = is_named || (is_binary_pickle(&head) && !name.ends_with(".safetensors"));
        // Trainer's `training_args.bin` is unpickled, but other files of that extension are raw numbers.
        if is_pickle || name.ends_with(".bin") || name.ends_with(".distcp") {
            self.pickles_in_a_row(span, is_pickle, depth)?;
        }
        Ok(())
    }

    /// Nothing says how long a pickle is. Most are short, and the others are streamed.
    fn pickles_in_a_row(&mut self, span: &Span, is_pickle: bool, depth: usize) -> Result<()> {
        let mut start = 0;
        for _ in 0..LEGACY_PICKLES {
            let left = span.len() - start;
            let len = left.min(64 << 10);
            let end = match self.pickle(&span.slice(start, len)?.read_all()?, depth) {
                Err(error) if error.is_truncated() && len < left && is_pickle => {
                    with_stream(&span.slice(start, left)?, |stream| {
                        self.with_nested(depth, |audit, nested| audit.add_stream(stream, nested))
                    })?
                }
                end => end,
            };
            match end {
                Ok(used) => start += used as u64,
                Err(error) => {
                    if is_pickle && !error.stops_python() {
                        self.unchecked(error);
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    fn pickle(&mut self, bytes: &[u8], depth: usize) -> Result<usize, reslice_pickle::Error> {
        self.with_nested(depth, |audit, nested| audit.add(bytes, nested))
    }

    /// Lets `add` audit a pickle, and searches the `bytes` values in that.
    fn with_nested<T>(
        &mut self,
        depth: usize,
        add: impl FnOnce(&mut Audit, &mut dyn FnMut(&[u8], bool)) -> T,
    ) -> T {
        let mut inner = Search {
            audit: Audit::default(),
            budget: self.budget,
        };
        let end = add(&mut self.audit, &mut |bytes, is_loaded| {
            inner.nested(bytes, is_loaded, depth + 1)
        });
        self.audit.merge(inner.audit);
        self.budget = inner.budget;
        end
    }

    /// A pickle whose end is known.
    fn whole_pickle(&mut self, bytes: &[u8], depth: usize) {
        if let Err(error) = self.pickle(bytes, depth)
            && !error.stops_python()
        {
            self.unchecked(error);
        }
    }

    /// Data loaders keep their state as pickled bytes, and Megatron as a torch file in a `BytesIO`.
    fn nested(&mut self, bytes: &[u8], is_loaded: bool, depth: usize) {
        if !(is_loaded || is_binary_pickle(bytes) || bytes.starts_with(ZIP_MAGIC)) {
            return;
        }
        if depth > MAX_NESTING {
            return self.unchecked(format_args!("it lies in more than {MAX_NESTING} others"));
        }
        if !is_loaded && is_binary_pickle(bytes) {
            // It may be numbers that start as a pickle does, so a fault says nothing.
            let mut rest = bytes;
            for _ in 0..LEGACY_PICKLES {
                let Ok(used) = self.pickle(rest, depth) else {
                    break;
                };
                rest = &rest[used..];
            }
        } else if let Err(error) = self.file(".pt", &Span::memory("a value", bytes.to_vec()), depth)
        {
            self.unchecked(error);
        }
    }

    fn zip(&mut self, span: &Span, depth: usize) -> Result<()> {
        let mut reader = Seeker {
            span,
            at: 0,
            failure: None,
        };
        let directory = ZipArchive::new(BufReader::new(&mut reader)).map(|zip| zip.metadata());
        if let Some(failure) = reader.failure {
            return Err(failure);
        }
        let Ok(directory) = directory else {
            // Only the start of a zip: ZeRO's ranks share that of their model files.
            let len = first_pickle(&head(span)?).map_or(0, |range| range.end as u64);
            self.first_record(&span.slice(0, len.min(span.len()))?.read_all()?);
            return Ok(());
        };
        if directory.has_duplicate_names() {
            self.unchecked("its zip has two records of one name");
        }
        for entry in (0..directory.len()).filter_map(|index| directory.entry(index).ok()) {
            // torch finds records whatever their case.
            let name = String::from_utf8_lossy(entry.name_raw()).to_lowercase();
            if name.ends_with("/constants.pkl") {
                self.audit.code.insert("a TorchScript program".into());
            }
            if !name.ends_with(".pkl") {
                continue;
            }
            let header = span
                .slice(entry.header_start(), HEADER_BYTES as u64)?
                .read_all()?;
            let stored = span.slice(
                entry.header_start() + data_offset(&header) as u64,
                entry.compressed_size(),
            )?;
            let Some(budget) = self.budget.checked_sub(entry.size().max(stored.len())) else {
                self.unchecked("it inflates to far more than the file's size");
                break;
            };
            self.budget = budget;
            match entry.compression() {
                _ if entry.size() > MAX_PICKLE_BYTES as u64 => {
                    self.unchecked(reslice_pickle::Error::TooLarge)
                }
                CompressionMethod::STORE => self.whole_pickle(&stored.read_all()?, depth),
                CompressionMethod::DEFLATE => {
                    self.whole_pickle(
                        &stored.decoded(Codec::Deflate, entry.size()).read_all()?,
                        depth,
                    );
                }
                _ => self.unchecked("it is compressed by another method than deflate"),
            }
        }
        Ok(())
    }

    /// A zip that we describe starts a segment, and has its pickle first.
    fn first_record(&mut self, bytes: &[u8]) {
        if let Some(pickle) = first_pickle(bytes).and_then(|range| bytes.get(range)) {
            self.whole_pickle(pickle, 0);
        }
    }

    fn unchecked(&mut self, why: impl std::fmt::Display) {
        self.audit
            .code
            .insert(format!("something that cannot be checked ({why})"));
    }
}

/// Where the bytes of the record that `zip` starts with lie, if that is a pickle.
fn first_pickle(zip: &[u8]) -> Option<std::ops::Range<usize>> {
    let header = zip
        .get(..HEADER_BYTES)
        .filter(|header| header.starts_with(ZIP_MAGIC))?;
    let name = zip.get(HEADER_BYTES..HEADER_BYTES + number(&header[26..28]))?;
    let start = data_offset(header);
    name.ends_with(b".pkl")
        .then(|| start..start + number(&header[18..22]))
}

/// How far behind the start of a local header its record's bytes are: past the name and the extra field.
fn data_offset(header: &[u8]) -> usize {
    HEADER_BYTES + number(&header[26..28]) + number(&header[28..30])
}

fn number(little_endian: &[u8]) -> usize {
    little_endian
        .iter()
        .rev()
        .fold(0, |number, byte| number << 8 | usize::from(*byte))
}

fn is_binary_pickle(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

fn head(span: &Span) -> Result<Vec<u8>> {
    Ok(span.slice(0, span.len().min(256))?.read_all()?)
}

/// A span as the zip library reads it. That would report a failure of the store as a damaged zip.
struct Seeker<'a> {
    span: &'a Span,
    at: u64,
    failure: Option<Error>,
}

impl Read for Seeker<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self
            .span
            .len()
            .saturating_sub(self.at)
            .min(buffer.len() as u64) as usize;
        if count > 0
            && let Err(error) = self.span.read_at(self.at, &mut buffer[..count])
        {
            self.failure = Some(error.into());
            return Err(io::ErrorKind::Other.into());
        }
        self.at += count as u64;
        Ok(count)
    }
}

impl Seek for Seeker<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(by) => self.span.len().checked_add_signed(by),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
