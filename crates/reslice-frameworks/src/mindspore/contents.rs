//! One file, in either of MindSpore's two formats.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use reslice_core::{
    Checksum, Covered, DType, Error, Location, Op, Optional, Result, Span, Stored, Tensor,
};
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

static ZEROS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 1 << 20]);

pub(super) struct Contents {
    pub(super) span: Span,
    pub(super) tensors: Vec<(String, Tensor)>,
    /// The strings of a `.ckpt`, or the metadata of a safetensors file.
    pub(super) texts: BTreeMap<String, String>,
    /// Whether it says that replicas left their copies out. A `.ckpt` never says.
    pub(super) is_deduplicated: bool,
    /// The checksum that it records, or why that cannot be checked.
    checksum: Option<Result<Checksum>>,
}

impl Contents {
    pub(super) fn open(file: &Location) -> Result<Self> {
        let span = file.open()?;
        let is_safetensors = match Kind::of(&span)? {
            Kind::Other | Kind::Empty => file.name().ends_with(".safetensors"),
            kind => kind == Kind::Safetensors,
        };
        if !is_safetensors {
            let Index {
                tensors,
                texts,
                checksum,
                covered,
                ..
            } = Index::open(&span)?;
            let span = covered.unwrap_or(span);
            let texts = texts.into_iter().collect();
            return Ok(Self {
                span,
                tensors,
                texts,
                is_deduplicated: false,
                checksum: checksum.map(Ok),
            });
        }
        let Header {
            tensors,
            metadata: mut texts,
            ..
        } = Header::open(span.clone())?;
        let is_deduplicated = texts
            .get(DEDUPLICATED_KEY)
            .is_some_and(|mark| mark.eq_ignore_ascii_case("true"));
        let recorded = texts.remove(CRC_KEY);
        texts.retain(|key, _| !OWN_KEYS.contains(&key.as_str()));
        let mut contents = Self {
            span,
            tensors,
            texts,
            is_deduplicated,
            checksum: None,
        };
        if let Some(recorded) = recorded {
            match checksum_of_tensors(file, &contents.tensors, &recorded) {
                Ok((checksum, coverage)) => contents.cover(checksum, coverage)?,
                Err(why) if why.is_transient() => return Err(why),
                Err(why) => contents.checksum = Some(Err(why)),
            }
        }
        Ok(contents)
    }

    /// Moves the tensors of a safetensors file to a source that tells of its checksum.
    fn cover(&mut self, checksum: Checksum, coverage: Vec<Covered>) -> Result<()> {
        self.span = self.span.with_coverage(coverage);
        self.checksum = Some(Ok(checksum));
        for (_, tensor) in &mut self.tensors {
            if let Op::Stored(stored) = tensor.op() {
                let bytes = self.span.slice(stored.span.start(), stored.span.len())?;
                *tensor = Tensor::stored(bytes, tensor.dtype(), tensor.shape().to_vec())?;
            }
        }
        Ok(())
    }

    pub(super) fn has_crc(&self) -> bool {
        self.checksum.is_some()
    }

    pub(super) fn checksums(file: &Location) -> Result<Vec<Checksum>> {
        Self::open(file)?.checksum.into_iter().collect()
    }
}

/// `crc_num` covers the name and then the data of each tensor, in the order of their names.
///
/// MindSpore 2.10 takes Python's `bytes(array)`, which for an integer scalar is that many zeros: `epoch_num = 3`
/// counts as the name and `00 00 00`.
fn checksum_of_tensors(
    file: &Location,
    tensors: &[(String, Tensor)],
    recorded: &str,
) -> Result<(Checksum, Vec<Covered>)> {
    use DType::{I4x2, I8, I16, I32, I64, U8, U16, U32, U64};
    let crc32 = recorded
        .parse()
        .map_err(|_| Error::damaged(file, format!("{CRC_KEY} {recorded:?} is no CRC-32")))?;
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(name, _)| name);
    let names = Span::memory(
        file.to_string(),
        tensors
            .iter()
            .map(|(name, _)| name.as_str())
            .collect::<String>(),
    );
    let zeros = Span::memory(file.to_string(), ZEROS.as_slice());
    let mut spans = Vec::new();
    // Each tensor's bytes in the file, and where they start among the summed bytes.
    let mut places = Vec::new();
    let mut name_len = 0;
    let mut data_len = 0;
    let mut zero_len = 0u64;
    for (name, tensor) in tensors {
        spans.push(names.slice(name_len, name.len() as u64)?);
        name_len += name.len() as u64;
        let Op::Stored(Stored { span, .. }) = tensor.op() else {
            continue;
        };
        if tensor.ndim() > 0
            || !matches!(
                tensor.dtype(),
                I4x2 | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64
            )
        {
            places.push((
                span.start()..span.start() + span.len(),
                name_len + data_len + zero_len,
            ));
            spans.push(span.clone());
            data_len += span.len();
            continue;
        }
        let count = span
            .read_all()?
            .iter()
            .rev()
            .fold(0, |count, &byte| count << 8 | u64::from(byte));
        zero_len = zero_len.saturating_add(count);
        if zero_len > ZERO_LIMIT {
            let reason =
                format!("cannot check {CRC_KEY}, as {name} takes its scalars over {ZERO_LIMIT}");
            return Err(Error::limit(format!("{file}: {reason}")));
        }
        spans.extend(std::iter::repeat_n(
            zeros.clone(),
            (count / zeros.len()) as usize,
        ));
        spans.push(zeros.slice(0, count % zeros.len())?);
    }
    let checksum = Checksum {
        subject: "the tensors".into(),
        span: Span::chain(spans),
        stored_len: data_len,
        crc32,
    };
    let shared = Arc::new(checksum.clone());
    let covered = |(range, position)| Covered {
        range,
        checksum: shared.clone().into(),
        position,
    };
    Ok((checksum, places.into_iter().map(covered).collect()))
}

/// Whether MindSpore wrote `file`. Older releases left no mark in safetensors files, so a rank folder counts as one.
pub(super) fn is_mindspores(file: &Location, is_in_rank_folder: bool) -> Result<bool> {
    let span = file.open()?;
    let is_named_ckpt = file.name().ends_with(".ckpt");
    let is_marked = |Header { metadata, .. }: Header| {
        metadata
            .get(FORMAT_KEY)
            .is_some_and(|format| format == FORMAT)
            || [CRC_KEY, DEDUPLICATED_KEY]
                .iter()
                .any(|key| metadata.contains_key(*key))
    };
    Ok(match Kind::of(&span)? {
        Kind::Checkpoint => is_named_ckpt || Index::open(&span).optional()?.is_some(),
        Kind::Encrypted(_) => true,
        Kind::Strategy => is_named_ckpt,
        Kind::Safetensors => {
            is_in_rank_folder || Header::open(span).optional()?.is_some_and(is_marked)
        }
        _ => false,
    })
}
