//! Layers that a later stage numbers from 0 again, and that no `[[layers]]` rule numbers on.

use std::collections::{HashMap, HashSet};

use reslice_core::{Entry, Error, Setting, Tensor, message};
use reslice_plan::edit::subject;
use reslice_plan::rules::{Rules, StageNames};

use crate::common::support::decimal;

/// Makes each such tensor an error to select. `stages` has the names after the rules.
///
/// A name that several stages have needs no more than the comparison of its copies, so it is left alone.
pub(super) fn refuse_local_numbers(entries: &mut [Entry], stages: &[StageNames], rules: &Rules) {
    let mut earlier_names = HashSet::new();
    let mut earlier_highest: HashMap<&str, u64> = HashMap::new();
    let mut misnumbered: HashMap<&str, (usize, &str)> = HashMap::new();
    for (stage, names) in stages.iter().enumerate() {
        // A layer without tensors shows only among the modules.
        let layers: Vec<_> = names
            .tensors
            .iter()
            .chain(&names.modules)
            .filter_map(|name| layer(name))
            .collect();
        let is_taken = |(stack, number): &&(&str, u64)| {
            earlier_highest
                .get(stack)
                .is_some_and(|last| number <= last)
        };
        let restarted: HashSet<&str> = layers
            .iter()
            .filter(is_taken)
            .map(|(stack, _)| *stack)
            .collect();
        for name in &names.tensors {
            let is_new = earlier_names.insert(name);
            let Some((stack, _)) = layer(name) else {
                continue;
            };
            if is_new && restarted.contains(stack) && rules.layer_of(name).is_none() {
                misnumbered.insert(name, (stage, stack));
            }
        }
        for (stack, number) in layers {
            let highest = earlier_highest.entry(stack).or_default();
            *highest = number.max(*highest);
        }
    }
    for entry in entries {
        if let Some((stage, stack)) = misnumbered.get(subject(entry)) {
            let why = message!(
                "stage {stage} uses the layer numbers of an earlier stage again; give {} a file with a \
                 [[layers]] rule, such as name = \"{stack}{{n}}.{{rest}}\"",
                Setting::Rules
            );
            entry.tensor = Tensor::refused(
                entry.tensor.dtype(),
                entry.tensor.shape().into(),
                Error::unknown_cut(why),
            );
        }
    }
}

/// What comes before the first number in a name, and that number: `blocks.` and 2 for `blocks.2.up.weight`.
fn layer(name: &str) -> Option<(&str, u64)> {
    let mut start = 0;
    for part in name.split('.') {
        if let Some(number) = decimal(part) {
            return Some((&name[..start], number));
        }
        start += part.len() + 1;
    }
    None
}
