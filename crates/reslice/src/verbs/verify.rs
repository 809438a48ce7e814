//! Reads all of a save, and lists everything that is wrong with it.

use std::collections::HashSet;
use std::hint::black_box;

use reslice_conventions::peft;
use reslice_core::{Checkpoint, Entry, Error, Location, Notes, Result, Setting, State, message};
use reslice_discovery::{Need, Save};
use reslice_exec::Summary;
use reslice_frameworks::Audit;
use reslice_plan::Choice;
use serde::Serialize;

use crate::Options;
use crate::commit::sha256;
use crate::context::Context;
use crate::request::ReadRequest;
use crate::source::{Source, framework_of};

/// What reading a whole save found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The save.
    pub path: String,
    /// Its format, if it is in one that is known.
    pub format: Option<&'static str>,
    /// Whether there are no problems.
    pub ok: bool,
    /// How many tensors were read whole, with all their replicas.
    pub tensors: usize,
    /// Their size.
    pub bytes: u64,
    /// How many recorded checksums were held against their bytes.
    pub checksums: usize,
    /// Each names its file, rank or tensor.
    pub problems: Vec<String>,
    /// What could not be checked, and why.
    pub warnings: Vec<String>,
}

/// Checks completeness, steps, checksums and replicas. Under a root it takes the tracked save or else the newest,
/// and never falls back: that one's damage is the answer.
pub fn verify(source: &Location, options: &Options) -> Result<Verification> {
    let request = ReadRequest::new(options)?;
    check_named_files(&request.source)?;
    request.runtime.run(&[source], |context| {
        let mut verifier = Verifier {
            request: &request,
            context,
            found: Verification::default(),
            problems: Vec::new(),
        };
        verifier.found.path = source.to_string();
        let selection = &request.source.selection;
        let names_a_save = selection.step.is_some() || selection.tag.is_some();
        match request.source.finder().for_examining(source) {
            Ok(chosen) => verifier.examine(&chosen.save)?,
            Err(problem) if is_damage(&problem) && !names_a_save => verifier.problems.push(problem),
            Err(error) => return Err(error),
        }
        verifier.finish()
    })
}

/// A mistyped path must not pass for a file that the save has lost.
fn check_named_files(source: &Source) -> Result<()> {
    let options = &source.read_options;
    let strategy = options
        .strategy
        .iter()
        .map(|file| (Setting::Strategy, file));
    let rank_files = options
        .source_files
        .iter()
        .map(|(_, file)| (Setting::SourceFiles, file));
    for (setting, file) in strategy.chain(rank_files) {
        if file.stat()?.is_none() {
            return Err(Error::invalid(message!(
                "{} {file} does not exist",
                setting
            )));
        }
    }
    Ok(())
}

/// Whether the error tells of the save, and not of the options or of the store.
fn is_damage(error: &Error) -> bool {
    !error.is_transient()
        && !matches!(
            error.root_cause(),
            Error::NoSave(_) | Error::Invalid(_) | Error::Unsupported(_) | Error::Limit(_)
        )
}

/// A verification that is under way.
struct Verifier<'a> {
    request: &'a ReadRequest,
    context: &'a Context,
    found: Verification,
    problems: Vec<Error>,
}

