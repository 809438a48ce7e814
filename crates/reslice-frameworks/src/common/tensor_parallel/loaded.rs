//! One rank's file, once it is opened.

use reslice_core::{Entry, Error, Location, Notes, Rank, Result, State, Tensor, Value};

use super::optimizer::{Grouping, Optimizer, RankOptimizer};
use crate::ReadOptions;
use crate::common::support::in_parallel;

/// One rank's tensors, under that rank's own names.
pub(crate) struct Loaded {
    pub(super) file: String,
    pub(super) rank: Rank,
    /// The weights, and then the optimizer's tensors. Empty if `alike` has them.
    entries: Vec<Entry>,
    /// In place of `entries`, if their names are those of the group's first rank.
    alike: Vec<Tensor>,
    weight_count: usize,
    /// The whole file, which only a group's first rank keeps.
    pub(crate) root: Value,
    optimizer: Held,
}

enum Held {
    Absent,
    /// With all but its tensors, for a group's first rank.
    Named(Option<Optimizer>),
    /// With the reason.
    Nameless(String),
}

/// Opens the ranks at `places`, in which each run of `tp` is a tensor-parallel group.
pub(crate) fn load_groups<P: Sync>(
    places: &[P],
    tp: u32,
    load: impl Fn(&P) -> Result<Loaded> + Sync,
) -> Result<Vec<Loaded>> {
    let tp = tp as usize;
    let (first_places, other_places): (Vec<_>, Vec<_>) =
        places.iter().enumerate().partition(|(at, _)| at % tp == 0);
    let firsts = in_parallel(&first_places, |(_, place)| load(place))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let others = in_parallel(&other_places, |(at, place)| {
        Ok(load(place)?.beside(&firsts[at / tp]))
    });
    let (mut ranks, mut others) = (Vec::with_capacity(places.len()), others.into_iter());
    for first in firsts {
        ranks.push(first);
        others
            .by_ref()
            .take(tp - 1)
            .try_for_each(|other: Result<_>| other.map(|other| ranks.push(other)))?;
    }
    Ok(ranks)
}

impl Loaded {
    /// A file that holds a state dict and nothing else.
    pub(crate) fn new(file: &Location, rank: Rank, weights: Vec<Entry>) -> Self {
        let (file, weight_count, root) = (file.to_string(), weights.len(), Value::none());
        Self {
            file,
            rank,
            entries: weights,
            alike: Vec::new(),
            weight_count,
            root,
            optimizer: Held::Absent,
        }
    }

    /// Adds the rest of the file, and its optimizer if `state` asks for that.
    pub(crate) fn with_root(
        mut self,
        root: Value,
        state: State,
        grouping: Grouping,
    ) -> Result<Self> {
        if let Some(value) = root
            .get("optimizer")
            .filter(|value| state != State::Model && !value.is_none())
        {
            let (tensors, held) = match RankOptimizer::name(&value, &self.entries, grouping) {
                Ok(named) => (named.entries, Held::Named(Some(named.rest))),
                Err(why) if self.rank == 0 => {
                    (RankOptimizer::nameless(&value)?, Held::Nameless(why))
                }
                Err(why) => (Vec::new(), Held::Nameless(why)),
            };
            self.entries.extend(tensors);
            self.optimizer = held;
        }
        Ok(Self { root, ..self })
    }

    /// Declares that the optimizer's tensors have no names, whatever the file seems to hold.
    pub(crate) fn disown_optimizer(&mut self, why: &str) {
        self.keep_only_weights(Held::Nameless(why.into()));
    }

    /// Its weights, unless their names are those of its group's first rank.
    pub(crate) fn weights(&self) -> &[Entry] {
        self.entries.get(..self.weight_count).unwrap_or_default()
    }

    pub(crate) fn optimizer(&self) -> Option<&Optimizer> {
        if let Held::Named(rest) = &self.optimizer {
            rest.as_ref()
        } else {
            None
        }
    }

    /// Its tensors, each with an entry of its name and role. `first` is the first rank of its group.
    pub(super) fn tensors<'a>(
        &'a self,
        first: &'a Self,
    ) -> impl Iterator<Item = (&'a Entry, &'a Tensor)> {
        self.entries
            .iter()
            .map(|entry| (entry, &entry.tensor))
            .chain(first.entries.iter().zip(&self.alike))
    }

    /// Lets go of all that the first rank of its group has too.
    fn beside(mut self, first: &Self) -> Self {
        if self
            .entries
            .iter()
            .map(|entry| &entry.name)
            .eq(first.entries.iter().map(|entry| &entry.name))
        {
            self.alike = std::mem::take(&mut self.entries)
                .iter()
                .map(|entry| entry.tensor.clone())
                .collect();
        }
        if let Held::Named(rest) = &mut self.optimizer {
            *rest = None;
        }
        Self {
            root: Value::none(),
            ..self
        }
    }

    fn keep_only_weights(&mut self, held: Held) {
        self.entries.truncate(self.weight_count);
        self.alike.truncate(self.weight_count);
        self.optimizer = held;
    }
}

/// Keeps the optimizer's state only if every rank's has names. Else it is an error, unless the caller only looks at
/// the save. A save of one rank can do without names.
pub(crate) fn settle_optimizers(
    ranks: &mut [Loaded],
    options: &ReadOptions,
    notes: &Notes,
) -> Result<()> {
    if ranks
        .iter()
        .all(|rank| matches!(rank.optimizer, Held::Absent))
    {
        return match ranks.first() {
            Some(first) if options.state == State::Optimizer => Err(Error::incomplete(format!(
                "{} has no `optimizer`",
                first.file
            ))),
            _ => Ok(()),
        };
    }
    let needs_no_names = matches!(&*ranks, [only] if only.entries.len() > only.weight_count);
    let problem = ranks.iter().find_map(|rank| match &rank.optimizer {
        Held::Absent => Some(format!("{} has no `optimizer`", rank.file)),
        Held::Nameless(why) if !needs_no_names => Some(format!("{}: {why}", rank.file)),
        _ => None,
    });
    let Some(problem) = problem else {
        return Ok(());
    };
    if !options.best_effort {
        return Err(Error::unsupported(format!(
            "cannot merge the optimizer's state: {problem}; give --state model to take the weights alone"
        )));
    }
    notes.warn(format!("the optimizer's state is left out: {problem}"));
    ranks
        .iter_mut()
        .for_each(|rank| rank.keep_only_weights(Held::Absent));
    Ok(())
}
