//! The edits of a rules file.

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Notes, Result, Role, Setting, Tensor, message};

use super::groups::{GroupNumbers, Successors, forget};
use super::names::rename_by_pattern;
use super::naming::Naming;
use super::shapes::{fuse, unfuse, unstack};
use super::{Changes, Ties, Unmatched, check_readable, is_scalar_state, subject};
use crate::rules::{Fields, Fuse, Located, Pattern, Rules, Unfuse, Unstack};

/// The most tensors that rules may add to a checkpoint.
const GROWTH_LIMIT: usize = 1 << 20;
/// The longest name that rules may make, in bytes.
const NAME_LIMIT: usize = 4096;

/// Applies `[[drop]]`, `[[unstack]]`, `[[unfuse]]`, `[[fuse]]` and `[[rename]]`, in that order.
pub fn apply_rules(checkpoint: &mut Checkpoint, rules: &Rules, notes: &Notes) -> Result<Changes> {
    let rules = &rules.0;
    let most = checkpoint.entries.len() + GROWTH_LIMIT;
    let mut unmatched = Unmatched::new(notes);
    let mut warn_if_idle =
        |at: &str, patterns: &[&Pattern], entries: &[Entry], whole_names: bool| {
            let is_used = |pattern: &&Pattern| {
                entries
                    .iter()
                    .any(|entry| matches(pattern, entry, whole_names))
            };
            if let Some(first) = patterns.first().filter(|_| !patterns.iter().any(is_used)) {
                unmatched.warn(at, &first.to_string(), entries.iter().map(subject));
            }
        };

    for Located { at, rule } in &rules.drop {
        warn_if_idle(at, &[rule], &checkpoint.entries, true);
    }
    let is_dropped = |entry: &mut Entry| {
        rules
            .drop
            .iter()
            .any(|drop| matches(&drop.rule, entry, true))
    };
    let dropped: Vec<_> = checkpoint.entries.extract_if(.., is_dropped).collect();
    forget(checkpoint, &dropped);
    let left_out = dropped.into_iter().map(|entry| entry.name).collect();

    let reshapes = !(rules.unstack.is_empty() && rules.unfuse.is_empty() && rules.fuse.is_empty());
    let before: HashSet<String> = checkpoint
        .entries
        .iter()
        .filter(|_| reshapes)
        .map(|entry| entry.name.clone())
        .collect();
    for Located { at, rule } in &rules.unstack {
        warn_if_idle(at, &[&rule.from], &checkpoint.entries, false);
        apply_unstack(checkpoint, rule, most).map_err(|error| error.within(at))?;
    }
    for Located { at, rule } in &rules.unfuse {
        warn_if_idle(at, &[&rule.from], &checkpoint.entries, false);
        apply_unfuse(checkpoint, rule, most).map_err(|error| error.within(at))?;
    }
    for Located { at, rule } in &rules.fuse {
        warn_if_idle(
            at,
            &rule.from.iter().collect::<Vec<_>>(),
            &checkpoint.entries,
            false,
        );
        apply_fuse(checkpoint, rule).map_err(|error| error.within(at))?;
    }
    let made = checkpoint
        .entries
        .iter()
        .filter(|entry| reshapes && !before.contains(&entry.name));
    let reshaped = made.map(|entry| entry.name.clone()).collect();

    for Located { at, rule } in &rules.rename {
        warn_if_idle(at, &[&rule.from], &checkpoint.entries, true);
    }
    rename_by_pattern(checkpoint, |name| {
        rules
            .rename
            .iter()
            .find_map(|rename| Some(rename.rule.to.fill(&rename.rule.from.captures(name)?)))
    });
    checkpoint.check_names()?;
    Ok(Changes { left_out, reshaped })
}

/// Whether `pattern` matches the name or the path of the entry's subject, or else, if `whole_names`, the entry's name.
fn matches(pattern: &Pattern, entry: &Entry, whole_names: bool) -> bool {
    pattern.is_match(subject(entry))
        || (entry.prefix.is_some() && pattern.is_match(&Naming::Path.subject(entry)))
        || (whole_names && pattern.is_match(&entry.name))
}

fn apply_unstack(checkpoint: &mut Checkpoint, rule: &Unstack, most: usize) -> Result<()> {
    let name = |fields: &Fields, index: usize| {
        rule.to
            .fill(&fields.clone().with(&rule.index, &index.to_string()))
    };
    divide(checkpoint, &rule.from, most, name, |tensor| {
        unstack(tensor, rule.dim)
    })
}

fn apply_unfuse(checkpoint: &mut Checkpoint, rule: &Unfuse, most: usize) -> Result<()> {
    let name = |fields: &Fields, index: usize| rule.to[index].fill(fields);
    divide(checkpoint, &rule.from, most, name, |tensor| {
        unfuse(tensor, rule.dim, &rule.sizes, rule.groups)
    })
}

