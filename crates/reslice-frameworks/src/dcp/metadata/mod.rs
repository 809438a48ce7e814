//! The `.metadata` pickle: every key of a folder, and where its bytes lie.

mod chunk_list;
mod packed;
mod parse;
mod places;
mod records;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{DType, Error, Key};
use reslice_pickle::Audit;

use super::bytecheckpoint::FlatParams;
pub(super) use chunk_list::{ChunkList, Cut};

#[derive(Clone, Default)]
pub(super) struct Metadata {
    pub(super) items: Vec<Item>,
    /// Each data file's relative path, and where its last item ends.
    pub(super) files: Vec<(String, u64)>,
    /// Whether it records the nesting of the state dict.
    pub(super) has_paths: bool,
    /// Whether it has a field that only Megatron-core adds.
    pub(super) has_megatron_fields: bool,
    /// The true shapes of the tensors that Megatron-core stored as flattened ranges.
    pub(super) unflattened_shapes: HashMap<String, Vec<u64>>,
    /// Present, though perhaps empty, if ByteCheckpoint wrote it.
    pub(super) flat_params: Option<FlatParams>,
    /// What its pickle names, unless the file has bytes in which other pickles may lie.
    pub(super) names: Option<Audit>,
}

/// One key of the flattened state dict.
#[derive(Clone)]
pub(super) struct Item {
    pub(super) fqn: String,
    /// The keys that lead to it; just the fqn where they are not recorded.
    pub(super) path: Vec<Key>,
    pub(super) content: Content,
}

#[derive(Clone)]
pub(super) enum Content {
    Tensor(Chunked),
    /// A tensor that cannot be read, with as much of its dtype and shape as is known.
    Refused(DType, Vec<u64>, Box<Error>),
    /// Any other object, as `torch.save` wrote it. Per-rank metadata gives a copy for each rank.
    Bytes(Vec<Place>),
}

#[derive(Clone)]
pub(super) struct Chunked {
    pub(super) dtype: DType,
    pub(super) shape: Vec<u64>,
    /// Those that have elements. Replicas repeat a region.
    pub(super) chunks: Arc<ChunkList>,
}

/// Where a chunk or a bytes item lies.
#[derive(Clone)]
pub(super) struct Place {
    /// An index into [`Metadata::files`].
    pub(super) file: usize,
    pub(super) offset: u64,
    pub(super) length: u64,
    pub(super) encoding: Encoding,
}

#[derive(Clone)]
pub(super) enum Encoding {
    /// A `torch.save` zip, or a tensor of the safetensors blob that starts there.
    Plain,
    Zstd,
    /// A bare storage, and the pickle that says how to view it.
    Raw(Arc<[u8]>),
    /// The name of a transform that is not known.
    Unknown(Arc<str>),
}

impl Item {
    pub(super) fn is_tensor(&self) -> bool {
        !matches!(self.content, Content::Bytes(_))
    }

    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        let (chunks, copies) = match &self.content {
            Content::Tensor(tensor) => (Some(tensor.chunks.places()), &[][..]),
            Content::Bytes(copies) => (None, &copies[..]),
            Content::Refused(..) => (None, &[][..]),
        };
        chunks.into_iter().flatten().chain(copies.iter().cloned())
    }

    /// Numbers its files as if `count` others came before them.
    pub(super) fn shift_files(&mut self, count: usize) {
        match &mut self.content {
            Content::Tensor(tensor) => {
                let mut shifted = ChunkList::default();
                for (region, mut place) in tensor.chunks.iter() {
                    place.file += count;
                    shifted.push(&region, &place);
                }
                tensor.chunks = Arc::new(shifted);
            }
            Content::Bytes(copies) => copies.iter_mut().for_each(|place| place.file += count),
            Content::Refused(..) => {}
        }
    }
}

impl Place {
    pub(super) fn end(&self) -> u64 {
        self.offset.saturating_add(self.length)
    }
}
