//! Runs one step on a checkpoint, forward or back.

use std::collections::{BTreeSet, HashMap};

use reslice_core::{Checkpoint, Error, Notes, Result, Tensor};
use reslice_plan::edit::{self, Joined, is_scalar_state, shapes, subject};
use reslice_plan::rules::{Fields, Pattern};
use serde_json::Value as Json;

use crate::file::{Action, Fusion, INDEX, Step};
use crate::size::Size;

/// The most tensors that are stacked into one.
const STACK_LIMIT: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Towards the published form.
    Forward,
    Back,
}

pub(crate) struct Engine<'a> {
    pub(crate) config: &'a Json,
    pub(crate) notes: &'a Notes,
}

impl Engine<'_> {
    pub(crate) fn run(
        &self,
        checkpoint: &mut Checkpoint,
        step: &Step,
        direction: Direction,
    ) -> Result<()> {
        use Direction::{Back, Forward};
        let result = match (&step.action, direction) {
            (Action::Rename { from, to, unless }, _) => {
                rename(checkpoint, from, to, unless, direction)
            }
            (Action::Unstack { from, to }, Forward) => unstack(checkpoint, from, to),
            (Action::Unstack { from, to }, Back) => stack(checkpoint, to, from),
            (Action::Unfuse(fusion), Forward) | (Action::Fuse(fusion), Back) => {
                self.unfuse(checkpoint, fusion)
            }
            (Action::Fuse(fusion), Forward) | (Action::Unfuse(fusion), Back) => {
                self.fuse(checkpoint, fusion)
            }
            (Action::Transpose(shapes), _) => self.transpose(checkpoint, shapes, direction),
            (Action::Interleave { from, to, groups }, Forward) => {
                self.interleave(checkpoint, from, to, groups, direction)
            }
            (Action::Interleave { from, to, groups }, Back) => {
                self.interleave(checkpoint, to, from, groups, direction)
            }
            // The included steps have taken their place.
            (Action::Include { .. } | Action::IncludePart { .. }, _) => Ok(()),
        };
        result.map_err(|error| error.within(&step.place))
    }

    fn unfuse(&self, checkpoint: &mut Checkpoint, fusion: &Fusion) -> Result<()> {
        if !prepare(checkpoint, &fusion.whole)? {
            return Ok(());
        }
        let sizes = self.sizes(&fusion.sizes)?;
        let groups = fusion.groups.of(self.config)?;
        let name = |fields: &Fields, index: usize| fusion.parts[index].fill(fields);
        edit::divide_each(checkpoint, &fusion.whole, name, |whole| {
            shapes::unfuse(whole, fusion.dim, &sizes, groups)
        })
    }

    fn fuse(&self, checkpoint: &mut Checkpoint, fusion: &Fusion) -> Result<()> {
        let mut is_needed = false;
        for part in &fusion.parts {
            is_needed |= prepare(checkpoint, part)?;
        }
        if !is_needed {
            return Ok(());
        }
        let sizes = self.sizes(&fusion.sizes)?;
        let groups = fusion.groups.of(self.config)?;
        let joined = |name: &str| Joined::by_patterns(name, &fusion.parts, &fusion.whole);
        edit::join_each(checkpoint, joined, |parts| {
            let whole = shapes::fuse(parts, fusion.dim, groups)?;
            // Parts in another ratio would not come back.
            let again = shapes::unfuse(&whole, fusion.dim, &sizes, groups)?;
            if again
                .iter()
                .zip(parts)
                .any(|(again, part)| again.shape() != part.shape())
            {
                return Err(Error::mismatch(format!(
                    "their sizes are not in the ratio {sizes:?}"
                )));
            }
            Ok(whole)
        })
    }

    /// The name stays, so the shape must tell which form a tensor has.
    fn transpose(
        &self,
        checkpoint: &mut Checkpoint,
        shapes: &[(Pattern, [Size; 2])],
        direction: Direction,
    ) -> Result<()> {
        let mut wanted = Vec::new();
        for (pattern, [rows, columns]) in shapes {
            if names(checkpoint).any(|name| pattern.is_match(name)) {
                let mut lengths = [rows.of(self.config)?, columns.of(self.config)?];
                if direction == Direction::Forward {
                    lengths.reverse();
                }
                wanted.push((pattern, lengths));
            }
        }
        // transformers 5.27 cannot tell either, and never transposes a square one (`core_model_loading.py`).
        if let Some((pattern, _)) = wanted.iter().find(|(_, [rows, columns])| rows == columns) {
            self.notes.warn(format!(
                "{pattern} is square, so no shape shows which form the tensors are in; they stay as they are"
            ));
            return Ok(());
        }
        for (pattern, [rows, columns]) in wanted {
            let mut shaped = checkpoint
                .entries
                .iter()
                .filter(|entry| !is_scalar_state(entry));
            if !shaped.any(|entry| {
                pattern.is_match(subject(entry))
                    && !entry.tensor.shape().ends_with(&[rows, columns])
            }) {
                continue;
            }
            prepare(checkpoint, pattern)?;
            let name = |fields: &Fields, _| pattern.fill(fields);
            edit::divide_each(checkpoint, pattern, name, |tensor| {
                Ok(vec![with_last_lengths(tensor, rows, columns)?])
            })?;
        }
        Ok(())
    }

    /// Forward, the rows `0 1 2 3 4 5` of each group become `0 3 1 4 2 5`: a head's two halves become pairs.
    fn interleave(
        &self,
        checkpoint: &mut Checkpoint,
        from: &Pattern,
        to: &Pattern,
        groups: &Size,
        direction: Direction,
    ) -> Result<()> {
        if !prepare(checkpoint, from)? {
            return Ok(());
        }
        let groups = groups.of(self.config)?;
        let name = |fields: &Fields, _| to.fill(fields);
        edit::divide_each(checkpoint, from, name, |tensor| {
            let rows = tensor.len_of(0)?;
            if rows == 0 || !rows.is_multiple_of(groups.saturating_mul(2)) {
                return Err(Error::mismatch(format!(
                    "it is {tensor}, not {groups} heads of an even number of rows"
                )));
            }
            let half = rows / groups / 2;
            let columns = tensor.element_count() / rows;
            let view = match direction {
                Direction::Forward => vec![groups, 2, half, columns],
                Direction::Back => vec![groups, half, 2, columns],
            };
            let reordered = tensor.reshape(view)?.permute(vec![0, 2, 1, 3])?;
            Ok(vec![reordered.reshape(tensor.shape().into())?])
        })
    }

    fn sizes(&self, sizes: &[Size]) -> Result<Vec<u64>> {
        sizes.iter().map(|size| size.of(self.config)).collect()
    }
}

