//! From a save's files to a checkpoint.

use std::collections::{BTreeMap, HashSet};

use reslice_conventions::mindformers::{
    self as convention, COMMON_FILE, FileName, METADATA_FILE, STATUS_KEY,
};
use reslice_conventions::mindspore::is_gradient;
use reslice_core::{
    Allow, Checkpoint, DType, Entry, Error, Location, Notes, Result, Role, Setting, State, Tensor,
    message,
};
use reslice_discovery::Save;

use super::NAME;
use super::files::Files;
use super::metadata::{Holder, Listed};
use super::shards::{Cut, Shards};
use crate::ReadOptions;
use crate::common::support::read_json;

type Common = serde_json::Map<String, serde_json::Value>;

pub(super) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    check_options(options)?;
    let files = Files::open(&save.path, options.state)?;
    let tensors = Tensors::of(&files, options.state);
    // Without metadata, nothing else shows what an unreadable file held.
    if files.metadata.tensors.is_empty()
        && let Some(fault) = faults(&files).next()
    {
        return Err(fault);
    }
    for (name, role) in &tensors.unsaved {
        if role.is_model() {
            notes.refuse(Allow::Missing, unsaved(name))?;
        }
    }
    let mut unsaved_state = tensors.unsaved.iter().filter(|(_, role)| !role.is_model());
    if let Some((first, _)) = unsaved_state.next() {
        notes.warn(format!(
            "{METADATA_FILE} lists optimizer state that the job did not save: {first} and {} more",
            unsaved_state.count()
        ));
    }

    let common = read_common(&save.path)?.unwrap_or_default();
    if is_unhealthy(&common) {
        notes.warn(unhealthy(&save.path));
    }
    let mut checkpoint = Checkpoint {
        entries: tensors.entries,
        ..Checkpoint::default()
    };
    let extras = &mut checkpoint.extras;
    extras.format = NAME;
    extras.training = convention::read_training(save.step, |key| common.get(key)?.as_f64());
    extras.step = extras.training.progress.step;
    extras.world_size = Some(files.metadata.world_size());
    extras.asset_folders = vec![save.path.clone(), save.path.parent()];
    Ok(checkpoint)
}

fn check_options(options: &ReadOptions) -> Result<()> {
    let setting = if options.stage.is_some() {
        Setting::Stage
    } else if !options.source_files.is_empty() {
        Setting::SourceFiles
    } else if options.per_file {
        Setting::PerFile
    } else {
        return Ok(());
    };
    Err(Error::invalid(message!(
        "{} does not apply to a {NAME} save; choose with {}",
        setting,
        Setting::Include
    )))
}

/// All that keeps the tensors of `state` from being read.
pub(super) fn problems(files: &Files, state: State) -> Vec<Error> {
    let faults: Vec<Error> = faults(files).collect();
    if !faults.is_empty() {
        return faults;
    }
    let tensors = Tensors::of(files, state);
    let weights = tensors.unsaved.iter().filter(|(_, role)| role.is_model());
    let mut problems: Vec<Error> = weights.map(|(name, _)| unsaved(name)).collect();
    problems.extend(tensors.problems);
    problems
}

fn faults(files: &Files) -> impl Iterator<Item = Error> {
    let files = files.by_name.values();
    files.filter_map(|file| file.tensors.as_ref().err().cloned())
}

fn unsaved(name: &str) -> Error {
    Error::incomplete(format!("{METADATA_FILE} lists {name}, but no file has it"))
}

/// Fails unless the save has counters that a job should resume with.
pub(super) fn check_common(save: &Location) -> Result<()> {
    match read_common(save)? {
        None => Err(Error::incomplete(format!("{save} has no {COMMON_FILE}"))),
        Some(common) if is_unhealthy(&common) => Err(Error::incomplete(unhealthy(save))),
        Some(_) => Ok(()),
    }
}

fn read_common(save: &Location) -> Result<Option<Common>> {
    let file = save.join(COMMON_FILE);
    if !file.is_file()? {
        return Ok(None);
    }
    read_json(&file).map(Some)
}

/// `get_healthy_checkpoint_path` passes over such a save (`checkpoint/utils.py`, mindformers 2.1.0).
fn is_unhealthy(common: &Common) -> bool {
    common.get(STATUS_KEY).is_some_and(|status| status == 1)
}

fn unhealthy(save: &Location) -> String {
    format!("the job's health monitor marked {save} as abnormal ({STATUS_KEY} in {COMMON_FILE})")
}

/// The whole tensors of a save: the model's and then the optimizer's, each in the order of their names.
#[derive(Default)]
struct Tensors {
    entries: Vec<Entry>,
    /// Those that the metadata lists and no file has.
    unsaved: Vec<(String, Role)>,
    /// What is wrong with those of `entries` that cannot be read whole.
    problems: Vec<Error>,
}

impl Tensors {
    fn of(files: &Files, state: State) -> Self {
        let holders = holders(files);
        let is_weight = |holders: &[Holder]| !holders.iter().any(is_in_optimizer_file);
        let mut weights = HashSet::new();
        for (name, holders) in &holders {
            if is_weight(holders) {
                weights.insert(*name);
            }
        }
        let mut tensors = Self::default();
        for (name, holders) in &holders {
            let role = if weights.contains(name) && !is_gradient(name) {
                Role::Weight
            } else {
                convention::optimizer_role(name, |of| weights.contains(of))
            };
            if state.wants(&role) {
                tensors.add(files, name, role, holders);
            }
        }
        tensors.entries.sort_by_key(|entry| !entry.role.is_model());
        tensors
    }

