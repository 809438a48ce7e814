//! Which keys of a state dict are the model's and which the optimizer's, and what their tensors are called.
//!
//! This goes by the recorded nesting and never splits a key at dots: `("model.norm.weight",)` has no wrapper, and
//! `("model", "model.norm.weight")` has one.

use reslice_core::{Entry, Key, Role, Tensor};

use super::index::{Index, Variant};
use super::megatron;
use crate::common::support::decimal;

/// Keys that a job nests its model under. Of two at one depth, the earlier wins.
const WRAPPERS: [&str; 5] = [
    "model",
    "state_dict",
    "module",
    "model_state_dict",
    "model_state",
];

/// The keys joined by dots, as in an fqn.
pub(crate) fn join(path: &[Key]) -> String {
    path.iter()
        .map(Key::to_string)
        .collect::<Vec<_>>()
        .join(".")
}

pub(super) fn text(key: &Key) -> &str {
    if let Key::Name(name) = key { name } else { "" }
}

/// How many of the first keys lead into an optimizer's state dict, if any do.
pub(super) fn optimizer_depth(path: &[Key]) -> Option<usize> {
    let outer = path.split_last()?.1;
    let first = outer.iter().position(is_optimizer_key)?;
    Some(
        first
            + outer[first..]
                .iter()
                .take_while(|key| is_optimizer_key(key))
                .count(),
    )
}

fn is_optimizer_key(key: &Key) -> bool {
    let is_suffix = |suffix: &str| {
        matches!(suffix, "" | "_state" | "_states" | "_state_dict")
            || suffix.strip_prefix('_').and_then(decimal::<u64>).is_some()
    };
    ["optim", "optimizer", "optimizers"]
        .iter()
        .any(|stem| text(key).strip_prefix(stem).is_some_and(is_suffix))
}

/// The entry for a tensor at `inner` in an optimizer's state dict: `state.P.K` is called `optimizer.P.K`.
pub(crate) fn state_entry(inner: &[Key], tensor: Tensor) -> Entry {
    let (name, role) = state_label(inner);
    Entry::new(name, tensor, role)
}

fn state_label(inner: &[Key]) -> (String, Role) {
    let joined = join(inner);
    let Some(rest) = joined.strip_prefix("state.") else {
        return (joined, Role::Optimizer);
    };
    let owner = match inner {
        [state, of, keys @ ..] if text(state) == "state" && !keys.is_empty() => {
            Some((of.to_string(), join(keys)))
        }
        // torchtitan flattens the dict itself.
        _ => rest
            .rsplit_once('.')
            .map(|(of, key)| (of.into(), key.into())),
    };
    let role = match owner {
        // A plain `optimizer.state_dict()` numbers its parameters.
        Some((of, key)) if decimal::<u64>(&of).is_none() => Role::State { of, key },
        _ => Role::Optimizer,
    };
    (format!("optimizer.{rest}"), role)
}

/// The rules for one folder.
pub(super) struct Names {
    model: Model,
}

enum Model {
    /// What lies under these keys, which may be none.
    Under(Vec<Key>),
    /// The paths of one key.
    TopLevel,
    /// Nothing: the folder is an optimizer's state dict, with no key around it.
    BareOptimizer,
    /// Whatever is not Megatron's optimizer.
    Megatron,
}

impl Names {
    /// `is_for_optimizer` says that the folder is expected to hold the optimizer.
    pub(super) fn new(index: &Index, folder_name: &str, is_for_optimizer: bool) -> Self {
        if index.variant == Variant::Megatron {
            return Self {
                model: Model::Megatron,
            };
        }
        let items = &index.metadata.items;
        let tensors = || items.iter().filter(|item| item.is_tensor());
        let is_bare_optimizer = folder_name.starts_with("optim")
            && tensors().all(|item| optimizer_depth(&item.path).is_none())
            && (is_for_optimizer || tensors().any(|item| item.fqn.starts_with("state.")));
        if is_bare_optimizer {
            return Self {
                model: Model::BareOptimizer,
            };
        }
        let paths: Vec<&[Key]> = tensors()
            .map(|item| &item.path[..])
            .filter(|it| optimizer_depth(it).is_none())
            .collect();
        let model = match wrapper(&paths) {
            Some(keys) => Model::Under(keys.into()),
            None if paths.iter().any(|path| path.len() == 1) => Model::TopLevel,
            None => Model::Under(Vec::new()),
        };
        Self { model }
    }

    /// The keys around the model.
    pub(super) fn wrapper(&self) -> &[Key] {
        if let Model::Under(keys) = &self.model {
            keys
        } else {
            &[]
        }
    }

    /// How many of an item's first keys lead into the optimizer's state dict, if it lies in that.
    pub(super) fn optimizer_depth(&self, path: &[Key]) -> Option<usize> {
        optimizer_depth(path).or(matches!(self.model, Model::BareOptimizer).then_some(0))
    }

