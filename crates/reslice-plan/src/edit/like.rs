//! Fitting a checkpoint to the names and shapes of a template.

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, Entry, Error, Region, Result, Role, Tensor};

use super::by_rules::check_same_shape;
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
            ("skipped for another number of dimensions, so the template's values stay", &self.skipped),
            ("unused, as the template has no such name", &self.unused),
            ("absent from the source, so the template's values stay", &self.absent),
        ];
        let found = kinds.iter().filter(|(_, tensors)| !tensors.is_empty());
        found.map(|(kind, tensors)| format!("{} {kind}:\n    {}", tensors.len(), tensors.join("\n    "))).collect()
    }
}

/// Gives `checkpoint` the template's names, order, shapes and dtypes.
///
/// The leading block that both shapes have comes from the source, and the rest from the template: a `[2, 3]` source in
/// a `[3, 2]` template fills rows 0 and 1. A weight's optimizer state that the template lacks is padded with zeros.
///
/// Weights that the template ties stay tied if the source has only one of them, or loading the other would undo it.
pub fn fit(checkpoint: &mut Checkpoint, template: &Checkpoint) -> Result<Fit> {
    let sources: HashMap<&str, &Entry> = checkpoint.entries.iter().map(|entry| (entry.name.as_str(), entry)).collect();
    let (mut fit, mut ties, mut entries) = (Fit::default(), Ties::new(), Vec::new());
    let mut fitted = HashMap::new();
    let in_source = |wanted: &Entry| sources.get(wanted.name.as_str()).copied();
    let of_ties: HashMap<_, _> =
        template.entries.iter().rev().filter_map(|it| Some((it.tensor.identity(), in_source(it)?))).collect();
    for wanted in &template.entries {
        let Some(source) = in_source(wanted).or(of_ties.get(&wanted.tensor.identity()).copied()) else {
            fit.absent.push(wanted.name.clone());
            entries.push(Entry::new(&wanted.name, wanted.tensor.clone(), wanted.role.clone()));
            continue;
        };
        check_readable(source).and(check_readable(wanted))?;
        let (have, want) = (source.tensor.shape(), wanted.tensor.shape());
        let line = || format!("{}: {have:?} to {want:?}", wanted.name);
        let mut entry = source.clone();
        if entry.name != wanted.name {
            entry = Entry::new(&wanted.name, entry.tensor, wanted.role.clone());
        }
        if have.len() == want.len() {
            fit.cropped.extend(have.iter().zip(want).any(|(have, want)| have > want).then(line));
            fit.padded.extend(have.iter().zip(want).any(|(have, want)| have < want).then(line));
            let pair = [source.tensor.clone(), wanted.tensor.clone()];
            entry.tensor = ties.once(&pair, || overlay(&pair[0], &pair[1])).map_err(|it| it.in_tensor(&entry.name))?;
            fitted.insert(wanted.name.as_str(), (source, want));
        } else {
            fit.skipped.push(line());
            entry.tensor = wanted.tensor.clone();
        }
        entries.push(entry);
    }
    let in_template: HashSet<&str> = template.entries.iter().map(|entry| entry.name.as_str()).collect();
    for entry in checkpoint.entries.iter().filter(|entry| !in_template.contains(entry.name.as_str())) {
        match fitted.get(subject(entry)).filter(|_| matches!(entry.role, Role::State { .. })) {
            Some((weight, shape)) => entries.push(fit_state(entry, weight, shape)?),
            None => fit.unused.push(entry.name.clone()),
        }
    }
    checkpoint.entries = entries;
    Ok(fit)
}

fn fit_state(state: &Entry, weight: &Entry, shape: &[u64]) -> Result<Entry> {
    let mut fitted = state.clone();
    if !is_scalar_state(state) && weight.tensor.shape() != shape {
        check_same_shape(state, weight)?;
        fitted.tensor = overlay(&state.tensor, &Tensor::zeros(state.tensor.dtype(), shape.to_vec())?)?;
    }
    Ok(fitted)
}

/// `ground`, with its leading block replaced by that of `source`.
fn overlay(source: &Tensor, ground: &Tensor) -> Result<Tensor> {
    let mut block: Region = source.shape().iter().zip(ground.shape()).map(|(&a, &b)| 0..a.min(b)).collect();
    let mut result = source.slice(&block)?.cast(ground.dtype()).map_err(|error| {
        Error::Unsupported(format!("{error}, the template's dtype; leave it out with --exclude to keep the template's"))
    })?;
    for (dim, &len) in ground.shape().iter().enumerate().rev() {
        if block[dim].end < len {
            result = Tensor::concat(vec![result, ground.slice(&block.with(dim, block[dim].end..len))?], dim)?;
            block = block.with(dim, 0..len);
        }
    }
    Ok(result)
}
