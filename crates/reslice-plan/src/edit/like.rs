//! Fitting a checkpoint to the names and shapes of a template.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Region, Result, Role, Setting, Tensor, message};

use super::groups::forget;
use super::regroup::check_same_shape;
use super::{Ties, check_readable, is_scalar_state, subject};

/// What did not fit as it was. Each item starts with a tensor's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fit {
    /// Larger than the template's in some dimension: the leading part is kept.
    pub cropped: Vec<String>,
    /// Smaller in some dimension: the rest has the template's values.
    pub padded: Vec<String>,
    /// With another number of dimensions: the template's values stay.
    pub skipped: Vec<String>,
    /// Not in the template: left out.
    pub unused: Vec<String>,
    /// Not in the source: the template's values stay.
    pub absent: Vec<String>,
}

impl Fit {
    /// The names of all the tensors that did not fit.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let with_shapes = self.cropped.iter().chain(&self.padded).chain(&self.skipped);
        let names = with_shapes.filter_map(|line| Some(line.rsplit_once(": ")?.0));
        names.chain(self.unused.iter().chain(&self.absent).map(String::as_str))
    }

    /// A paragraph for each kind of misfit that there is, with a line for each tensor.
    pub fn report(&self) -> Vec<String> {
        let kinds = [
            ("cropped to the template's shape", &self.cropped),
            ("padded with the template's values", &self.padded),
            (
                "skipped for another number of dimensions, so the template's values stay",
                &self.skipped,
            ),
            ("unused, as the template has no such name", &self.unused),
            (
                "absent from the source, so the template's values stay",
                &self.absent,
            ),
        ];
        let found = kinds.iter().filter(|(_, tensors)| !tensors.is_empty());
        found
            .map(|(kind, tensors)| {
                format!("{} {kind}:\n    {}", tensors.len(), tensors.join("\n    "))
            })
            .collect()
    }
}

/// Gives `checkpoint` the template's names, order, shapes and dtypes.
///
/// The leading block that both shapes have comes from the source, and the rest from the template: a `[2, 3]` source in
/// a `[3, 2]` template fills rows 0 and 1. A weight's optimizer state that the template lacks is padded with zeros.
///
/// Weights that the template ties stay tied if the source has only one of them, or loading the other would undo it.
pub fn fit(checkpoint: &mut Checkpoint, template: &Checkpoint) -> Result<Fit> {
    let sources = Sources::of(&checkpoint.entries);
    let mut fit = Fit::default();
    let mut ties = Ties::default();
    let mut entries = Vec::new();
    // By the name of each weight of the source: the weight, and the template's tensor that it went into.
    let mut fitted = HashMap::new();
    let mut used = HashSet::new();
    let of_ties: HashMap<_, _> = template
        .entries
        .iter()
        .rev()
        .filter_map(|it| Some((it.tensor.identity(), sources.find(it)?)))
        .collect();
    for wanted in &template.entries {
        let namesake = sources.find(wanted);
        let Some(source) = namesake.or(of_ties.get(&wanted.tensor.identity()).copied()) else {
            fit.absent.push(wanted.name.clone());
            entries.push(named_like(wanted, wanted.tensor.clone()));
            continue;
        };
        check_readable(source)?;
        check_readable(wanted)?;
        used.insert(source.flat_name());
        let mut entry = match namesake {
            Some(source) if source.flat_name() == wanted.flat_name() => source.clone(),
            Some(source) => with_prefix_of(source.clone(), wanted),
            None => named_like(wanted, source.tensor.clone()),
        };
        let have = source.tensor.shape();
        let want = wanted.tensor.shape();
        let line = || format!("{}: {have:?} to {want:?}", wanted.name);
        if have.len() == want.len() {
            fit.cropped.extend(
                have.iter()
                    .zip(want)
                    .any(|(have, want)| have > want)
                    .then(line),
            );
            fit.padded.extend(
                have.iter()
                    .zip(want)
                    .any(|(have, want)| have < want)
                    .then(line),
            );
            let pair = [source.tensor.clone(), wanted.tensor.clone()];
            entry.tensor = ties
                .once(&pair, || overlay(&pair[0], &pair[1]))
                .map_err(|it| it.in_tensor(&entry.name))?;
            fitted.entry(source.name.as_str()).or_insert((source, want));
        } else {
            fit.skipped.push(line());
            entry.tensor = wanted.tensor.clone();
        }
        entries.push(entry);
    }
    let mut unused = Vec::new();
    for entry in checkpoint
        .entries
        .iter()
        .filter(|entry| !used.contains(&entry.flat_name()))
    {
        match fitted
            .get(subject(entry))
            .filter(|_| matches!(entry.role, Role::State { .. }))
        {
            Some((weight, shape)) => entries.push(fit_state(entry, weight, shape)?),
            None => unused.push(entry.clone()),
        }
    }
    checkpoint.entries = entries;
    forget(checkpoint, &unused);
    fit.unused = unused.into_iter().map(|entry| entry.name).collect();
    Ok(fit)
}

