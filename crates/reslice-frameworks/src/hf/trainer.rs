//! What a training loop keeps beside the weights: its optimizer, its step and its progress.

use reslice_core::{Checkpoint, Entry, Error, Key, Location, Result, Role, SideFile, State};
use reslice_discovery::{Folder, Need};
use reslice_torch_zip::{Archive, named_tensors};

use super::config::scalars;
use crate::file::Contents;

const STEP_FILE: &str = "global_step.pth";
pub(crate) const TRAINER_STATE: &str = "trainer_state.json";
pub(crate) const TRAINER_ARGUMENTS: &str = "training_args.bin";
/// Trainer's, and the one that it leaves to Accelerate under FSDP.
const OPTIMIZER_FILES: [&str; 2] = ["optimizer.pt", "optimizer.bin"];

/// Files that show a folder to be a save, even if its weights are missing.
pub(super) const SIGNS: [&str; 2] = [STEP_FILE, "scheduler.pt"];

/// The step in `global_step.pth`, if there is that file.
pub(super) fn recorded_step(folder: &Folder) -> Result<Option<u64>> {
    if !folder.has_file(STEP_FILE) {
        return Ok(None);
    }
    Ok(Contents::open(&folder.location.join(STEP_FILE))?.step())
}

/// The step that either file gives.
pub(super) fn step(folder: &Folder) -> Option<u64> {
    recorded_step(folder).ok().flatten().or_else(|| {
        let text = folder
            .has_file(TRAINER_STATE)
            .then(|| folder.location.join(TRAINER_STATE).read_text().ok())??;
        let step = scalars(&text, |path| path == ["global_step"])?.pop()?;
        text[step].parse().ok()
    })
}

fn is_progress_file(name: &str) -> bool {
    let is_rng_state = name.starts_with("rng_state") && name.ends_with(".pth");
    is_rng_state
        || matches!(
            name,
            STEP_FILE | "scheduler.pt" | "scaler.pt" | TRAINER_ARGUMENTS
        )
}

fn optimizer_file(folder: &Folder) -> Option<Location> {
    OPTIMIZER_FILES
        .iter()
        .find(|name| folder.has_file(name))
        .map(|name| folder.location.join(name))
}

/// The `torch.save` files that a resumed job reads, apart from the weights.
pub(super) fn torch_files(folder: &Folder) -> impl Iterator<Item = Location> {
    let progress = folder
        .files()
        .filter(|name| is_progress_file(name))
        .map(|name| folder.location.join(name));
    progress.chain(optimizer_file(folder))
}

pub(super) fn side_files(folder: &Folder) -> Vec<SideFile> {
    let names = folder
        .files()
        .filter(|name| is_progress_file(name) || *name == TRAINER_STATE);
    names
        .map(|name| SideFile {
            path: name.into(),
            location: folder.location.join(name),
        })
        .collect()
}

/// What is wrong beside the weights. Nothing is if the save is one file, and not `is_whole_folder`.
pub(super) fn check(folder: &Folder, need: Need, is_whole_folder: bool) -> Vec<Error> {
    match (need, optimizer_file(folder)) {
        _ if !is_whole_folder => Vec::new(),
        (Need::Tensors(State::Model), _) | (Need::Tensors(State::All), None) => Vec::new(),
        (Need::Tensors(State::Optimizer), None) => vec![lacking(folder, OPTIMIZER_FILES[0])],
        (Need::Tensors(_), Some(optimizer)) => Contents::check(&optimizer),
        (Need::Resume, optimizer) => check_progress(folder, optimizer.is_some()),
    }
}

/// What is wrong with the files that Trainer resumes from. `is_mid_run` is false for the final weights, which have few.
pub(crate) fn check_progress(folder: &Folder, is_mid_run: bool) -> Vec<Error> {
    let mut problems: Vec<Error> = torch_files(folder)
        .flat_map(|file| Contents::check(&file))
        .collect();
    if folder.has_file(TRAINER_STATE) {
        problems.extend(check_state(&folder.location.join(TRAINER_STATE)).err());
    } else if is_mid_run && folder.has_file(TRAINER_ARGUMENTS) {
        // Trainer writes it last.
        problems.push(lacking(folder, TRAINER_STATE));
    }
    problems
}

fn lacking(folder: &Folder, name: &str) -> Error {
    Error::incomplete(format!("{} has no {name}", folder.location))
}

fn check_state(file: &Location) -> Result<()> {
    scalars(&file.read_text()?, |_| false)
        .map(drop)
        .ok_or_else(|| Error::damaged(file, "its JSON is cut short"))
}

/// Adds the optimizer's tensors as `optimizer.state.0.exp_avg`: its integers do not say which parameter is meant.
pub(super) fn add_optimizer(folder: &Folder, checkpoint: &mut Checkpoint) -> Result<()> {
    let Some(file) = optimizer_file(folder) else {
        return Ok(());
    };
    let root = Archive::open(file.open()?)?.root();
    for mut named in named_tensors(&root)? {
        named.path.insert(0, Key::Name("optimizer".into()));
        let mut entry = Entry::new(named.name(), named.tensor, Role::Optimizer);
        entry.path = Some(named.path);
        checkpoint.entries.push(entry);
    }
    checkpoint.extras.entries.extend(
        root.get("param_groups")
            .map(|groups| ("param_groups".into(), groups)),
    );
    checkpoint.check_names()
}
