//! The weights, the frozen ones too, and the buffers.

use std::collections::{HashMap, HashSet};

use reslice_conventions::lightning::TRAINED_MODEL_KEY;
use reslice_conventions::peft;
use reslice_core::{
    Checkpoint, Entry, Error, Loss, LossKind, Notes, Result, Role, Setting, Tensor, message,
};
use reslice_plan::edit::{check_readable, has_token_rows};

use crate::names::Translation;
use crate::state::{NamedState, is_master, weights};
use crate::values::is_counter;

/// The source's tensor for each of `wanted`: its master if it has one, rounded to the wanted dtype.
///
/// Names that the template ties get one and the same tensor.
pub(crate) fn values_for(wanted: &[Entry], source: &Checkpoint) -> Result<Vec<Tensor>> {
    let state = NamedState::of(source);
    let own: HashMap<&str, &Entry> = weights(source)
        .map(|entry| (entry.name.as_str(), entry))
        .collect();
    let translation = Translation::new(
        wanted.iter().map(|entry| entry.name.as_str()),
        own.keys().copied(),
    );
    let mut by_identity = HashMap::<usize, Vec<(&Entry, &Tensor)>>::new();
    for entry in wanted {
        if let Some(name) = translation.of(&entry.name) {
            check_readable(own[name])?;
            let value = state.master(name).unwrap_or(&own[name].tensor);
            by_identity
                .entry(entry.tensor.identity())
                .or_default()
                .push((entry, value));
        }
    }
    let mut values = HashMap::new();
    for entry in wanted {
        if let Some(names) = by_identity.remove(&entry.tensor.identity()) {
            values.insert(entry.tensor.identity(), one_value(&names)?);
        }
    }
    let value_for = |entry: &Entry| {
        let of = if values.contains_key(&entry.tensor.identity()) {
            Some(entry)
        } else {
            embedding_tied_to(entry, wanted)?
        };
        let value = of.and_then(|of| values.get(&of.tensor.identity()));
        value
            .cloned()
            .ok_or_else(|| only_in("template", &entry.name))
    };
    wanted.iter().map(value_for).collect()
}

/// Lightning's `WeightAveraging` saves the average as the model. A job without it goes on from the trained weights.
pub(crate) fn take_trained_weights(
    source: &mut Checkpoint,
    template: &Checkpoint,
    notes: &Notes,
) -> Result<()> {
    if source.extras.entry(TRAINED_MODEL_KEY).is_none()
        || template.extras.entry(TRAINED_MODEL_KEY).is_some()
    {
        return Ok(());
    }
    let prefix = format!("{TRAINED_MODEL_KEY}.");
    let trained = source
        .entries
        .extract_if(.., |it| it.name.starts_with(&prefix));
    let trained: HashMap<_, _> = trained.map(|it| (it.name, it.tensor)).collect();
    for entry in source.entries.iter_mut().filter(|it| it.role.is_model()) {
        let name = format!("{prefix}{}", entry.name);
        let absent = || {
            Error::incomplete(format!(
                "the source's model is an average, and it has no {name}"
            ))
        };
        entry.tensor = trained.get(&name).ok_or_else(absent)?.clone();
    }
    source
        .extras
        .entries
        .retain(|(key, _)| key != TRAINED_MODEL_KEY);
    let why = "the new job keeps no average, and gets the weights that were trained";
    notes.lose(Loss::new(LossKind::Values, why).of(["the moving average"]));
    Ok(())
}

fn only_in(side: &str, name: &str) -> Error {
    Error::mismatch(message!(
        "only the {side} has {name}; {} and {} can make the source's names fit",
        Setting::Rename,
        Setting::Exclude
    ))
}

/// The tensor for names that the template ties. Where the source has several, they must be equal.
fn one_value(names: &[(&Entry, &Tensor)]) -> Result<Tensor> {
    let mut seen = HashSet::new();
    let mut copies = Vec::new();
    for (entry, value) in names
        .iter()
        .filter(|(_, value)| seen.insert(value.identity()))
    {
        copies.push(in_dtype_of(entry, value)?);
    }
    let names: Vec<&str> = names.iter().map(|(entry, _)| entry.name.as_str()).collect();
    Tensor::matching(
        copies,
        format!(
            "the template ties {}, but they differ in the source",
            names.join(" to ")
        ),
    )
}

