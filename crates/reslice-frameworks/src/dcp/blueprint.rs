//! What a reader leaves for `reshard`, so that it can give the job every key back in its place.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{Error, Key, Result, Segment, State, Value};

use super::data::DataFiles;
use super::megatron::Flattening;
use super::metadata::Place;
use super::survey::Part;

/// An entry goes to the optimizer's folder if it is the optimizer's and there is one, and its fqn is its path joined
/// by dots. Only the exceptions are listed.
#[derive(Default)]
pub(crate) struct Blueprint {
    pub(crate) main: FolderKeys,
    pub(crate) optimizer: Option<FolderKeys>,
    /// The keys around the model, for entries that an edit renames.
    pub(crate) model_wrapper: Vec<Key>,
    /// The same for the optimizer's state dict.
    pub(crate) optimizer_wrapper: Vec<Key>,
    /// Whether the names of the model's entries start with the wrapper.
    pub(super) names_are_fqns: bool,
    /// The tensors that were asked for.
    pub(super) state: State,
    /// By the entry's name: whether it lies in the optimizer's folder, and its fqn.
    pub(super) exceptions: HashMap<String, (bool, String)>,
    /// By fqn.
    pub(super) flattenings: HashMap<String, Flattening>,
    /// Read only when they are resharded.
    pub(super) siblings: Vec<Part>,
    /// What the job must do differently to load the result.
    pub(crate) advice: Vec<String>,
    /// For a form that does not record whole shapes: the warning, unless a config confirms them.
    pub(super) shape_caveat: Option<String>,
    /// Why some part of the save cannot be carried.
    pub(super) losses: Vec<Error>,
}

impl Blueprint {
    /// What the names of the model's entries start with, that its parameters' own names do not: `model.`, or nothing.
    pub(super) fn name_prefix(&self) -> String {
        self.model_wrapper
            .iter()
            .filter(|_| self.names_are_fqns)
            .map(|key| format!("{key}."))
            .collect()
    }
}

/// One DCP folder, but for its tensors.
#[derive(Default)]
pub(crate) struct FolderKeys {
    /// Its path within the save: empty, or ending in `/`.
    pub(crate) prefix: String,
    /// Megatron records no nesting, and spells the optimizer's keys in its own way.
    pub(crate) is_megatron: bool,
    pub(crate) items: Vec<BytesItem>,
}

/// A key that is not a tensor.
#[derive(Clone)]
pub(crate) struct BytesItem {
    pub(crate) fqn: String,
    pub(crate) path: Vec<Key>,
    pub(crate) payload: Payload,
}

#[derive(Clone)]
pub(crate) enum Payload {
    /// In a DCP folder, once or by each rank. It is carried over unread.
    Stored(Arc<DataFiles>, Vec<Place>),
    Value(Value),
}

impl BytesItem {
    /// The `torch.save` file that it is stored as.
    pub(super) fn segments(&self) -> Result<Vec<Segment>> {
        let segments = match &self.payload {
            Payload::Stored(files, copies) => match copies.first() {
                Some(place) => files
                    .bytes_item(place)
                    .map(|span| vec![Segment::Copied(span)]),
                None => Err(Error::incomplete("the metadata names no file for it")),
            },
            Payload::Value(value) => reslice_torch_zip::describe(value),
        };
        segments.map_err(|error| error.within(format_args!("key {}", self.fqn)))
    }
}
