//! Which files at a target `watch` has put there itself, and so may replace without being forced.

use std::collections::HashMap;

use reslice_core::{Error, Location, OutputFile, Result, Setting, message};
use reslice_frameworks::is_checkpoint_file;

use super::pattern;
use crate::Report;
use crate::commit::existing::{Existing, Found, Stamps, stamps_of};
use crate::commit::origin::Digest;
use crate::commit::records::Export;
use crate::commit::{Earlier, Target};
use crate::output::OutputPlan;

/// What one `watch` knows of its exports.
pub(super) struct Exports {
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
type Search<'a> = &'a (dyn Fn() -> Result<Option<Stamps>> + Sync);

impl Exports {
    /// `target` may hold `{step}`, and `fingerprint` stands for the options.
    pub(super) fn new(root: &Location, target: &Location, fingerprint: &str) -> Self {
        let mut id = Digest::default();
        id.add(root.canonical().to_string());
        id.add(fingerprint);
        Self {
            id: id.finish(),
            is_fixed: !pattern::has_step(target),
            home: pattern::before_step(target),
            own: HashMap::new(),
            unmatched: None,
        }
    }

    /// Writes `planned`, unless `target` holds it already. Only `force` replaces files that are no export of this run.
    pub(super) fn export(
        &mut self,
        target: Target,
        planned: OutputPlan,
        step: Option<u64>,
        force: bool,
        search: Search,
    ) -> Result<Option<Report>> {
        let position = planned.saves.first().and_then(|save| save.position);
        let export = Export {
            watch: self.id.clone(),
            position: position.or(step.map(|step| (0, step))),
        };
        let files = planned.output.files.clone();
        let mut existing = Existing::within(&self.home, target, &planned.saves)?;
        if existing.any_missing(&files)?.is_none() {
            let stamps = existing.proven().clone();
            self.remember(target, &mut existing, export, stamps);
            return Ok(None);
        }
        let displaced = displaced_files(target.location, &files)?;
        let earlier = match self.objection(
            target.location,
            &displaced,
            &files,
            &mut existing,
            &export,
            search,
        )? {
            Some(objection) if !force => {
                return Err(Error::invalid(message!(
                    "{objection}; use {} to replace it",
                    Setting::Force
                )));
            }
            None if !displaced.is_empty() => Earlier::SameModel,
            _ => Earlier::AnyModel,
        };
        existing.note_origins(&files)?;
        let report = target.write_over(planned, earlier)?;
        let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
        let stamps = existing.note_written(&paths)?;
        self.remember(target, &mut existing, export, stamps);
        Ok(Some(report))
    }

    fn remember(&mut self, target: Target, existing: &mut Existing, export: Export, files: Stamps) {
        // With a name for each step, the record only saves a comparison.
        if let Err(error) = existing.save_export(export, &files)
            && self.is_fixed
        {
            target.context.notes.warn(message!(
                "{}; without this record, a restart may need {} to replace {}",
                error,
                Setting::Force,
                target.location
            ));
        }
        self.own.insert(target.location.to_string(), files);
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
                let earlier = match &record.export {
                    Some(earlier) if earlier.watch == self.id => earlier,
                    _ => continue,
                };
                let count = unknown.len();
                unknown.retain(|path, stamp| {
                    record
                        .files
                        .get(path)
                        .is_none_or(|file| file.stamp.as_ref() != Some(stamp))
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
        let Some(path) = unknown.keys().next() else {
            return Ok(None);
        };
        let file = target.join(path);
        Ok(Some(format!(
            "{file} exists, and is not an unchanged export of this run with these options"
        )))
    }
}

/// The files in `target` that would be gone once `files` are written.
fn displaced_files(target: &Location, files: &[OutputFile]) -> Result<Stamps> {
    if !target.is_folder()? {
        return stamps_of(target, &[""]);
    }
    let found = target.walk()?;
    let earlier = found.iter().map(|file| file.name.as_str());
    let new = files.iter().map(|file| file.path.as_str());
    let mut paths: Vec<_> = earlier.filter(|path| is_checkpoint_file(path)).collect();
    paths.extend(new.filter(|path| !path.is_empty()));
    stamps_of(target, &paths)
}
