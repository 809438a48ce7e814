//! An output layer that the base ties to its embedding.
//!
//! An adapter wraps modules, not weights. If it changes one of the two, or each in its own way, the trained model had two
//! matrices. peft's own merge adds every update to the shared one, and so gives another model.

use reslice_core::{Checkpoint, Entry, Error, Result, Role, Tensor};
use reslice_exec::have_equal_ends;
use reslice_models::{TIE_KEY, Ties, class_has_head, class_of};
use reslice_plan::edit::has_token_rows;
use serde_json::Value as Json;

use crate::Config;
use crate::change::{Change, Changes};

/// The output layer in a live model of transformers 5.
pub(crate) const HEAD: &str = "lm_head.weight";

/// What becomes of the tie.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// There is nothing more to do.
    Settled,
    /// The head has been taken out of the base, and is to be the merged embedding again under this name.
    Repeat(String),
    /// The head is now a tensor of its own.
    Untied,
}

/// Makes `base` and `changes` such that each change has a tensor to itself.
pub(crate) fn settle(
    base: &mut Checkpoint,
    changes: &mut Changes,
    ties: Ties,
    model_config: &Json,
    config: &Config,
) -> Result<Outcome> {
    let Some((head, embedding)) = tied_pair(base, changes, ties, model_config) else {
        refuse_unknown_ties(changes, ties, model_config)?;
        move_to_originals(base, changes, ties);
        return Ok(Outcome::Settled);
    };
    // The adapter may know the embedding by its name in memory.
    let end = embedding.name.rmatch_indices('.').nth(1);
    let end = end.map_or(&*embedding.name, |(dot, _)| &embedding.name[dot..]);
    let embedding_name = changes.keys().find(|name| name.ends_with(end));
    let embedding_name = embedding_name.unwrap_or(&embedding.name).clone();
    if !changes.contains_key(&embedding_name) && !changes.contains_key(&head) {
        return Ok(Outcome::Settled);
    }

    let is_head = |entry: &&Entry| ties.original(&entry.name, base).is_some();
    let stored_head = base.entries.iter().find(is_head).cloned();
    // transformers 5 does not tie two that are stored with different values.
    if let Some(stored) = &stored_head
        && !are_alike(&stored.tensor, &embedding.tensor)?
    {
        return Ok(Outcome::Untied);
    }

    let mut of_embedding = changes.remove(&embedding_name).unwrap_or_default();
    let mut of_head = changes.remove(&head).unwrap_or_default();
    let stays_tied = stay_tied(&of_embedding, &of_head, config)?;
    of_embedding.shared = of_embedding.shared.or(of_head.shared.clone());
    of_head.shared = of_head.shared.or(of_embedding.shared.clone());
    changes.insert(embedding_name, of_embedding);
    if stays_tied {
        let Some(stored) = stored_head else {
            return Ok(Outcome::Settled);
        };
        base.entries.retain(|entry| entry.name != stored.name);
        return Ok(Outcome::Repeat(stored.name));
    }
    if stored_head.is_none() {
        let copy = Entry::new(&head, embedding.tensor, Role::Weight);
        base.entries.push(copy);
    }
    changes.insert(head, of_head);
    Ok(Outcome::Untied)
}

/// The adapter's name for the head, and the embedding of `base`, if the model is a decoder that ties the two.
fn tied_pair(
    base: &Checkpoint,
    changes: &Changes,
    ties: Ties,
    config: &Json,
) -> Option<(String, Entry)> {
    if config["is_encoder_decoder"] == true || config.is_null() {
        return None;
    }
    let stored = base.entries.iter().map(|entry| &entry.name);
    let mut names = changes.keys().chain(stored).map(String::as_str);
    let is_head = |name: &&str| has_token_rows(name) && ties.original(name, base).is_some();
    let head = match names.find(is_head) {
        Some(head) => head,
        None if class_has_head(config) == Some(false) => return None,
        None => HEAD,
    };
    let embedding = ties.original(head, base)?;
    // Where the config does not say, only a base without an output layer shows a tie.
    let is_other_matrix = |it: &Entry| has_token_rows(&it.name) && it.name != embedding.name;
    if !ties.ties_head() && base.entries.iter().any(is_other_matrix) {
        return None;
    }
    Some((head.into(), embedding.clone()))
}

/// Whether the two modules computed with one matrix (`set_additional_trainable_modules` in `utils/other.py`).
fn stay_tied(embedding: &Change, head: &Change, config: &Config) -> Result<bool> {
    let is_ensured = config.ensure_weight_tying;
    let by_rows = match (&embedding.rows, &head.rows) {
        (_, None) => true,
        (None, Some(_)) => false,
        (Some(ours), Some(theirs)) => ours.indices == theirs.indices,
    };
    let by_copies = match (&embedding.saved, &head.saved) {
        (None, None) => match (&embedding.shared, &head.shared) {
            (Some(ours), Some(theirs)) => are_alike(ours, theirs)?,
            _ => true,
        },
        (None, Some(_)) => false,
        (Some(_), None) => is_ensured,
        (Some(ours), Some(theirs)) => is_ensured && are_alike(ours, theirs)?,
    };
    let by_updates = match (&embedding.update, &head.update) {
        (None, None) => true,
        (None, Some(_)) => false,
        (Some(_), None) => is_ensured,
        // The two pairs only start out in the same memory. A cast or a move gives each its own, and they drift apart.
        (Some(ours), Some(theirs)) => is_ensured && ours.mirrors(theirs)?,
    };
    Ok(by_rows && by_copies && by_updates)
}

fn are_alike(a: &Tensor, b: &Tensor) -> Result<bool> {
    Ok(a.same(b) || have_equal_ends(a, b)?)
}

/// Refuses to change one name of a matrix whose other names cannot be given matrices of their own.
fn refuse_unknown_ties(changes: &Changes, ties: Ties, config: &Json) -> Result<()> {
    let class = class_of(config);
    let has_head = class_has_head(config) == Some(true) || class.ends_with("ForMaskedLM");
    let is_head_tied =
        ties.ties_head() || (ties.stated().is_none() && !class.ends_with("CausalLM"));
    let is_tied = |name: &str| {
        // An encoder and a decoder share their embedding, whatever the config says.
        let is_shared = config["is_encoder_decoder"] == true && name != HEAD;
        has_token_rows(name) && name.ends_with(".weight") && (is_shared || has_head && is_head_tied)
    };
    let mut changed = changes.iter().filter(|(_, change)| change.breaks_ties());
    match changed.find(|(name, _)| is_tied(name)) {
        Some((name, _)) => Err(Error::unsupported(format!(
            "the adapter changes {name} but not the modules that are tied to it, and only the head of a decoder can be untied ({TIE_KEY})"
        ))),
        None => Ok(()),
    }
}

/// A live model has each name of a tied weight, and a published one only the first.
fn move_to_originals(base: &Checkpoint, changes: &mut Changes, ties: Ties) {
    let mut moves = Vec::new();
    for (name, change) in changes.iter() {
        if !change.breaks_ties()
            && let Some(original) = ties.original(name, base)
            && base.get(name).is_none()
        {
            moves.push((name.clone(), original.name.clone()));
        }
    }
    for (name, original) in moves {
        let moved = changes.remove(&name).unwrap_or_default();
        let change = changes.entry(original).or_default();
        change.shared = change.shared.take().or(moved.shared);
        change.rows = change.rows.take().or(moved.rows);
    }
}
