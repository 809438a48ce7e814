//! Whole tensors from the pieces that a strategy gave the ranks.

mod fit;
mod stage;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use reslice_conventions::mindspore as convention;
use reslice_core::{
    DType, Entry, Error, Message, Notes, Optional, Piece, Pieces, Rank, Region, Replicas, Result,
    Role, Setting, Tensor, message,
};
use reslice_layout::{Holdings, Layout, Listed, Strategy};

use self::stage::Stage;
use super::files::Files;
use super::ranks::{Held, Ranks};
use super::roles;
use crate::ReadOptions;
use crate::common::replicas::is_named_as_trained;
use crate::common::support::some_of;

fn saved_whole() -> Message {
    message!(
        "they were probably saved whole (integrated_save=True), and then {} must be left out",
        Setting::Strategy
    )
}

/// The stages to read. Leaves only their ranks in `files`, and fails if the strategy is not for these ranks.
pub(super) fn stages(
    files: &mut Files,
    strategy: &Strategy,
    options: &ReadOptions,
) -> Result<Vec<u32>> {
    let described: Vec<u32> = strategy.stages().iter().copied().collect();
    let name = options
        .strategy
        .as_ref()
        .map(ToString::to_string)
        .unwrap_or_default();
    let only = || {
        format!(
            "the strategy {name} describes only stage {}",
            some_of(&described)
        )
    };
    if let Some(stage) = options.stage {
        if !strategy.stages().contains(&stage) {
            return Err(Error::invalid(message!(
                "there is no {}: {}",
                Setting::Stage.to(stage),
                only()
            )));
        }
        files
            .by_rank
            .retain(|rank, _| strategy.ranks_of(stage).contains(rank));
        return Ok(vec![stage]);
    }
    let advice = message!(
        "give the merged strategy or the folder of all ranks' strategies, or pick one stage with {}",
        Setting::Stage
    );
    if (0..)
        .zip(&described)
        .any(|(expected, &stage)| stage != expected)
    {
        return Err(Error::mismatch(message!("{}; {}", only(), advice)));
    }
    let last = strategy.world_size() - 1;
    let highest = files.by_rank.keys().next_back().max(files.folders.last());
    match highest {
        Some(&rank) if rank > last => Err(Error::mismatch(message!(
            "{} has a rank {rank}, but the strategy {name} ends at rank {last}. If it is this run's, {}",
            &files.root,
            advice
        ))),
        _ => Ok(described),
    }
}

/// The listed tensors in the strategy's order, which no absent file can change, and then the others.
pub(super) fn read(
    ranks: &Arc<Ranks>,
    strategy: &Strategy,
    stages: &[u32],
    options: &ReadOptions,
    notes: &Notes,
) -> Result<Vec<Entry>> {
    let is_wanted = |name: &str| {
        options
            .state
            .wants(&convention::role(name, |of| strategy.get(of).is_some()))
    };
    let stages = stage::survey(ranks, strategy, stages, options, &is_wanted)?;
    ranks.check_store()?;
    ranks.check_steps()?;
    let mut tensors = Vec::new();
    let mut unsaved = Vec::new();
    for listed in strategy.tensors() {
        let find = |(number, layout): &'_ (u32, Arc<Layout>)| {
            Some((
                &stages[stages
                    .binary_search_by_key(number, |stage| stage.number)
                    .ok()?],
                layout.clone(),
            ))
        };
        let places: Vec<_> = listed.layouts.iter().filter_map(find).collect();
        match whole(ranks, listed, &places) {
            Ok(Some(tensor)) => tensors.push((listed.name.clone(), tensor)),
            Ok(None) if places.is_empty() => {}
            Ok(None) => unsaved.push(listed.name.as_str()),
            Err(why) => {
                let shape = listed.shape.clone().unwrap_or_default();
                tensors.push((listed.name.clone(), Tensor::refused(DType::F32, shape, why)));
            }
        }
    }
    if tensors.is_empty() {
        let names: Vec<_> = strategy
            .tensors()
            .iter()
            .map(|listed| &listed.name)
            .collect();
        let root = &ranks.files.root;
        return Err(Error::mismatch(format!(
            "the strategy is not that of {root}, whose files have none of {}",
            some_of(&names)
        )));
    }
    let mut seen = HashSet::new();
    for stage in &stages {
        for &name in &stage.names {
            if strategy.get(name).is_some() || !seen.insert(name) {
                continue;
            }
            let is_compared = options.rank.is_none() && is_replicated_weight(name, strategy);
            tensors.extend(
                unlisted(ranks, stage, name, is_compared)?.map(|tensor| (name.to_owned(), tensor)),
            );
        }
    }
    tensors.extend(fit::unsaved(&unsaved, strategy, options.state, notes)?);
    if let Some(fault) = ranks.faults(0..Rank::MAX).next() {
        notes.warn(message!("one rank's file cannot be used: {}", fault));
    }
    fit::check_pieces_differ(ranks, strategy)?;
    fit::refuse_unlisted_pieces(&mut tensors, strategy);
    Ok(roles::entries(tensors, options.state, |name| {
        strategy.get(name).is_some()
    }))
}

