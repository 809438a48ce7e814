//! The settings that can change the bytes of an output, as text for the digests in its records.
//!
//! Records outlive a release, so the text of the same options must stay the same.

use std::collections::HashSet;

use super::Options;

/// The fields that cannot change the bytes. Forgetting a new one costs a comparison, and never a wrong result.
const NEUTRAL_FIELDS: &[&str] = &[
    // These choose the save, which counts by its files.
    "step",
    "tag",
    "matching",
    // These say who writes which file, when, and how fast.
    "rank",
    "part",
    "force",
    "skip_existing",
    "once",
    "every",
    "interval",
    "no_sync",
    "threads",
    "reads",
    "block_size",
    "no_mmap",
    "control",
];

/// For the origin of a file.
pub(super) fn of_output(options: &Options) -> String {
    text_without(options, &[])
}

/// For the identity of a `watch`, which may be started again to go on past a fault.
pub(super) fn of_watch(options: &Options) -> String {
    text_without(options, &["allow"])
}

fn text_without(options: &Options, more_fields: &[&str]) -> String {
    // Lines of options that are not set are left out, so that the text stays the same when a release adds some.
    let defaults = format!("{:#?}", Options::default());
    let defaults: HashSet<_> = defaults.lines().collect();
    let listing = format!("{options:#?}");
    let mut text = String::new();
    let mut field = "";
    for line in listing.lines() {
        field = field_that_starts(line).unwrap_or(field);
        let is_neutral = NEUTRAL_FIELDS.contains(&field) || more_fields.contains(&field);
        if !is_neutral && !defaults.contains(line) {
            text.push_str(line);
        }
    }
    text
}

/// `step` of `    step: Some(`. The lines of a value are indented further.
fn field_that_starts(line: &str) -> Option<&str> {
    let (name, _) = line.strip_prefix("    ")?.split_once(':')?;
    if name.starts_with(' ') {
        None
    } else {
        Some(name)
    }
}

#[cfg(test)]
mod tests {
    use reslice_core::{Allow, DType};

    use super::*;

    #[test]
    fn the_text_is_that_of_released_records() {
        let options = Options {
            step: Some(5),
            dtype: Some(DType::BF16),
            part: "1/2".parse().ok(),
            force: true,
            allow: vec![Allow::Code],
            ..Options::default()
        };
        options.control.notes.warn("a: b");
        let dtype = "    dtype: Some(        BF16,    ),";
        assert_eq!(of_watch(&options), dtype);
        assert_eq!(
            of_output(&options),
            format!("{dtype}    allow: [        Code,    ],")
        );
    }
}
