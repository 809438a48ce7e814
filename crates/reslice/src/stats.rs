//! What the values of a checkpoint look like, and where the bad ones lie.

use std::collections::BTreeMap;

use reslice_core::{Entry, Error, Location, Rank, Result, State, Tensor};
use reslice_exec::{Moments, Summary};
use reslice_plan::{Choice, StridedCopy, lower};
use serde::Serialize;

use crate::Options;
use crate::job::Job;

/// Statistics of every tensor of a save.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The save.
    pub path: String,
    /// Whether no tensor holds a NaN or an infinity.
    pub ok: bool,
    /// In the model's order.
    pub tensors: Vec<TensorStats>,
    /// What the user may not expect.
    pub warnings: Vec<String>,
}

/// Statistics of one tensor. The two halves of a complex or packed element count as two numbers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorStats {
    /// Its name.
    pub name: String,
    /// torch's name for its dtype.
    pub dtype: &'static str,
    /// Its shape.
    pub shape: Vec<u64>,
    /// How many NaNs it holds.
    pub nan: u64,
    /// How many infinities it holds.
    pub inf: u64,
    /// Whether it has elements, and all are zero.
    pub all_zero: bool,
    /// The least finite number, if there is one.
    pub min: Option<f64>,
    /// The greatest finite number.
    pub max: Option<f64>,
    /// The mean of the finite numbers.
    pub mean: Option<f64>,
    /// The Euclidean norm of the finite numbers.
    pub norm: f64,
    /// The files that hold its NaNs and infinities; if it is all zero, all that hold it.
    pub holders: Vec<Holder>,
}

/// A file that holds suspect elements of a tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// The rank that wrote it, where one did.
    pub rank: Option<Rank>,
    /// Its path or URL.
    pub file: String,
    /// How many of the tensor's NaNs it holds.
    pub nan: u64,
    /// How many of the tensor's infinities it holds.
    pub inf: u64,
}

/// Reads every tensor of `source`, by default the optimizer's too.
pub fn stats(source: &Location, options: &Options) -> Result<Stats> {
    Job::run(options, &[source], |job| {
        let (save, checkpoint) = job.open(source, State::All)?;
        let entries = job.readable(checkpoint.entries);
        if entries.is_empty() {
            return Err(Error::invalid(format!(
                "no tensor of {} is selected and can be read",
                save.path
            )));
        }
        let rows: Vec<_> = entries
            .iter()
            .map(|entry| vec![entry.tensor.clone()])
            .collect();
        let parts = job
            .executor
            .scan(&rows, &Choice::default(), &Gathering(&entries))?;
        let one = |(entry, part): (&Entry, Result<Option<Part>>)| {
            part.and_then(|part| TensorStats::new(entry, part.unwrap_or_default()))
                .map_err(|error| error.in_tensor(&entry.name))
        };
        let tensors = entries
            .iter()
            .zip(parts)
            .map(one)
            .collect::<Result<Vec<_>>>()?;
        let ok = tensors.iter().all(|tensor| tensor.nan + tensor.inf == 0);
        Ok(Stats {
            path: save.path.to_string(),
            ok,
            tensors,
            warnings: job.notes().warnings(),
        })
    })
}

/// NaNs and infinities, by rank and file.
type Blame = BTreeMap<(Option<Rank>, String), (u64, u64)>;

#[derive(Default)]
struct Part {
    moments: Moments,
    blame: Blame,
}

struct Gathering<'a>(&'a [Entry]);

impl Summary for Gathering<'_> {
    type Part = Part;

    fn of(&self, row: usize, first: u64, blocks: &[&[u8]]) -> Part {
        let tensor = &self.0[row].tensor;
        let moments = Moments::of(tensor.dtype(), blocks[0]);
        let blame =
            (moments.nan + moments.infinite > 0).then(|| blame(tensor, first, blocks[0], &moments));
        Part {
            moments,
            blame: blame.unwrap_or_default(),
        }
    }

    fn join(&self, mut before: Part, after: Part) -> Part {
        for (holder, (nan, inf)) in after.blame {
            let counts = before.blame.entry(holder).or_default();
            *counts = (counts.0 + nan, counts.1 + inf);
        }
        Part {
            moments: before.moments.join(after.moments),
            ..before
        }
    }
}

/// Traces the bad numbers of a block back to the copies that brought them.
fn blame(tensor: &Tensor, first: u64, block: &[u8], moments: &Moments) -> Blame {
    let (size, mut numbers) = (tensor.dtype().size(), Vec::new());
    let count = block.len() as u64 / size;
    let work = lower(tensor, first..first + count, &Choice::compare_nothing());
    let copies = work.map(|work| work.copies).unwrap_or_default();
    if let [only] = copies.as_slice() {
        return [(holder(only), (moments.nan, moments.infinite))].into();
    }
    tensor.dtype().widen(block, &mut numbers);
    let (mut counts, mut last) = (vec![(0, 0); copies.len()], 0);
    for (index, number) in numbers
        .iter()
        .enumerate()
        .filter(|(_, number)| !number.is_finite())
    {
        let offset = index as u64 / (numbers.len() as u64 / count) * size;
        // Bad numbers come in runs, so the search starts where the last one ended.
        let Some(found) = (last..copies.len())
            .chain(0..last)
            .find(|&copy| copies[copy].writes(offset))
        else {
            continue;
        };
        *if number.is_nan() {
            &mut counts[found].0
        } else {
            &mut counts[found].1
        } += 1;
        last = found;
    }
    let mut blame = Blame::new();
    for (copy, (nan, inf)) in copies
        .iter()
        .zip(counts)
        .filter(|(_, counts)| *counts != (0, 0))
    {
        let total = blame.entry(holder(copy)).or_default();
        *total = (total.0 + nan, total.1 + inf);
    }
    blame
}

fn holder(copy: &StridedCopy) -> (Option<Rank>, String) {
    (copy.rank, copy.source.name().into())
}

impl TensorStats {
    fn new(Entry { name, tensor, .. }: &Entry, Part { moments, mut blame }: Part) -> Result<Self> {
        let finite = |number: f64| (moments.finite > 0).then_some(number);
        let all_zero = (moments.min, moments.max, moments.nan + moments.infinite) == (0.0, 0.0, 0);
        if all_zero {
            let copies = lower(
                tensor,
                0..tensor.element_count(),
                &Choice::compare_nothing(),
            )?
            .copies;
            blame = copies
                .iter()
                .filter(|copy| copy.source.location().is_some())
                .map(|copy| (holder(copy), (0, 0)))
                .collect();
        }
        Ok(Self {
            name: name.clone(),
            dtype: tensor.dtype().name(),
            shape: tensor.shape().to_vec(),
            nan: moments.nan,
            inf: moments.infinite,
            all_zero,
            min: finite(moments.min),
            max: finite(moments.max),
            mean: finite(moments.sum / moments.finite as f64),
            norm: moments.sum_of_squares.sqrt(),
            holders: blame
                .into_iter()
                .map(|((rank, file), (nan, inf))| Holder {
                    rank,
                    file,
                    nan,
                    inf,
                })
                .collect(),
        })
    }
}
