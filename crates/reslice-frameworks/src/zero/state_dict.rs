//! Where each name of the model's state dict gets its value from.

use std::collections::{HashMap, HashSet};

use reslice_core::{DType, Error, Rank, Result, Tensor, Value};
use reslice_torch_zip::tensor_of;

use super::config::Config;
use super::frozen;
use super::model_file::name_of;
use super::opened::Opened;

/// One name of a tensor-parallel rank's state dict.
pub(super) struct Slot {
    pub(super) name: String,
    pub(super) origin: Origin,
    /// What `module` holds under the name: the working copy, or a placeholder.
    pub(super) saved: Option<Value>,
}

pub(super) enum Origin {
    /// The optimizer's master.
    Trained(Tensor),
    Frozen(Tensor),
    /// Anything else that each rank holds whole.
    Buffer(Tensor),
    /// The slot at this index, which is one of the three kinds above.
    Alias(usize),
    /// What is left of a parameter that the job chose not to save.
    Excluded,
    /// A placeholder whose values the release did not save.
    Lost,
    NotATensor,
}

impl Slot {
    pub(super) fn tensor(&self) -> Option<&Tensor> {
        match &self.origin {
            Origin::Trained(tensor) | Origin::Frozen(tensor) | Origin::Buffer(tensor) => {
                Some(tensor)
            }
            _ => None,
        }
    }

    pub(super) fn saved_tensor(&self) -> Option<Tensor> {
        tensor_of(self.saved.as_ref()?)
    }

    /// The dtype that a job with this config computes it in.
    pub(super) fn working_dtype(&self, config: &Config) -> DType {
        match self.saved_tensor() {
            Some(saved) => saved.dtype(),
            None => config.precision().unwrap_or(DType::F32),
        }
    }
}

/// The state dict of each tensor-parallel rank.
pub(super) fn slots_of_each_rank(run: &Opened) -> Result<Vec<Vec<Slot>>> {
    (0..run.grid.tp).map(|tp| slots(run, tp)).collect()
}

/// The state dict of tensor-parallel rank `tp`, over all pipeline stages, in the model's order.
fn slots(run: &Opened, tp: Rank) -> Result<Vec<Slot>> {
    let mut names = Names::default();
    for (name, value) in run.layers.get(tp as usize).into_iter().flatten() {
        names.slot(name).saved.get_or_insert_with(|| value.clone());
    }
    for shard in run.stages_of(tp) {
        for (name, value) in shard
            .model
            .named("module")?
            .iter()
            .chain(&shard.experts.module)
        {
            names.slot(name).saved.get_or_insert_with(|| value.clone());
        }
        for (_, param) in shard
            .optimizer
            .iter()
            .flat_map(|optimizer| optimizer.params())
        {
            names.claim(&param.name, Origin::Trained(param.master.clone()));
        }
        for (name, tensor) in &shard.frozen {
            names.claim(name, Origin::Frozen(tensor.clone()));
        }
    }
    for slot in &names.slots {
        check_shape(run, slot)?;
    }
    let mut resolver = Resolver::new(run, tp, &names)?;
    for index in 0..names.slots.len() {
        if let (Origin::NotATensor, Some(saved)) = (
            &names.slots[index].origin,
            names.slots[index].saved_tensor(),
        ) {
            names.slots[index].origin = resolver.origin(&names, index, saved);
        }
    }
    Ok(names.slots)
}

/// A master and its working copy that differ in shape come from two models.
fn check_shape(run: &Opened, slot: &Slot) -> Result<()> {
    let (Some(whole), Some(saved)) = (slot.tensor(), slot.saved_tensor()) else {
        return Ok(());
    };
    let is_comparable =
        !run.has_placeholders() && saved.element_count() > 0 && !run.files.is_universal();
    if is_comparable && saved.element_count() != whole.element_count() {
        let folder = &run.files.folder.location;
        let fault = format!("{folder} declares it as {whole}, but `module` has {saved}");
        return Err(Error::mismatch(fault).in_tensor(&slot.name));
    }
    Ok(())
}

#[derive(Default)]
struct Names {
    slots: Vec<Slot>,
    index: HashMap<String, usize>,
}

