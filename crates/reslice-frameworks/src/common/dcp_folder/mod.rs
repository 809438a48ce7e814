//! The files of one DCP folder.

mod cut;
mod metadata;

use std::collections::HashSet;

use reslice_core::{
    DType, Error, Key, KeyedValue, OutputFile, Rank, Region, Result, Segment, Setting, Tensor,
    ValueContent, message,
};
use reslice_torch_zip::tensor_value;

use cut::Cutter;
use metadata::{MetadataWriter, Spot};

pub(crate) const METADATA_FILE: &str = ".metadata";
/// Where Megatron records the true shape of a tensor that it stores flattened.
pub(crate) const SHAPE_FIELD: &str = "nd_reformulated_orig_global_shape";
const DEFAULT_FILE_BYTES: u64 = 5_000_000_000;

/// What one folder is to hold.
#[derive(Default)]
pub(crate) struct Contents {
    /// Its path within the result: empty, or ending in `/`.
    pub(crate) prefix: String,
    pub(crate) is_megatron: bool,
    pub(crate) tensors: Vec<KeyedTensor>,
    pub(crate) values: Vec<KeyedValue>,
    /// The true shapes of the tensors that are in Megatron's flattened form.
    pub(crate) unflattened_shapes: Vec<(String, Vec<u64>)>,
}

pub(crate) struct KeyedTensor {
    pub(crate) fqn: String,
    pub(crate) path: Vec<Key>,
    pub(crate) tensor: Tensor,
}

/// How the data is shared out among files.
#[derive(Clone, Copy)]
pub(crate) struct Shares {
    pub(crate) ranks: Rank,
    /// A rank starts another file rather than go beyond this.
    pub(crate) file_bytes: u64,
}

impl Shares {
    pub(crate) fn new(ranks: Rank, file_bytes: Option<u64>) -> Self {
        Self {
            ranks,
            file_bytes: file_bytes.unwrap_or(DEFAULT_FILE_BYTES),
        }
    }
}

impl Contents {
    pub(crate) fn describe(self, shares: Shares) -> Result<Vec<OutputFile>> {
        self.check_keys()?;
        let mut files = RankFiles::new(&self.prefix, shares);
        let mut metadata = MetadataWriter::default();
        for KeyedValue {
            key, path, content, ..
        } in &self.values
        {
            let segments =
                bytes_item(content).map_err(|error| error.within(format!("key {key}")))?;
            let spot = files.append(0, segments);
            metadata.add_bytes(key, path, spot);
        }
        let cutter = Cutter::new(self.tensors.iter().map(|keyed| &keyed.tensor), shares.ranks);
        for (KeyedTensor { fqn, path, tensor }, number) in self.tensors.into_iter().zip(0..) {
            let mut chunks = Vec::new();
            for (region, rank) in cutter.cut(&tensor, number) {
                let segments =
                    chunk(&fqn, &tensor, &region).map_err(|error| error.in_tensor(&fqn))?;
                chunks.push((region, files.append(rank, segments)));
            }
            metadata.add_tensor(&fqn, &path, &tensor, chunks);
        }
        let mut files: Vec<_> = files
            .by_rank
            .into_iter()
            .flat_map(|rank| rank.files)
            .collect();
        for file in &mut files {
            file.segments.shrink_to_fit();
        }
        let pickle = metadata.finish(self.is_megatron, &self.unflattened_shapes)?;
        let marker =
            OutputFile::literal(format!("{}{METADATA_FILE}", self.prefix), pickle).marker();
        Ok(files.into_iter().chain([marker]).collect())
    }

    fn check_keys(&self) -> Result<()> {
        let mut seen = HashSet::with_capacity(self.tensors.len());
        let tensor_keys = self.tensors.iter().map(|keyed| &keyed.fqn);
        for key in tensor_keys.chain(self.values.iter().map(|value| &value.key)) {
            if !seen.insert(key) {
                return Err(Error::invalid(format!(
                    "two values would get the key {key}; rename one of them"
                )));
            }
        }
        Ok(())
    }
}

/// The `torch.save` file that a value is stored as.
fn bytes_item(content: &ValueContent) -> Result<Vec<Segment>> {
    match content {
        ValueContent::Saved(saved) => Ok(vec![Segment::Copied(saved.span()?)]),
        ValueContent::Loaded(value) => reslice_torch_zip::describe(value),
    }
}

/// A chunk is a `torch.save` file of its own.
fn chunk(fqn: &str, tensor: &Tensor, region: &Region) -> Result<Vec<Segment>> {
    if tensor.dtype() == DType::I4x2 {
        return Err(Error::unsupported(message!(
            "torch has no packed 4-bit integers; leave it out with {}",
            Setting::Exclude
        )));
    }
    let mut segments = reslice_torch_zip::describe(&tensor_value(tensor.slice(region)?))?;
    for segment in &mut segments {
        match segment {
            Segment::Tensor { name, .. } => *name = fqn.into(),
            Segment::Literal(header) => header.shrink_to_fit(),
            _ => {}
        }
    }
    Ok(segments)
}

struct RankFiles<'a> {
    prefix: &'a str,
    file_bytes: u64,
    by_rank: Vec<OneRank>,
}

struct OneRank {
    files: Vec<OutputFile>,
    /// The length of the last file.
    filled: u64,
}

impl<'a> RankFiles<'a> {
    /// Every rank has a file, even an empty one, as when torch saves.
    fn new(prefix: &'a str, Shares { ranks, file_bytes }: Shares) -> Self {
        let by_rank = (0..ranks).map(|rank| OneRank {
            files: vec![empty_file(prefix, rank, 0)],
            filled: 0,
        });
        Self {
            prefix,
            file_bytes,
            by_rank: by_rank.collect(),
        }
    }

    fn append(&mut self, rank: Rank, segments: Vec<Segment>) -> Spot {
        let OneRank { files, filled } = &mut self.by_rank[rank as usize];
        let length = segments
            .iter()
            .map(Segment::byte_len)
            .fold(0, u64::saturating_add);
        if *filled > 0 && filled.saturating_add(length) > self.file_bytes {
            files.push(empty_file(self.prefix, rank, files.len()));
            *filled = 0;
        }
        let last = files.len() - 1;
        files[last].append(segments);
        let offset = std::mem::replace(filled, filled.saturating_add(length));
        Spot {
            file: file_name(rank, last),
            offset,
            length,
        }
    }
}

fn file_name(rank: Rank, number: usize) -> String {
    format!("__{rank}_{number}.distcp")
}

fn empty_file(prefix: &str, rank: Rank, number: usize) -> OutputFile {
    OutputFile::new(format!("{prefix}{}", file_name(rank, number)), Vec::new()).of_rank(rank)
}
