//! One rank's file, once it is opened.

use reslice_core::{
    Entry, Error, Location, Notes, Optimizer, Rank, Result, Setting, State, Tensor, Value, message,
};

use super::optimizer::{Grouping, name_state, nameless_state};
use crate::ReadOptions;
use crate::common::support::in_parallel;

/// One rank's tensors, under that rank's own names.
pub(crate) struct RankFile {
    pub(super) file: String,
    pub(super) rank: Rank,
    /// The weights, and then the optimizer's tensors. Empty if `alike` has them.
    entries: Vec<Entry>,
    /// In place of `entries`, if their names are those of the group's first rank.
    alike: Vec<Tensor>,
    weight_count: usize,
    /// The whole file, which only a group's first rank keeps.
    pub(crate) root: Value,
    optimizer: OptimizerState,
}

enum OptimizerState {
    Absent,
    /// Its tensors have names. Only a group's first rank keeps the groups.
    Named(Option<Optimizer>),
    /// With the reason.
    Nameless(String),
}

/// Opens the ranks at `places`, in which each run of `tp` is a tensor-parallel group.
pub(crate) fn load_groups<P: Sync>(
    places: &[P],
    tp: u32,
    load: impl Fn(&P) -> Result<RankFile> + Sync,
) -> Result<Vec<RankFile>> {
    let tp = tp as usize;
    let (first_places, other_places): (Vec<_>, Vec<_>) =
        places.iter().enumerate().partition(|(at, _)| at % tp == 0);
    let firsts = in_parallel(&first_places, |(_, place)| load(place))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let others = in_parallel(&other_places, |(at, place)| -> Result<RankFile> {
        Ok(load(place)?.without_shared(&firsts[at / tp]))
    });
    let mut others = others.into_iter();
    let mut ranks = Vec::with_capacity(places.len());
    for first in firsts {
        ranks.push(first);
        for other in others.by_ref().take(tp - 1) {
            ranks.push(other?);
        }
    }
    Ok(ranks)
}

impl RankFile {
    /// A file that holds a state dict and nothing else.
    pub(crate) fn new(file: &Location, rank: Rank, weights: Vec<Entry>) -> Self {
        let file = file.to_string();
        let weight_count = weights.len();
        let root = Value::none();
        Self {
            file,
            rank,
            entries: weights,
            alike: Vec::new(),
            weight_count,
            root,
            optimizer: OptimizerState::Absent,
        }
    }

    /// Adds the rest of the file, and its optimizer if `state` asks for that.
    pub(crate) fn with_root(
        mut self,
        root: Value,
        state: State,
        grouping: Grouping,
    ) -> Result<Self> {
        let saved = root.get("optimizer").unwrap_or_default();
        self.root = root;
        if state == State::Model || saved.is_none() {
            return Ok(self);
        }
        match name_state(&saved, &self.entries, grouping) {
            Ok((optimizer, tensors)) => self.add_optimizer(optimizer, tensors),
            Err(why) => self.add_nameless_optimizer(&saved, why)?,
        }
        Ok(self)
    }

    pub(crate) fn add_optimizer(&mut self, optimizer: Optimizer, state: Vec<Entry>) {
        self.entries.extend(state);
        self.optimizer = OptimizerState::Named(Some(optimizer));
    }

    /// Adds the dict `saved`, whose state has no names for the reason `why`.
    pub(crate) fn add_nameless_optimizer(&mut self, saved: &Value, why: String) -> Result<()> {
        // Only a save of one rank can do without names.
        if self.rank == 0 {
            self.entries.extend(nameless_state(saved)?);
        }
        self.optimizer = OptimizerState::Nameless(why);
        Ok(())
    }

    /// Declares that the optimizer's tensors have no names, whatever the file seems to hold.
    pub(crate) fn mark_optimizer_nameless(&mut self, why: &str) {
        self.keep_only_weights(OptimizerState::Nameless(why.into()));
    }

    /// Its weights, unless their names are those of its group's first rank.
    pub(crate) fn weights(&self) -> &[Entry] {
        self.entries.get(..self.weight_count).unwrap_or_default()
    }

    pub(crate) fn optimizer(&self) -> Option<&Optimizer> {
        if let OptimizerState::Named(rest) = &self.optimizer {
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
    fn without_shared(mut self, first: &Self) -> Self {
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
        if let OptimizerState::Named(rest) = &mut self.optimizer {
            *rest = None;
        }
        Self {
            root: Value::none(),
            ..self
        }
    }

    fn keep_only_weights(&mut self, optimizer: OptimizerState) {
        self.entries.truncate(self.weight_count);
        self.alike.truncate(self.weight_count);
        self.optimizer = optimizer;
    }
}

/// Keeps the optimizer's state only if every rank's has names. Else it is an error, unless the caller only looks at
/// the save. A save of one rank can do without names.
pub(crate) fn check_optimizers(
    ranks: &mut [RankFile],
    options: &ReadOptions,
    notes: &Notes,
) -> Result<()> {
    if ranks
        .iter()
        .all(|rank| matches!(rank.optimizer, OptimizerState::Absent))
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
        OptimizerState::Absent => Some(format!("{} has no `optimizer`", rank.file)),
        OptimizerState::Nameless(why) if !needs_no_names => Some(format!("{}: {why}", rank.file)),
        _ => None,
    });
    let Some(problem) = problem else {
        return Ok(());
    };
    if !options.best_effort {
        return Err(Error::unsupported(message!(
            "cannot merge the optimizer's state: {problem}; give {} to take the weights alone",
            Setting::State.to("model")
        )));
    }
    notes.warn(format!("the optimizer's state is left out: {problem}"));
    for rank in ranks {
        rank.keep_only_weights(OptimizerState::Absent);
    }
    Ok(())
}