impl Names {
    fn slot(&mut self, name: &str) -> &mut Slot {
        let index = *self.index.entry(name.into()).or_insert(self.slots.len());
        if index == self.slots.len() {
            self.slots.push(Slot {
                name: name.into(),
                origin: Origin::NotATensor,
                saved: None,
            });
        }
        &mut self.slots[index]
    }

    /// The first claim stands, so a tied module is the first pipeline stage's.
    fn claim(&mut self, name: &str, origin: Origin) {
        let slot = self.slot(name);
        if slot.tensor().is_none() {
            slot.origin = origin;
        }
    }
}

/// Resolves the tensors of `module` that are neither masters nor frozen fragments.
struct Resolver {
    buffers: HashSet<String>,
    /// `shared_params`: each alias's owner.
    shared: HashMap<String, String>,
    /// The slot that owns each view of a storage, or `None` if several do. The tensor keeps its identity alive.
    views: HashMap<usize, (Tensor, Option<usize>)>,
    /// At stage 3, the shape of a placeholder: `[0]`, or `[1]` in early releases.
    placeholder: Option<Vec<u64>>,
    /// Whether the save lists its frozen parameters, so that an unlisted tensor is none.
    lists_frozen: bool,
    /// Whether it was saved with `exclude_frozen_parameters`, as far as stage 3 shows that.
    excludes_frozen: bool,
}

impl Resolver {
    fn new(run: &Opened, tp: Rank, names: &Names) -> Result<Self> {
        let model = &run.first().model;
        let mut views = HashMap::new();
        for (index, slot) in names
            .slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| slot.tensor().is_some())
        {
            if let Some(saved) = slot.saved_tensor() {
                views
                    .entry(saved.identity())
                    .and_modify(|(_, owner)| *owner = None)
                    .or_insert((saved, Some(index)));
            }
        }
        let mut known = views.values().map(|(saved, _)| saved);
        let is_early = !views.is_empty() && known.all(|saved| saved.shape() == [1]);
        let placeholder = if run.has_placeholders() {
            Some(vec![u64::from(is_early)])
        } else {
            None
        };
        // Only the very first rank fills `shared_params`.
        let shared = model.named("shared_params")?.into_iter();
        Ok(Self {
            buffers: run
                .stages_of(tp)
                .flat_map(|shard| shard.model.buffer_names())
                .collect(),
            shared: shared
                .filter_map(|(alias, owner)| Some((alias, name_of(&owner)?)))
                .collect(),
            views,
            placeholder,
            lists_frozen: model.get(frozen::SHAPES).is_some(),
            excludes_frozen: model
                .root
                .get(frozen::SHAPES)
                .is_some_and(|shapes| shapes.is_none()),
        })
    }

    fn origin(&mut self, names: &Names, index: usize, saved: Tensor) -> Origin {
        let name = &names.slots[index].name;
        let is_buffer = self.buffers.contains(name) || name.ends_with("_extra_state");
        let is_placeholder = !is_buffer && self.placeholder.as_deref() == Some(saved.shape());
        // Below stage 3 `shared_params` compares addresses, and all empty tensors have the same one.
        if let Some(owner) = self.shared.get(name)
            && (is_placeholder || saved.element_count() > 0)
        {
            let Some(&owner) = names.index.get(owner) else {
                return Origin::Excluded;
            };
            let slot = &names.slots[owner];
            if slot.tensor().is_some()
                && slot
                    .saved_tensor()
                    .is_none_or(|theirs| theirs.shape() == saved.shape())
            {
                return Origin::Alias(owner);
            }
        }
        if let Some((_, Some(owner))) = self.views.get(&saved.identity()) {
            let is_other_buffer =
                is_buffer && !matches!(names.slots[*owner].origin, Origin::Buffer(_));
            if !(is_other_buffer && saved.element_count() == 0) {
                return Origin::Alias(*owner);
            }
        }
        if is_placeholder {
            return if self.excludes_frozen {
                Origin::Excluded
            } else {
                Origin::Lost
            };
        }
        self.views
            .entry(saved.identity())
            .or_insert((saved.clone(), Some(index)));
        if is_buffer || self.lists_frozen || self.placeholder.is_some() {
            Origin::Buffer(saved)
        } else {
            Origin::Frozen(saved)
        }
    }
}
