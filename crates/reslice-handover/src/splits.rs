//! The ways in which jobs split their parameters into groups, held against an optimizer that only numbers them.

use std::collections::{HashMap, HashSet};

use reslice_conventions::hf_trainer;
use reslice_core::Error;

use crate::state::Side;

/// The positions of one group, each with its parameter's shape where that is known.
pub(crate) type Shapes = Vec<(i64, Option<Vec<u64>>)>;

/// A parameter that may have a position.
pub(crate) struct Parameter<'a> {
    pub(crate) name: &'a str,
    pub(crate) shape: &'a [u64],
    /// The order is known only among the parameters of one chain.
    pub(crate) chain: usize,
}

/// Why positions get no names.
pub(crate) enum Misfit {
    /// The other side trains this, and the numbered side has no such weight.
    Absent(String),
    NoOrder,
    Counts {
        positions: usize,
        parameters: usize,
    },
    NoSplit(Vec<usize>),
    /// One position could be either of these.
    Ambiguous(String, String),
}

impl Misfit {
    pub(crate) fn error(self, side: Side) -> Error {
        let why = match self {
            Self::Absent(name) => format!("it has no weight {name}, which the other save trains"),
            Self::NoOrder => "neither save records the order of the model's parameters".into(),
            Self::Counts {
                positions,
                parameters,
            } => format!(
                "it trains {positions} of them and the other save {parameters}, so a parameter is trained on one side only"
            ),
            Self::NoSplit(sizes) => format!(
                "no known split of the model's parameters gives its groups of {sizes:?} their shapes"
            ),
            Self::Ambiguous(one, other) => format!("the same number could be {one} or {other}"),
        };
        Error::mismatch(format!(
            "the optimizer of {side} only numbers its parameters, and {why}; a job that gives its optimizer \
             `named_parameters()` saves the names"
        ))
    }
}

/// Each position's name, if all splits that fit agree. `parameters` are in order, and `known` are another job's groups.
pub(crate) fn fit(
    groups: &[Shapes],
    parameters: &[Parameter],
    known: &[Vec<&str>],
) -> Result<HashMap<i64, String>, Misfit> {
    let positions = groups.iter().map(Vec::len).sum();
    if positions != parameters.len() {
        return Err(Misfit::Counts {
            positions,
            parameters: parameters.len(),
        });
    }
    let known: HashMap<&str, usize> = known
        .iter()
        .zip(0..)
        .flat_map(|(names, group)| names.iter().map(move |name| (*name, group)))
        .collect();
    let splits: [&dyn Fn(&Parameter) -> usize; 4] = [
        &|_| 0,
        &|it| usize::from(!hf_trainer::is_decayed(it.name)),
        &|it| usize::from(it.shape.len() < 2),
        &|it| known.get(it.name).copied().unwrap_or(0),
    ];
    let mut agreed: Option<HashMap<i64, String>> = None;
    let mut lacks_order = false;
    for split in splits {
        let mut parts = HashMap::<usize, Vec<&Parameter>>::new();
        for parameter in parameters {
            parts.entry(split(parameter)).or_default().push(parameter);
        }
        let parts: Vec<_> = parts.into_values().collect();
        if !have_same_sizes(groups, &parts) {
            continue;
        }
        if parts
            .iter()
            .any(|part| part.iter().any(|it| it.chain != part[0].chain))
        {
            lacks_order = true;
            continue;
        }
        let Some(names) = names_by(groups, &parts)? else {
            continue;
        };
        let earlier = agreed.get_or_insert_with(|| names.clone());
        if let Some(position) = names
            .keys()
            .filter(|position| earlier[position] != names[position])
            .min()
        {
            return Err(Misfit::Ambiguous(
                earlier[position].clone(),
                names[position].clone(),
            ));
        }
    }
    match agreed {
        Some(names) => Ok(names),
        None if lacks_order => Err(Misfit::NoOrder),
        None => Err(Misfit::NoSplit(groups.iter().map(Vec::len).collect())),
    }
}

fn have_same_sizes(groups: &[Shapes], parts: &[Vec<&Parameter>]) -> bool {
    let mut ours: Vec<usize> = groups
        .iter()
        .map(Vec::len)
        .filter(|size| *size > 0)
        .collect();
    let mut theirs: Vec<usize> = parts.iter().map(Vec::len).collect();
    ours.sort_unstable();
    theirs.sort_unstable();
    ours == theirs
}

/// The names if each group has the shapes of one of `parts`, in any order of the groups.
fn names_by(
    groups: &[Shapes],
    parts: &[Vec<&Parameter>],
) -> Result<Option<HashMap<i64, String>>, Misfit> {
    let mut names = HashMap::new();
    let mut taken = HashSet::new();
    for group in groups.iter().filter(|group| !group.is_empty()) {
        let has_shape = |((_, shape), parameter): (&(i64, Option<Vec<u64>>), &&Parameter)| {
            shape.as_ref().is_none_or(|shape| shape == parameter.shape)
        };
        let mut fitting = parts
            .iter()
            .filter(|part| part.len() == group.len() && group.iter().zip(*part).all(has_shape));
        let Some(part) = fitting.next() else {
            return Ok(None);
        };
        if let Some(other) = fitting.next() {
            let mut both = [part[0].name, other[0].name];
            both.sort_unstable();
            return Err(Misfit::Ambiguous(both[0].into(), both[1].into()));
        }
        if !taken.insert(part[0].name) {
            return Ok(None);
        }
        names.extend(
            group
                .iter()
                .zip(part)
                .map(|((position, _), parameter)| (*position, parameter.name.to_owned())),
        );
    }
    Ok(Some(names))
}
