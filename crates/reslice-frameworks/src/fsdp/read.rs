//! From a folder of rank files to entries, and to the keys that they get in DCP.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{Checkpoint, Entry, Error, Key, Notes, Result, Role, State, Tensor, Value};
use reslice_torch_zip::Archive;

use super::files::{Kind, RankFiles, Scheme};
use super::merge::{Merged, WholeTensor, merge};
use crate::ReadOptions;
use crate::dcp::{Blueprint, Budget, FolderKeys, Part, bytes_items, join, state_entry};

/// Reads one folder. In DCP its model lies under `model` and its optimizer under `optimizer`.
pub(crate) fn read_part(
    part: &Part,
    options: &ReadOptions,
    notes: &Notes,
) -> Result<(Checkpoint, Blueprint)> {
    let files = Arc::new(RankFiles::list(&part.folder)?);
    let mut checkpoint = Checkpoint::default();
    checkpoint.extras.world_size = Some(files.world_size);
    checkpoint.extras.layout = Some("one file for each rank".into());
    let mut blueprint = blueprint(part, files.scheme);
    let place = files.folder.to_string();
    for &kind in files.kinds(options.state) {
        let Merged {
            tensors,
            mut root,
            root_file_len,
        } = merge(&files, kind, notes)?;
        let budget = &mut Budget::new(&place, root_file_len);
        if kind == Kind::Model {
            checkpoint.entries.extend(tensors.into_iter().map(weight));
            blueprint
                .main
                .items
                .extend(bytes_items(&blueprint.model_wrapper, &root, budget)?);
            continue;
        }
        let refusal = flat_optimizer(&tensors, &files);
        if let Some(why) = refusal.as_ref().filter(|_| options.best_effort) {
            notes.warn(format!("the optimizer is left out: {why}"));
            continue;
        }
        let names = parameter_names(&root, budget)?;
        if !names.is_empty() {
            root = by_name(&root, &names);
        }
        checkpoint.entries.extend(
            tensors
                .into_iter()
                .map(|whole| state(whole, &names, refusal.as_ref())),
        );
        checkpoint.extras.entries.extend(
            root.get("param_groups")
                .map(|groups| ("param_groups".into(), groups)),
        );
        let items = bytes_items(&blueprint.optimizer_wrapper, &root, budget)?;
        blueprint
            .optimizer
            .as_mut()
            .unwrap_or(&mut blueprint.main)
            .items
            .extend(items);
    }
    if options.state != State::Model {
        checkpoint
            .extras
            .entries
            .extend(scheduler(&files).map(|state| ("lr_scheduler".into(), state)));
    }
    Ok((checkpoint, blueprint))
}

fn blueprint(part: &Part, scheme: Scheme) -> Blueprint {
    let folder = |name| FolderKeys {
        prefix: format!("{}{name}", part.prefix),
        ..FolderKeys::default()
    };
    let (main, optimizer, how) = match scheme {
        Scheme::Verl(_) => (
            folder(""),
            None,
            "with torch.distributed.checkpoint.load, as {\"model\": ..., \"optimizer\": ...}",
        ),
        Scheme::Accelerate => (
            folder("pytorch_model_fsdp_0/"),
            Some(folder("optimizer_0/")),
            "as Accelerate does with use_dcp=True",
        ),
    };
    let mut blueprint = Blueprint::default();
    (blueprint.main, blueprint.optimizer) = (main, optimizer);
    (blueprint.model_wrapper, blueprint.optimizer_wrapper) =
        (under("model", &[]), under("optimizer", &[]));
    blueprint.advice.push(format!(
        "per-rank FSDP files become DCP: the job must now load DCP, {how}"
    ));
    blueprint
}

fn under(wrapper: &str, path: &[Key]) -> Vec<Key> {
    [Key::Name(wrapper.into())]
        .into_iter()
        .chain(path.iter().cloned())
        .collect()
}

fn refuse(tensor: &Tensor, why: Error) -> Tensor {
    Tensor::refused(tensor.dtype(), tensor.shape().into(), why)
}

