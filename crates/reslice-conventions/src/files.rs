//! Telling the trainers' side files by their names.

use std::fmt::Display;

use reslice_core::{LossKind, Rank};

use crate::{CONVENTIONS, KnownFile, decimal};

const RANK: &str = "{rank}";
const WORLD_SIZE: &str = "{world_size}";

/// What the name of one rank's file says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankFile {
    /// Which of the trainer's files it is.
    pub kind: &'static KnownFile,
    /// The rank that wrote it.
    pub rank: Rank,
    /// The number of ranks, if the name has it.
    pub world_size: Option<Rank>,
}

impl RankFile {
    /// What `name` says, if it is a file of which each rank has its own.
    pub fn parse(name: &str) -> Option<Self> {
        KnownFile::all().find_map(|kind| Self::parse_as(kind, name))
    }

    fn parse_as(kind: &'static KnownFile, name: &str) -> Option<Self> {
        let (start, end) = kind.name.split_once(RANK)?;
        let name = name.strip_suffix(end)?;
        let (world_size, rank) = match start.split_once(WORLD_SIZE) {
            Some((start, between)) => {
                let (world_size, rank) = name.strip_prefix(start)?.split_once(between)?;
                (Some(decimal(world_size)?), rank)
            }
            None => (None, name.strip_prefix(start)?),
        };
        Some(Self {
            kind,
            rank: decimal(rank)?,
            world_size,
        })
    }
}

impl KnownFile {
    /// Those of all trainers.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        CONVENTIONS.iter().flat_map(|trainer| trainer.files)
    }

    /// The one that a file called `name` is.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|kind| match kind.is_per_rank() {
            true => kind.name_if_alone == Some(name) || RankFile::parse_as(kind, name).is_some(),
            false => kind.name == name,
        })
    }

    /// Whether each rank has its own.
    pub fn is_per_rank(&self) -> bool {
        self.name.contains(RANK)
    }

    /// Whether it holds this part of the run.
    pub fn has(&self, part: LossKind) -> bool {
        self.holds.contains(&part)
    }

    /// The name of `rank`'s file in a job of `world_size` ranks.
    pub fn name_for(&self, rank: impl Display, world_size: Rank) -> String {
        match self.name_if_alone {
            Some(name) if world_size == 1 => name.into(),
            _ => self.name_with(rank, world_size),
        }
    }

    /// Its name with any text in place of the two numbers.
    pub fn name_with(&self, rank: impl Display, world_size: impl Display) -> String {
        self.name
            .replace(RANK, &rank.to_string())
            .replace(WORLD_SIZE, &world_size.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_that_is_made_is_read_back() {
        for kind in KnownFile::all() {
            for world_size in [1, 12] {
                let name = kind.name_for(0, world_size);
                assert_eq!(KnownFile::named(&name).unwrap().holds, kind.holds, "{name}");
            }
        }
        let file = RankFile::parse("extra_state_world_size_8_rank_3.pt").unwrap();
        assert_eq!((file.rank, file.world_size), (3, Some(8)));
        assert_eq!(RankFile::parse("rng_state_+1.pth"), None);
    }
}
