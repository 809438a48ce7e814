//! Which name a user's pattern knows a weight by.
//!
//! A flat output of the whole state spells a weight's path, as in `model.embed.weight` for the weight `embed.weight`
//! of `{"model": {"embed.weight": ..}}`. Users copy such names into patterns. So a pattern is held against the paths
//! if it matches any, and else against the names.

use std::borrow::Cow;

use reslice_core::{Entry, Tensor};

use super::{derived, subject};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Naming {
    Own,
    /// A new name that still starts with the weight's prefix lies under the same keys.
    Path,
    /// The same, but the edit takes the prefix off every weight, so a new name is all the weight's own.
    UnwrappedPath,
}

impl Naming {
    /// For a pattern that `is_match` stands for.
    pub(super) fn of(entries: &[Entry], is_match: impl Fn(&str) -> bool) -> Self {
        let mut nested = entries.iter().filter(|entry| entry.prefix.is_some());
        if nested.any(|entry| is_match(&Self::Path.subject(entry))) {
            Self::Path
        } else {
            Self::Own
        }
    }

    /// For a rename. Taking `model.` off `model.model.norm.weight` leaves a name that only looks as if it had the prefix.
    pub(super) fn of_rename(entries: &[Entry], rename: impl Fn(&str) -> Option<String>) -> Self {
        if Self::of(entries, |name| rename(name).is_some()) == Self::Own {
            return Self::Own;
        }
        let mut some_lose_the_prefix = false;
        let mut all_get_their_own_name = true;
        for entry in entries {
            let Some(prefix) = entry.prefix.as_deref() else {
                continue;
            };
            let Some(name) = rename(&Self::Path.subject(entry)) else {
                return Self::Path;
            };
            some_lose_the_prefix |= !name.starts_with(prefix);
            all_get_their_own_name &= name == subject(entry);
        }
        if some_lose_the_prefix || all_get_their_own_name {
            Self::UnwrappedPath
        } else {
            Self::Path
        }
    }

    /// What the pattern calls the [`subject`] of `entry`.
    pub(super) fn subject(self, entry: &Entry) -> Cow<'_, str> {
        match &entry.prefix {
            Some(prefix) if self != Self::Own => format!("{prefix}{}", subject(entry)).into(),
            _ => subject(entry).into(),
        }
    }

    /// As [`derived`], for a new name as the pattern spells it.
    pub(super) fn derived(self, entry: &Entry, name: &str, tensor: Tensor) -> Entry {
        let own_name = match (self, entry.prefix.as_deref()) {
            (Self::Own, _) | (_, None) => Some(name),
            (Self::Path, Some(prefix)) => name.strip_prefix(prefix),
            (Self::UnwrappedPath, _) => None,
        };
        let mut result = derived(entry, own_name.unwrap_or(name), tensor);
        if own_name.is_none() {
            result.prefix = None;
        }
        result
    }
}
