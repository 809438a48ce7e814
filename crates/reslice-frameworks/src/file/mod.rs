//! One `torch.save` or safetensors file, told apart by content; and a folder of Lightning's files.

mod lightning;

mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Result, State};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};

use crate::common::contents::{self, Contents};
use crate::{Audit, Framework, ReadOptions, Writer};
pub(crate) use reslice_conventions::lightning::VERSION_KEY as LIGHTNING_VERSION;

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&File::Safetensors, &File::Torch];

#[derive(Clone, Copy, PartialEq, Eq)]
enum File {
    Safetensors,
    /// Comes last of all families, so it takes any file, and says what is wrong with it.
    Torch,
}

impl Family for File {
    fn name(&self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Torch => "torch",
        }
    }

    fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
        Ok((*self == Self::Torch)
            .then(|| lightning::find(self.name(), folder))
            .flatten())
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        let is_mine = *self == Self::Torch || contents::is_safetensors(file)?;
        Ok(is_mine.then(|| Save::new(self.name(), &file.parent(), file.clone())))
    }

    fn check(&self, save: &Save, _: Need) -> Vec<Error> {
        Contents::check(&save.path)
    }
}

impl Framework for File {
    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        let mut checkpoint = Contents::open(&save.path)?.into_checkpoint(options.state)?;
        checkpoint.extras.format = self.name();
        checkpoint.extras.step = checkpoint.extras.step.or(save.step);
        checkpoint.extras.asset_folders = vec![save.path.parent()];
        let name = save.path.name();
        let is_megatrons = crate::megatron::is_rank_file(&name);
        if is_megatrons && options.state == State::Model {
            // Transformer Engine keeps pickled settings there, as bytes.
            checkpoint
                .entries
                .retain(|entry| !entry.name.ends_with("_extra_state"));
        }
        if is_megatrons || crate::meta::has_siblings(&save.path)? || is_piece(&save.path)? {
            notes.warn(format!(
                "{} is one piece of a save, and is read alone; give the save's folder for all",
                save.path
            ));
        }
        Ok(checkpoint)
    }

    fn audit(&self, save: &Save) -> Audit {
        Audit::of_files(std::slice::from_ref(&save.path), Contents::checksums)
    }

    fn writers(&self) -> &'static [Writer] {
        match self {
            Self::Safetensors => &[write::SAFETENSORS],
            Self::Torch => &[write::TORCH, lightning::WRITER],
        }
    }
}

/// Whether some family saves `file` together with others that hold the rest of the model.
fn is_piece(file: &Location) -> Result<bool> {
    for framework in crate::frameworks() {
        if framework.is_piece_of_save(file)? {
            return Ok(true);
        }
    }
    Ok(false)
}
