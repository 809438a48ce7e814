//! Keeping the optimizer's groups in step with the tensors.

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Result, Role, Training};

use super::subject;

/// What an edit makes of each parameter that it touches.
#[derive(Default)]
pub(super) struct Successors {
    by_name: HashMap<String, Vec<String>>,
    known: HashSet<(String, String)>,
}

impl Successors {
    /// `new` comes from `old`, and perhaps from others too.
    pub(super) fn add(&mut self, old: &Entry, new: &Entry) {
        let old = subject(old);
        let new = subject(new);
        if self.known.insert((old.into(), new.into())) {
            self.by_name.entry(old.into()).or_default().push(new.into());
        }
    }

    pub(super) fn apply(self, training: &mut Training) {
        training.follow(&self.by_name);
    }
}

/// Takes the parameters of `removed` out of their groups, unless the checkpoint still has a tensor of theirs.
pub(super) fn forget(checkpoint: &mut Checkpoint, removed: &[Entry]) {
    if removed.is_empty() || checkpoint.extras.training.optimizers.is_empty() {
        return;
    }
    let left: HashSet<&str> = checkpoint.entries.iter().map(subject).collect();
    let gone = removed
        .iter()
        .map(subject)
        .filter(|name| !left.contains(name));
    let successors = gone.map(|name| (name.to_owned(), Vec::new())).collect();
    checkpoint.extras.training.follow(&successors);
}

/// The number of each named parameter's group.
pub(super) struct GroupNumbers<'a>(HashMap<&'a str, usize>);

impl<'a> GroupNumbers<'a> {
    pub(super) fn of(training: &'a Training) -> Self {
        let mut numbers = HashMap::new();
        for (number, group) in training.groups().enumerate() {
            numbers.extend(
                group
                    .members
                    .iter()
                    .filter_map(|member| Some((member.name()?, number))),
            );
        }
        Self(numbers)
    }

    /// Fails if `parts` are optimizer state of different groups, since the fused parameter can be in only one.
    pub(super) fn check_fusable(&self, parts: &[&Entry]) -> Result<()> {
        let [first, rest @ ..] = parts else {
            return Ok(());
        };
        let group = |entry: &Entry| self.0.get(subject(entry));
        let other = rest.iter().find(|part| group(part) != group(first));
        match other {
            Some(other) if matches!(first.role, Role::State { .. }) => {
                Err(Error::mismatch(format!(
                    "{} and {} are in different groups of the optimizer, so their state cannot be fused",
                    subject(first),
                    subject(other)
                )))
            }
            _ => Ok(()),
        }
    }
}
