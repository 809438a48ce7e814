//! Which files at a target `watch` has put there itself, and so may replace without `--force`.

use std::collections::HashMap;

use reslice_core::{Error, Location, OutputFile, Result};
use reslice_discovery::Save;
use reslice_frameworks::is_checkpoint_file;

use crate::describe::Verb;
use crate::existing::{Existing, Found, Stamps, stamps_of};
use crate::job::Job;
use crate::origin::{Digest, shaping_options};
use crate::records::Export;
use crate::{Options, Report};

/// What one `watch` knows of its exports.
pub(crate) struct Exports {
    /// The same for a later `watch` of this run with these options.
    id: String,
    /// Whether all saves go to one target.
    is_fixed: bool,
    /// That target, or else the folder that holds the target of each step.
    home: Location,
    /// The files that this process wrote or found finished, by target.
    own: HashMap<String, Stamps>,
    /// The files of the fixed target, when they last matched no save of the run.
    unmatched: Option<Stamps>,
}

/// Looks for a save of the run whose export the target holds, and gives that export's files.
pub(crate) type Search<'a> = &'a (dyn Fn() -> Result<Option<Stamps>> + Sync);

impl Exports {
    pub(crate) fn new(root: &Location, home: Location, is_fixed: bool, options: &Options) -> Self {
        let mut id = Digest::default();
        id.add(root.canonical().to_string());
        id.add(shaping_options(&Options {
            allow: Vec::new(),
            ..options.clone()
        }));
        Self {
            id: id.finish(),
            is_fixed,
            home,
            own: HashMap::new(),
            unmatched: None,
        }
    }

    /// Converts `save`, unless `target` holds its export already. Only `force` replaces files that are no export of this run.
    pub(crate) fn export(
        &mut self,
        job: &Job,
        save: Save,
        step: Option<u64>,
        target: &Location,
        force: bool,
        search: Search,
    ) -> Result<Option<Report>> {
        let export = Export {
            watch: self.id.clone(),
            position: save.position.or(step.map(|step| (0, step))),
        };
        let described = job.describe_save(save, Some(target), Verb::Convert)?;
        let files = described.output.files.clone();
        let mut existing = Existing::within(&self.home, target, job, &described.saves)?;
        if existing.any_missing(&files)?.is_none() {
            let stamps = existing.proven().clone();
            self.remember(job, target, &mut existing, export, stamps);
            return Ok(None);
        }
        let displaced = displaced_files(target, &files)?;
        let objection =
            self.objection(target, &displaced, &files, &mut existing, &export, search)?;
        let is_own = objection.is_none() && !displaced.is_empty();
        if let Some(objection) = objection.filter(|_| !force) {
            return Err(Error::invalid(format!(
                "{objection}; use --force to replace it"
            )));
        }
        existing.note_origins(&files)?;
        let report = if is_own {
            job.deliver_again(described, target)?
        } else {
            job.deliver(described, target)?
        };
        let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
        let stamps = existing.note_written(&paths)?;
        self.remember(job, target, &mut existing, export, stamps);
        Ok(Some(report))
    }

    fn remember(
        &mut self,
        job: &Job,
        target: &Location,
        existing: &mut Existing,
        export: Export,
        files: Stamps,
    ) {
        // With a name for each step, the record only saves a comparison.
        if let Err(error) = existing.save_export(export, &files)
            && self.is_fixed
        {
            job.notes().warn(format!(
                "{error}; without this record, a restart may need --force to replace {target}"
            ));
        }
        self.own.insert(target.to_string(), files);
    }

    /// Why `files` may not take the place of the `displaced` files in `target`, if there is a reason.
    fn objection(
        &mut self,
        target: &Location,
        displaced: &Stamps,
        files: &[OutputFile],
        existing: &mut Existing,
        export: &Export,
        search: Search,
    ) -> Result<Option<String>> {
        let mut unknown = displaced.clone();
        if let Some(own) = self.own.get(&target.to_string()) {
            unknown.retain(|path, stamp| own.get(path) != Some(stamp));
        }
        // Under a step's own name, an export of other bytes is that of an earlier run in the same folder.
        if self.is_fixed && !unknown.is_empty() {
            for record in existing.load_records() {
                let Some(earlier) = record
                    .export
                    .as_ref()
                    .filter(|earlier| earlier.watch == self.id)
                else {
                    continue;
                };
                let count = unknown.len();
                unknown.retain(|path, stamp| {
                    record
                        .files
                        .get(path)
                        .is_none_or(|it| it.stamp.as_ref() != Some(stamp))
                });
                // The run has begun anew, or has lost its newest saves. Either way this may be the last copy.
                if unknown.len() < count
                    && export.position.is_some()
                    && earlier.position > export.position
                {
                    return Ok(Some(format!(
                        "{target} holds the export of a later save than this one"
                    )));
                }
            }
        }
        // A file that gets the same bytes again, such as a tokenizer, is not lost.
        let namesakes: Vec<_> = files
            .iter()
            .filter(|file| unknown.contains_key(&file.path))
            .cloned()
            .collect();
        for (file, found) in namesakes.iter().zip(existing.find(&namesakes)?) {
            if found == Found::Same {
                unknown.remove(&file.path);
            }
        }
        // An export with no record, such as one that `convert` made, is known by its bytes.
        if self.is_fixed && !unknown.is_empty() && self.unmatched.as_ref() != Some(displaced) {
            let own = search()?.unwrap_or_default();
            unknown.retain(|path, stamp| own.get(path) != Some(stamp));
            self.own.entry(target.to_string()).or_default().extend(own);
            self.unmatched = Some(displaced.clone());
        }
        let objection = |path: &String| {
            format!(
                "{} exists, and is no unchanged export of this run with these options",
                target.join(path)
            )
        };
        Ok(unknown.keys().next().map(objection))
    }
}

/// The files in `target` that would be gone once `files` are written.
fn displaced_files(target: &Location, files: &[OutputFile]) -> Result<Stamps> {
    if !target.is_folder()? {
        return stamps_of(target, &[""]);
    }
    let found = target.walk()?;
    let mut paths: Vec<_> = found
        .iter()
        .map(|file| file.name.as_str())
        .filter(|path| is_checkpoint_file(path))
        .collect();
    paths.extend(
        files
            .iter()
            .map(|file| file.path.as_str())
            .filter(|path| !path.is_empty()),
    );
    stamps_of(target, &paths)
}
