//! The moving average (EMA) that a save may hold beside its model: finding it, and putting it in the model's place.

use std::collections::{BTreeMap, HashMap, HashSet};

use reslice_conventions::{decimal, ema};
use reslice_core::{Checkpoint, Entry, Error, Location, Notes, Result, Setting, Tensor, message};
use reslice_frameworks::read_ema_folder;

/// A save with more keys that are named like an average has modules of that name.
const MAX_AVERAGES: usize = 16;
/// How many leading parts of a weight's name an average may lack, as `model.` in a Lightning module.
const MAX_PREFIX_PARTS: usize = 3;
/// How many keys may lie around an average's own. Deeper ones are modules that happen to be called so.
const MAX_DEPTH: usize = 3;

/// One average, matched with the model.
pub(crate) struct Average {
    /// The key or the folder that it lies under.
    pub(crate) key: String,
    /// For each weight that it has a value for: the weight's place among the model's entries, and the value.
    values: Vec<(usize, Tensor)>,
}

/// The tensors under one key, by their names within it.
type Group = Vec<(String, Tensor)>;

/// The averages of `model`, among its own tensors and those that lie `beside` it in its save.
pub(crate) fn find(
    model: &Checkpoint,
    mut beside: Vec<Entry>,
    notes: &Notes,
) -> Result<Vec<Average>> {
    if ema::is_swapped(&model.extras.entries) {
        return Ok(Vec::new());
    }
    beside.extend(read_ema_folder(&model.extras, notes)?);
    let mut groups = BTreeMap::<String, Group>::new();
    let within = model.entries.iter().map(|entry| (entry, 1));
    let beside = beside.iter().map(|entry| (entry, MAX_DEPTH));
    for (entry, depth) in within.chain(beside) {
        if let Some((key, name)) = split(&entry.name, depth) {
            let group = groups.entry(key).or_default();
            group.push((name, entry.tensor.clone()));
        }
    }
    let mut averages = Vec::new();
    for (key, group) in groups.into_iter().take(MAX_AVERAGES) {
        if let Some(values) = match_with(&model.entries, &key, &group) {
            averages.push(Average { key, values });
        }
    }
    Ok(averages)
}

/// Whether the model of a save is itself the average. `all` are its tensors under their whole paths.
pub(crate) fn is_the_model(model: &Checkpoint, all: &Checkpoint, path: &Location) -> bool {
    let is_around = |entry: &Entry| {
        let prefix = entry.prefix.as_deref().unwrap_or_default();
        prefix.split('.').any(ema::is_key)
    };
    ema::is_swapped(&model.extras.entries)
        || all.entries.iter().any(is_around)
        || (all.extras.format == "hf" && path.name().ends_with(ema::FOLDER_SUFFIX))
}

/// Gives the weights of `model` their `averages`. Those that have none, such as frozen ones, stay as they are.
pub(crate) fn take(model: &mut Checkpoint, averages: &[Average], path: &Location) -> Result<()> {
    let way_out = message!(
        "to pick the tensors yourself, list them with {}, and take them with {} and {}",
        Setting::State.to("all"),
        Setting::Include,
        Setting::StripPrefix
    );
    if averages.is_empty() {
        return Err(Error::invalid(message!(
            "{}: {path} holds no moving average with the same names and shapes as the model; {}",
            Setting::Ema,
            way_out
        )));
    }
    let mut by_place = HashMap::new();
    // A tied weight follows the one that it is tied to. The old tensors are kept, or their identities could recur.
    let mut by_identity = HashMap::new();
    for average in averages {
        for (place, value) in &average.values {
            if let Some((other, _)) = by_place.insert(*place, (&average.key, value)) {
                return Err(Error::invalid(message!(
                    "{}: {path} holds two averages of one model, {other} and {}; {}",
                    Setting::Ema,
                    &average.key,
                    way_out
                )));
            }
            let old = model.entries[*place].tensor.clone();
            by_identity.insert(old.identity(), (old, value));
        }
    }
    for (place, entry) in model.entries.iter_mut().enumerate() {
        let own = by_place.get(&place).map(|(_, value)| *value);
        let tied = by_identity.get(&entry.tensor.identity());
        if let Some(value) = own.or(tied.map(|(_, value)| *value)) {
            entry.tensor = value.clone();
        }
    }
    let is_averages = |name: &str| averages.iter().any(|average| is_under(name, &average.key));
    model.entries.retain(|entry| !is_averages(&entry.name));
    model.extras.entries.retain(|(key, _)| !ema::is_key(key));
    Ok(())
}

