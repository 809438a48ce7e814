//! The edits of a call, in their order.

mod cast;
mod quantization;
mod template;

use std::collections::HashSet;

use reslice_core::{Checkpoint, Error, Notes, Result, Setting, State, message};
use reslice_discovery::Save;
use reslice_frameworks::{Padding, Preset, PresetOptions, Writer, presets};
use reslice_plan::edit::{self, Changes, Globs, NameMap, Substitution, subject};
use reslice_plan::rules::Rules;

pub(crate) use self::cast::Cast;
pub(crate) use self::template::{Template, fit};
use crate::forms::Forms;
use crate::lora::MergeLora;

/// The edits, with their patterns compiled and their files loaded.
pub(crate) struct Edits {
    pub(crate) lora: Option<MergeLora>,
    pub(crate) include: Globs,
    pub(crate) exclude: Globs,
    pub(crate) strip_prefix: Option<String>,
    pub(crate) substitutions: Vec<Substitution>,
    pub(crate) name_map: Option<NameMap>,
    pub(crate) rules: Rules,
    pub(crate) preset: Option<&'static Preset>,
    pub(crate) preset_options: PresetOptions,
    pub(crate) forms: Forms,
    pub(crate) vocab_size: Option<u64>,
    pub(crate) template: Option<Template>,
    pub(crate) cast: Option<Cast>,
    pub(crate) state: Option<State>,
    pub(crate) stage: Option<u32>,
    /// Whether the call reads less than a whole model.
    pub(crate) reads_a_part: bool,
}

impl Edits {
    /// The edited checkpoint, and what the edits changed. `writer` is the output format, if there is one.
    pub(crate) fn apply(
        &self,
        mut checkpoint: Checkpoint,
        source: Option<&Save>,
        writer: Option<&Writer>,
        notes: &Notes,
    ) -> Result<(Checkpoint, Changes)> {
        self.dequantize(&mut checkpoint, source)?;
        let has_cuts = self.rules.has_splits() || self.rules.has_layers();
        let mut names_as_read: Vec<String> = Vec::new();
        if has_cuts {
            names_as_read.extend(checkpoint.entries.iter().map(|entry| subject(entry).into()));
        }
        let mut changes = self.select_and_rename(&mut checkpoint, writer, notes)?;
        let preset = self.preset_for(&mut checkpoint, writer)?;
        if let Some(preset) = preset {
            let is_part = self.reads_a_part || !changes.left_out.is_empty();
            checkpoint = self.apply_preset(preset, checkpoint, is_part, notes)?;
        }
        if writer.is_some_and(|writer| writer.wants_hf_names) {
            self.warn_about_hf_folder(&checkpoint, notes);
        }
        if let Some(template) = &self.template {
            self.forms
                .like(&mut checkpoint, source, &template.checkpoint)?;
            let fit = template.apply(&mut checkpoint, self.state, notes)?;
            changes.reshaped.extend(fit.names().map(String::from));
        }
        if let Some(cast) = &self.cast
            && self.may_cast(&checkpoint)
        {
            cast.apply(&mut checkpoint, writer, notes)?;
        }
        if self.template.is_none() {
            let is_in_another_form = preset.is_some_and(|preset| !preset.gives_hf_names());
            self.forms.for_output(
                &mut checkpoint,
                source,
                writer,
                &mut changes,
                is_in_another_form,
                notes,
            )?;
        }
        self.quantize(&mut checkpoint, source, writer, notes)?;
        if has_cuts {
            // A cut may be meant for the reader or for the writer.
            let mut names: Vec<_> = names_as_read.iter().map(String::as_str).collect();
            names.extend(checkpoint.entries.iter().map(subject));
            self.rules.warn_about_idle_cuts(&names, notes);
        }
        checkpoint.check_names()?;
        if writer.is_none_or(|writer| writer.is_flat) {
            checkpoint.flatten_names();
            checkpoint.check_names()?;
        }
        Ok((checkpoint, changes))
    }

    /// The edits that a user spells out: the selection, the vocabulary, the renames and the rules.
    fn select_and_rename(
        &self,
        checkpoint: &mut Checkpoint,
        writer: Option<&Writer>,
        notes: &Notes,
    ) -> Result<Changes> {
        let unselected = edit::select(checkpoint, &self.include, &self.exclude, notes);

        // A writer that pads anew keeps the rows that its padding covers.
        let vocab_size = match writer {
            Some(writer) if writer.pads_vocabulary => None,
            _ => self.vocab_size,
        };
        // The embedding may have a known name only before the renames, or only after them.
        let mut was_cropped = false;
        if let Some(size) = vocab_size {
            was_cropped = edit::crop_vocabulary(checkpoint, size)?;
        }
        self.rename(checkpoint, notes)?;
        let mut changes = edit::apply_rules(checkpoint, &self.rules, notes)?;
        changes.left_out.extend(unselected);
        if let Some(size) = vocab_size {
            was_cropped |= edit::crop_vocabulary(checkpoint, size)?;
            if !was_cropped {
                self.report_no_embedding(&changes, notes)?;
            }
        }
        Ok(changes)
    }

    /// `checkpoint` after the edits that the user asked for by name, in no output's form yet.
    pub(crate) fn apply_users_own(
        &self,
        mut checkpoint: Checkpoint,
        notes: &Notes,
    ) -> Result<Checkpoint> {
        let changes = self.select_and_rename(&mut checkpoint, None, notes)?;
        let Some(preset) = self.preset_for(&mut checkpoint, None)? else {
            return Ok(checkpoint);
        };
        self.apply_preset(preset, checkpoint, !changes.left_out.is_empty(), notes)
    }

