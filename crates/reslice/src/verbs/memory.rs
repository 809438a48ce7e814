//! Tensors on their way into the caller's memory.
//!
//! ```
//! use reslice::memory::{every, read_into};
//! use reslice::{DType, Options, Span, Tensor};
//!
//! let digits = Tensor::stored(Span::memory("digits", *b"0123456"), DType::U8, vec![7])?;
//! let mut buffer = [0; 3];
//! read_into(vec![("digits", &every(&digits, 0, 3)?, &mut buffer[..])], None, &Options::default())?;
//! assert_eq!(&buffer, b"036");
//! # Ok::<(), reslice::Error>(())
//! ```

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, Location, Result, Tensor};
use reslice_plan::edit;
pub use reslice_plan::edit::Fit;

use super::open::open_with;
use crate::request::{self, FitRequest, ReadRequest};
use crate::{Opened, Options};

/// Fills each buffer with its tensor's elements, row-major, on threads that last only as long as the call.
///
/// Errors call a tensor by the name before it. `source` is where the tensors lie, which decides how many reads
/// are in flight. A checksum is checked if the tensors together take half of what it covers.
pub fn read_into(
    reads: Vec<(&str, &Tensor, &mut [u8])>,
    source: Option<&Location>,
    options: &Options,
) -> Result<()> {
    let context = request::runtime(options).start(source.as_slice())?;
    context.executor.read_each_into(reads)
}

/// The elements whose index along `dim` is a multiple of `step`.
///
/// Every third of 7 is the first column of the first 6 as `[2, 3]`, and then the last one.
pub fn every(tensor: &Tensor, dim: usize, step: u64) -> Result<Tensor> {
    let len = tensor.len_of(dim)?;
    if step <= 1 || len <= 1 {
        return Ok(tensor.clone());
    }
    let groups = (len - 1) / step;
    let last = tensor.narrow(dim, groups * step..groups * step + 1)?;
    if groups == 0 {
        return Ok(last);
    }
    let with_lengths =
        |lengths: &[u64]| [&tensor.shape()[..dim], lengths, &tensor.shape()[dim + 1..]].concat();
    let grouped = tensor
        .narrow(dim, 0..groups * step)?
        .reshape(with_lengths(&[groups, step]))?;
    let firsts = grouped
        .narrow(dim + 1, 0..1)?
        .reshape(with_lengths(&[groups]))?;
    Tensor::concat(vec![firsts, last], dim)
}

/// [`open`](crate::open), in the form in which most tensors have the names and shapes of `model`.
///
/// That may add or drop the names of wrappers such as DDP, fuse experts, and give a tied weight its other name. Unlike
/// [`fit`], it crops, pads and casts nothing. Only the names and shapes of `model` count, and its
/// `extras.derived_config` if the save has no config.
pub fn open_for(source: &Location, model: &Checkpoint, options: &Options) -> Result<Opened> {
    let request = ReadRequest::new(options)?;
    let mut opened = open_with(source, &request)?;
    let bare_model = unwrapped(model);
    let mut bare = unwrapped(&opened.checkpoint);
    // A preset may need the config too.
    let config = &mut bare.extras.derived_config;
    *config = model.extras.derived_config.clone().or(config.take());

    let mut trials = vec![bare.clone()];
    if !options.keep_names && fitting(&bare, &bare_model) < bare_model.entries.len() {
        // What cannot take those names does not fit under them either, and the caller reports that.
        trials.extend(request.edits.with_hf_names(bare).ok());
    }
    let pairs = bare_model.entries.iter().zip(&model.entries);
    let own_names: HashMap<_, _> = pairs.map(|(bare, own)| (&*bare.name, &own.name)).collect();
    // Two forms can differ in shapes alone, so a draw goes to the later trial: the one with the fewest changes.
    for mut trial in trials.into_iter().rev() {
        request.edits.forms.like(&mut trial, None, &bare_model)?;
        edit::rename_with(&mut trial, |name| own_names.get(name).copied().cloned());
        if fitting(&trial, model) >= fitting(&opened.checkpoint, model) {
            opened.checkpoint = trial;
        }
    }
    Ok(opened)
}

/// `checkpoint` without the names of wrappers, unless they are all that tells two tensors apart.
fn unwrapped(checkpoint: &Checkpoint) -> Checkpoint {
    let mut bare = checkpoint.clone();
    edit::drop_wrappers(&mut bare);
    match bare.check_names() {
        Ok(()) => bare,
        Err(_) => checkpoint.clone(),
    }
}

/// How well `checkpoint` fits: the number of the names of `model` that it has.
fn fitting(checkpoint: &Checkpoint, model: &Checkpoint) -> usize {
    let names: HashSet<_> = checkpoint.entries.iter().map(|it| &it.name).collect();
    let entries = model.entries.iter();
    entries.filter(|it| names.contains(&it.name)).count()
}

/// [`Options::like`] for a template that the caller holds, followed by [`Options::dtype`]. Reads nothing.
pub fn fit(checkpoint: &mut Checkpoint, template: &Checkpoint, options: &Options) -> Result<Fit> {
    let request = FitRequest::new(options)?;
    let notes = &request.notes;
    let fit = crate::edits::fit(
        checkpoint,
        template,
        "the template",
        request.is_strict,
        notes,
    )?;
    if let Some(cast) = &request.cast {
        cast.apply(checkpoint, None, notes)?;
    }
    Ok(fit)
}
