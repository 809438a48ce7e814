//! Merging the files of one epoch by the user's rules.

use std::collections::HashMap;

use reslice_conventions::colossalai::{self, MODEL, OPTIMIZER};
use reslice_core::{
    Checkpoint, Complaint, Error, Extras, Notes, Placement, Result, Setting, Value, message,
};
use reslice_discovery::Save;
use reslice_plan::rules::StageNames;

use super::files::Epoch;
use super::{MODULES, NAME, SUFFIX, numbering};
use crate::ReadOptions;
use crate::common::model_size;
use crate::common::tensor_parallel::{self, RankFile};

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    let (epoch, others) = Epoch::of(save)?;
    tensor_parallel::first_problem(epoch.absent_files(&others)?)?;
    let grid = epoch.grid();
    let rules = &options.rules;
    tensor_parallel::check_read_options(options, grid.pp)?;
    check_grid(&epoch, options)?;

    let mut ranks = open_ranks(&epoch, options)?;
    let local: Vec<_> = ranks.chunks(grid.tp as usize).map(stage_names).collect();
    let merged = rules.merge_layers(&local)?;
    let mut chunks = 1;
    for names in &local {
        chunks = rules.chunk_count(&names.tensors)?.max(chunks);
    }
    tensor_parallel::check_optimizers(&mut ranks, options, notes)?;

    let mut entries = Vec::new();
    let mut optimizers = Vec::new();
    for (index, group) in ranks.chunks(grid.tp as usize).enumerate() {
        let stage = index as u32;
        if options.stage.is_some_and(|wanted| wanted != stage) {
            continue;
        }
        let local_names = local[index].tensors.iter().map(String::as_str);
        let names: HashMap<_, _> = local_names.zip(&merged[index].tensors).collect();
        let global = |name: &str| {
            names
                .get(name)
                .map_or(name, |global| global.as_str())
                .to_owned()
        };
        let joined = tensor_parallel::join_ranks(group, rules, global, |_, _| None);
        entries.extend(joined.into_iter().map(|entry| (stage, entry)));
        if let Some(optimizer) = group[0].optimizer() {
            optimizers.push(tensor_parallel::with_global_names(optimizer, global));
        }
    }
    let advice = Complaint::unknown_cut(message!(
        "and nothing says how they fit together. If each stage numbers its layers from 0, give {} a file with, for \
         example,\n    [[layers]]\n    name = \"{{n}}.{{rest}}\"",
        Setting::Rules
    ));
    let mut entries = tensor_parallel::join_stages(entries, &advice);
    if options.stage.is_none() {
        numbering::refuse_local_numbers(&mut entries, &merged, rules);
    }
    if chunks > 1 {
        entries = tensor_parallel::sort_by_layer(entries, |name| rules.layer_of(name));
    }

    let root = &ranks[0].root;
    let mut extras = extras(&epoch, root, &merged, chunks);
    extras.asset_folders = vec![save.root.clone()];
    let mut checkpoint = Checkpoint { entries, extras };
    let saved_optimizer = root.get(OPTIMIZER).unwrap_or_default();
    tensor_parallel::record_optimizer(&mut checkpoint, NAME, optimizers, &saved_optimizer)?;
    checkpoint
        .entries
        .retain(|entry| options.state.wants(&entry.role));
    if options.stage.is_none() {
        model_size::check(&checkpoint, notes)?;
    }
    model_size::check_width(&checkpoint, rules, grid.tp, notes)?;
    Ok(checkpoint)
}

fn open_ranks(epoch: &Epoch, options: &ReadOptions) -> Result<Vec<RankFile>> {
    let grid = epoch.grid();
    let places: Vec<_> = grid.places().collect();
    tensor_parallel::load_groups(&places, grid.tp, |&(tp_rank, stage)| {
        let file = epoch.file(tp_rank, stage);
        let root = epoch.open(&file)?;
        let model = tensor_parallel::mapping(&root, MODEL, &file)?;
        let weights = tensor_parallel::weights(&model, "")?;
        let rank = RankFile::new(&file, grid.rank(tp_rank, stage), weights);
        rank.with_root(root, options.state, colossalai::group_of)
    })
}

/// All but the optimizer. `root` is the first rank's file, and `stages` has each stage's names after the rules.
fn extras(epoch: &Epoch, root: &Value, stages: &[StageNames], chunks: u32) -> Extras {
    let grid = epoch.grid();
    let mut extras = Extras::default();
    extras.format = NAME;
    extras.step = Some(epoch.number);
    extras.world_size = Some(grid.tp * grid.pp);
    extras.layout = Some(grid.to_string());
    extras.entries = tensor_parallel::top_level_entries(root);
    extras
        .entries
        .retain(|(key, _)| key != MODEL && key != OPTIMIZER);

    let modules = stages.iter().flat_map(|names| &names.modules);
    let inert = vec![
        (SUFFIX.into(), Value::from(&epoch.suffix)),
        (MODULES.into(), Value::list(modules.map(Value::from))),
    ];
    extras.training = colossalai::read_training(&extras.entries, inert);
    let mut placement = Placement::default();
    placement.virtual_stages = Some(chunks);
    if let [first, .., last] = stages {
        placement.in_first_stage = first.tensors.iter().cloned().collect();
        placement.in_last_stage = last.tensors.iter().cloned().collect();
    }
    grid.record(&mut extras.training, placement);
    extras
}

fn check_grid(epoch: &Epoch, options: &ReadOptions) -> Result<()> {
    let tp = epoch.grid().tp;
    match options.rules.grid_size() {
        Some(size) if size > tp => Err(Error::incomplete(format!(
            "{} is missing; the rules' `grid` has {size} ranks, but there are files for {tp}",
            epoch.file(tp, 0)
        ))),
        Some(size) if size < tp => Err(Error::invalid(format!(
            "the rules' `grid` has {size} ranks, but tp is {tp}"
        ))),
        _ => Ok(()),
    }
}

fn stage_names(group: &[RankFile]) -> StageNames {
    let mut tensors: Vec<_> = group
        .iter()
        .flat_map(RankFile::weights)
        .map(|entry| &entry.name)
        .collect();
    tensors.sort_unstable();
    tensors.dedup();
    let metadata = group[0]
        .root
        .get("model")
        .and_then(|model| model.attr("_metadata")?.entries());
    let path = |(path, _): (Value, Value)| path.as_str().map(str::to_owned);
    let modules = metadata
        .unwrap_or_default()
        .into_iter()
        .filter_map(path)
        .collect();
    StageNames {
        tensors: tensors.into_iter().cloned().collect(),
        modules,
    }
}
