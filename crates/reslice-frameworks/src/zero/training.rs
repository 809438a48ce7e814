//! The state of a save's run, in the neutral form.

use std::collections::HashSet;

use reslice_conventions::{deepspeed, torch};
use reslice_core::{Grid, Group, Member, Optimizer, Training};

use super::groups;
use super::opened::Opened;
use super::optimizer_file::Scalar;

/// All but the optimizer's groups and the remainder, which are needed only to resume.
pub(super) fn summary(run: &Opened) -> Training {
    let mut training = deepspeed::read_engine(&run.first().model.root, run.grid.dp.into());
    let scaled = match &run.first().optimizer {
        Some(optimizer) => optimizer.zero.clone(),
        None => run.first().model.get("optimizer").unwrap_or_default(),
    };
    training.loss_scale = deepspeed::read_loss_scale(&scaled);

    let mut grid = Grid::default();
    grid.dp = Some(run.grid.dp);
    grid.tp = run.grid.tp;
    grid.pp = run.grid.pp;
    grid.ep = run.expert_ranks();
    training.grid = Some(grid);
    training
}

/// The optimizer, with the same group of all pipeline stages as one.
pub(super) fn optimizer(run: &Opened) -> Option<Optimizer> {
    if run.first().optimizer.is_none() {
        return numbered_optimizer(run);
    }
    let is_uneven = run.has_uneven_stages();
    let mut groups: Vec<Group> = Vec::new();
    // A parameter that is tied across stages comes once.
    let mut seen = HashSet::new();
    for stage in run.optimizers_of(0) {
        let first = if is_uneven { groups.len() } else { 0 };
        for (index, saved) in (first..).zip(&stage.groups) {
            if index == groups.len() {
                groups.push(empty_group(saved));
            }
            for param in saved.parts.iter().flatten() {
                if seen.insert(&param.name) {
                    groups[index].members.push(member(&param.name, saved));
                }
            }
        }
    }
    Some(torch::optimizer_of(groups))
}

/// Without ZeRO, an fp32 job saves torch's own state dict.
fn numbered_optimizer(run: &Opened) -> Option<Optimizer> {
    let [shard] = &run.shards[..] else {
        return None;
    };
    torch::read_optimizer(&shard.model.get("optimizer")?.get(torch::PARAM_GROUPS)?)
}

fn empty_group(saved: &groups::Group) -> Group {
    let mut group = saved
        .settings
        .as_ref()
        .and_then(torch::read_group)
        .unwrap_or_default();
    // They are the numbers of flat tensors.
    group.members.clear();
    if let Some(step) = saved.step().and_then(Scalar::number) {
        group.step = Some(step as u64);
    }
    group
}

fn member(name: &str, group: &groups::Group) -> Member {
    let mut member = Member::named(name);
    for (key, scalar) in &group.scalars {
        if let Scalar::Plain(value) = scalar {
            member.plain_state.push((key.clone(), value.clone()));
        }
    }
    member
}
