//! Holds two checkpoints against each other, whatever their formats and world sizes.

use std::collections::{HashMap, HashSet};

use reslice_core::{
    Checkpoint, DType, Entry, Error, Location, Notes, Result, State, Tensor, row_major_strides,
};
use reslice_exec::Summary;
use reslice_plan::Choice;
use reslice_plan::edit::{Globs, select};
use serde::Serialize;

use crate::Options;
use crate::job::Job;

/// Elements that are widened at a time.
const CHUNK: usize = 2048;

/// How two checkpoints differ.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// The first save.
    pub a: String,
    /// The second save.
    pub b: String,
    /// Whether they have the same names, and no tensor differs.
    pub equal: bool,
    /// How many names they have in common.
    pub compared: usize,
    /// Names that only the first has.
    pub only_in_a: Vec<String>,
    /// Names that only the second has.
    pub only_in_b: Vec<String>,
    /// The tensors that differ, the largest difference first.
    pub differences: Vec<Difference>,
    /// What the user may not expect.
    pub warnings: Vec<String>,
}

/// How two tensors of one name differ.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// Their name.
    pub name: String,
    /// `shape`; else `values`; else `dtype`, where that is all.
    pub kind: &'static str,
    /// The dtype on each side.
    pub dtypes: [&'static str; 2],
    /// The shape on each side.
    pub shapes: [Vec<u64>; 2],
    /// How many elements differ.
    pub count: u64,
    /// The largest difference among those. `None` if it is not finite, or if the shapes differ.
    pub max_abs: Option<f64>,
    /// The index of that element.
    pub at: Option<Vec<u64>>,
}

/// Compares the tensors of `a`, after the edits, with those of `b`.
///
/// Elements differ if `|a - b| > atol + rtol * |b|`; two NaNs do not. With no tolerance, dtypes must be equal too, and
/// zeros of one sign. `b` is read with the same `state`, and by `step_b`, `strategy_b` and the cuts of `rules`.
pub fn diff(a: &Location, b: &Location, options: &Options) -> Result<Diff> {
    let tolerance = Tolerance::of(options)?;
    Job::run(options, &[a, b], |job| {
        let (save_a, ours) = job.open(a, State::Model)?;
        let (path_b, theirs) = other_side(job, b)?;
        let by_name: HashMap<_, _> = theirs
            .entries
            .iter()
            .map(|entry| (entry.name.as_str(), &entry.tensor))
            .collect();
        let (common, only_in_a): (Vec<_>, Vec<_>) = ours
            .entries
            .iter()
            .partition(|entry| by_name.contains_key(entry.name.as_str()));
        let pairs: Vec<_> = common
            .iter()
            .map(|entry| (&entry.name, [&entry.tensor, by_name[entry.name.as_str()]]))
            .collect();
        let differences = compare(job, &pairs, tolerance)?;
        let (only_in_a, only_in_b) = (names(only_in_a), unmatched(&theirs, &ours, options)?);
        if ours.entries.is_empty() && only_in_b.is_empty() {
            return Err(Error::invalid(format!(
                "neither {a} nor {b} has a tensor to compare"
            )));
        }
        Ok(Diff {
            a: save_a.path.to_string(),
            b: path_b.to_string(),
            equal: differences.is_empty() && only_in_a.is_empty() && only_in_b.is_empty(),
            compared: pairs.len(),
            only_in_a,
            only_in_b,
            differences,
            warnings: job.notes().warnings(),
        })
    })
}

fn other_side(job: &Job, b: &Location) -> Result<(Location, Checkpoint)> {
    let Options {
        state,
        step_b,
        strategy_b,
        rules,
        control,
        ..
    } = job.options.clone();
    let options = Options {
        state,
        step: step_b,
        strategy: strategy_b,
        rules,
        control,
        threads: Some(1),
        ..Options::default()
    };
    let side = Job::new(&options, &[])?;
    let wanted = side.wanted(State::Model);
    let save = side.finder().for_reading(b, wanted.state)?.save;
    let mut checkpoint = side.read(&save, wanted)?;
    checkpoint.flatten_names();
    job.check_stores()?;
    Ok((save.path, checkpoint))
}

/// The names that only `theirs` has, apart from those that the user's globs leave out.
fn unmatched(theirs: &Checkpoint, ours: &Checkpoint, options: &Options) -> Result<Vec<String>> {
    let known: HashSet<_> = ours.entries.iter().map(|entry| &entry.name).collect();
    let entries = theirs
        .entries
        .iter()
        .filter(|entry| !known.contains(&entry.name))
        .cloned()
        .collect();
    let mut rest = Checkpoint {
        entries,
        ..Checkpoint::default()
    };
    select(
        &mut rest,
        &Globs::new("--include", &options.include)?,
        &Globs::new("--exclude", &options.exclude)?,
        &Notes::default(),
    );
    Ok(names(&rest.entries))
}

fn names<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<String> {
    entries
        .into_iter()
        .map(|entry| entry.name.clone())
        .collect()
}

