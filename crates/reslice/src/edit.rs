//! The edits that the options ask for, in their order.

use std::fmt::Display;

use reslice_core::{
    Allow, Checkpoint, DType, Entry, Error, Location, Notes, Result, Role, Setting, State, message,
};
use reslice_frameworks::{Preset, PresetOptions, Writer, presets};
use reslice_plan::edit::{self, Changes, Fit, Globs, NameMap, Substitution, nearest, subject};
use reslice_plan::rules::Rules;

use crate::Options;
use crate::job::Job;
use crate::options::located;

pub(crate) struct Edits {
    include: Globs,
    exclude: Globs,
    strip_prefix: Option<String>,
    substitutions: Vec<Substitution>,
    name_map: Option<NameMap>,
    rules: Rules,
    preset: Option<&'static Preset>,
    for_presets: PresetOptions,
    template: Option<Template>,
    dtype: Option<DType>,
    keep_dtype: Globs,
    state: Option<State>,
    stage: Option<u32>,
    /// Whether the options ask for less than a whole model.
    reads_a_part: bool,
    has_any: bool,
}

/// What `--like` names.
struct Template {
    location: Location,
    checkpoint: Checkpoint,
    is_strict: bool,
}

impl Edits {
    /// Reads the files that the options name, so that a bad one fails before any save is opened.
    pub(crate) fn load(options: &Options) -> Result<Self> {
        if options.strict && options.like.is_none() {
            return Err(Error::invalid("--strict needs --like TEMPLATE"));
        }
        if options.dtype.is_none() && !options.keep_dtype.is_empty() {
            return Err(Error::invalid("--keep-dtype needs --dtype"));
        }
        let preset = presets().find(|preset| {
            options
                .rules
                .as_ref()
                .is_some_and(|it| it.as_os_str() == preset.name)
        });
        let rules_file = located(&options.rules)?.filter(|_| preset.is_none());
        let mut for_presets = PresetOptions::default();
        (for_presets.assets, for_presets.vocab_size) =
            (located(&options.assets)?, options.vocab_size);
        Ok(Self {
            include: Globs::new("--include", &options.include)?,
            exclude: Globs::new("--exclude", &options.exclude)?,
            strip_prefix: options.strip_prefix.clone(),
            substitutions: options
                .rename
                .iter()
                .map(|text| Substitution::parse(text))
                .collect::<Result<_>>()?,
            name_map: located(&options.name_map)?
                .as_ref()
                .map(NameMap::load)
                .transpose()?,
            rules: rules_file
                .as_ref()
                .map(load_rules)
                .transpose()?
                .unwrap_or_default(),
            preset,
            for_presets,
            template: located(&options.like)?
                .map(|location| Template::open(location, options))
                .transpose()?,
            dtype: options.dtype,
            keep_dtype: Globs::new("--keep-dtype", &options.keep_dtype)?,
            state: options.state,
            stage: options.stage,
            reads_a_part: options.stage.is_some() || options.per_file || options.exclude_frozen,
            has_any: [&options.include, &options.exclude, &options.rename]
                .iter()
                .any(|list| !list.is_empty())
                || [&options.name_map, &options.rules, &options.like]
                    .iter()
                    .any(|file| file.is_some())
                || options.strip_prefix.is_some()
                || options.dtype.is_some()
                || options.vocab_size.is_some(),
        })
    }

    pub(crate) fn has_any(&self) -> bool {
        self.has_any
    }

    /// The rules file, whose cuts readers and writers take.
    pub(crate) fn rules(&self) -> &Rules {
        &self.rules
    }

    /// `writer` is the output format, if there is one.
    pub(crate) fn apply(
        &self,
        checkpoint: Checkpoint,
        writer: Option<&Writer>,
        notes: &Notes,
    ) -> Result<Checkpoint> {
        Ok(self.apply_and_list(checkpoint, writer, notes)?.0)
    }

