//! Names for the parameters of an optimizer that only numbers them.
//!
//! Within a group, parameters come in the model's order. Either save may show that order, and the side that has names
//! shows which parameters are trained. Shapes alone never suffice: k and v, gate and up, and all the norms are alike.

use std::collections::{HashMap, HashSet};

use reslice_conventions::names::{join, text};
use reslice_conventions::torch::{STATE, is_usual_buffer};
use reslice_core::{Checkpoint, Entry, Error, Key, MemberId, Notes, Result, Role};
use reslice_plan::edit::has_token_rows;

use crate::Forms;
use crate::names::Translation;
use crate::splits::{self, Misfit, Parameter, Shapes};
use crate::state::{NamedState, Side, is_moment, weights};

type Names = HashMap<i64, String>;

/// The two saves, in each of which the optimizer's state and groups have names. Their entries keep their places.
///
/// The source's weights are then in the form that its optimizer knows them in.
pub(crate) fn name_both(
    source: &Checkpoint,
    template: &Checkpoint,
    forms: Forms,
    notes: &Notes,
) -> Result<(Checkpoint, Checkpoint)> {
    let mut ours = named_by_itself(source, Side::Source)?;
    let mut theirs = named_by_itself(template, Side::Template)?;
    if ours.is_none() && theirs.is_none() {
        // A save that has the order may do without the other, if all of its parameters have numbers.
        ours = named_by_own_order(source, template, forms)?;
        if ours.is_none() {
            theirs = named_by_own_order(template, source, forms)?;
        }
    }
    match (ours, theirs) {
        (Some(ours), Some(theirs)) => Ok((ours, theirs)),
        (Some(ours), None) => {
            let (_, names) = names_from_other(template, &ours, Side::Template, forms, notes)?;
            Ok((ours, with_names(template, &names)))
        }
        (None, Some(theirs)) => {
            let (form, names) = names_from_other(source, &theirs, Side::Source, forms, notes)?;
            Ok((with_names(&form, &names), theirs))
        }
        (None, None) => one_to_one(source, template),
    }
}

/// `None` unless the save gives the names, or else numbers its parameters, frozen ones too, beside an ordered model.
fn named_by_itself(checkpoint: &Checkpoint, side: Side) -> Result<Option<Checkpoint>> {
    let training = &checkpoint.extras.training;
    let is_numbered = training
        .groups()
        .flat_map(|group| &group.members)
        .any(|member| member.name().is_none());
    let is_stray = |entry: &&Entry| {
        entry.role == Role::Optimizer && !(is_numbered && position_and_key(entry).is_some())
    };
    if let Some(entry) = checkpoint.entries.iter().find(is_stray) {
        return Err(Error::unsupported(format!(
            "{side} has {} in its optimizer, which belongs to no parameter that it names",
            entry.name
        )));
    }
    if !is_numbered {
        return Ok(Some(checkpoint.clone()));
    }
    if training.optimizers.len() > 1 {
        let count = training.optimizers.len();
        return Err(Error::unsupported(format!(
            "{side} has {count} optimizers that only number their parameters, so nothing shows which trains what; give them `named_parameters()`"
        )));
    }
    let lists_frozen = numbered_shapes(checkpoint)
        .iter()
        .flatten()
        .any(|(_, shape)| shape.is_none());
    if !lists_frozen || !checkpoint.extras.has_model_order {
        return Ok(None);
    }
    Ok(names_of_all_parameters(checkpoint, checkpoint).map(|names| with_names(checkpoint, &names)))
}

fn named_by_own_order(
    checkpoint: &Checkpoint,
    other: &Checkpoint,
    forms: Forms,
) -> Result<Option<Checkpoint>> {
    let ordered = if checkpoint.extras.has_model_order {
        checkpoint
    } else {
        other
    };
    if !ordered.extras.has_model_order {
        return Ok(None);
    }
    if std::ptr::eq(ordered, checkpoint) {
        return Ok(names_of_all_parameters(checkpoint, ordered)
            .map(|names| with_names(checkpoint, &names)));
    }
    for form in forms(checkpoint) {
        if let Some(names) = names_of_all_parameters(&form, ordered) {
            return Ok(Some(with_names(&form, &names)));
        }
    }
    Ok(None)
}