    /// An item's name within the model or the optimizer, else its fqn; and its role.
    pub(super) fn label(&self, fqn: &str, path: &[Key]) -> (String, Role) {
        match (&self.model, self.optimizer_depth(path)) {
            (Model::Megatron, _) => megatron_label(fqn),
            (_, Some(depth)) => state_label(&path[depth..]),
            (Model::Under(keys), _) if !keys.is_empty() && is_under(path, keys) => {
                (join(&path[keys.len()..]), Role::Weight)
            }
            (Model::Under(keys), _) if keys.is_empty() => (fqn.into(), Role::Weight),
            (Model::TopLevel, _) if path.len() == 1 => (fqn.into(), Role::Weight),
            _ => (fqn.into(), Role::Other),
        }
    }
}

fn is_under(path: &[Key], keys: &[Key]) -> bool {
    path.len() > keys.len() && path.starts_with(keys)
}

/// The keys up to the shallowest wrapper, and on through any that hold all of what is under it.
fn wrapper<'a>(paths: &[&'a [Key]]) -> Option<&'a [Key]> {
    let preference = |key: &Key| WRAPPERS.iter().position(|wrapper| *wrapper == text(key));
    let shallowest = |path: &&'a [Key]| {
        let mut outer = path.split_last()?.1.iter().enumerate();
        outer.find_map(|(depth, key)| Some(((depth, preference(key)?), *path)))
    };
    let ((depth, _), first) = paths
        .iter()
        .filter_map(shallowest)
        .min_by_key(|(order, _)| *order)?;
    let under: Vec<_> = paths
        .iter()
        .filter(|path| is_under(path, &first[..=depth]))
        .collect();
    let holds_all = |&depth: &usize| {
        preference(&first[depth]).is_some()
            && under.iter().all(|path| is_under(path, &first[..=depth]))
    };
    Some(&first[..=(depth..first.len()).take_while(holds_all).last()?])
}

/// Megatron puts the key first: `optimizer.state.K.P`. Its other optimizer tensors are nameless buckets.
fn megatron_label(fqn: &str) -> (String, Role) {
    let Some(inner) = megatron::within_optimizer(fqn) else {
        return (fqn.into(), Role::Weight);
    };
    match inner
        .strip_prefix("state.")
        .and_then(|rest| rest.split_once('.'))
    {
        Some((key, of)) => (
            format!("optimizer.{of}.{key}"),
            Role::State {
                of: of.into(),
                key: key.into(),
            },
        ),
        None => (fqn.into(), Role::Optimizer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(keys: &str) -> Vec<Key> {
        keys.split('/').map(|key| Key::Name(key.into())).collect()
    }

    fn wrapper_of(paths: &[&str]) -> Option<String> {
        let paths: Vec<_> = paths.iter().map(|keys| path(keys)).collect();
        wrapper(&paths.iter().map(Vec::as_slice).collect::<Vec<_>>()).map(join)
    }

    #[test]
    fn wrappers_go_by_keys_and_not_by_dots() {
        assert_eq!(wrapper_of(&["model.norm.weight", "model"]), None);
        assert_eq!(
            wrapper_of(&["ema/model/w", "module/w", "state_dict/w"]).unwrap(),
            "state_dict"
        );
        assert_eq!(
            wrapper_of(&["app/model/module/a", "app/model/module/b", "step"]).unwrap(),
            "app.model.module"
        );
        assert_eq!(wrapper_of(&["model/module/a", "model/b"]).unwrap(), "model");
        assert_eq!(wrapper_of(&["model/module"]).unwrap(), "model");
    }

    #[test]
    fn optimizer_keys_match_in_full_and_are_not_last() {
        for keys in [
            "optim/x",
            "optimizer_12/x",
            "optimizers/x",
            "optimizer_state_dict/x",
            "optim_states/x",
        ] {
            assert_eq!(optimizer_depth(&path(keys)), Some(1), "{keys}");
        }
        for keys in [
            "optimizer",
            "model/optim",
            "optimized/x",
            "optimizer_/x",
            "my_optimizer/x",
        ] {
            assert_eq!(optimizer_depth(&path(keys)), None, "{keys}");
        }
    }

    #[test]
    fn every_spelling_of_optimizer_state_gets_one_name() {
        let expected = (
            "optimizer.up.weight.m".into(),
            Role::State {
                of: "up.weight".into(),
                key: "m".into(),
            },
        );
        assert_eq!(state_label(&path("state/up.weight/m")), expected);
        assert_eq!(state_label(&path("state.up.weight.m")), expected);
        assert_eq!(megatron_label("optimizer.state.m.up.weight"), expected);
        assert_eq!(
            megatron_label("chained_1.optimizer.state.m.up.weight"),
            expected
        );
        assert_eq!(
            state_label(&path("state/3/m")),
            ("optimizer.3.m".into(), Role::Optimizer)
        );
    }
}
