//! Merging the ranks of one iteration.

use std::sync::atomic::{AtomicBool, Ordering};

use reslice_conventions::megatron;
use reslice_core::{
    Checkpoint, Complaint, Entry, Error, Extras, Location, Notes, Placement, Result, Setting,
    State, Value, message,
};
use reslice_discovery::Save;

use super::cuts::Cuts;
use super::files::{Iteration, Place, chunk_keys};
use super::names::{self, Numbered};
use super::numbering::Numbering;
use super::{NAME, experts};
use crate::ReadOptions;
use crate::common::tensor_parallel::{self, RankFile};

/// Which of a rank's tensors are joined across a group of ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    All,
    /// Experts and the rest have groups of their own if they are cut over different numbers of ranks.
    Dense,
    Experts,
}

/// The groups of ranks that hold one kind of tensors.
struct Groups {
    size: u32,
    places: Vec<Place>,
    ranks: Vec<RankFile>,
}

impl Groups {
    fn load(
        iteration: &Iteration,
        kind: Kind,
        state: State,
        has_grouped_experts: &AtomicBool,
    ) -> Result<Self> {
        let per_stage = iteration.ranks_per_stage();
        let tp = iteration.grid.tp;
        let (size, used) = match kind {
            Kind::All | Kind::Dense => (tp, per_stage / tp * tp),
            Kind::Experts => (iteration.expert_tp, iteration.expert_tp * iteration.ep),
        };
        let is_used = |place: &Place| iteration.rank(*place) % per_stage < used;
        let places: Vec<_> = iteration.places().filter(is_used).collect();
        let load = |place: &Place| load(iteration, *place, kind, state, has_grouped_experts);
        let ranks = tensor_parallel::load_groups(&places, size, load)?;
        Ok(Self {
            size,
            places,
            ranks,
        })
    }

    /// Each group, with the place of its first rank.
    fn iter(&self) -> impl Iterator<Item = (&Place, &[RankFile])> {
        let size = self.size as usize;
        self.places
            .iter()
            .step_by(size)
            .zip(self.ranks.chunks(size))
    }
}

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    let iteration = Iteration::open(&save.path)?;
    let grid = iteration.grid;
    tensor_parallel::first_problem(iteration.absent_folders())?;
    tensor_parallel::check_read_options(options, grid.pp)?;

    let kinds: &[Kind] = match iteration.expert_tp == grid.tp {
        true => &[Kind::All],
        false => &[Kind::Dense, Kind::Experts],
    };
    let has_grouped_experts = AtomicBool::new(false);
    let load = |kind: &Kind| Groups::load(&iteration, *kind, options.state, &has_grouped_experts);
    let mut groups = kinds.iter().map(load).collect::<Result<Vec<_>>>()?;
    check_supported(&iteration, &groups[0].ranks[0]).map_err(|error| error.within(&save.path))?;
    let first_ranks = groups.iter().flat_map(Groups::iter);
    let first_ranks = first_ranks.map(|(place, group)| (place, &group[0]));
    let numbering =
        Numbering::new(&iteration, first_ranks).map_err(|error| error.within(&save.path))?;
    tensor_parallel::check_optimizers(&mut groups[0].ranks, options, notes)?;

    let mut entries = Vec::new();
    let mut optimizers = Vec::new();
    for (&place, group) in groups.iter().flat_map(Groups::iter) {
        if options.stage.is_some_and(|wanted| wanted != place.stage) {
            continue;
        }
        let global = |name: &str| numbering.global(name, place);
        let size = group.len() as u32;
        let cuts = Cuts::of_pieces(group[0].weights(), global, &iteration.args, size);
        let joined =
            tensor_parallel::join_ranks(group, &options.rules, global, |name, _| cuts.cut(name));
        entries.extend(joined.into_iter().map(|entry| (place.stage, entry)));
        if let Some(optimizer) = group[0].optimizer() {
            optimizers.push(tensor_parallel::with_global_names(optimizer, global));
        }
    }
    let advice = Complaint::from(message!(
        "but Megatron keeps them equal; {} takes one stage's tensors",
        Setting::Stage.to("S")
    ));
    let mut entries = tensor_parallel::join_stages(entries, &advice);
    if numbering.is_interleaved || iteration.ep > 1 || groups.len() > 1 {
        entries = tensor_parallel::sort_by_layer(entries, |name| {
            Some(Numbered::staged_layer(name)?.number)
        });
    }

    let mut placement = Placement::default();
    placement.virtual_stages = Some(iteration.chunks_per_rank());
    placement.stage_sizes = numbering.stage_sizes;
    placement.has_grouped_experts = has_grouped_experts.into_inner();
    let root = &groups[0].ranks[0].root;
    let extras = extras(&save.path, &iteration, root, placement);
    let mut checkpoint = Checkpoint { entries, extras };
    let saved_optimizer = root.get(megatron::OPTIMIZER).unwrap_or_default();
    tensor_parallel::record_optimizer(&mut checkpoint, NAME, optimizers, &saved_optimizer)?;
    checkpoint
        .entries
        .retain(|entry| options.state.wants(&entry.role));
    Ok(checkpoint)
}

