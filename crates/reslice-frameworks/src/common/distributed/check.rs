//! Whether a save is complete.

use reslice_conventions::{KnownFile, all};
use reslice_core::{Error, Location, LossKind, Rank, Result, Span, State};
use reslice_discovery::{Folder, Need, Save};
use reslice_torch_zip::{Archive, SNIFF_BYTES, is_torch};

use super::survey::{Part, Rest, Survey};
use crate::common::per_rank::{Sorted, missing_ranks};
use crate::common::support::in_parallel;

/// All that keeps a save of DCP folders or of rank files from being complete.
pub(crate) fn check(save: &Save, need: Need) -> Vec<Error> {
    let survey = match Survey::of_save(save) {
        Ok(survey) => survey,
        Err(problem) => return vec![problem],
    };
    let mut problems = Vec::new();
    if let Some(folder) = &save.weights_folder {
        if matches!(need, Need::Tensors(State::Model | State::All)) {
            problems.push(save.weights_apart(folder));
        }
    } else if !survey.has_model && need != Need::Tensors(State::Optimizer) {
        problems.push(Error::incomplete(format!(
            "{} has a folder for the optimizer, but none for the model",
            save.path
        )));
    }
    let parts: Vec<&Part> = match (need, &survey.optimizer) {
        (Need::Tensors(State::Model), _) => vec![survey.main()],
        (Need::Tensors(State::Optimizer), Some(optimizer)) => vec![optimizer],
        _ => survey.parts().collect(),
    };
    let mut world_size = None;
    for part in parts {
        let ranks = part.form.reader().check(part, need, &mut problems);
        world_size = world_size.max(ranks);
    }
    if need == Need::Resume {
        match survey.rest() {
            Ok(rest) => {
                check_other_folders(&survey.top, &rest, &mut problems);
                check_side_files(&survey.top, &rest, world_size, &mut problems);
            }
            Err(problem) => problems.push(problem),
        }
    }
    problems
}

fn check_other_folders(top: &Folder, rest: &Rest, problems: &mut Vec<Error>) {
    for part in &rest.other_parts {
        part.form.reader().check(part, Need::Resume, problems);
    }
    let is_filled_later =
        |name: &&str| all(|trainer| trainer.folders.filled_later).any(|known| known == *name);
    for name in top.folders().filter(is_filled_later) {
        let is_within = |path: &str| path.split('/').next() == Some(name);
        let has_file = rest.side_files.iter().any(|file| is_within(&file.path));
        let has_part = rest.other_parts.iter().any(|part| is_within(&part.prefix));
        if !has_file && !has_part {
            let folder = top.location.join(name);
            problems.push(Error::incomplete(format!("{folder} is empty")));
        }
    }
}

fn check_side_files(
    top: &Folder,
    rest: &Rest,
    world_size: Option<Rank>,
    problems: &mut Vec<Error>,
) {
    let sorted = Sorted::new(&rest.side_files);
    for (series, present) in &sorted.per_rank {
        let ranks: Vec<Rank> = present.keys().copied().collect();
        let seen = ranks.last().map_or(0, |last| last.saturating_add(1));
        let count = series
            .world_size
            .unwrap_or(seen.max(world_size.unwrap_or(0)));
        let file_of = |rank| top.location.join(series.path(rank, count));
        problems.extend(missing_ranks(&ranks, count, file_of));
    }
    let opened = in_parallel(&saved_by_torch(&sorted), |file| {
        open_if_torch(file.open()?).map(drop)
    });
    problems.extend(opened.into_iter().filter_map(Result::err));
}

/// The side files that a job resumes from with `torch.load`.
pub(super) fn saved_by_torch(files: &Sorted) -> Vec<Location> {
    let mut found = Vec::new();
    for series in files.per_rank.values() {
        found.extend(series.values().copied().cloned());
    }
    for file in &files.shared {
        let kind = KnownFile::named(&file.location.name());
        // Trainer's arguments are only a record.
        if kind.is_some_and(|kind| kind.is_torch && !kind.has(LossKind::Files)) {
            found.push(file.location.clone());
        }
    }
    found
}

/// Only torch's own containers show whether they are whole. A job may have used a plain pickle instead.
pub(super) fn open_if_torch(span: Span) -> Result<Option<Archive>> {
    let head_len = span.len().min(SNIFF_BYTES as u64);
    let head = span.slice(0, head_len)?.read_all()?;
    if head.len() >= 4 && !is_torch(&head) {
        return Ok(None);
    }
    Archive::open(span).map(Some)
}
