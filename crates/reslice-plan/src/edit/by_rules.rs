//! The edits of a rules file.

use std::collections::HashSet;

use reslice_core::{Checkpoint, Entry, Notes, Result};

use super::groups::forget;
use super::names::rename_by_pattern;
use super::naming::Naming;
use super::regroup::{self, GROWTH_LIMIT, Joined};
use super::shapes::{fuse, unfuse, unstack};
use super::{Changes, Unmatched, subject};
use crate::rules::{Fields, Fuse, Located, Pattern, Rules, Unfuse, Unstack};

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
    Ok(Changes {
        left_out,
        reshaped,
        unties_head: false,
    })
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
    let naming = Naming::of(&checkpoint.entries, |name| rule.from.is_match(name));
    regroup::divide(checkpoint, naming, &rule.from, most, name, |tensor| {
        unstack(tensor, rule.dim)
    })
}

fn apply_unfuse(checkpoint: &mut Checkpoint, rule: &Unfuse, most: usize) -> Result<()> {
    let name = |fields: &Fields, index: usize| rule.to[index].fill(fields);
    let naming = Naming::of(&checkpoint.entries, |name| rule.from.is_match(name));
    regroup::divide(checkpoint, naming, &rule.from, most, name, |tensor| {
        unfuse(tensor, rule.dim, &rule.sizes, rule.groups)
    })
}

fn apply_fuse(checkpoint: &mut Checkpoint, rule: &Fuse) -> Result<()> {
    let is_part = |name: &str| rule.from.iter().any(|from| from.is_match(name));
    let naming = Naming::of(&checkpoint.entries, is_part);
    let joined = |name: &str| Joined::by_patterns(name, &rule.from, &rule.to);
    regroup::join(checkpoint, naming, joined, |parts| {
        fuse(parts, rule.dim, rule.groups)
    })
}
