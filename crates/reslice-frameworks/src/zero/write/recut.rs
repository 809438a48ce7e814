//! Pipeline, tensor-parallel, MoE and stage 0 saves. Whole tensors do not say which rank holds what of these, so the
//! save is opened again, and its shards are cut anew as they lie.

use reslice_core::{Checkpoint, Entry, Error, Result, SideFile, State};
use reslice_discovery::Need;

use super::source::{self, Content, Item, Shard, Source};
use crate::zero::job::{Job, inert_entries};
use crate::zero::opened::Opened;
use crate::zero::read;
use crate::zero::state_dict::{Origin, Slot, slots_of_each_rank};
use crate::{ReadOptions, WriteOptions};

const KINDS: &str = "pipeline, tensor-parallel, MoE and stage 0 saves";

pub(super) fn source(checkpoint: &Checkpoint, job: Job, options: &WriteOptions) -> Result<Source> {
    let Some(save) = &options.source else {
        return Err(Error::unsupported(format!(
            "{KINDS} are only resharded from their files, not from tensors in memory"
        )));
    };
    if job.is_universal {
        return Err(Error::unsupported(format!(
            "{}: a Universal checkpoint of a pipeline or tensor-parallel job cannot become ZeRO again; reshard the \
             ZeRO save",
            save.path
        )));
    }
    let run = Opened::open(&save.path, Need::Tensors(State::All))?;
    let slots = slots_of_each_rank(&run)?;
    if options.has_edits {
        refuse_edits(checkpoint, &run, &slots, options)?;
    }

    let is_without_zero = run.first().optimizer.is_none() && !run.has_placeholders();
    let has_own_module = run.is_pipeline() || run.has_experts() || is_without_zero;
    let mut shards = Vec::new();
    for (mp, shard) in run.shards.iter().enumerate() {
        let module = if has_own_module {
            None
        } else {
            Some(items(&run, &slots[mp])?)
        };
        let optimizer = shard.optimizer.as_ref();
        shards.push(Shard {
            engine: shard.model.root.clone(),
            module,
            optimizer: optimizer
                .map(|it| inert_entries(&it.zero))
                .unwrap_or_default(),
            groups: optimizer.map(|it| it.groups.clone()),
        });
    }
    let mut whole_files = Vec::new();
    for name in run.files.names().filter(|name| !name.marks_a_tag()) {
        let location = run.files.need(name, String::new)?;
        let path = location.name();
        whole_files.push(SideFile { path, location });
    }
    Ok(Source {
        name: source::name(options),
        given_config: source::given_config(&job.config(), options)?,
        job,
        dp: Some(run.grid.dp),
        pp: run.grid.pp,
        tp: run.grid.tp,
        is_pipeline: run.is_pipeline(),
        shards,
        whole_files,
    })
}

/// Fails unless the checkpoint is as it was read. Rules that only join slices change nothing.
fn refuse_edits(
    checkpoint: &Checkpoint,
    run: &Opened,
    slots: &[Vec<Slot>],
    options: &WriteOptions,
) -> Result<()> {
    let read_options = ReadOptions {
        state: State::All,
        rules: options.rules.clone(),
        exclude_frozen: options.exclude_frozen,
        ..ReadOptions::default()
    };
    let as_read = read::entries(run, slots, &read_options)?;
    let mut listed = options
        .changes
        .left_out
        .iter()
        .chain(&options.changes.reshaped);
    let differing = as_read.iter().enumerate().find(|(index, old)| {
        let new = checkpoint.entries.get(*index);
        !new.is_some_and(|new| is_alike(old, new))
    });
    match listed.next().or(differing.map(|(_, old)| &old.name)) {
        Some(name) => Err(Error::unsupported(format!(
            "an edit has changed {name}, but {KINDS} are only resharded unchanged; leave the edits out, or use convert"
        ))),
        None => Ok(()),
    }
}

fn is_alike(old: &Entry, new: &Entry) -> bool {
    old.name == new.name
        && old.parameter == new.parameter
        && old.tensor.dtype() == new.tensor.dtype()
        && old.tensor.shape() == new.tensor.shape()
}

/// The state dict of one tensor-parallel rank.
fn items(run: &Opened, slots: &[Slot]) -> Result<Vec<Item>> {
    let mut items = Vec::with_capacity(slots.len());
    for slot in slots {
        let dtype = slot.working_dtype(&run.config);
        let content = match &slot.origin {
            Origin::Trained(master) => match slot.saved_tensor() {
                // The job's own working copy is half the bytes to read.
                Some(saved) if !run.has_placeholders() && saved.shape() == master.shape() => {
                    Content::Trained(saved)
                }
                _ => Content::Trained(master.cast(dtype)?),
            },
            Origin::Frozen(tensor) => Content::Frozen(tensor.clone()),
            Origin::Buffer(tensor) => Content::Buffer(tensor.clone()),
            Origin::Alias(owner) => Content::Alias(slots[*owner].name.clone()),
            Origin::Excluded | Origin::Lost => Content::Absent,
            Origin::NotATensor => Content::Other(slot.saved.clone().unwrap_or_default()),
        };
        let name = slot.name.clone();
        items.push(Item {
            name,
            content,
            dtype,
        });
    }
    Ok(items)
}
