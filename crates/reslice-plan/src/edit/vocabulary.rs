//! The rows that pad a vocabulary.

use reslice_core::{Checkpoint, Error, Result};

use super::{Ties, check_readable, is_scalar_state, subject};

/// The modules with a row for each token, in Megatron, Hugging Face and Meta models.
const MODULES: [&str; 7] =
    ["word_embeddings", "word_embeddings_for_head", "output_layer", "embed_tokens", "wte", "lm_head", "tok_embeddings"];

/// Whether a weight of this name has a row for each token.
pub fn has_token_rows(name: &str) -> bool {
    let mut parts = name.rsplit('.');
    let is_parameter = matches!(parts.next(), Some("weight" | "bias"));
    name == "output.weight" || (is_parameter && parts.next().is_some_and(|module| MODULES.contains(&module)))
}

/// Keeps the first `size` rows of the embedding and the output layer, and says whether there are any such tensors.
pub fn crop_vocabulary(checkpoint: &mut Checkpoint, size: u64) -> Result<bool> {
    let (mut ties, mut found) = (Ties::new(), false);
    for entry in checkpoint.entries.iter_mut().filter(|it| has_token_rows(subject(it)) && !is_scalar_state(it)) {
        check_readable(entry)?;
        let rows = entry.tensor.len_of(0).map_err(|error| error.in_tensor(&entry.name))?;
        if size == 0 || size > rows {
            return Err(Error::Invalid(format!(
                "--vocab-size is {size}, but {} has {rows} rows; it only removes padding, and --like can add rows",
                entry.name
            )));
        }
        entry.tensor = ties.once(std::slice::from_ref(&entry.tensor), || entry.tensor.narrow(0, 0..size))?;
        found = true;
    }
    Ok(found)
}
