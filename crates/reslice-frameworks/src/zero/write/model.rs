//! The model files of one shard.

use std::collections::HashSet;
use std::ops::Range;

use reslice_core::{DType, OutputFile, Rank, Result, Segment, Span, Tensor, Value};
use reslice_layout::flat::Partition;
use reslice_torch_zip::{describe, run_value, size_value, tensor_value};

use super::flats::Flats;
use super::source::{Source, without_cast};
use super::target::Target;
use crate::zero::files::Name;
use crate::zero::frozen::{FRAGMENTS, SHAPES};
use crate::zero::model_file::ModelFile;
use crate::zero::state_dict::{Origin, Slot};

pub(super) fn files(
    source: &Source,
    target: &Target,
    mp: Rank,
    param_shapes: Option<Value>,
) -> Result<Vec<OutputFile>> {
    let run = &source.native.run;
    let model = &run.shards[mp as usize].model;
    let mut root = model.root.with_entry("dp_world_size", target.grid.dp);
    let is_zero = param_shapes.is_some() || target.stage == 3;
    if let Some(shapes) = param_shapes {
        root = root
            .with_entry("param_shapes", shapes)
            .with_entry("ds_config", target.saved_config());
    }
    let file = |name: Name, dp, segments| {
        OutputFile::new(name.text(), segments).of_rank(target.grid.rank(mp, dp))
    };
    if run.is_pipeline() || run.has_experts() || !is_zero {
        return Ok(vec![file(Name::Model { mp }, 0, describe(&root)?)]);
    }

    let slots = &source.native.slots[mp as usize];
    let module = Module {
        source,
        model,
        slots,
        tensor: &|name, tensor| source.held(name, tensor),
    };
    let frozen = module.frozen();
    root = root.with_entry("shared_params", module.shared_params()?);
    // Stage 1 keeps its frozen weights in `module` alone. An empty dict would tell the loader that there are none.
    let lists_frozen = target.stage > 1 && (!frozen.is_empty() || model.get(SHAPES).is_some());
    if lists_frozen || model.root.get(SHAPES).is_some() {
        let shapes = Value::ordered_dict(
            frozen
                .iter()
                .map(|(name, tensor)| (*name, size_value(tensor.shape()))),
        );
        let whole = Value::ordered_dict(
            frozen
                .iter()
                .map(|(name, tensor)| (*name, tensor_value(tensor.clone()))),
        );
        root = root
            .with_entry(SHAPES, lists_frozen.then_some(shapes))
            .with_entry(FRAGMENTS, lists_frozen.then_some(whole));
    }
    if target.stage < 3 {
        return Ok(vec![file(
            Name::Model { mp },
            0,
            describe(&root.with_entry("module", module.build(Params::Whole)?))?,
        )]);
    }

    let fragments = Fragments::new(&frozen, target.grid.dp)?;
    let rank_file = |root: &Value, dp| {
        describe(&if lists_frozen {
            root.with_entry(FRAGMENTS, fragments.of_rank(dp)?)
        } else {
            root.clone()
        })
    };
    let first = rank_file(
        &root.with_entry("module", module.build(Params::Placeholders)?),
        0,
    )?;
    let mut files = vec![file(Name::RankModel { mp, dp: 0 }, 0, first)];
    let root = root.with_entry("module", module.build(Params::OnePlaceholder)?);
    let common = frozen
        .is_empty()
        .then(|| rank_file(&root, 0).map(shareable))
        .transpose()?;
    for dp in 1..target.grid.dp {
        files.push(file(
            Name::RankModel { mp, dp },
            dp,
            common.clone().map_or_else(|| rank_file(&root, dp), Ok)?,
        ));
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
        let (mut by_dtype, mut places): (Vec<(Vec<Tensor>, u64)>, _) = (Vec::new(), Vec::new());
        for (name, tensor) in frozen {
            let index = by_dtype
                .iter()
                .position(|(params, _)| params[0].dtype() == tensor.dtype());
            let index = index.unwrap_or_else(|| {
                by_dtype.push(Default::default());
                by_dtype.len() - 1
            });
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
    pub(super) source: &'a Source<'a>,
    pub(super) model: &'a ModelFile,
    pub(super) slots: &'a [Slot],
    /// The tensor to write for the one that was read under a name.
    pub(super) tensor: &'a dyn Fn(&str, &Tensor) -> Tensor,
}

impl Module<'_> {
    pub(super) fn build(&self, params: Params) -> Result<Value> {
        let mut shared: Vec<Tensor> = Vec::new();
        let mut placeholder = |dtype: DType| {
            if let Some(tensor) = shared.iter().find(|tensor| tensor.dtype() == dtype) {
                return Ok(tensor.clone());
            }
            let tensor = Tensor::zeros(dtype, vec![0])?;
            shared.extend((params == Params::OnePlaceholder).then(|| tensor.clone()));
            Ok(tensor)
        };
        let values = self
            .slots
            .iter()
            .map(|slot| self.value(slot, params, &mut placeholder))
            .collect::<Result<Vec<_>>>()?;
        let entry = |(slot, own): (&Slot, &Option<Value>)| {
            let value = if let Origin::Alias(owner) = slot.origin {
                &values[owner]
            } else {
                own
            };
            Some((
                Value::from(&slot.name),
                slot.saved.as_ref().and(value.clone())?,
            ))
        };
        let container = self.model.get("module").unwrap_or_else(Value::empty_dict);
        Ok(container.with_entries(self.slots.iter().zip(&values).filter_map(entry)))
    }

    fn value(
        &self,
        slot: &Slot,
        params: Params,
        placeholder: &mut dyn FnMut(DType) -> Result<Tensor>,
    ) -> Result<Option<Value>> {
        let run = &self.source.native.run;
        let working = self.source.working_dtype(0, &slot.name);
        let tensor = match &slot.origin {
            Origin::Alias(_) => return Ok(None),
            Origin::NotATensor => return Ok(slot.saved.clone()),
            Origin::Buffer(tensor) => (self.tensor)(&slot.name, tensor),
            _ if params != Params::Whole => placeholder(working)?,
            Origin::Excluded | Origin::Lost => {
                return Ok(slot.saved.clone().filter(|_| !run.has_placeholders()));
            }
            Origin::Frozen(tensor) => (self.tensor)(&slot.name, tensor),
            Origin::Trained(master) => {
                let now = (self.tensor)(&slot.name, master);
                if !without_cast(now.clone()).same(&now) {
                    return Ok(Some(tensor_value(now)));
                }
                // The job's own working copy is half the bytes to read.
                let is_current =
                    now.same(master) && !run.has_placeholders() && !run.files.is_universal();
                let saved = slot
                    .saved_tensor()
                    .filter(|saved| is_current && saved.shape() == master.shape());
                saved.map_or_else(|| now.cast(working), Ok)?
            }
        };
        Ok(Some(tensor_value(tensor)))
    }

    fn frozen(&self) -> Vec<(&str, Tensor)> {
        let frozen = self
            .slots
            .iter()
            .filter(|slot| matches!(slot.origin, Origin::Frozen(_)));
        frozen
            .filter_map(|slot| {
                Some((
                    slot.name.as_str(),
                    (self.tensor)(&slot.name, slot.tensor()?),
                ))
            })
            .collect()
    }

    /// Every alias of a parameter, including those that the source showed only by a shared storage.
    pub(super) fn shared_params(&self) -> Result<Value> {
        let excluded: HashSet<_> = self
            .slots
            .iter()
            .filter(|slot| matches!(slot.origin, Origin::Excluded))
            .map(|slot| &slot.name)
            .collect();
        let saved = self
            .source
            .native
            .run
            .first()
            .model
            .named("shared_params")?;
        let aliases = self
            .slots
            .iter()
            .filter(|slot| matches!(slot.origin, Origin::Alias(_)));
        let aliases = (aliases.map(|slot| (slot, slot.owner(self.slots))))
            .filter(|(_, owner)| !matches!(owner.origin, Origin::Buffer(_)))
            .map(|(slot, owner)| (slot.name.clone(), Value::from(&owner.name)));
        Ok(Value::dict(
            aliases.chain(
                saved
                    .into_iter()
                    .filter(|(name, _)| excluded.contains(name)),
            ),
        ))
    }
}
