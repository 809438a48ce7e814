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

use reslice_core::{Checkpoint, Location, Result, Tensor};
pub use reslice_plan::edit::Fit;

use crate::Options;
use crate::request::{self, FitRequest};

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
