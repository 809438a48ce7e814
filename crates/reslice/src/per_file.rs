//! `--per-file`: each file of a folder, or of its rank folders, is converted on its own and keeps its stem.

use regex::Regex;
use reslice_core::{Error, Location, Output, OutputFile, Result, State};
use reslice_discovery::Folder;
use reslice_frameworks::{frameworks, writers};
use reslice_plan::in_parallel;

use crate::describe::{Described, Format, Verb};
use crate::job::Job;

impl Job<'_> {
    /// The outputs as one, and the folder that they go to.
    pub(crate) fn describe_each_file(
        &self,
        source: &Location,
        target: Option<&Location>,
    ) -> Result<(Described, Location)> {
        self.check_per_file_options(source)?;
        let name = self.options.to.as_deref().unwrap_or("safetensors");
        let (format, options) = (Format::named(name, Verb::Convert)?, self.write_options()?);
        let own = format.writer.extensions;
        if own.is_empty() {
            return Err(Error::invalid(format!(
                "--per-file needs a format that is one file, and {name} is a folder"
            )));
        }
        let (folder, inputs) = self.inputs(source, own)?;
        let describe = |path: &String| {
            let file = folder.join(path);
            let mut claims =
                frameworks().filter_map(|framework| framework.find_by_file(&file).transpose());
            let alone = claims.find(|save| {
                save.as_ref().map_or(true, |save| {
                    save.files.len() <= 1 && save.path.path() == file.path()
                })
            });
            let save = alone.unwrap_or_else(|| {
                Err(Error::damaged(
                    &file,
                    "it is no checkpoint in a known format",
                ))
            })?;
            let checkpoint = self.read(&save, self.wanted(State::All))?;
            let described = self
                .describe_checkpoint(checkpoint, format, &file, &options)
                .map_err(|error| error.within(&file))?;
            Ok::<_, Error>((save, described))
        };
        let mut all = Described {
            output: Output::default(),
            format: format.writer.name,
            saves: Vec::new(),
            step: None,
            tensors: 0,
        };
        for (path, result) in inputs.iter().zip(in_parallel(&inputs, describe)) {
            let (save, described) = result?;
            let path = format!("{}.{}", split_extension(path).0, own[0]);
            all.output.files.extend(
                described
                    .output
                    .files
                    .into_iter()
                    .map(|file| OutputFile::new(&path, file.segments)),
            );
            all.tensors += described.tensors;
            all.saves.push(save);
        }
        Ok((all, target.cloned().unwrap_or(folder)))
    }

    /// The folder, and the paths in it of the files to convert.
    fn inputs(
        &self,
        source: &Location,
        own_extensions: &[&str],
    ) -> Result<(Location, Vec<String>)> {
        let pattern = self.options.matching.as_deref().unwrap_or_default();
        let matching = Regex::new(pattern)
            .map_err(|cause| Error::invalid(format!("--match {pattern}: {cause}")))?;
        let (folder, mut paths) = if source.is_file()? {
            (source.parent(), vec![source.name()])
        } else {
            (source.clone(), weight_files(source)?)
        };
        paths.retain(|path| matching.is_match(path.rsplit('/').next().unwrap_or(path)));
        // Files that have the output's extension are an earlier run's results, unless there are no others.
        let is_result = |path: &String| own_extensions.contains(&split_extension(path).1);
        if !paths.iter().all(is_result) {
            paths.retain(|path| !is_result(path));
        }
        if paths.is_empty() {
            let matching = if pattern.is_empty() {
                String::new()
            } else {
                format!(" that matches {pattern}")
            };
            return Err(Error::invalid(format!(
                "{source} holds no checkpoint file{matching}"
            )));
        }
        Ok((folder, paths))
    }
}

/// Those in folders whose names start with `rank`, or else those at the top.
fn weight_files(source: &Location) -> Result<Vec<String>> {
    let (top, mut paths) = (Folder::list(source)?, Vec::new());
    for rank in top.folders().filter(|name| name.starts_with("rank")) {
        paths.extend(
            Folder::list(&source.join(rank))?
                .files()
                .map(|name| format!("{rank}/{name}")),
        );
    }
    if paths.is_empty() {
        paths.extend(top.files().map(String::from));
    }
    paths.retain(|path| {
        writers().any(|writer| writer.extensions.contains(&split_extension(path).1))
    });
    Ok(paths)
}

fn split_extension(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or((path, ""))
}
