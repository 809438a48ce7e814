//! How a save that is one table of keys, as DCP's is, nested the job's state.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use crate::{Entry, Error, Key, Location, Message, Result, Span, State, Value};

/// What gives a job every key back in its place, beside each entry's [path](crate::Entry::path).
///
/// A tensor's key is its path joined by dots. It lies in the optimizer's folder if it is the optimizer's and there is
/// one, and else in the main folder. [`exceptions`](Self::exceptions) lists the others.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Nesting {
    /// How keys are spelled.
    pub style: KeyStyle,
    /// The part of the state that was read.
    pub state: State,
    /// The keys around the model.
    pub model_path: Vec<Key>,
    /// Whether the weights were read with those keys as their [prefix](crate::Entry::prefix).
    pub has_prefix: bool,
    /// Whether only the save's name tells its step, as in verl.
    pub has_step_only_in_name: bool,
    /// Where each optimizer lies. Those whose groups are known come first, in the order of
    /// [`Training::optimizers`](crate::Training::optimizers).
    pub optimizers: Vec<OptimizerKeys>,
    /// The folder of the model, which may hold the optimizer too.
    pub main_folder: KeyedFolder,
    /// The optimizer's own folder.
    pub optimizer_folder: Option<KeyedFolder>,
    /// The folders of other roles and models, such as `critic/`: the path within the save, and the place.
    pub other_folders: Vec<(String, Location)>,
    /// Why the save's other folders and side files could not be listed.
    pub listing_error: Option<Error>,
    /// The tensors that do not lie where their path and role say, by their flat name.
    pub exceptions: HashMap<String, StoredKey>,
    /// The tensors that Megatron stores as a grid of flattened blocks, by key: the stored shape and the true one.
    pub flattened_shapes: HashMap<String, (Vec<u64>, Vec<u64>)>,
    /// Megatron's optimizer state as it is stored, if the reader has put other entries in its place.
    pub named_buckets: Option<NamedBuckets>,
    /// What the keys call a master, if not as the entries do.
    pub master_key: Option<&'static str>,
    /// What the job must do differently to load these keys from a plain DCP folder.
    pub loader_advice: Vec<Message>,
}

/// Optimizer state that a save keeps in flat buckets, and the checkpoint under its parameters' names.
#[derive(Clone, Debug)]
pub struct NamedBuckets {
    /// The buckets that are tensors of the save.
    pub stored: Vec<Entry>,
    /// The entries that took their place.
    pub state: Vec<Entry>,
}

/// How a save spells its keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyStyle {
    /// As the path through the job's state dict, which the save records.
    #[default]
    Nested,
    /// As megatron-core's `torch_dist` does: with no nesting, and state as `optimizer.state.KEY.PARAMETER`.
    Megatron,
}

/// Where one optimizer's state dict lies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OptimizerKeys {
    /// The keys around it.
    pub path: Vec<Key>,
    /// Whether it has one level of keys, `state.PARAMETER.KEY` and `param_groups.PARAMETER.KEY`, as in torchtitan.
    pub is_flattened: bool,
}

/// One folder of a save, but for its tensors.
#[derive(Clone, Debug, Default)]
pub struct KeyedFolder {
    /// Its path within the save: empty, or ending in `/`.
    pub prefix: String,
    /// Its keys that are not tensors, in order.
    pub values: Vec<KeyedValue>,
}

/// Where a tensor lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredKey {
    /// Its key in the folder.
    pub key: String,
    /// Whether that is the optimizer's own folder.
    pub is_in_optimizer_folder: bool,
}

/// A key that is not a tensor.
#[derive(Clone, Debug)]
pub struct KeyedValue {
    /// Its key in the folder.
    pub key: String,
    /// The keys that lead to it in the job's state dict.
    pub path: Vec<Key>,
    /// What it holds.
    pub content: ValueContent,
    /// Its value, if the reader made that a part of an optimizer in `Training`. A writer keeps `content` only for as
    /// long as the optimizer says the same.
    pub in_optimizer: Option<Value>,
}

/// What a key holds that is not a tensor.
#[derive(Clone, Debug)]
pub enum ValueContent {
    /// A `torch.save` file, which can be carried unread.
    Saved(Arc<dyn SavedValue>),
    /// A value in memory.
    Loaded(Value),
}

/// A `torch.save` file within a file that may not be open yet.
pub trait SavedValue: Debug + Send + Sync {
    /// Its size as stored.
    fn stored_len(&self) -> u64;

    /// Its bytes.
    fn span(&self) -> Result<Span>;
}
