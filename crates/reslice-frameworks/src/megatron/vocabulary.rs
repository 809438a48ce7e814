//! Padding the vocabulary for a number of tensor-parallel ranks.

use reslice_core::{Checkpoint, Entry, Error, Result, Tensor};
use reslice_plan::edit::{self, has_token_rows, is_scalar_state, subject};

use super::args::Args;
use crate::WriteOptions;
use crate::common::tensor_parallel::ParallelSizes;

/// The most rows that padding may add to a vocabulary.
pub(super) const PADDING_LIMIT: u64 = 1 << 16;

/// Megatron pads the vocabulary to a multiple of `make_vocab_size_divisible_by` * tp: 61 tokens take 64 rows with
/// 8 * 2, and 72 with 8 * 3. Gives the number of rows, if there is an embedding.
pub(super) fn pad(
    checkpoint: &mut Checkpoint,
    args: &Args,
    grid: ParallelSizes,
    options: &WriteOptions,
) -> Result<Option<u64>> {
    let Some(first) = checkpoint.entries.iter().find(|entry| is_by_token(entry)) else {
        return Ok(None);
    };
    edit::check_readable(first)?;
    let rows = first
        .tensor
        .len_of(0)
        .map_err(|error| error.in_tensor(&first.name))?;
    let size = options.vocab_size.unwrap_or(rows);
    let multiple = multiple(args, grid.tp.into());
    let padded = size
        .checked_next_multiple_of(multiple)
        .filter(|&padded| padded > 0 && padded <= rows.saturating_add(PADDING_LIMIT));
    let (Some(padded), true) = (padded, size <= rows) else {
        let name = &first.name;
        return Err(Error::invalid(format!(
            "{name} has {rows} rows, not {size} tokens in a multiple of {multiple}"
        )));
    };
    resize(checkpoint, padded)?;
    Ok(Some(padded))
}

/// Gives the embedding, the output layer and their state this many rows, by dropping the last or adding zeros.
pub(super) fn resize(checkpoint: &mut Checkpoint, rows: u64) -> Result<()> {
    for entry in checkpoint.entries.iter_mut().filter(|it| is_by_token(it)) {
        entry.tensor =
            with_rows(&entry.tensor, rows).map_err(|error| error.in_tensor(&entry.name))?;
    }
    Ok(())
}

/// The rows of the embedding, if there is one.
pub(super) fn rows(checkpoint: &Checkpoint) -> Option<u64> {
    let mut weights = checkpoint.entries.iter().filter(|it| it.role.is_model());
    weights
        .find(|it| is_by_token(it))?
        .tensor
        .shape()
        .first()
        .copied()
}

/// What a job with `tp` tensor-parallel ranks pads its vocabulary to a multiple of.
pub(super) fn multiple(args: &Args, tp: u64) -> u64 {
    let divisor = args.count("make_vocab_size_divisible_by");
    divisor.map_or(1, |it| it.saturating_mul(tp))
}

fn is_by_token(entry: &Entry) -> bool {
    has_token_rows(subject(entry)) && !is_scalar_state(entry)
}

fn with_rows(tensor: &Tensor, rows: u64) -> Result<Tensor> {
    let kept = tensor.narrow(0, 0..tensor.len_of(0)?.min(rows))?;
    let mut shape = kept.shape().to_vec();
    shape[0] = rows - shape[0];
    Tensor::concat(vec![kept, Tensor::zeros(tensor.dtype(), shape)?], 0)
}
