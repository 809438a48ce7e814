//! Each file of a folder, or of its rank folders, is converted on its own and keeps its stem.

use regex::Regex;
use reslice_core::{Error, Location, Output, OutputFile, Result, Setting, State, message};
use reslice_discovery::{Folder, Save};
use reslice_frameworks::{frameworks, writers};
use reslice_plan::in_parallel;

use super::format::split_extension;
use super::{Format, OutputPlan, Verb, describe_checkpoint};
use crate::request::WriteRequest;

/// The outputs as one, and the folder that holds the inputs. `pattern` is found in the name of each input.
pub(super) fn describe(
    request: &WriteRequest,
    source: &Location,
    pattern: &Regex,
) -> Result<(OutputPlan, Location)> {
    let format = match request.format {
        Some(format) => format,
        None => Format::named("safetensors", Verb::Convert)?,
    };
    let writer = format.writer;
    let Some(extension) = writer.extensions.first() else {
        return Err(Error::invalid(message!(
            "{} needs a format that is one file, and {} is a folder",
            Setting::PerFile,
            writer.name
        )));
    };
    let (folder, paths) = inputs(source, pattern, writer.extensions)?;
    let results = in_parallel(&paths, |path| {
        describe_file(request, &folder.join(path), format)
    });
    let mut all = OutputPlan::new(Output::default(), writer, 0);
    for (path, planned) in paths.iter().zip(results) {
        let planned = planned?;
        let (stem, _) = split_extension(path);
        for file in planned.output.files {
            all.output.files.push(OutputFile::new(
                format!("{stem}.{extension}"),
                file.segments,
            ));
        }
        all.tensors += planned.tensors;
        all.saves.extend(planned.saves);
    }
    Ok((all, folder))
}

fn describe_file(request: &WriteRequest, file: &Location, format: Format) -> Result<OutputPlan> {
    let save = save_of_one_file(file)?;
    let checkpoint = request.source.read(&save, State::All)?;
    describe_checkpoint(request, checkpoint, format, Some(save)).map_err(|error| error.within(file))
}

/// The save that is `file` alone, and not the set of ranks that it may belong to.
pub(crate) fn save_of_one_file(file: &Location) -> Result<Save> {
    for framework in frameworks() {
        if let Some(save) = framework.find_by_file(file)?
            && save.files.len() <= 1
            && save.path.path() == file.path()
        {
            return Ok(save);
        }
    }
    Err(Error::damaged(
        file,
        "it is not a checkpoint in a known format",
    ))
}

/// The folder, and the paths in it of the files to convert.
fn inputs(
    source: &Location,
    pattern: &Regex,
    output_extensions: &[&str],
) -> Result<(Location, Vec<String>)> {
    let (folder, mut paths) = if source.is_file()? {
        (source.parent(), vec![source.name()])
    } else {
        (source.clone(), weight_files(source)?)
    };
    paths.retain(|path| pattern.is_match(path.rsplit('/').next().unwrap_or(path)));
    // Files that have the output's extension are an earlier run's results, unless there are no others.
    let is_result = |path: &String| output_extensions.contains(&split_extension(path).1);
    if !paths.iter().all(is_result) {
        paths.retain(|path| !is_result(path));
    }
    if paths.is_empty() {
        let mut fault = format!("{source} holds no checkpoint file");
        if !pattern.as_str().is_empty() {
            fault += &format!(" that matches {pattern}");
        }
        return Err(Error::invalid(fault));
    }
    Ok((folder, paths))
}

/// Those in folders whose names start with `rank`, or else those at the top.
fn weight_files(source: &Location) -> Result<Vec<String>> {
    let top = Folder::list(source)?;
    let mut paths = Vec::new();
    for rank in top.folders().filter(|name| name.starts_with("rank")) {
        let folder = Folder::list(&source.join(rank))?;
        paths.extend(folder.files().map(|name| format!("{rank}/{name}")));
    }
    if paths.is_empty() {
        paths.extend(top.files().map(String::from));
    }
    paths.retain(|path| {
        writers().any(|writer| writer.extensions.contains(&split_extension(path).1))
    });
    Ok(paths)
}
