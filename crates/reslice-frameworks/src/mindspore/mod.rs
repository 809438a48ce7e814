//! MindSpore: a `.ckpt` or safetensors file, rank folders with the strategy that cuts them, and unified folders.
//!
//! Of this family only the [strategies](strategy) are public, as they have commands of their own.

mod by_strategy;
mod contents;
mod files;
mod find;
mod names;
mod origin;
mod ranks;
mod read;
mod roles;
pub mod strategy;
mod unified;
mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Rank, Result, Setting};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use self::contents::Contents;
use self::files::Files;
use self::unified::Unified;
use crate::{Audit, Framework, ReadOptions, Writer};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Unified, &MindSpore];

const NAME: &str = reslice_conventions::mindspore::NAME;

struct MindSpore;

impl Family for MindSpore {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, selection: &Selection) -> Result<Option<Found>> {
        let Some(saves) = find::saves(folder, selection)? else {
            return Ok(None);
        };
        // A suffix asks for that file of every rank, whichever of them the output needs.
        if let ([only], Some(_)) = (saves.as_slice(), &selection.suffix)
            && let Some(problem) = self
                .check(only, Need::Tensors(Default::default()))
                .into_iter()
                .next()
        {
            return Err(problem);
        }
        Ok(Some(Found {
            saves,
            tracker: None,
        }))
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        find::by_file(file)
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        match Files::of(save) {
            Ok(files) => read::check(files, need),
            Err(problem) => vec![problem],
        }
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        let files = Files::of(save)?;
        Ok(files.folders.last().map(|last| last.saturating_add(1)))
    }

    fn rank_path(&self, save: &Save, rank: Rank) -> Result<Location> {
        let files = Files::of(save)?;
        match files.by_rank.get(&rank).map(Vec::as_slice) {
            Some([only]) => Ok(only.clone()),
            Some([part, ..]) => Ok(part.parent()),
            _ if files.folders.is_empty() => Ok(save.path.clone()),
            _ => Err(files.lacking(rank)),
        }
    }
}

impl Framework for MindSpore {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[r"rank_?\d+/([^/]+\.(safetensors|ckpt)|meta\.json)"]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        read::read(save, options, notes)
    }

    fn audit(&self, save: &Save) -> Audit {
        Audit::of_files(&save.files, Contents::checksums)
    }

    fn reshards_to(&self, _: &Save) -> Option<&'static str> {
        Some(write::SAFETENSORS.name)
    }

    fn settings(&self) -> &'static [Setting] {
        &[Setting::Strategy]
    }

    fn preferred_formats(&self) -> &'static [&'static str] {
        &[NAME]
    }

    fn writers(&self) -> &'static [Writer] {
        &[write::CKPT, write::SAFETENSORS]
    }
}
