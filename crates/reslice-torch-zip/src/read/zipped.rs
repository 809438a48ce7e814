//! The zip container, torch's default since 1.6.

use std::sync::Arc;

use foldhash::HashMap;
use reslice_core::{Checksum, Error, Result, Span};
use reslice_pickle::MAX_PICKLE_BYTES;
use reslice_store::Codec;
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::records::{Header, Record, Records};
use super::window::Window;
use super::{Archive, parse};
use crate::storage::{Contents, Storages};

pub(super) const MAGIC: &[u8] = b"PK\x03\x04";
const END_MAGIC: &[u8] = b"PK\x05\x06";
/// What the names of storages start with, within the top folder.
const STORAGES: &str = "data/";
const END_BYTES: u64 = 22;
/// Deflate cannot shrink anything further than this.
const MAX_DEFLATE_RATIO: u64 = 1032;
/// A deflated pickle may inflate to the first many bytes, and to the second times its stored size more.
const INFLATED_PICKLE: (u64, u64) = (16 << 20, 50);

struct Entry {
    name: String,
    offset: u64,
    stored_len: u64,
    len: u64,
    is_deflated: bool,
    crc32: u32,
}

impl Entry {
    /// With `compute_crc32=False`, torch records 0.
    fn checksum(&self, contents: &Span) -> Option<Checksum> {
        (self.crc32 != 0).then(|| {
            Checksum::new(
                format!("record {}", self.name),
                contents.clone(),
                self.crc32,
            )
        })
    }
}

pub(super) fn open(mut window: Window) -> Result<Archive> {
    let (entries, directory_start) = directory(&mut window)?;
    let file = window.span.name();
    let top = entries.iter().find_map(|entry| {
        entry
            .name
            .strip_suffix("data.pkl")
            .filter(|top| is_top_folder(top))
    });
    let top = top.ok_or_else(|| {
        Error::damaged(
            file,
            "it is a zip, but has no data.pkl as torch.save writes",
        )
    })?;

    // Tensors keep the first list alive, so it has nothing else.
    let mut storages = List::new(&window, directory_start, &format!("{top}{STORAGES}"))?;
    let mut others = List::new(&window, directory_start, top)?;
    let mut pickle = Vec::new();
    let mut big_endian = false;
    for entry in &entries {
        let Some(name) = entry.name.strip_prefix(top) else {
            continue;
        };
        if let Some(key) = name.strip_prefix(STORAGES) {
            storages.push(&window, entry, key)?;
            continue;
        }
        let index = others.push(&window, entry, name)?;
        let read = |limit| read(&window, entry, &others.records, index, limit);
        match name {
            "constants.pkl" => {
                let advice = "save the module's state_dict() with torch.save";
                return Err(Error::unsupported(format!(
                    "{file} is a TorchScript program, not a checkpoint; {advice}"
                )));
            }
            "data.pkl" => {
                let limit = entry
                    .stored_len
                    .saturating_mul(INFLATED_PICKLE.1)
                    .saturating_add(INFLATED_PICKLE.0);
                pickle = read(limit.min(MAX_PICKLE_BYTES as u64))?;
            }
            "byteorder" => match read(16)?.trim_ascii() {
                order @ (b"little" | b"big") => big_endian = order == b"big",
                _ => {
                    return Err(Error::damaged(
                        file,
                        "its byte order is neither little nor big",
                    ));
                }
            },
            _ => {}
        }
    }

    let mut deflated = Vec::new();
    let (others, _) = others.finish(&mut deflated)?;
    let (records, inflated) = storages.finish(&mut deflated)?;
    let storages = Storages::new(file, big_endian);
    let contents = Contents::by_key(records.clone(), inflated);
    storages.contents.get_or_init(|| contents);
    // The directory makes room for the pickle's graph.
    drop((entries, window));
    Ok(Archive {
        root: parse(&pickle, storages)?,
        records: vec![records, others],
        deflated,
    })
}

/// Some of a zip's records, while they are listed.
struct List<'a> {
    records: Records,
    /// Those that are deflated, with their indices.
    deflated: Vec<(usize, &'a Entry)>,
}

impl<'a> List<'a> {
    fn new(window: &Window, directory_start: u64, prefix: &str) -> Result<Self> {
        Ok(Self {
            records: Records::new(window, directory_start, prefix)?,
            deflated: Vec::new(),
        })
    }

    fn push(&mut self, window: &Window, entry: &'a Entry, key: &str) -> Result<usize> {
        let record = Record {
            key,
            header: Header::Zip,
            offset: entry.offset,
            len: entry.stored_len,
            // The checksum of a deflated record is not one of the bytes in the file.
            crc32: if entry.is_deflated { 0 } else { entry.crc32 },
        };
        let index = self.records.push(window, record).map_err(|_| {
            Error::damaged(
                window.span.name(),
                format!("the record {} is not where the directory says", entry.name),
            )
        })?;
        if entry.is_deflated {
            self.deflated.push((index, entry));
        }
        Ok(index)
    }

