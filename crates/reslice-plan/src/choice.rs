//! Which replica to read, and which to compare it with.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use reslice_core::Rank;

/// How to choose among ranks that hold the same elements. By default, the lowest.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    preferred: Arc<BTreeSet<Rank>>,
    /// Where in a list of replicas to start, so that destination ranks do not all read the same one.
    turn: usize,
    pub(crate) compare: Compare,
}

/// Which copies of the same elements are compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Compare {
    /// None at all.
    Nothing,
    /// Only those of an [`Op::Matching`](reslice_core::Op::Matching), as every choice below does too.
    #[default]
    Matching,
    /// A replica and one other, which `turn` picks.
    OneOther { turn: usize, only_preferred: bool },
    /// All replicas.
    All,
}

impl Choice {
    /// Reads every replica that is there, and fails if two differ.
    pub fn compare_all() -> Self {
        Self {
            compare: Compare::All,
            ..Self::default()
        }
    }

    /// Compares nothing, so that the copies alone say where each element comes from.
    pub fn compare_nothing() -> Self {
        Self {
            compare: Compare::Nothing,
            ..Self::default()
        }
    }

    /// Also compares each replica that is read with one other. Successive values of `turn` go through all of those.
    pub fn comparing_one(&self, turn: usize) -> Self {
        Self {
            compare: Compare::OneOther {
                turn,
                only_preferred: false,
            },
            ..self.clone()
        }
    }

    /// As [`comparing_one`](Self::comparing_one), but only with a rank that is read anyway.
    pub(crate) fn comparing_one_preferred(&self, turn: usize) -> Self {
        Self {
            compare: Compare::OneOther {
                turn,
                only_preferred: true,
            },
            ..self.clone()
        }
    }

    /// Whether every replica is read.
    pub fn compares_all(&self) -> bool {
        self.compare == Compare::All
    }

    /// Prefers few ranks among which each of `groups` has a member. `turn` is the destination rank.
    ///
    /// The least such set is NP-hard to find in general. Serving the smallest group first, by the rank that serves
    /// the most other groups, finds it when groups nest or lie apart, as those of one device matrix do.
    pub fn covering(groups: BTreeSet<Vec<Rank>>, turn: usize) -> Self {
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(Vec::len);
        let mut groups_of: HashMap<Rank, Vec<usize>> = HashMap::new();
        for (index, group) in groups.iter().enumerate() {
            group
                .iter()
                .for_each(|&rank| groups_of.entry(rank).or_default().push(index));
        }
        let mut served = vec![false; groups.len()];
        let mut preferred = BTreeSet::new();
        for (index, group) in groups.iter().enumerate() {
            if served[index] {
                continue;
            }
            let gain = |rank: &Rank| {
                groups_of[rank]
                    .iter()
                    .filter(|&&other| !served[other])
                    .count()
            };
            let Some(most) = group.iter().map(gain).max() else {
                continue;
            };
            let best: Vec<Rank> = group
                .iter()
                .copied()
                .filter(|rank| gain(rank) == most)
                .collect();
            let rank = best[turn % best.len()];
            groups_of[&rank]
                .iter()
                .for_each(|&other| served[other] = true);
            preferred.insert(rank);
        }
        Self {
            preferred: Arc::new(preferred),
            turn,
            compare: Compare::default(),
        }
    }

    /// The ranks that are tried first.
    pub fn preferred(&self) -> &BTreeSet<Rank> {
        &self.preferred
    }

    /// `ranks`, which ascend, in the order in which to try them. The first usually does, so the rest is lazy.
    pub(crate) fn order<'a>(&'a self, ranks: &'a [Rank]) -> impl Iterator<Item = Rank> + 'a {
        let (before, after) = ranks.split_at(self.turn.checked_rem(ranks.len()).unwrap_or(0));
        let in_turn = move || after.iter().chain(before).copied();
        // Whichever list is shorter is the one gone through.
        let is_few = self.preferred.len() < ranks.len();
        let few = self
            .preferred
            .iter()
            .copied()
            .take_while(move |_| is_few)
            .filter(|rank| ranks.binary_search(rank).is_ok());
        let many = in_turn()
            .take_while(move |_| !is_few)
            .filter(|rank| self.preferred.contains(rank));
        few.chain(many)
            .chain(in_turn().filter(|rank| !self.preferred.contains(rank)))
    }

    /// The ranks with which to compare the replica of `chosen`, in the order in which to try them.
    pub(crate) fn others<'a>(
        &'a self,
        ranks: &'a [Rank],
        chosen: Rank,
    ) -> impl Iterator<Item = Rank> + 'a {
        let (count, turn, only_preferred) = match self.compare {
            Compare::OneOther {
                turn,
                only_preferred,
            } => (ranks.len() - 1, turn, only_preferred),
            Compare::All => (ranks.len() - 1, 0, false),
            Compare::Nothing | Compare::Matching => (0, 0, false),
        };
        let next = ranks.partition_point(|&rank| rank <= chosen);
        let others =
            (0..count).map(move |step| ranks[(next + (turn % count + step) % count) % ranks.len()]);
        others.filter(move |rank| !only_preferred || self.preferred.contains(rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covering(groups: &[&[Rank]], turn: usize) -> Vec<Rank> {
        let choice = Choice::covering(groups.iter().map(|group| group.to_vec()).collect(), turn);
        choice.preferred.iter().copied().collect()
    }

    #[test]
    fn successive_turns_compare_with_each_other_holder() {
        let first_other = |turn| {
            Choice::default()
                .comparing_one(turn)
                .others(&[1, 3, 5, 7], 5)
                .next()
        };
        assert_eq!([0, 1, 2, 3].map(first_other), [7, 1, 3, 7].map(Some));
        assert_eq!(
            Choice::default().comparing_one(2).others(&[5], 5).next(),
            None
        );
    }

    #[test]
    fn a_rank_that_is_needed_anyway_serves_the_replicated_tensors() {
        assert_eq!(
            covering(&[&[0, 1, 2, 3, 4, 5, 6, 7], &[2, 6], &[6]], 0),
            [6]
        );
    }

    #[test]
    fn destination_ranks_take_turns_among_replicas() {
        let groups: &[&[Rank]] = &[&[0, 1, 2, 3], &[0, 2]];
        assert_eq!(
            (covering(groups, 0), covering(groups, 1)),
            (vec![0], vec![2])
        );
    }
}
