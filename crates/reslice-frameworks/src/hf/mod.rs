//! Hugging Face folders: weights in one file or in shards with an index, and what Trainer keeps beside them.

mod agreement;
mod assets;
mod code;
mod config;
mod find;
mod names;
mod peft;
mod rivals;
mod trainer;
mod weights;
mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Result, State};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use crate::file::Contents;
use crate::{Audit, Framework, ReadOptions, Writer};
pub use rivals::check_rival_weights;
pub(crate) use trainer::{TRAINER_ARGUMENTS, TRAINER_STATE, check_progress};
use weights::Weights;
pub(crate) use weights::is_shard;

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Hf];

const NAME: &str = "hf";

struct Hf;

impl Family for Hf {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
        find::find(folder)
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        Ok(find::find_by_file(file))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        let folder = match Folder::list(&save.path) {
            Ok(folder) => folder,
            Err(problem) => return vec![problem],
        };
        let mut problems = Weights::of(save, &folder)
            .map_or_else(|problem| vec![problem], |weights| weights.check());
        problems.extend(trainer::check(&folder, need, save.files.is_empty()));
        problems
    }
}

impl Framework for Hf {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[
            r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?",
            r"pytorch_model_fsdp\.bin|adapter_config\.json",
            r"(optimizer|scheduler|scaler)\.(pt|bin)|trainer_state\.json|training_args\.bin|global_step\.pth",
        ]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        let folder = Folder::list(&save.path)?;
        let mut checkpoint = Weights::of(save, &folder)?.read(options.state, notes)?;
        // A file that the user named is read alone.
        if save.files.is_empty() {
            if options.state != State::Model {
                trainer::add_optimizer(&folder, &mut checkpoint)?;
            }
            checkpoint.extras.side_files = trainer::side_files(&folder);
        }
        checkpoint.extras.format = NAME;
        // An export may lie in another step's folder, whose name then says nothing of it.
        let is_nested = save
            .step_folder
            .as_ref()
            .is_some_and(|step| step.path() != save.path.path());
        let named = save.step.filter(|_| !is_nested);
        checkpoint.extras.step = named
            .or_else(|| trainer::step(&folder))
            .or(save.step)
            .or(checkpoint.extras.step);
        checkpoint.extras.asset_folders = vec![save.path.clone()];
        Ok(checkpoint)
    }

    fn audit(&self, save: &Save) -> Audit {
        let files = Folder::list(&save.path).and_then(|folder| {
            let mut files = Weights::of(save, &folder)?.files();
            files.extend(trainer::torch_files(&folder).filter(|_| save.files.is_empty()));
            Ok(files)
        });
        match files {
            Ok(files) => Audit::of_files(&files, Contents::checksums),
            Err(problem) => Audit {
                problems: vec![problem],
                ..Audit::default()
            },
        }
    }

    fn writers(&self) -> &'static [Writer] {
        &[write::WRITER, peft::WRITER]
    }
}
