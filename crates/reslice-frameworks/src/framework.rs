//! What each framework's module provides.

use std::collections::HashMap;

use reslice_core::{
    Checkpoint, Checksum, Entry, Error, Location, Notes, Output, Result, Setting, State,
};
use reslice_discovery::{Family, Folder, Save};
use reslice_handover::Handover;
use reslice_models::Form;

use crate::{PresetOptions, ReadOptions, WriteOptions};

/// A family of checkpoints that can be read.
pub trait Framework: Family {
    /// The whole tensors of `save` that `options.state` asks for, from headers alone.
    ///
    /// `save` may not have been [checked](Family::check): fail here on what concerns all tensors, and leave a fault
    /// of one tensor in its stack, so that it is an error only if that tensor is selected.
    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint>;

    /// The checksums that `save` records, for `verify`.
    fn audit(&self, save: &Save) -> Audit;

    /// What the pickles of `file` name, if [`read`](Self::read) has just found that out. Reads nothing.
    fn names_in(&self, _file: &Location) -> Option<reslice_pickle::Audit> {
        None
    }

    /// By name, the tensors that `save` stores in a quantized type, and that [`read`](Self::read) gives as fp32 or refuses.
    fn quantized(&self, _save: &Save) -> Result<HashMap<String, Quantized>> {
        Ok(HashMap::new())
    }

    /// Whether its files widen this tensor to fp32, whatever the model's dtype.
    fn is_always_fp32(&self, _entry: &Entry) -> bool {
        false
    }

    /// Regular expressions for the whole paths of a save's files, relative to an output folder: what a forced write may
    /// delete. `{parts}` stands for the folders that one save spreads over, such as `actor/`.
    fn file_patterns(&self) -> &'static [&'static str] {
        &[]
    }

    /// What weights in the files of `save_pretrained` are to this family's saves. `None` if only a user puts such there.
    fn pretrained_weights(&self) -> Option<Pretrained> {
        None
    }

    /// Whether `file` has only a part of the model of one of this family's saves, as a shard or one rank's file has.
    /// Asked when no family took the file for a whole save, so that it is about to be read alone.
    fn is_piece_of_save(&self, _file: &Location) -> Result<bool> {
        Ok(false)
    }

    /// Whether each of its files is one rank's whole state dict, so that it can be written again without the optimizer.
    fn has_whole_files(&self) -> bool {
        false
    }

    /// How many saves have files right in `folder`, if a search would not list them all.
    fn saves_among(&self, _folder: &Folder) -> usize {
        0
    }

    /// The [name](Writer::name) of the writer that `reshard` uses for this save when no format is given.
    fn reshards_to(&self, _save: &Save) -> Option<&'static str> {
        None
    }

    /// Which of the settings that only some readers use have an effect on this one.
    fn settings(&self) -> &'static [Setting] {
        &[]
    }

    /// The [names](Writer::name) of the formats that its saves go to where several share the target's extension.
    fn preferred_formats(&self) -> &'static [&'static str] {
        &[]
    }

    /// What `convert` writes for this save when it is given no target.
    fn default_output(&self, _save: &Save) -> Result<Option<DefaultOutput>> {
        Ok(None)
    }

    /// The formats that this module writes.
    fn writers(&self) -> &'static [Writer] {
        &[]
    }

    /// The files of `template`, which is a save of this family, with the values of another run.
    fn write_like(&self, template: &Save, _handover: &Handover, _notes: &Notes) -> Result<Output> {
        Err(crate::common::like::unfit(
            template,
            "reslice does not write a run in its format",
        ))
    }

    /// The presets that live with this framework.
    fn presets(&self) -> &'static [Preset] {
        &[]
    }
}

/// How a quantized tensor is stored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quantized {
    /// Such as `q4_k`.
    pub type_name: &'static str,
    /// Its size in the file.
    pub byte_len: u64,
}

/// What a file such as `model.safetensors` is to the save that it lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pretrained {
    /// The save's own weights.
    Own,
    /// A whole copy of them, which Trainer may have written.
    Copy,
}

/// The output of a conversion that names none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DefaultOutput {
    /// The [name](Writer::name) of its format.
    pub format: &'static str,
    /// Where it goes.
    pub target: Location,
}

