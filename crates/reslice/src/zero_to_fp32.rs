//! Stand-ins for the two scripts that turn a ZeRO save into fp32 weights. Like them, these overwrite their output.

use reslice_core::{DType, Error, Location, Result, State};
use reslice_discovery::Save;
use reslice_frameworks::{WriteOptions, check_rival_weights, is_checkpoint_file};

use crate::describe::{Described, Format, Verb};
use crate::job::Job;
use crate::{Options, Report};

/// Lightning's converter: a `.ckpt` with fp32 weights, by default `converted.ckpt` in the checkpoint's folder.
///
/// `source` is that folder or its `checkpoint` subfolder.
pub fn zero_to_lightning(
    source: &Location,
    target: Option<&Location>,
    options: &Options,
) -> Result<Report> {
    Job::run(
        &overwriting(options),
        &[source, target.unwrap_or(source)],
        |job| {
            let described = describe(job, source, "lightning", |_| {})?;
            let target = target
                .cloned()
                .or(described.saves.first().map(default_target));
            job.deliver(described, &target.unwrap_or_else(|| source.clone()))
        },
    )
}

/// DeepSpeed's `zero_to_fp32.py`: `pytorch_model*.bin` or else `model*.safetensors` in the folder `target`.
///
/// It replaces earlier weights of that kind, and nothing else that the folder holds.
pub fn zero_to_fp32(
    source: &Location,
    target: &Location,
    safe_serialization: bool,
    options: &Options,
) -> Result<Report> {
    Job::run(&overwriting(options), &[source, target], |job| {
        let mut described = describe(job, source, "hf", |write| {
            (write.weights_only, write.bin_shards) = (true, !safe_serialization)
        })?;
        let extension = if safe_serialization {
            ".safetensors"
        } else {
            ".bin"
        };
        let found = if target.is_folder()? {
            target.list()?
        } else {
            Vec::new()
        };
        let (earlier, others): (Vec<_>, Vec<_>) = found
            .iter()
            .map(|entry| entry.name.as_str())
            .partition(|name| is_export(name) && name.contains(extension));
        if others.is_empty() {
            return job.deliver(described, target);
        }
        // The script is often told to write into a run's folder, which must then keep all that it has.
        check_rival_weights(&described.output.files, target, |name| {
            earlier.contains(&name)
        })?;
        let plan = job.plan(std::mem::take(&mut described.output.files))?;
        let report = job.add_beside_source(&described, &plan, target)?;
        // An earlier index, or a single file, would be loaded in place of the new weights.
        for name in earlier
            .into_iter()
            .filter(|name| report.files.iter().all(|file| file.path != *name))
        {
            target.join(name).remove_file()?;
        }
        Ok(report)
    })
}

/// Whether `name` is a model's weights, a shard of them or their index.
fn is_export(name: &str) -> bool {
    let stem = name.trim_start_matches("pytorch_");
    is_checkpoint_file(name) && (stem.starts_with("model.") || stem.starts_with("model-"))
}

pub(crate) fn default_target(save: &Save) -> Location {
    let is_tag_folder = save.root.path() == save.path.path() && save.tag == "checkpoint";
    if is_tag_folder {
        save.root.parent()
    } else {
        save.root.clone()
    }
    .join("converted.ckpt")
}

fn overwriting(options: &Options) -> Options {
    Options {
        force: true,
        only_tracked: true,
        dtype: Some(DType::F32),
        state: Some(State::Model),
        ..options.clone()
    }
}

fn describe(
    job: &Job,
    source: &Location,
    format: &str,
    adjust: impl FnOnce(&mut WriteOptions),
) -> Result<Described> {
    let save = job.finder().for_reading(source, State::Model)?.save;
    if save.family != "zero" {
        return Err(Error::invalid(format!(
            "{} is a {} checkpoint, not DeepSpeed's; use convert",
            save.path, save.family
        )));
    }
    let (checkpoint, mut write) = (
        job.read(&save, job.wanted(State::Model))?,
        job.write_options()?,
    );
    adjust(&mut write);
    let described = job.describe_checkpoint(
        checkpoint,
        Format::named(format, Verb::Convert)?,
        &save.path,
        &write,
    )?;
    Ok(Described {
        saves: vec![save],
        ..described
    })
}