fn weight(
    WholeTensor {
        path, mut tensor, ..
    }: WholeTensor,
) -> Entry {
    let name = join(&path);
    if matches!(name.rsplit('.').next(), Some("_flat_param" | "flat_param")) {
        let why =
            "FSDP1's LOCAL_STATE_DICT records no names or shapes; save with SHARDED_STATE_DICT";
        tensor = refuse(&tensor, Error::unsupported(why));
    }
    let mut entry = Entry::new(name, tensor, Role::Weight);
    entry.path = Some(under("model", &path));
    entry
}

fn state(
    WholeTensor {
        mut path, tensor, ..
    }: WholeTensor,
    names: &HashMap<i64, String>,
    refusal: Option<&Error>,
) -> Entry {
    let tensor = refusal.map_or_else(|| tensor.clone(), |why| refuse(&tensor, why.clone()));
    let mut is_named = true;
    if let [Key::Name(outer), parameter, _, ..] = path.as_mut_slice()
        && let Key::Index(number) = *parameter
        && outer == "state"
    {
        is_named = names.contains_key(&number);
        *parameter = Key::Name(
            names
                .get(&number)
                .cloned()
                .unwrap_or_else(|| number.to_string()),
        );
    }
    let mut entry = if is_named {
        state_entry(&path, tensor)
    } else {
        Entry::new(join(&path), tensor, Role::Optimizer)
    };
    entry.path = Some(under("optimizer", &path));
    entry
}

/// Under FSDP1, `optimizer.state_dict()` has plain slices of flat parameters, which differ from rank to rank.
fn flat_optimizer(tensors: &[WholeTensor], files: &RankFiles) -> Option<Error> {
    let is_numbered_slice = |whole: &WholeTensor| {
        matches!(whole.path.get(1), Some(Key::Index(_))) && whole.tensor.ndim() > 0
    };
    let is_flat = files.world_size > 1
        && !tensors.iter().any(|it| it.is_sharded)
        && tensors.iter().any(is_numbered_slice);
    is_flat.then(|| {
        Error::unsupported(format!(
            "{} holds FSDP1's slices of flat parameters, with no names or shapes; save FSDP.optim_state_dict() with \
             DCP, or take --state model",
            files.file_of(Kind::Optimizer, 0)
        ))
    })
}

/// The name of each numbered parameter, if the optimizer was given names.
fn parameter_names(optimizer: &Value, budget: &mut Budget) -> Result<HashMap<i64, String>> {
    let mut names = HashMap::new();
    for group in budget.items(optimizer.get("param_groups"))? {
        budget.spend(group.entry_count().unwrap_or(0) * size_of::<Value>())?;
        for (number, name) in budget
            .items(group.get("params"))?
            .iter()
            .zip(budget.items(group.get("param_names"))?)
        {
            if let (Some(number), Some(name)) = (number.as_i64(), name.as_str()) {
                names.insert(number, budget.text(name)?);
            }
        }
    }
    Ok(names)
}

/// The optimizer's state dict with names in place of numbers, as `get_state_dict` gives it.
fn by_name(optimizer: &Value, names: &HashMap<i64, String>) -> Value {
    let state = optimizer
        .get("state")
        .and_then(|state| state.entries())
        .unwrap_or_default();
    let named = |key: Value| {
        key.as_i64()
            .and_then(|number| names.get(&number))
            .map_or(key, Value::from)
    };
    let groups = optimizer
        .get("param_groups")
        .and_then(|groups| groups.items())
        .unwrap_or_default();
    let group = |group: Value| match group.get("param_names") {
        Some(names) => group.with_entry("params", names),
        None => group,
    };
    optimizer
        .with_entry(
            "state",
            Value::dict(state.into_iter().map(|(key, value)| (named(key), value))),
        )
        .with_entry("param_groups", Value::list(groups.into_iter().map(group)))
}

/// verl keeps the scheduler in each rank's extra state.
fn scheduler(files: &RankFiles) -> Option<Value> {
    let Scheme::Verl(world_size) = files.scheme else {
        return None;
    };
    let file = files
        .folder
        .join(format!("extra_state_world_size_{world_size}_rank_0.pt"));
    Archive::open(file.open().ok()?)
        .ok()?
        .root()
        .get("lr_scheduler")
}