    /// [`apply`](Self::apply), and what it changed.
    pub(crate) fn apply_and_list(
        &self,
        mut checkpoint: Checkpoint,
        writer: Option<&Writer>,
        notes: &Notes,
    ) -> Result<(Checkpoint, Changes)> {
        let has_cuts = self.rules.has_splits() || self.rules.has_layers();
        let as_read: Vec<String> = checkpoint
            .entries
            .iter()
            .filter(|_| has_cuts)
            .map(|it| subject(it).into())
            .collect();
        let unselected = edit::select(&mut checkpoint, &self.include, &self.exclude, notes);
        // A writer that pads anew keeps the rows that its padding covers.
        let vocab_size = self
            .for_presets
            .vocab_size
            .filter(|_| !writer.is_some_and(|it| it.pads_vocabulary));
        let crop = |it: &mut Checkpoint| {
            vocab_size.map_or(Ok(true), |size| edit::crop_vocabulary(it, size))
        };
        let was_cropped = crop(&mut checkpoint)?;
        self.rename(&mut checkpoint, notes)?;
        let mut changes = edit::apply_rules(&mut checkpoint, &self.rules, notes)?;
        changes.left_out.extend(unselected);
        if !crop(&mut checkpoint)? && !was_cropped {
            let fault = "--vocab-size finds no embedding or output layer of a name that it knows; --like crops any";
            // A part of a model need not have one.
            if !self.reads_a_part && changes.left_out.is_empty() {
                return Err(Error::invalid(fault));
            }
            notes.warn(fault);
        }
        checkpoint = self.apply_preset(
            checkpoint,
            writer.is_some_and(|it| it.wants_hf_names),
            notes,
        )?;
        if let Some(template) = &self.template {
            let fit = self.fit_to(template, &mut checkpoint, notes)?;
            changes.reshaped.extend(fit.names().map(String::from));
        }
        if let Some(dtype) = self.dtype.filter(|_| self.may_cast(&checkpoint)) {
            if writer.is_some_and(|writer| writer.keeps_masters) {
                edit::cast_working_copies(&mut checkpoint, dtype, &self.keep_dtype, notes)?;
            } else {
                edit::cast(&mut checkpoint, dtype, &self.keep_dtype, notes)?;
            }
        }
        if has_cuts {
            // A cut may be meant for the reader or for the writer.
            let names: Vec<_> = as_read
                .iter()
                .map(String::as_str)
                .chain(checkpoint.entries.iter().map(subject))
                .collect();
            self.rules.warn_about_idle_cuts(&names, notes);
        }
        checkpoint.check_names()?;
        if writer.is_none_or(|writer| writer.is_flat) {
            checkpoint.flatten_names();
        }
        Ok((checkpoint, changes))
    }

    /// Unless a state was asked for, only the template's weights are read. The run's other tensors then stay.
    fn fit_to(
        &self,
        template: &Template,
        checkpoint: &mut Checkpoint,
        notes: &Notes,
    ) -> Result<Fit> {
        let stays = |entry: &mut Entry| {
            self.state.is_none() && matches!(entry.role, Role::Optimizer | Role::Other)
        };
        let others: Vec<_> = checkpoint.entries.extract_if(.., stays).collect();
        let fit = fit(
            checkpoint,
            &template.checkpoint,
            &template.location,
            template.is_strict,
            notes,
        )?;
        let nameless = others
            .iter()
            .find(|entry| entry.role.is_optimizer() && entry.tensor.element_count() > 1);
        if let (Some(state), Some(weight)) = (nameless, fit.names().next()) {
            return Err(Error::unsupported(message!(
                "{weight} does not fit the template as it is, and the save does not say which weight {} belongs to; use {}",
                &state.name,
                Setting::State.to("model")
            )));
        }
        checkpoint.entries.extend(others);
        Ok(fit)
    }

    /// Rounded moments would spoil a resumed job, so they are cast only if nothing else was asked for.
    fn may_cast(&self, checkpoint: &Checkpoint) -> bool {
        let has_weights = checkpoint.entries.iter().any(|entry| entry.role.is_model());
        has_weights || self.state == Some(State::Optimizer) || !self.include.is_empty()
    }

    fn rename(&self, checkpoint: &mut Checkpoint, notes: &Notes) -> Result<()> {
        if let Some(prefix) = &self.strip_prefix {
            edit::strip_prefix(checkpoint, prefix, notes);
        }
        self.substitutions
            .iter()
            .for_each(|substitution| substitution.apply(checkpoint, notes));
        if let Some(name_map) = &self.name_map {
            name_map.apply(checkpoint, notes);
        }
        checkpoint.check_names()
    }