/// From the lowest stage that saved it. `None` if none did.
fn whole(
    ranks: &Arc<Ranks>,
    listed: &Listed,
    places: &[(&Stage, Arc<Layout>)],
) -> Result<Option<Tensor>> {
    for (stage, layout) in places {
        let Some(piece) = stage.some_piece(&listed.name)? else {
            continue;
        };
        if piece.refusal().is_some() {
            return Ok(Some(piece));
        }
        let shape = layout.whole_shape(piece.shape())?;
        if let Some(recorded) = listed
            .shape
            .as_ref()
            .filter(|recorded| !layout.is_whole() && **recorded != shape)
        {
            let hint = if recorded == piece.shape() {
                saved_whole()
            } else {
                "is it this run's strategy?".into()
            };
            let found = format!(
                "pieces of {:?} make {shape:?}, but the strategy says {recorded:?}",
                piece.shape()
            );
            return Err(Error::mismatch(message!("{found}: {}", hint)));
        }
        let held = Held::new(ranks, &listed.name);
        return layout
            .join(stage.ranks.start, piece.dtype(), shape, held)
            .map(Some);
    }
    match places
        .iter()
        .find_map(|(stage, _)| stage.why_unsure.clone())
    {
        Some(why) => Err(why),
        None => Ok(None),
    }
}

/// Whether the unlisted tensor `name` is a weight, or the state of one that the strategy does not cut.
fn is_replicated_weight(name: &str, strategy: &Strategy) -> bool {
    let is_whole = |listed: &Listed| listed.layouts.iter().all(|(_, layout)| layout.is_whole());
    let is_trained = match convention::role(name, |of| strategy.get(of).is_some()) {
        Role::State { of, .. } => strategy.get(&of).is_some_and(is_whole),
        _ => is_named_as_trained(name),
    };
    is_trained && !convention::may_differ_among_ranks(name)
}

fn unlisted(
    ranks: &Arc<Ranks>,
    stage: &Stage,
    name: &str,
    is_compared: bool,
) -> Result<Option<Tensor>> {
    let whole = |copy: Tensor| match copy.refusal() {
        Some(_) => Ok(copy),
        None if is_compared => {
            let holders = Unlisted {
                held: Held::new(ranks, name),
                among: stage.ranks.clone(),
            };
            Tensor::any_replica(copy.dtype(), copy.shape().into(), holders)
        }
        None => {
            let held = Held::new(ranks, name);
            let lowest = Lowest {
                held,
                among: stage.ranks.clone(),
                found: OnceLock::new(),
            };
            Tensor::from_pieces(copy.dtype(), copy.shape().into(), lowest)
        }
    };
    stage.some_piece(name)?.map(whole).transpose()
}

/// A weight that no strategy lists, and that every rank of its stage therefore holds whole.
struct Unlisted {
    held: Held,
    among: std::ops::Range<Rank>,
}

impl Replicas for Unlisted {
    fn ranks(&self) -> Vec<Rank> {
        self.held.ranks.present(self.among.clone())
    }

    fn load(&self, rank: Rank) -> Result<Option<Tensor>> {
        self.held.load(rank)
    }

    fn absent(&self) -> Error {
        self.held.absent(&self.ranks())
    }
}

/// Any other tensor that no strategy lists. Nothing says that the copies are equal, so it is the lowest rank's.
struct Lowest {
    held: Held,
    among: std::ops::Range<Rank>,
    found: OnceLock<Result<Piece>>,
}

impl Lowest {
    fn find(&self) -> Result<Piece> {
        let ranks = &self.held.ranks;
        let present = ranks.present(self.among.clone());
        for &rank in &present {
            if let Some(data) = self.held.load(rank).optional()?.flatten() {
                return Ok(Piece {
                    region: Region::whole(data.shape()),
                    data,
                    rank: Some(rank),
                });
            }
        }
        Err(ranks.absent(&present))
    }
}

impl Pieces for Lowest {
    fn within(&self, _: &Region) -> Result<Vec<Piece>> {
        Ok(vec![self.found.get_or_init(|| self.find()).clone()?])
    }
}
