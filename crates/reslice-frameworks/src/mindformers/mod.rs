//! MindFormers' "Checkpoint 2.0": a folder of the ranks' safetensors files, with a JSON file that says how they fit.

mod files;
mod metadata;
mod read;
mod shards;

use reslice_conventions::mindformers::{COMMON_FILE, FileName, METADATA_FILE, NAME};
use reslice_conventions::{StepName, mindspore};
use reslice_core::{Checkpoint, Error, Location, Notes, Rank, Result, State};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use self::files::Files;
use crate::{Audit, Framework, ReadOptions};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&MindFormers];

struct MindFormers;

impl Family for MindFormers {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
        if folder.files().any(|name| FileName::parse(name).is_some()) {
            return Ok(Some(save_in(&folder.location).into()));
        }
        // An asynchronous save writes its two JSON files first. Anyone might use their names, but not in such a folder.
        let save = save_in(&folder.location);
        let is_begun = save.step.is_some()
            && folder.has_file(COMMON_FILE)
            && folder.files().all(is_json_or_unfinished);
        Ok(is_begun.then(|| save.into()))
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        let name = file.name();
        // The only file of its kind has whole tensors, and can be read alone.
        let is_shard = FileName::parse(&name).is_some_and(|name| name.count > 1);
        if !is_shard && name != METADATA_FILE {
            return Ok(None);
        }
        let folder = Folder::list(&file.parent())?;
        let is_ours = folder.files().any(|name| FileName::parse(name).is_some());
        Ok(is_ours.then(|| save_in(&folder.location)))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        let state = match need {
            Need::Tensors(state) => state,
            Need::Resume => State::All,
        };
        let mut problems = match Files::open(&save.path, state) {
            Ok(files) => read::problems(&files, state),
            Err(problem) => vec![problem],
        };
        if need == Need::Resume {
            problems.extend(read::check_common(&save.path).err());
        }
        problems
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        let metadata = files::read_metadata(&Folder::list(&save.path)?)?;
        Ok(Some(metadata.world_size()))
    }
}

fn save_in(folder: &Location) -> Save {
    let step = StepName::parse(&folder.name()).and_then(StepName::step);
    Save::new(NAME, folder, folder.clone()).at_step(step)
}

fn is_json_or_unfinished(name: &str) -> bool {
    [COMMON_FILE, METADATA_FILE].contains(&name) || name.ends_with(".tmp")
}

impl Framework for MindFormers {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[r"([^/]+-)?(model|opt)-\d{7}-\d{7}\.safetensors"]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        read::read(save, options, notes)
    }

    /// MindFormers asks MindSpore for no checksums.
    fn audit(&self, _: &Save) -> Audit {
        Audit::default()
    }

    /// MindSpore's rank folders. MindFormers itself needs no reshard, since it cuts a save anew as it loads it.
    fn reshards_to(&self, _: &Save) -> Option<&'static str> {
        Some("safetensors")
    }

    fn preferred_formats(&self) -> &'static [&'static str] {
        &[mindspore::NAME]
    }
}
