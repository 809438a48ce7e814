//! The tensors of shape `[0]` that a module has under ZeRO-3 in place of its partitioned parameters
//! (`free_param` in `runtime/zero/partition_parameters.py`, DeepSpeed 0.20).
//!
//! A job that saves its state dict without gathering it saves these. Small parameters may be whole beside them.

use std::collections::HashSet;

use reslice_conventions::peft;
use reslice_core::{Allow, Checkpoint, Entry, Error, Location, Notes, Role, Tensor};

/// Makes each placeholder in `checkpoint`, which was read from `source`, an error for whoever selects it.
///
/// With [`Allow::Missing`] they stay tensors, and get a warning.
pub fn refuse_placeholders(checkpoint: &mut Checkpoint, source: &Location, notes: &Notes) {
    let places = places(&checkpoint.entries);
    let Some(&first) = places.first() else {
        return;
    };
    if notes.allows(Allow::Missing) {
        notes.warn(fault(source).in_tensor(&checkpoint.entries[first].name));
        return;
    }
    let why = Error::NotAllowed {
        allow: Allow::Missing,
        cause: Box::new(fault(source)),
    };
    for place in places {
        let tensor = &mut checkpoint.entries[place].tensor;
        *tensor = Tensor::refused(tensor.dtype(), vec![0], why.clone());
    }
}

/// The fault of `file`, if placeholders are among its `entries`.
pub(crate) fn check(entries: &[Entry], file: &Location) -> Option<Error> {
    let first = *places(entries).first()?;
    Some(fault(file).in_tensor(&entries[first].name))
}

fn fault(source: &Location) -> Error {
    Error::incomplete(format!(
        "{source} has only a placeholder of shape [0] for it, as ZeRO-3 leaves when weights are saved without \
         being gathered; convert the job's global_step folder, which has the values"
    ))
}

/// Where the placeholders are. Models have real tensors of that shape too, such as a parameter that only tells the
/// device, so it takes a layer's weight, an adapter's, or a whole model of them.
fn places(entries: &[Entry]) -> Vec<usize> {
    let is_empty = |entry: &Entry| {
        let tensor = &entry.tensor;
        tensor.shape() == [0] && tensor.dtype().is_wide_float() && tensor.refusal().is_none()
    };
    // ZeRO leaves buffers whole, so a norm whose statistics are empty has no channels.
    let empty_norms: HashSet<&str> = entries
        .iter()
        .filter(|entry| is_empty(entry))
        .filter_map(|entry| entry.name.strip_suffix("running_mean"))
        .collect();
    let is_suspect = |entry: &Entry| {
        let leaf_start = entry.name.rfind('.').map_or(0, |dot| dot + 1);
        // A save that says how its job held a weight also recorded the true shape.
        entry.role == Role::Weight
            && entry.parameter.is_none()
            && is_empty(entry)
            && !empty_norms.contains(&entry.name[..leaf_start])
    };
    let mut places: Vec<usize> = (0..entries.len()).collect();
    places.retain(|&place| is_suspect(&entries[place]));

    let names = || places.iter().map(|&place| entries[place].name.as_str());
    let is_a_layers =
        |name: &str| name.rsplit('.').next() == Some("weight") || peft::is_adapter(name);
    let model_size = entries.iter().filter(|entry| entry.role.is_model()).count();
    let is_whole_model =
        model_size > 1 && places.len() == model_size && names().any(|name| name.contains('.'));
    if is_whole_model || names().any(is_a_layers) {
        places
    } else {
        Vec::new()
    }
}
