//! Describing a ZeRO save for other ranks or another stage, and a Universal checkpoint.
//!
//! DeepSpeed loads ZeRO's files by position, never by name. So the groups and their order are the source's, and only
//! a checkpoint that was read from a DeepSpeed save can be written.

mod batch;
mod flats;
mod model;
mod optimizer;
mod side_files;
mod source;
mod target;
mod universal;

use reslice_core::{Checkpoint, Notes, Output, OutputFile, Result, Setting, SideFile, message};

use super::files::Name;
use super::find::{LATEST, UNIVERSAL_SUFFIX};
use super::{ZERO, opened::Shard};
use crate::WriteOptions;
use crate::common::support::carry;
use optimizer::NewOptimizer;
use source::Source;
use target::Target;
pub(super) use universal::describe as universal;

pub(super) fn zero(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    refuse_foreign_options(options, ZERO)?;
    let source = Source::of(checkpoint, ZERO)?;
    let run = &source.native.run;
    let target = Target::new(&source, options)?;
    source.refuse_edits_of_parallel_saves()?;
    let own = source.native.tag.as_str();
    let tag = own
        .strip_suffix(UNIVERSAL_SUFFIX)
        .filter(|tag| run.files.is_universal() && !tag.is_empty())
        .unwrap_or(own);

    let mut files = Vec::new();
    for (mp, shard) in (0..).zip(&run.shards) {
        files.extend(shard_files(&source, &target, mp, shard)?);
    }
    // Layers and experts lie whole in files of their own, whatever the number of ranks.
    for name in run.files.names().filter(|name| !name.marks_a_tag()) {
        let location = run.files.need(name, String::new)?;
        files.push(carry(&SideFile {
            path: location.name(),
            location,
        })?);
    }
    for file in &mut files {
        file.path = format!("{tag}/{}", file.path);
    }
    let ranks = (run.grid.world_size(), target.grid.world_size());
    files.extend(side_files::carried(
        checkpoint,
        [own, tag],
        Some(ranks),
        notes,
    )?);
    files.push(OutputFile::literal(LATEST, tag).marker());
    batch::explain(checkpoint, run, &target, notes);
    Ok(Output { files })
}

fn shard_files(
    source: &Source,
    target: &Target,
    mp: u32,
    shard: &Shard,
) -> Result<Vec<OutputFile>> {
    let optimizer = shard
        .optimizer
        .as_ref()
        .map(|old| NewOptimizer::new(source, target, mp, old))
        .transpose()?;
    let mut files = model::files(
        source,
        target,
        mp,
        optimizer.as_ref().map(NewOptimizer::param_shapes),
    )?;
    for (optimizer, dp) in optimizer
        .iter()
        .flat_map(|optimizer| (0..target.grid.dp).map(move |dp| (optimizer, dp)))
    {
        let name = Name::Optimizer {
            bf16: target.has_bf16_prefix,
            mp,
            dp,
        };
        files.push(
            OutputFile::new(name.text(), optimizer.file(dp)?).of_rank(target.grid.rank(mp, dp)),
        );
    }
    Ok(files)
}

fn refuse_foreign_options(options: &WriteOptions, format: &str) -> Result<()> {
    options.refuse(&[Setting::Tp, Setting::Pp, Setting::ToStrategy, Setting::Name],
 message!("the format {format}: of a DeepSpeed save, only the number of data-parallel ranks ({}) and the stage ({}) can change", Setting::WorldSize, Setting::ZeroStage))
}
