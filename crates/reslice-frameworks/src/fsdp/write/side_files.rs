//! What verl keeps beside its model and its optimizer.

use reslice_conventions::RankFile;
use reslice_conventions::verl::{self, EXTRA_STATE, RANDOM_STATE_KEY};
use reslice_core::{Extras, Loss, LossKind, Notes, OutputFile, Rank, Result, SideFile, Value};
use reslice_handover::Handover;
use reslice_torch_zip::{Archive, describe};

use crate::common::distributed;
use crate::common::like::{side_files, with_new_values};
use crate::common::support::carry;

const OTHER_RANKS: &str =
    "each rank's place in the data fits only the same ranks, so the job starts its epoch again";

/// A save's own files, for a job of `ranks` ranks.
pub(super) fn resized(extras: &Extras, ranks: Rank, notes: &Notes) -> Result<Vec<OutputFile>> {
    let mut extras = extras.clone();
    if extras.world_size != Some(ranks) {
        let lost: Vec<SideFile> = extras.side_files.extract_if(.., |it| is_data(it)).collect();
        if !lost.is_empty() {
            let paths = lost.into_iter().map(|file| file.path);
            notes.lose(Loss::new(LossKind::DataPosition, OTHER_RANKS).of(paths));
        }
    }
    distributed::side_files::describe(&extras, ranks, notes)
}

/// A template's files, with the values of the source's run.
pub(super) fn like(handover: &Handover, notes: &Notes) -> Result<Vec<OutputFile>> {
    let template = &handover.checkpoint.extras;
    let mut files = Vec::new();
    let mut others = Vec::new();
    for file in &template.side_files {
        match extra_state_rank(file) {
            Some(rank) => files.push(extra_state(file, rank, handover, notes)?),
            None if is_data(file) => files.extend(data(file, handover, notes)?),
            None => others.push(file.clone()),
        }
    }
    files.extend(side_files(&others, handover, notes)?);
    Ok(files)
}

fn is_data(file: &SideFile) -> bool {
    verl::is_data_of_rank(&file.location.name())
}

fn extra_state_rank(file: &SideFile) -> Option<Rank> {
    let parsed = RankFile::parse(&file.location.name())?;
    (*parsed.kind == EXTRA_STATE).then_some(parsed.rank)
}

/// The source's file in place of the template's, if the source had the same ranks.
fn data(file: &SideFile, handover: &Handover, notes: &Notes) -> Result<Option<OutputFile>> {
    let source = &handover.source;
    let has_same_ranks = source.world_size == handover.checkpoint.extras.world_size;
    let own = source.side_files.iter().find(|own| own.path == file.path);
    let own = own.filter(|_| has_same_ranks);
    if own.is_none() {
        notes.lose(Loss::new(LossKind::DataPosition, OTHER_RANKS).of(["data_*.pt"]));
    }
    own.map(carry).transpose()
}

/// The new scheduler. verl loads a file without a random state, so the template's is never kept.
fn extra_state(
    file: &SideFile,
    rank: Rank,
    handover: &Handover,
    notes: &Notes,
) -> Result<OutputFile> {
    let old = Archive::open(file.location.open()?)?.root();
    let mut new = with_new_values(
        &old.without_entry(RANDOM_STATE_KEY),
        |_| false,
        handover,
        notes,
    )?;
    match random_state(&handover.source, rank)? {
        Some(own) => new = new.with_entry(RANDOM_STATE_KEY, own),
        None => {
            let why =
                "the source has none for verl on these ranks, so they go on from the job's seed";
            notes.lose(Loss::new(LossKind::RandomState, why).of([EXTRA_STATE.name_with("*", "*")]));
        }
    }
    Ok(OutputFile::new(&file.path, describe(&new)?).of_rank(rank))
}

/// That of the source's main role, if the source is verl's too and has this rank.
fn random_state(source: &Extras, rank: Rank) -> Result<Option<Value>> {
    let Some((nesting, ranks)) = source.nesting.as_ref().zip(source.world_size) else {
        return Ok(None);
    };
    let prefix = &nesting.main_folder.prefix;
    let path = format!("{prefix}{}", EXTRA_STATE.name_for(rank, ranks));
    let Some(file) = source.side_files.iter().find(|file| file.path == path) else {
        return Ok(None);
    };
    let state = Archive::open(file.location.open()?)?.root();
    Ok(state.get(RANDOM_STATE_KEY))
}
