//! Reads all of a save, and lists everything that is wrong with it.

use std::collections::HashSet;
use std::hint::black_box;

use reslice_core::{Entry, Error, Location, Result, State};
use reslice_discovery::{Need, Save};
use reslice_exec::Summary;
use reslice_plan::Choice;
use serde::Serialize;

use crate::Options;
use crate::job::{Job, framework_of};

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
    check_named_files(options)?;
    Job::run(options, &[source], |job| {
        let (mut found, mut problems) = (
            Verification {
                path: source.to_string(),
                ..Verification::default()
            },
            Vec::new(),
        );
        match job.finder().for_examining(source) {
            Ok(chosen) => job.examine(&chosen.save, &mut found, &mut problems)?,
            Err(problem)
                if is_damage(&problem) && options.step.is_none() && options.tag.is_none() =>
            {
                problems.push(problem)
            }
            Err(error) => return Err(error),
        }
        job.check_stores()?;
        if let Some(error) = problems.iter().find(|problem| !is_damage(problem)) {
            return Err(error.clone());
        }
        // One absent file is one problem, however many tensors it leaves a hole in.
        let mut seen = HashSet::new();
        let is_new = |problem: &&Error| {
            let is_about_a_file = matches!(
                problem.root_cause(),
                Error::Store(_) | Error::Damaged { .. }
            );
            seen.insert(
                if is_about_a_file {
                    problem.root_cause()
                } else {
                    problem
                }
                .to_string(),
            )
        };
        found.problems = problems
            .iter()
            .filter(is_new)
            .map(|problem| job.notes().spell(problem))
            .collect();
        Ok(Verification {
            ok: found.problems.is_empty(),
            warnings: job.notes().warnings(),
            ..found
        })
    })
}

/// A mistyped path must not pass for a file that the save has lost.
fn check_named_files(options: &Options) -> Result<()> {
    let rank_files = options
        .source_files
        .iter()
        .map(|(_, file)| ("--source-file", file));
    for (flag, file) in options
        .strategy
        .iter()
        .map(|file| ("--strategy", file))
        .chain(rank_files)
    {
        let file = Location::parse(file)?;
        if file.stat()?.is_none() {
            return Err(Error::invalid(format!("{flag} {file} does not exist")));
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

impl Job<'_> {
    fn examine(
        &self,
        save: &Save,
        found: &mut Verification,
        problems: &mut Vec<Error>,
    ) -> Result<()> {
        let framework = framework_of(save)?;
        (found.path, found.format) = (save.path.to_string(), Some(save.family));
        problems.extend(framework.check(save, Need::Resume));

        let audit = framework.audit(save);
        problems.extend(audit.problems);
        let spans: Vec<_> = audit
            .checksums
            .iter()
            .map(|checksum| checksum.span.clone())
            .collect();
        for (recorded, actual) in audit.checksums.iter().zip(self.executor.crc32(&spans)?) {
            let damage = |actual| {
                Some(Error::damaged(
                    recorded.span.name(),
                    recorded.mismatch(actual)?,
                ))
            };
            problems.extend(actual.map_or_else(Some, damage));
        }
        found.checksums = spans.len() + audit.sha256.len();
        for (file, recorded) in &audit.sha256 {
            problems.extend(self.check_sha256(file, recorded).err());
        }

        match self.read(save, self.wanted(State::All)) {
            Ok(checkpoint) => self.read_through(
                &self.readable(self.edit(checkpoint, None)?.entries),
                found,
                problems,
            )?,
            Err(problem) if is_damage(&problem) || problem.is_transient() => problems.push(problem),
            // With no tensors and no checksums, nothing at all was checked.
            Err(error) if spans.is_empty() && problems.is_empty() => return Err(error),
            Err(error) => self.notes().warn(format!(
                "the files were checked, but not whether their tensors fit together: {error}"
            )),
        }
        Ok(())
    }

    fn check_sha256(&self, file: &Location, recorded: &str) -> Result<()> {
        let actual = self.sha256_of_stored(file)?;
        if actual != recorded {
            return Err(Error::damaged(
                file,
                format!("its SHA-256 is {actual}, but integrity.json records {recorded}"),
            ));
        }
        Ok(())
    }

    fn read_through(
        &self,
        entries: &[Entry],
        found: &mut Verification,
        problems: &mut Vec<Error>,
    ) -> Result<()> {
        let rows: Vec<_> = entries
            .iter()
            .map(|entry| vec![entry.tensor.clone()])
            .collect();
        let has_no_cuts = self.options.strategy.is_none() && self.options.rules.is_none();
        let mut unjoined = Vec::new();
        for (entry, read) in
            entries
                .iter()
                .zip(self.executor.scan(&rows, &Choice::compare_all(), &Touch)?)
        {
            match read {
                Ok(_) => {
                    (found.tensors, found.bytes) =
                        (found.tensors + 1, found.bytes + entry.tensor.byte_len())
                }
                Err(why) if has_no_cuts && matches!(why.root_cause(), Error::UnknownCut(_)) => {
                    unjoined.push(why.in_tensor(&entry.name))
                }
                Err(problem) if is_damage(&problem) || problem.is_transient() => {
                    problems.push(problem.in_tensor(&entry.name))
                }
                Err(error) => self
                    .notes()
                    .warn(format!("not read: {}", error.in_tensor(&entry.name))),
            }
        }
        if let Some(first) = unjoined.first() {
            let count = unjoined.len();
            self.notes().warn(format!(
                "the files were checked, but {count} of the tensors could not be: {first}"
            ));
        }
        Ok(())
    }

    /// `entries` without the sound tensors that have no dense values, each of which gets a warning.
    pub(crate) fn readable(&self, mut entries: Vec<Entry>) -> Vec<Entry> {
        entries.retain(|entry| {
            let unsupported = entry
                .tensor
                .refusal()
                .filter(|why| matches!(why.root_cause(), Error::Unsupported(_)));
            unsupported
                .inspect(|why| {
                    self.notes()
                        .warn(format!("not read: tensor {}: {why}", entry.name))
                })
                .is_none()
        });
        entries
    }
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
