//! The model files of one shard.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use reslice_conventions::deepspeed::CONFIG;
use reslice_core::{DType, OutputFile, Rank, Result, Segment, Span, Tensor, Value};
use reslice_layout::flat::Partition;
use reslice_torch_zip::{describe, run_value, size_value, tensor_value};

use super::flats::Flats;
use super::source::{Content, Item, Source};
use super::target::Target;
use crate::zero::files::Name;
use crate::zero::frozen::{FRAGMENTS, SHAPES};

/// `param_shapes` is `None` without ZeRO.
pub(super) fn files(
    source: &Source,
    target: &Target,
    mp: Rank,
    param_shapes: Option<Value>,
) -> Result<Vec<OutputFile>> {
    let shard = &source.shards[mp as usize];
    let mut root = shard.engine.with_entry("dp_world_size", target.grid.dp);
    if let Some(shapes) = param_shapes {
        root = root.with_entry("param_shapes", shapes);
        root = root.with_entry(CONFIG, target.saved_config());
    }
    let file = |name: Name, dp, segments| {
        OutputFile::new(name.text(), segments).of_rank(target.grid.rank(mp, dp))
    };
    let Some(items) = &shard.module else {
        return Ok(vec![file(Name::Model { mp }, 0, describe(&root)?)]);
    };

    let module = Module { source, items };
    let frozen = module.frozen();
    root = root.with_entry("shared_params", module.shared_params());
    if !source.job.is_deepspeed() {
        root = root.with_entry("buffer_names", module.buffer_names());
    }
    // Stage 1 keeps its frozen weights in `module` alone. An empty dict would tell the loader that there are none.
    let listed_frozen = root.get(SHAPES).is_some_and(|shapes| !shapes.is_none());
    let lists_frozen = target.stage > 1 && (listed_frozen || !frozen.is_empty());
    if lists_frozen {
        let shapes = frozen
            .iter()
            .map(|(name, tensor)| (*name, size_value(tensor.shape())));
        let wholes = frozen
            .iter()
            .map(|(name, tensor)| (*name, tensor_value(tensor.clone())));
        root = root.with_entry(SHAPES, Value::ordered_dict(shapes));
        root = root.with_entry(FRAGMENTS, Value::ordered_dict(wholes));
    } else if root.get(SHAPES).is_some() {
        root = root.with_entry(SHAPES, Value::none());
        root = root.with_entry(FRAGMENTS, Value::none());
    }
    if target.stage < 3 {
        let segments = describe(&module.put_in(&root, Params::Whole)?)?;
        return Ok(vec![file(Name::Model { mp }, 0, segments)]);
    }

    let fragments = Fragments::new(&frozen, target.grid.dp)?;
    let rank_file = |root: &Value, dp| {
        if lists_frozen {
            describe(&root.with_entry(FRAGMENTS, fragments.of_rank(dp)?))
        } else {
            describe(root)
        }
    };
    let first = rank_file(&module.put_in(&root, Params::Placeholders)?, 0)?;
    let mut files = vec![file(Name::RankModel { mp, dp: 0 }, 0, first)];
    let root = module.put_in(&root, Params::OnePlaceholder)?;
    // Only frozen parameters make the other ranks' files differ.
    let common = if frozen.is_empty() {
        Some(shareable(rank_file(&root, 0)?))
    } else {
        None
    };
    for dp in 1..target.grid.dp {
        let segments = match &common {
            Some(segments) => segments.clone(),
            None => rank_file(&root, dp)?,
        };
        files.push(file(Name::RankModel { mp, dp }, dp, segments));
    }
    Ok(files)
}

/// Frozen parameters at stage 3. A rank's fragments are views of one storage for each dtype, which keeps the
/// description of a thousand ranks small.
struct Fragments {
    storages: Vec<Flats>,
    /// Each fragment's name, the index of its storage, and its place in that.
    places: Vec<(Value, usize, Range<u64>)>,
}

impl Fragments {
    fn new(frozen: &[(&str, Tensor)], ranks: Rank) -> Result<Self> {
        // The parameters of each storage, and its length so far.
        let mut by_dtype: Vec<(Vec<Tensor>, u64)> = Vec::new();
        let mut places = Vec::new();
        for (name, tensor) in frozen {
            let index = by_dtype
                .iter()
                .position(|(params, _)| params[0].dtype() == tensor.dtype());
            let index = index.unwrap_or(by_dtype.len());
            if index == by_dtype.len() {
                by_dtype.push((Vec::new(), 0));
            }
            let (params, end) = &mut by_dtype[index];
            let start = *end;
            *end = start
                .saturating_add(Partition::of_parameter(tensor.element_count(), ranks).piece_len());
            places.push((Value::from(*name), index, start..*end));
            params.push(tensor.clone());
        }
        let storages = by_dtype
            .iter()
            .map(|(params, _)| Flats::sub_group(params, ranks))
            .collect::<Result<_>>()?;
        Ok(Self { storages, places })
    }