/// All but the optimizer. `root` is the first rank's file.
fn extras(folder: &Location, iteration: &Iteration, root: &Value, placement: Placement) -> Extras {
    let mut extras = Extras::default();
    extras.format = NAME;
    extras.world_size = Some(iteration.world_size());
    extras.layout = Some(iteration.layout());
    extras.asset_folders = vec![folder.clone(), folder.parent()];
    extras.entries = tensor_parallel::top_level_entries(root);
    extras
        .entries
        .retain(|(key, _)| !megatron::is_per_rank(key));
    extras.training = megatron::read_training(&extras.entries);
    extras.step = extras.training.progress.step;
    // A job that loads `release` starts at step 0, whatever the files say.
    if folder.name() == "release" {
        extras.training.progress.step = None;
    }
    iteration.grid.record(&mut extras.training, placement);
    if let Some(grid) = &mut extras.training.grid {
        grid.ep = iteration.ep;
    }
    extras
}

/// A rank's names start with their chunk, as in `1/decoder.layers.0.mlp.linear_fc1.weight`.
fn load(
    iteration: &Iteration,
    place: Place,
    kind: Kind,
    state: State,
    has_grouped_experts: &AtomicBool,
) -> Result<RankFile> {
    let (file, root) = iteration.open_rank(place)?;
    let mut weights = Vec::new();
    for (chunk, model) in chunks(&root, &file)?.iter().enumerate() {
        weights.extend(tensor_parallel::weights(model, &format!("{chunk}/"))?);
    }
    weights.retain(|entry| !names::is_extra_state(&entry.name));
    for weight in &mut weights {
        if let Some(name) = experts::sequential_name(&weight.name) {
            weight.name = name;
            has_grouped_experts.store(true, Ordering::Relaxed);
        }
    }
    let was_packed = weights.iter().any(|it| experts::is_packed(&it.name));
    if was_packed {
        weights = unpack_experts(iteration, weights)?;
        if iteration.args.is_on("moe_single_grouped_weight") {
            has_grouped_experts.store(true, Ordering::Relaxed);
        }
    }
    if kind != Kind::All {
        weights.retain(|it| it.name.contains(".experts.") == (kind == Kind::Experts));
    }
    let wants_optimizer = state != State::Model;
    let has_optimizer = root
        .get(megatron::OPTIMIZER)
        .is_some_and(|it| !it.is_none());
    let why_nameless = if wants_optimizer && file.parent().join("distrib_optim.pt").is_file()? {
        Some("its distrib_optim.pt holds flat buffers without names")
    } else if wants_optimizer && has_optimizer && (was_packed || kind != Kind::All) {
        Some("its experts are packed, or cut otherwise than the other tensors")
    } else {
        None
    };
    let loaded = RankFile::new(&file, iteration.rank(place), weights);
    let mut loaded = loaded.with_root(root, state, megatron::group_of)?;
    if let Some(why) = why_nameless {
        loaded.mark_optimizer_nameless(why);
    }
    Ok(loaded)
}

fn unpack_experts(iteration: &Iteration, weights: Vec<Entry>) -> Result<Vec<Entry>> {
    let count = iteration.args.count("num_experts").unwrap_or(0) / u64::from(iteration.ep);
    let mut unpacked = Vec::new();
    for weight in weights {
        match experts::unpack(&weight, count).map_err(|error| error.in_tensor(&weight.name))? {
            Some(experts) => unpacked.extend(experts),
            None => unpacked.push(weight),
        }
    }
    Ok(unpacked)
}

fn chunks(root: &Value, file: &Location) -> Result<Vec<Value>> {
    let keys = chunk_keys(root);
    if keys.is_empty() {
        return Ok(vec![tensor_parallel::mapping(root, "model", file)?]);
    }
    keys.iter()
        .map(|key| tensor_parallel::mapping(root, key, file))
        .collect()
}

fn check_supported(iteration: &Iteration, first: &RankFile) -> Result<()> {
    let args = &iteration.args;
    let tp = u64::from(iteration.grid.tp);
    let any = |test: fn(&str) -> bool| first.weights().iter().any(|entry| test(&entry.name));
    let version = first
        .root
        .get(megatron::VERSION)
        .and_then(|version| version.as_f64());
    let has_old_qkv = match version {
        Some(version) => version < 2.0,
        None => any(|name| name.contains(".query_key_value.")),
    };
    let why = if has_old_qkv {
        "its checkpoint_version is below 2, which orders QKV otherwise; load and save it with a later Megatron"
    } else if args.expert_tp().is_some_and(|size| size > tp) {
        "its expert_tensor_parallel_size is above the tensor-parallel size, so ranks wrote over each other's files, \
         and parts of the experts are lost; save it as torch_dist"
    } else if !args.is_known()
        && iteration.grid.pp > 1
        && any(|name| Numbered::expert(name).is_some())
    {
        "it has experts and no `args`, so stages cannot be told from expert ranks"
    } else {
        return Ok(());
    };
    Err(Error::unsupported(why))
}
