//! Runs steps on a checkpoint, forward or back.

mod tensors;

use std::collections::{BTreeSet, HashMap};

use reslice_core::{Allow, Checkpoint, ElementOp, Error, Notes, Result, Role, Tensor};
use reslice_plan::edit::{self, Joined, is_scalar_state, shapes, subject};
use reslice_plan::rules::{Fields, Pattern};

use crate::expression::Expression;
use crate::file::{Action, Fusion, INDEX, LAYER, Pair, Renaming, Step};
use crate::scope::Scope;

/// The most tensors that are stacked into one.
const STACK_LIMIT: usize = 1 << 16;
/// The keys of the optimizer's state that hold a wider copy of the weight itself.
const MASTER_KEYS: [&str; 2] = ["fp32_param", "param"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Towards the published form.
    Forward,
    Back,
}

impl Pair {
    /// The names before the step and after it, as it is run.
    fn along(&self, direction: Direction) -> (&Pattern, &Pattern) {
        match direction {
            Direction::Forward => (&self.from, &self.to),
            Direction::Back => (&self.to, &self.from),
        }
    }
}

pub(crate) struct Engine<'a> {
    notes: &'a Notes,
    /// The tensors that no step has named so far, each with the name that it had at the start.
    pub(crate) unnamed: HashMap<String, String>,
}

impl<'a> Engine<'a> {
    pub(crate) fn new(notes: &'a Notes) -> Self {
        Self {
            notes,
            unnamed: HashMap::new(),
        }
    }

    /// `steps` lead towards the published form.
    pub(crate) fn run_all(
        &mut self,
        checkpoint: &mut Checkpoint,
        steps: &[(&Step, Scope)],
        direction: Direction,
    ) -> Result<()> {
        let mut steps: Vec<_> = steps.iter().collect();
        if direction == Direction::Back {
            steps.reverse();
        }
        for (step, scope) in steps {
            self.run(checkpoint, &step.action, scope, direction)
                .map_err(|error| error.within(&step.place))?;
        }
        Ok(())
    }

    fn run(
        &mut self,
        checkpoint: &mut Checkpoint,
        action: &Action,
        scope: &Scope,
        direction: Direction,
    ) -> Result<()> {
        use Direction::{Back, Forward};
        match (action, direction) {
            (Action::Rename(renaming), _) => self.rename(checkpoint, renaming, direction),
            (Action::Renumber(pair, offset), _) => {
                self.renumber(checkpoint, pair, offset, scope, direction)
            }
            (Action::Unstack(pair), Forward) | (Action::Stack(pair), Back) => {
                self.unstack(checkpoint, pair.along(direction))
            }
            (Action::Stack(pair), Forward) | (Action::Unstack(pair), Back) => {
                self.stack(checkpoint, pair.along(direction))
            }
            (Action::Unfuse(fusion), Forward) | (Action::Fuse(fusion), Back) => {
                self.unfuse(checkpoint, fusion, scope)
            }
            (Action::Fuse(fusion), Forward) | (Action::Unfuse(fusion), Back) => {
                self.fuse(checkpoint, fusion, scope)
            }
            (Action::Interleave(pair, heads), Forward)
            | (Action::Deinterleave(pair, heads), Back) => {
                self.change(checkpoint, pair.along(direction), |tensor| {
                    tensors::halves_to_pairs(tensor, scope.size(heads)?)
                })
            }
            (Action::Deinterleave(pair, heads), Forward)
            | (Action::Interleave(pair, heads), Back) => {
                self.change(checkpoint, pair.along(direction), |tensor| {
                    tensors::pairs_to_halves(tensor, scope.size(heads)?)
                })
            }
            (Action::Transpose(pair), _) => {
                self.change(checkpoint, pair.along(direction), tensors::transposed)
            }
            (Action::Orient(shapes), _) => self.orient(checkpoint, shapes, scope, direction),
            (Action::AddOne(pair), Forward) => {
                self.shift(checkpoint, pair.along(direction), ElementOp::AddOne)
            }
            (Action::AddOne(pair), Back) => {
                self.shift(checkpoint, pair.along(direction), ElementOp::SubtractOne)
            }
            (Action::Drop(patterns), _) => {
                let is_dropped = |name: &str| patterns.iter().any(|pattern| pattern.is_match(name));
                self.unnamed.retain(|name, _| !is_dropped(name));
                edit::leave_out(checkpoint, is_dropped);
                Ok(())
            }
            (
                Action::Refuse {
                    why,
                    can_be_allowed: true,
                },
                _,
            ) => self
                .notes
                .refuse(Allow::Missing, Error::unsupported(scope.fill(why)?)),
            (Action::Refuse { why, .. }, _) => Err(Error::unsupported(scope.fill(why)?)),
            (Action::Warn { why }, _) => {
                self.notes.warn(scope.fill(why)?);
                Ok(())
            }
            // The included steps have taken their place.
            (Action::Include { .. } | Action::IncludePart { .. }, _) => Ok(()),
        }
    }

