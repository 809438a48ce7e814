//! From a folder of rank files to entries, and to the keys that they get in DCP.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_conventions::names::{join, state_label};
use reslice_conventions::torch::{PARAM_GROUPS, PARAM_NAMES, PARAMS, STATE};
use reslice_core::{
    Entry, Error, Key, KeyedFolder, Nesting, Notes, OptimizerKeys, Result, Role, Setting, Tensor,
    Value, message,
};

use super::files::{Kind, RankFiles, Scheme};
use super::merge::{Merged, WholeTensor, merge};
use crate::ReadOptions;
use crate::common::distributed::flatten::{extended, flatten, keyed};
use crate::common::distributed::pickled::Budget;
use crate::common::distributed::{Part, PartContents};

/// The keys that the model and the optimizer get in DCP.
const MODEL: &str = "model";
const OPTIMIZER: &str = "optimizer";

pub(super) fn read(part: &Part, options: &ReadOptions, notes: &Notes) -> Result<PartContents> {
    let files = Arc::new(RankFiles::list(&part.folder)?);
    let mut contents = PartContents {
        nesting: nesting(part, files.scheme),
        ..PartContents::default()
    };
    contents.checkpoint.extras.has_model_order = true;
    contents.checkpoint.extras.world_size = Some(files.world_size);
    contents.checkpoint.extras.layout = Some("one file for each rank".into());
    let place = files.folder.to_string();
    for &kind in files.kinds(options.state) {
        let merged = merge(&files, kind, notes)?;
        let budget = &mut Budget::new(&place, merged.root_file_len);
        if kind == Kind::Model {
            add_model(&mut contents, merged, budget)?;
            continue;
        }
        match flat_optimizer(&merged.tensors, &files) {
            Some(why) if options.best_effort => {
                notes.warn(message!("the optimizer is left out: {}", why))
            }
            refusal => add_optimizer(
                &mut contents,
                merged,
                files.scheme,
                refusal.as_ref(),
                budget,
            )?,
        }
    }
    Ok(contents)
}

/// The folders and keys of the DCP save that the same trainer would load.
fn nesting(part: &Part, scheme: Scheme) -> Nesting {
    let folder = |name| KeyedFolder {
        prefix: format!("{}{name}", part.prefix),
        values: Vec::new(),
    };
    let mut nesting = Nesting::default();
    nesting.model_path = extended(&[], [MODEL]);
    let how = match scheme {
        Scheme::Verl(_) | Scheme::Torchtitan => {
            nesting.main_folder = folder("");
            "with torch.distributed.checkpoint.load, as {\"model\": ..., \"optimizer\": ...}"
        }
        Scheme::Accelerate => {
            nesting.main_folder = folder("pytorch_model_fsdp_0/");
            nesting.optimizer_folder = Some(folder("optimizer_0/"));
            "as Accelerate does with use_dcp=True"
        }
    };
    let advice = message!("per-rank FSDP files become DCP: the job must now load DCP, {how}");
    nesting.loader_advice.push(advice);
    nesting
}

fn add_model(contents: &mut PartContents, merged: Merged, budget: &mut Budget) -> Result<()> {
    let nesting = &mut contents.nesting;
    let leaves = flatten(&nesting.model_path, &merged.root, budget)?;
    nesting
        .main_folder
        .values
        .extend(leaves.values.into_iter().map(keyed));
    contents
        .checkpoint
        .entries
        .extend(merged.tensors.into_iter().map(weight_entry));
    Ok(())
}

fn add_optimizer(
    contents: &mut PartContents,
    merged: Merged,
    scheme: Scheme,
    refusal: Option<&Error>,
    budget: &mut Budget,
) -> Result<()> {
    let names = parameter_names(&merged.root, budget)?;
    let root = if names.is_empty() {
        merged.root
    } else {
        by_name(&merged.root, &names)
    };
    for mut whole in merged.tensors {
        if let Some(why) = refusal {
            whole.tensor = refused(&whole.tensor, why.clone());
        }
        contents
            .checkpoint
            .entries
            .push(optimizer_entry(whole, &names));
    }
    if let Some(groups) = root.get(PARAM_GROUPS) {
        contents
            .checkpoint
            .extras
            .entries
            .push((PARAM_GROUPS.into(), groups));
    }

    let nesting = &mut contents.nesting;
    let path = extended(&[], [OPTIMIZER]);
    let leaves = flatten(&path, &root, budget)?;
    let folder = nesting
        .optimizer_folder
        .as_mut()
        .unwrap_or(&mut nesting.main_folder);
    folder.values.extend(leaves.values.into_iter().map(keyed));
    nesting.optimizers.push(OptimizerKeys {
        path,
        is_flattened: scheme == Scheme::Torchtitan,
    });
    Ok(())
}