/// What `verify` can check of a save beyond its completeness.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Audit {
    /// To be held against the bytes.
    pub checksums: Vec<Checksum>,
    /// Whole files, each with the SHA-256 that a manifest records for it, in hexadecimal.
    pub sha256: Vec<(Location, String)>,
    /// What went wrong while collecting them.
    pub problems: Vec<Error>,
}

impl Audit {
    /// Collects the checksums of many files, going on past those that fail.
    pub(crate) fn of_files(
        files: &[Location],
        checksums: impl Fn(&Location) -> Result<Vec<Checksum>> + Sync,
    ) -> Self {
        let mut audit = Self::default();
        for found in crate::common::support::in_parallel(files, checksums) {
            match found {
                Ok(checksums) => audit.checksums.extend(checksums),
                Err(problem) => audit.problems.push(problem),
            }
        }
        audit
    }
}

/// Describes the files for a checkpoint, and reads no tensor data.
pub type Describe = fn(&Checkpoint, &WriteOptions, &Notes) -> Result<Output>;

/// An output format.
#[derive(Debug)]
#[non_exhaustive]
pub struct Writer {
    /// What the option `to` calls it. Two modules may use one name, if one has `convert` and the other `reshard`.
    pub name: &'static str,
    /// The tensors that `convert` takes when no state is given.
    pub default_state: State,
    /// Whether `convert` of this save, with no state given and no edits, takes all of it instead.
    pub takes_all_of: fn(&Save) -> Result<bool>,
    /// For `convert`: whole tensors.
    pub convert: Option<Describe>,
    /// For `reshard`: files for the layout that the options give. It refuses layout options that it cannot follow.
    pub reshard: Option<Describe>,
    /// If `convert` gives one file: the extensions of such files, the usual one first.
    pub extensions: &'static [&'static str],
    /// Which of the settings that only some formats use have an effect on it.
    pub settings: &'static [Setting],
    /// Whether it applies [`WriteOptions::vocab_size`] itself, so that no edit should.
    pub pads_vocabulary: bool,
    /// Whether it wants Hugging Face's names, so that wrappers are dropped and the source's preset applied unasked.
    pub wants_hf_names: bool,
    /// The [name](Preset::name) of the preset that gives these tensors its names, if the caller named none.
    pub default_preset: fn(&Checkpoint) -> Option<&'static str>,
    /// Whether it has one flat list of tensors, and so takes their [flat names](reslice_core::Entry::flat_name).
    pub is_flat: bool,
    /// Whether it saves a master beside each trained weight, so that a cast is meant for the working copy alone.
    pub keeps_masters: bool,
    /// Whether it gives the tensors their last form itself: it may stack them, and it applies [`WriteOptions::dtype`].
    pub finishes_tensors: bool,
    /// The form of a transformers model that those who read its files expect.
    pub form: Option<Form>,
}

impl Writer {
    /// The start of a description: a folder format of the model that uses no setting of its own, and has no way to write yet.
    pub(crate) const fn named(name: &'static str) -> Self {
        Self {
            name,
            default_state: State::Model,
            takes_all_of: |_| Ok(false),
            convert: None,
            reshard: None,
            extensions: &[],
            settings: &[],
            pads_vocabulary: false,
            wants_hf_names: false,
            default_preset: |_| None,
            is_flat: false,
            keeps_masters: false,
            finishes_tensors: false,
            form: None,
        }
    }
}

/// Built-in edits between one framework's names and another's.
#[derive(Debug)]
#[non_exhaustive]
pub struct Preset {
    /// What the option `rules` calls it.
    pub name: &'static str,
    /// Whether the format `hf` applies it unasked to this checkpoint.
    pub implied_by_hf: fn(&Checkpoint) -> bool,
    /// The edits.
    pub apply: fn(Checkpoint, &PresetOptions, &Notes) -> Result<Checkpoint>,
}

impl Preset {
    /// Whether it leads to Hugging Face's names, and not away from them.
    pub fn gives_hf_names(&self) -> bool {
        self.name.ends_with("-to-hf")
    }
}
