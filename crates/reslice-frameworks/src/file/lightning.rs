//! Lightning's `.ckpt` files: a folder of them as a run, and the writer `lightning`.

use std::cmp::Reverse;
use std::collections::HashSet;

use reslice_core::{Checkpoint, Error, Key, Notes, Output, Result, Value};
use reslice_discovery::{Folder, Found, Save, StepName};
use reslice_torch_zip::tensor_value;

use crate::common::contents::Contents;
use crate::common::support::in_parallel;
use crate::zero::ENGINE_KEYS;
use crate::{WriteOptions, Writer};

pub(super) const WRITER: Writer = Writer {
    convert: Some(describe),
    extensions: &["ckpt"],
    ..Writer::named("lightning")
};

pub(crate) const VERSION_KEY: &str = "pytorch-lightning_version";
/// `load_from_checkpoint` demands a version, and rewrites the entries of files older than this.
const DEFAULT_VERSION: &str = "2.0.0";

/// What this writer makes anew, or has no use for. DeepSpeed's engine adds more.
const LEFT_OUT: [&str; 3] = ["frozen_param_fragments", "param_groups", "state_dict"];

/// The files that `ModelCheckpoint` names: `epoch=1-step=4.ckpt`, perhaps with metrics or `-v1`, and `last.ckpt`.
pub(super) fn find(family: &'static str, folder: &Folder) -> Option<Found> {
    let is_save = |name: &str| name.ends_with(".ckpt") && StepName::parse(name).is_some();
    let files = folder
        .entries
        .iter()
        .filter(|entry| !entry.stat.is_folder && !entry.name.starts_with('.'));
    let files: Vec<_> = files.filter(|entry| is_save(&entry.name)).collect();
    let mut saves = in_parallel(&files, |entry| {
        let file = folder.location.join(&entry.name);
        let step = StepName::parse(&entry.name)
            .and_then(StepName::step)
            .or_else(|| Contents::open(&file).ok()?.step());
        let mut save = Save::new(family, &folder.location, file).at_step(step);
        save.modified = entry.stat.modified;
        save
    });
    // A file whose step cannot be read may be the newest, cut short: it goes first, so that it is named if passed over.
    saves.sort_by_key(|save| Reverse((save.step.unwrap_or(u64::MAX), save.modified)));
    (!saves.is_empty()).then_some(Found {
        saves,
        tracker: None,
    })
}

fn describe(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    checkpoint.check_names()?;
    let extras = &checkpoint.extras;
    let is_lightnings = extras.entry(VERSION_KEY).is_some();
    let mut root = extras.entries.clone();
    // Another framework's objects mean nothing to Lightning, and would stop `weights_only=True`.
    let is_left_out = |key: &str| LEFT_OUT.contains(&key) || ENGINE_KEYS.contains(&key);
    root.retain(|(key, value)| !is_left_out(key) && (is_lightnings || is_plain_data(value)));
    root.retain(|(key, _)| !is_excluded(key, checkpoint, options));
    let state_dict = state_dict(checkpoint, &root, options, notes)?;
    if !is_lightnings {
        root.push((VERSION_KEY.into(), DEFAULT_VERSION.into()));
    }
    if let (None, Some(step)) = (extras.entry("global_step"), extras.step) {
        root.push(("global_step".into(), step.into()));
    }
    root.push(("state_dict".into(), state_dict));
    Ok(Output::single(reslice_torch_zip::describe(&Value::dict(
        root,
    ))?))
}

/// Whether the user left out every tensor under the top-level `key`, which then must not come back with the extras.
fn is_excluded(key: &str, checkpoint: &Checkpoint, options: &WriteOptions) -> bool {
    let is_under = |name: &str| name.split('.').next() == Some(key);
    let has_lost_some = options.changes.left_out.iter().any(|name| is_under(name));
    has_lost_some && !checkpoint.entries.iter().any(|entry| is_under(&entry.name))
}

fn state_dict(
    checkpoint: &Checkpoint,
    kept: &[(String, Value)],
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Value> {
    let kept: HashSet<&str> = kept.iter().map(|(key, _)| key.as_str()).collect();
    let mut weights = Vec::new();
    for entry in &checkpoint.entries {
        if entry.role.is_model() {
            // `--state all` keeps whole paths, and Lightning 1 wrapped the module for DeepSpeed.
            let name = entry
                .name
                .strip_prefix("state_dict.")
                .unwrap_or(&entry.name);
            weights.push((
                name.strip_prefix("_forward_module.").unwrap_or(name),
                tensor_value(entry.tensor.clone()),
            ));
        } else if let Some([Key::Name(top), ..]) = entry.path.as_deref()
            && kept.contains(top.as_str())
        {
            // An optimizer counts its parameters, so it survives new names, but no other parameters or shapes.
            let changed = options
                .changes
                .left_out
                .iter()
                .chain(&options.changes.reshaped)
                .next();
            let edited = changed
                .map(String::as_str)
                .or(options.vocab_size.map(|_| "the vocabulary"));
            if let Some(edited) = edited.filter(|_| entry.role.is_optimizer()) {
                return Err(Error::unsupported(format!(
                    "{top} can only be carried over whole, and would not fit once {edited} is edited; use --state model"
                )));
            }
            if options.has_edits && !entry.role.is_optimizer() {
                notes.warn(format!(
                    "{top} is carried over whole, and edits do not apply to its tensors"
                ));
            }
        } else {
            let advice = "use --state model, or --to torch";
            return Err(Error::unsupported(format!(
                "a Lightning file has no place for {}; {advice}",
                entry.name
            )));
        }
    }
    let mut names = HashSet::new();
    match weights.iter().find(|(name, _)| !names.insert(*name)) {
        Some((name, _)) => Err(Error::invalid(format!("two tensors would be named {name}"))),
        None => Ok(Value::ordered_dict(weights)),
    }
}

fn is_plain_data(value: &Value) -> bool {
    // Entries may share one large part, so each is looked into only so far.
    const MAX_NODES: usize = 10_000;
    let is_plain =
        |node: &Value| matches!(node.global(), None | Some(("collections", "OrderedDict")));
    value
        .reachable()
        .enumerate()
        .all(|(index, node)| index < MAX_NODES && is_plain(&node))
}
