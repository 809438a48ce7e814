//! The files of one epoch, and whether they are all there.

use std::collections::{BTreeMap, BTreeSet};

use reslice_core::{Error, Location, Optional, Result, Value};
use reslice_discovery::{Folder, Save};

use crate::common::tensor_parallel::{self, ABSENT_FILES_SHOWN, ParallelSizes, RANK_LIMIT};

pub(super) struct FileName<'a> {
    pub(super) epoch: u64,
    pub(super) tp_rank: u32,
    pub(super) stage: u32,
    pub(super) suffix: &'a str,
}

impl<'a> FileName<'a> {
    pub(super) fn parse(name: &'a str) -> Option<Self> {
        let (epoch, rest) = leading_number(name.strip_suffix(".pt")?.strip_prefix("epoch")?)?;
        let (tp_rank, rest) = leading_number(rest.strip_prefix("-tp")?)?;
        let (stage, suffix) = leading_number(rest.strip_prefix("-pp")?)?;
        let small = |number: u64| (number < RANK_LIMIT).then_some(number as u32);
        Some(Self {
            epoch,
            tp_rank: small(tp_rank)?,
            stage: small(stage)?,
            suffix,
        })
    }

    /// The suffix comes off first, since it may start with a digit.
    fn with_suffix(name: &str, suffix: &'a str) -> Option<Self> {
        let plain = format!("{}.pt", name.strip_suffix(".pt")?.strip_suffix(suffix)?);
        let FileName {
            epoch,
            tp_rank,
            stage,
            suffix: "",
        } = FileName::parse(&plain)?
        else {
            return None;
        };
        Some(Self {
            epoch,
            tp_rank,
            stage,
            suffix,
        })
    }
}

impl std::fmt::Display for FileName<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "epoch{}-tp{}-pp{}{}.pt",
            self.epoch, self.tp_rank, self.stage, self.suffix
        )
    }
}

/// Numbers are not padded, so one that starts with 0 is 0.
fn leading_number(text: &str) -> Option<(u64, &str)> {
    let digits = if text.starts_with('0') {
        1
    } else {
        text.bytes().take_while(u8::is_ascii_digit).count()
    };
    Some((text[..digits].parse().ok()?, &text[digits..]))
}

pub(super) struct Epoch {
    folder: Location,
    pub(super) number: u64,
    pub(super) suffix: String,
    /// The (stage, tensor-parallel rank) of each file that is there.
    present: BTreeSet<(u32, u32)>,
}

impl Epoch {
    /// Newest first.
    pub(super) fn all(folder: &Folder, suffix: &str) -> Vec<Self> {
        let mut epochs = BTreeMap::<u64, BTreeSet<_>>::new();
        for name in folder
            .files()
            .filter_map(|name| FileName::with_suffix(name, suffix))
        {
            epochs
                .entry(name.epoch)
                .or_default()
                .insert((name.stage, name.tp_rank));
        }
        let epoch = |(number, present)| Self {
            folder: folder.location.clone(),
            number,
            suffix: suffix.into(),
            present,
        };
        epochs.into_iter().rev().map(epoch).collect()
    }

    /// The epoch of which `file` is one rank's, and the other epochs beside it.
    pub(super) fn around(file: &Location) -> Result<Option<(Self, Vec<Self>)>> {
        let name = file.name();
        let Some(name) = FileName::parse(&name) else {
            return Ok(None);
        };
        let mut epochs = Self::all(&Folder::list(&file.parent())?, name.suffix);
        let Some(index) = epochs.iter().position(|epoch| epoch.number == name.epoch) else {
            return Ok(None);
        };
        let own = epochs.remove(index);
        Ok(Some((own, epochs)))
    }

    pub(super) fn of(save: &Save) -> Result<(Self, Vec<Self>)> {
        Self::around(&save.path)?.ok_or_else(|| Error::incomplete(format!("{} is gone", save.path)))
    }

    pub(super) fn save(&self) -> Save {
        let mut save =
            Save::new(super::NAME, &self.folder, self.file(0, 0)).at_step(Some(self.number));
        save.tag = format!("epoch{}", self.number);
        save.files = self
            .present
            .iter()
            .map(|&(stage, tp_rank)| self.file(tp_rank, stage))
            .collect();
        save
    }

    pub(super) fn file(&self, tp_rank: u32, stage: u32) -> Location {
        self.folder.join(
            FileName {
                epoch: self.number,
                tp_rank,
                stage,
                suffix: &self.suffix,
            }
            .to_string(),
        )
    }

    /// The smallest rectangle that holds the ranks that are there.
    pub(super) fn grid(&self) -> ParallelSizes {
        let widen = |grid: ParallelSizes, &(stage, tp_rank): &(u32, u32)| ParallelSizes {
            tp: grid.tp.max(tp_rank + 1),
            pp: grid.pp.max(stage + 1),
        };
        self.present.iter().fold(ParallelSizes::ONE, widen)
    }

    /// No file records the layout, so the loss of all the highest ranks shows only against another epoch: the nearest
    /// that has more ranks, if its first rank has the same tensors.
    pub(super) fn absent_files(&self, others: &[Self]) -> Result<Vec<Error>> {
        let has_more = |other: &&Self| {
            self.present.len() < other.present.len() && self.present.is_subset(&other.present)
        };

        let nearest = others
            .iter()
            .filter(has_more)
            .min_by_key(|other| (other.number.abs_diff(self.number), other.number));
        let mut grid = self.grid();
        let mut evidence = "the other files".to_owned();
        if let Some(other) = nearest
            && self.is_same_job(other)?
        {
            grid = other.grid();
            evidence = format!("epoch {}", other.number);
        }
        let absent = grid
            .places()
            .filter(|&(tp_rank, stage)| !self.present.contains(&(stage, tp_rank)));
        let problem = |(tp_rank, stage)| {
            Error::incomplete(format!(
                "{} is missing; by {evidence} the job had {grid}",
                self.file(tp_rank, stage)
            ))
        };
        Ok(absent.take(ABSENT_FILES_SHOWN).map(problem).collect())
    }

    /// The content of one of its files, which has a model and is of this epoch.
    pub(super) fn open(&self, file: &Location) -> Result<Value> {
        let root = tensor_parallel::open(file)?;
        tensor_parallel::mapping(&root, "model", file)?;
        match root.get("epoch") {
            Some(epoch) if epoch.as_u64() == Some(self.number) => Ok(root),
            Some(epoch) => Err(Error::mismatch(format!(
                "{file} holds epoch {epoch:?}, not {}",
                self.number
            ))),
            None => Err(Error::damaged(file, "it has no `epoch`")),
        }
    }

    fn is_same_job(&self, other: &Self) -> Result<bool> {
        let Some(shapes) = self.first_shapes().optional()? else {
            return Ok(false);
        };
        Ok(other.first_shapes().optional()? == Some(shapes))
    }

    fn first_shapes(&self) -> Result<Vec<(String, Vec<u64>)>> {
        let root = self.open(&self.file(0, 0))?;
        let weights = tensor_parallel::weights(&root.get("model").unwrap_or_default(), "")?;
        let shapes = weights
            .into_iter()
            .map(|entry| (entry.name, entry.tensor.shape().to_vec()));
        Ok(shapes.collect())
    }
}
