//! Choosing tensors by globs.

use globset::{GlobBuilder, GlobMatcher};
use reslice_core::{Checkpoint, Entry, Error, Message, Notes, Result, message};

use super::groups::forget;
use super::naming::Naming;
use super::{Unmatched, subject};

/// The globs of one option. `*` crosses dots. A glob for a weight also matches its optimizer state.
#[derive(Clone, Debug, Default)]
pub struct Globs {
    option: Message,
    globs: Vec<GlobMatcher>,
}

impl Globs {
    /// Compiles the globs that were given to `option`, which messages name.
    pub fn new(option: impl Into<Message>, globs: &[String]) -> Result<Self> {
        let option = option.into();
        let compile = |text: &String| match GlobBuilder::new(text).literal_separator(false).build()
        {
            Ok(glob) => Ok(glob.compile_matcher()),
            Err(error) => Err(Error::invalid(message!(
                "{} \"{text}\" is no glob: {}",
                &option,
                error.kind().to_string()
            ))),
        };
        let globs = globs.iter().map(compile).collect::<Result<_>>()?;
        Ok(Self { option, globs })
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.globs.is_empty()
    }

    /// Whether any glob matches `name`.
    pub fn is_match(&self, name: &str) -> bool {
        self.globs.iter().any(|glob| is_match(glob, name))
    }

    /// Whether any glob matches `entry`: its name, its weight's name, or its path in the save.
    pub fn matches_entry(&self, entry: &Entry) -> bool {
        self.globs.iter().any(|glob| matches_entry(glob, entry))
    }

    /// For each entry, whether any glob matches it. Warns about globs that match none.
    pub fn matches(&self, entries: &[Entry], notes: &Notes) -> Vec<bool> {
        let mut matched = vec![false; entries.len()];
        let mut unmatched = Unmatched::new(notes);
        for glob in &self.globs {
            let mut is_used = false;
            for (entry, matched) in entries.iter().zip(&mut matched) {
                if matches_entry(glob, entry) {
                    *matched = true;
                    is_used = true;
                }
            }
            if !is_used {
                unmatched.warn(
                    &self.option,
                    glob.glob().glob(),
                    entries.iter().map(|entry| entry.name.as_str()),
                );
            }
        }
        matched
    }
}

fn matches_entry(glob: &GlobMatcher, entry: &Entry) -> bool {
    is_match(glob, &entry.name)
        || (subject(entry) != entry.name && is_match(glob, subject(entry)))
        || (entry.prefix.is_some() && is_match(glob, &Naming::Path.subject(entry)))
}

/// A name that is pasted in may hold brackets.
fn is_match(glob: &GlobMatcher, name: &str) -> bool {
    name == glob.glob().glob() || glob.is_match(name)
}

/// Keeps the tensors that match `include`, or all if that is empty, and do not match `exclude`.
///
/// Returns the names of the others.
pub fn select(
    checkpoint: &mut Checkpoint,
    include: &Globs,
    exclude: &Globs,
    notes: &Notes,
) -> Vec<String> {
    let included = include.matches(&checkpoint.entries, notes);
    let excluded = exclude.matches(&checkpoint.entries, notes);
    let mut left_out = Vec::new();
    for (index, entry) in std::mem::take(&mut checkpoint.entries)
        .into_iter()
        .enumerate()
    {
        if (included[index] || include.is_empty()) && !excluded[index] {
            checkpoint.entries.push(entry);
        } else {
            left_out.push(entry);
        }
    }
    forget(checkpoint, &left_out);
    left_out.into_iter().map(|entry| entry.name).collect()
}

/// Takes out each weight whose name passes `test`, with its optimizer state and its place in a group.
pub fn leave_out(checkpoint: &mut Checkpoint, test: impl Fn(&str) -> bool) {
    let removed: Vec<_> = checkpoint
        .entries
        .extract_if(.., |entry| test(subject(entry)))
        .collect();
    forget(checkpoint, &removed);
}
