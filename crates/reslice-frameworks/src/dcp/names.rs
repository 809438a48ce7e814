//! Which keys of a DCP folder are the model's and which the optimizer's, and what their tensors are called.

use reslice_conventions::names::optimizer_depth;
use reslice_core::{Key, Role};

use super::index::{Index, Variant};
use super::megatron;

/// The rules for one folder.
pub(super) enum Names {
    /// By the nesting that the folder records.
    Nested(reslice_conventions::Names),
    /// Megatron records none. The model is whatever is not its optimizer.
    Megatron,
}

impl Names {
    /// `is_for_optimizer` says that the folder is expected to hold the optimizer.
    pub(super) fn new(index: &Index, folder_name: &str, is_for_optimizer: bool) -> Self {
        if index.variant == Variant::Megatron {
            return Self::Megatron;
        }
        let tensors = || index.metadata.items.iter().filter(|item| item.is_tensor());
        let is_bare_optimizer = folder_name.starts_with("optim")
            && tensors().all(|item| optimizer_depth(&item.path).is_none())
            && (is_for_optimizer || tensors().any(|item| item.fqn.starts_with("state.")));
        if is_bare_optimizer {
            return Self::Nested(reslice_conventions::Names::of_bare_optimizer());
        }
        let paths = tensors().map(|item| item.path.as_slice());
        Self::Nested(reslice_conventions::Names::of_flattened(paths))
    }

    /// The keys around the model.
    pub(super) fn wrapper(&self) -> &[Key] {
        match self {
            Self::Nested(names) => names.wrapper(),
            Self::Megatron => &[],
        }
    }

    /// How many of an item's first keys lead into the optimizer's state dict, if it lies in that.
    pub(super) fn optimizer_depth(&self, path: &[Key]) -> Option<usize> {
        match self {
            Self::Nested(names) => names.optimizer_depth(path),
            Self::Megatron => None,
        }
    }

    /// An item's name within the model or the optimizer, else its fqn; and its role.
    pub(super) fn label(&self, fqn: &str, path: &[Key]) -> (String, Role) {
        match self {
            Self::Nested(names) => names.label(fqn, path),
            Self::Megatron => megatron_label(fqn),
        }
    }
}

/// Megatron puts the key first: `optimizer.state.K.P`. Its other optimizer tensors are nameless buckets.
fn megatron_label(fqn: &str) -> (String, Role) {
    let Some(inner) = megatron::within_optimizer(fqn) else {
        return (fqn.into(), Role::Weight);
    };
    let Some((key, of)) = inner
        .strip_prefix("state.")
        .and_then(|rest| rest.split_once('.'))
    else {
        return (fqn.into(), Role::Optimizer);
    };
    let role = Role::State {
        of: of.into(),
        key: key.into(),
    };
    (format!("optimizer.{of}.{key}"), role)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn megatrons_state_gets_the_usual_name() {
        let role = Role::State {
            of: "up.weight".into(),
            key: "m".into(),
        };
        let expected = ("optimizer.up.weight.m".into(), role);
        assert_eq!(megatron_label("optimizer.state.m.up.weight"), expected);
        assert_eq!(
            megatron_label("chained_1.optimizer.state.m.up.weight"),
            expected
        );
    }
}