    /// Takes up the tensors that `pattern` matches, and says whether there are any.
    fn take(&mut self, checkpoint: &Checkpoint, pattern: &Pattern) -> Result<bool> {
        if !names(checkpoint).any(|name| pattern.is_match(name)) {
            return Ok(false);
        }
        refuse_companions(checkpoint, pattern)?;
        self.unnamed.retain(|name, _| !pattern.is_match(name));
        Ok(true)
    }

    fn rename(
        &mut self,
        checkpoint: &mut Checkpoint,
        renaming: &Renaming,
        direction: Direction,
    ) -> Result<()> {
        let is_excepted = |name: &str| renaming.unless.iter().any(|pattern| pattern.is_match(name));
        let by_pair = |name: &str, pair: &Pair| {
            let (from, to) = pair.along(direction);
            Some(to.fill(&from.captures(name)?))
        };
        let new_names = new_names(checkpoint, |name| {
            let new = renaming.pairs.iter().find_map(|pair| by_pair(name, pair))?;
            let on_side_of_from = if direction == Direction::Forward {
                name
            } else {
                &new
            };
            (!is_excepted(on_side_of_from)).then_some(new)
        });
        self.unnamed.retain(|name, _| !new_names.contains_key(name));
        apply(checkpoint, &new_names)
    }

    /// A number that would fall below 0 stays. A tensor that is only renumbered still needs a step that names it.
    fn renumber(
        &mut self,
        checkpoint: &mut Checkpoint,
        pair: &Pair,
        offset: &Expression,
        scope: &Scope,
        direction: Direction,
    ) -> Result<()> {
        let (from, to) = pair.along(direction);
        if !names(checkpoint).any(|name| from.is_match(name)) {
            return Ok(());
        }
        let Some(offset) = scope.value(offset)?.as_i64() else {
            return Err(Error::mismatch(format!(
                "the model's config gives no number for {offset}"
            )));
        };
        let offset = if direction == Direction::Forward {
            offset
        } else {
            offset.saturating_neg()
        };
        let new_names = new_names(checkpoint, |name| {
            let fields = from.captures(name)?;
            let number: u64 = fields.get(LAYER)?.parse().ok()?;
            let number = number.checked_add_signed(offset)?.to_string();
            Some(to.fill(&fields.with(LAYER, &number)))
        });
        let follow = |(name, first_name): (String, String)| {
            (new_names.get(&name).cloned().unwrap_or(name), first_name)
        };
        self.unnamed = std::mem::take(&mut self.unnamed)
            .into_iter()
            .map(follow)
            .collect();
        apply(checkpoint, &new_names)
    }

    fn unstack(
        &mut self,
        checkpoint: &mut Checkpoint,
        (whole, part): (&Pattern, &Pattern),
    ) -> Result<()> {
        if !self.take(checkpoint, whole)? {
            return Ok(());
        }
        let name = |fields: &Fields, index: usize| part_name(part, fields, index);
        edit::divide_each(checkpoint, whole, name, |tensor| shapes::unstack(tensor, 0))
    }

