//! MindSpore's `unified_safetensors` (`parallel/transform_safetensors.py`, 2.10).

use std::collections::HashMap;
use std::ops::Range;

use reslice_core::{Checkpoint, Entry, Location, OutputFile, Result, Role, State};

use super::overwrite::add_files;
use crate::commit::Target;
use crate::output::{self, Format, Verb};
use crate::request::WriteRequest;
use crate::{Options, Part, Report};

/// Merges rank folders into a unified folder, whose files replace their namesakes.
///
/// `choices` gives tensors a new name, or with `None` leaves them out. Unlike in an edit, a weight's optimizer state
/// does not follow it. With [`Options::part`], a worker writes a run of the parts, and the first one also writes the
/// other files, so that the workers need no folder in common.
pub fn unify(
    source: &Location,
    target: &Location,
    choices: &HashMap<String, Option<String>>,
    options: &Options,
) -> Result<Report> {
    let mut options = options.clone();
    options.to = Some("mindspore-unified".into());
    options.force = true;
    let share = options.part.take();
    let request = WriteRequest::new(&options, Verb::Convert)?;
    let context = request.runtime.start(&[source, target])?;
    context.executor.install(|| {
        let save = output::choose(&request, source)?.save;
        let format = Format::for_save(&request, &save, Some(target))?;
        let mut checkpoint = request.source.read_exactly(&save, State::All)?;
        if !choices.is_empty() {
            apply_choices(&mut checkpoint, choices)?;
        }
        let mut planned = output::describe_checkpoint(&request, checkpoint, format, Some(save))?;
        if let Some(share) = share {
            keep_share(&mut planned.output.files, share);
        }
        add_files(Target::new(target, &context, &request), planned)
    })
}

fn apply_choices(
    checkpoint: &mut Checkpoint,
    choices: &HashMap<String, Option<String>>,
) -> Result<()> {
    let chosen = |entry: Entry| match choices.get(&entry.name) {
        Some(name) => Some(Entry::new(name.clone()?, entry.tensor, Role::Other)),
        None => Some(entry),
    };
    let entries = std::mem::take(&mut checkpoint.entries);
    checkpoint.entries = entries.into_iter().filter_map(chosen).collect();
    checkpoint.check_names()
}

fn keep_share(files: &mut Vec<OutputFile>, share: Part) {
    let number = |file: &OutputFile| {
        let name = file.path.strip_suffix(".safetensors")?;
        name.strip_prefix("part")?.parse::<usize>().ok()
    };
    let own = run_of(share, files.iter().filter_map(number).count());
    files.retain(|file| number(file).map_or(share.index == 0, |number| own.contains(&number)));
}

/// The parts of one worker. The first workers take one more, if the number does not divide.
fn run_of(share: Part, parts: usize) -> Range<usize> {
    let start = |worker: usize| parts / share.count * worker + worker.min(parts % share.count);
    start(share.index)..start(share.index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_take_runs_of_parts_as_in_mindspore() {
        let runs = |parts| [0, 1, 2].map(|index| run_of(Part { index, count: 3 }, parts));
        assert_eq!(runs(8), [0..3, 3..6, 6..8]);
        assert_eq!(runs(1), [0..1, 1..1, 1..1]);
    }
}
