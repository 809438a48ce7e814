//! Edits of names alone. Two tensors may end up with one name: see [`Checkpoint::check_names`].

use std::collections::hash_map::Entry as Slot;
use std::collections::{HashMap, HashSet};
use std::fmt;

use regex::Regex;
use reslice_core::{Checkpoint, Entry, Error, Location, Notes, Result, Setting, message};
use serde::de::{Deserializer, MapAccess, Visitor};

use super::groups::Successors;
use super::naming::Naming;
use super::{Unmatched, subject};

/// Gives each tensor the name that `rename` returns for it, and says whether there was any.
///
/// For optimizer state, `rename` is asked about the parameter's name, and only then about the whole name.
pub fn rename_with(
    checkpoint: &mut Checkpoint,
    rename: impl FnMut(&str) -> Option<String>,
) -> bool {
    rename_as(checkpoint, Naming::Own, rename)
}

/// As [`rename_with`], for a user's pattern, which may know weights by their paths.
pub(super) fn rename_by_pattern(
    checkpoint: &mut Checkpoint,
    rename: impl Fn(&str) -> Option<String>,
) -> bool {
    let naming = Naming::of_rename(&checkpoint.entries, &rename);
    rename_as(checkpoint, naming, rename)
}

fn rename_as(
    checkpoint: &mut Checkpoint,
    naming: Naming,
    mut rename: impl FnMut(&str) -> Option<String>,
) -> bool {
    let mut successors = Successors::default();
    let mut matched = false;
    for entry in &mut checkpoint.entries {
        let old = naming.subject(entry);
        if let Some(name) = rename(&old) {
            matched = true;
            if name != old {
                let renamed = naming.derived(entry, &name, entry.tensor.clone());
                successors.add(entry, &renamed);
                *entry = renamed;
            }
        } else if subject(entry) != entry.name
            && let Some(name) = rename(&entry.name)
        {
            matched = true;
            entry.name = name;
            entry.path = None;
        }
    }
    successors.apply(&mut checkpoint.extras.training);
    matched
}

/// Takes `prefix` off the front of each name that has it, once.
pub fn strip_prefix(checkpoint: &mut Checkpoint, prefix: &str, notes: &Notes) {
    if !rename_by_pattern(checkpoint, |name| {
        name.strip_prefix(prefix).map(str::to_owned)
    }) {
        Unmatched::new(notes).warn(Setting::StripPrefix, prefix, names(checkpoint));
    }
}

/// Takes out of each name what DDP, Lightning, `torch.compile`, FSDP and activation checkpointing put in.
///
/// `module.` goes only from the front, since models use that word too.
pub fn drop_wrappers(checkpoint: &mut Checkpoint) {
    rename_with(checkpoint, |name| Some(without_wrappers(name)));
}

/// One name as [`drop_wrappers`] leaves it.
pub fn without_wrappers(name: &str) -> String {
    const IN_FRONT: [&str; 2] = ["module", "_forward_module"];
    const ANYWHERE: [&str; 3] = [
        "_orig_mod",
        "_checkpoint_wrapped_module",
        "_fsdp_wrapped_module",
    ];
    let Some((path, leaf)) = name.rsplit_once('.') else {
        return name.into();
    };
    let parts = path
        .split('.')
        .filter(|part| !ANYWHERE.contains(part))
        .skip_while(|part| IN_FRONT.contains(part));
    parts.chain([leaf]).collect::<Vec<_>>().join(".")
}

fn names(checkpoint: &Checkpoint) -> impl Iterator<Item = &str> {
    checkpoint.entries.iter().map(|entry| entry.name.as_str())
}

/// One rename: every match of a regular expression is replaced.
#[derive(Clone, Debug)]
pub struct Substitution {
    regex: Regex,
    replacement: String,
}

