//! The edits of a rules file.

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Notes, Result, Role, Tensor};

use super::shapes::{fuse, unfuse, unstack};
use super::{Changes, Ties, Unmatched, check_readable, derived, is_scalar_state, rename_with, subject};
use crate::rules::{Fields, Fuse, Located, Pattern, Rules, Unfuse, Unstack};

/// The most tensors that rules may add to a checkpoint.
const GROWTH_LIMIT: usize = 1 << 20;
/// The longest name that rules may make, in bytes.
const NAME_LIMIT: usize = 4096;

/// Applies `[[drop]]`, `[[unstack]]`, `[[unfuse]]`, `[[fuse]]` and `[[rename]]`, in that order.
pub fn apply_rules(checkpoint: &mut Checkpoint, rules: &Rules, notes: &Notes) -> Result<Changes> {
    let (rules, most) = (&rules.0, checkpoint.entries.len() + GROWTH_LIMIT);
    let mut unmatched = Unmatched::new(notes);
    let mut warn_if_idle = |at: &str, patterns: &[&Pattern], entries: &[Entry], whole_names: bool| {
        let is_used = |pattern: &&Pattern| {
            entries.iter().any(|it| pattern.is_match(subject(it)) || (whole_names && pattern.is_match(&it.name)))
        };
        if let Some(first) = patterns.first().filter(|_| !patterns.iter().any(is_used)) {
            unmatched.warn(at, &first.to_string(), entries.iter().map(subject));
        }
    };
    let entries = &mut checkpoint.entries;
    rules.drop.iter().for_each(|Located { at, rule }| warn_if_idle(at, &[rule], entries, true));
    let is_dropped = |entry: &mut Entry| {
        rules.drop.iter().any(|it| it.rule.is_match(subject(entry)) || it.rule.is_match(&entry.name))
    };
    let left_out = entries.extract_if(.., is_dropped).map(|entry| entry.name).collect();
    let reshapes = !(rules.unstack.is_empty() && rules.unfuse.is_empty() && rules.fuse.is_empty());
    let before: HashSet<String> = entries.iter().filter(|_| reshapes).map(|entry| entry.name.clone()).collect();
    for Located { at, rule } in &rules.unstack {
        warn_if_idle(at, &[&rule.from], entries, false);
        *entries = apply_unstack(entries, rule, most).map_err(|error| error.within(at))?;
    }
    for Located { at, rule } in &rules.unfuse {
        warn_if_idle(at, &[&rule.from], entries, false);
        *entries = apply_unfuse(entries, rule, most).map_err(|error| error.within(at))?;
    }
    for Located { at, rule } in &rules.fuse {
        warn_if_idle(at, &rule.from.iter().collect::<Vec<_>>(), entries, false);
        *entries = apply_fuse(entries, rule).map_err(|error| error.within(at))?;
    }
    let made = entries.iter().filter(|entry| reshapes && !before.contains(&entry.name));
    let reshaped = made.map(|entry| entry.name.clone()).collect();
    rules.rename.iter().for_each(|Located { at, rule }| warn_if_idle(at, &[&rule.from], entries, true));
    rename_with(checkpoint, |name| {
        rules.rename.iter().find_map(|rename| Some(rename.rule.to.fill(&rename.rule.from.captures(name)?)))
    });
    checkpoint.check_names()?;
    Ok(Changes { left_out, reshaped })
}

fn apply_unstack(entries: &[Entry], rule: &Unstack, most: usize) -> Result<Vec<Entry>> {
    let name = |fields: &Fields, index: usize| rule.to.fill(&fields.clone().with(&rule.index, &index.to_string()));
    divide(entries, &rule.from, most, name, |tensor| unstack(tensor, rule.dim))
}

fn apply_unfuse(entries: &[Entry], rule: &Unfuse, most: usize) -> Result<Vec<Entry>> {
    let name = |fields: &Fields, index: usize| rule.to[index].fill(fields);
    divide(entries, &rule.from, most, name, |tensor| unfuse(tensor, rule.dim, &rule.sizes, rule.groups))
}