    fn add(&mut self, files: &Files, name: &str, role: Role, holders: &[Holder]) {
        let listed = files.metadata.tensors.get(name);
        let mut stored = holders.iter().map(|it| files.tensor(&it.file_name, name));
        let sample = stored.find_map(|tensor| tensor?.ok());
        let (shape, shards) = match (listed, &sample) {
            (Some(listed), _) => {
                let shards = shards_of_listed(files, name, listed, holders);
                (listed.global_shape.clone(), shards)
            }
            (None, Some(sample)) => shards_of_unlisted(files, name, &role, sample, holders),
            (None, None) => return,
        };
        if shards.as_ref().is_ok_and(Shards::is_empty) {
            // The compiled graph has the gradients' sums, and the saved cells do not.
            if !is_gradient(name) {
                self.unsaved.push((name.to_owned(), role));
            }
            return;
        }
        let mut problem = None;
        let tensor = match shards.and_then(|shards| shards.join(name, &mut problem)) {
            Ok(tensor) => tensor,
            Err(why) => {
                problem = Some(why.clone());
                let dtype = sample.map(|sample| sample.dtype());
                let dtype = dtype.or_else(|| listed_dtype(listed?));
                Tensor::refused(dtype.unwrap_or(DType::U8), shape, why)
            }
        };
        self.problems.extend(problem.map(|why| why.in_tensor(name)));
        self.entries.push(Entry::new(name, tensor, role));
    }
}

/// The ranks that saved each tensor. The metadata omits some, such as the optimizer's counters; it omits them only if
/// every rank saved all that it has, and then a file's number is its rank.
fn holders(files: &Files) -> BTreeMap<&str, Vec<Holder>> {
    let listed = &files.metadata.tensors;
    let mut holders: BTreeMap<&str, Vec<Holder>> = BTreeMap::new();
    for (name, listed) in listed {
        holders.insert(name, listed.holders.clone());
    }
    for (file_name, file) in &files.by_name {
        let names = file.tensors.iter().flat_map(|tensors| tensors.keys());
        for name in names.filter(|name| !listed.contains_key(*name)) {
            let known = holders.entry(name).or_default();
            // The optimizer's cell owns the weights too.
            if file.name.is_optimizer && known.first().is_some_and(|it| !is_in_optimizer_file(it)) {
                continue;
            }
            known.push(Holder {
                file_name: file_name.clone(),
                storage_rank: file.name.index,
                shard: 0,
            });
        }
    }
    holders
}

fn shards_of_listed(
    files: &Files,
    name: &str,
    listed: &Listed,
    holders: &[Holder],
) -> Result<Shards> {
    let cut = Cut::new(&listed.global_shape, listed.layout.as_ref())?;
    Ok(Shards::find(files, name, cut, holders))
}

/// Such a tensor is whole, unless it is state that has the shape of its weight's shards. That is cut like the weight
/// (`complete_optimizer_sharded_tensor` in `checkpoint/sharded_tensor.py`, mindformers 2.1.0).
fn shards_of_unlisted(
    files: &Files,
    name: &str,
    role: &Role,
    sample: &Tensor,
    holders: &[Holder],
) -> (Vec<u64>, Result<Shards>) {
    let shape = sample.shape().to_vec();
    let weight = match role {
        Role::State { of, .. } => files.metadata.tensors.get(of),
        _ => None,
    };
    if let Some(weight) = weight
        && weight.global_shape != shape
        && let Ok(cut) = Cut::new(&weight.global_shape, weight.layout.as_ref())
        && cut.shard_count() > 1
        && sample.element_count() > 0
    {
        if cut.shard_shape() == shape {
            let holders = on_ranks_of(weight, holders);
            let shards = Shards::find(files, name, cut, &holders);
            return (weight.global_shape.clone(), Ok(shards));
        }
        if sample.element_count() > 1 {
            let why = format!("its weight is cut, and {METADATA_FILE} does not say how it is");
            return (shape, Err(Error::unknown_cut(why)));
        }
    }
    let shards = Cut::new(&shape, None).map(|cut| Shards::find(files, name, cut, holders));
    (shape, shards)
}

/// Those of `holders` that have a shard of `weight`, each with that shard's number.
fn on_ranks_of(weight: &Listed, holders: &[Holder]) -> Vec<Holder> {
    let like_weight = |holder: &Holder| {
        let found = weight
            .holders
            .binary_search_by_key(&holder.storage_rank, |it| it.storage_rank);
        let shard = weight.holders[found.ok()?].shard;
        Some(Holder {
            shard,
            ..holder.clone()
        })
    };
    holders.iter().filter_map(like_weight).collect()
}

fn is_in_optimizer_file(holder: &Holder) -> bool {
    FileName::parse(&holder.file_name).is_some_and(|name| name.is_optimizer)
}

/// For a tensor whose files are all lost, so that it can still be listed.
fn listed_dtype(listed: &Listed) -> Option<DType> {
    reslice_mindspore_ckpt::dtype_named(&listed.properties.dtype)
}