/// The path of the average that `name` lies in, and the rest of the name. At most `depth` keys come before its own.
fn split(name: &str, depth: usize) -> Option<(String, String)> {
    let parts: Vec<&str> = name.split('.').collect();
    let (_, outer) = parts.split_last()?;
    let mut near_top = outer.iter().take(depth + 1);
    let first = near_top.position(|part| ema::is_key(part))?;
    let in_a_row = outer[first..].iter().take_while(|part| ema::is_key(part));
    let (key, rest) = parts.split_at(first + in_a_row.count());
    Some((key.join("."), rest.join(".")))
}

fn is_under(name: &str, key: &str) -> bool {
    name.strip_prefix(key)
        .is_some_and(|rest| rest.starts_with('.'))
}

/// The weight that each tensor of `group` is the average of. `None` unless all have one, apart from counters.
fn match_with(model: &[Entry], key: &str, group: &Group) -> Option<Vec<(usize, Tensor)>> {
    let mut weights: Vec<(usize, &Entry)> = model.iter().enumerate().collect();
    weights.retain(|(_, entry)| !is_under(&entry.name, key));
    if let Some(values) = match_by_position(&weights, group) {
        return Some(values);
    }
    let mut group = group.clone();
    loop {
        let (probe, _) = group.iter().find(|(_, tensor)| !is_counter(tensor))?;
        let mut matches = Vec::new();
        for prefix in prefixes(&weights, probe) {
            if let Some(values) = match_by_name(&weights, prefix, &group) {
                matches.push((prefix, values));
            }
        }
        if matches.len() > 1 {
            // Of a generator and its twin, `G_ema` is the average of `G`.
            let words: HashSet<&str> = key.split(['.', '_']).collect();
            matches.retain(|(prefix, _)| prefix.split_terminator('.').all(|it| words.contains(it)));
        }
        if matches.len() == 1 {
            return matches.pop().map(|(_, values)| values);
        }
        let wrapper = ema::WRAPPERS.iter().find(|it| is_under(probe, it))?;
        for (name, _) in &mut group {
            if is_under(name, wrapper) {
                name.drain(..=wrapper.len());
            }
        }
    }
}

/// As the decay and the number of updates are, which an average keeps beside its values.
fn is_counter(tensor: &Tensor) -> bool {
    tensor.element_count() == 1
}

/// What the names of the weights that may be meant by `name` have before it.
fn prefixes<'a>(weights: &[(usize, &'a Entry)], name: &str) -> Vec<&'a str> {
    let mut prefixes = Vec::new();
    for (_, entry) in weights {
        let ends = entry.name.match_indices('.').map(|(dot, _)| dot + 1);
        for end in [0].into_iter().chain(ends.take(MAX_PREFIX_PARTS)) {
            let (prefix, rest) = entry.name.split_at(end);
            if rest == name || rest.replace('.', "") == name {
                prefixes.push(prefix);
            }
        }
    }
    prefixes.truncate(MAX_AVERAGES);
    prefixes
}

fn match_by_name(
    weights: &[(usize, &Entry)],
    prefix: &str,
    group: &Group,
) -> Option<Vec<(usize, Tensor)>> {
    let mut by_name = HashMap::new();
    for &(place, entry) in weights {
        if let Some(name) = entry.name.strip_prefix(prefix) {
            // A buffer's name can have no dots, so latent diffusion takes them out.
            by_name
                .entry(name.replace('.', ""))
                .or_insert((place, entry));
            by_name.insert(name.to_owned(), (place, entry));
        }
    }
    let mut values = Vec::new();
    for (name, tensor) in group {
        match by_name.get(name) {
            Some((place, entry)) if entry.tensor.shape() == tensor.shape() => {
                values.push((*place, tensor.clone()));
            }
            _ if is_counter(tensor) => {}
            _ => return None,
        }
    }
    Some(values)
}

/// A list has no names, so it is taken only if it has exactly the model's shapes, in order.
fn match_by_position(weights: &[(usize, &Entry)], group: &Group) -> Option<Vec<(usize, Tensor)>> {
    let mut listed = BTreeMap::<usize, &Tensor>::new();
    for (name, tensor) in group {
        if let Some((ema::LIST_KEY, position)) = name.split_once('.') {
            listed.insert(decimal(position)?, tensor);
        }
    }
    if listed.is_empty() || listed.len() != weights.len() {
        return None;
    }
    let mut values = Vec::new();
    for (&(place, entry), tensor) in weights.iter().zip(listed.into_values()) {
        if entry.tensor.shape() != tensor.shape() {
            return None;
        }
        values.push((place, tensor.clone()));
    }
    Some(values)
}
