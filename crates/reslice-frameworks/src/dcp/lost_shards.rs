//! Signs that files of Hugging Face's distributed shards are lost, where that leaves no hole in a tensor.
//!
//! A rank writes file I of N only if it holds a chunk of a tensor that belongs there (`hf_storage.py`, torch 2.9).
//! So a rank may rightly lack a file: that of another pipeline stage, or one of tensors that other ranks hold too.
//! It is lost if the tensors in it have fewer chunks than their like in the rank's other files.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use reslice_core::{Error, Location, Rank};

use super::hf_shards::ShardName;
use super::metadata::{Content, Metadata};

/// How many different sets of files are examined, from the highest rank down. Each takes a pass over all tensors.
const FILE_SET_LIMIT: usize = 64;

/// A tensor, as far as the files that are there show it.
struct Found<'a> {
    name: &'a str,
    shape: &'a [u64],
    /// The I of its files.
    file_number: u32,
    chunk_count: usize,
    /// The highest rank that stored a chunk.
    last_rank: Rank,
}

impl Found<'_> {
    /// The same for a tensor and its counterparts in other layers.
    fn kind(&self) -> String {
        self.name.replace(|c: char| c.is_ascii_digit(), "")
    }
}

/// What shows that the shards in `folder` are not all there, if anything does.
pub(super) fn evidence(folder: &Location, metadata: &Metadata) -> Option<Error> {
    let files: Vec<ShardName> = metadata
        .files
        .iter()
        .map(|(name, _)| ShardName::parse(name))
        .collect::<Option<_>>()?;
    let count = files.first()?.count;
    let numbers: HashSet<u32> = files.iter().map(|file| file.number).collect();
    if let Some(number) = (1..=count).find(|number| !numbers.contains(number)) {
        return Some(Error::incomplete(format!(
            "{folder} has no file shard-*-model-{number:05}-of-{count:05}.safetensors, so the tensors in it are missing"
        )));
    }
    let tensors = tensors(metadata, &files);
    let fault = match lost_file(&tensors, &files) {
        Some((rank, tensor)) => {
            let file = folder.join(
                ShardName {
                    rank,
                    number: tensor.file_number,
                    count,
                }
                .to_string(),
            );
            format!(
                "{file} is missing, so tensors such as {} would be too small",
                tensor.name
            )
        }
        None => format!(
            "{folder}: {}, so the files of the highest ranks are missing",
            short_norm(&tensors)?
        ),
    };
    Some(Error::incomplete(fault))
}

fn tensors<'a>(metadata: &'a Metadata, files: &[ShardName]) -> Vec<Found<'a>> {
    let mut tensors = Vec::new();
    for item in &metadata.items {
        if let Content::Tensor(tensor) = &item.content
            && let Some(place) = tensor.chunks.places().next()
        {
            let regions: HashSet<_> = tensor.chunks.regions().collect();
            let file_number = files[place.file].number;
            let last_rank = tensor
                .chunks
                .places()
                .map(|place| files[place.file].rank)
                .max()
                .unwrap_or_default();
            let chunk_count = regions.len();
            tensors.push(Found {
                name: &item.fqn,
                shape: &tensor.shape,
                file_number,
                chunk_count,
                last_rank,
            });
        }
    }
    tensors
}

/// A rank that lacks a file which it must have written, and a tensor of that file.
fn lost_file<'a>(tensors: &'a [Found<'a>], files: &[ShardName]) -> Option<(Rank, &'a Found<'a>)> {
    let mut numbers_by_rank: BTreeMap<Rank, BTreeSet<u32>> = BTreeMap::new();
    for file in files {
        numbers_by_rank
            .entry(file.rank)
            .or_default()
            .insert(file.number);
    }
    let rank_count = numbers_by_rank.len() as u64;
    let mut examined = HashSet::new();
    for (&rank, numbers) in numbers_by_rank.iter().rev() {
        if examined.len() == FILE_SET_LIMIT || !examined.insert(numbers) {
            continue;
        }
        let (held, lacked): (Vec<_>, Vec<_>) = tensors
            .iter()
            .partition(|it| numbers.contains(&it.file_number));
        let short = short_of_its_kind(&held, &lacked)
            .or_else(|| in_a_short_file(&held, &lacked, rank_count));
        if let Some(tensor) = short {
            // `rank` may be of another pipeline stage. The chunk that is lost follows the last one that is there.
            let next = tensor.last_rank.saturating_add(1);
            let next_has_file = numbers_by_rank
                .get(&next)
                .is_some_and(|it| it.contains(&tensor.file_number));
            return Some((if next_has_file { rank } else { rank.min(next) }, tensor));
        }
    }
    None
}

/// A tensor with fewer chunks than each of its counterparts in other layers.
fn short_of_its_kind<'a>(held: &[&Found], lacked: &[&'a Found<'a>]) -> Option<&'a Found<'a>> {
    let mut fewest_chunks: HashMap<String, usize> = HashMap::new();
    for tensor in held {
        let fewest = fewest_chunks.entry(tensor.kind()).or_insert(usize::MAX);
        *fewest = tensor.chunk_count.min(*fewest);
    }
    lacked.iter().copied().find(|it| {
        fewest_chunks
            .get(&it.kind())
            .is_some_and(|&fewest| it.chunk_count < fewest)
    })
}

/// A tensor of a file in which none has as many chunks as every weight of the other files.
fn in_a_short_file<'a>(
    held: &[&Found],
    lacked: &[&'a Found<'a>],
    rank_count: u64,
) -> Option<&'a Found<'a>> {
    // `torch.chunk` gives 4 rows to 3 ranks as 2, 2 and 0, so a short tensor's chunks do not count the ranks.
    let reaches_all_ranks =
        |&rows: &u64| rows.is_multiple_of(rank_count) || rows / rank_count >= rank_count;
    let weights = held.iter().filter(|it| {
        it.name.ends_with("weight") && it.shape.first().is_some_and(reaches_all_ranks)
    });
    let usual = weights.map(|it| it.chunk_count).min()?;
    let sound: HashSet<u32> = lacked
        .iter()
        .filter(|it| it.chunk_count >= usual)
        .map(|it| it.file_number)
        .collect();
    lacked
        .iter()
        .copied()
        .find(|it| !sound.contains(&it.file_number))
}

/// FSDP cuts rows, so the columns of a Llama-like MLP still show the length that the norm before it must have.
fn short_norm(tensors: &[Found]) -> Option<String> {
    let (norm, layer) = tensors
        .iter()
        .find_map(|it| Some((it, it.name.strip_suffix("post_attention_layernorm.weight")?)))?;
    let matrix = tensors
        .iter()
        .find(|it| it.name.strip_prefix(layer) == Some("mlp.up_proj.weight"))?;
    let (&[len], &[_, columns]) = (norm.shape, matrix.shape) else {
        return None;
    };
    (len < columns).then(|| {
        format!(
            "{} has {len} elements, but {} has {columns} columns",
            norm.name, matrix.name
        )
    })
}
