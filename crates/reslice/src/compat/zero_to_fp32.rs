//! Replacements for the two scripts that turn a ZeRO save into fp32 weights. Like them, these overwrite their output.

use reslice_core::{Error, Location, Result, State};
use reslice_frameworks::{check_rival_weights, is_checkpoint_file};

use crate::commit::Target;
use crate::output::{self, OutputPlan};
use crate::request::WriteRequest;
use crate::{Options, Report};

/// The one family whose weights are read from the optimizer's fp32 masters, which is what the scripts promise.
const FAMILY: &str = "zero";

/// Lightning's converter: a `.ckpt` with fp32 weights, by default `converted.ckpt` in the checkpoint's folder.
///
/// `source` is that folder or its `checkpoint` subfolder.
pub fn zero_to_lightning(
    source: &Location,
    target: Option<&Location>,
    options: &Options,
) -> Result<Report> {
    let request = WriteRequest::zero_to_fp32(options, "lightning")?;
    request
        .runtime
        .run(&[source, target.unwrap_or(source)], |context| {
            let planned = describe(&request, source)?;
            let target = match target {
                Some(target) => Some(target.clone()),
                None => planned.default_target()?,
            };
            let target =
                target.ok_or_else(|| Error::invalid(format!("say where to write {source}")))?;
            Target::new(&target, context, &request).write(planned)
        })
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
    let mut request = WriteRequest::zero_to_fp32(options, "hf")?;
    request.write_options.weights_only = true;
    request.write_options.bin_shards = !safe_serialization;
    let extension = if safe_serialization {
        ".safetensors"
    } else {
        ".bin"
    };
    request.runtime.run(&[source, target], |context| {
        let planned = describe(&request, source)?;
        replace_weights(Target::new(target, context, &request), planned, extension)
    })
}

fn describe(request: &WriteRequest, source: &Location) -> Result<OutputPlan> {
    let save = request.source.choose(source, State::Model)?.save;
    if save.family != FAMILY {
        return Err(Error::invalid(format!(
            "{} is a {} checkpoint, not DeepSpeed's; use convert",
            save.path, save.family
        )));
    }
    output::describe_save(request, save, None)
}

/// Writes `planned` in place of the weights with this `extension`.
fn replace_weights(target: Target, mut planned: OutputPlan, extension: &str) -> Result<Report> {
    let folder = target.location;
    let found = if folder.is_folder()? {
        folder.list()?
    } else {
        Vec::new()
    };
    let (earlier, others): (Vec<_>, Vec<_>) = found
        .iter()
        .map(|entry| entry.name.as_str())
        .partition(|name| is_export(name) && name.contains(extension));
    if others.is_empty() {
        return target.write(planned);
    }
    // The script is often told to write into a run's folder, which must then keep all that it has.
    let files = std::mem::take(&mut planned.output.files);
    check_rival_weights(&files, folder, |name| earlier.contains(&name))?;
    let plan = target.context.plan(files)?;
    let report = target.add_files(&planned, &plan)?;
    // An earlier index, or a single file, would be loaded in place of the new weights.
    for name in earlier {
        if report.files.iter().all(|file| file.path != name) {
            folder.join(name).remove_file()?;
        }
    }
    Ok(report)
}

/// Whether `name` is a model's weights, a shard of them or their index.
fn is_export(name: &str) -> bool {
    let stem = name.trim_start_matches("pytorch_");
    is_checkpoint_file(name) && (stem.starts_with("model.") || stem.starts_with("model-"))
}
