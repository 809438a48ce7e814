//! Merging the files of one epoch by the user's rules.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{Checkpoint, Complaint, Error, Notes, Result, Value};
use reslice_discovery::Save;
use reslice_plan::rules::StageNames;

use super::files::Epoch;
use super::{NAME, Native, numbering, only_group};
use crate::ReadOptions;
use crate::common::model_size;
use crate::common::tensor_parallel::{self as common, Loaded, Optimizer};

const STAGE_ADVICE: &str = "If each stage numbers its layers from 0, give --rules a file with, for example,\n    \
                            [[layers]]\n    name = \"{n}.{rest}\"";

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    let (epoch, others) = Epoch::of(save)?;
    common::first_problem(epoch.absent_files(&others))?;
    let (grid, rules) = (epoch.grid(), &options.rules);
    common::check_read_options(options, grid.pp)?;
    check_grid(&epoch, options)?;

    let load = |&(column, stage): &(u32, u32)| {
        let file = epoch.file(column, stage);
        let root = epoch.open(&file)?;
        let weights = common::weights(&common::mapping(&root, "model", &file)?, "")?;
        Loaded::new(&file, grid.rank(column, stage), weights).with_root(
            root,
            options.state,
            only_group,
        )
    };
    let mut ranks = common::load_groups(&grid.places().collect::<Vec<_>>(), grid.tp, load)?;
    let local: Vec<_> = ranks.chunks(grid.tp as usize).map(stage_names).collect();
    let merged = rules.merge_layers(&local)?;
    let chunks = local.iter().try_fold(1, |most, names| {
        Ok::<_, Error>(rules.chunk_count(&names.tensors)?.max(most))
    })?;
    common::settle_optimizers(&mut ranks, options, notes)?;

    let (mut entries, mut optimizers, mut stages) = (Vec::new(), Vec::new(), HashMap::new());
    for (stage, (group, (local, merged))) in (0..).zip(
        ranks
            .chunks(grid.tp as usize)
            .zip(local.iter().zip(&merged)),
    ) {
        if options.stage.is_some_and(|wanted| wanted != stage) {
            continue;
        }
        let names: HashMap<_, _> = local
            .tensors
            .iter()
            .map(String::as_str)
            .zip(&merged.tensors)
            .collect();
        let global = move |name: &str| {
            names
                .get(name)
                .map_or(name, |global| global.as_str())
                .to_owned()
        };
        entries.extend(
            common::join_ranks(group, rules, &global, |_, _| None)
                .into_iter()
                .map(|it| (stage, it)),
        );
        optimizers.extend(
            group[0]
                .optimizer()
                .map(|optimizer| (optimizer.clone(), global)),
        );
        merged
            .tensors
            .iter()
            .for_each(|name| stages.entry(name.clone()).or_insert((stage, stage)).1 = stage);
    }
    let advice = Complaint::unknown_cut(format!(
        "and nothing says how they fit together. {STAGE_ADVICE}"
    ));
    let mut checkpoint = Checkpoint {
        entries: common::join_stages(entries, &advice),
        ..Checkpoint::default()
    };
    if options.stage.is_none() {
        numbering::refuse_local_numbers(&mut checkpoint.entries, &merged, rules);
    }
    if chunks > 1 {
        checkpoint.entries = common::sort_by_layer(checkpoint.entries, |name| rules.layer_of(name));
    }
    checkpoint
        .entries
        .retain(|entry| options.state.wants(&entry.role));

    let (extras, optimizer) = (&mut checkpoint.extras, Optimizer::join(optimizers));
    (extras.format, extras.step) = (NAME, Some(epoch.number));
    (extras.world_size, extras.layout) = (Some(ranks.len() as u32), Some(grid.to_string()));
    extras.entries =
        common::other_entries(&ranks[0].root, |key| matches!(key, "model" | "optimizer"));
    extras.entries.extend(
        optimizer
            .as_ref()
            .map(|optimizer| ("param_groups".into(), optimizer.param_groups())),
    );
    extras.asset_folders = vec![save.root.clone()];
    let modules = merged.into_iter().flat_map(|names| names.modules).collect();
    extras.native = Some(Arc::new(Native {
        grid,
        suffix: epoch.suffix,
        chunks,
        modules,
        stages,
        optimizer,
    }));
    if options.stage.is_none() {
        model_size::check(&checkpoint, notes)?;
    }
    model_size::check_width(&checkpoint, rules, grid.tp, notes)?;
    Ok(checkpoint)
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

fn stage_names(group: &[Loaded]) -> StageNames {
    let mut tensors: Vec<_> = group
        .iter()
        .flat_map(Loaded::weights)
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
