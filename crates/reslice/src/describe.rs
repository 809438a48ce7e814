//! From a source and the options to a description of the output.

use reslice_core::{Checkpoint, Error, Location, Output, Result, State};
use reslice_discovery::{Contents, Save};
use reslice_frameworks::{
    Describe, Framework, WriteOptions, Writer, check_rival_weights, check_side_file_links, writers,
};
use reslice_plan::edit::nearest;

use crate::job::{Job, Wanted, framework_named, framework_of};
use crate::options::located;
use crate::{Options, formats};

/// Whole tensors, or files for another layout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Convert,
    Reshard,
}

/// An output that has not been planned yet.
pub(crate) struct Described {
    pub(crate) output: Output,
    pub(crate) format: &'static str,
    /// What it is made from: nothing for tensors in memory, and many with `--per-file`.
    pub(crate) saves: Vec<Save>,
    pub(crate) step: Option<u64>,
    pub(crate) tensors: usize,
}

/// A way to describe one format's files.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub(crate) writer: &'static Writer,
    describe: Describe,
}

impl Format {
    pub(crate) fn named(name: &str, verb: Verb) -> Result<Self> {
        let format = |writer: &'static Writer| {
            Some(Self {
                writer,
                describe: if verb == Verb::Convert {
                    writer.convert
                } else {
                    writer.reshard
                }?,
            })
        };
        writers()
            .filter(|writer| writer.name == name)
            .find_map(format)
            .ok_or_else(|| {
                let (known, other) = (
                    formats(),
                    if verb == Verb::Convert {
                        "reshard"
                    } else {
                        "convert"
                    },
                );
                Error::invalid(match nearest(name, known.iter().copied()) {
                    _ if known.contains(&name) => {
                        format!("the format {name} is written by `{other}`")
                    }
                    Some(near) => format!("there is no format {name:?}; did you mean {near}?"),
                    None => format!(
                        "there is no format {name:?}; the choices are {}",
                        known.join(", ")
                    ),
                })
            })
    }
}

