//! Opening a checkpoint, to read the elements that the caller asks for.

use std::fmt;

use reslice_core::{Checkpoint, Entry, Error, Location, Result, State, Tensor};
use reslice_discovery::Save;
use reslice_exec::Executor;
use reslice_frameworks::writers;
use reslice_plan::edit::nearest;

use crate::Options;
use crate::describe::format_by_name;
use crate::job::Job;

/// A checkpoint whose tensors can be read.
pub struct Opened {
    /// The tensors after the edits, and the extras.
    pub checkpoint: Checkpoint,
    /// The save that was chosen.
    pub path: Location,
    executor: Executor,
}

impl Opened {
    /// Fills `buffer` with the elements of `tensor`, row-major. [Slice](Tensor::slice) it first to read only a part.
    pub fn read_into(&self, tensor: &Tensor, buffer: &mut [u8]) -> Result<()> {
        self.executor.read_into(tensor, buffer)
    }

    /// The entry of this name, or an error that suggests a near one.
    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.checkpoint.get(name).ok_or_else(|| {
            let near = nearest(
                name,
                self.checkpoint
                    .entries
                    .iter()
                    .map(|entry| entry.name.as_str()),
            );
            let hint = near
                .map(|near| format!("; did you mean {near}?"))
                .unwrap_or_default();
            Error::invalid(format!("{} has no tensor {name}{hint}", self.path))
        })
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opened")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

/// Chooses the save under `source`, and reads its headers.
pub fn open(source: &Location, options: &Options) -> Result<Opened> {
    let job = Job::new(options, &[source])?;
    let (save, checkpoint) = job.executor.install(|| job.open(source, State::Model))?;
    Ok(Opened {
        checkpoint,
        path: save.path,
        executor: job.executor,
    })
}

/// How the tensor `name` comes from stored bytes: a line for each operator.
///
/// The name of `target` can imply a format, and with that other names for the tensors.
pub fn explain(
    source: &Location,
    target: Option<&Location>,
    name: &str,
    options: &Options,
) -> Result<Vec<String>> {
    let is_state = options.state.is_none() && name.starts_with("optimizer.");
    let implied = target.filter(|_| !options.names_a_layout() && !options.per_file);
    let to = options
        .to
        .clone()
        .or_else(|| implied.map(|target| format_by_name(Some(target), "").into()));
    let state = options.state.or(is_state.then_some(State::All));
    let opened = open(
        source,
        &Options {
            state,
            to,
            ..options.clone()
        },
    )?;
    Ok(reslice_plan::explain(&opened.entry(name)?.tensor))
}

impl Job<'_> {
    /// The chosen save, and its tensors after the edits.
    pub(crate) fn open(&self, source: &Location, default: State) -> Result<(Save, Checkpoint)> {
        let wanted = self.wanted(default);
        let save = self.finder().for_reading(source, wanted.state)?.save;
        let writer = writers().find(|writer| Some(writer.name) == self.options.to.as_deref());
        let checkpoint = self.edit(self.read(&save, wanted)?, writer)?;
        self.check_stores()?;
        Ok((save, checkpoint))
    }
}
