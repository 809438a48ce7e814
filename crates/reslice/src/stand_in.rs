//! What the Python package's stand-ins for the frameworks' own helpers need beyond the usual calls.

use reslice_core::{Error, Location, Notes, Output, Result};
use reslice_discovery::{Folder, Tracker};
use reslice_frameworks::check_rival_weights;

use crate::describe::Verb;
use crate::job::Job;
use crate::{Options, Report, latest};

const STEP_FOLDER: &str = "global_step_";

/// What [`overwrite`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// Those of [`convert`](crate::convert).
    Converted,
    /// Those of [`reshard`](crate::reshard).
    Resharded,
    /// The one of [`Options::rank`], under the target's own name.
    OfOneRank,
}

/// Writes as the frameworks' helpers do: each file replaces its namesake, of whatever step, and no other is touched.
///
/// A file of the source is still never replaced.
pub fn overwrite(
    source: &Location,
    target: &Location,
    files: Files,
    options: &Options,
) -> Result<Report> {
    Job::run(
        &Options {
            force: true,
            ..options.clone()
        },
        &[source, target],
        |job| {
            let verb = if files == Files::Converted {
                Verb::Convert
            } else {
                Verb::Reshard
            };
            let mut described = job.describe(source, Some(target), verb)?;
            if files == Files::OfOneRank {
                let own = described
                    .output
                    .files
                    .into_iter()
                    .find(|file| file.rank == options.rank && !file.is_marker);
                let own =
                    own.ok_or_else(|| Error::invalid("the output has no file for that rank"))?;
                described.output = Output::single(own.segments);
            }
            if !described.output.is_single_file() {
                check_rival_weights(&described.output.files, target, |_| false)?;
                let plan = job.plan(std::mem::take(&mut described.output.files))?;
                job.guard_sources(&described, &plan, target, true)?;
                return job.add_beside_source(&described, &plan, target);
            }
            // With no step of its own, the output is not held against that of the file that it replaces.
            let (step, whole) = (
                described.step.take(),
                Options {
                    rank: None,
                    ..job.options.clone()
                },
            );
            let report = Job::run(&whole, &[source, target], |job| {
                job.deliver(described, target)
            })?;
            Ok(Report {
                step,
                warnings: job.notes().warnings(),
                ..report
            })
        },
    )
}

/// The number in `root`'s `latest_checkpointed_iteration.txt`; `None` if there is no such file.
pub fn tracked_step(root: &Location) -> Result<Option<u64>> {
    let file = root.join(Tracker::STEP_FILE);
    if !file.is_file()? {
        return Ok(None);
    }
    let text = file.read_text()?;
    let line: String = text
        .trim()
        .lines()
        .next()
        .unwrap_or_default()
        .trim()
        .chars()
        .take(40)
        .collect();
    line.parse()
        .map(Some)
        .map_err(|_| Error::damaged(&file, format!("it should hold a step, but holds {line:?}")))
}

/// The newest `global_step_N` in `root` that a job can resume from, whatever a tracker says.
///
/// `None` means that no save was ever finished. If some were, and all are damaged, that is an error.
pub fn newest_step(root: &Location, options: &Options) -> Result<Option<u64>> {
    if !root.is_folder()? {
        return Ok(None);
    }
    let step_of = |name: &str| name.strip_prefix(STEP_FOLDER)?.parse::<u64>().ok();
    let mut steps: Vec<_> = Folder::list(root)?
        .folders()
        .filter_map(|it| Some((step_of(it)?, it.to_owned())))
        .collect();
    steps.sort_unstable_by(|a, b| b.cmp(a));
    let mut quiet = options.clone();
    quiet.control.notes = Notes::default();
    // Only this way of asking tells a store that fails from a save that is incomplete.
    let usual = match latest(root, &quiet) {
        Err(error) if error.is_transient() => return Err(error),
        usual => usual.ok().map(|save| save.tag),
    };
    let mut damage = None;
    for (step, tag) in steps {
        let asked = || {
            latest(
                root,
                &Options {
                    tag: Some(tag.clone()),
                    ..quiet.clone()
                },
            )
            .err()
        };
        let problem = if usual.as_ref() == Some(&tag) {
            None
        } else {
            asked()
        };
        let Some(problem) = problem else {
            return Ok(Some(step));
        };
        options.control.notes.warn(format!("passed over {problem}"));
        if damage.is_none()
            && root
                .join(&tag)
                .walk()?
                .iter()
                .any(|file| file.name.ends_with(".metadata"))
        {
            damage = Some(problem);
        }
    }
    damage.map_or(Ok(None), Err)
}