    /// Parts go by their numbers, and all from 0 to the highest in the model must be there.
    fn stack(
        &mut self,
        checkpoint: &mut Checkpoint,
        (part, whole): (&Pattern, &Pattern),
    ) -> Result<()> {
        if !self.take(checkpoint, part)? {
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

    fn unfuse(
        &mut self,
        checkpoint: &mut Checkpoint,
        fusion: &Fusion,
        scope: &Scope,
    ) -> Result<()> {
        if !self.take(checkpoint, &fusion.whole)? {
            return Ok(());
        }
        let (sizes, groups) = sizes_and_groups(fusion, scope)?;
        let name = |fields: &Fields, index: usize| fusion.parts[index].fill(fields);
        edit::divide_each(checkpoint, &fusion.whole, name, |whole| {
            shapes::unfuse(whole, fusion.dim, &sizes, groups)
        })
    }

    fn fuse(&mut self, checkpoint: &mut Checkpoint, fusion: &Fusion, scope: &Scope) -> Result<()> {
        let mut is_needed = false;
        for part in &fusion.parts {
            is_needed |= self.take(checkpoint, part)?;
        }
        if !is_needed {
            return Ok(());
        }
        let (sizes, groups) = sizes_and_groups(fusion, scope)?;
        let joined = |name: &str| Joined::by_patterns(name, &fusion.parts, &fusion.whole);
        edit::join_each(checkpoint, joined, |parts| {
            tensors::fused_in_ratio(parts, fusion.dim, &sizes, groups)
        })
    }

    /// Renames each tensor, and puts its elements in another order.
    fn change(
        &mut self,
        checkpoint: &mut Checkpoint,
        (from, to): (&Pattern, &Pattern),
        changed: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        if !self.take(checkpoint, from)? {
            return Ok(());
        }
        let name = |fields: &Fields, _| to.fill(fields);
        edit::divide_each(checkpoint, from, name, |tensor| Ok(vec![changed(tensor)?]))
    }

    /// Changes each weight and its master by `op`. Gradients stay as they are under a shift, and so do moments.
    fn shift(
        &mut self,
        checkpoint: &mut Checkpoint,
        (from, to): (&Pattern, &Pattern),
        op: ElementOp,
    ) -> Result<()> {
        for entry in &mut checkpoint.entries {
            let is_weight = match &entry.role {
                Role::State { key, .. } => MASTER_KEYS.contains(&key.as_str()),
                _ => true,
            };
            if is_weight && from.is_match(subject(entry)) {
                entry.tensor = entry
                    .tensor
                    .map(op)
                    .map_err(|error| error.in_tensor(&entry.name))?;
            }
        }
        self.change(checkpoint, (from, to), |tensor| Ok(tensor.clone()))
    }

    /// The name stays, so the shape must tell which form a tensor has.
    fn orient(
        &mut self,
        checkpoint: &mut Checkpoint,
        shapes: &[(Pattern, [Expression; 2])],
        scope: &Scope,
        direction: Direction,
    ) -> Result<()> {
        let mut wanted = Vec::new();
        for (pattern, [rows, columns]) in shapes {
            if names(checkpoint).any(|name| pattern.is_match(name)) {
                let mut lengths = [scope.size(rows)?, scope.size(columns)?];
                if direction == Direction::Forward {
                    lengths.reverse();
                }
                wanted.push((pattern, lengths));
            }
        }
        // transformers 5.27 cannot tell either, and never transposes a square one (`core_model_loading.py`).
        if let Some((pattern, _)) = wanted.iter().find(|(_, [rows, columns])| rows == columns) {
            self.notes.warn(format!("{pattern} is square, so no shape shows which form the tensors are in; they stay as they are"));
            return Ok(());
        }
        for (pattern, [rows, columns]) in wanted {
            let mut shaped = checkpoint
                .entries
                .iter()
                .filter(|entry| !is_scalar_state(entry));
            if shaped.any(|entry| {
                pattern.is_match(subject(entry))
                    && !entry.tensor.shape().ends_with(&[rows, columns])
            }) {
                self.change(checkpoint, (pattern, pattern), |tensor| {
                    tensors::with_last_lengths(tensor, rows, columns)
                })?;
            }
        }
        Ok(())
    }
}

fn names(checkpoint: &Checkpoint) -> impl Iterator<Item = &str> {
    checkpoint.entries.iter().map(subject)
}

fn new_names(
    checkpoint: &Checkpoint,
    new_name: impl Fn(&str) -> Option<String>,
) -> HashMap<String, String> {
    names(checkpoint)
        .filter_map(|name| Some((name.into(), new_name(name)?)))
        .collect()
}

fn apply(checkpoint: &mut Checkpoint, new_names: &HashMap<String, String>) -> Result<()> {
    if new_names.is_empty() {
        return Ok(());
    }
    edit::rename_with(checkpoint, |name| new_names.get(name).cloned());
    checkpoint.check_names()
}

/// Fails if a tensor that `pattern` matches is quantized, since its scales would stay behind.
fn refuse_companions(checkpoint: &Checkpoint, pattern: &Pattern) -> Result<()> {
    let sorted: BTreeSet<&str> = names(checkpoint).collect();
    for name in sorted.iter().filter(|name| pattern.is_match(name)) {
        for start in [format!("{name}_"), format!("{name}.")] {
            let later = sorted.range(start.as_str()..);
            let mut companions = later.take_while(|next| next.starts_with(&start));
            // gpt-oss has `gate_up_proj_bias` beside `gate_up_proj`.
            if let Some(companion) = companions.find(|next| next[start.len()..] != *"bias") {
                return Err(Error::unsupported(format!(
                    "{companion} belongs to {name}, but cannot follow it into the other form"
                )));
            }
        }
    }
    Ok(())
}

fn sizes_and_groups(fusion: &Fusion, scope: &Scope) -> Result<(Vec<u64>, u64)> {
    let sizes = fusion
        .sizes
        .iter()
        .map(|size| scope.size(size))
        .collect::<Result<_>>()?;
    let groups = fusion
        .groups
        .as_ref()
        .map_or(Ok(1), |groups| scope.size(groups))?;
    Ok((sizes, groups))
}

fn part_name(part: &Pattern, fields: &Fields, index: usize) -> String {
    part.fill(&fields.clone().with(INDEX, &index.to_string()))
}
