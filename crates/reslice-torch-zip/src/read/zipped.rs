//! The zip container, torch's default since 1.6.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use reslice_core::{Checksum, Error, Result, Span};
use reslice_pickle::MAX_PICKLE_BYTES;
use reslice_store::Codec;
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::record::{self, Header};
use super::window::Window;
use super::{Archive, parse};
use crate::storage::{Records, Storages};

pub(super) const MAGIC: &[u8] = b"PK\x03\x04";
const END_MAGIC: &[u8] = b"PK\x05\x06";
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

pub(super) fn open(window: &mut Window) -> Result<Archive> {
    let (entries, directory_start) = directory(window)?;
    let window = &*window;
    let file = window.span.name();
    let top = entries.iter().find_map(|entry| {
        entry
            .name
            .strip_suffix("data.pkl")
            .filter(|top| is_top_folder(top))
    });
    let top = top
        .ok_or_else(|| {
            Error::damaged(
                file,
                "it is a zip, but has no data.pkl as torch.save writes",
            )
        })?
        .to_owned();

    let mut records = HashMap::with_capacity(entries.len());
    let mut checksums = Vec::with_capacity(entries.len());
    let mut pickle = Default::default();
    let mut big_endian = false;
    for entry in entries {
        let Some(name) = entry.name.strip_prefix(&top) else {
            continue;
        };
        let span = contents(window, &entry, directory_start)?;
        let checksum = entry.checksum(&span).map(Arc::new);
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
                pickle = read(window, &entry, &span, limit.min(MAX_PICKLE_BYTES as u64))?;
            }
            "byteorder" => match read(window, &entry, &span, 16)?.trim_ascii() {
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
        if let Some(key) = name.strip_prefix("data/") {
            let storage = match &checksum {
                Some(checksum) => span.with_checksum(checksum.clone()),
                None => span,
            };
            records.insert(key.into(), storage);
        }
        checksums.extend(checksum);
    }
    let storages = Storages::new(file, big_endian);
    storages.records.get_or_init(|| Records::ByKey(records));
    Ok(Archive {
        root: parse(&pickle, storages)?,
        checksums,
    })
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

fn contents(window: &Window, entry: &Entry, directory_start: u64) -> Result<Span> {
    let stored = record::open(
        window,
        Header::Zip,
        entry.offset,
        entry.stored_len,
        directory_start,
    )
    .map_err(|_| {
        Error::damaged(
            window.span.name(),
            format!("the record {} is not where the directory says", entry.name),
        )
    })?;
    Ok(if entry.is_deflated {
        stored.decoded(Codec::Deflate, entry.len)
    } else {
        stored
    })
}

fn read(window: &Window, entry: &Entry, contents: &Span, limit: u64) -> Result<Vec<u8>> {
    if entry.len > limit {
        let reason = format!(
            "the record {} has {} bytes, over the limit of {limit}",
            entry.name, entry.len
        );
        return Err(Error::limit(format!("{}: {reason}", contents.name())));
    }
    let bytes = match Arc::ptr_eq(contents.source(), window.span.source()) {
        true => window
            .bytes(contents.start() - window.span.start(), contents.len())?
            .into_owned(),
        false => contents.read_all()?,
    };
    match entry
        .checksum(contents)
        .and_then(|checksum| checksum.mismatch(crc32fast::hash(&bytes)))
    {
        Some(reason) => Err(Error::damaged(contents.name(), reason)),
        None => Ok(bytes),
    }
}
