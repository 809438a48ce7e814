//! Holds two checkpoints against each other, whatever their formats and world sizes.

mod sums;
mod values;

use std::collections::{HashMap, HashSet};

use reslice_core::{
    Checkpoint, DType, Entry, Error, Location, Notes, Result, State, Tensor, row_major_strides,
};
use reslice_plan::Choice;
use reslice_plan::edit::{check_readable, select};
use serde::Serialize;

use self::sums::Sums;
use self::values::{Comparison, Gap, have_norms, numbers_in};
use crate::Options;
use crate::context::Context;
use crate::edits::Edits;
use crate::request::{DiffRequest, Tolerance};
use crate::source::framework_named;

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
    /// The tensors that differ, the largest [`max_abs`](Difference::max_abs) first. With [`Options::top`], only that
    /// many, and the largest [`relative_norm`](Difference::relative_norm) first.
    pub differences: Vec<Difference>,
    /// All the names in common together, whatever [`Options::top`] leaves out.
    pub totals: Totals,
    /// What the user may not expect.
    pub warnings: Vec<String>,
}

/// How two checkpoints differ as a whole.
///
/// The norms and the cosine take their fp64, fp32, bf16 and fp16 tensors as one vector, equal ones too, but no
/// optimizer's `step`. They are `None` if there is no such tensor, and where those of a [`Difference`] would be.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// How many tensors differ.
    pub tensors: usize,
    /// How many elements differ.
    pub count: u64,
    /// How many elements were compared.
    pub elements: u64,
    /// `|a - b|`, the Euclidean norm.
    pub norm: Option<f64>,
    /// `|a - b| / |b|`.
    pub relative_norm: Option<f64>,
    /// The cosine of the angle between the two.
    pub cosine: Option<f64>,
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
    /// `|a - b| / |b|` over all elements, by Euclidean norms. `None` if that is not finite, if the shapes differ, or
    /// unless both are in fp64, fp32, bf16 or fp16.
    pub relative_norm: Option<f64>,
    /// The cosine of the angle between the two. `None` in the same cases, and if either is all zero.
    pub cosine: Option<f64>,
}

/// Compares the tensors of `a`, after the edits, with those of `b`.
///
/// The two forms of one transformers model are compared by their published names, unless `keep_names` is set.
///
/// Elements differ if `|a - b| > atol + rtol * |b|`; two NaNs do not. With no tolerance, dtypes must be equal too, and
/// zeros of one sign. `b` is read with the same `state`, and by `step_b`, `strategy_b` and the cuts of `rules`.
pub fn diff(a: &Location, b: &Location, options: &Options) -> Result<Diff> {
    let request = DiffRequest::new(options)?;
    request.a.runtime.run(&[a, b], |context| {
        let (save_a, mut checkpoint_a) = request.a.open(a, State::Model)?;
        let save_b = request.b.choose(b, State::Model)?.save;
        let mut checkpoint_b = request.b.read(&save_b, State::Model)?;
        checkpoint_b.flatten_names();
        request
            .a
            .edits
            .forms
            .align(&mut checkpoint_a, &mut checkpoint_b)?;
        widen_like(&mut checkpoint_a, &checkpoint_b)?;
        widen_like(&mut checkpoint_b, &checkpoint_a)?;

        let (pairs, only_in_a) = pair_up(&checkpoint_a, &checkpoint_b);
        if pairs.is_empty() {
            // A model with unreadable tensors cannot take the other's form, so its names prove no difference.
            let mut entries = checkpoint_a.entries.iter().chain(&checkpoint_b.entries);
            entries.try_for_each(check_readable)?;
        }
        let (mut differences, totals) = compare(context, &pairs, request.tolerance)?;
        if let Some(count) = request.top {
            keep_top(&mut differences, count);
        }
        let only_in_b = only_in_b(&checkpoint_a, &checkpoint_b, &request.a.edits);
        if checkpoint_a.entries.is_empty() && only_in_b.is_empty() {
            return Err(Error::invalid(format!(
                "neither {a} nor {b} has a tensor to compare"
            )));
        }
        Ok(Diff {
            a: save_a.path.to_string(),
            b: save_b.path.to_string(),
            equal: totals.tensors == 0 && only_in_a.is_empty() && only_in_b.is_empty(),
            compared: pairs.len(),
            only_in_a,
            only_in_b,
            differences,
            totals,
            warnings: context.notes.warnings(),
        })
    })
}

/// Widens the tensors that the format of `other` always has in fp32, such as GGUF's norms. That changes no value.
fn widen_like(checkpoint: &mut Checkpoint, other: &Checkpoint) -> Result<()> {
    let Some(framework) = framework_named(other.extras.format) else {
        return Ok(());
    };
    let is_widened =
        |entry: &&Entry| entry.tensor.dtype() == DType::F32 && framework.is_always_fp32(entry);
    let widened = other.entries.iter().filter(is_widened);
    let widened: HashSet<_> = widened.map(|entry| &entry.name).collect();
    for entry in &mut checkpoint.entries {
        if matches!(entry.tensor.dtype(), DType::F16 | DType::BF16) && widened.contains(&entry.name)
        {
            entry.tensor = entry.tensor.cast(DType::F32)?;
        }
    }
    Ok(())
}

/// The two tensors of one name.
struct Pair<'a> {
    name: &'a str,
    a: &'a Tensor,
    b: &'a Tensor,
}