/// Replaces each entry that `from` matches by its parts. Each part of a weight gets the weight's scalar state.
fn divide(
    checkpoint: &mut Checkpoint,
    from: &Pattern,
    most: usize,
    name: impl Fn(&Fields, usize) -> String,
    parts_of: impl Fn(&Tensor) -> Result<Vec<Tensor>>,
) -> Result<()> {
    let entries = &checkpoint.entries;
    let naming = Naming::of(entries, |name| from.is_match(name));
    // The weight itself if it is here, or else its first state that has a shape.
    let mut shaped: HashMap<&str, &Entry> = HashMap::new();
    for entry in entries
        .iter()
        .filter(|entry| !is_scalar_state(entry) && from.is_match(&naming.subject(entry)))
    {
        let known = shaped.entry(subject(entry)).or_insert(entry);
        if state_key(entry).is_none() {
            *known = entry;
        }
    }
    let mut divided = Vec::with_capacity(entries.len());
    let mut successors = Successors::default();
    let mut ties = Ties::new();
    for entry in entries {
        let known_as = naming.subject(entry);
        let Some(fields) = from.captures(&known_as) else {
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
            (0..parts_of(model)?.len())
                .map(untied)
                .collect::<Result<_>>()?
        } else {
            check_same_shape(entry, model)?;
            parts_of(entry)?
        };
        for (index, part) in parts.into_iter().enumerate() {
            let part = naming.derived(entry, &checked_name(name(&fields, index))?, part);
            successors.add(entry, &part);
            divided.push(part);
        }
        if divided.len() > most {
            return Err(Error::limit(format!(
                "the rules would add more than {GROWTH_LIMIT} tensors"
            )));
        }
    }
    checkpoint.entries = divided;
    successors.apply(&mut checkpoint.extras.training);
    Ok(())
}

/// The fused tensor takes the place of the first of its parts.
fn apply_fuse(checkpoint: &mut Checkpoint, rule: &Fuse) -> Result<()> {
    let entries = &checkpoint.entries;
    let naming = Naming::of(entries, |name| {
        rule.from.iter().any(|from| from.is_match(name))
    });
    let known_as: Vec<_> = entries.iter().map(|entry| naming.subject(entry)).collect();
    let group_numbers = GroupNumbers::of(&checkpoint.extras.training);
    let index_of: HashMap<_, _> = entries
        .iter()
        .enumerate()
        .map(|(at, it)| ((&*known_as[at], state_key(it)), at))
        .collect();
    let mut fused = Vec::with_capacity(entries.len());
    let mut successors = Successors::default();
    let mut ties = Ties::new();
    let mut is_taken = vec![false; entries.len()];
    for (index, entry) in entries.iter().enumerate() {
        if is_taken[index] {
            continue;
        }
        let Some(fields) = rule
            .from
            .iter()
            .find_map(|from| from.captures(&known_as[index]))
        else {
            fused.push(entry.clone());
            continue;
        };
        let mut parts = Vec::with_capacity(rule.from.len());
        for name in rule.from.iter().map(|from| from.fill(&fields)) {
            let Some(&at) = index_of.get(&(name.as_str(), state_key(entry))) else {
                let absent = naming.derived(entry, &name, entry.tensor.clone()).name;
                return Err(Error::incomplete(format!(
                    "there is no {absent} to fuse with {}",
                    entry.name
                )));
            };
            if let Some(&weight) = index_of
                .get(&(name.as_str(), None))
                .filter(|_| !is_scalar_state(entry))
            {
                check_same_shape(&entries[at], &entries[weight])?;
            }
            check_readable(&entries[at])?;
            is_taken[at] = true;
            parts.push(&entries[at]);
        }
        group_numbers.check_fusable(&parts)?;
        let tensors: Vec<Tensor> = parts.iter().map(|part| part.tensor.clone()).collect();
        let listing = || {
            parts
                .iter()
                .map(|it| format!("{} ({})", it.name, it.tensor))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let tensor = if is_scalar_state(entry) {
            Tensor::matching(
                tensors,
                format!(
                    "{} differ, so they cannot be fused; leave them out",
                    listing()
                ),
            )
        } else {
            ties.once(&tensors, || fuse(&tensors, rule.dim, rule.groups))
        };
        let tensor = tensor.map_err(|error| error.within(listing()))?;
        let whole = naming.derived(entry, &checked_name(rule.to.fill(&fields))?, tensor);
        for part in parts {
            successors.add(part, &whole);
        }
        fused.push(whole);
    }
    checkpoint.entries = fused;
    successors.apply(&mut checkpoint.extras.training);
    Ok(())
}

fn state_key(entry: &Entry) -> Option<&str> {
    if let Role::State { key, .. } = &entry.role {
        Some(key)
    } else {
        None
    }
}

/// Factored and quantized state cannot follow its weight through a change of shape.
pub(super) fn check_same_shape(state: &Entry, weight: &Entry) -> Result<()> {
    if state.tensor.shape() == weight.tensor.shape() {
        return Ok(());
    }
    let fault = format!(
        "{} is {}, so it cannot be edited like {}, which is {}",
        state.name, state.tensor, weight.name, weight.tensor
    );
    Err(Error::unsupported(message!(
        "{fault}; leave it out with {} or {}",
        Setting::Exclude,
        Setting::State.to("model")
    )))
}

fn checked_name(name: String) -> Result<String> {
    if name.len() > NAME_LIMIT {
        return Err(Error::limit(format!(
            "a name would be longer than {NAME_LIMIT} bytes"
        )));
    }
    Ok(name)
}
