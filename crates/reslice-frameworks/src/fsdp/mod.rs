//! One `torch.save` file for each FSDP rank, holding DTensors or ShardedTensors, as verl and Accelerate write them.
//!
//! The folders around these files are those of DCP saves, so `dcp` finds them and sees to their side files.

mod files;
mod holding;
mod merge;
mod read;
mod shards;

use reslice_core::{Checkpoint, Error, Location, Notes, Rank, Result};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use crate::dcp::{self, Form, Survey};
use crate::{Audit, Framework, ReadOptions};
use files::{Kind, RankFiles};
pub(crate) use files::{check_part, is_rank_file, is_sign};
pub(crate) use read::read_part;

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
        Ok(is_rank_file(&file.name()).then(|| save_in(&file.parent())))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        dcp::check(save, need)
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
        dcp::read(save, options, notes)
    }

    fn audit(&self, save: &Save) -> Audit {
        dcp::audit(save)
    }

    /// These pickles are tied to one version of torch, so they are not written again.
    fn reshards_to(&self, _save: &Save) -> Option<&'static str> {
        Some(dcp::NAME)
    }
}
