//! Strategies: read from a file or a folder, made from rules, and applied to whole tensors.

use std::collections::{BTreeSet, HashMap};

use reslice_core::{
    Checkpoint, Entry, Error, Location, Notes, Rank, Result, Role, Setting, Tensor, message,
};
use reslice_discovery::Folder;
use reslice_layout::Listing;
use reslice_layout::cut::Cut;
pub use reslice_layout::{Layout, Listed, Rows, Strategy};
pub use reslice_mindspore_ckpt::StrategyFile;
use reslice_plan::Choice;
use reslice_plan::rules::Rules;

use crate::common::support::in_parallel;
use crate::common::support::some_of;

/// How many of a folder's strategy files are in memory at once.
const BATCH: usize = 16;
/// Modules outside the layers that every pipeline has in its first stage, and in its last.
const EMBEDDINGS: [&str; 5] = [
    "embed_tokens",
    "tok_embeddings",
    "word_embedding",
    "word_embeddings",
    "wte",
];
const HEADS: [&str; 2] = ["lm_head", "output_layer"];

/// The strategy in a file, or in a folder with a file for each rank.
pub fn open(path: &Location) -> Result<Strategy> {
    if path.is_folder()? {
        merge(path)?.strategy()
    } else {
        StrategyFile::open(path)?.strategy()
    }
}

/// The `.ckpt` and `.json` files of `folder`.
pub fn files_in(folder: &Location) -> Result<Vec<Location>> {
    let is_strategy = |name: &&str| {
        !name.starts_with('.') && (name.ends_with(".ckpt") || name.ends_with(".json"))
    };
    let files: Vec<_> = Folder::list(folder)?
        .files()
        .filter(is_strategy)
        .map(|name| folder.join(name))
        .collect();
    if files.is_empty() {
        return Err(Error::invalid(format!(
            "{folder} holds no strategy file (*.ckpt or *.json)"
        )));
    }
    Ok(files)
}

/// The strategy files of `folder` as one merged file.
pub fn merge(folder: &Location) -> Result<StrategyFile> {
    let files = files_in(folder)?;
    StrategyFile::merge(
        &folder.to_string(),
        files
            .chunks(BATCH)
            .flat_map(|batch| in_parallel(batch, StrategyFile::open)),
    )
}

/// Its size in a few words, such as `2 stages x 8 ranks`.
pub fn summary(strategy: &Strategy) -> String {
    let counted =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    format!(
        "{} x {}",
        counted(strategy.stages().len(), "stage"),
        counted(strategy.width() as usize, "rank")
    )
}

/// Whether some rank holds only a piece of the tensor `name`.
pub(super) fn cuts(strategy: &Strategy, name: &str) -> bool {
    strategy
        .get(name)
        .is_some_and(|listed| listed.layouts.iter().any(|(_, layout)| !layout.is_whole()))
}

/// The pieces that `rank` holds of these whole tensors. One that is not listed is whole on every rank.
pub fn pieces<'a>(
    entries: &'a [Entry],
    strategy: &Strategy,
    rank: Rank,
) -> Result<Vec<(&'a Entry, Tensor)>> {
    let stage = strategy.stage_of(rank)?;
    let piece = |entry: &'a Entry| {
        let Some(listed) = strategy.get(&entry.name) else {
            return Some(Ok((entry, entry.tensor.clone())));
        };
        let layout = listed.in_stage(stage)?;
        let whole = &entry.tensor;
        let piece = match &listed.shape {
            Some(shape)
                if shape != whole.shape() && !layout.is_whole() && whole.refusal().is_none() =>
            {
                Err(Error::mismatch(format!(
                    "its shape is {:?}, but the strategy is for {shape:?}",
                    whole.shape()
                )))
            }
            _ => layout.cut(whole, rank),
        };
        Some(
            piece
                .map(|piece| (entry, piece))
                .map_err(|error| error.in_tensor(&entry.name)),
        )
    };
    entries.iter().filter_map(piece).collect()
}

/// The ranks of `source` that the planner reads for `rank` of `target`, choosing among those that are present.
pub fn ranks_among(
    source: &Strategy,
    target: Option<&Strategy>,
    rank: Rank,
    is_present: impl Fn(Rank) -> bool,
) -> Result<BTreeSet<Rank>> {
    let mut groups = source.holders_for(target, rank)?;
    for holders in &mut groups {
        holders.retain(|&rank| is_present(rank));
    }
    Ok(
        Choice::covering(groups.into_iter().collect(), rank as usize)
            .preferred()
            .iter()
            .copied()
            .collect(),
    )
}

