//! The embedding and the output layer: whether they have the config's vocabulary, and are tied as it says.

use reslice_core::{Entry, Error, Result, Setting, Tensor, message};
use reslice_models::{TIE_KEY as TIE, class_has_head};
use reslice_plan::edit::has_token_rows;
use serde_json::Value as Json;

use super::layers::layer_of;
use super::{Config, Model, give_its_config, text_section};

const SIZE: &str = "vocab_size";
/// What models call their output layer. Every other module with a row for each token is an embedding.
const HEADS: [&str; 5] = ["lm_head", "embed_out", "output_layer", "output", "decoder"];
/// Model types whose embedding has rows for more than the vocabulary (transformers 5.27).
const WITH_EXTRA_ROWS: [&str; 7] = [
    "clvp", "mllama", "moshi", "musicgen", "cpmant", "kyutai", "fsmt",
];

/// The language model's matrices with a row for each token: its embeddings, and its output layers.
fn matrices<'a>(model: &Model<'a>) -> (Vec<&'a Entry>, Vec<&'a Entry>) {
    let is_matrix = |entry: &&Entry| {
        // A quantized matrix is packed into another shape.
        let is_plain = entry.tensor.ndim() == 2 && entry.tensor.dtype().is_wide_float();
        let is_other_tower = ["vision", "visual", "audio"]
            .iter()
            .any(|word| entry.name.contains(word));
        is_plain
            && has_token_rows(&entry.name)
            && layer_of(&entry.name).is_none()
            && !is_other_tower
    };
    let is_head = |entry: &Entry| {
        entry
            .name
            .rsplit('.')
            .nth(1)
            .is_some_and(|module| HEADS.contains(&module))
    };
    model
        .weights
        .iter()
        .copied()
        .filter(is_matrix)
        .partition(|entry| !is_head(entry))
}

fn rows(entry: &Entry) -> u64 {
    entry.tensor.shape()[0]
}

/// `None` if the config does not say, or says both.
fn is_tied(model: &Model) -> Option<bool> {
    match (model.config.json[TIE].as_bool(), model.text[TIE].as_bool()) {
        (Some(outer), Some(inner)) if outer != inner => None,
        (outer, inner) => outer.or(inner).or(model.ties_head()),
    }
}

/// Refuses a language model that has no output layer, under a config that does not tie one to the embedding.
pub(super) fn check_head_is_present(model: &Model) -> Result<()> {
    let (embeddings, _) = matrices(model);
    let [embedding] = embeddings[..] else {
        return Ok(());
    };
    let wants_head = class_has_head(&model.config.json).unwrap_or(model.outline.is_some());
    // A base model is saved without a prefix, and a classifier has another head. Either may keep the config of the
    // language model that it was made from.
    let Some(prefix) = [
        "model.",
        "transformer.",
        "gpt_neox.",
        "backbone.",
        "language_model.model.",
    ]
    .into_iter()
    .find(|prefix| embedding.name.starts_with(prefix)) else {
        return Ok(());
    };
    let has_towers = text_section(&model.config.json).is_some();
    let could_be_head = |entry: &&Entry| {
        let is_named_so = ["head", "score", "classifier", "output"]
            .iter()
            .any(|word| entry.name.contains(word));
        let is_outside = !entry.name.starts_with(prefix) && !has_towers;
        let has_its_size = entry.tensor.shape().contains(&rows(embedding));
        let is_tower = entry.name.contains("vision")
            || entry
                .name
                .split('.')
                .any(|part| part.parse::<u64>().is_ok());
        entry.name != embedding.name
            && (is_outside || (!is_tower && (is_named_so || has_its_size && !is_norm(entry))))
    };
    if !wants_head || is_tied(model) != Some(false) || model.weights.iter().any(could_be_head) {
        return Ok(());
    }
    let fault = format!(
        "there is no lm_head.weight, and {} does not tie it to {}, so from_pretrained would fill it with random values; if the \
         model was trained with tied weights, it needs {TIE} to be true",
        model.config.name, embedding.name
    );
    model.lacks(fault, model.left_out().any(has_token_rows))
}

fn is_norm(entry: &Entry) -> bool {
    entry.tensor.ndim() < 2
}

