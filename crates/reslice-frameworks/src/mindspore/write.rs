//! Describes one `.ckpt`, or a file for each rank of a strategy.

use std::collections::{BTreeMap, HashSet};

use reslice_conventions::mindspore as convention;
use reslice_core::{
    Allow, Checkpoint, Entry, Error, Notes, Output, OutputFile, Rank, Result, Role, Segment,
    Setting, Slices, Span, Tensor, message,
};
use reslice_layout::Strategy;
use reslice_mindspore_ckpt::{Options, type_name};

use super::contents::{FORMAT, FORMAT_KEY, OWN_KEYS};
use super::names::{Format, RANK, split_position};
use super::origin::Origin;
use super::{NAME, strategy};
use crate::common::support::some_of;
use crate::common::tensor_parallel::lose_run;
use crate::{WriteOptions, Writer};

/// MindFormers' note, in each rank folder, of the file to resume from.
pub(super) const META: &str = "meta.json";
/// The most ranks times tensors that one job describes.
const PIECE_LIMIT: u64 = 1 << 24;

pub(super) const CKPT: Writer = Writer {
    extensions: &["ckpt"],
    settings: &[Setting::Name],
    convert: Some(|checkpoint, _, _| {
        let tensors: Vec<_> = checkpoint
            .entries
            .iter()
            .map(|entry| (entry.name.as_str(), entry.tensor.clone()))
            .collect();
        Ok(Output::single(
            Encoder::new(checkpoint, Format::Ckpt).segments(&tensors)?,
        ))
    }),
    reshard: Some(|checkpoint, options, notes| {
        rank_files(checkpoint, Format::Ckpt, options, notes)
    }),
    is_flat: true,
    ..Writer::named(NAME)
};

pub(super) const SAFETENSORS: Writer = Writer {
    settings: &[Setting::Name],
    reshard: Some(|checkpoint, options, notes| {
        rank_files(checkpoint, Format::Safetensors, options, notes)
    }),
    is_flat: true,
    ..Writer::named("safetensors")
};

/// Describes files of one format that carry a checkpoint's strings.
pub(super) struct Encoder {
    format: Format,
    texts: BTreeMap<String, String>,
    crc: bool,
    /// The ranks of a stage have equal headers, which are then kept once.
    last_header: Option<(Vec<u8>, Span)>,
}

impl Encoder {
    pub(super) fn new(checkpoint: &Checkpoint, format: Format) -> Self {
        let names: HashSet<&str> = checkpoint
            .entries
            .iter()
            .map(|entry| entry.name.as_str())
            .chain(OWN_KEYS)
            .collect();
        let mut texts = checkpoint.extras.metadata.clone();
        texts.retain(|key, _| !names.contains(key.as_str()));
        if format == Format::Safetensors {
            texts.insert(FORMAT_KEY.into(), FORMAT.into());
        }
        let crc = Origin::of(&checkpoint.extras.training.remainder).has_crc;
        Self {
            format,
            texts,
            crc,
            last_header: None,
        }
    }

    pub(super) fn segments(&mut self, tensors: &[(&str, Tensor)]) -> Result<Vec<Segment>> {
        if let Some((name, why)) = tensors
            .iter()
            .find_map(|(name, tensor)| Some((name, tensor.refusal()?)))
        {
            return Err(why.clone().in_tensor(name));
        }
        if self.format == Format::Ckpt {
            let options = Options {
                texts: self.texts.clone().into_iter().collect(),
                crc: self.crc,
                ..Options::default()
            };
            return reslice_mindspore_ckpt::describe(
                tensors.iter().map(|(name, tensor)| (*name, tensor)),
                &options,
            );
        }
        let mut segments = reslice_safetensors::describe(tensors.iter().cloned(), &self.texts)?;
        if let Some(Segment::Literal(header)) = segments.first() {
            let same = self.last_header.take().filter(|(last, _)| last == header);
            let kept =
                same.unwrap_or_else(|| (header.clone(), Span::memory("a header", header.clone())));
            segments[0] = Segment::Copied(self.last_header.insert(kept).1.clone());
        }
        Ok(segments)
    }
}

