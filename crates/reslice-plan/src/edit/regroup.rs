//! Dividing tensors into parts, and joining parts into one. Optimizer state and groups follow their weights.

use std::collections::HashMap;

use reslice_core::{Checkpoint, Entry, Error, Result, Role, Setting, Tensor, message};

use super::groups::{GroupNumbers, Successors};
use super::naming::Naming;
use super::{Ties, check_readable, is_scalar_state, subject};
use crate::rules::{Fields, Pattern};

/// The most tensors that edits may add to a checkpoint.
pub(super) const GROWTH_LIMIT: usize = 1 << 20;
/// The longest name that edits may make, in bytes.
const NAME_LIMIT: usize = 4096;
/// The most parts that a message lists.
const LISTED_PARTS: usize = 8;

/// The names of some tensors, in their order, and of the one that they become.
#[derive(Clone, Debug)]
pub struct Joined {
    /// The tensors that are replaced.
    pub parts: Vec<String>,
    /// What takes their place.
    pub whole: String,
}

impl Joined {
    /// The set that `name` belongs to, if one of `parts` matches it.
    pub fn by_patterns(name: &str, parts: &[Pattern], whole: &Pattern) -> Option<Self> {
        let fields = parts.iter().find_map(|part| part.captures(name))?;
        Some(Self {
            parts: parts.iter().map(|part| part.fill(&fields)).collect(),
            whole: whole.fill(&fields),
        })
    }
}

/// Replaces each entry that `from` matches by its parts. Each part of a weight gets the weight's scalar state.
pub fn divide_each(
    checkpoint: &mut Checkpoint,
    from: &Pattern,
    name: impl Fn(&Fields, usize) -> String,
    parts_of: impl Fn(&Tensor) -> Result<Vec<Tensor>>,
) -> Result<()> {
    let most = checkpoint.entries.len() + GROWTH_LIMIT;
    divide(checkpoint, Naming::Own, from, most, name, parts_of)
}

/// Replaces each set of entries that `joined` names by one entry, in the place of the first of them.
pub fn join_each(
    checkpoint: &mut Checkpoint,
    joined: impl Fn(&str) -> Option<Joined>,
    combine: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    join(checkpoint, Naming::Own, joined, combine)
}

/// As [`divide_each`], up to `most` entries in all.
pub(super) fn divide(
    checkpoint: &mut Checkpoint,
    naming: Naming,
    from: &Pattern,
    most: usize,
    name: impl Fn(&Fields, usize) -> String,
    parts_of: impl Fn(&Tensor) -> Result<Vec<Tensor>>,
) -> Result<()> {
    let entries = &checkpoint.entries;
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
    let mut ties = Ties::default();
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

/// As [`join_each`], for names as `naming` spells them.
pub(super) fn join(
    checkpoint: &mut Checkpoint,
    naming: Naming,
    joined: impl Fn(&str) -> Option<Joined>,
    combine: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let entries = &checkpoint.entries;
    let known_as: Vec<_> = entries.iter().map(|entry| naming.subject(entry)).collect();
    let group_numbers = GroupNumbers::of(&checkpoint.extras.training);
    let index_of: HashMap<_, _> = entries
        .iter()
        .enumerate()
        .map(|(at, it)| ((&*known_as[at], state_key(it)), at))
        .collect();
    let mut fused = Vec::with_capacity(entries.len());
    let mut successors = Successors::default();
    let mut ties = Ties::default();
    let mut is_taken = vec![false; entries.len()];
    for (index, entry) in entries.iter().enumerate() {
        if is_taken[index] {
            continue;
        }
        let Some(names) = joined(&known_as[index]) else {
            fused.push(entry.clone());
            continue;
        };
        let mut parts = Vec::with_capacity(names.parts.len());
        for name in names.parts {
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
            let shown = parts.iter().take(LISTED_PARTS);
            let shown: Vec<_> = shown
                .map(|it| format!("{} ({})", it.name, it.tensor))
                .collect();
            let more = if parts.len() > LISTED_PARTS {
                " and others"
            } else {
                ""
            };
            shown.join(", ") + more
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
            ties.once(&tensors, || combine(&tensors))
        };
        let tensor = tensor.map_err(|error| error.within(listing()))?;
        let whole = naming.derived(entry, &checked_name(names.whole)?, tensor);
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
