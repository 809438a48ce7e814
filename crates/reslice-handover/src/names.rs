//! Which name of one job means which parameter of another.

use std::collections::HashMap;

use reslice_conventions::peft;
use reslice_core::{Checkpoint, Entry};
use reslice_plan::edit::without_wrappers;

use crate::state::weights;

/// From one side's names to the other's.
pub(crate) struct Translation<'a> {
    /// What all of the first side's names begin with, and the other side's do not.
    prefix: String,
    others: HashMap<String, &'a str>,
}

impl<'a> Translation<'a> {
    /// Names are the same if they differ only in wrappers, or in the attribute that holds the whole model, such as the
    /// `model.` of a Lightning module.
    pub(crate) fn new<'f>(
        from: impl Iterator<Item = &'f str>,
        to: impl Iterator<Item = &'a str>,
    ) -> Self {
        let from: Vec<String> = from.map(plain).collect();
        let to: Vec<(String, &str)> = to.map(|name| (plain(name), name)).collect();
        let mut best = (
            0,
            Self {
                prefix: String::new(),
                others: HashMap::new(),
            },
        );
        for other_prefix in common_prefixes(to.iter().map(|(name, _)| name)) {
            let others: HashMap<_, _> = to
                .iter()
                .map(|(key, name)| (key[other_prefix.len()..].to_owned(), *name))
                .collect();
            for prefix in common_prefixes(from.iter()) {
                // Were both cut, `encoder.weight` would pass for `decoder.weight`.
                let is_one_sided = prefix.is_empty() || other_prefix.is_empty();
                let count = from
                    .iter()
                    .filter(|name| others.contains_key(&name[prefix.len()..]))
                    .count();
                if count > best.0 && (is_one_sided || (count == from.len() && count > 2)) {
                    best = (
                        count,
                        Self {
                            prefix: prefix.into(),
                            others: others.clone(),
                        },
                    );
                }
            }
        }
        best.1
    }

    /// The other side's name for `name`.
    pub(crate) fn of(&self, name: &str) -> Option<&'a str> {
        self.others
            .get(plain(name).strip_prefix(&self.prefix)?)
            .copied()
    }
}

/// Without what DDP, FSDP and `torch.compile` put in, nor the `default` that peft leaves out of its files.
fn plain(name: &str) -> String {
    let name = without_wrappers(name);
    let name = name.replace(".modules_to_save.default.", ".");
    if !peft::is_adapter(&name) {
        return name;
    }
    let name = name
        .replace("_vector.default.weight", "_vector")
        .replace(".default.", ".");
    name.strip_suffix(".default").unwrap_or(&name).into()
}

/// The runs of whole parts that all `names` begin with, from the empty one on.
fn common_prefixes<'a>(mut names: impl Iterator<Item = &'a String> + Clone) -> Vec<&'a str> {
    const DEPTH_LIMIT: usize = 4;
    let mut prefixes = vec![""];
    let Some(first) = names.next() else {
        return prefixes;
    };
    let own = first
        .match_indices('.')
        .map(|(at, _)| &first[..=at])
        .take(DEPTH_LIMIT);
    prefixes.extend(own.take_while(|prefix| names.clone().all(|name| name.starts_with(prefix))));
    prefixes
}

/// The first of `forms`, which is not empty, that has the most of `wanted` under the same names and shapes.
pub(crate) fn closest<'a, 'w>(
    forms: &'a [Checkpoint],
    wanted: impl Iterator<Item = &'w Entry> + Clone,
) -> &'a Checkpoint {
    let fitting = |form: &&Checkpoint| {
        let shapes: HashMap<_, _> = weights(form)
            .map(|entry| (entry.name.as_str(), entry.tensor.shape()))
            .collect();
        let translation = Translation::new(
            wanted.clone().map(|entry| entry.name.as_str()),
            shapes.keys().copied(),
        );
        let fits = |entry: &&Entry| {
            translation
                .of(&entry.name)
                .is_some_and(|name| shapes[name] == entry.tensor.shape())
        };
        wanted.clone().filter(fits).count()
    };
    // Of equals, `max_by_key` takes the last.
    forms.iter().rev().max_by_key(fitting).unwrap_or(&forms[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_adapters_names_are_those_of_its_file() {
        for (live, saved) in [
            ("q.lora_A.default.weight", "q.lora_A.weight"),
            (
                "q.lora_magnitude_vector.default.weight",
                "q.lora_magnitude_vector",
            ),
            ("embed.lora_embedding_A.default", "embed.lora_embedding_A"),
            ("head.modules_to_save.default.weight", "head.weight"),
            ("router.default.weight", "router.default.weight"),
        ] {
            assert_eq!(plain(live), saved);
        }
    }

    #[test]
    fn wrappers_and_one_outer_attribute_do_not_count() {
        let ours = ["net.model.norm.weight", "net._orig_mod.lm_head.weight"];
        let translation = Translation::new(
            ours.into_iter(),
            ["module.model.norm.weight", "module.lm_head.weight"].into_iter(),
        );
        assert_eq!(
            ours.map(|name| translation.of(name)),
            [
                Some("module.model.norm.weight"),
                Some("module.lm_head.weight")
            ]
        );
        let unlike = Translation::new(
            ["encoder.weight"].into_iter(),
            ["decoder.weight"].into_iter(),
        );
        assert_eq!(unlike.of("encoder.weight"), None);
    }
}