impl Verifier<'_> {
    fn examine(&mut self, save: &Save) -> Result<()> {
        let notes = &self.context.notes;
        let framework = framework_of(save)?;
        self.found.path = save.path.to_string();
        self.found.format = Some(save.family);
        let finder = self.request.source.finder();
        self.problems.extend(finder.check(save, Need::Resume)?);
        let audit = framework.audit(save);
        let has_crcs = !audit.checksums.is_empty();
        self.check_checksums(audit)?;

        match self.request.source.read(save, State::All) {
            Ok(checkpoint) => {
                let edits = &self.request.edits;
                let (checkpoint, _) = edits.merge_lora(checkpoint, Some(save), notes)?;
                let (checkpoint, changes) = edits.apply(checkpoint, None, None, notes)?;
                if changes.left_out.is_empty() && !self.request.edits.reads_a_part {
                    self.check_wholeness(&checkpoint, save)?;
                }
                self.read_tensors(&readable(checkpoint.entries, notes))?;
            }
            Err(problem) if is_damage(&problem) || problem.is_transient() => {
                self.problems.push(problem)
            }
            // With no tensors and no checksums, nothing at all was checked.
            Err(error) if !has_crcs && self.problems.is_empty() => return Err(error),
            Err(error) => notes.warn(message!(
                "the files were checked, but not whether their tensors fit together: {}",
                error
            )),
        }
        Ok(())
    }

    /// Holds the weights against the model of the config, if there is one of a known type.
    fn check_wholeness(&mut self, checkpoint: &Checkpoint, save: &Save) -> Result<()> {
        let notes = &self.context.notes;
        let edits = &self.request.edits;
        // An adapter has only some of its model's tensors, and so has a file that was named alone.
        let is_adapter = checkpoint
            .entries
            .iter()
            .any(|entry| peft::is_adapter(&entry.name));
        if is_adapter || framework_of(save)?.is_piece_of_save(&save.path)? {
            return Ok(());
        }
        let with_hf_names = edits.with_hf_names(checkpoint.clone());
        let misfits = match with_hf_names.and_then(|weights| edits.forms.misfits_of(&weights, save))
        {
            Ok(misfits) => misfits.unwrap_or_default(),
            Err(problem) if is_damage(&problem) || problem.is_transient() => {
                self.problems.push(problem);
                return Ok(());
            }
            // As for a Megatron model that no config describes.
            Err(_) => return Ok(()),
        };
        for name in misfits.missing.iter().chain(&misfits.missing_head) {
            self.problems.push(Error::incomplete(format!(
                "{name} is missing, though the model's config calls for it"
            )));
        }
        for name in &misfits.extra {
            self.problems.push(Error::mismatch(format!(
                "{name} is extra: the model that the config describes has no such tensor"
            )));
        }
        // A trainer may pad or grow the vocabulary, but a folder must match its own config.
        let is_folder = save.family == "hf";
        for misshapen in misfits
            .misshapen
            .iter()
            .filter(|it| is_folder || !it.is_other_vocabulary())
        {
            self.problems.push(Error::mismatch(misshapen.to_string()));
        }
        if let Some(name) = misfits.beside.first() {
            let count = misfits.beside.len();
            notes.warn(format!(
                "{name} is not part of the model that the config describes ({count} such tensors in all)"
            ));
        }
        Ok(())
    }

    fn check_checksums(&mut self, audit: Audit) -> Result<()> {
        self.problems.extend(audit.problems);
        let spans: Vec<_> = audit
            .checksums
            .iter()
            .map(|checksum| checksum.span.clone())
            .collect();
        let crcs = self.context.executor.crc32(&spans)?;
        for (recorded, actual) in audit.checksums.iter().zip(crcs) {
            match actual.map(|actual| recorded.mismatch(actual)) {
                Ok(None) => {}
                Ok(Some(reason)) => self
                    .problems
                    .push(Error::damaged(recorded.span.name(), reason)),
                Err(problem) => self.problems.push(problem),
            }
        }
        for (file, recorded) in &audit.sha256 {
            match sha256::of_stored(self.context, file) {
                Ok(actual) if actual == *recorded => {}
                Ok(actual) => {
                    let reason =
                        format!("its SHA-256 is {actual}, but integrity.json records {recorded}");
                    self.problems.push(Error::damaged(file, reason));
                }
                Err(problem) => self.problems.push(problem),
            }
        }
        self.found.checksums = spans.len() + audit.sha256.len();
        Ok(())
    }

    /// Reads each tensor with all its replicas.
    fn read_tensors(&mut self, entries: &[Entry]) -> Result<()> {
        let notes = &self.context.notes;
        let rows: Vec<_> = entries
            .iter()
            .map(|entry| vec![entry.tensor.clone()])
            .collect();
        let results = self
            .context
            .executor
            .scan(&rows, &Choice::compare_all(), &Touch)?;
        let mut unjoined = Vec::new();
        for (entry, result) in entries.iter().zip(results) {
            let Err(error) = result else {
                self.found.tensors += 1;
                self.found.bytes += entry.tensor.byte_len();
                continue;
            };
            let error = error.in_tensor(&entry.name);
            if !self.request.has_cuts && matches!(error.root_cause(), Error::UnknownCut(_)) {
                unjoined.push(error);
            } else if is_damage(&error) || error.is_transient() {
                self.problems.push(error);
            } else {
                notes.warn(message!("not read: {}", error));
            }
        }
        if let Some(first) = unjoined.first() {
            let count = unjoined.len();
            notes.warn(message!(
                "the files were checked, but {count} of the tensors could not be: {}",
                first
            ));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Verification> {
        let notes = &self.context.notes;
        let mut seen = HashSet::new();
        for problem in self.problems {
            if !is_damage(&problem) {
                return Err(problem);
            }
            // One absent file is one problem, however many tensors it leaves a hole in.
            let key = match problem.root_cause() {
                cause @ (Error::Store(_) | Error::Damaged { .. }) => cause.to_string(),
                _ => problem.to_string(),
            };
            if seen.insert(key) {
                self.found.problems.push(notes.spell(problem));
            }
        }
        self.found.ok = self.found.problems.is_empty();
        self.found.warnings = notes.warnings();
        Ok(self.found)
    }
}

/// `entries` without the sound tensors that have no dense values, each of which gets a warning.
pub(super) fn readable(entries: Vec<Entry>, notes: &Notes) -> Vec<Entry> {
    let mut readable = Vec::new();
    for entry in entries {
        match entry.tensor.refusal() {
            Some(why) if matches!(why.root_cause(), Error::Unsupported(_)) => {
                notes.warn(message!("not read: tensor {}: {}", &entry.name, why))
            }
            _ => readable.push(entry),
        }
    }
    readable
}

/// Has a byte of each page read, since a mapping alone reads nothing.
struct Touch;

impl Summary for Touch {
    type Part = ();

    fn of(&self, _row: usize, _first: u64, blocks: &[&[u8]]) {
        black_box(
            blocks[0]
                .iter()
                .step_by(4096)
                .chain(blocks[0].last())
                .fold(0, |sum, byte| sum ^ byte),
        );
    }

    fn join(&self, (): (), (): ()) {}
}
