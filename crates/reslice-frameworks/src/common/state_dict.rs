//! The checkpoint that one file holds: its tensors with their names and roles, and the run.

use std::collections::HashSet;

use reslice_conventions::{Names, names, read_training, torch};
use reslice_core::{Checkpoint, Entry, Key, Result, Role, State, Value};
use reslice_safetensors::Header;
use reslice_torch_zip::{NamedTensor, is_torch_tensor, named_tensors};

use super::torch_optimizer::SavedOptimizer;

/// A safetensors file is all model, unless its optimizer state is asked for: that is what starts with `optimizer.`.
pub(super) fn of_safetensors(header: Header, state: State) -> Checkpoint {
    let tensors = &header.tensors;
    let names: HashSet<&str> = tensors.iter().map(|(name, _)| name.as_str()).collect();
    let mut checkpoint = Checkpoint::default();
    for (name, tensor) in tensors {
        let role = match state {
            State::Model => Role::Weight,
            _ => role_of_flat_name(name, &names),
        };
        if state.wants(&role) {
            checkpoint
                .entries
                .push(Entry::new(name, tensor.clone(), role));
        }
    }
    checkpoint.extras.metadata = header.metadata;
    checkpoint
}

fn role_of_flat_name(name: &str, names: &HashSet<&str>) -> Role {
    let Some(rest) = name.strip_prefix("optimizer.") else {
        return Role::Weight;
    };
    match rest.rsplit_once('.') {
        Some((of, key)) if names.contains(of) => Role::State {
            of: of.into(),
            key: key.into(),
        },
        _ => Role::Optimizer,
    }
}

/// `{"model": {"w": ..}, "optimizer": {"state": {0: {"step": ..}}}}` gives the weight `w`, and beside it whole paths:
/// `optimizer.state.0.step`. With no key around the model, a caller who asks for the model gets everything.
pub(super) fn of_torch(root: Value, state: State) -> Result<Checkpoint> {
    let outline = without_tensors(&root);
    let mut tensors = named_tensors(&root)?;
    let names = Names::of_pickled(&outline, tensors.iter().map(|named| named.path.as_slice()));
    let mut optimizers = Vec::new();
    if state != State::Model {
        for (path, state_dict) in torch::find_state_dicts(&outline) {
            if !is_within_model(&path, &names) {
                optimizers.extend(SavedOptimizer::read(path, &state_dict)?);
            }
        }
    }

    let mut checkpoint = Checkpoint::default();
    checkpoint.extras.entries = other_values(&root, &names, state);
    checkpoint.extras.training = read_training(&outline);
    // The pickle's graph is larger than the entries. It makes room for them, unless the extras hold on to it.
    drop((root, outline));
    for named in &mut tensors {
        named.value = Value::none();
    }

    checkpoint.entries.reserve_exact(tensors.len());
    let prefix = match state {
        State::Model => None,
        _ => names.prefix(),
    };
    for named in tensors {
        let mut entry = entry_of(named, &names, &optimizers, state);
        if matches!(entry.role, Role::Weight | Role::Buffer | Role::State { .. }) {
            entry.prefix = prefix.clone();
        }
        if state.wants(&entry.role) {
            checkpoint.entries.push(entry);
        }
    }

    let extras = &mut checkpoint.extras;
    extras.has_model_order = true;
    extras.training.optimizers = optimizers.into_iter().map(|it| it.optimizer).collect();
    extras.step = extras.training.progress.step;
    Ok(checkpoint)
}

/// A dict without those of its values that are tensors. Each search for a trainer's key scans a dict, and a state dict
/// may have a hundred thousand.
fn without_tensors(root: &Value) -> Value {
    let Some(mut entries) = root.entries() else {
        return root.clone();
    };
    entries.retain(|(_, value)| !is_torch_tensor(value));
    let outline = Value::dict(entries);
    // An optimizer's own state dict is told by all of its entries.
    match torch::is_state_dict(root) == torch::is_state_dict(&outline) {
        true => outline,
        false => root.clone(),
    }
}

fn is_within_model(path: &[Key], names: &Names) -> bool {
    !names.wrapper().is_empty() && path.starts_with(names.wrapper())
}

