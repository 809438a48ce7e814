//! Merging the ranks of one iteration.

use std::sync::atomic::{AtomicBool, Ordering};

use reslice_conventions::megatron;
use reslice_core::{
    Checkpoint, Complaint, Entry, Error, Extras, Location, Notes, Placement, Result, Setting,
    State, Value, message,
};
use reslice_discovery::Save;
use reslice_layout::cut::Cut;
use reslice_plan::edit;

use super::cuts::Cuts;
use super::files::{Iteration, chunk_keys};
use super::names::{self, Numbered};
use super::numbering::Numbering;
use super::optimizer::chain::Kind;
use super::optimizer::rank_files::{self, SavedRank};
use super::ranks::Place;
use super::sharing::Chunks;
use super::{NAME, experts, optimizer};
use crate::ReadOptions;
use crate::common::tensor_parallel::{self, Param, RankFile};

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
        let per_stage = iteration.ranks.per_stage();
        let tp = iteration.ranks.grid.tp;
        let (size, used) = match kind {
            Kind::All | Kind::Dense => (tp, per_stage / tp * tp),
            Kind::Experts => (iteration.ranks.expert_tp, iteration.ranks.per_expert_copy()),
        };
        let is_used = |place: &Place| place.in_stage < used;
        let places: Vec<_> = iteration.ranks.places().filter(is_used).collect();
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
    let grid = iteration.ranks.grid;
    tensor_parallel::first_problem(iteration.absent_folders())?;
    tensor_parallel::check_read_options(options, grid.pp)?;

    // Experts and the rest are joined across groups of their own if they are cut over different numbers of ranks.
    let kinds: &[Kind] = match iteration.ranks.expert_tp == grid.tp {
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
    for of_kind in &mut groups {
        tensor_parallel::check_optimizers(&mut of_kind.ranks, options, notes)?;
    }
    // Half an optimizer is none.
    if let [dense, experts] = groups.as_mut_slice()
        && dense.ranks[0].optimizer().is_some() != experts.ranks[0].optimizer().is_some()
    {
        for rank in dense.ranks.iter_mut().chain(&mut experts.ranks) {
            rank.mark_optimizer_nameless("a part of it has no names");
        }
    }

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
    if numbering.is_interleaved || iteration.ranks.ep > 1 || groups.len() > 1 {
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
    optimizer::record(
        &mut checkpoint,
        optimizers,
        &rank_files::first_dict(&saved_optimizer),
    )?;
    checkpoint
        .entries
        .retain(|entry| options.state.wants(&entry.role));
    Ok(checkpoint)
}

/// All but the optimizer. `root` is the first rank's file.
fn extras(folder: &Location, iteration: &Iteration, root: &Value, placement: Placement) -> Extras {
    let mut extras = Extras::default();
    extras.format = NAME;
    extras.world_size = Some(iteration.ranks.world_size());
    extras.layout = Some(iteration.ranks.to_string());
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
    iteration.ranks.grid.record(&mut extras.training, placement);
    if let Some(grid) = &mut extras.training.grid {
        grid.ep = iteration.ranks.ep;
    }
    extras
}

/// The rank's tensors of `kind`, with sequential experts.
fn load(
    iteration: &Iteration,
    place: Place,
    kind: Kind,
    state: State,
    has_grouped_experts: &AtomicBool,
) -> Result<RankFile> {
    let (file, root) = iteration.open_rank(place)?;
    let chunks = saved_chunks(&root, &file)?;
    let mut rank = Checkpoint::default();
    rank.entries
        .extend(chunks.iter().flatten().map(|it| it.weight.clone()));

    // The state goes by the parameters as the job held them, so it is named before the experts are.
    let saved = root.get(megatron::OPTIMIZER).unwrap_or_default();
    let mut why_nameless = None;
    if state != State::Model && !saved.is_none() {
        let saved_rank = SavedRank {
            iteration,
            place,
            file: &file,
            saved: &saved,
            chunks: &chunks,
        };
        match saved_rank.read(kind) {
            Ok((optimizer, entries)) => {
                rank.entries.extend(entries);
                rank.extras.training.optimizers.push(optimizer);
            }
            Err(why) => why_nameless = Some(why.unless_outage()?.to_string()),
        }
    }

    let mut is_grouped = edit::rename_with(&mut rank, experts::sequential_name);
    if rank.entries.iter().any(|it| experts::is_packed(&it.name)) {
        let count = iteration.args.count("num_experts").unwrap_or(0);
        experts::unpack(&mut rank, count / u64::from(iteration.ranks.ep))?;
        is_grouped |= iteration.args.is_on("moe_single_grouped_weight");
    }
    has_grouped_experts.fetch_or(is_grouped, Ordering::Relaxed);
    edit::leave_out(&mut rank, |name| !kind.has(name));

    let (weights, entries) = rank.entries.into_iter().partition(|it| it.role.is_model());
    let mut loaded = RankFile::new(&file, iteration.ranks.rank(place), weights);
    loaded.root = root;
    match (rank.extras.training.optimizers.pop(), why_nameless) {
        (Some(optimizer), _) => loaded.add_optimizer(optimizer, entries),
        (_, Some(why)) if rank_files::is_distributed(&saved) => {
            loaded.mark_optimizer_nameless(&why)
        }
        (_, Some(why)) => loaded.add_nameless_optimizer(&saved, why)?,
        (None, None) => {}
    }
    Ok(loaded)
}

/// The tensors of a rank's file. Their entries' names start with their chunk, as in `1/output_layer.weight`.
pub(super) fn saved_chunks(root: &Value, file: &Location) -> Result<Chunks> {
    let mut chunks = Chunks::new();
    for (number, key) in model_keys(root).iter().enumerate() {
        let model = tensor_parallel::mapping(root, key, file)?;
        let prefix = format!("{number}/");
        let mut weights = tensor_parallel::weights(&model, &prefix)?;
        weights.retain(|entry| !names::is_extra_state(&entry.name));
        let param = |weight: Entry| Param {
            local: weight.name[prefix.len()..].into(),
            weight,
            cut: Cut::whole(1),
            state: Vec::new(),
        };
        chunks.push(weights.into_iter().map(param).collect());
    }
    Ok(chunks)
}

/// The key of each virtual stage in a rank's file.
pub(super) fn model_keys(root: &Value) -> Vec<String> {
    let keys = chunk_keys(root);
    if keys.is_empty() {
        return vec!["model".into()];
    }
    keys
}

fn check_supported(iteration: &Iteration, first: &RankFile) -> Result<()> {
    let args = &iteration.args;
    let tp = u64::from(iteration.ranks.grid.tp);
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
        && iteration.ranks.grid.pp > 1
        && any(|name| Numbered::expert(name).is_some())
    {
        "it has experts and no `args`, so stages cannot be told from expert ranks"
    } else {
        return Ok(());
    };
    Err(Error::unsupported(why))
}