fn compare(
    job: &Job,
    pairs: &[(&String, [&Tensor; 2])],
    tolerance: Option<Tolerance>,
) -> Result<Vec<Difference>> {
    // What cannot be read may not even have its true shape.
    for (name, pair) in pairs {
        pair.iter()
            .find_map(|tensor| tensor.refusal())
            .map_or(Ok(()), |why| Err(why.clone().in_tensor(name)))?;
    }
    let is_comparable = |[a, b]: &[&Tensor; 2]| {
        a.shape() == b.shape() && numbers_in(a.dtype()) == numbers_in(b.dtype())
    };
    let row = |(_, pair): &(_, [&Tensor; 2])| {
        if is_comparable(pair) {
            pair.map(Tensor::clone).into()
        } else {
            Vec::new()
        }
    };
    let rows: Vec<Vec<Tensor>> = pairs.iter().map(row).collect();
    let gaps = job.executor.scan(
        &rows,
        &Choice::default(),
        &Comparing {
            rows: &rows,
            tolerance,
        },
    )?;
    let mut differences = Vec::new();
    for (&(name, pair @ [a, b]), gap) in pairs.iter().zip(gaps) {
        let gap = gap
            .map_err(|error| error.in_tensor(name))?
            .filter(|gap| gap.count > 0);
        let kind = match gap {
            _ if a.shape() != b.shape() => "shape",
            Some(_) => "values",
            None if a.dtype() != b.dtype() && (tolerance.is_none() || !is_comparable(&pair)) => {
                "dtype"
            }
            None => continue,
        };
        let index = |at: u64| {
            row_major_strides(a.shape())
                .iter()
                .zip(a.shape())
                .map(|(stride, len)| at / stride % len)
                .collect()
        };
        let size = if kind == "shape" {
            f64::INFINITY
        } else {
            gap.map_or(0.0, |gap| gap.largest)
        };
        let difference = Difference {
            name: name.clone(),
            kind,
            dtypes: pair.map(|tensor| tensor.dtype().name()),
            shapes: pair.map(|tensor| tensor.shape().to_vec()),
            count: gap.map_or(0, |gap| gap.count),
            max_abs: size.is_finite().then_some(size),
            at: gap.map(|gap| index(gap.at)),
        };
        differences.push((size, difference));
    }
    differences.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    Ok(differences
        .into_iter()
        .map(|(_, difference)| difference)
        .collect())
}

fn numbers_in(dtype: DType) -> usize {
    if dtype.is_complex() || matches!(dtype, DType::F4x2 | DType::I4x2) {
        2
    } else {
        1
    }
}

#[derive(Clone, Copy)]
struct Tolerance {
    absolute: f64,
    relative: f64,
}

impl Tolerance {
    fn of(options: &Options) -> Result<Option<Self>> {
        let (absolute, relative) = (options.atol.unwrap_or(0.0), options.rtol.unwrap_or(0.0));
        if !(absolute >= 0.0 && relative >= 0.0) {
            return Err(Error::invalid(
                "--atol and --rtol must be numbers, and not negative",
            ));
        }
        Ok(options
            .atol
            .or(options.rtol)
            .map(|_| Self { absolute, relative }))
    }
}

/// The elements that differ, and the largest difference among them.
#[derive(Clone, Copy, Default)]
struct Gap {
    count: u64,
    largest: f64,
    at: u64,
}

struct Comparing<'a> {
    rows: &'a [Vec<Tensor>],
    tolerance: Option<Tolerance>,
}

impl Comparing<'_> {
    /// How far apart two numbers are, if too far.
    fn distance(&self, a: f64, b: f64) -> Option<f64> {
        let distance = if a.is_nan() || b.is_nan() {
            f64::INFINITY
        } else {
            (a - b).abs()
        };
        let allowed = self
            .tolerance
            .filter(|_| distance.is_finite())
            .map_or(0.0, |t| t.absolute + t.relative * b.abs());
        (a != b && !(a.is_nan() && b.is_nan()) && distance > allowed).then_some(distance)
    }
}

impl Summary for Comparing<'_> {
    type Part = Gap;

    fn of(&self, row: usize, first: u64, blocks: &[&[u8]]) -> Gap {
        let dtypes = [0, 1].map(|side| self.rows[row][side].dtype());
        let (sizes, width) = (
            dtypes.map(|dtype| dtype.size() as usize),
            numbers_in(dtypes[0]),
        );
        let (mut gap, mut numbers) = (Gap::default(), [Vec::new(), Vec::new()]);
        let chunks = blocks[0]
            .chunks(CHUNK * sizes[0])
            .zip(blocks[1].chunks(CHUNK * sizes[1]))
            .zip((first..).step_by(CHUNK));
        for ((a, b), first) in chunks.filter(|((a, b), _)| dtypes[0] != dtypes[1] || a != b) {
            for (side, bytes) in [a, b].into_iter().enumerate() {
                numbers[side].clear();
                dtypes[side].widen(bytes, &mut numbers[side]);
            }
            for (index, (x, y)) in numbers[0]
                .chunks(width)
                .zip(numbers[1].chunks(width))
                .enumerate()
            {
                // Doubles hide the sign of a zero, and the last bits of a large integer.
                let bits_differ = || {
                    let is_exact = self.tolerance.is_none() && dtypes[0] == dtypes[1] && x == y;
                    (is_exact
                        && a[index * sizes[0]..][..sizes[0]] != b[index * sizes[0]..][..sizes[0]])
                        .then_some(0.0)
                };
                let distance = x
                    .iter()
                    .zip(y)
                    .filter_map(|(&x, &y)| self.distance(x, y))
                    .reduce(f64::max)
                    .or_else(bits_differ);
                if let Some(largest) = distance {
                    gap = self.join(
                        gap,
                        Gap {
                            count: 1,
                            largest,
                            at: first + index as u64,
                        },
                    );
                }
            }
        }
        gap
    }

    fn join(&self, before: Gap, after: Gap) -> Gap {
        let larger = if before.count == 0 || after.largest > before.largest {
            after
        } else {
            before
        };
        Gap {
            count: before.count + after.count,
            ..larger
        }
    }
}
