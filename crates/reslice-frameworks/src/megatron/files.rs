//! The folders of one iteration, and whether they are all there.

use reslice_core::{Error, Location, Optional, Result, Value};
use reslice_discovery::Folder;

use super::args::Args;
use super::optimizer::{coalesced, rank_files};
use super::pipeline::CHUNK_LIMIT;
use super::ranks::{Place, Ranks};
use crate::common::support::decimal;
use crate::common::tensor_parallel::{self, ABSENT_FILES_SHOWN, ParallelSizes, RANK_LIMIT};

pub(super) const MODEL_FILE: &str = "model_optim_rng.pt";
/// Release 23.04's name, when the optimizer had a file of its own.
const OLD_MODEL_FILE: &str = "model_rng.pt";

pub(crate) fn is_rank_file(name: &str) -> bool {
    matches!(name, MODEL_FILE | OLD_MODEL_FILE)
}

/// The one to three numbers in a rank's folder name.
pub(super) fn rank_numbers(name: &str) -> Option<Vec<u32>> {
    name.strip_prefix("mp_rank_")?
        .split('_')
        .map(decimal)
        .collect::<Option<Vec<_>>>()
        .filter(|it| it.len() <= 3)
}

/// `model0`, `model1` and so on, or nothing for a job without virtual stages.
pub(super) fn chunk_keys(root: &Value) -> Vec<String> {
    (0..CHUNK_LIMIT)
        .map(|it| format!("model{it}"))
        .take_while(|key| root.get(key).is_some())
        .collect()
}

pub(super) struct Iteration {
    folder: Folder,
    /// The lowest rank's file that opens, and its content.
    first: (Location, Value),
    pub(super) args: Args,
    pub(super) ranks: Ranks,
}

impl Iteration {
    pub(super) fn open(location: &Location) -> Result<Self> {
        let folder = Folder::list(location)?;
        let first = open_lowest(&folder)?;
        let args = Args(first.1.get("args").unwrap_or_default());
        let [tp, pp, ep] = sizes_in(&args).unwrap_or_else(|| sizes_by_names(&folder));
        if !(1..=RANK_LIMIT).contains(&tp.saturating_mul(pp).saturating_mul(ep)) {
            let sizes = format!("tp {tp} x pp {pp} x ep {ep}");
            return Err(Error::limit(format!(
                "{}: {sizes} is not within 1 to {RANK_LIMIT} ranks",
                first.0
            )));
        }
        let expert_tp = args.expert_tp().unwrap_or(tp).clamp(1, tp);
        Ok(Self {
            folder,
            first,
            args,
            ranks: Ranks {
                grid: ParallelSizes {
                    tp: tp as u32,
                    pp: pp as u32,
                },
                ep: ep as u32,
                expert_tp: expert_tp as u32,
            },
        })
    }

    pub(super) fn has(&self, place: Place) -> bool {
        self.folder.entry(&self.ranks.folder(place)).is_some()
    }

    pub(super) fn chunks_per_rank(&self) -> u32 {
        chunk_keys(&self.first.1).len().max(1) as u32
    }

    pub(super) fn has_optimizer(&self) -> bool {
        self.first
            .1
            .get("optimizer")
            .is_some_and(|optimizer| !optimizer.is_none())
    }

    pub(super) fn absent_folders(&self) -> Vec<Error> {
        let problem = |place: Place| {
            let folder = self.folder.location.join(self.ranks.folder(place));
            Error::incomplete(format!("{folder} is missing; the job had {}", self.ranks))
        };
        self.ranks
            .places()
            .filter(|place| !self.has(*place))
            .take(ABSENT_FILES_SHOWN)
            .map(problem)
            .collect()
    }

    /// A rank's file and its content, which has a model and is of this iteration and layout.
    pub(super) fn open_rank(&self, place: Place) -> Result<(Location, Value)> {
        let name = self.ranks.folder(place);
        let (first_file, first) = &self.first;
        let is_first = first_file.parent().name() == name;
        let (file, root) = if is_first {
            self.first.clone()
        } else {
            open(&self.folder.location, &name)?
        };
        let model_key = if root.get("model0").is_some() {
            "model0"
        } else {
            "model"
        };
        tensor_parallel::mapping(&root, model_key, &file)?;
        let by_folder = self
            .folder
            .location
            .name()
            .strip_prefix("iter_")
            .and_then(decimal::<u64>);
        let found = root.get("iteration");
        let expected = by_folder
            .map(Value::from)
            .or_else(|| first.get("iteration"));
        if found != expected {
            let [found, expected] = [found, expected].map(Option::unwrap_or_default);
            let like = if by_folder.is_some() {
                "its folder".into()
            } else {
                first_file.to_string()
            };
            return Err(Error::mismatch(format!(
                "{file} is of iteration {found:?}, but {like} of {expected:?}"
            )));
        }
        if sizes_in(&Args(root.get("args").unwrap_or_default())) != sizes_in(&self.args) {
            return Err(Error::mismatch(format!(
                "{file} is from a job with other parallel sizes than {first_file}"
            )));
        }
        Ok((file, root))
    }
}

/// The lowest rank's file that opens. If none does, the fault is the lowest rank's.
fn open_lowest(iteration: &Folder) -> Result<(Location, Value)> {
    let location = &iteration.location;
    let mut first_fault = None;
    for name in iteration
        .folders()
        .filter(|name| rank_numbers(name).is_some())
    {
        let opened = open(location, name);
        if let Err(fault) = &opened {
            first_fault.get_or_insert_with(|| fault.clone());
        }
        if let Some(file) = opened.optional()? {
            return Ok(file);
        }
    }
    Err(first_fault
        .unwrap_or_else(|| Error::incomplete(format!("{location} has no mp_rank folder"))))
}

fn open(iteration: &Location, rank_folder: &str) -> Result<(Location, Value)> {
    let [usual, old] =
        [MODEL_FILE, OLD_MODEL_FILE].map(|name| iteration.join(rank_folder).join(name));
    match tensor_parallel::open(&usual) {
        Ok(root) => Ok((usual, root)),
        Err(_) if !usual.is_file()? && old.is_file()? => {
            tensor_parallel::open(&old).map(|root| (old, root))
        }
        Err(problem) => Err(problem),
    }
}

/// The tensor-, pipeline- and expert-parallel sizes.
fn sizes_in(args: &Args) -> Option<[u64; 3]> {
    let tp = args
        .count("tensor_model_parallel_size")
        .or_else(|| args.count("model_parallel_size"))?;
    let size = |name| args.count(name).unwrap_or(1);
    Some([
        tp,
        size("pipeline_model_parallel_size"),
        size("expert_model_parallel_size"),
    ])
}

/// Without `args`, a second number is taken for a stage. The reader refuses that for a model with experts.
fn sizes_by_names(folder: &Folder) -> [u64; 3] {
    let mut sizes = [1; 3];
    for numbers in folder.folders().filter_map(rank_numbers) {
        for (size, number) in sizes.iter_mut().zip(numbers) {
            *size = (u64::from(number) + 1).max(*size);
        }
    }
    sizes
}

/// The distributed optimizer keeps its tensors in a file beside the rank's own.
pub(super) fn check_distributed_optimizer(file: &Location, root: &Value) -> Result<()> {
    if !rank_files::is_distributed(&root.get("optimizer").unwrap_or_default()) {
        return Ok(());
    }
    tensor_parallel::open(&file.parent().join(coalesced::FILE)).map(drop)
}
