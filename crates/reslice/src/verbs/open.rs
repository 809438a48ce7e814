//! Opening a checkpoint, to read the elements that the caller asks for.

use std::fmt;

use reslice_core::{Checkpoint, Entry, Error, Location, Result, State, Tensor};

use reslice_exec::Executor;

use reslice_plan::edit::nearest;

use crate::Options;
use crate::request::ReadRequest;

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
        if let Some(entry) = self.checkpoint.get(name) {
            return Ok(entry);
        }
        let mut fault = format!("{} has no tensor {name}", self.path);
        let names = self
            .checkpoint
            .entries
            .iter()
            .map(|entry| entry.name.as_str());
        if let Some(near) = nearest(name, names) {
            fault += &format!("; did you mean {near}?");
        }
        Err(Error::invalid(fault))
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
    open_with(source, &ReadRequest::new(options)?)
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
    let request = ReadRequest::explain(options, target, name)?;
    let opened = open_with(source, &request)?;
    Ok(reslice_plan::explain(&opened.entry(name)?.tensor))
}

pub(super) fn open_with(source: &Location, request: &ReadRequest) -> Result<Opened> {
    let executor = request.runtime.start(&[source])?.executor;
    let (save, checkpoint) = executor.install(|| request.open(source, State::Model))?;
    Ok(Opened {
        checkpoint,
        path: save.path,
        executor,
    })
}
