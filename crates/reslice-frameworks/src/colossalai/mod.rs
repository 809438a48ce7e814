//! ColossalAI 0.0.1 to 0.1.1: `epoch{N}-tp{t}-pp{p}{suffix}.pt`, all in one folder.

mod files;
mod numbering;
mod read;
mod write;

use std::collections::{BTreeSet, HashMap};

use reslice_core::{Checkpoint, Entry, Error, Location, Notes, Rank, Result, State, Value};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use crate::common::support::in_parallel;
use crate::common::tensor_parallel::{self, Grid, Optimizer};
use crate::{Audit, Framework, ReadOptions, Writer};
use files::{Epoch, FileName};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&ColossalAi];
const NAME: &str = "colossalai";

struct ColossalAi;

/// What the writer needs of a save that was read.
struct Native {
    grid: Grid,
    suffix: String,
    chunks: u32,
    /// The paths of the model's modules, which show layers without tensors.
    modules: Vec<String>,
    /// The first and the last stage that held each tensor.
    stages: HashMap<String, (u32, u32)>,
    optimizer: Option<Optimizer>,
}

/// Numbers follow the state dict only if there is one group.
fn only_group(groups: &[Value], _: &Entry) -> Option<usize> {
    (groups.len() == 1).then_some(0)
}

impl Family for ColossalAi {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, selection: &Selection) -> Result<Option<Found>> {
        let suffixes: BTreeSet<_> = folder
            .files()
            .filter_map(FileName::parse)
            .map(|name| name.suffix)
            .collect();
        if suffixes.is_empty() {
            return Ok(None);
        }
        let suffix = selection.suffix.as_deref().unwrap_or_default();
        let saves: Vec<_> = Epoch::all(folder, suffix).iter().map(Epoch::save).collect();
        if saves.is_empty() {
            let (folder, present) = (
                &folder.location,
                suffixes.iter().take(10).collect::<Vec<_>>(),
            );
            return Err(Error::no_save(format!(
                "{folder} holds no save with the suffix {suffix:?}; give --suffix with one of {present:?}"
            )));
        }
        Ok(Some(Found {
            saves,
            tracker: None,
        }))
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        Ok(Epoch::around(file)?.map(|(epoch, _)| epoch.save()))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        let (epoch, others) = match Epoch::of(save) {
            Ok(found) => found,
            Err(problem) => return vec![problem],
        };
        let mut problems = epoch.absent_files(&others);
        let has_optimizer = |file: &Location| {
            Ok(epoch
                .open(file)?
                .get("optimizer")
                .is_some_and(|it| !it.is_none()))
        };
        let opened: Vec<Result<bool>> = in_parallel(&save.files, has_optimizer);
        let is_needed = match need {
            Need::Tensors(State::Model) => false,
            Need::Tensors(State::Optimizer) => true,
            Need::Tensors(State::All) | Need::Resume => {
                opened.iter().any(|found| matches!(found, Ok(true)))
            }
        };
        for (file, found) in save.files.iter().zip(opened) {
            match found {
                Ok(false) if is_needed => {
                    problems.push(Error::incomplete(format!("{file} has no `optimizer`")))
                }
                found => problems.extend(found.err()),
            }
        }
        problems
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        Ok(save.files.len().try_into().ok())
    }

    fn rank_path(&self, save: &Save, rank: Rank) -> Result<Location> {
        let (epoch, _) = Epoch::of(save)?;
        let grid = epoch.grid();
        if u64::from(rank) >= grid.size() {
            return Err(Error::invalid(format!(
                "{} was saved with {grid}, so it has no rank {rank}",
                save.path
            )));
        }
        Ok(epoch.file(rank % grid.tp, rank / grid.tp))
    }
}

impl Framework for ColossalAi {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[r"epoch\d+-tp\d+-pp\d+[^/]*\.pt"]
    }

    fn saves_among(&self, folder: &Folder) -> usize {
        let saves = folder
            .files()
            .filter_map(FileName::parse)
            .map(|name| (name.epoch, name.suffix));
        saves.collect::<std::collections::HashSet<_>>().len()
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        read::read(save, options, notes)
    }

    fn audit(&self, save: &Save) -> Audit {
        tensor_parallel::audit(&save.files)
    }

    fn reshards_to(&self, _: &Save) -> Option<&'static str> {
        Some(NAME)
    }

    fn writers(&self) -> &'static [Writer] {
        &[write::WRITER]
    }
}