/// Under a config that ties them, the embedding or the head, made to fail when it is read unless it equals the other.
///
/// transformers 4.46 puts one in place of the other. Version 5.27 does not, and itself saves T5's own head that way.
pub(super) fn compare_tied_head(model: &Model) -> Result<Option<Entry>> {
    let (embeddings, heads) = matrices(model);
    let ([embedding], [head]) = (&embeddings[..], &heads[..]) else {
        return Ok(None);
    };
    let is_decoder = model.config.json["is_encoder_decoder"] != true;
    let ties_this_head = head.name.ends_with("lm_head.weight") || model.outline.is_some();
    let is_comparable =
        !head.tensor.same(&embedding.tensor) && head.tensor.shape() == embedding.tensor.shape();
    if is_tied(model) != Some(true) || !is_decoder || !ties_this_head || !is_comparable {
        return Ok(None);
    }
    let complaint = format!(
        "{} ties {} to {}, but they differ; this model needs {TIE} to be false",
        model.config.name, head.name, embedding.name
    );
    // A cast may have kept one of them wider.
    let is_head_wider = head.tensor.dtype().size() > embedding.tensor.dtype().size();
    let (narrow, wide) = if is_head_wider {
        (embedding, head)
    } else {
        (head, embedding)
    };
    let copies = vec![
        narrow.tensor.clone(),
        wide.tensor.cast(narrow.tensor.dtype())?,
    ];
    Ok(Some(Entry::new(
        &narrow.name,
        Tensor::matching(copies, complaint)?,
        narrow.role.clone(),
    )))
}

/// The `vocab_size` that the config must get, if it is not the one that it has.
pub(super) fn new_size(model: &Model) -> Result<Option<u64>> {
    let (embeddings, heads) = matrices(model);
    let all = [embeddings, heads].concat();
    let Some(first) = all.first() else {
        return Ok(None);
    };
    let size = rows(first);
    let file = &model.config.name;
    if let Some(other) = all.iter().find(|entry| rows(entry) != size) {
        if model.outline.is_none() {
            return Ok(None);
        }
        return Err(Error::mismatch(message!(
            "{} has {size} rows and {} has {}, so no {SIZE} fits both; {} crops them alike",
            &first.name,
            &other.name,
            rows(other).to_string(),
            Setting::VocabSize
        )));
    }
    let reshaped = &model.options.changes.reshaped;
    let is_asked = model.options.vocab_size.is_some()
        || all.iter().any(|entry| reshaped.contains(&entry.name));
    let Some(stated) = model.text[SIZE].as_u64() else {
        // A config may leave out what is the default of its class.
        let has_default = model.outline.is_some() || text_section(&model.config.json).is_some();
        return Ok((is_asked && has_default).then_some(size));
    };
    if stated == size || (!is_asked && has_other_reason(model, size)) {
        return Ok(None);
    }
    let facts = format!(
        "{file} has a {SIZE} of {stated}, but {} has {size} rows",
        first.name
    );
    if size < stated && !is_asked {
        return Err(Error::mismatch(message!(
            "{facts}; {}, or {} if the rows are right",
            give_its_config(),
            Setting::VocabSize.to(size)
        )));
    }
    // torch's Embedding refuses a padding index past its end.
    if let Some(padding) = model.text["pad_token_id"]
        .as_u64()
        .filter(|id| (size..stated).contains(id))
    {
        return Err(Error::mismatch(format!(
            "{facts}, which leaves out its pad_token_id {padding}"
        )));
    }
    if !is_asked {
        model.notes.warn(message!(
            "{facts}, so the output's config says {size}; if the last rows are padding, {} removes them",
            Setting::VocabSize.to(stated)));
    }
    Ok(Some(size))
}

/// Whether the model makes an embedding of `size` rows from another setting than `vocab_size` alone.
fn has_other_reason(model: &Model, size: u64) -> bool {
    let explains = |(key, value): (&String, &Json)| {
        let is_a_size = key.contains("vocab") || key == "embedding_size";
        let padded = |multiple| {
            model.text[SIZE]
                .as_u64()?
                .checked_next_multiple_of(multiple)
        };
        let is_padding =
            key.starts_with("pad_vocab") && value.as_u64().and_then(padded) == Some(size);
        is_padding || (is_a_size && value.as_u64() == Some(size))
    };
    let is_explained = model.text.as_object().into_iter().flatten().any(explains);
    is_explained || model.is_one_of(&WITH_EXTRA_ROWS)
}

/// Makes the config say that the head is a weight of its own.
pub(in crate::hf) fn untie(config: &mut Config) -> Result<()> {
    if let Some(section) = text_section(&config.json)
        && config.json[section][TIE] == true
    {
        config.set(&[section, TIE], &false.into())?;
    }
    config.set(&[TIE], &false.into())
}

pub(in crate::hf) fn set_size(config: &mut Config, size: u64) -> Result<()> {
    let Some(section) = text_section(&config.json) else {
        return config.set(&[SIZE], &size.into());
    };
    // Older configs of such models repeat it at the top.
    if config.json[SIZE].is_u64() {
        config.set(&[SIZE], &size.into())?;
    }
    config.set(&[section, SIZE], &size.into())
}
