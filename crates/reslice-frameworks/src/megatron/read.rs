//! Merging the ranks of one iteration.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use reslice_core::{Checkpoint, Entry, Error, Location, Notes, Result, State, Value};
use reslice_discovery::Save;

use super::files::{Iteration, Place, chunk_keys};
use super::names::{self, EMBEDDING, Gates, LEGACY_EMBEDDING, LEGACY_HEAD, Numbered, OUTPUT};
use super::pipeline::Stages;
use super::{NAME, Native, by_weight_decay, experts};
use crate::ReadOptions;
use crate::common::support::decimal;
use crate::common::tensor_parallel::{self as common, Loaded, Optimizer};

const STAGE_ADVICE: &str = "but Megatron keeps them equal; --stage S takes one stage's tensors";

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    let iteration = Iteration::open(&save.path)?;
    common::first_problem(iteration.absent_folders())?;
    common::check_read_options(options, iteration.grid.pp)?;
    let (grid, args, places) = (
        iteration.grid,
        &iteration.args,
        iteration.places().collect::<Vec<_>>(),
    );
    let has_grouped_experts = AtomicBool::new(false);
    let load = |place: &Place| load(&iteration, *place, options.state, &has_grouped_experts);
    let mut ranks = common::load_groups(&places, grid.tp, load)?;
    check_supported(&iteration, &ranks[0]).map_err(|error| error.within(&save.path))?;
    let groups = || places.iter().step_by(grid.tp as usize);
    let numbering = Numbering::new(
        &iteration,
        groups().zip(ranks.iter().step_by(grid.tp as usize)),
    )
    .map_err(|error| error.within(&save.path))?;
    common::settle_optimizers(&mut ranks, options, notes)?;

    let (mut entries, mut optimizers) = (Vec::new(), Vec::new());
    for (&place, group) in groups().zip(ranks.chunks(grid.tp as usize)) {
        if options.stage.is_some_and(|wanted| wanted != place.stage) {
            continue;
        }
        let numbering = &numbering;
        let global = move |name: &str| numbering.global(name, place);
        let gates = Gates::new(group[0].weights(), global, args.is_gated());
        let joined = common::join_ranks(group, &options.rules, global, |name, _| {
            gates.cut(name, grid.tp)
        });
        entries.extend(joined.into_iter().map(|entry| (place.stage, entry)));
        optimizers.extend(
            group[0]
                .optimizer()
                .map(|optimizer| (optimizer.clone(), global)),
        );
    }
    let mut checkpoint = Checkpoint {
        entries: common::join_stages(entries, &STAGE_ADVICE.into()),
        ..Checkpoint::default()
    };
    if numbering.is_interleaved || iteration.ep > 1 {
        checkpoint.entries = common::sort_by_layer(checkpoint.entries, |name| {
            Some(Numbered::layer(name)?.number)
        });
    }
    checkpoint
        .entries
        .retain(|entry| options.state.wants(&entry.role));

    let (extras, root, optimizer) = (
        &mut checkpoint.extras,
        &ranks[0].root,
        Optimizer::join(optimizers),
    );
    (extras.format, extras.step) = (NAME, root.get("iteration").and_then(|step| step.as_u64()));
    (extras.world_size, extras.layout) = (Some(iteration.world_size()), Some(iteration.layout()));
    let is_per_rank = |key: &str| {
        let is_model = key
            .strip_prefix("model")
            .is_some_and(|rest| rest.is_empty() || decimal::<u32>(rest).is_some());
        is_model || matches!(key, "optimizer" | "rng_state" | "rerun_state_machine")
    };
    extras.entries = common::other_entries(root, is_per_rank);
    extras.entries.extend(
        optimizer
            .as_ref()
            .map(|optimizer| ("param_groups".into(), optimizer.param_groups())),
    );
    extras.asset_folders = vec![save.path.clone(), save.path.parent()];
    extras.native = Some(Arc::new(Native {
        grid,
        stages: numbering.stages,
        has_grouped_experts: has_grouped_experts.into_inner(),
        is_release: save.path.name() == "release",
        optimizer,
    }));
    Ok(checkpoint)
}

