//! Warnings about patterns that match nothing.

use reslice_core::{Message, Notes, message};

/// How many warnings of one edit get a suggestion, since each looks at every name.
const SUGGESTION_LIMIT: usize = 8;
/// The least likeness, of 1, at which a name is worth suggesting.
const LIKENESS: f64 = 0.3;

/// The name that is most like `wanted`, if any is.
pub fn nearest<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let mut best = (LIKENESS, None);
    for name in names {
        let likeness = strsim::sorensen_dice(wanted, name);
        if likeness > best.0 {
            best = (likeness, Some(name));
        }
    }
    best.1
}

pub(crate) struct Unmatched<'a> {
    notes: &'a Notes,
    warned: usize,
}

impl<'a> Unmatched<'a> {
    pub(crate) fn new(notes: &'a Notes) -> Self {
        Self { notes, warned: 0 }
    }

    /// `origin` is the option or the rule that gave `pattern`.
    pub(crate) fn warn<'n>(
        &mut self,
        origin: impl Into<Message>,
        pattern: &str,
        names: impl IntoIterator<Item = &'n str>,
    ) {
        self.warned += 1;
        let outside_braces: String = pattern.split(['{', '}']).step_by(2).collect();
        let plain = outside_braces.replace(['*', '\\', '^', '$'], "");
        let near = if self.warned <= SUGGESTION_LIMIT {
            nearest(&plain, names)
        } else {
            None
        };
        let hint = near
            .map(|name| format!("; the nearest name is {name}"))
            .unwrap_or_default();
        let has_loose_accent = |text: &str| text.contains(|c| matches!(c, '\u{300}'..='\u{36f}'));
        let cause = if pattern.trim() != pattern {
            " (it starts or ends with a space)"
        } else if near.is_some_and(|near| has_loose_accent(near) != has_loose_accent(pattern)) {
            " (one of the two stores accents apart from their letters)"
        } else {
            ""
        };
        self.notes.warn(message!(
            "{} \"{pattern}\" matches no tensor{hint}{cause}",
            origin
        ));
    }
}
