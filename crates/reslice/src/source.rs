//! From a path to a save, and from a save to its whole tensors.

use reslice_conventions::{deepspeed, names};
use reslice_core::{
    Checkpoint, Entry, Error, Location, Notes, Optional, Result, Role, Setting, State, message,
};
use reslice_discovery::{Chosen, Contents, Family, Finder, Save, Selection};
use reslice_frameworks::{Framework, ReadOptions, frameworks, refuse_placeholders};
use reslice_torch_zip::named_tensors;

use crate::ema::{self, Average};
use crate::request::{Given, Situation};

/// Which save a call means, and how it is read.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) selection: Selection,
    /// The tensors that the caller asked for. Each verb has its own default.
    pub(crate) state: Option<State>,
    /// Whether the weights are to be their moving average.
    pub(crate) takes_ema: bool,
    pub(crate) read_options: ReadOptions,
    pub(crate) given: Given,
    pub(crate) notes: Notes,
}

impl Source {
    pub(crate) fn finder(&self) -> Finder<'_> {
        self.finder_with(self.selection.clone(), self.notes.clone())
    }

    /// A finder for other saves than the one that the call means. It gives no warnings.
    pub(crate) fn quiet_finder(&self, selection: Selection) -> Finder<'_> {
        self.finder_with(selection, self.notes.quiet())
    }

    /// A quiet finder for every save that has the call's suffix.
    pub(crate) fn finder_of_all_steps(&self) -> Finder<'_> {
        self.quiet_finder(Selection::with_suffix(self.selection.suffix.clone()))
    }

    fn finder_with(&self, selection: Selection, notes: Notes) -> Finder<'_> {
        let families = frameworks().map(|framework| framework as &dyn Family);
        Finder::new(families.collect(), selection, notes).with_contents(self)
    }

    /// The save under `path` that has the caller's state, or else `default`.
    pub(crate) fn choose(&self, path: &Location, default: State) -> Result<Chosen> {
        self.finder()
            .for_reading(path, self.state.unwrap_or(default))
    }

    /// The caller's state of `save`, unedited. Or else `default`, and then what cannot be had is only a warning.
    pub(crate) fn read(&self, save: &Save, default: State) -> Result<Checkpoint> {
        self.check_settings(save)?;
        if self.takes_ema {
            return self.read_ema(save, self.state.unwrap_or(State::Model));
        }
        let best_effort = self.state.is_none();
        self.read_with(
            save,
            self.state.unwrap_or(default),
            best_effort,
            &self.notes,
        )
    }

    /// All of `state`, unedited.
    pub(crate) fn read_exactly(&self, save: &Save, state: State) -> Result<Checkpoint> {
        self.check_settings(save)?;
        if self.takes_ema {
            return self.read_ema(save, state);
        }
        self.read_with(save, state, false, &self.notes)
    }

    /// The model of `save`, with the values of its moving average.
    fn read_ema(&self, save: &Save, state: State) -> Result<Checkpoint> {
        if state != State::Model {
            return Err(Error::invalid(message!(
                "{} takes weights alone, since a moving average has no optimizer state; give {}",
                Setting::Ema,
                Setting::State.to("model")
            )));
        }
        let mut model = self.read_with(save, state, false, &self.notes)?;
        let averages = self.averages(save, &model)?;
        if averages.is_empty()
            && let Some(all) = self.peek(save, State::All)?
            && ema::is_the_model(&model, &all, &save.path)
        {
            return Ok(model);
        }
        ema::take(&mut model, &averages, &save.path)?;
        refuse_placeholders(&mut model, &save.path, &self.notes);
        Ok(model)
    }

    /// The moving averages that `save` holds beside `model`, its unedited weights.
    pub(crate) fn averages(&self, save: &Save, model: &Checkpoint) -> Result<Vec<Average>> {
        ema::find(model, self.tensors_beside(save, model)?, &self.notes)
    }

    /// The tensors of `save` that are neither those of its `model` nor an optimizer's.
    pub(crate) fn tensors_beside(&self, save: &Save, model: &Checkpoint) -> Result<Vec<Entry>> {
        // In a table of keys, what lies beside the model is read only with the whole state.
        let mut others = Vec::new();
        if model.extras.nesting.is_some()
            && let Some(all) = self.peek(save, State::All)?
        {
            others = all.entries;
            others.retain(|entry| entry.role == Role::Other);
        }
        for (key, value) in &model.extras.entries {
            // DeepSpeed has its frozen weights under a key of its own, and they are part of the model.
            if names::starts_like_optimizer_key(key) || deepspeed::is_engines(key) {
                continue;
            }
            for named in named_tensors(value).optional()?.unwrap_or_default() {
                let name = format!("{key}.{}", named.name());
                others.push(Entry::new(name, named.tensor, Role::Other));
            }
        }
        Ok(others)
    }

    /// Reads `save` for a fact about it, and gives no warnings. `None` if it is damaged or unsupported.
    pub(crate) fn peek(&self, save: &Save, state: State) -> Result<Option<Checkpoint>> {
        self.read_with(save, state, true, &self.notes.quiet())
            .optional()
    }

    /// The step of `save`, by its name or else by its contents.
    pub(crate) fn step_of(&self, save: &Save) -> Result<Option<u64>> {
        match save.step {
            Some(step) => Ok(Some(step)),
            None => self.recorded_step(save),
        }
    }

    /// The step that the files of `save` record, or else that of its name.
    pub(crate) fn recorded_step(&self, save: &Save) -> Result<Option<u64>> {
        let checkpoint = self.peek(save, State::Model)?;
        Ok(checkpoint.and_then(|checkpoint| checkpoint.extras.step))
    }

    /// `None` if that cannot be told.
    pub(crate) fn holds_optimizer(&self, save: &Save) -> Result<Option<bool>> {
        let Some(checkpoint) = self.peek(save, State::All)? else {
            return Ok(None);
        };
        let mut entries = checkpoint.entries.iter();
        Ok(Some(entries.any(|entry| entry.role.is_optimizer())))
    }

    fn read_with(
        &self,
        save: &Save,
        state: State,
        best_effort: bool,
        notes: &Notes,
    ) -> Result<Checkpoint> {
        let mut options = self.read_options.clone();
        options.state = state;
        options.best_effort = best_effort;
        let mut checkpoint = framework_of(save)?.read(save, &options, notes)?;
        refuse_placeholders(&mut checkpoint, &save.path, notes);
        checkpoint.extras.format = save.family;
        checkpoint.extras.step = checkpoint.extras.step.or(save.step);
        tracing::debug!(path = %save.path, tensors = checkpoint.entries.len(), "read the headers");
        Ok(checkpoint)
    }

    fn check_settings(&self, save: &Save) -> Result<()> {
        let mut given = self.given.clone();
        // A whole file may be given as its own only rank.
        let mut files = self.read_options.source_files.iter();
        if self.read_options.strategy.is_none() && files.all(|(_, file)| is_file_of(save, file)) {
            given = given.without(Setting::SourceFiles);
        }
        given.check(Situation::Source(save, framework_of(save)?), &self.notes)
    }
}

impl Contents for Source {
    fn step(&self, save: &Save) -> Result<Option<u64>> {
        self.recorded_step(save)
    }

    fn has_optimizer(&self, save: &Save) -> Result<Option<bool>> {
        self.holds_optimizer(save)
    }
}

fn is_file_of(save: &Save, file: &Location) -> bool {
    let mut own_files = save.files.iter().chain([&save.path]);
    own_files.any(|own| own.path() == file.path())
}

pub(crate) fn framework_of(save: &Save) -> Result<&'static dyn Framework> {
    framework_named(save.family).ok_or_else(|| {
        Error::unsupported(format!("{} is in no format that can be read", save.path))
    })
}

pub(crate) fn framework_named(family: &str) -> Option<&'static dyn Framework> {
    frameworks().find(|framework| framework.name() == family)
}