    /// The preset that was asked for; or for a Hugging Face folder, the one whose names the tensors still have.
    fn apply_preset(
        &self,
        mut checkpoint: Checkpoint,
        is_for_hf: bool,
        notes: &Notes,
    ) -> Result<Checkpoint> {
        if !is_for_hf && self.preset.is_none() {
            return Ok(checkpoint);
        }
        edit::drop_wrappers(&mut checkpoint);
        checkpoint.check_names()?;
        if let Some(preset) = self
            .preset
            .or_else(|| presets().find(|preset| (preset.implied_by_hf)(&checkpoint)))
        {
            checkpoint
                .entries
                .iter()
                .filter(|entry| entry.role.is_model())
                .try_for_each(edit::check_readable)?;
            checkpoint = (preset.apply)(checkpoint, &self.for_presets, notes)?;
        }
        if let Some(stage) = self.stage.filter(|_| is_for_hf) {
            notes.warn(format!(
                "the folder will hold only the tensors of stage {stage}, and no other stage can add to it"
            ));
        }
        if is_for_hf && checkpoint.extras.derived_config.is_some() {
            notes.warn(
                "config.json is worked out from the source, which has no token ids; --assets gives the model's own",
            );
        }
        Ok(checkpoint)
    }
}

fn load_rules(file: &Location) -> Result<Rules> {
    if file.stat()?.is_some() {
        return Rules::load(file);
    }
    let known: Vec<_> = presets().map(|preset| preset.name).collect();
    let typed = file.name().replace('_', "-").to_lowercase();
    Err(Error::invalid(
        match nearest(&typed, known.iter().copied()).filter(|_| !typed.ends_with(".toml")) {
            Some(near) => {
                format!("--rules {file} is neither a file nor a preset; did you mean {near}?")
            }
            None => format!(
                "--rules {file} is neither a file nor a preset; the presets are {}",
                known.join(", ")
            ),
        },
    ))
}

impl Template {
    fn open(location: Location, options: &Options) -> Result<Self> {
        let (state, no_mmap, control) = (options.state, options.no_mmap, options.control.clone());
        let plain = Options {
            state,
            no_mmap,
            control,
            ..Options::default()
        };
        let opened = Job::run(&plain, &[&location], |job| {
            let wanted = job.wanted(State::Model);
            let save = job.finder().for_reading(&location, wanted.state)?.save;
            let checkpoint = job.read(&save, wanted)?;
            job.check_stores()?;
            Ok(checkpoint)
        });
        // An absent template must not read as a run that has no saves yet.
        let checkpoint = opened.map_err(|error| Error::invalid(format!("--like: {error}")))?;
        Ok(Self {
            location,
            checkpoint,
            is_strict: options.strict,
        })
    }
}

/// `--like` with a template that messages call `name`.
pub(crate) fn fit(
    checkpoint: &mut Checkpoint,
    template: &Checkpoint,
    name: impl Display,
    is_strict: bool,
    notes: &Notes,
) -> Result<Fit> {
    let example = checkpoint.entries.first().map(|entry| entry.name.clone());
    let fit = edit::fit(checkpoint, template)?;
    if fit.absent.len() + fit.skipped.len() == template.entries.len() {
        let names = match example.zip(template.entries.first()) {
            Some((ours, theirs)) => {
                format!(" (the source has {ours}, and the template {})", theirs.name)
            }
            None => String::new(),
        };
        let fault = format!(
            "--like: no tensor of the source fits {name}{names}, so the output would be a copy of the template; see \
             --strip-prefix and --rename"
        );
        notes.refuse(Allow::Missing, Error::mismatch(fault))?;
    }
    let report = fit.report();
    if is_strict && !report.is_empty() {
        let report = report.join("\n  ");
        return Err(Error::mismatch(format!(
            "--strict: the tensors do not fit {name} as they are:\n  {report}"
        )));
    }
    report
        .into_iter()
        .for_each(|paragraph| notes.warn(format!("--like: {paragraph}")));
    Ok(fit)
}
