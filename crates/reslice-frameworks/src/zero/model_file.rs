//! A `*model_states.pt` file, and the dicts of names that it holds.

use std::collections::HashSet;

use reslice_conventions::deepspeed::{CONFIG, STEP};
use reslice_core::{Error, Location, Rank, Result, Value, element_count};
use reslice_torch_zip::shape_of;

use super::config::{Config, Release, release_of};
use super::files::load;

/// The most ranks that a save may have, or be cut for.
pub(super) const RANK_LIMIT: Rank = 1 << 16;
/// The most flat tensors, that is groups or sub-groups, of one rank.
pub(super) const FLAT_LIMIT: usize = 1 << 16;
/// The longest name of a tensor, in bytes.
const NAME_LIMIT: usize = 1024;
/// The most elements of one parameter, so that sums over a model cannot overflow.
const ELEMENT_LIMIT: u64 = 1 << 40;

/// A parameter as `param_shapes` declares it.
#[derive(Clone)]
pub(super) struct Declared {
    pub(super) name: String,
    pub(super) shape: Vec<u64>,
    pub(super) element_count: u64,
}

pub(super) struct ModelFile {
    pub(super) location: Location,
    pub(super) root: Value,
}

impl ModelFile {
    pub(super) fn open(location: &Location) -> Result<Self> {
        let root = load(location)?;
        if root.get("module").is_none() {
            return Err(Error::damaged(
                location,
                "it has no `module`, so DeepSpeed did not write it",
            ));
        }
        Ok(Self {
            location: location.clone(),
            root,
        })
    }

    /// The value of `key`, unless that is `None`.
    pub(super) fn get(&self, key: &str) -> Option<Value> {
        self.root.get(key).filter(|value| !value.is_none())
    }

    pub(super) fn config(&self) -> Config {
        Config(self.get(CONFIG).unwrap_or_default())
    }

    pub(super) fn release(&self) -> Option<Release> {
        release_of(&self.root)
    }

    /// A number of ranks.
    pub(super) fn count(&self, key: &str) -> Result<Option<Rank>> {
        self.get(key)
            .map(|count| rank_count(&self.location, key, &count))
            .transpose()
    }

    /// The entries of the dict `key`, if there is one.
    pub(super) fn named(&self, key: &str) -> Result<Vec<(String, Value)>> {
        match self.get(key) {
            Some(dict) => named(&self.location, key, &dict),
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn buffer_names(&self) -> Vec<String> {
        let names = self
            .get("buffer_names")
            .and_then(|names| names.items())
            .unwrap_or_default();
        let mut seen = HashSet::new();
        let mut texts = Vec::new();
        for name in &names {
            // A pickle can list one long name many times over.
            if seen.insert(name.identity()) {
                texts.extend(name_of(name));
            }
        }
        texts
    }

    /// Fails unless `other` was saved together with this file.
    pub(super) fn check_same_save(&self, other: &Self, rank: Rank) -> Result<()> {
        for (key, what) in [(STEP, "step"), ("dp_world_size", "data-parallel size")] {
            let [ours, theirs] =
                [self, other].map(|file| file.get(key).and_then(|number| number.as_u64()));
            if let (Some(ours), Some(theirs)) = (ours, theirs)
                && ours != theirs
            {
                return Err(mixed(
                    &other.location,
                    rank,
                    &format!("{what} {theirs}"),
                    &format!("{what} {ours}"),
                ));
            }
        }
        Ok(())
    }
}

/// The error for a file of `rank` that shows `found`, where the first rank's shows `expected`.
pub(super) fn mixed(file: &Location, rank: Rank, found: &str, expected: &str) -> Error {
    Error::mismatch(format!(
        "{file}: rank {rank} has {found}, but the first rank has {expected}; files of two saves are mixed"
    ))
}

pub(super) fn rank_count(file: &Location, key: &str, value: &Value) -> Result<Rank> {
    let count = value.as_u64().and_then(|count| Rank::try_from(count).ok());
    (count.filter(|count| (1..=RANK_LIMIT).contains(count))).ok_or_else(|| {
        Error::damaged(
            file,
            format!("`{key}` is not a number of ranks from 1 to {RANK_LIMIT}"),
        )
    })
}

pub(super) fn name_of(value: &Value) -> Option<String> {
    value
        .as_str()
        .filter(|name| name.len() <= NAME_LIMIT)
        .map(str::to_owned)
}

/// The entries of a dict whose keys are names.
pub(super) fn named(file: &Location, what: &str, dict: &Value) -> Result<Vec<(String, Value)>> {
    let entry = |(key, value)| Some((name_of(&key)?, value));
    (dict
        .entries()
        .and_then(|entries| entries.into_iter().map(entry).collect()))
    .ok_or_else(|| {
        Error::damaged(
            file,
            format!("`{what}` is not a dict of names of at most {NAME_LIMIT} bytes"),
        )
    })
}

/// The parameters of a dict from names to shapes.
pub(super) fn declared(file: &Location, what: &str, dict: &Value) -> Result<Vec<Declared>> {
    let declare = |(name, shape): (String, Value)| {
        let sized = shape_of(&shape).and_then(|shape| Some((element_count(&shape)?, shape)));
        match sized.filter(|(count, _)| *count <= ELEMENT_LIMIT) {
            Some((element_count, shape)) => Ok(Declared {
                name,
                shape,
                element_count,
            }),
            None => Err(Error::damaged(
                file,
                format!("`{what}` gives {name} no shape of at most 2^40 elements"),
            )),
        }
    };
    named(file, what, dict)?.into_iter().map(declare).collect()
}

/// The parameters of each flat tensor, in flat order. Releases before 0.5.4 saved one dict for all.
pub(super) fn param_shapes(file: &Location, shapes: &Value) -> Result<Vec<Vec<Declared>>> {
    let dicts = if shapes.is_mapping() {
        Some(vec![shapes.clone()])
    } else {
        shapes.items()
    };
    let dicts = (dicts.filter(|dicts| dicts.len() <= FLAT_LIMIT)).ok_or_else(|| {
        Error::damaged(
            file,
            format!("`param_shapes` is not a list of at most {FLAT_LIMIT} dicts"),
        )
    })?;
    let mut seen = HashSet::new();
    let mut flats = Vec::with_capacity(dicts.len());
    for dict in &dicts {
        let params = declared(file, "param_shapes", dict)?;
        for param in &params {
            if !seen.insert(param.name.clone()) {
                let reason = format!("`param_shapes` lists {} twice", param.name);
                return Err(Error::damaged(file, reason));
            }
        }
        flats.push(params);
    }
    Ok(flats)
}
