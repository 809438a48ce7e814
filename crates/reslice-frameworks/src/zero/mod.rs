//! DeepSpeed: ZeRO saves of every stage, and Universal checkpoints.
//!
//! A *shard* is what one model-parallel rank (`mp_rank_MM`) saved over all its data-parallel ranks. `opened` opens and
//! checks the shards, `state_dict` names their tensors, and `read` joins them. `training` and `job` have all that is no
//! tensor, and `write` cuts a checkpoint for a job's ranks.

mod affine;
mod config;
mod cut;
mod experts;
mod files;
mod find;
mod frozen;
mod grid;
mod groups;
mod job;
mod model_file;
mod opened;
mod optimizer_file;
mod pieces;
mod pipeline;
mod problems;
mod read;
mod side_files;
mod slices;
mod state_dict;
mod training;
mod universal;
mod write;

use reslice_conventions::hf_trainer;
use reslice_core::{Checkpoint, Error, Location, Notes, Output, Rank, Result, State};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_handover::Handover;
use reslice_torch_zip::Archive;

use crate::{Audit, DefaultOutput, Framework, Pretrained, ReadOptions, Writer};
use opened::Opened;

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Zero];

const ZERO: &str = "zero";
const UNIVERSAL: &str = "deepspeed-universal";

static WRITERS: &[Writer] = &[
    Writer {
        default_state: State::All,
        reshard: Some(write::zero),
        keeps_masters: true,
        ..Writer::named(ZERO)
    },
    Writer {
        default_state: State::All,
        convert: Some(write::universal),
        reshard: Some(write::universal),
        keeps_masters: true,
        ..Writer::named(UNIVERSAL)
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
        let mut problems = match Opened::open(&save.path, need) {
            Ok(run) => run.damaged_tensors(need),
            Err(problems) => problems.0,
        };
        if need == Need::Resume {
            problems.extend(side_files::check(save));
        }
        problems
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        let Some(file) = files::Files::list(&save.path)?.first_model_file() else {
            return Ok(None);
        };
        let model = model_file::ModelFile::open(&file)?;
        let mp = model.count("mp_world_size")?.unwrap_or(1);
        Ok(model
            .count("dp_world_size")?
            .and_then(|dp| dp.checked_mul(mp)))
    }
}

impl Framework for Zero {
    fn pretrained_weights(&self) -> Option<Pretrained> {
        Some(Pretrained::Copy)
    }

    /// A tag may have any name.
    fn file_patterns(&self) -> &'static [&'static str] {
        &[
            r"([^/]+/)?((bf16_)?zero_pp_rank_\d+_|expp_rank_\d+_|(layer_\d+_)?expert_\d+_)?mp_rank_\d+_?(model|optim)_states\.pt",
            r"([^/]+/)?(layer_\d+(-model_\d+)?-model_states|zero/optimizer_state|zero/[^/]+/[^/]+)\.pt",
        ]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        read::read(save, options, notes)
    }

    fn audit(&self, save: &Save) -> Audit {
        match files::torch_files(&save.path) {
            Ok(files) => {
                Audit::of_files(&files, |file| Ok(Archive::open(file.open()?)?.checksums()))
            }
            Err(problem) => Audit {
                problems: vec![problem],
                ..Audit::default()
            },
        }
    }

    /// A Universal checkpoint has no world size to change, so it too becomes ZeRO.
    fn reshards_to(&self, _save: &Save) -> Option<&'static str> {
        Some(ZERO)
    }

    fn default_output(&self, save: &Save) -> Result<Option<DefaultOutput>> {
        // Trainer's users want no Lightning file, and Trainer deletes old saves with all that lies in them.
        if save.root.name().starts_with(hf_trainer::SAVE_PREFIX)
            || save.root.join(hf_trainer::TRAINER_STATE).is_file()?
            || save.root.join(hf_trainer::TRAINER_ARGUMENTS).is_file()?
        {
            return Ok(None);
        }
        // Lightning's save is a folder that holds the tag `checkpoint`, and the file goes beside that tag.
        let is_tag_folder = save.root.path() == save.path.path() && save.tag == "checkpoint";
        let folder = if is_tag_folder {
            save.root.parent()
        } else {
            save.root.clone()
        };
        Ok(Some(DefaultOutput {
            format: "lightning",
            target: folder.join("converted.ckpt"),
        }))
    }

    fn write_like(&self, template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
        write::like::write(template, handover, notes)
    }

    fn writers(&self) -> &'static [Writer] {
        WRITERS
    }
}