    /// What gives a checkpoint each form that may lead from `source` to `template`, its present one first.
    pub(crate) fn forms_between(
        &self,
        source: &Checkpoint,
        template: &Checkpoint,
        padding: Padding,
        save: &Save,
    ) -> Result<impl Fn(&Checkpoint) -> Vec<Checkpoint> + use<'_>> {
        let by_file = self.forms.each_of(source, template, save)?;
        let is_foreign = implied_preset(template).is_some();
        Ok(move |checkpoint: &Checkpoint| {
            let mut unwrapped = checkpoint.clone();
            edit::drop_wrappers(&mut unwrapped);
            let padded = padding.applied_to(&unwrapped);
            let unwrapped = padded.clone().unwrap_or(unwrapped);
            let imported = implied_preset(&unwrapped).and_then(|preset| {
                self.apply_preset(preset, unwrapped.clone(), true, &Notes::default())
                    .ok()
            });
            let mut forms = vec![checkpoint.clone()];
            for form in by_file(imported.as_ref().unwrap_or(&unwrapped), is_foreign)
                .into_iter()
                .chain(imported)
                .chain(padded)
            {
                if !forms.iter().any(|known| have_same_tensors(known, &form)) {
                    forms.push(form);
                }
            }
            forms
        })
    }

    fn rename(&self, checkpoint: &mut Checkpoint, notes: &Notes) -> Result<()> {
        if let Some(prefix) = &self.strip_prefix {
            edit::strip_prefix(checkpoint, prefix, notes);
        }
        for substitution in &self.substitutions {
            substitution.apply(checkpoint, notes);
        }
        if let Some(name_map) = &self.name_map {
            name_map.apply(checkpoint, notes);
        }
        checkpoint.check_names()
    }

    /// An error for a whole model, and a warning for a part of one, which need not have an embedding.
    fn report_no_embedding(&self, changes: &Changes, notes: &Notes) -> Result<()> {
        let fault = message!(
            "{} finds no embedding or output layer under a name that reslice knows; to crop other tensors, give a checkpoint of the right shapes with {}",
            Setting::VocabSize,
            Setting::Like
        );
        if !self.reads_a_part && changes.left_out.is_empty() {
            return Err(Error::invalid(fault));
        }
        notes.warn(fault);
        Ok(())
    }

    /// The preset that was asked for, or else the one that leads from the tensors' names to those of `writer`.
    ///
    /// A preset and Hugging Face need the model's own names, so for those it drops the wrappers.
    fn preset_for(
        &self,
        checkpoint: &mut Checkpoint,
        writer: Option<&Writer>,
    ) -> Result<Option<&'static Preset>> {
        let is_for_hf = writer.is_some_and(|writer| writer.wants_hf_names);
        let default = writer.and_then(|writer| (writer.default_preset)(checkpoint));
        let chosen = self
            .preset
            .or_else(|| presets().find(|preset| Some(preset.name) == default));
        if !is_for_hf && chosen.is_none() {
            return Ok(None);
        }
        edit::drop_wrappers(checkpoint);
        checkpoint.check_names()?;
        Ok(chosen.or_else(|| implied_preset(checkpoint)))
    }

    fn apply_preset(
        &self,
        preset: &Preset,
        checkpoint: Checkpoint,
        is_part: bool,
        notes: &Notes,
    ) -> Result<Checkpoint> {
        for entry in checkpoint
            .entries
            .iter()
            .filter(|entry| entry.role.is_model())
        {
            edit::check_readable(entry)?;
        }
        let mut options = self.preset_options.clone();
        options.is_part_of_model = is_part;
        (preset.apply)(checkpoint, &options, notes)
    }

    fn warn_about_hf_folder(&self, checkpoint: &Checkpoint, notes: &Notes) {
        if let Some(stage) = self.stage {
            notes.warn(format!("the folder will hold only the tensors of stage {stage}, and no other stage can add to it"));
        }
        let derived = checkpoint.extras.derived_config.as_deref();
        let derived = derived.and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
        if derived.is_some_and(|config| config["eos_token_id"].is_null()) {
            notes.warn(message!("config.json is worked out from the source, so it has no token ids such as eos_token_id; to use the model's own config, give its folder with {}", Setting::Assets));
        }
    }

    /// The weights of `checkpoint` under Hugging Face's names, as far as a preset leads there.
    pub(crate) fn with_hf_names(&self, mut checkpoint: Checkpoint) -> Result<Checkpoint> {
        checkpoint.entries.retain(|entry| entry.role.is_model());
        edit::drop_wrappers(&mut checkpoint);
        match implied_preset(&checkpoint) {
            Some(preset) => self.apply_preset(preset, checkpoint, true, &Notes::default()),
            None => Ok(checkpoint),
        }
    }

    /// Rounded moments would spoil a resumed job, so they are cast only if nothing else was asked for.
    fn may_cast(&self, checkpoint: &Checkpoint) -> bool {
        let has_weights = checkpoint.entries.iter().any(|entry| entry.role.is_model());
        has_weights || self.state == Some(State::Optimizer) || !self.include.is_empty()
    }
}

fn have_same_tensors(a: &Checkpoint, b: &Checkpoint) -> bool {
    fn outline(checkpoint: &Checkpoint) -> HashSet<(&str, &[u64])> {
        checkpoint
            .entries
            .iter()
            .map(|entry| (entry.name.as_str(), entry.tensor.shape()))
            .collect()
    }
    outline(a) == outline(b)
}

/// The preset that leads from the names of `checkpoint` to Hugging Face's.
fn implied_preset(checkpoint: &Checkpoint) -> Option<&'static Preset> {
    presets().find(|preset| (preset.implied_by_hf)(checkpoint))
}
