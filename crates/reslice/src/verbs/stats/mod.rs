//! What the values of a checkpoint look like, and where the bad ones lie.

pub(super) mod finite;
mod search;

use std::collections::BTreeMap;

use reslice_core::{Checkpoint, DType, Entry, Error, Location, Rank, Result, State, Tensor};
use reslice_discovery::Save;
use reslice_exec::{Moments, Summary};
use reslice_plan::{Choice, StridedCopy, lower, outline};
use serde::Serialize;

pub use self::search::Search;
use super::diff::coordinates;
use super::verify::readable;
use crate::Options;
use crate::context::Context;
use crate::request::StatsRequest;

/// Elements that are widened at a time.
const CHUNK: usize = 2048;

/// Statistics of every tensor of a save.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The save. With [`Options::first_bad`] it is the first bad one, or else the newest.
    pub path: String,
    /// Whether no tensor holds a NaN or an infinity. With [`Options::first_bad`], those that are
    /// [on purpose](TensorStats::inf_on_purpose) do not count.
    pub ok: bool,
    /// In the model's order.
    pub tensors: Vec<TensorStats>,
    /// With [`Options::first_bad`]: what the search has shown.
    pub search: Option<Search>,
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
    /// The index of its first NaN or infinity.
    pub first_at: Option<Vec<u64>>,
    /// Whether it has infinities that a sound job would save, as an attention mask has, and no NaN.
    pub inf_on_purpose: bool,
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
///
/// With [`Options::first_bad`], `source` is a run, and this bisects its saves for the first with a NaN or an infinity.
pub fn stats(source: &Location, options: &Options) -> Result<Stats> {
    let StatsRequest { read, first_bad } = StatsRequest::new(options)?;
    read.runtime.run(&[source], |context| {
        if first_bad {
            return search::first_bad(&read, context, source);
        }
        let (save, checkpoint) = read.open(source, State::All)?;
        let tensors = measure(context, &selected(checkpoint, &save, context)?)?;
        let ok = tensors.iter().all(|tensor| tensor.nan + tensor.inf == 0);
        Ok(Stats {
            path: save.path.to_string(),
            ok,
            tensors,
            search: None,
            warnings: context.notes.warnings(),
        })
    })
}

/// The entries that have values. With none, nothing could be said of `save`.
pub(super) fn selected(
    checkpoint: Checkpoint,
    save: &Save,
    context: &Context,
) -> Result<Vec<Entry>> {
    let entries = readable(checkpoint.entries, &context.notes);
    if entries.is_empty() {
        return Err(Error::invalid(format!(
            "no tensor of {} is selected and can be read",
            save.path
        )));
    }
    Ok(entries)
}

fn measure(context: &Context, entries: &[Entry]) -> Result<Vec<TensorStats>> {
    let rows: Vec<_> = entries
        .iter()
        .map(|entry| vec![entry.tensor.clone()])
        .collect();
    let parts = context
        .executor
        .scan(&rows, &Choice::default(), &Statistics(entries))?;
    let mut tensors = Vec::new();
    for (entry, part) in entries.iter().zip(parts) {
        let stats = part.and_then(|part| TensorStats::new(entry, part.unwrap_or_default()));
        tensors.push(stats.map_err(|error| error.in_tensor(&entry.name))?);
    }
    Ok(tensors)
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
    /// The flat index of the first bad number.
    first_bad: Option<u64>,
    has_plus_inf: bool,
}

struct Statistics<'a>(&'a [Entry]);

impl Summary for Statistics<'_> {
    type Part = Part;

    fn of(&self, row: usize, first: u64, blocks: &[&[u8]]) -> Part {
        let tensor = &self.0[row].tensor;
        let moments = Moments::of(tensor.dtype(), blocks[0]);
        let mut part = Part {
            moments,
            ..Part::default()
        };
        if moments.nan + moments.infinite > 0 {
            let find = |test| position(tensor.dtype(), blocks[0], test);
            part.holders = trace(tensor, first, blocks[0], &moments);
            part.first_bad = find(|number| !number.is_finite()).map(|index| first + index);
            part.has_plus_inf =
                moments.infinite > 0 && find(|number| number == f64::INFINITY).is_some();
        }
        part
    }

    fn join(&self, mut before: Part, after: Part) -> Part {
        for (holder, bad) in after.holders {
            before.holders.entry(holder).or_default().add(bad);
        }
        before.moments = before.moments.join(after.moments);
        before.first_bad = before.first_bad.or(after.first_bad);
        before.has_plus_inf |= after.has_plus_inf;
        before
    }
}

/// The index of the first element of `block` with a number that passes `test`.
fn position(dtype: DType, block: &[u8], test: fn(f64) -> bool) -> Option<u64> {
    let size = dtype.size() as usize;
    let mut numbers = Vec::new();
    for (index, chunk) in block.chunks(CHUNK * size).enumerate() {
        numbers.clear();
        dtype.widen(chunk, &mut numbers);
        if let Some(found) = numbers.iter().position(|&number| test(number)) {
            let numbers_per_element = numbers.len() / (chunk.len() / size);
            return Some((index * CHUNK + found / numbers_per_element) as u64);
        }
    }
    None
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
    /// Whether it holds a NaN, or an infinity that is not [on purpose](Self::inf_on_purpose).
    pub fn is_broken(&self) -> bool {
        self.nan + self.inf > 0 && !self.inf_on_purpose
    }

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
        let mut stats = Self {
            name: entry.name.clone(),
            dtype: tensor.dtype().name(),
            shape: tensor.shape().to_vec(),
            nan: moments.nan,
            inf: moments.infinite,
            first_at: part.first_bad.map(|at| coordinates(at, tensor.shape())),
            inf_on_purpose: false,
            all_zero,
            min: finite(moments.min),
            max: finite(moments.max),
            mean: finite(moments.sum / moments.finite as f64),
            norm: moments.sum_of_squares.sqrt(),
            holders: holders.collect(),
        };
        stats.inf_on_purpose = finite::has_inf_on_purpose(entry, &stats, part.has_plus_inf);
        Ok(stats)
    }
}