    fn of_rank(&self, dp: Rank) -> Result<Value> {
        let storages = self
            .storages
            .iter()
            .map(|flats| flats.of_rank(dp, true))
            .collect::<Result<Vec<_>>>()?;
        let fragments = self
            .places
            .iter()
            .map(|(name, index, run)| (name, run_value(&storages[*index], run.clone())));
        Ok(Value::ordered_dict(fragments))
    }
}

/// The same segments, with bytes that a thousand clones can share.
fn shareable(segments: Vec<Segment>) -> Vec<Segment> {
    let share = |segment| match segment {
        Segment::Literal(bytes) => Segment::Copied(Span::memory("a model file", bytes)),
        other => other,
    };
    segments.into_iter().map(share).collect()
}

/// How `module` holds the parameters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Params {
    /// In working precision.
    Whole,
    /// Empty, each with a storage of its own: readers take a shared one for a tie.
    Placeholders,
    /// Empty, all of one dtype sharing a storage. Readers look for ties on the first rank alone.
    OnePlaceholder,
}

/// A state dict that is to be saved.
pub(super) struct Module<'a> {
    pub(super) source: &'a Source,
    pub(super) items: &'a [Item],
}

impl Module<'_> {
    /// The dict of a model file, with this as its `module`.
    pub(super) fn put_in(&self, root: &Value, params: Params) -> Result<Value> {
        let mut placeholders = HashMap::new();
        let mut values = HashMap::new();
        for item in self.items {
            let value = match &item.content {
                Content::Alias(_) => continue,
                Content::Other(value) => value.clone(),
                Content::Buffer(tensor) => tensor_value(tensor.clone()),
                _ if params != Params::Whole => {
                    if params == Params::Placeholders {
                        placeholders.clear();
                    }
                    tensor_value(placeholder(item.dtype, &mut placeholders)?)
                }
                Content::Absent => continue,
                Content::Trained(tensor) | Content::Frozen(tensor) => tensor_value(tensor.clone()),
            };
            values.insert(&item.name, value);
        }
        let mut entries = Vec::with_capacity(self.items.len());
        for item in self.items {
            let owner = match &item.content {
                Content::Alias(owner) => owner,
                _ => &item.name,
            };
            if let Some(value) = values.get(owner)
                && !self.source.job.unlisted.contains(&item.name)
            {
                entries.push((&item.name, value.clone()));
            }
        }
        let container = root.get("module").unwrap_or_default();
        Ok(root.with_entry("module", container.with_entries(entries)))
    }

    pub(super) fn frozen(&self) -> Vec<(&str, Tensor)> {
        let mut frozen = Vec::new();
        for item in self.items {
            if let Content::Frozen(tensor) = &item.content {
                frozen.push((&*item.name, tensor.clone()));
            }
        }
        frozen
    }

    pub(super) fn buffer_names(&self) -> Value {
        let buffers = self
            .items
            .iter()
            .filter(|item| matches!(item.content, Content::Buffer(_)));
        Value::list(buffers.map(|item| Value::from(&item.name)))
    }

    /// Every alias of a parameter, including those that the source showed only by a shared storage.
    pub(super) fn shared_params(&self) -> Value {
        let mut buffers = HashSet::new();
        let mut absent = HashSet::new();
        for item in self.items {
            match item.content {
                Content::Buffer(_) => buffers.insert(&*item.name),
                Content::Absent => absent.insert(&*item.name),
                _ => continue,
            };
        }
        let mut aliases = Vec::new();
        for item in self.items {
            if let Content::Alias(owner) = &item.content
                && !buffers.contains(&**owner)
            {
                aliases.push((Value::from(&item.name), Value::from(owner)));
            }
        }
        // These are tied to weights that the job chose not to save.
        let saved = self
            .source
            .job
            .engine
            .get("shared_params")
            .unwrap_or_default();
        for (alias, owner) in saved.entries().unwrap_or_default() {
            if alias.as_str().is_some_and(|alias| absent.contains(alias)) {
                aliases.push((alias, owner));
            }
        }
        Value::dict(aliases)
    }
}

/// An empty tensor: the one of this dtype in `made`, or else a new one.
fn placeholder(dtype: DType, made: &mut HashMap<DType, Tensor>) -> Result<Tensor> {
    if let Some(tensor) = made.get(&dtype) {
        return Ok(tensor.clone());
    }
    let tensor = Tensor::zeros(dtype, vec![0])?;
    made.insert(dtype, tensor.clone());
    Ok(tensor)
}
