//! Merging the ranks of one iteration.

use std::sync::atomic::{AtomicBool, Ordering};

use reslice_conventions::megatron;
use reslice_core::{
    Checkpoint, Complaint, Error, Extras, Location, Notes, Placement, Result, Setting, State,
    Value, message,
};
use reslice_discovery::Save;

use super::files::{Iteration, Place, chunk_keys};
use super::names::{self, Gates, Numbered};
use super::numbering::Numbering;
use super::{NAME, experts};
use crate::ReadOptions;
use crate::common::tensor_parallel::{self, RankFile};

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    let iteration = Iteration::open(&save.path)?;
    let grid = iteration.grid;
    tensor_parallel::first_problem(iteration.absent_folders())?;
    tensor_parallel::check_read_options(options, grid.pp)?;

    let places: Vec<_> = iteration.places().collect();
    let has_grouped_experts = AtomicBool::new(false);
    let load = |place: &Place| load(&iteration, *place, options.state, &has_grouped_experts);
    let mut ranks = tensor_parallel::load_groups(&places, grid.tp, load)?;
    check_supported(&iteration, &ranks[0]).map_err(|error| error.within(&save.path))?;
    let tp = grid.tp as usize;
    let first_ranks = places.iter().zip(&ranks).step_by(tp);
    let numbering =
        Numbering::new(&iteration, first_ranks).map_err(|error| error.within(&save.path))?;
    tensor_parallel::check_optimizers(&mut ranks, options, notes)?;

    let mut entries = Vec::new();
    let mut optimizers = Vec::new();
    for (&place, group) in places.iter().step_by(tp).zip(ranks.chunks(tp)) {
        if options.stage.is_some_and(|wanted| wanted != place.stage) {
            continue;
        }
        let global = |name: &str| numbering.global(name, place);
        let gates = Gates::new(group[0].weights(), global, iteration.args.is_gated());
        let joined = tensor_parallel::join_ranks(group, &options.rules, global, |name, _| {
            gates.cut(name, grid.tp)
        });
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
    if numbering.is_interleaved || iteration.ep > 1 {
        entries =
            tensor_parallel::sort_by_layer(entries, |name| Some(Numbered::layer(name)?.number));
    }

    let mut placement = Placement::default();
    placement.virtual_stages = Some(iteration.chunks_per_rank());
    placement.stage_sizes = numbering.stage_sizes;
    placement.has_grouped_experts = has_grouped_experts.into_inner();
    let root = &ranks[0].root;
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
    let is_distributed =
        state != State::Model && file.parent().join("distrib_optim.pt").is_file()?;
    let mut loaded = RankFile::new(&file, iteration.rank(place), weights).with_root(
        root,
        state,
        megatron::group_of,
    )?;
    if is_distributed {
        loaded.mark_optimizer_nameless("its distrib_optim.pt holds flat buffers without names");
    }
    Ok(loaded)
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
    } else if args.is_on("num_experts")
        && args
            .count("expert_tensor_parallel_size")
            .is_some_and(|size| size != tp)
    {
        "an expert_tensor_parallel_size other than the tensor-parallel size is not supported; save it as torch_dist"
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