impl Substitution {
    /// Parses `REGEX=REPLACEMENT`. Groups are `$1`, `\1` or `${name}`, and `\=` is an `=` within the expression.
    pub fn parse(text: &str) -> Result<Self> {
        let bad = |why: String| Error::invalid(message!("{} '{text}': {why}", Setting::Rename));
        let split = text
            .match_indices('=')
            .map(|(at, _)| at)
            .find(|&at| !text[..at].ends_with('\\'));
        let at = split.ok_or_else(|| {
            bad("expected REGEX=REPLACEMENT, such as '^head\\.=classifier.'".into())
        })?;
        let regex = Regex::new(&text[..at]).map_err(|error| bad(error.to_string()))?;
        // Braces keep `$1_proj` from meaning a group named `1_proj`, which would expand to nothing.
        let reference = Regex::new(r"\$\$|[$\\]([0-9]+)|\$\{(\w+)\}|\$(\w+)|\\g<(\w+)>");
        let mut unknown = None;
        let replacement = reference
            .map_err(|error| bad(error.to_string()))?
            .replace_all(&text[at + 1..], |found: &regex::Captures| {
                let Some(group) = found.iter().skip(1).flatten().next() else {
                    return "$$".to_owned();
                };
                let group = group.as_str();
                let by_number = group
                    .parse()
                    .is_ok_and(|number: usize| number < regex.captures_len());
                if !by_number && !regex.capture_names().any(|name| name == Some(group)) {
                    unknown = Some(group.to_owned());
                }
                format!("${{{group}}}")
            });
        match unknown {
            Some(group) => Err(bad(format!("the expression has no group {group}"))),
            None => Ok(Self {
                replacement: replacement.into_owned(),
                regex,
            }),
        }
    }

    /// Renames the tensors that it matches.
    pub fn apply(&self, checkpoint: &mut Checkpoint, notes: &Notes) {
        let Self { regex, replacement } = self;
        if !rename_by_pattern(checkpoint, |name| {
            regex
                .is_match(name)
                .then(|| regex.replace_all(name, replacement).into())
        }) {
            Unmatched::new(notes).warn(Setting::Rename, regex.as_str(), names(checkpoint));
        }
    }
}

/// Old names and new ones. They are applied all at once, so two names can be swapped.
#[derive(Clone, Debug, Default)]
pub struct NameMap {
    file: String,
    names: HashMap<String, String>,
}

impl NameMap {
    /// Reads a JSON file: `{"old": "new"}`.
    pub fn load(file: &Location) -> Result<Self> {
        Self::parse(&file.read_text()?, &file.to_string())
    }

    /// Parses the text of such a file, which errors call `file`.
    pub fn parse(text: &str, file: &str) -> Result<Self> {
        let mut json = serde_json::Deserializer::from_str(text);
        let names = json
            .deserialize_map(Pairs)
            .and_then(|names| json.end().map(|()| names))
            .map_err(|error| {
                let line = text
                    .lines()
                    .nth(error.line().saturating_sub(1))
                    .unwrap_or_default()
                    .trim();
                let hint = match line.chars().next() {
                    _ if text.contains(['“', '”']) => "; use straight quotes, not curly ones",
                    Some('/' | '#' | '`') => {
                        "; JSON has no comments or fences, so remove that line"
                    }
                    _ => "",
                };
                Error::invalid(format!(
                    "{file} is no name map like {{\"old\": \"new\"}}: {error}{hint}"
                ))
            })?;
        Ok(Self {
            file: file.into(),
            names,
        })
    }

    /// Renames the tensors that it lists.
    pub fn apply(&self, checkpoint: &mut Checkpoint, notes: &Notes) {
        let naming = Naming::of(&checkpoint.entries, |name| self.names.contains_key(name));
        let mut present = HashSet::new();
        for entry in &checkpoint.entries {
            present.insert(naming.subject(entry));
            present.extend((subject(entry) != entry.name).then(|| entry.name.as_str().into()));
        }
        let mut idle: Vec<&String> = self
            .names
            .keys()
            .filter(|name| !present.contains(name.as_str()))
            .collect();
        idle.sort_unstable();
        let mut unmatched = Unmatched::new(notes);
        for name in idle {
            unmatched.warn(format!("{}:", self.file), name, names(checkpoint));
        }
        // Optimizer state follows its weight, unless the map lists it too.
        let own_name = |entry: &Entry| {
            self.names
                .get(&entry.name)
                .filter(|_| subject(entry) != entry.name)
        };
        let listed: Vec<_> = checkpoint.entries.iter().map(own_name).collect();
        rename_by_pattern(checkpoint, |name| self.names.get(name).cloned());
        for (entry, name) in checkpoint.entries.iter_mut().zip(listed) {
            if let Some(name) = name.filter(|name| **name != entry.name) {
                entry.name = name.clone();
                entry.path = None;
            }
        }
    }
}

/// Reads a JSON object, and notices a key that is given twice.
struct Pairs;

impl<'de> Visitor<'de> for Pairs {
    type Value = HashMap<String, String>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut names = HashMap::new();
        while let Some((old, new)) = map.next_entry::<String, String>()? {
            match names.entry(old) {
                Slot::Occupied(slot) if *slot.get() != new => {
                    return Err(serde::de::Error::custom(format!(
                        "{} has two new names",
                        slot.key()
                    )));
                }
                slot => slot.insert_entry(new),
            };
        }
        Ok(names)
    }
}