fn rank_files(
    checkpoint: &Checkpoint,
    format: Format,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    refuse_other_layouts(options)?;
    let strategy = options
        .to_strategy
        .as_ref()
        .map(strategy::open)
        .transpose()?;
    let ranks = match (&strategy, options.rank) {
        (None, Some(rank @ 1..)) => {
            return Err(Error::invalid(message!(
                "there is no rank {rank}: without {}, rank 0 gets all",
                Setting::ToStrategy
            )));
        }
        (None, _) => vec![0],
        (Some(_), Some(rank)) => vec![rank],
        (Some(strategy), None) => strategy
            .stages()
            .iter()
            .flat_map(|&stage| strategy.ranks_of(stage))
            .collect(),
    };
    if ranks.len() as u64 * checkpoint.entries.len() as u64 > PIECE_LIMIT {
        let size = format!(
            "{} ranks x {} tensors",
            ranks.len(),
            checkpoint.entries.len()
        );
        return Err(Error::limit(message!(
            "{size} is over the limit of {PIECE_LIMIT} for one job; use {}",
            Setting::Rank
        )));
    }
    report_losses(checkpoint, format, notes);
    if let Some(strategy) = &strategy
        && options.stage.is_none()
    {
        check_fit(checkpoint, strategy, options, notes)?;
        warn_of_unlisted_state(checkpoint, strategy, notes);
    }
    let naming = Naming::new(checkpoint, format, options)?;
    let mut encoder = Encoder::new(checkpoint, format);
    let mut slices = Slices::default();
    let mut files = Vec::new();
    let mut idle = Vec::new();
    for rank in ranks {
        let pieces = match &strategy {
            Some(strategy) => strategy::pieces(&checkpoint.entries, strategy, rank)?,
            None => checkpoint
                .entries
                .iter()
                .map(|entry| (entry, entry.tensor.clone()))
                .collect(),
        };
        // MindSpore refuses a file without tensors.
        if pieces.is_empty() {
            idle.push(rank);
            continue;
        }
        let tensors: Vec<_> = pieces
            .into_iter()
            .map(|(entry, piece)| (entry.name.as_str(), piece))
            .collect();
        let mut segments = encoder.segments(&tensors)?;
        slices.share(&mut segments);
        let path = format!("rank_{rank}/{}", naming.file(rank));
        files.push(OutputFile::new(path, segments).of_rank(rank));
        files.extend(naming.meta(rank));
    }
    if files.is_empty() {
        return Err(Error::invalid(format!(
            "the strategy gives none of these tensors to rank {}",
            some_of(&idle)
        )));
    }
    if !idle.is_empty() && options.stage.is_none() {
        notes.warn(format!(
            "no file for rank {}, to which the strategy gives none of these tensors",
            some_of(&idle)
        ));
    }
    Ok(Output { files })
}

fn refuse_other_layouts(options: &WriteOptions) -> Result<()> {
    options.refuse(&[Setting::WorldSize, Setting::ZeroStage, Setting::DsConfig, Setting::Tp, Setting::Pp],
 message!("MindSpore ranks: they are cut by {}, and `reslice strategy make` writes a strategy for {} and {}", Setting::ToStrategy, Setting::Tp, Setting::Pp))
}

fn report_losses(checkpoint: &Checkpoint, format: Format, notes: &Notes) {
    let unknown = checkpoint
        .entries
        .iter()
        .find(|entry| type_name(entry.tensor.dtype()).is_none());
    if let Some(entry) = unknown
        && format == Format::Safetensors
    {
        notes.warn(format!(
            "MindSpore cannot load {}, the dtype of {}",
            entry.tensor.dtype(),
            entry.name
        ));
    }
    // A MindSpore run has its counters among the tensors.
    if checkpoint.extras.training.remainder.of(NAME).is_none() {
        lose_run(checkpoint, &[], "MindSpore ranks hold only tensors", notes);
    }
}

