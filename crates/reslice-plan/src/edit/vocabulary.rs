//! The rows that pad a vocabulary.

use reslice_core::{Checkpoint, Error, Result, Setting, message};

use super::{Ties, check_readable, is_scalar_state, subject};

/// The modules with a row for each token, in Megatron, Hugging Face and Meta models.
const MODULES: [&str; 10] = [
    "word_embeddings",
    "word_embeddings_for_head",
    "output_layer",
    "embed_tokens",
    "wte",
    "lm_head",
    "tok_embeddings",
    "embed_in",
    "embed_out",
    "shared",
];
/// Modules whose last word alone would not show it: the embeddings of Nemotron-H in memory and of Mamba, and the heads of
/// BERT and RoBERTa.
const NESTED_MODULES: [&str; 5] = [
    "model.embeddings",
    "backbone.embeddings",
    "cls.predictions",
    "predictions.decoder",
    "lm_head.decoder",
];
/// BART's, which has one row, and a column for each token.
const LOGITS_BIAS: &str = "final_logits_bias";

/// Whether a weight of this name has a row for each token.
pub fn has_token_rows(name: &str) -> bool {
    let Some((module, "weight" | "bias")) = name.rsplit_once('.') else {
        return false;
    };
    let is_known = module
        .rsplit('.')
        .next()
        .is_some_and(|last| MODULES.contains(&last));
    is_known || name == "output.weight" || NESTED_MODULES.iter().any(|end| module.ends_with(end))
}

/// Keeps the first `size` rows of the embedding and the output layer, and says whether there are any such tensors.
pub fn crop_vocabulary(checkpoint: &mut Checkpoint, size: u64) -> Result<bool> {
    let mut ties = Ties::default();
    let mut found = false;
    for entry in checkpoint
        .entries
        .iter_mut()
        .filter(|entry| !is_scalar_state(entry))
    {
        let dim = match subject(entry) {
            LOGITS_BIAS => 1,
            name if has_token_rows(name) => 0,
            _ => continue,
        };
        check_readable(entry)?;
        let rows = entry
            .tensor
            .len_of(dim)
            .map_err(|error| error.in_tensor(&entry.name))?;
        if size == 0 || size > rows {
            return Err(Error::invalid(message!(
                "{} is {size}, but {} has {rows} rows; it only removes padding, and {} can add rows",
                Setting::VocabSize,
                &entry.name,
                Setting::Like
            )));
        }
        entry.tensor = ties.once(std::slice::from_ref(&entry.tensor), || {
            entry.tensor.narrow(dim, 0..size)
        })?;
        found = true;
    }
    Ok(found)
}
