//! Whether a checkpoint has just the tensors that its config calls for.

mod table;

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use reslice_core::{Checkpoint, Entry, Result};
use reslice_plan::edit::has_token_rows;
use serde_json::Value as Json;

use crate::ties::class_of;
use crate::{Architecture, Ties};
use table::Inventory;
pub use table::Listed;
pub(crate) use table::Table;

/// How a checkpoint differs from the model of its config.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Misfits {
    /// The model's tensors that it lacks.
    pub missing: Vec<String>,
    /// The output layer, if the config's class has one of its own and the checkpoint has none.
    pub missing_head: Option<String>,
    /// Its tensors within the model that the model does not have.
    pub extra: Vec<String>,
    /// Its tensors beside the model, such as the head of another task.
    pub beside: Vec<String>,
    /// Its tensors of another shape than the model's.
    pub misshapen: Vec<Misshapen>,
}

/// A tensor whose shape contradicts the config.
#[derive(Clone, Debug)]
pub struct Misshapen {
    name: String,
    found: Vec<u64>,
    expected: Vec<Option<u64>>,
}

impl Misshapen {
    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it differs only in having a row for another number of tokens.
    pub fn is_other_vocabulary(&self) -> bool {
        let has_rows = has_token_rows(&self.name) || self.name.ends_with("shared_head.head.weight");
        let columns = self.found.get(1..).zip(self.expected.get(1..));
        has_rows && columns.is_some_and(|(found, expected)| fits(found, expected))
    }
}

impl fmt::Display for Misshapen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = |length: &Option<u64>| length.map_or("?".into(), |it| it.to_string());
        let expected: Vec<String> = self.expected.iter().map(length).collect();
        write!(
            f,
            "{} is {:?}, but by the model's config it is [{}]",
            self.name,
            self.found,
            expected.join(", ")
        )
    }
}

fn fits(found: &[u64], expected: &[Option<u64>]) -> bool {
    let agrees = |(found, expected): (&u64, &Option<u64>)| expected.is_none_or(|it| it == *found);
    found.len() == expected.len() && found.iter().zip(expected).all(agrees)
}

impl Architecture {
    /// The tensors of the published form, as far as the file lists them for `config`. `checkpoint` shows which of the
    /// model's variants is meant.
    pub fn tensors(&self, config: &Json, checkpoint: &Checkpoint) -> Result<Vec<Listed>> {
        Ok(Inventory::of(self, config, checkpoint, 0)?
            .unwrap_or_default()
            .tensors)
    }

    /// Holds the weights of `checkpoint`, which is in the published form, against those of the model of `config`.
    ///
    /// `None` if that cannot be done: the file lists no tensors, the config does not count them, or no name is the model's.
    pub fn misfits(&self, checkpoint: &Checkpoint, config: &Json) -> Result<Option<Misfits>> {
        let Some(mut inventory) = Inventory::of(self, config, checkpoint, 0)? else {
            return Ok(None);
        };
        let weights = checkpoint
            .entries
            .iter()
            .filter(|entry| entry.role.is_model());
        let mut unknown: BTreeMap<&str, &Entry> =
            weights.map(|entry| (entry.name.as_str(), entry)).collect();
        let base = self.outline()?.map_or("", |outline| &outline.base);
        let outline = self.outline_of(config, checkpoint)?;
        let own_base = outline.as_ref().map_or("", |outline| &outline.base);
        // `from_pretrained` adds the prefix that a base model is saved without.
        let is_base_model = !unknown.keys().any(|name| name.starts_with(own_base));
        let own_base = if is_base_model { "" } else { own_base };
        if own_base != base {
            for listed in &mut inventory.tensors {
                if let Some(rest) = listed.name.strip_prefix(base) {
                    listed.name = format!("{own_base}{rest}");
                }
            }
        }

        let is_quantized = !config["quantization_config"].is_null();
        let ties = Ties::new(config, Some(self));
        let mut misfits = Misfits::default();
        let mut absent = Vec::new();
        for listed in &inventory.tensors {
            let Some(entry) = unknown.remove(listed.name.as_str()) else {
                absent.push(listed);
                continue;
            };
            // A quantized matrix may be packed into any shape.
            let has_shape =
                entry.tensor.refusal().is_none() && !(is_quantized && listed.shape.len() > 1);
            if has_shape && !fits(entry.tensor.shape(), &listed.shape) {
                misfits.misshapen.push(Misshapen {
                    name: listed.name.clone(),
                    found: entry.tensor.shape().into(),
                    expected: listed.shape.clone(),
                });
            }
        }
        if absent.len() == inventory.tensors.len() {
            return Ok(None);
        }

        let roots: HashSet<&str> = inventory
            .tensors
            .iter()
            .map(|listed| root(&listed.name))
            .collect();
        let task_heads = task_heads(config);
        for name in unknown.keys() {
            let is_tied_copy = ties.original(name, checkpoint).is_some();
            let full_name = match name.strip_prefix(own_base) {
                Some(rest) => format!("{base}{rest}"),
                None => name.to_string(),
            };
            let is_unlisted = inventory
                .unlisted
                .iter()
                .any(|pattern| pattern.is_match(name) || pattern.is_match(&full_name));
            if is_quantized || is_tied_copy || is_unlisted || task_heads.contains(&root(name)) {
                continue;
            }
            if roots.contains(root(name)) {
                misfits.extra.push((*name).into());
            } else {
                misfits.beside.push((*name).into());
            }
        }
        for listed in absent {
            let name = &listed.name;
            if is_quantized && has_other_tensor_of_module(&unknown, name) {
                continue;
            }
            if !listed.is_optional {
                if !ties.has_stand_in(name, checkpoint) {
                    misfits.missing.push(name.clone());
                }
            } else if ties.needs_own_head(name) && !is_base_model && misfits.beside.is_empty() {
                misfits.missing_head = Some(name.clone());
            }
        }
        // Another tensor beside the model may be the head, in a class of the user's own.
        if let Some(head) = task_heads.first()
            && !unknown.keys().any(|name| task_heads.contains(&root(name)))
            && !is_base_model
            && misfits.beside.is_empty()
            && config["auto_map"].is_null()
        {
            misfits.missing.push(format!("{head}.weight"));
        }
        // A model's own code may add what it likes, and may have what seems absent under other names.
        if !config["auto_map"].is_null() && !misfits.extra.is_empty() {
            misfits.beside.append(&mut misfits.extra);
            misfits.missing.clear();
        }
        Ok(Some(misfits))
    }
}

/// What the head of the config's class may be called, if that is for another task than predicting tokens.
fn task_heads(config: &Json) -> &'static [&'static str] {
    match class_of(config).rsplit_once("For") {
        Some((_, "SequenceClassification" | "TokenClassification")) => {
            &["score", "classifier", "classification_head"]
        }
        Some((_, "QuestionAnswering")) => &["qa_outputs"],
        _ => &[],
    }
}

/// The first part of a name.
fn root(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// Whether a quantized tensor takes the place of `name`: `up_proj.qweight` for `up_proj.weight`, or
/// `experts.down_proj_blocks` for `experts.down_proj`.
fn has_other_tensor_of_module(names: &BTreeMap<&str, &Entry>, name: &str) -> bool {
    let start = name.strip_suffix("weight").unwrap_or(name);
    let next = names.range(start..).next();
    next.is_some_and(|(next, _)| next.starts_with(start))
}