fn check_fit(
    checkpoint: &Checkpoint,
    strategy: &Strategy,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<()> {
    let names: HashSet<&str> = checkpoint
        .entries
        .iter()
        .map(|entry| entry.name.as_str())
        .collect();
    let is_weight = |name: &str| convention::role(name, |of| strategy.get(of).is_some()).is_model();
    let listed = strategy.tensors().iter().map(|listed| listed.name.as_str());
    let lacking: Vec<_> = listed
        .filter(|name| !names.contains(name) && is_weight(name))
        .collect();
    let has_weights = checkpoint.entries.iter().any(|entry| entry.role.is_model());
    if has_weights && !lacking.is_empty() && !names.iter().any(|name| strategy.get(name).is_some())
    {
        let fault = message!(
            "{} cuts none of these tensors; it lists others: {}",
            Setting::ToStrategy,
            some_of(&lacking)
        );
        notes.refuse(Allow::Missing, Error::mismatch(fault))?;
    } else if !lacking.is_empty() {
        notes.warn(message!(
            "{} lists weights that the output will lack: {}",
            Setting::ToStrategy,
            some_of(&lacking)
        ));
    }
    let stages: Vec<_> = strategy.stages().iter().collect();
    if stages.len() as Rank * strategy.width() != strategy.world_size() {
        let fault = message!(
            "{} describes only stage {}, so other stages get no files and their tensors go whole to its ranks",
            Setting::ToStrategy,
            some_of(&stages)
        );
        match options.rank {
            Some(_) => notes.warn(fault),
            None => notes.refuse(Allow::Missing, Error::incomplete(fault))?,
        }
    }
    Ok(())
}

/// MindSpore's own converter writes such state whole too.
fn warn_of_unlisted_state(checkpoint: &Checkpoint, strategy: &Strategy, notes: &Notes) {
    let is_unlisted = |entry: &&Entry| match &entry.role {
        Role::State { of, .. } => {
            strategy::cuts(strategy, of) && strategy.get(&entry.name).is_none()
        }
        _ => false,
    };
    let names: Vec<_> = checkpoint
        .entries
        .iter()
        .filter(is_unlisted)
        .map(|entry| &entry.name)
        .collect();
    if !names.is_empty() {
        notes.warn(message!(
            "every rank gets these whole, since {} cuts their weights but does not list them: {}",
            Setting::ToStrategy,
            some_of(&names)
        ));
    }
}

struct Naming {
    /// With `{rank}` in it, or not.
    name: String,
    /// The epoch and step for `meta.json`, if there is to be one.
    position: Option<(u64, u64)>,
}

impl Naming {
    fn new(checkpoint: &Checkpoint, format: Format, options: &WriteOptions) -> Result<Self> {
        let origin = Origin::of(&checkpoint.extras.training.remainder);
        let own = origin.stem.as_deref();
        let given = options
            .name
            .as_deref()
            .map(|name| name.strip_suffix(format.extension()).unwrap_or(name));
        if let Some(name) = given
            .filter(|name| name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']))
        {
            return Err(Error::invalid(message!(
                "{} {name:?} must be the stem of a file's name, such as 'net{RANK}'",
                Setting::Name
            )));
        }
        let stem = given.or(own).unwrap_or("checkpoint_{rank}");
        let part = options
            .stage
            .map(|stage| format!("_part{stage}"))
            .unwrap_or_default();
        let is_mindformers = origin.has_meta || stem.contains("_rank_{rank}");
        let mut position = None;
        if is_mindformers && options.stage.is_none() {
            let split = split_position(stem).or(own.and_then(split_position));
            position = split.map(|(_, position)| position);
        }
        Ok(Self {
            name: format!("{stem}{part}{}", format.extension()),
            position,
        })
    }

    fn file(&self, rank: Rank) -> String {
        self.name.replace(RANK, &rank.to_string())
    }

    fn meta(&self, rank: Rank) -> Option<OutputFile> {
        let (epoch, step) = self.position?;
        let meta = serde_json::json!({"last_epoch": epoch, "last_step": step, "last_ckpt_file": self.file(rank)});
        Some(
            OutputFile::literal(format!("rank_{rank}/{META}"), meta.to_string())
                .of_rank(rank)
                .marker(),
        )
    }
}
