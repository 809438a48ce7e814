//! One file, in either of MindSpore's two formats.

use std::collections::BTreeMap;

use reslice_core::{Checksum, DType, Error, Location, Op, Result, Span, Tensor};
use reslice_mindspore_ckpt::{Index, Kind};
use reslice_safetensors::Header;

pub(super) const FORMAT_KEY: &str = "format";
pub(super) const FORMAT: &str = "ms";
const CRC_KEY: &str = "crc_num";
const DEDUPLICATED_KEY: &str = "remove_redundancy";
/// Keys of safetensors metadata that describe their own file, and would be false of any other.
pub(super) const OWN_KEYS: [&str; 3] = [FORMAT_KEY, CRC_KEY, DEDUPLICATED_KEY];
/// The most that a file's integer scalars may add up to, for its `crc_num` to be checked.
const ZERO_LIMIT: u64 = 1 << 32;

pub(super) struct Contents {
    pub(super) span: Span,
    pub(super) tensors: Vec<(String, Tensor)>,
    /// The strings of a `.ckpt`, or the metadata of a safetensors file.
    pub(super) texts: BTreeMap<String, String>,
    /// Whether it says that replicas left their copies out. A `.ckpt` never says.
    pub(super) is_deduplicated: bool,
    crc: Option<Crc>,
}

enum Crc {
    Trailer(Checksum),
    Metadata(String),
}

impl Contents {
    pub(super) fn open(file: &Location) -> Result<Self> {
        let span = file.open()?;
        let is_safetensors = match Kind::of(&span)? {
            Kind::Other | Kind::Empty => file.name().ends_with(".safetensors"),
            kind => kind == Kind::Safetensors,
        };
        if !is_safetensors {
            let Index { tensors, texts, checksum, .. } = Index::open(&span)?;
            let (texts, crc) = (texts.into_iter().collect(), checksum.map(Crc::Trailer));
            return Ok(Self { span, tensors, texts, is_deduplicated: false, crc });
        }
        let Header { tensors, metadata: mut texts, .. } = Header::open(span.clone())?;
        let is_deduplicated = texts.get(DEDUPLICATED_KEY).is_some_and(|mark| mark.eq_ignore_ascii_case("true"));
        let crc = texts.remove(CRC_KEY).map(Crc::Metadata);
        texts.retain(|key, _| !OWN_KEYS.contains(&key.as_str()));
        Ok(Self { span, tensors, texts, is_deduplicated, crc })
    }

    pub(super) fn has_crc(&self) -> bool {
        self.crc.is_some()
    }

    pub(super) fn checksums(file: &Location) -> Result<Vec<Checksum>> {
        let Self { tensors, crc, .. } = Self::open(file)?;
        let recorded = match crc {
            None => return Ok(Vec::new()),
            Some(Crc::Trailer(checksum)) => return Ok(vec![checksum]),
            Some(Crc::Metadata(recorded)) => recorded,
        };
        let crc32 =
            recorded.parse().map_err(|_| Error::damaged(file, format!("{CRC_KEY} {recorded:?} is no CRC-32")))?;
        Ok(vec![Checksum { subject: "the tensors".into(), span: summed_bytes(file, tensors)?, crc32 }])
    }
}

/// What `crc_num` covers: the name and then the data of each tensor, in the order of their names.
///
/// MindSpore 2.10 takes Python's `bytes(array)`, which for an integer scalar is that many zeros: `epoch_num = 3`
/// counts as the name and `00 00 00`.
fn summed_bytes(file: &Location, mut tensors: Vec<(String, Tensor)>) -> Result<Span> {
    use DType::{I4x2, I8, I16, I32, I64, U8, U16, U32, U64};
    tensors.sort_by(|(a, _), (b, _)| a.cmp(b));
    let (zeros, mut zeros_left) = (Span::memory(file.to_string(), vec![0; 1 << 20]), ZERO_LIMIT);
    let mut spans = Vec::new();
    for (name, tensor) in tensors {
        spans.push(Span::memory(file.to_string(), name.clone()));
        let Op::Stored(stored) = tensor.op() else { continue };
        if tensor.ndim() > 0 || !matches!(tensor.dtype(), I4x2 | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64) {
            spans.push(stored.span.clone());
            continue;
        }
        let count = stored.span.read_all()?.iter().rev().fold(0, |count, &byte| count << 8 | u64::from(byte));
        zeros_left = zeros_left.checked_sub(count).ok_or_else(|| {
            Error::Limit(format!("{file}: cannot check {CRC_KEY}, as {name} takes its scalars over {ZERO_LIMIT}"))
        })?;
        spans.extend(std::iter::repeat_n(zeros.clone(), (count / zeros.len()) as usize));
        spans.push(zeros.slice(0, count % zeros.len())?);
    }
    Ok(Span::chain(spans))
}

/// Whether MindSpore wrote `file`. Older releases left no mark in safetensors files, so a rank folder counts as one.
pub(super) fn is_mindspores(file: &Location, is_in_rank_folder: bool) -> Result<bool> {
    let (span, is_named_ckpt) = (file.open()?, file.name().ends_with(".ckpt"));
    let is_marked = |Header { metadata, .. }: Header| {
        metadata.get(FORMAT_KEY).is_some_and(|format| format == FORMAT)
            || [CRC_KEY, DEDUPLICATED_KEY].iter().any(|key| metadata.contains_key(*key))
    };
    Ok(match Kind::of(&span)? {
        Kind::Checkpoint => is_named_ckpt || Index::open(&span).is_ok(),
        Kind::Encrypted(_) => true,
        Kind::Strategy => is_named_ckpt,
        Kind::Safetensors => is_in_rank_folder || Header::open(span).is_ok_and(is_marked),
        _ => false,
    })
}
