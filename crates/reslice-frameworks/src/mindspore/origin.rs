//! What the writers keep of a MindSpore source, by way of its remainder.

use std::collections::HashSet;

use reslice_core::{Remainder, Value};

use super::NAME;

/// How the source's files were named and written.
#[derive(Default)]
pub(super) struct Origin {
    /// The stem of its files, with `{rank}` where they have their rank.
    pub(super) stem: Option<String>,
    /// Whether its rank folders have MindFormers' `meta.json`.
    pub(super) has_meta: bool,
    pub(super) has_crc: bool,
    /// The tensors that its strategy does not list, if it had one.
    pub(super) unlisted: Option<HashSet<String>>,
}

impl Origin {
    /// The default, if the source is another family's.
    pub(super) fn of(remainder: &Remainder) -> Self {
        let get = |key| remainder.get(NAME, key).cloned().unwrap_or_default();
        let names = |items: Vec<Value>| {
            items
                .iter()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect()
        };
        Self {
            stem: get("stem").as_str().map(str::to_owned),
            has_meta: get("has_meta").as_bool() == Some(true),
            has_crc: get("has_crc").as_bool() == Some(true),
            unlisted: get("unlisted").items().map(names),
        }
    }

    pub(super) fn into_remainder(self) -> Remainder {
        let unlisted = self
            .unlisted
            .map(|names| Value::list(names.iter().map(Value::from)));
        let values = vec![
            ("stem".into(), self.stem.as_deref().into()),
            ("has_meta".into(), self.has_meta.into()),
            ("has_crc".into(), self.has_crc.into()),
            ("unlisted".into(), unlisted.unwrap_or_default()),
        ];
        Remainder::new(NAME, values)
    }
}