impl Job<'_> {
    /// Chooses the save under `source`, reads it, edits it and describes the files.
    pub(crate) fn describe(
        &self,
        source: &Location,
        target: Option<&Location>,
        verb: Verb,
    ) -> Result<Described> {
        let chosen = self
            .finder()
            .for_reading(source, self.wanted(self.usual_state(verb)?).state)?;
        if self.options.part.is_some() && !chosen.is_pinned {
            let advice = format!(
                "--part needs --step or --tag, so that all workers take the same: --tag {}",
                chosen.candidate.tag
            );
            return Err(Error::invalid(format!(
                "{source} holds several saves; {advice}"
            )));
        }
        self.describe_save(chosen.save, target, verb)
    }

    pub(crate) fn describe_save(
        &self,
        save: Save,
        target: Option<&Location>,
        verb: Verb,
    ) -> Result<Described> {
        let own_format = framework_of(&save)?.reshards_to(&save);
        let format = match (self.options.to.as_deref(), verb) {
            (Some(name), _) => name,
            (None, Verb::Convert) => {
                target.map_or(Ok(()), check_extension)?;
                format_by_name(target, save.family)
            }
            (None, Verb::Reshard) => format_by_layout(self.options, own_format, &save)?,
        };
        let state = match self.options.state {
            Some(state) => state,
            None if verb == Verb::Reshard && own_format.is_none() => {
                self.state_without_ranks(&save)?
            }
            None => self.usual_state(verb)?,
        };
        let checkpoint = self.read(
            &save,
            Wanted {
                state,
                best_effort: false,
            },
        )?;
        let mut options = self.write_options()?;
        options.source = Some(save.clone());
        let described = self.describe_checkpoint(
            checkpoint,
            Format::named(format, verb)?,
            &save.path,
            &options,
        )?;
        // Other jobs clear the earlier checkpoint out of their folder, but one stage's does not.
        if let Some(target) = target.filter(|_| options.stage.is_some()) {
            check_rival_weights(&described.output.files, target, |_| false)?;
        }
        Ok(Described {
            saves: vec![save],
            ..described
        })
    }

    /// What `reshard` takes of a save that is no job's ranks: its weights, unless that would drop an optimizer.
    fn state_without_ranks(&self, save: &Save) -> Result<State> {
        if self.has_optimizer(save)? == Some(true) {
            return Err(Error::invalid(format!(
                "{} holds an optimizer but no job's ranks; give --state model to write the weights alone, or \
                 --state all to carry the optimizer if the format has a place for it",
                save.path
            )));
        }
        Ok(State::Model)
    }

    /// The tensors that are taken when there is no `--state`.
    pub(crate) fn usual_state(&self, verb: Verb) -> Result<State> {
        let asked = self
            .options
            .to
            .as_deref()
            .map(|name| Format::named(name, verb))
            .transpose()?;
        Ok(if verb == Verb::Reshard {
            State::All
        } else {
            asked.map_or(State::Model, |format| format.writer.default_state)
        })
    }

    /// Edits `checkpoint`, which errors call `name`, and describes its files.
    pub(crate) fn describe_checkpoint(
        &self,
        checkpoint: Checkpoint,
        format: Format,
        name: &dyn std::fmt::Display,
        options: &WriteOptions,
    ) -> Result<Described> {
        if self.options.has_megatron_flags() && format.writer.name != "megatron" {
            let name = format.writer.name;
            return Err(Error::invalid(format!(
                "Megatron's pipeline and expert flags need --to megatron, not {name}"
            )));
        }
        let had_tensors = !checkpoint.entries.is_empty();
        let writer = Some(format.writer).filter(|_| !options.weights_only);
        let (checkpoint, changes) = self
            .edits
            .apply_and_list(checkpoint, writer, self.notes())?;
        checkpoint.check_names()?;
        if checkpoint.entries.is_empty() {
            let why = if had_tensors {
                "the patterns and rules leave no tensor of"
            } else {
                "there is no tensor of that --state in"
            };
            return Err(Error::invalid(format!(
                "the output would be empty: {why} {name}"
            )));
        }
        let mut options = options.clone();
        options.changes = changes;
        let mut output = (format.describe)(&checkpoint, &options, self.notes())?;
        check_side_file_links(&mut output, &checkpoint.extras, self.notes())?;
        self.notes().warn_of_losses();
        self.warn_of_output_options(format.writer, &output);
        let (step, tensors) = (checkpoint.extras.step, checkpoint.entries.len());
        Ok(Described {
            output,
            format: format.writer.name,
            saves: Vec::new(),
            step,
            tensors,
        })
    }

    pub(crate) fn write_options(&self) -> Result<WriteOptions> {
        let (options, mut write) = (self.options, WriteOptions::default());
        write.max_shard_size = options.max_shard_size.map(|size| size.0);
        (write.assets, write.name, write.wrap) = (
            located(&options.assets)?,
            options.name.clone(),
            options.wrap.clone(),
        );
        (write.rank, write.stage) = (options.rank, options.stage);
        (write.to_strategy, write.ds_config) =
            (located(&options.to_strategy)?, located(&options.ds_config)?);
        (write.world_size, write.zero_stage, write.tp, write.pp) = (
            options.world_size,
            options.zero_stage,
            options.tp,
            options.pp,
        );
        (write.vocab_size, write.rules, write.best_effort) = (
            options.vocab_size,
            self.edits.rules().clone(),
            options.state.is_none(),
        );
        write.exclude_frozen = options.exclude_frozen;
        write.megatron = options.for_megatron();
        write.has_edits = self.edits.has_any();
        Ok(write)
    }
}

/// The format that the name of `target` implies for a source of `family`.
pub(crate) fn format_by_name(target: Option<&Location>, family: &str) -> &'static str {
    let framework = framework_named(family);
    let Some(target) = target else {
        return if family == "zero" { "lightning" } else { "hf" };
    };
    let (name, own) = (
        target.name(),
        framework.map_or(&[][..], Framework::preferred_formats),
    );
    let fitting = writers()
        .filter(|writer| extension(&name).is_some_and(|it| writer.extensions.contains(&it)));
    // Of the formats that share an extension, the source's own wins, and else the last, which is the most general.
    fitting
        .map(|writer| writer.name)
        .max_by_key(|name| own.contains(name))
        .unwrap_or("hf")
}

/// A name that is plainly meant for a file must not become a folder.
fn check_extension(target: &Location) -> Result<()> {
    let advice = match extension(&target.name()) {
        Some("safetensor") => "did you mean .safetensors?",
        Some("gguf" | "onnx" | "npz" | "h5") => "reslice does not write such files.",
        _ => return Ok(()),
    };
    Err(Error::invalid(format!(
        "{target} names no format; {advice} With --to hf, it becomes a folder of that name"
    )))
}

fn extension(name: &str) -> Option<&str> {
    name.rsplit_once('.').map(|(_, extension)| extension)
}

fn format_by_layout(
    options: &Options,
    own: Option<&'static str>,
    save: &Save,
) -> Result<&'static str> {
    let unknown = || {
        Error::invalid(format!(
            "{} has no ranks of its own, so --to must say which format to write",
            save.path
        ))
    };
    if options.to_strategy.is_some() {
        Ok("safetensors")
    } else {
        own.ok_or_else(unknown)
    }
}
