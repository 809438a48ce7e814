//! A target that may hold `{step}`.

use std::path::PathBuf;

use reslice_core::Location;

const STEP: &str = "{step}";

/// Whether each save goes to a place of its own.
pub(super) fn has_step(pattern: &Location) -> bool {
    pattern.to_string().contains(STEP)
}

/// The parts of `pattern` before the first that holds `{step}`.
pub(super) fn before_step(pattern: &Location) -> Location {
    let parts = pattern.path().iter();
    let mut path: PathBuf = parts
        .take_while(|part| !part.to_string_lossy().contains(STEP))
        .collect();
    if path.as_os_str().is_empty() {
        path.push(".");
    }
    Location::new(pattern.store().clone(), path)
}

/// `pattern` with `label` in the place of its `{step}`.
pub(super) fn instance(pattern: &Location, label: &str) -> Location {
    let mut path = PathBuf::new();
    for part in pattern.path() {
        let text = part.to_string_lossy();
        if text.contains(STEP) {
            path.push(text.replace(STEP, label));
        } else {
            path.push(part);
        }
    }
    Location::new(pattern.store().clone(), path)
}

/// Whether `path` is `pattern`, with anything in the place of its `{step}`.
pub(super) fn is_instance(pattern: &Location, path: &Location) -> bool {
    let pattern = pattern.to_string();
    let path = path.to_string();
    let Some((before, after)) = pattern.split_once(STEP) else {
        return pattern == path;
    };
    let Some(label) = path
        .strip_prefix(before)
        .and_then(|rest| rest.strip_suffix(after))
    else {
        return false;
    };
    // `run/{step}` would else stand for every save of the run.
    if before.ends_with('/') && after.is_empty() {
        return label.chars().all(|c| c.is_ascii_digit() || c == '_');
    }
    !label.contains('/')
}