/// The pairs, and the names that only `a` has.
fn pair_up<'a>(a: &'a Checkpoint, b: &'a Checkpoint) -> (Vec<Pair<'a>>, Vec<String>) {
    let in_b: HashMap<_, _> = b
        .entries
        .iter()
        .map(|entry| (&entry.name, &entry.tensor))
        .collect();
    let mut pairs = Vec::new();
    let mut only_in_a = Vec::new();
    for entry in &a.entries {
        match in_b.get(&entry.name) {
            Some(b) => pairs.push(Pair {
                name: &entry.name,
                a: &entry.tensor,
                b,
            }),
            None => only_in_a.push(entry.name.clone()),
        }
    }
    (pairs, only_in_a)
}

/// Whether both have the same names, dtypes, shapes and bits.
pub(crate) fn are_equal(context: &Context, a: &Checkpoint, b: &Checkpoint) -> Result<bool> {
    let (pairs, only_in_a) = pair_up(a, b);
    let (differences, _) = compare(context, &pairs, None)?;
    Ok(differences.is_empty() && only_in_a.is_empty() && a.entries.len() == b.entries.len())
}

/// The names that only `b` has, apart from those that the user's globs leave out.
fn only_in_b(a: &Checkpoint, b: &Checkpoint, edits: &Edits) -> Vec<String> {
    let in_a: HashSet<_> = a.entries.iter().map(|entry| &entry.name).collect();
    let unmatched = b.entries.iter().filter(|entry| !in_a.contains(&entry.name));
    let mut rest = Checkpoint {
        entries: unmatched.cloned().collect(),
        ..Checkpoint::default()
    };
    select(&mut rest, &edits.include, &edits.exclude, &Notes::default());
    rest.entries.into_iter().map(|entry| entry.name).collect()
}

/// The largest difference first.
fn compare(
    context: &Context,
    pairs: &[Pair],
    tolerance: Option<Tolerance>,
) -> Result<(Vec<Difference>, Totals)> {
    let mut rows = Vec::new();
    for pair in pairs {
        // What cannot be read may not even have its true shape.
        if let Some(why) = pair.a.refusal().or(pair.b.refusal()) {
            return Err(why.clone().in_tensor(pair.name));
        }
        if pair.is_comparable() {
            rows.push(vec![pair.a.clone(), pair.b.clone()]);
        } else {
            rows.push(Vec::new());
        }
    }
    let comparison = Comparison {
        rows: &rows,
        tolerance,
    };
    let gaps = context
        .executor
        .scan(&rows, &Choice::default(), &comparison)?;
    let mut differences = Vec::new();
    let mut totals = Totals::default();
    let mut all_sums: Option<Sums> = None;
    for (pair, found) in pairs.iter().zip(gaps) {
        let found = found.map_err(|error| error.in_tensor(pair.name))?;
        let (gap, sums) = found.unwrap_or_default();
        let sums = pair.has_norms().then_some(sums);
        differences.extend(pair.difference(gap, sums, tolerance));
        totals.count += gap.count;
        if pair.is_comparable() {
            totals.elements += pair.a.element_count();
        }
        // A step in the thousands for each parameter would outweigh the whole model.
        if let Some(sums) = sums
            && !pair.name.ends_with(".step")
        {
            all_sums = Some(all_sums.unwrap_or_default().join(sums));
        }
    }
    totals.tensors = differences.len();
    if let Some(sums) = all_sums {
        totals.norm = sums.norm();
        totals.relative_norm = sums.relative_norm();
        totals.cosine = sums.cosine();
    }
    let size = |difference: &Difference| difference.max_abs.unwrap_or(f64::INFINITY);
    differences.sort_by(|a, b| size(b).total_cmp(&size(a)));
    Ok((differences, totals))
}

/// Keeps the `count` that differ most for their size. Those with no such measure come first, unless only dtypes differ.
fn keep_top(differences: &mut Vec<Difference>, count: usize) {
    let size = |difference: &Difference| match difference.relative_norm {
        Some(size) => size,
        None if difference.kind == "dtype" => 0.0,
        None => f64::INFINITY,
    };
    differences.sort_by(|a, b| size(b).total_cmp(&size(a)));
    differences.truncate(count);
}

impl Pair<'_> {
    fn is_comparable(&self) -> bool {
        self.a.shape() == self.b.shape() && numbers_in(self.a.dtype()) == numbers_in(self.b.dtype())
    }

    fn has_norms(&self) -> bool {
        self.is_comparable() && have_norms(self.a.dtype(), self.b.dtype())
    }

    fn difference(
        &self,
        gap: Gap,
        sums: Option<Sums>,
        tolerance: Option<Tolerance>,
    ) -> Option<Difference> {
        let Self { name, a, b } = *self;
        let dtypes_must_match = tolerance.is_none() || !self.is_comparable();
        let (kind, size, at) = if a.shape() != b.shape() {
            ("shape", f64::INFINITY, None)
        } else if gap.count > 0 {
            ("values", gap.largest, Some(coordinates(gap.at, a.shape())))
        } else if dtypes_must_match && a.dtype() != b.dtype() {
            ("dtype", 0.0, None)
        } else {
            return None;
        };
        Some(Difference {
            name: name.into(),
            kind,
            dtypes: [a.dtype().name(), b.dtype().name()],
            shapes: [a.shape().to_vec(), b.shape().to_vec()],
            count: gap.count,
            max_abs: size.is_finite().then_some(size),
            at,
            relative_norm: sums.and_then(|sums| sums.relative_norm()),
            cosine: sums.and_then(|sums| sums.cosine()),
        })
    }
}

/// The index in each dimension of the element at `flat_index`.
pub(super) fn coordinates(flat_index: u64, shape: &[u64]) -> Vec<u64> {
    let strides = row_major_strides(shape);
    strides
        .iter()
        .zip(shape)
        .map(|(stride, len)| flat_index / stride % len)
        .collect()
}
