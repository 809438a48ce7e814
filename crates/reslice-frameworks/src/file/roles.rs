//! Which of a file's tensors are the model's and which the optimizer's, and what they are called.

use std::collections::HashSet;

use reslice_core::{Checkpoint, Entry, Key, Result, Role, State, Value};
use reslice_safetensors::Header;
use reslice_torch_zip::{NamedTensor, is_module, named_tensors};

/// The keys that training scripts keep the model under. The first that fits wins.
const WRAPPERS: [&str; 4] = ["state_dict", "model_state_dict", "model", "module"];

/// A safetensors file is all model, unless its optimizer state is asked for: that is what starts with `optimizer.`.
pub(super) fn of_header(header: Header, state: State) -> Checkpoint {
    let names: HashSet<&str> = header
        .tensors
        .iter()
        .map(|(name, _)| name.as_str())
        .collect();
    let role = |name: &str| match name
        .strip_prefix("optimizer.")
        .filter(|_| state != State::Model)
    {
        None => Role::Weight,
        Some(rest) => match rest.rsplit_once('.').filter(|(of, _)| names.contains(of)) {
            Some((of, key)) => Role::State {
                of: of.into(),
                key: key.into(),
            },
            None => Role::Optimizer,
        },
    };
    let entries = header
        .tensors
        .iter()
        .map(|(name, tensor)| Entry::new(name, tensor.clone(), role(name)));
    let entries = entries.filter(|entry| state.wants(&entry.role)).collect();
    let mut checkpoint = Checkpoint {
        entries,
        ..Checkpoint::default()
    };
    checkpoint.extras.metadata = header.metadata;
    checkpoint
}

/// `{"model": {"w": ..}, "optimizer": {"state": {0: {"step": ..}}}}` gives `w` as the model, and otherwise whole
/// paths: `model.w`, `optimizer.state.0.step`. With no wrapper, the model is everything.
pub(super) fn of_graph(root: &Value, state: State) -> Result<Checkpoint> {
    let tensors = named_tensors(root)?;
    let wrappers = wrappers(root, &tensors);
    let optimizers = optimizer_keys(root);
    let is_optimizers = |path: &[Key]| {
        is_optimizer(root) || path.iter().any(|key| names_optimizer(key, &optimizers))
    };

    let has_prefix = state != State::Model && !wrappers.is_empty();
    let prefix = has_prefix.then(|| {
        wrappers
            .iter()
            .map(|key| format!("{key}."))
            .collect::<String>()
            .into()
    });

    let mut checkpoint = Checkpoint::default();
    for mut named in tensors {
        let is_wrapped = named.path.starts_with(&wrappers);
        let role = match is_wrapped && (!wrappers.is_empty() || state == State::Model) {
            false if is_optimizers(&named.path) => Role::Optimizer,
            false if !is_wrapped => Role::Other,
            _ if named.is_buffer => Role::Buffer,
            _ => Role::Weight,
        };
        if !state.wants(&role) {
            continue;
        }
        let whole_path = named.path.clone();
        if role.is_model() {
            named.path.drain(..wrappers.len());
        }
        let name = if named.path.is_empty() {
            "tensor".into()
        } else {
            named.name()
        };
        let mut entry = Entry::new(name, named.tensor, role);
        entry.prefix = prefix.clone().filter(|_| entry.role.is_model());
        let path = if state == State::Model {
            named.path
        } else {
            whole_path
        };
        entry.path = (path.len() > 1).then_some(path);
        checkpoint.entries.push(entry);
    }

    if let Some(outermost) = wrappers.first() {
        let is_wanted = |key: &Key| {
            key != outermost && (state != State::Model || !names_optimizer(key, &optimizers))
        };
        let entries = string_keyed(root).filter(|(key, _)| is_wanted(&Key::Name(key.clone())));
        checkpoint.extras.entries = entries.collect();
    }
    checkpoint.extras.step = step(root);
    Ok(checkpoint)
}

pub(super) fn step(root: &Value) -> Option<u64> {
    ["global_step", "iteration", "step"]
        .iter()
        .find_map(|key| root.get(key)?.as_u64())
}

/// The keys that lead to the model.
fn wrappers(root: &Value, tensors: &[NamedTensor]) -> Vec<Key> {
    let (mut path, mut value) = (Vec::new(), root.clone());
    let mut within: Vec<&[Key]> = tensors.iter().map(|named| named.path.as_slice()).collect();
    loop {
        let fits = |name: &&str| {
            let inner = value
                .get(name)
                .filter(|inner| inner.is_mapping() || is_module(inner))?;
            let key = Key::Name((*name).into());
            within
                .iter()
                .any(|rest| rest.first() == Some(&key))
                .then_some((key, inner))
        };
        let Some((key, inner)) = WRAPPERS.iter().find_map(fits) else {
            return path;
        };
        within = within
            .into_iter()
            .filter_map(|rest| rest.strip_prefix(std::slice::from_ref(&key)))
            .collect();
        path.push(key);
        value = inner;
    }
}

/// The top-level keys whose value is an optimizer's state dict, whatever they are called.
fn optimizer_keys(root: &Value) -> HashSet<String> {
    string_keyed(root)
        .filter(|(_, value)| is_optimizer(value))
        .map(|(key, _)| key)
        .collect()
}

fn is_optimizer(value: &Value) -> bool {
    // An optimizer's dict has a few keys, so a long mapping is not scanned.
    value.entry_count().is_some_and(|count| count <= 16)
        && value.get("state").and(value.get("param_groups")).is_some()
}

/// `optimizer`, `optim_2`, `optimizer_states`, and the flat `optimizer.w.exp_avg` of a file that reslice wrote.
fn names_optimizer(key: &Key, known: &HashSet<String>) -> bool {
    let Key::Name(name) = key else { return false };
    let first_word = name.split(['_', '.']).next();
    matches!(first_word, Some("optim" | "optimizer" | "optimizers")) || known.contains(name)
}

fn string_keyed(mapping: &Value) -> impl Iterator<Item = (String, Value)> {
    // A longer key is no setting's name, and one shared string could be the key of any number of entries.
    let name = |key: &Value| {
        key.as_str()
            .filter(|key| key.len() <= 1024)
            .map(str::to_owned)
    };
    mapping
        .entries()
        .unwrap_or_default()
        .into_iter()
        .filter_map(move |(key, value)| Some((name(&key)?, value)))
}
