//! Describing a ZeRO save and a Universal checkpoint.
//!
//! Both start from a [`Source`]. `neutral` makes one of any checkpoint whose optimizer names its parameters, and `recut`
//! of a DeepSpeed save whose ranks hold different parameters. DeepSpeed loads ZeRO's files by position, never by name,
//! so the groups keep their order, and so do the parameters within them.

mod batch;
mod flats;
mod foreign;
mod groups;
pub(super) mod like;
mod model;
mod neutral;
mod optimizer;
mod recut;
mod side_files;
mod source;
mod target;
mod universal;

use reslice_core::{Checkpoint, Error, Notes, Output, OutputFile, Rank, Result, Setting, message};

use super::ZERO;
use super::files::Name;
use super::find::{LATEST, UNIVERSAL_SUFFIX};
use super::job::Job;
use crate::WriteOptions;
use crate::common::support::carry;
use optimizer::NewOptimizer;
use source::{Shard, Source};
use target::Target;
pub(super) use universal::describe as universal;

pub(super) fn zero(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    check_request(checkpoint, options, ZERO)?;
    let mut source = match Job::from_remainder(&checkpoint.extras.training.remainder) {
        Some(job) if !job.is_plain => recut::source(checkpoint, job, options)?,
        saved => neutral::source(checkpoint, saved, ZERO, options, notes)?,
    };
    let target = Target::new(&source, options)?;
    if target.stage == 3 && !source.job.is_deepspeed() {
        foreign::sort_out_buffers(&mut source, notes);
    }
    let job = &source.job;
    let tag = match job.tag.strip_suffix(UNIVERSAL_SUFFIX) {
        Some(tag) if job.is_universal && !tag.is_empty() => tag,
        _ => &job.tag,
    };

    let mut files = Vec::new();
    for (mp, shard) in (0..).zip(&source.shards) {
        files.extend(shard_files(&source, &target, mp, shard)?);
    }
    for file in &source.whole_files {
        files.push(carry(file)?);
    }
    for file in &mut files {
        file.path = format!("{tag}/{}", file.path);
    }
    let ranks = Some(target.grid.world_size());
    files.extend(side_files::carried(checkpoint, job, tag, ranks, notes)?);
    files.push(OutputFile::literal(LATEST, tag).marker());
    batch::explain(checkpoint, &source, &target, notes);
    Ok(Output { files })
}

fn shard_files(
    source: &Source,
    target: &Target,
    mp: Rank,
    shard: &Shard,
) -> Result<Vec<OutputFile>> {
    let Some(groups) = &shard.groups else {
        return model::files(source, target, mp, None);
    };
    let optimizer = NewOptimizer::new(source, target, &shard.optimizer, groups)?;
    let mut files = model::files(source, target, mp, Some(optimizer.param_shapes()))?;
    for dp in 0..target.grid.dp {
        let bf16 = source.job.has_bf16_prefix;
        let name = Name::Optimizer { bf16, mp, dp };
        let file = OutputFile::new(name.text(), optimizer.file(dp)?);
        files.push(file.of_rank(target.grid.rank(mp, dp)));
    }
    Ok(files)
}

/// Fails on another format's options, and on a checkpoint without weights.
fn check_request(checkpoint: &Checkpoint, options: &WriteOptions, format: &str) -> Result<()> {
    let why = message!(
        "the format {format}: of a DeepSpeed save, only the number of data-parallel ranks ({}) and the stage ({}) can \
         change",
        Setting::WorldSize,
        Setting::ZeroStage
    );
    options.refuse(
        &[Setting::Tp, Setting::Pp, Setting::ToStrategy, Setting::Name],
        why,
    )?;
    if !checkpoint.entries.iter().any(|entry| entry.role.is_model()) {
        return Err(without_optimizer(format));
    }
    Ok(())
}

fn without_optimizer(format: &str) -> Error {
    Error::invalid(message!(
        "a job resumes from weights and optimizer state, so {format} needs a source that has both, and {}",
        Setting::State.to("all")
    ))
}