/// How many ranks a job has along each way of sharing its work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Parallelism {
    /// Replicas of the model.
    pub data: Rank,
    /// Ranks that cut each tensor.
    pub tensor: Rank,
    /// Pipeline stages.
    pub pipeline: u32,
}

impl Parallelism {
    /// A job of `data` x `tensor` x `pipeline` ranks.
    pub fn new(data: Rank, tensor: Rank, pipeline: u32) -> Self {
        Self {
            data,
            tensor,
            pipeline,
        }
    }
}

/// The strategy that cuts `checkpoint` as the `[[split]]` rules say, in the stages that `[[layers]]` gives.
///
/// Optimizer state goes where its weight does. Counters are not listed, so that every rank gets them.
pub fn make(
    checkpoint: &Checkpoint,
    rules: &Rules,
    sizes: Parallelism,
    notes: &Notes,
) -> Result<Strategy> {
    if [sizes.data, sizes.tensor, sizes.pipeline].contains(&0) {
        return Err(Error::invalid(
            "the data-, tensor- and pipeline-parallel sizes must each be at least 1",
        ));
    }
    if sizes.tensor > 1 && !rules.has_splits() {
        return Err(Error::invalid(message!(
            "{} needs {} with a [[split]] for each tensor to cut",
            Setting::Tp.to(sizes.tensor),
            Setting::Rules
        )));
    }
    let weights: Vec<_> = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model())
        .collect();
    let names: Vec<_> = weights.iter().map(|weight| weight.name.clone()).collect();
    let stages = match sizes.pipeline {
        1 => vec![0; names.len()],
        count => stages_of(&names, rules, count, notes)?,
    };
    let placed: HashMap<_, _> = weights
        .iter()
        .zip(stages)
        .map(|(weight, stage)| (&weight.name, (weight, stage)))
        .collect();
    let mut listings = Vec::new();
    for Entry {
        name, tensor, role, ..
    } in &checkpoint.entries
    {
        let subject = match role {
            Role::State { of, .. } => of,
            _ => name,
        };
        let Some(&(weight, stage)) = placed.get(subject) else {
            continue;
        };
        let cut = rules.cut_for_writing(&weight.name, weight.tensor.ndim(), sizes.tensor)?;
        let cut = match cut {
            Some(cut) if tensor.shape() == weight.tensor.shape() => cut,
            _ => Cut::whole(sizes.tensor),
        };
        let layout = layout_of(&cut, tensor, sizes.data).map_err(|error| error.in_tensor(name))?;
        listings.push(Listing {
            stage,
            name: name.clone(),
            layout,
            shape: Some(tensor.shape().into()),
        });
    }
    Strategy::new(listings)
}

fn stages_of(names: &[String], rules: &Rules, count: u32, notes: &Notes) -> Result<Vec<u32>> {
    let mut stages = Vec::new();
    let mut guessed = Vec::new();
    for placed in rules.stages_of(names, count)? {
        // A place in the list may mean nothing: a file that is sorted by name has `lm_head` before `model.layers`.
        let is_in = |modules: &[&str]| {
            !placed.is_layer && placed.name.split('.').any(|part| modules.contains(&part))
        };
        if is_in(&HEADS) {
            stages.push(count - 1);
        } else if is_in(&EMBEDDINGS) {
            stages.push(0);
        } else {
            stages.push(placed.stage);
            if !placed.is_layer {
                guessed.push(placed);
            }
        }
    }
    if guessed.len() > 1 && guessed.iter().all(|other| other.stage == guessed[0].stage) {
        let names = some_of(&guessed.iter().map(|other| &other.name).collect::<Vec<_>>());
        notes.warn(format!(
            "by their place in the checkpoint, these all go to stage {}: {names}",
            guessed[0].stage
        ));
    }
    Ok(stages)
}

fn layout_of(cut: &Cut, tensor: &Tensor, replicas: Rank) -> Result<Layout> {
    if let Some(why) = tensor.refusal() {
        return Err(why.clone());
    }
    if cut.parts().len() > 1 {
        return Err(Error::unsupported(
            "a strategy gives each rank one block, so it cannot cut fused `parts` apart",
        ));
    }
    let mut tensor_map = vec![Vec::new(); tensor.ndim()];
    for (dim, axes) in cut.dims() {
        // A grid numbers its axes from the left, and a device matrix from the right.
        tensor_map[*dim] = axes
            .iter()
            .map(|axis| cut.grid().len() - 1 - axis)
            .collect();
    }
    let mut device_matrix = cut.grid().to_vec();
    if replicas > 1 {
        device_matrix.insert(0, replicas);
    }
    let layout = Layout::new(&device_matrix, &tensor_map)?;
    layout.check(tensor.shape())?;
    Ok(layout)
}