/// The names, if the numbered parameters of `checkpoint` are all the parameters of the model in `ordered`.
fn names_of_all_parameters(checkpoint: &Checkpoint, ordered: &Checkpoint) -> Option<Names> {
    let translation = translation_of_weights(ordered, checkpoint);
    let mut seen = HashSet::new();
    let mut parameters = Vec::new();
    for entry in weights(ordered) {
        let is_buffer = entry.role == Role::Buffer || is_usual_buffer(&entry.name);
        if entry.tensor.dtype().is_wide_float()
            && !is_buffer
            && seen.insert(entry.tensor.identity())
        {
            let name = translation.of(&entry.name).unwrap_or(&entry.name);
            parameters.push(Parameter {
                name,
                shape: entry.tensor.shape(),
                chain: 0,
            });
        }
    }
    let groups = numbered_shapes(checkpoint);
    if let Ok(names) = splits::fit(&groups, &parameters, &[]) {
        return Some(names);
    }
    // Not every save shows that the head is the embedding again.
    let head = parameters
        .iter()
        .rposition(|it| has_token_rows(it.name) && it.shape.len() == 2)?;
    let head = parameters.remove(head);
    let is_its_embedding = |it: &Parameter| has_token_rows(it.name) && it.shape == head.shape;
    if !parameters.iter().any(is_its_embedding) {
        return None;
    }
    splits::fit(&groups, &parameters, &[]).ok()
}

fn translation_of_weights<'a>(from: &Checkpoint, to: &'a Checkpoint) -> Translation<'a> {
    Translation::new(
        weights(from).map(|entry| entry.name.as_str()),
        weights(to).map(|entry| entry.name.as_str()),
    )
}

/// The form of `numbered` in which its optimizer knows its weights, and the name of each position there.
fn names_from_other(
    numbered: &Checkpoint,
    named: &Checkpoint,
    side: Side,
    forms: Forms,
    notes: &Notes,
) -> Result<(Checkpoint, Names)> {
    let mut groups = numbered_shapes(numbered);
    for group in &mut groups {
        group.retain(|(_, shape)| shape.is_some());
    }
    let mut first_misfit = None;
    let mut absent = None;
    let others = forms(named);
    // transformers 5 may train fused experts, and save them one by one.
    for (own_index, form) in forms(numbered).into_iter().enumerate() {
        for (other_index, other) in others.iter().enumerate() {
            // A change of form keeps the tensors, but not the order in which a job builds them.
            let order = match () {
                () if own_index == 0 && form.extras.has_model_order => Order::OfOwnWeights,
                () if other_index > 0 => Order::Unknown,
                () if other.extras.has_model_order => Order::OfOtherWeights,
                () => Order::OfOtherGroups,
            };
            match fit_in_form(&groups, &form, other, order) {
                Ok(names) => {
                    warn_of_frozen(other, side, notes);
                    return Ok((form, names));
                }
                Err(Misfit::Absent(name)) => absent = absent.or(Some(name)),
                Err(misfit) => first_misfit = first_misfit.or(Some(misfit)),
            }
        }
    }
    Err(first_misfit
        .or(absent.map(Misfit::Absent))
        .unwrap_or(Misfit::NoOrder)
        .error(side))
}

/// What shows the order in which a job builds its parameters.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    OfOwnWeights,
    OfOtherWeights,
    /// Only among the parameters of one group.
    OfOtherGroups,
    Unknown,
}

fn fit_in_form(
    groups: &[Shapes],
    numbered: &Checkpoint,
    named: &Checkpoint,
    order: Order,
) -> Result<Names, Misfit> {
    let state = NamedState::of(named);
    let own_weights: HashMap<&str, &Entry> = weights(numbered)
        .map(|entry| (entry.name.as_str(), entry))
        .collect();
    let translation = Translation::new(state.trained.iter().copied(), own_weights.keys().copied());
    let ordered = if order == Order::OfOwnWeights {
        numbered
    } else {
        named
    };
    let places: HashMap<&str, usize> = weights(ordered)
        .map(|entry| entry.name.as_str())
        .zip(0..)
        .collect();
    let is_flattened = named
        .extras
        .nesting
        .iter()
        .flat_map(|nesting| &nesting.optimizers)
        .any(|keys| keys.is_flattened);

    let mut placed = Vec::new();
    let mut named_groups = Vec::<Vec<&str>>::new();
    for (index, &other_name) in state.trained.iter().enumerate() {
        let name = translation
            .of(other_name)
            .ok_or_else(|| Misfit::Absent(other_name.into()))?;
        let group = state.member(other_name).map_or(0, |(number, ..)| number);
        let (chain, place) = match order {
            Order::OfOwnWeights => (0, places.get(name).copied()),
            Order::OfOtherWeights => (0, places.get(other_name).copied()),
            Order::OfOtherGroups if !is_flattened => (group, Some(index)),
            _ => (0, None),
        };
        placed.push((
            place,
            Parameter {
                name,
                shape: own_weights[name].tensor.shape(),
                chain,
            },
        ));
        named_groups.resize_with(named_groups.len().max(group + 1), Vec::new);
        named_groups[group].push(name);
    }
    if placed.iter().any(|(place, _)| place.is_none()) {
        return Err(Misfit::NoOrder);
    }
    placed.sort_by_key(|(place, _)| *place);
    let parameters: Vec<Parameter> = placed.into_iter().map(|(_, parameter)| parameter).collect();
    splits::fit(groups, &parameters, &named_groups)
}