/// Replaces each entry that `from` matches by its parts. Each part of a weight gets the weight's scalar state.
fn divide(
    entries: &[Entry],
    from: &Pattern,
    most: usize,
    name: impl Fn(&Fields, usize) -> String,
    parts_of: impl Fn(&Tensor) -> Result<Vec<Tensor>>,
) -> Result<Vec<Entry>> {
    // The weight itself if it is here, or else its first state that has a shape.
    let mut shaped: HashMap<&str, &Entry> = HashMap::new();
    for entry in entries.iter().filter(|entry| !is_scalar_state(entry) && from.is_match(subject(entry))) {
        let known = shaped.entry(subject(entry)).or_insert(entry);
        if state_key(entry).is_none() {
            *known = entry;
        }
    }
    let (mut divided, mut ties) = (Vec::with_capacity(entries.len()), Ties::new());
    for entry in entries {
        let Some(fields) = from.captures(subject(entry)) else {
            divided.push(entry.clone());
            continue;
        };
        check_readable(entry)?;
        let model = shaped.get(subject(entry)).copied().unwrap_or(entry);
        let mut parts_of = |of: &Entry| {
            let parts = ties.once(std::slice::from_ref(&of.tensor), || parts_of(&of.tensor));
            parts.map_err(|error| error.in_tensor(&of.name))
        };
        let parts = if is_scalar_state(entry) {
            // Not clones, which a torch file would store once, so that every part's step would advance them all.
            let untied = |_| entry.tensor.permute((0..entry.tensor.ndim()).collect());
            (0..parts_of(model)?.len()).map(untied).collect::<Result<_>>()?
        } else {
            check_same_shape(entry, model)?;
            parts_of(entry)?
        };
        for (index, part) in parts.into_iter().enumerate() {
            divided.push(derived(entry, &checked_name(name(&fields, index))?, part));
        }
        if divided.len() > most {
            return Err(Error::Limit(format!("the rules would add more than {GROWTH_LIMIT} tensors")));
        }
    }
    Ok(divided)
}

/// The fused tensor takes the place of the first of its parts.
fn apply_fuse(entries: &[Entry], rule: &Fuse) -> Result<Vec<Entry>> {
    let index_of: HashMap<_, _> =
        entries.iter().enumerate().map(|(at, it)| ((subject(it), state_key(it)), at)).collect();
    let (mut fused, mut ties) = (Vec::with_capacity(entries.len()), Ties::new());
    let mut is_taken = vec![false; entries.len()];
    for (index, entry) in entries.iter().enumerate() {
        if is_taken[index] {
            continue;
        }
        let Some(fields) = rule.from.iter().find_map(|from| from.captures(subject(entry))) else {
            fused.push(entry.clone());
            continue;
        };
        let mut parts = Vec::with_capacity(rule.from.len());
        for name in rule.from.iter().map(|from| from.fill(&fields)) {
            let Some(&at) = index_of.get(&(name.as_str(), state_key(entry))) else {
                let absent = derived(entry, &name, entry.tensor.clone()).name;
                return Err(Error::Incomplete(format!("there is no {absent} to fuse with {}", entry.name)));
            };
            if let Some(&weight) = index_of.get(&(name.as_str(), None)).filter(|_| !is_scalar_state(entry)) {
                check_same_shape(&entries[at], &entries[weight])?;
            }
            check_readable(&entries[at])?;
            is_taken[at] = true;
            parts.push(&entries[at]);
        }
        let tensors: Vec<Tensor> = parts.iter().map(|part| part.tensor.clone()).collect();
        let listing = || parts.iter().map(|it| format!("{} ({})", it.name, it.tensor)).collect::<Vec<_>>().join(", ");
        let tensor = if is_scalar_state(entry) {
            Tensor::matching(tensors, format!("{} differ, so they cannot be fused; leave them out", listing()))
        } else {
            ties.once(&tensors, || fuse(&tensors, rule.dim, rule.groups))
        };
        let tensor = tensor.map_err(|error| error.within(listing()))?;
        fused.push(derived(entry, &checked_name(rule.to.fill(&fields))?, tensor));
    }
    Ok(fused)
}

fn state_key(entry: &Entry) -> Option<&str> {
    if let Role::State { key, .. } = &entry.role { Some(key) } else { None }
}

/// Factored and quantized state cannot follow its weight through a change of shape.
pub(super) fn check_same_shape(state: &Entry, weight: &Entry) -> Result<()> {
    if state.tensor.shape() == weight.tensor.shape() {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "{} is {}, so it cannot be edited like {}, which is {}; leave it out with --exclude or --state model",
        state.name, state.tensor, weight.name, weight.tensor
    )))
}

fn checked_name(name: String) -> Result<String> {
    if name.len() > NAME_LIMIT {
        return Err(Error::Limit(format!("a name would be longer than {NAME_LIMIT} bytes")));
    }
    Ok(name)
}
