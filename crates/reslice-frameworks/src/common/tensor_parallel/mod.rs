//! What the families with one file for each tensor- and pipeline-parallel rank have in common.

pub(crate) mod config;
mod cutting;
mod held;
mod joining;
mod loaded;
mod optimizer;

use reslice_core::{Entry, Error, Location, Result, Role, Value};
use reslice_torch_zip::{Archive, named_tensors};

use crate::{Audit, Describe, ReadOptions, Writer};
pub(crate) use cutting::{
    Grid, Param, cannot_carry, check_state_has_a_place, model_of_rank, params, unknown_cut,
};
pub(crate) use held::of_rank;
pub(crate) use joining::{join_ranks, join_stages, sort_by_layer};
pub(crate) use loaded::{Loaded, load_groups, settle_optimizers};
pub(crate) use optimizer::Optimizer;

/// The most ranks in one save.
pub(crate) const RANK_LIMIT: u64 = 1 << 16;
/// How many absent files of one save are named.
pub(crate) const ABSENT_NAMED: usize = 16;

/// The writer of a family, whose `convert` gives the files of one rank.
pub(crate) const fn writer(name: &'static str, convert: Describe, reshard: Describe) -> Writer {
    Writer {
        convert: Some(convert),
        reshard: Some(reshard),
        ..Writer::named(name)
    }
}

/// The object in one rank's file.
pub(crate) fn open(file: &Location) -> Result<Value> {
    Ok(Archive::open(file.open()?)?.root())
}

/// The mapping under `key`, which the file must have.
pub(crate) fn mapping(root: &Value, key: &str, file: &Location) -> Result<Value> {
    root.get(key).filter(Value::is_mapping).ok_or_else(|| {
        let keys = root.entries().unwrap_or_default();
        let keys: Vec<_> = keys
            .iter()
            .filter_map(|(key, _)| key.as_str())
            .take(20)
            .collect();
        Error::damaged(
            file,
            format!("it has no `{key}` with a state dict; its keys are {keys:?}"),
        )
    })
}

/// The tensors of a state dict, with `prefix` before their names.
pub(crate) fn weights(state_dict: &Value, prefix: &str) -> Result<Vec<Entry>> {
    let entry = |named: reslice_torch_zip::NamedTensor| {
        Entry::new(
            format!("{prefix}{}", named.name()),
            named.tensor,
            Role::Weight,
        )
    };
    Ok(named_tensors(state_dict)?.into_iter().map(entry).collect())
}

/// The top-level entries of a rank's file that are not in `except`.
pub(crate) fn other_entries(root: &Value, except: impl Fn(&str) -> bool) -> Vec<(String, Value)> {
    let entries = root.entries().unwrap_or_default().into_iter();
    entries
        .filter_map(|(key, value)| {
            Some((key.as_str().filter(|key| !except(key))?.to_owned(), value))
        })
        .collect()
}

pub(crate) fn audit(files: &[Location]) -> Audit {
    Audit::of_files(files, |file| Ok(Archive::open(file.open()?)?.checksums()))
}

/// Fails with the first of `problems`, if there is one.
pub(crate) fn first_problem(problems: Vec<Error>) -> Result<()> {
    problems.into_iter().next().map_or(Ok(()), Err)
}

/// Refuses read options that a save of `stages` stages cannot follow.
pub(crate) fn check_read_options(options: &ReadOptions, stages: u32) -> Result<()> {
    if !options.source_files.is_empty() {
        return Err(Error::invalid(
            "--source-file does not apply to tensor-parallel saves",
        ));
    }
    match options.stage {
        Some(stage) if stage >= stages => Err(Error::invalid(format!(
            "--stage is {stage}, counting from 0, but the save has {stages} stages"
        ))),
        _ => Ok(()),
    }
}
