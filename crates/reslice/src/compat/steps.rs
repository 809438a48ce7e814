//! The steps that VeOmni's helpers look for in a run.

use reslice_core::{Error, Location, Result, message};
use reslice_discovery::{Folder, Tracker, fail_on_outage};

use crate::Options;
use crate::request::ResumeRequest;
use crate::verbs::latest::find_latest;

const STEP_FOLDER: &str = "global_step_";
/// How much of a tracker that holds no step an error quotes.
const CHARACTERS_SHOWN: usize = 40;

/// The number in `root`'s `latest_checkpointed_iteration.txt`; `None` if there is no such file.
pub fn tracked_step(root: &Location) -> Result<Option<u64>> {
    let file = root.join(Tracker::STEP_FILE);
    if !file.is_file()? {
        return Ok(None);
    }
    let text = file.read_text()?;
    let line = text.trim().lines().next().unwrap_or_default().trim();
    if let Ok(step) = line.parse() {
        return Ok(Some(step));
    }
    let start: String = line.chars().take(CHARACTERS_SHOWN).collect();
    Err(Error::damaged(
        &file,
        format!("it should hold a step, but holds {start:?}"),
    ))
}

/// The newest `global_step_N` in `root` that a job can resume from, whatever a tracker says.
///
/// `None` means that no save was ever finished. If some were, and all are damaged, that is an error.
pub fn newest_step(root: &Location, options: &Options) -> Result<Option<u64>> {
    if !root.is_folder()? {
        return Ok(None);
    }
    let mut request = ResumeRequest::new(options)?;
    // Only this function's own warnings reach the caller, and not those of each search.
    let notes = request.runtime.notes.clone();
    request.source.notes = notes.quiet();
    let mut damage = None;
    for (step, tag) in step_folders(root)? {
        request.source.selection.tag = Some(tag.clone());
        let problem = match find_latest(root, &request) {
            Ok(_) => return Ok(Some(step)),
            Err(problem) => problem,
        };
        fail_on_outage(std::slice::from_ref(&problem))?;
        notes.warn(message!("passed over {}", &problem));
        if damage.is_none() && was_finished(&root.join(&tag))? {
            damage = Some(problem);
        }
    }
    match damage {
        Some(problem) => Err(problem),
        None => Ok(None),
    }
}

/// The step and the name of each `global_step_N`, newest first.
fn step_folders(root: &Location) -> Result<Vec<(u64, String)>> {
    let mut steps = Vec::new();
    for name in Folder::list(root)?.folders() {
        if let Some(number) = name.strip_prefix(STEP_FOLDER)
            && let Ok(step) = number.parse()
        {
            steps.push((step, name.to_owned()));
        }
    }
    steps.sort_unstable_by(|a, b| b.cmp(a));
    Ok(steps)
}

/// DCP writes its `.metadata` last.
fn was_finished(save: &Location) -> Result<bool> {
    let files = save.walk()?;
    Ok(files.iter().any(|file| file.name.ends_with(".metadata")))
}