/// Positions do not show which of two like weights is frozen.
fn warn_of_frozen(named: &Checkpoint, numbered_side: Side, notes: &Notes) {
    let state = NamedState::of(named);
    let trained: HashSet<&str> = state.trained.iter().copied().collect();
    let shapes: HashSet<&[u64]> = trained.iter().map(|name| state.shape(name)).collect();
    let is_frozen = |entry: &&Entry| {
        let could_be_mistaken = shapes.contains(entry.tensor.shape())
            && !has_token_rows(&entry.name)
            && !is_usual_buffer(&entry.name);
        entry.role == Role::Weight && !trained.contains(entry.name.as_str()) && could_be_mistaken
    };
    if let Some(entry) = weights(named).find(is_frozen) {
        notes.warn(format!(
            "{} is not trained, and {numbered_side} only numbers its parameters; make sure that both jobs freeze the same weights",
            entry.name
        ));
    }
}

/// Two optimizers with the same groups of the same shapes are taken to be the same job's.
fn one_to_one(source: &Checkpoint, template: &Checkpoint) -> Result<(Checkpoint, Checkpoint)> {
    let ours = numbered_shapes(source);
    let theirs = numbered_shapes(template);
    let shapes = |groups: &[Shapes]| -> Vec<Vec<_>> {
        groups
            .iter()
            .map(|group| group.iter().map(|(_, shape)| shape.clone()).collect())
            .collect()
    };
    if shapes(&ours) != shapes(&theirs) {
        let sizes = |groups: &[Shapes]| groups.iter().map(Vec::len).collect::<Vec<_>>();
        return Err(Error::mismatch(format!(
            "both saves only number their parameters, in groups of {:?} and {:?} whose shapes differ, and neither shows \
             which weight has which number",
            sizes(&ours),
            sizes(&theirs)
        )));
    }
    let numbers = |groups: &[Shapes]| -> Names {
        let positions = groups.iter().flatten().map(|(position, _)| *position);
        positions
            .zip(0..)
            .map(|(position, number)| (position, format!("parameter number {number}")))
            .collect()
    };
    Ok((
        with_names(source, &numbers(&ours)),
        with_names(template, &numbers(&theirs)),
    ))
}

/// The groups that have parameters: each position, with its shape if it has moments.
fn numbered_shapes(checkpoint: &Checkpoint) -> Vec<Shapes> {
    let mut shapes = HashMap::<i64, &Entry>::new();
    for entry in &checkpoint.entries {
        if let Some((position, key)) = position_and_key(entry)
            && is_moment(&key)
        {
            let largest = shapes.entry(position).or_insert(entry);
            if entry.tensor.element_count() > largest.tensor.element_count() {
                *largest = entry;
            }
        }
    }
    let mut groups = Vec::new();
    for group in checkpoint
        .extras
        .training
        .groups()
        .filter(|group| !group.members.is_empty())
    {
        let positions = group.members.iter().filter_map(|member| match member.id {
            MemberId::Position(position) => Some(position),
            MemberId::Name(_) => None,
        });
        groups.push(
            positions
                .map(|position| {
                    (
                        position,
                        shapes
                            .get(&position)
                            .map(|entry| entry.tensor.shape().to_vec()),
                    )
                })
                .collect(),
        );
    }
    groups
}

/// N and KEY, for a tensor at `state`, N, KEY.
fn position_and_key(entry: &Entry) -> Option<(i64, String)> {
    let path = entry
        .path
        .as_deref()
        .filter(|_| entry.role == Role::Optimizer)?;
    let at = path.iter().rposition(|key| text(key) == STATE)?;
    let (position, keys) = path[at + 1..]
        .split_first()
        .filter(|(_, keys)| !keys.is_empty())?;
    let position = match position {
        Key::Index(index) => *index,
        Key::Name(digits) => digits.parse().ok()?,
    };
    Some((position, join(keys)))
}

fn with_names(checkpoint: &Checkpoint, names: &Names) -> Checkpoint {
    let mut named = checkpoint.clone();
    for entry in &mut named.entries {
        if let Some((position, key)) = position_and_key(entry)
            && let Some(name) = names.get(&position)
        {
            *entry = Entry::state(name, &key, entry.tensor.clone());
        }
    }
    let groups = named
        .extras
        .training
        .optimizers
        .iter_mut()
        .flat_map(|optimizer| &mut optimizer.groups);
    for member in groups.flat_map(|group| &mut group.members) {
        if let MemberId::Position(position) = member.id
            && let Some(name) = names.get(&position)
        {
            member.id = MemberId::Name(name.clone());
        }
    }
    named
}
