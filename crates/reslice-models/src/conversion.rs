//! Takes a whole model from one form to another.

use std::collections::HashMap;

use reslice_core::{Checkpoint, Entry, Error, Notes, Result, Role, Setting, message};
use reslice_plan::edit::subject;
use serde_json::Value as Json;

use crate::engine::{Direction, Engine};
use crate::file::{Action, Step};
use crate::scope::{Scope, look_up};
use crate::{Architecture, built_in};

/// The name of the form in memory among a file's steps.
const MEMORY: &str = "memory";

/// The names and shapes that transformers gives a model's tensors in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// In the published checkpoints, which vLLM, llama.cpp and every release of transformers load.
    Published,
    /// In a live model of transformers 5, and so in the training saves of DCP, FSDP and ZeRO.
    Memory,
}

/// One pass through the steps of a form.
struct Pass<'a> {
    form: &'a str,
    direction: Direction,
    notes: &'a Notes,
}

impl Architecture {
    /// Gives the weights of `checkpoint` the names and shapes of `form`, whichever of transformers' two they have.
    /// Their optimizer state and their groups follow.
    pub fn convert(
        &self,
        checkpoint: &mut Checkpoint,
        form: Form,
        config: &Json,
        notes: &Notes,
    ) -> Result<()> {
        let steps = self.steps_for(MEMORY, config, checkpoint, false, 0)?;
        if steps.is_empty() || !self.shows_a_sign(checkpoint) {
            return Ok(());
        }
        with_parameters_only(checkpoint, |checkpoint| {
            // A step leaves published names alone, but its inverse may match names of either form. So the way back
            // starts from the published form too.
            let mut engine = Engine::new(notes);
            engine.run_all(checkpoint, &steps, Direction::Forward)?;
            if form == Form::Memory {
                let steps = self.steps_for(MEMORY, config, checkpoint, true, 0)?;
                engine.run_all(checkpoint, &steps, Direction::Back)?;
            }
            Ok(())
        })
    }

    /// Takes `checkpoint` from another framework's `form`, such as `megatron`, to the published one.
    ///
    /// It refuses a tensor that no step names, and a shape that contradicts `config`.
    pub fn import(
        &self,
        checkpoint: &mut Checkpoint,
        form: &str,
        config: &Json,
        notes: &Notes,
    ) -> Result<()> {
        let pass = Pass {
            form,
            direction: Direction::Forward,
            notes,
        };
        self.take_all_steps(checkpoint, &pass, config)?;
        self.refuse_misshapen(checkpoint, config)
    }

    /// The way back of [`import`](Self::import), from either of transformers' forms.
    pub fn export(
        &self,
        checkpoint: &mut Checkpoint,
        form: &str,
        config: &Json,
        notes: &Notes,
    ) -> Result<()> {
        self.convert(checkpoint, Form::Published, config, notes)?;
        self.refuse_misshapen(checkpoint, config)?;
        let pass = Pass {
            form,
            direction: Direction::Back,
            notes,
        };
        self.take_all_steps(checkpoint, &pass, config)
    }

    fn refuse_misshapen(&self, checkpoint: &Checkpoint, config: &Json) -> Result<()> {
        let misfits = self.misfits(checkpoint, config)?.unwrap_or_default();
        // Trainers pad the vocabulary, and each writer settles that.
        match misfits
            .misshapen
            .iter()
            .find(|it| !it.is_other_vocabulary())
        {
            Some(misshapen) => Err(Error::mismatch(misshapen.to_string())),
            None => Ok(()),
        }
    }

    fn take_all_steps(
        &self,
        checkpoint: &mut Checkpoint,
        pass: &Pass,
        config: &Json,
    ) -> Result<()> {
        let Pass {
            form, direction, ..
        } = pass;
        let file = &self.name;
        if !self.forms.contains_key(*form) {
            return Err(Error::unsupported(message!(
                "{file} has no steps for the form {form}; give {} a model file that has",
                Setting::Rules
            )));
        }
        let unnamed = with_parameters_only(checkpoint, |checkpoint| {
            self.take_steps(checkpoint, pass, config, 0)
        })?;
        let Some(name) = unnamed.into_iter().min() else {
            return Ok(());
        };
        let side = match direction {
            Direction::Forward => "published",
            Direction::Back => form,
        };
        Err(Error::unsupported(message!(
            "{file} has no name for {name} in the {side} form; leave it out with {}, or give {} a model file that names it",
            Setting::Exclude,
            Setting::Rules
        )))
    }