/// A rank's names start with their chunk, as in `1/decoder.layers.0.mlp.linear_fc1.weight`.
fn load(
    iteration: &Iteration,
    place: Place,
    state: State,
    has_grouped_experts: &AtomicBool,
) -> Result<Loaded> {
    let (file, root) = iteration.open_rank(place)?;
    let mut weights = Vec::new();
    for (chunk, model) in chunks(&root, &file)?.iter().enumerate() {
        weights.extend(common::weights(model, &format!("{chunk}/"))?);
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
    let mut loaded = Loaded::new(&file, iteration.rank(place), weights).with_root(
        root,
        state,
        by_weight_decay,
    )?;
    if is_distributed {
        loaded.disown_optimizer("its distrib_optim.pt holds flat buffers without names");
    }
    Ok(loaded)
}

fn chunks(root: &Value, file: &Location) -> Result<Vec<Value>> {
    let keys = chunk_keys(root);
    if keys.is_empty() {
        return Ok(vec![common::mapping(root, "model", file)?]);
    }
    keys.iter()
        .map(|key| common::mapping(root, key, file))
        .collect()
}

fn check_supported(iteration: &Iteration, first: &Loaded) -> Result<()> {
    let (args, tp) = (&iteration.args, u64::from(iteration.grid.tp));
    let any = |test: fn(&str) -> bool| first.weights().iter().any(|entry| test(&entry.name));
    let version = first
        .root
        .get("checkpoint_version")
        .and_then(|version| version.as_f64());
    let why = if version.map_or(any(|name| name.contains(".query_key_value.")), |version| {
        version < 2.0
    }) {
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

/// From a rank's own names to those of a model on one rank.
struct Numbering {
    /// The first layer of each (chunk, stage), for each stack of layers, such as `decoder.layers.`.
    starts: HashMap<String, HashMap<(u32, u32), u64>>,
    /// `None` unless there is one stack.
    stages: Option<Stages>,
    is_interleaved: bool,
    experts_per_rank: u64,
    is_tied: bool,
}

impl Numbering {
    fn new<'a>(
        iteration: &Iteration,
        groups: impl Iterator<Item = (&'a Place, &'a Loaded)>,
    ) -> Result<Self> {
        let mut starts = HashMap::<String, HashMap<_, u64>>::new();
        let (mut local_experts, mut has_embedding) = (0, false);
        for (place, Entry { name, .. }) in
            groups.flat_map(|(place, rank)| rank.weights().iter().map(move |it| (place, it)))
        {
            let (chunk, name) = without_chunk(name);
            if experts::is_packed(name) {
                let advice = "grouped experts that share one tensor are not supported; save the model as torch_dist";
                return Err(Error::unsupported(advice).in_tensor(name));
            }
            if let Some(layer) = Numbered::layer(name) {
                let length = starts
                    .entry(layer.before.into())
                    .or_default()
                    .entry((chunk, place.stage))
                    .or_default();
                *length = (layer.number + 1).max(*length);
            }
            local_experts = Numbered::expert(name)
                .map_or(0, |expert| expert.number + 1)
                .max(local_experts);
            has_embedding |= name == EMBEDDING;
        }
        let (args, is_one_stack) = (&iteration.args, starts.len() == 1);
        let stages = starts
            .values()
            .next()
            .filter(|_| is_one_stack)
            .map(|lengths| stages(iteration, lengths));
        for runs in starts.values_mut() {
            let mut in_order: Vec<_> = runs.iter_mut().collect();
            in_order.sort_unstable();
            let total = in_order
                .into_iter()
                .fold(0, |start, (_, run)| start + std::mem::replace(run, start));
            if let Some(expected) = args
                .layer_count()
                .filter(|&expected| is_one_stack && expected != total)
            {
                return Err(Error::mismatch(format!(
                    "the files hold {total} layers, but num_layers is {expected}"
                )));
            }
        }
        let held = local_experts * u64::from(iteration.ep);
        if let Some(expected) = args
            .count("num_experts")
            .filter(|&expected| held > 0 && expected != held)
        {
            return Err(Error::mismatch(format!(
                "the files hold {held} experts, but num_experts is {expected}"
            )));
        }
        let is_interleaved = starts
            .values()
            .flat_map(HashMap::keys)
            .any(|(chunk, _)| *chunk > 0);
        Ok(Self {
            starts,
            stages,
            is_interleaved,
            experts_per_rank: local_experts,
            is_tied: has_embedding && args.is_tied(),
        })
    }

    /// The last stage's copy of a tied embedding gets the embedding's name, so that the two are compared.
    fn global(&self, local: &str, place: Place) -> String {
        let (chunk, name) = without_chunk(local);
        let start = |layer: Numbered| {
            self.starts
                .get(layer.before)?
                .get(&(chunk, place.stage))
                .copied()
        };
        let name = match Numbered::layer(name) {
            Some(layer) => layer.with(start(layer).unwrap_or(0) + layer.number),
            None if name == LEGACY_HEAD => LEGACY_EMBEDDING.into(),
            None if name == OUTPUT && self.is_tied => EMBEDDING.into(),
            None => name.into(),
        };
        match Numbered::expert(&name) {
            Some(expert) => {
                expert.with(u64::from(place.expert) * self.experts_per_rank + expert.number)
            }
            None => name,
        }
    }
}

/// `lengths` has the layers of each (chunk, stage) that holds any.
fn stages(iteration: &Iteration, lengths: &HashMap<(u32, u32), u64>) -> Stages {
    let pp = iteration.grid.pp;
    let mut sizes = Vec::new();
    for chunk in 0..iteration.chunks_per_rank() {
        sizes.extend((0..pp).map(|stage| lengths.get(&(chunk, stage)).copied().unwrap_or(0)));
    }
    Stages { pp, sizes }
}

fn without_chunk(local: &str) -> (u32, &str) {
    local
        .split_once('/')
        .and_then(|(chunk, name)| Some((decimal(chunk)?, name)))
        .unwrap_or((0, local))
}