/// The source's entries, by what a template may call them.
struct Sources<'a> {
    by_flat_name: HashMap<Cow<'a, str>, &'a Entry>,
    weights: HashMap<&'a str, &'a Entry>,
}

impl<'a> Sources<'a> {
    fn of(entries: &'a [Entry]) -> Self {
        let weights = entries.iter().filter(|entry| entry.role.is_model());
        Self {
            by_flat_name: entries
                .iter()
                .map(|entry| (entry.flat_name(), entry))
                .collect(),
            weights: weights.map(|entry| (entry.name.as_str(), entry)).collect(),
        }
    }

    /// Weights pair up by their own names. But one side may be a flat file, whose names spell the other's paths.
    fn find(&self, wanted: &Entry) -> Option<&'a Entry> {
        let by_own_name = self
            .weights
            .get(wanted.name.as_str())
            .filter(|_| wanted.role.is_model());
        by_own_name
            .or_else(|| self.by_flat_name.get(&*wanted.flat_name()))
            .copied()
    }
}

fn named_like(wanted: &Entry, tensor: Tensor) -> Entry {
    with_prefix_of(
        Entry::new(&wanted.name, tensor, wanted.role.clone()),
        wanted,
    )
}

fn with_prefix_of(mut entry: Entry, wanted: &Entry) -> Entry {
    entry.prefix = wanted.prefix.clone();
    entry
}

fn fit_state(state: &Entry, weight: &Entry, shape: &[u64]) -> Result<Entry> {
    let mut fitted = state.clone();
    if !is_scalar_state(state) && weight.tensor.shape() != shape {
        check_same_shape(state, weight)?;
        fitted.tensor = overlay(
            &state.tensor,
            &Tensor::zeros(state.tensor.dtype(), shape.to_vec())?,
        )?;
    }
    Ok(fitted)
}

/// `ground`, with its leading block replaced by that of `source`.
fn overlay(source: &Tensor, ground: &Tensor) -> Result<Tensor> {
    let mut block: Region = source
        .shape()
        .iter()
        .zip(ground.shape())
        .map(|(&a, &b)| 0..a.min(b))
        .collect();
    let mut result = source
        .slice(&block)?
        .cast(ground.dtype())
        .map_err(|error| {
            Error::unsupported(message!(
                "{}, the template's dtype; leave it out with {} to keep the template's",
                error,
                Setting::Exclude
            ))
        })?;
    for (dim, &len) in ground.shape().iter().enumerate().rev() {
        if block[dim].end < len {
            result = Tensor::concat(
                vec![result, ground.slice(&block.with(dim, block[dim].end..len))?],
                dim,
            )?;
            block = block.with(dim, 0..len);
        }
    }
    Ok(result)
}