    /// The records, and what the deflated ones inflate to. Their checksums are added to `checksums`.
    fn finish(
        self,
        checksums: &mut Vec<(u64, Arc<Checksum>)>,
    ) -> Result<(Arc<Records>, HashMap<usize, Span>)> {
        let records = self.records.finish();
        let mut inflated = HashMap::default();
        for (index, entry) in self.deflated {
            let mut bytes = records.bytes(index)?.decoded(Codec::Deflate, entry.len);
            if let Some(checksum) = entry.checksum(&bytes).map(Arc::new) {
                bytes = bytes.with_checksum(checksum.clone());
                checksums.push((entry.offset, checksum));
            }
            inflated.insert(index, bytes);
        }
        Ok((records, inflated))
    }
}

fn is_top_folder(prefix: &str) -> bool {
    prefix
        .strip_suffix('/')
        .is_some_and(|name| !name.contains('/'))
}

/// The files that the central directory lists, and where it starts.
fn directory(window: &mut Window) -> Result<(Vec<Entry>, u64)> {
    let file = window.span.name().to_owned();
    // The library would search all of a file that is cut short, and might find a zip within some tensor.
    if !has_end_record(window, 0)? && !has_end_record(window, u16::MAX.into())? {
        return Err(Error::damaged(
            file,
            "it is cut short: the zip directory at its end is missing",
        ));
    }
    let damaged = |reason: String| Error::damaged(&file, reason);
    let unreadable = |error| damaged(format!("its zip directory is damaged: {error}"));
    let config = Config {
        archive_offset: ArchiveOffset::Known(0),
    };
    let zip = ZipArchive::with_config(config, &mut *window)
        .map(|zip| (zip.metadata(), zip.central_directory_start()));
    let (zip, start) =
        zip.map_err(|error| window.failure.take().unwrap_or_else(|| unreadable(error)))?;
    if zip.has_duplicate_names() {
        return Err(damaged("it has two records of one name".into()));
    }
    let mut entries = Vec::with_capacity(zip.len());
    for index in 0..zip.len() {
        let entry = zip.entry(index).map_err(unreadable)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let is_deflated = entry.compression() == CompressionMethod::DEFLATE;
        if entry.encrypted() || !(is_deflated || entry.compression() == CompressionMethod::STORE) {
            let reason = "is encrypted, or compressed by another method than deflate";
            return Err(Error::unsupported(format!(
                "{file}: the record {name} {reason}"
            )));
        }
        let offset = entry.header_start();
        let stored_len = entry.compressed_size();
        let len = entry.size();
        if if is_deflated {
            len / MAX_DEFLATE_RATIO > stored_len
        } else {
            len != stored_len
        } {
            return Err(damaged(format!(
                "the record {name} cannot hold {len} bytes in {stored_len}"
            )));
        }
        if !name.ends_with('/') {
            entries.push(Entry {
                name,
                offset,
                stored_len,
                len,
                is_deflated,
                crc32: entry.crc32(),
            });
        }
    }
    check_apart(&entries).map_err(damaged)?;
    Ok((entries, start))
}

/// Records that overlap would let a small file stand for any amount of data.
fn check_apart(entries: &[Entry]) -> Result<(), String> {
    let mut in_order: Vec<&Entry> = entries.iter().collect();
    in_order.sort_unstable_by_key(|entry| entry.offset);
    match in_order
        .windows(2)
        .find(|pair| pair[1].offset - pair[0].offset <= pair[0].stored_len)
    {
        Some(pair) => Err(format!(
            "the records {} and {} overlap",
            pair[0].name, pair[1].name
        )),
        None => Ok(()),
    }
}

fn has_end_record(window: &mut Window, longest_comment: u64) -> Result<bool> {
    let tail = window.tail_from(
        window
            .span
            .len()
            .saturating_sub(END_BYTES + longest_comment),
    )?;
    Ok(tail
        .windows(END_BYTES as usize)
        .any(|record| record.starts_with(END_MAGIC)))
}

/// The contents of `entry`, which is record `index` of `records`, checked against its checksum.
fn read(
    window: &Window,
    entry: &Entry,
    records: &Records,
    index: usize,
    limit: u64,
) -> Result<Vec<u8>> {
    if entry.len > limit {
        let reason = format!(
            "the record {} has {} bytes, over the limit of {limit}",
            entry.name, entry.len
        );
        return Err(Error::limit(format!("{}: {reason}", window.span.name())));
    }
    let stored = &records.bytes_in_file(index)?;
    let bytes = match entry.is_deflated {
        true => stored.decoded(Codec::Deflate, entry.len).read_all()?,
        false => window
            .bytes(stored.start() - window.span.start(), stored.len())?
            .into_owned(),
    };
    match entry
        .checksum(stored)
        .and_then(|checksum| checksum.mismatch(crc32fast::hash(&bytes)))
    {
        Some(reason) => Err(Error::damaged(stored.name(), reason)),
        None => Ok(bytes),
    }
}