    /// Returns the names that no step has named.
    fn take_steps(
        &self,
        checkpoint: &mut Checkpoint,
        pass: &Pass,
        config: &Json,
        depth: usize,
    ) -> Result<Vec<String>> {
        self.check_depth(depth)?;
        let is_export = pass.direction == Direction::Back;
        let files = self.lineage()?;
        let scope = Scope::new(&files, config, checkpoint, is_export);
        let mut unnamed = Vec::new();
        let mut from_towers = Vec::new();
        for tower in files.iter().flat_map(|file| &file.towers) {
            let Some((before, after)) = tower.prefixes_along(pass.form, pass.direction) else {
                continue;
            };
            let Some((file, section)) = tower.model(config, &scope)? else {
                continue;
            };
            let rest = before.keep_only_tower(checkpoint);
            let names = file.take_steps(checkpoint, pass, section, depth + 1)?;
            unnamed.extend(names.iter().map(|name| before.outer_name(name)));
            after.put_in_front(checkpoint);
            from_towers.extend(std::mem::replace(&mut checkpoint.entries, rest));
        }

        let steps = self.steps_for(pass.form, config, checkpoint, is_export, depth)?;
        let mut engine = Engine::new(pass.notes);
        let as_read = checkpoint
            .entries
            .iter()
            .map(subject)
            .map(|name| (name.to_owned(), name.to_owned()));
        engine.unnamed = HashMap::from_iter(as_read);
        engine.run_all(checkpoint, &steps, pass.direction)?;
        unnamed.extend(engine.unnamed.into_values());
        checkpoint.entries.extend(from_towers);
        Ok(unnamed)
    }

    fn shows_a_sign(&self, checkpoint: &Checkpoint) -> bool {
        let has_sign = |entry| self.signs.iter().any(|sign| sign.is_match(subject(entry)));
        self.signs.is_empty() || checkpoint.entries.iter().any(has_sign)
    }

    /// The steps of `form` whose conditions hold, with those of the included files in their places.
    fn steps_for(
        &self,
        form: &str,
        config: &Json,
        checkpoint: &Checkpoint,
        is_export: bool,
        depth: usize,
    ) -> Result<Vec<(&Step, Scope)>> {
        let scope = Scope::new(&self.lineage()?, config, checkpoint, is_export);
        let mut steps = Vec::new();
        for step in self.own_and_included_steps(form, &scope, depth)? {
            let Action::IncludePart { section } = &step.action else {
                steps.push((step, scope.clone()));
                continue;
            };
            let part = look_up(config, section);
            if let Some(file) = Self::for_config(part, None)? {
                steps.extend(file.steps_for(form, part, checkpoint, is_export, depth + 1)?);
            }
        }
        Ok(steps)
    }

    fn own_and_included_steps(
        &self,
        form: &str,
        scope: &Scope,
        depth: usize,
    ) -> Result<Vec<&Step>> {
        self.check_depth(depth)?;
        let mut steps = Vec::new();
        for step in self
            .lineage()?
            .into_iter()
            .filter_map(|file| file.steps.get(form))
            .flatten()
        {
            let in_step = |error: Error| error.within(&step.place);
            if !scope.holds(step.condition.as_ref()).map_err(in_step)? {
                continue;
            }
            match &step.action {
                Action::Include { file, form: other } => {
                    let form = other.as_deref().unwrap_or(form);
                    let included = built_in::named(file).map_err(in_step)?;
                    steps.extend(included.own_and_included_steps(form, scope, depth + 1)?);
                }
                _ => steps.push(step),
            }
        }
        Ok(steps)
    }
}

/// A pattern such as `{rest}` must not take a counter for a weight.
fn with_parameters_only<T>(
    checkpoint: &mut Checkpoint,
    work: impl FnOnce(&mut Checkpoint) -> Result<T>,
) -> Result<T> {
    let is_no_parameter = |entry: &mut Entry| matches!(entry.role, Role::Optimizer | Role::Other);
    let others: Vec<_> = checkpoint.entries.extract_if(.., is_no_parameter).collect();
    let result = work(checkpoint)?;
    checkpoint.entries.extend(others);
    checkpoint.check_names()?;
    Ok(result)
}
