//! One `torch.save` or safetensors file, told apart by content; and a folder of Lightning's files.

mod lightning;

mod write;

use reslice_conventions::{megatron, torch};
use reslice_core::{Checkpoint, Error, Location, Notes, Output, Result, State, Value};
use reslice_discovery::{Family, Folder, Found, Need, Pruning, Save, Selection};
use reslice_handover::Handover;
use reslice_torch_zip::{Archive, describe};

use crate::common::contents::{self, Contents};
use crate::common::like::with_new_state;
use crate::{Audit, Framework, ReadOptions, Writer};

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
        match self {
            Self::Safetensors => Ok(None),
            Self::Torch => lightning::find(self.name(), folder),
        }
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        if *self == Self::Safetensors && !contents::is_safetensors(file)? {
            return Ok(None);
        }
        Ok(Some(Save::new(self.name(), &file.parent(), file.clone())))
    }

    fn check(&self, save: &Save, _: Need) -> Vec<Error> {
        Contents::check_weights(&save.path)
    }
}

impl Framework for File {
    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        let mut checkpoint = Contents::open(&save.path)?.into_checkpoint(options.state)?;
        let extras = &mut checkpoint.extras;
        extras.format = self.name();
        extras.step = extras.step.or(save.step);
        extras.training.progress.step = extras.step;
        extras.asset_folders = vec![save.path.parent()];
        if save.path.name() == Pruning::EXPORT {
            extras.entries = values_beside_export(&save.path)?;
        }
        if options.state == State::Model && extras.entry(megatron::VERSION).is_some() {
            checkpoint
                .entries
                .retain(|entry| megatron::is_weight(&entry.name));
        }
        if is_piece(&save.path)? {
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

    fn write_like(&self, template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
        let root = Archive::open(template.path.open()?)?.root();
        Ok(Output::single(describe(&with_new_state(
            &root, handover, notes,
        )?)?))
    }

    fn writers(&self) -> &'static [Writer] {
        match self {
            Self::Safetensors => &[write::SAFETENSORS],
            Self::Torch => &[write::TORCH, lightning::WRITER],
        }
    }
}

/// What `prune` has kept of a save besides the weights in `export`.
fn values_beside_export(export: &Location) -> Result<Vec<(String, Value)>> {
    let file = export.parent().join(Pruning::EXPORT_VALUES);
    if !file.is_file()? {
        return Ok(Vec::new());
    }
    Ok(torch::named_entries(&Archive::open(file.open()?)?.root()))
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
