//! PyTorch Distributed Checkpoint, with the variants of Megatron-core, ByteCheckpoint and Hugging Face's writer.
//!
//! Per-rank FSDP files lie in the same folders and are resharded to DCP, so `fsdp` shares what is exported here.

mod audit;
mod blueprint;
mod bytecheckpoint;
mod check;
mod chunks;
mod data;
mod extras;
mod flatten;
mod hf_shards;
mod index;
mod integrity;
mod lost_shards;
mod megatron;
mod metadata;
mod names;
mod pickled;
mod read;
mod survey;
mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Rank, Result, Setting};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use crate::{Audit, Framework, ReadOptions, Writer};
pub(crate) use audit::audit;
pub(crate) use blueprint::{Blueprint, FolderKeys};
pub(crate) use check::check;
pub(crate) use flatten::bytes_items;
pub(crate) use megatron::is_torch_dist;
pub(crate) use names::{join, state_entry};
pub(crate) use pickled::{Budget, field};
pub(crate) use read::read;
pub(crate) use survey::{Form, Part, Survey};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Dcp];
pub(crate) const NAME: &str = "dcp";

struct Dcp;

impl Family for Dcp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _selection: &Selection) -> Result<Option<Found>> {
        let is_ours = Survey::of(folder)?.is_some_and(|survey| survey.main().form == Form::Dcp);
        Ok(is_ours.then(|| {
            save_in(&folder.location)
                .at_step(extras::unnamed_step(folder))
                .into()
        }))
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        Ok(index::is_dcp_file(&file.name()).then(|| save_in(&file.parent())))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        check(save, need)
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        let survey = Survey::of_save(save)?;
        Ok(index::Index::load(&survey.main().folder)?.world_size)
    }
}

fn save_in(folder: &Location) -> Save {
    Save::new(NAME, folder, folder.clone())
}

impl Framework for Dcp {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[
            r"{parts}(__\d+_\d+\.distcp|(__\d+)?\.metadata|shard-\d+-model-\d+-of-\d+\.safetensors)",
            r"meta\.pt|(iter_\d+|release)/(common\.pt|metadata\.json)",
            r"{parts}integrity\.json",
        ]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        read(save, options, notes)
    }

    fn audit(&self, save: &Save) -> Audit {
        audit(save)
    }

    fn reshards_to(&self, _save: &Save) -> Option<&'static str> {
        Some(NAME)
    }

    fn writers(&self) -> &'static [Writer] {
        const WRITER: Writer = Writer {
            convert: Some(write::convert),
            reshard: Some(write::reshard),
            settings: &[Setting::MaxShardSize, Setting::Wrap],
            ..Writer::named(NAME)
        };
        &[WRITER]
    }
}