fn under(wrapper: &str, path: &[Key]) -> Vec<Key> {
    [&[Key::Name(wrapper.into())], path].concat()
}

fn refused(tensor: &Tensor, why: Error) -> Tensor {
    Tensor::refused(tensor.dtype(), tensor.shape().into(), why)
}

fn weight_entry(whole: WholeTensor) -> Entry {
    let mut entry = Entry::new(join(&whole.path), whole.tensor, Role::Weight);
    if matches!(
        entry.name.rsplit('.').next(),
        Some("_flat_param" | "flat_param")
    ) {
        let why =
            "FSDP1's LOCAL_STATE_DICT records no names or shapes; save with SHARDED_STATE_DICT";
        entry.tensor = refused(&entry.tensor, Error::unsupported(why));
    }
    entry.path = Some(under(MODEL, &whole.path));
    entry
}

fn optimizer_entry(whole: WholeTensor, names: &HashMap<i64, String>) -> Entry {
    let is_named = parameter_number(&whole.path).is_none_or(|number| names.contains_key(&number));
    let path = entry_path(Kind::Optimizer, &whole.path, names);
    let (name, role) = if is_named {
        state_label(&path[1..])
    } else {
        (join(&path[1..]), Role::Optimizer)
    };
    let mut entry = Entry::new(name, whole.tensor, role);
    entry.path = Some(path);
    entry
}

/// N, for a tensor at `state`, N, KEY.
fn parameter_number(path: &[Key]) -> Option<i64> {
    match path {
        [Key::Name(outer), Key::Index(number), _, ..] if outer == STATE => Some(*number),
        _ => None,
    }
}

/// The path of the entry for the tensor at `path` in a rank's file. `names` are those of the numbered parameters.
pub(super) fn entry_path(kind: Kind, path: &[Key], names: &HashMap<i64, String>) -> Vec<Key> {
    if kind == Kind::Model {
        return under(MODEL, path);
    }
    let mut path = path.to_vec();
    if let Some(number) = parameter_number(&path) {
        let name = names.get(&number).cloned();
        path[1] = Key::Name(name.unwrap_or_else(|| number.to_string()));
    }
    under(OPTIMIZER, &path)
}

/// Under FSDP1, `optimizer.state_dict()` has plain slices of flat parameters, which differ from rank to rank.
pub(super) fn has_flat_parameters(state: &[WholeTensor]) -> bool {
    let is_numbered_slice = |whole: &WholeTensor| {
        matches!(whole.path.get(1), Some(Key::Index(_))) && whole.tensor.ndim() > 0
    };
    let has_shards = state.iter().any(|whole| whole.is_sharded);
    !has_shards && state.iter().any(is_numbered_slice)
}

fn flat_optimizer(tensors: &[WholeTensor], files: &RankFiles) -> Option<Error> {
    if files.world_size <= 1 || !has_flat_parameters(tensors) {
        return None;
    }
    Some(Error::unsupported(message!(
        "{} holds FSDP1's slices of flat parameters, with no names or shapes; save FSDP.optim_state_dict() with DCP, \
         or take {}",
        files.file_of(Kind::Optimizer, 0),
        Setting::State.to("model")
    )))
}

/// The name of each numbered parameter, if the optimizer was given names.
pub(super) fn parameter_names(
    optimizer: &Value,
    budget: &mut Budget,
) -> Result<HashMap<i64, String>> {
    let mut names = HashMap::new();
    for group in budget.items(optimizer.get(PARAM_GROUPS))? {
        budget.spend(group.entry_count().unwrap_or(0) * size_of::<Value>())?;
        let numbers = budget.items(group.get(PARAMS))?;
        let group_names = budget.items(group.get(PARAM_NAMES))?;
        for (number, name) in numbers.iter().zip(group_names) {
            if let (Some(number), Some(name)) = (number.as_i64(), name.as_str()) {
                names.insert(number, budget.text(name)?);
            }
        }
    }
    Ok(names)
}

/// The optimizer's state dict with names in place of numbers, as `get_state_dict` gives it (torch 2.13,
/// `distributed/checkpoint/state_dict.py`).
fn by_name(optimizer: &Value, names: &HashMap<i64, String>) -> Value {
    let mut state = optimizer
        .get(STATE)
        .and_then(|state| state.entries())
        .unwrap_or_default();
    for (key, _) in &mut state {
        if let Some(name) = key.as_i64().and_then(|number| names.get(&number)) {
            *key = name.into();
        }
    }
    let mut groups = optimizer
        .get(PARAM_GROUPS)
        .and_then(|groups| groups.items())
        .unwrap_or_default();
    for group in &mut groups {
        if let Some(names) = group.get(PARAM_NAMES) {
            *group = group.with_entry(PARAMS, names);
        }
    }
    optimizer
        .with_entry(STATE, Value::dict(state))
        .with_entry(PARAM_GROUPS, Value::list(groups))
}
