//! PyTorch Distributed Checkpoint, with the variants of Megatron-core, ByteCheckpoint and Hugging Face's writer.
//!
//! This module knows single DCP folders. [`distributed`] finds them in a save, and handles what lies around them.

mod audit;
mod bytecheckpoint;
mod check;
mod chunks;
mod data;
mod extras;
mod hf_shards;
mod index;
mod integrity;
mod lost_shards;
mod megatron;
mod metadata;
mod names;
mod read;
mod recent;
mod run_config;
mod write;

use reslice_core::{
    Checkpoint, Error, KeyStyle, Location, Notes, Output, Rank, Result, Setting, State,
};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_handover::Handover;

use crate::common::distributed::{self, Form, Part, PartContents, PartReader, Survey};
use crate::{Audit, Framework, ReadOptions, Writer};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Dcp];
const NAME: &str = "dcp";

struct Dcp;

impl Family for Dcp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _selection: &Selection) -> Result<Option<Found>> {
        let survey = Survey::of(folder)?.filter(|survey| survey.main().form == Form::Dcp);
        let Some(survey) = survey else {
            return Ok(None);
        };
        let mut save = save_in(&folder.location).at_step(extras::unnamed_step(folder)?);
        save.weights_folder = survey.weights_folder()?;
        Ok(Some(save.into()))
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        Ok(index::is_dcp_file(&file.name()).then(|| save_in(&file.parent())))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        distributed::check(save, need)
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
        let mut checkpoint = distributed::read(save, options, notes)?;
        let nesting = checkpoint.extras.nesting.as_ref();
        if options.state == State::Model || nesting.is_none_or(|it| it.style != KeyStyle::Megatron)
        {
            return Ok(checkpoint);
        }
        // Megatron's state is laid out by the weights, and proven against them.
        let mut weights = checkpoint.entries.clone();
        if options.state == State::Optimizer {
            weights = distributed::read(save, &ReadOptions::default(), &notes.quiet())?.entries;
        }
        weights.retain(|entry| entry.role.is_model());
        crate::read_dist_optimizer(&mut checkpoint, &weights, options, notes)?;
        Ok(checkpoint)
    }

    fn audit(&self, save: &Save) -> Audit {
        distributed::audit(save)
    }

    fn names_in(&self, file: &Location) -> Option<reslice_pickle::Audit> {
        recent::names_in(file)
    }

    fn reshards_to(&self, _save: &Save) -> Option<&'static str> {
        Some(NAME)
    }

    fn write_like(&self, template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
        write::like::write(template, handover, notes)
    }

    fn writers(&self) -> &'static [Writer] {
        const WRITER: Writer = Writer {
            convert: Some(write::convert),
            reshard: Some(write::reshard),
            settings: &[Setting::MaxShardSize, Setting::Wrap],
            form: Some(reslice_models::Form::Memory),
            ..Writer::named(NAME)
        };
        &[WRITER]
    }
}

/// The folders of a save that are DCP.
pub(crate) struct DcpFolders;

impl PartReader for DcpFolders {
    fn recognizes(&self, folder: &Folder) -> bool {
        // Megatron's other backends are claimed too, so as to be refused by name.
        let is_megatrons =
            folder.has_file(megatron::COMMON_FILE) && folder.has_file(megatron::CONFIG_FILE);
        is_megatrons || folder.files().any(index::is_dcp_file)
    }

    fn owns(&self, file_name: &str) -> bool {
        index::is_dcp_file(file_name)
    }

    fn check(&self, part: &Part, need: Need, problems: &mut Vec<Error>) -> Option<Rank> {
        check::check(&part.folder, need, problems)
    }

    fn audit(&self, part: &Part, audit: &mut Audit) {
        audit::audit(&part.folder, audit);
    }

    fn read(
        &self,
        main: &Part,
        optimizer: Option<&Part>,
        options: &ReadOptions,
        notes: &Notes,
    ) -> Result<PartContents> {
        read::read(main, optimizer, options.state, notes)
    }
}