fn names(checkpoint: &Checkpoint) -> impl Iterator<Item = &str> {
    checkpoint.entries.iter().map(subject)
}

/// Whether `pattern` matches any tensor. Fails if one of those is quantized, since its scales would stay behind.
fn prepare(checkpoint: &Checkpoint, pattern: &Pattern) -> Result<bool> {
    if !names(checkpoint).any(|name| pattern.is_match(name)) {
        return Ok(false);
    }
    let sorted: BTreeSet<&str> = names(checkpoint).collect();
    for name in sorted.iter().filter(|name| pattern.is_match(name)) {
        for start in [format!("{name}_"), format!("{name}.")] {
            let next = sorted.range(start.as_str()..).next();
            if let Some(companion) = next.filter(|next| next.starts_with(&start)) {
                return Err(Error::unsupported(format!(
                    "{companion} belongs to {name}, but cannot follow it into the other form"
                )));
            }
        }
    }
    Ok(true)
}

/// `unless` is about the name on the side of `from`, in both directions.
fn rename(
    checkpoint: &mut Checkpoint,
    from: &Pattern,
    to: &Pattern,
    unless: &[Pattern],
    direction: Direction,
) -> Result<()> {
    let is_excepted = |name: &str| unless.iter().any(|pattern| pattern.is_match(name));
    let new_name = |name: &str| match direction {
        Direction::Forward if is_excepted(name) => None,
        Direction::Forward => Some(to.fill(&from.captures(name)?)),
        Direction::Back => Some(from.fill(&to.captures(name)?)).filter(|new| !is_excepted(new)),
    };
    let new_names: HashMap<String, String> = names(checkpoint)
        .filter_map(|name| Some((name.into(), new_name(name)?)))
        .collect();
    if new_names.is_empty() {
        return Ok(());
    }
    edit::rename_with(checkpoint, |name| new_names.get(name).cloned());
    checkpoint.check_names()
}

fn unstack(checkpoint: &mut Checkpoint, whole: &Pattern, part: &Pattern) -> Result<()> {
    if !prepare(checkpoint, whole)? {
        return Ok(());
    }
    let name = |fields: &Fields, index: usize| part_name(part, fields, index);
    edit::divide_each(checkpoint, whole, name, |tensor| shapes::unstack(tensor, 0))
}

/// Parts go by their numbers, and all from 0 to the highest in the model must be there.
fn stack(checkpoint: &mut Checkpoint, part: &Pattern, whole: &Pattern) -> Result<()> {
    if !prepare(checkpoint, part)? {
        return Ok(());
    }
    let index = |name| {
        part.captures(name)?
            .get(INDEX)
            .map(|digits| digits.parse().unwrap_or(usize::MAX))
    };
    let highest = names(checkpoint)
        .filter_map(index)
        .max()
        .unwrap_or_default();
    if highest >= STACK_LIMIT {
        return Err(Error::limit(format!(
            "at most {STACK_LIMIT} tensors can be stacked into one"
        )));
    }
    let joined = |name: &str| {
        let fields = part.captures(name)?;
        let parts = (0..=highest).map(|index| part_name(part, &fields, index));
        Some(Joined {
            parts: parts.collect(),
            whole: whole.fill(&fields),
        })
    };
    edit::join_each(checkpoint, joined, shapes::stack)
}

fn part_name(part: &Pattern, fields: &Fields, index: usize) -> String {
    part.fill(&fields.clone().with(INDEX, &index.to_string()))
}

/// `tensor`, transposed if that gives it these last two lengths.
fn with_last_lengths(tensor: &Tensor, rows: u64, columns: u64) -> Result<Tensor> {
    if tensor.shape().ends_with(&[rows, columns]) {
        return Ok(tensor.clone());
    }
    if !tensor.shape().ends_with(&[columns, rows]) {
        return Err(Error::mismatch(format!(
            "it is {tensor}, but by the model's config it ends in [{rows}, {columns}] or [{columns}, {rows}]"
        )));
    }
    let mut dims: Vec<usize> = (0..tensor.ndim()).collect();
    dims.swap(tensor.ndim() - 2, tensor.ndim() - 1);
    tensor.permute(dims)
}