fn entry_of(
    named: NamedTensor,
    names: &Names,
    optimizers: &[SavedOptimizer],
    state: State,
) -> Entry {
    let whole_name = if named.path.is_empty() {
        "tensor".into()
    } else {
        named.name()
    };
    let mut path = named.path;
    let (name, mut role) = names.label(&whole_name, &path);
    if state == State::Model && names.wrapper().is_empty() {
        role = Role::Weight;
    }
    if role == Role::Weight && named.is_buffer {
        role = Role::Buffer;
    }
    if role == Role::Optimizer {
        role = optimizers
            .iter()
            .find_map(|it| it.role_of(&path))
            .unwrap_or(role);
    }
    if state == State::Model && role.is_model() {
        path.drain(..names.wrapper().len());
    }
    let mut entry = Entry::new(name, named.tensor, role);
    if path.len() > 1 {
        entry.path = Some(path);
    }
    entry
}

/// The top-level values beside the model. A dict with no key around the model has none.
fn other_values(root: &Value, names: &Names, state: State) -> Vec<(String, Value)> {
    let Some(model_key) = names.wrapper().first() else {
        return Vec::new();
    };
    let mut values = torch::named_entries(root);
    values.retain(|(key, _)| key != names::text(model_key));
    if state == State::Model {
        values.retain(|(key, _)| !names.is_optimizers_key(key));
    }
    values
}

#[cfg(test)]
mod tests {
    use reslice_core::{DType, Member, MemberId, Span, Tensor};
    use reslice_torch_zip::tensor_value;

    use super::*;

    fn number(value: f32) -> Value {
        let bytes = Span::memory("number", value.to_le_bytes().to_vec());
        tensor_value(Tensor::stored(bytes, DType::F32, vec![]).unwrap())
    }

    /// A script's save of two parameters, which Adam has updated `steps` times.
    fn save(steps: [f32; 2], names: Option<[&str; 2]>) -> Checkpoint {
        let mut group = Value::dict([
            ("lr", 0.5.into()),
            ("params", Value::list([0.into(), 1.into()])),
        ]);
        if let Some(names) = names {
            group = group.with_entry("param_names", Value::list(names.map(Value::from)));
        }
        let state = steps.map(|step| Value::dict([("step", number(step))]));
        let optimizer = Value::dict([
            ("state", Value::dict(state.into_iter().enumerate())),
            ("param_groups", Value::list([group])),
        ]);
        let root = Value::dict([
            (
                "model",
                Value::dict([("w", number(0.0)), ("b", number(0.0))]),
            ),
            ("opt", optimizer),
            ("scheduler", Value::dict([("last_epoch", 4.into())])),
            ("scaler", Value::dict([("scale", 512.0.into())])),
            ("step", 4.into()),
        ]);
        of_torch(root, State::All).unwrap()
    }

    #[test]
    fn a_scripts_save_gives_the_whole_run() {
        let checkpoint = save([3.0, 3.0], None);
        let training = &checkpoint.extras.training;
        let group = &training.optimizers[0].groups[0];
        assert_eq!(training.progress.step, Some(4));
        assert_eq!(training.schedulers.len(), 1);
        assert_eq!(training.loss_scale.unwrap().scale, 512.0);
        assert_eq!(group.step, Some(3));
        assert_eq!(group.members[1].id, MemberId::Position(1));
        assert_eq!(
            checkpoint.get("opt.state.1.step").unwrap().role,
            Role::Optimizer
        );

        let uneven = save([3.0, 2.0], None);
        assert_eq!(uneven.extras.training.optimizers[0].groups[0].step, None);
    }

    #[test]
    fn param_names_tie_state_to_weights_unless_one_comes_twice() {
        let named = save([3.0, 3.0], Some(["b", "w"]));
        let members = &named.extras.training.optimizers[0].groups[0].members;
        assert_eq!(members, &[Member::named("b"), Member::named("w")]);
        let role = Role::State {
            of: "w".into(),
            key: "step".into(),
        };
        assert_eq!(named.get("opt.state.1.step").unwrap().role, role);

        let twice = save([3.0, 3.0], Some(["w", "w"]));
        assert_eq!(twice.get("opt.state.1.step").unwrap().role, Role::Optimizer);
    }
}
