//! ColossalAI 0.0.1 to 0.1.1: `epoch{N}-tp{t}-pp{p}{suffix}.pt`, all in one folder.

mod files;
mod numbering;
mod read;
mod write;

use std::collections::{BTreeSet, HashSet};

use reslice_core::{Checkpoint, Error, Location, Notes, Rank, Result, Setting, State, message};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use crate::common::support::in_parallel;
use crate::common::tensor_parallel;
use crate::{Audit, Framework, ReadOptions, Writer};
use files::{Epoch, FileName};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&ColossalAi];
const NAME: &str = reslice_conventions::colossalai::NAME;
/// The remainder's key for the text that ends each file's stem.
const SUFFIX: &str = "suffix";
/// The remainder's key for the paths of the model's modules, which show layers without tensors.
const MODULES: &str = "modules";

struct ColossalAi;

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
            let folder = &folder.location;
            let present = suffixes.iter().take(10).collect::<Vec<_>>();
            return Err(Error::no_save(message!(
                "{folder} holds no save with the suffix {suffix:?}; give {} with one of {present:?}",
                Setting::Suffix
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
        let mut problems = epoch
            .absent_files(&others)
            .unwrap_or_else(|problem| vec![problem]);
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
        saves.collect::<HashSet<_>>().len()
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
