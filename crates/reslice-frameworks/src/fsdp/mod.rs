//! One `torch.save` file for each FSDP rank, holding DTensors or ShardedTensors, as verl, Accelerate and
//! torchtitan write them.
//!
//! The folders around these files are those of DCP saves, so [`distributed`] finds them and their side files.

mod files;
mod holding;
mod merge;
mod read;
mod shards;
mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Output, Rank, Result};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_handover::Handover;

use crate::common::distributed::{self, Form, Part, PartContents, PartReader, Survey};
use crate::{Audit, Framework, ReadOptions, Writer};
use files::{Kind, RankFiles, Scheme};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Fsdp];
const NAME: &str = "fsdp";

struct Fsdp;

impl Family for Fsdp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _selection: &Selection) -> Result<Option<Found>> {
        let is_ours =
            Survey::of(folder)?.is_some_and(|survey| survey.main().form == Form::RankFiles);
        Ok(is_ours.then(|| save_in(&folder.location).into()))
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        Ok(files::stands_for_folder(file)?.then(|| save_in(&file.parent())))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        distributed::check(save, need)
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        Ok(Some(rank_files(save)?.world_size))
    }

    fn rank_path(&self, save: &Save, rank: Rank) -> Result<Location> {
        let files = rank_files(save)?;
        if rank >= files.world_size {
            return Err(Error::invalid(format!(
                "{} has {} ranks, so no rank {rank}",
                save.path, files.world_size
            )));
        }
        Ok(files.file_of(Kind::Model, rank))
    }
}

fn save_in(folder: &Location) -> Save {
    Save::new(NAME, folder, folder.clone())
}

fn rank_files(save: &Save) -> Result<RankFiles> {
    RankFiles::list(&Survey::of_save(save)?.main().folder)
}

impl Framework for Fsdp {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[
            r"{parts}(model|optim)_world_size_\d+_rank_\d+\.pt",
            r"{parts}(pytorch_model_fsdp|optimizer)(_\d+)?_rank\d+\.bin",
        ]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        distributed::read(save, options, notes)
    }

    fn audit(&self, save: &Save) -> Audit {
        distributed::audit(save)
    }

    /// verl loads only its own files. The other trainers load DCP too, which fits any mesh.
    fn reshards_to(&self, save: &Save) -> Option<&'static str> {
        match rank_files(save).map(|files| files.scheme) {
            Ok(Scheme::Accelerate | Scheme::Torchtitan) => Some("dcp"),
            // The reader reports a folder that cannot be listed.
            Ok(Scheme::Verl(_)) | Err(_) => Some(NAME),
        }
    }

    fn writers(&self) -> &'static [Writer] {
        &[write::WRITER]
    }

    fn write_like(&self, template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
        write::like::write(template, handover, notes)
    }
}

/// The folders of a save that have a file for each rank.
pub(crate) struct RankFolders;

impl PartReader for RankFolders {
    fn recognizes(&self, folder: &Folder) -> bool {
        files::is_a_save(folder)
    }

    fn owns(&self, file_name: &str) -> bool {
        files::is_rank_file(file_name)
    }

    fn check(&self, part: &Part, need: Need, problems: &mut Vec<Error>) -> Option<Rank> {
        files::check_part(part, need, problems)
    }

    fn audit(&self, part: &Part, audit: &mut Audit) {
        let names = part.folder.files().filter(|name| files::is_rank_file(name));
        let files: Vec<Location> = names.map(|name| part.folder.location.join(name)).collect();
        let found = Audit::of_files(&files, |file| distributed::checksums_in(file.open()?));
        audit.checksums.extend(found.checksums);
        audit.problems.extend(found.problems);
    }

    fn read(
        &self,
        main: &Part,
        _optimizer: Option<&Part>,
        options: &ReadOptions,
        notes: &Notes,
    ) -> Result<PartContents> {
        read::read(main, options, notes)
    }
}
