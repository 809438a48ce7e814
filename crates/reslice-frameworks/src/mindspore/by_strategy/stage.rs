//! Learns which tensors a stage saved. A strategy has no shapes or dtypes, and lists tensors that were not saved.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use reslice_core::{Error, Rank, Result, Tensor};
use reslice_layout::{Layout, Strategy};

use crate::ReadOptions;
use crate::common::support::in_parallel;
use crate::common::support::some_of;
use crate::mindspore::ranks::{RankFile, Ranks};
use crate::mindspore::strategy;

/// What the opened files of one stage show.
pub(super) struct Stage<'a> {
    pub(super) number: u32,
    pub(super) ranks: Range<Rank>,
    /// In the order of the files.
    pub(super) names: Vec<&'a str>,
    first_holders: HashMap<&'a str, &'a RankFile>,
    /// Why a tensor that is in none of the files may yet have been saved.
    pub(super) why_unsure: Option<Error>,
}

/// Opens every file; but for one destination rank, only as many as it takes to know each stage's tensors.
pub(super) fn survey<'a>(
    ranks: &'a Ranks,
    strategy: &Strategy,
    stages: &[u32],
    options: &ReadOptions,
    is_wanted: &(dyn Fn(&str) -> bool + Sync),
) -> Result<Vec<Stage<'a>>> {
    if let Some(rank) = options.rank {
        let target = options
            .to_strategy
            .as_ref()
            .map(strategy::open)
            .transpose()?;
        let needed = strategy::ranks_among(strategy, target.as_ref(), rank, |rank| {
            ranks.is_present(rank)
        })?;
        in_parallel(stages, |&stage| {
            probe(ranks, strategy, stage, &needed, is_wanted)
        });
        // Tensors that are not listed come from the lowest rank, which may have more of them.
        let has_unlisted =
            |(_, file): (Rank, &RankFile)| file.names().any(|name| strategy.get(name).is_none());
        if ranks.sound(0..Rank::MAX).any(has_unlisted) {
            ranks.open_many(&Vec::from_iter(ranks.all().first().copied()));
        }
    } else {
        ranks.open_many(&ranks.all());
    }
    Ok(stages
        .iter()
        .map(|&number| Stage::new(ranks, number, strategy.ranks_of(number)))
        .collect())
}

fn probe(
    ranks: &Ranks,
    strategy: &Strategy,
    stage: u32,
    needed: &BTreeSet<Rank>,
    is_wanted: &(dyn Fn(&str) -> bool + Sync),
) {
    let range = strategy.ranks_of(stage);
    let mut order = ranks.present(range.clone());
    order.sort_by_key(|rank| !needed.contains(rank));
    // `ranks` keeps the faults of files that do not open, for the caller to report.
    let open_one = |among: &[Rank]| {
        for &rank in among {
            if !ranks.is_opened(rank)
                && let Ok(Some(file)) = ranks.open(rank)
            {
                return Some((rank, file));
            }
        }
        None
    };
    let Some((rank, file)) = open_one(&order) else {
        return;
    };
    ranks.open_many(&needed.range(range.clone()).copied().collect::<Vec<_>>());
    let unseen = || -> HashSet<&Layout> {
        let is_unseen = |name: &str| {
            is_wanted(name) && !ranks.sound(range.clone()).any(|(_, file)| file.has(name))
        };
        let listed = strategy
            .tensors()
            .iter()
            .filter_map(|listed| Some((&listed.name, &**listed.in_stage(stage)?)));
        listed
            .filter(|(name, _)| is_unseen(name))
            .map(|(_, layout)| layout)
            .collect()
    };
    let layouts = unseen();
    if layouts.is_empty() {
        return;
    }
    // They were never saved, or this file is cut short, or they were dealt to its replicas. A second file tells.
    let replicas = layouts
        .iter()
        .flat_map(|layout| layout.holders(&layout.block_of(rank)))
        .map(|local| range.start + local);
    let replicas: Vec<Rank> = replicas
        .filter(|&other| other != rank)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    if open_one(&replicas).is_none() && ranks.sound(range.clone()).count() == 1 {
        open_one(&order);
    }
    let has_a_copy = |(other, theirs): (Rank, &RankFile)| {
        let is_copy = |name| {
            strategy
                .get(name)
                .and_then(|listed| listed.in_stage(stage))
                .is_some_and(|layout| {
                    theirs.has(name) && layout.block_of(rank) == layout.block_of(other)
                })
        };
        other != rank && file.names().any(is_copy)
    };
    if unseen().is_empty() || ranks.sound(range.clone()).any(has_a_copy) {
        return;
    }
    ranks.open_many(&replicas);
    if !unseen().is_empty()
        && replicas
            .iter()
            .any(|&other| !matches!(ranks.open(other), Ok(Some(_))))
    {
        ranks.open_many(&order);
    }
}

impl<'a> Stage<'a> {
    fn new(ranks: &'a Ranks, number: u32, range: Range<Rank>) -> Self {
        let mut names = Vec::new();
        let mut first_holders = HashMap::new();
        for (_, file) in ranks.sound(range.clone()) {
            for name in file.names() {
                if let Entry::Vacant(slot) = first_holders.entry(name) {
                    slot.insert(file);
                    names.push(name);
                }
            }
        }
        let is_sparse = |(_, file): (Rank, &RankFile)| {
            file.is_deduplicated || file.names().len() != names.len()
        };
        let why = match ranks.sound(range.clone()).next() {
            None => Some(format!("the strategy lists it in stage {number}")),
            Some(_) => ranks
                .sound(range.clone())
                .any(is_sparse)
                .then(|| "each rank saved only some tensors".into()),
        };
        let why_unsure = why.and_then(|why| {
            let absent: Vec<Rank> = range
                .clone()
                .filter(|&rank| !ranks.is_present(rank))
                .collect();
            let lack = format!(
                "{why}, and {} has no file of this save for rank {}",
                ranks.files.root,
                some_of(&absent)
            );
            ranks
                .faults(range.clone())
                .next()
                .cloned()
                .or((!absent.is_empty()).then_some(Error::incomplete(lack)))
        });
        Self {
            number,
            ranks: range,
            names,
            first_holders,
            why_unsure,
        }
    }

    /// Any rank's piece of `name`, for its dtype and shape.
    pub(super) fn some_piece(&self, name: &str) -> Result<Option<Tensor>> {
        match self.first_holders.get(name) {
            Some(file) => file.tensor(name),
            None => Ok(None),
        }
    }
}
