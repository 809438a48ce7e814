//! What the values of a checkpoint look like, and where the bad ones lie.

use std::collections::BTreeMap;

use reslice_core::{Entry, Error, Location, Rank, Result, State, Tensor};
use reslice_exec::{Moments, Summary};
use reslice_plan::{Choice, StridedCopy, lower, outline};
use serde::Serialize;

use super::verify::readable;
use crate::Options;
use crate::request::ReadRequest;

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
    let request = ReadRequest::new(options)?;
    request.runtime.run(&[source], |context| {
        let (save, checkpoint) = request.open(source, State::All)?;
        let entries = readable(checkpoint.entries, &context.notes);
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
        let parts = context
            .executor
            .scan(&rows, &Choice::default(), &Statistics(&entries))?;
        let mut tensors = Vec::new();
        for (entry, part) in entries.iter().zip(parts) {
            let stats = part.and_then(|part| TensorStats::new(entry, part.unwrap_or_default()));
            tensors.push(stats.map_err(|error| error.in_tensor(&entry.name))?);
        }
        let ok = tensors.iter().all(|tensor| tensor.nan + tensor.inf == 0);
        Ok(Stats {
            path: save.path.to_string(),
            ok,
            tensors,
            warnings: context.notes.warnings(),
        })
    })
}

/// The bad numbers, by the rank and the file that hold them.
type Holders = BTreeMap<(Option<Rank>, String), BadNumbers>;

#[derive(Clone, Copy, Default)]
struct BadNumbers {
    nan: u64,
    inf: u64,
}

impl BadNumbers {
    fn add(&mut self, other: Self) {
        self.nan += other.nan;
        self.inf += other.inf;
    }
}

/// What is known of some blocks of a tensor.
#[derive(Default)]
struct Part {
    moments: Moments,
    holders: Holders,
}

struct Statistics<'a>(&'a [Entry]);

impl Summary for Statistics<'_> {
    type Part = Part;

    fn of(&self, row: usize, first: u64, blocks: &[&[u8]]) -> Part {
        let tensor = &self.0[row].tensor;
        let moments = Moments::of(tensor.dtype(), blocks[0]);
        let mut holders = Holders::new();
        if moments.nan + moments.infinite > 0 {
            holders = trace(tensor, first, blocks[0], &moments);
        }
        Part { moments, holders }
    }

    fn join(&self, mut before: Part, after: Part) -> Part {
        for (holder, bad) in after.holders {
            before.holders.entry(holder).or_default().add(bad);
        }
        before.moments = before.moments.join(after.moments);
        before
    }
}

/// Traces the bad numbers of a block back to the copies that brought them.
fn trace(tensor: &Tensor, first: u64, block: &[u8], moments: &Moments) -> Holders {
    let size = tensor.dtype().size();
    let count = block.len() as u64 / size;
    let Ok(work) = lower(tensor, first..first + count, &Choice::compare_nothing()) else {
        // The block has just been read this way, so the counts stand even if no holder can be named.
        return Holders::new();
    };
    let copies = work.copies;
    if let [only] = copies.as_slice() {
        let bad = BadNumbers {
            nan: moments.nan,
            inf: moments.infinite,
        };
        return [(holder(only), bad)].into();
    }
    let mut numbers = Vec::new();
    tensor.dtype().widen(block, &mut numbers);
    let numbers_per_element = numbers.len() as u64 / count;
    let mut counts = vec![BadNumbers::default(); copies.len()];
    let mut last = 0;
    for (index, number) in numbers.iter().enumerate() {
        if number.is_finite() {
            continue;
        }
        let offset = index as u64 / numbers_per_element * size;
        // Bad numbers come in runs, so the search starts where the last one ended.
        let mut order = (last..copies.len()).chain(0..last);
        let Some(found) = order.find(|&copy| copies[copy].writes(offset)) else {
            continue;
        };
        if number.is_nan() {
            counts[found].nan += 1;
        } else {
            counts[found].inf += 1;
        }
        last = found;
    }
    let mut holders = Holders::new();
    for (copy, bad) in copies.iter().zip(counts) {
        if bad.nan + bad.inf > 0 {
            holders.entry(holder(copy)).or_default().add(bad);
        }
    }
    holders
}

/// Every file that holds a part of `tensor`.
fn all_holders(tensor: &Tensor) -> Result<Holders> {
    let mut holders = Holders::new();
    outline(tensor, &Choice::compare_nothing())?.for_each_copy(&mut |copy| {
        if copy.source.location().is_some() {
            holders.insert(holder(copy), BadNumbers::default());
        }
    });
    Ok(holders)
}

fn holder(copy: &StridedCopy) -> (Option<Rank>, String) {
    (copy.rank, copy.source.name().into())
}

impl TensorStats {
    fn new(entry: &Entry, part: Part) -> Result<Self> {
        let tensor = &entry.tensor;
        let moments = part.moments;
        let finite = |number: f64| (moments.finite > 0).then_some(number);
        let all_zero =
            moments.min == 0.0 && moments.max == 0.0 && moments.nan + moments.infinite == 0;
        let holders = if all_zero {
            all_holders(tensor)?
        } else {
            part.holders
        };
        let holders = holders.into_iter().map(|((rank, file), bad)| Holder {
            rank,
            file,
            nan: bad.nan,
            inf: bad.inf,
        });
        Ok(Self {
            name: entry.name.clone(),
            dtype: tensor.dtype().name(),
            shape: tensor.shape().to_vec(),
            nan: moments.nan,
            inf: moments.infinite,
            all_zero,
            min: finite(moments.min),
            max: finite(moments.max),
            mean: finite(moments.sum / moments.finite as f64),
            norm: moments.sum_of_squares.sqrt(),
            holders: holders.collect(),
        })
    }
}
