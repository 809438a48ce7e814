//! DeepSpeed: ZeRO saves of every stage, and Universal checkpoints.
//!
//! A *shard* is what one model-parallel rank (`mp_rank_MM`) saved over all its data-parallel ranks. `run` opens and
//! checks the shards, `state_dict` names their tensors, `read` joins them, and `write` cuts them anew.

mod affine;
mod config;
mod cut;
mod experts;
mod files;
mod find;
mod frozen;
mod grid;
mod groups;
mod model_file;
mod optimizer_file;
mod pieces;
mod pipeline;
mod problems;
mod read;
mod run;
mod side_files;
mod slices;
mod state_dict;
mod universal;
mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Rank, Result, State};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_torch_zip::Archive;

use crate::{Audit, Framework, ReadOptions, Writer};
use run::Run;

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Zero];

const ZERO: &str = "zero";
const UNIVERSAL: &str = "deepspeed-universal";

static WRITERS: &[Writer] = &[
    Writer { name: ZERO, default_state: State::All, convert: None, reshard: Some(write::zero) },
    Writer {
        name: UNIVERSAL,
        default_state: State::All,
        convert: Some(write::universal),
        reshard: Some(write::universal),
    },
];

struct Zero;

impl Family for Zero {
    fn name(&self) -> &'static str {
        ZERO
    }

    fn find(&self, folder: &Folder, selection: &Selection) -> Result<Option<Found>> {
        find::in_folder(folder, selection)
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        find::by_file(file)
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        Run::open(&save.path, need).map_or_else(|problems| problems.0, |run| run.damaged_tensors(need))
    }

    fn world_size(&self, save: &Save) -> Option<Rank> {
        let model = files::Files::list(&save.path).ok()?.first_model_file()?;
        let model = model_file::ModelFile::open(&model).ok()?;
        model.count("dp_world_size").ok()??.checked_mul(model.count("mp_world_size").ok()?.unwrap_or(1))
    }
}

impl Framework for Zero {
    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        read::read(save, options, notes)
    }

    fn audit(&self, save: &Save) -> Audit {
        match files::torch_files(&save.path) {
            Ok(files) => Audit::of_files(&files, |file| Ok(Archive::open(file.open()?)?.checksums())),
            Err(problem) => Audit { problems: vec![problem], ..Audit::default() },
        }
    }

    /// A Universal checkpoint has no world size to change, so it too becomes ZeRO.
    fn reshards_to(&self, _save: &Save) -> Option<&'static str> {
        Some(ZERO)
    }

    fn reads_fp32_masters(&self) -> bool {
        true
    }

    fn writers(&self) -> &'static [Writer] {
        WRITERS
    }
}