/// `value` for the place of `entry`.
pub(crate) fn in_dtype_of(entry: &Entry, value: &Tensor) -> Result<Tensor> {
    if value.shape() != entry.tensor.shape() {
        return Err(Error::mismatch(format!(
            "{} is {:?} in the source, but {:?} in the template",
            entry.name,
            value.shape(),
            entry.tensor.shape()
        )));
    }
    value
        .cast(entry.tensor.dtype())
        .map_err(|error| error.in_tensor(&entry.name))
}

/// The embedding among `entries` that has the values of `head`. DCP stores tied weights twice, with no link.
fn embedding_tied_to<'a>(head: &Entry, entries: &'a [Entry]) -> Result<Option<&'a Entry>> {
    for other in entries.iter().filter(|other| could_be_tied(head, other)) {
        if reslice_exec::have_equal_ends(&head.tensor, &other.tensor)? {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

fn could_be_tied(head: &Entry, other: &Entry) -> bool {
    let are_by_token = has_token_rows(&head.name) && has_token_rows(&other.name);
    are_by_token && head.name != other.name && head.tensor.shape() == other.tensor.shape()
}

/// Fails if the source has a weight for which the template has no place. `values` are those for `wanted`.
pub(crate) fn check_none_is_left_over(
    wanted: &[Entry],
    values: &mut [Tensor],
    source: &Checkpoint,
    notes: &Notes,
) -> Result<()> {
    let translation = Translation::new(
        wanted.iter().map(|entry| entry.name.as_str()),
        weights(source).map(|entry| entry.name.as_str()),
    );
    let places: HashMap<&str, usize> = wanted
        .iter()
        .zip(0..)
        .filter_map(|(entry, at)| Some((translation.of(&entry.name)?, at)))
        .collect();
    let (placed, left_over): (Vec<&Entry>, Vec<&Entry>) =
        weights(source).partition(|entry| places.contains_key(entry.name.as_str()));
    let placed_tensors: HashSet<usize> =
        placed.iter().map(|entry| entry.tensor.identity()).collect();
    let is_adapter = wanted.iter().any(|entry| peft::is_adapter(&entry.name))
        && !wanted.iter().any(|entry| is_frozen_base(&entry.name));
    for entry in left_over {
        if placed_tensors.contains(&entry.tensor.identity()) || is_counter(entry) {
            continue;
        }
        if is_adapter && !peft::is_adapter(&entry.name) {
            notes.warn("the template holds only an adapter, so the source's frozen weights are left out; the new job must load the same base model");
            continue;
        }
        // A safetensors file has only the first name of tied weights. The copy is compared as the other is written.
        let Some(embedding) = placed.iter().find(|other| could_be_tied(entry, other)) else {
            return Err(only_in("source", &entry.name));
        };
        let value = &mut values[places[embedding.name.as_str()]];
        let complaint = format!(
            "the template has no {}, and in the source it differs from {}",
            entry.name, embedding.name
        );
        *value = Tensor::matching(
            vec![value.clone(), entry.tensor.cast(value.dtype())?],
            complaint,
        )?;
    }
    Ok(())
}

/// Whether only a whole model has the tensor `name`. peft saves an adapted embedding's own weight with the adapter.
fn is_frozen_base(name: &str) -> bool {
    name.contains(".base_layer.") && !has_token_rows(&name.replace(".base_layer.", "."))
}

/// A job without masters goes on from rounded weights.
pub(crate) fn warn_of_narrowed_masters(result: &Checkpoint, source: &Checkpoint, notes: &Notes) {
    let state = NamedState::of(source);
    let trained: HashSet<&str> = state.trained.iter().copied().collect();
    let has_masters = result
        .entries
        .iter()
        .any(|entry| matches!(&entry.role, Role::State { key, .. } if is_master(key)));
    let own = weights(source).filter(|entry| trained.contains(entry.name.as_str()));
    let ours = own
        .map(|entry| state.master(&entry.name).unwrap_or(&entry.tensor).dtype())
        .min_by_key(|dtype| dtype.size());
    let floats = weights(result)
        .map(|entry| entry.tensor.dtype())
        .filter(|dtype| dtype.is_wide_float());
    if let Some((ours, theirs)) = ours.zip(floats.max_by_key(|dtype| dtype.size()))
        && theirs.size() < ours.size()
        && !has_masters
    {
        notes.warn(format!("the new job keeps its weights only in {theirs}, so the source's {ours} masters are rounded"));
    }
}
