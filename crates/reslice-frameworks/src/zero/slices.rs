//! Joining the slices of tensor-parallel ranks: by the user's rules, or as `universal_checkpoint_info` says.

use std::collections::HashMap;

use regex::{Regex, RegexBuilder};
use reslice_core::{
    Complaint, DType, Error, Location, Rank, Result, Setting, Tensor, Value, message,
};
use reslice_plan::rules::Rules;

use super::affine;
use super::opened::Opened;
use crate::common::replicas::any_of;

pub(super) const INFO: &str = "universal_checkpoint_info";
/// The most patterns that are true regular expressions, each of which is tried on every name.
/// AutoTP's are whole names, and there may be any number of those.
const REGEX_LIMIT: usize = 4096;
const REGEX_BYTES: usize = 64 << 10;
const AFFINE_VERSION: u64 = 1;

pub(super) struct Slices<'a> {
    file: &'a Location,
    rules: &'a Rules,
    recorded: Option<Recorded>,
    is_universal: bool,
}

impl<'a> Slices<'a> {
    pub(super) fn new(run: &'a Opened, rules: &'a Rules) -> Result<Self> {
        let model = &run.first().model;
        let recorded = match model.get(INFO) {
            Some(info) if run.grid.tp > 1 && describes_slices(&info) => {
                Some(Recorded::of(&info).map_err(|error| error.within(&model.location))?)
            }
            _ => None,
        };
        Ok(Self {
            file: &model.location,
            rules,
            recorded,
            is_universal: run.files.is_universal(),
        })
    }

    /// The whole of the parameter or buffer `name`, or of its optimizer state, from what each rank holds of it.
    /// If that cannot be had the tensor is refused, since the slices can still be cut for other data-parallel ranks.
    pub(super) fn join(&self, name: &str, held: Vec<Option<Tensor>>, is_buffer: bool) -> Tensor {
        let first = held.first().cloned().flatten();
        let (dtype, shape) = first.map_or((DType::F32, Vec::new()), |first| {
            (first.dtype(), first.shape().into())
        });
        let lacking = |tp| Error::mismatch(format!("tensor-parallel rank {tp} lacks it"));
        let slices: Result<Vec<_>> = held
            .into_iter()
            .enumerate()
            .map(|(tp, slice)| slice.ok_or_else(|| lacking(tp)))
            .collect();
        slices
            .and_then(|slices| self.join_all(name, slices, is_buffer))
            .unwrap_or_else(|why| Tensor::refused(dtype, shape, why))
    }

    fn join_all(&self, name: &str, mut slices: Vec<Tensor>, is_buffer: bool) -> Result<Tensor> {
        if slices.len() == 1
            || (self.is_universal && slices.iter().all(|slice| slice.same(&slices[0])))
        {
            return Ok(slices.swap_remove(0));
        }
        if let Some(why) = slices.iter().find_map(Tensor::refusal) {
            return Err(why.clone());
        }
        let has_rule = self
            .rules
            .cut(name, slices[0].ndim(), slices.len() as Rank)?
            .is_some();
        match &self.recorded {
            _ if has_rule => self.rules.join(name, &slices),
            None if self.rules.has_splits() => self.rules.join(name, &slices),
            Some(recorded) => recorded
                .join(name, slices, is_buffer)
                .map_err(|error| error.within(self.file)),
            None => {
                let count = slices.len();
                Err(Error::unsupported(message!(
                    "{} is one of {count} tensor-parallel ranks, and does not say how their slices join; give \
                     [[split]] rules with {}",
                    self.file,
                    Setting::Rules
                )))
            }
        }
    }
}

/// Every job saves this dict, but most only put a version in it.
pub(super) fn describes_slices(info: &Value) -> bool {
    let filled = |key| {
        info.get(key)
            .is_some_and(|value| value.item_count().or(value.entry_count()).unwrap_or(0) > 0)
    };
    LISTS.iter().any(|(key, _)| filled(key)) || filled("affine_map") || filled(SUB_PARAMS)
}

#[derive(Clone)]
enum Kind {
    Unsupported(&'static str),
    Affine(Value),
    Replicated,
    TwoParts,
    Columns,
}

const SUB_PARAMS: &str = "parameter_with_sub_params";
const LISTS: [(&str, Kind); 4] = [
    ("tp_replicated_parameter_patterns", Kind::Replicated),
    (
        "parameter_to_average_patterns",
        Kind::Unsupported("parameter_to_average_patterns"),
    ),
    ("parameter_with_2_sub_params_cat_dim_0", Kind::TwoParts),
    ("parameter_with_row_parallelism_patterns", Kind::Columns),
];

/// What `universal_checkpoint_info` says.
struct Recorded {
    kinds: Patterns<Kind>,
    vocabulary: Patterns<()>,
    vocabulary_size: Option<u64>,
}

impl Recorded {
    fn of(info: &Value) -> Result<Self> {
        let list = |value: Option<Value>| value.and_then(|list| list.items()).unwrap_or_default();
        let entries =
            |value: Option<Value>| value.and_then(|dict| dict.entries()).unwrap_or_default();
        let mut kinds = Patterns::default();
        for (pattern, _) in entries(info.get("autotp_unsupported_parameter_patterns")) {
            kinds.add(
                &pattern,
                Kind::Unsupported("autotp_unsupported_parameter_patterns"),
            )?;
        }
        let maps = info.get("affine_map").unwrap_or_default();
        let is_known = maps
            .get("version")
            .is_none_or(|version| version.as_u64().is_some_and(|it| it <= AFFINE_VERSION));
        for (pattern, map) in entries(maps.get("params")) {
            kinds.add(
                &pattern,
                if is_known {
                    Kind::Affine(map)
                } else {
                    Kind::Unsupported("a newer affine_map")
                },
            )?;
        }
        for fused in list(info.get(SUB_PARAMS)) {
            for pattern in list(fused.get("patterns")) {
                kinds.add(&pattern, Kind::Unsupported(SUB_PARAMS))?;
            }
        }
        for (key, kind) in LISTS {
            for pattern in list(info.get(key)) {
                kinds.add(&pattern, kind.clone())?;
            }
        }
        let mut vocabulary = Patterns::default();
        for pattern in list(info.get("vocabulary_parameter_patterns")) {
            vocabulary.add(&pattern, ())?;
        }
        Ok(Self {
            kinds,
            vocabulary,
            vocabulary_size: info
                .get("original_vocab_size")
                .and_then(|size| size.as_u64()),
        })
    }

    fn join(&self, name: &str, mut slices: Vec<Tensor>, is_buffer: bool) -> Result<Tensor> {
        let whole = match self.kinds.find(name) {
            Some(Kind::Affine(map)) => return affine::join(map, &slices),
            Some(Kind::Unsupported(kind)) => {
                return Err(Error::unsupported(message!(
                    "tensor-parallel slices of the kind `{kind}` cannot be joined; give [[split]] rules with {}",
                    Setting::Rules
                )));
            }
            Some(Kind::Replicated) if is_buffer => slices.swap_remove(0),
            Some(Kind::Replicated) => any_of((0..).zip(slices).collect())?,
            Some(Kind::TwoParts) => join_halves(&slices)?,
            Some(Kind::Columns) => Tensor::concat(slices, 1)?,
            None if is_buffer || slices[0].ndim() == 0 => {
                let complaint = message!(
                    "the tensor-parallel ranks differ in it; give a [[split]] rule with {}",
                    Setting::Rules
                );
                Tensor::matching(slices, Complaint::unknown_cut(complaint))?
            }
            None => Tensor::concat(slices, 0)?,
        };
        match self.vocabulary_size {
            Some(size) if self.vocabulary.find(name).is_some() => {
                whole.narrow(0, 0..size.min(whole.len_of(0)?))
            }
            _ => Ok(whole),
        }
    }
}

/// Slices `a0 b0` and `a1 b1` of a fused weight become `a0 a1 b0 b1`.
fn join_halves(slices: &[Tensor]) -> Result<Tensor> {
    let mut firsts = Vec::new();
    let mut seconds = Vec::new();
    for slice in slices {
        let len = slice.len_of(0)?;
        let middle = len.div_ceil(2);
        firsts.push(slice.narrow(0, 0..middle)?);
        seconds.push(slice.narrow(0, middle..len)?);
    }
    Tensor::concat([firsts, seconds].concat(), 0)
}

/// Python regular expressions that match at the start of a name. The first one added wins.
struct Patterns<T> {
    whole_names: HashMap<String, (usize, T)>,
    regexes: Vec<(Regex, (usize, T))>,
    added: usize,
}

impl<T> Default for Patterns<T> {
    fn default() -> Self {
        Self {
            whole_names: HashMap::new(),
            regexes: Vec::new(),
            added: 0,
        }
    }
}

impl<T> Patterns<T> {
    fn add(&mut self, pattern: &Value, value: T) -> Result<()> {
        let unfit = |why: &dyn std::fmt::Display| {
            Error::unsupported(format!("a pattern in `{INFO}` cannot be used: {why}"))
        };
        let pattern =
            super::model_file::name_of(pattern).ok_or_else(|| unfit(&"it is no short text"))?;
        self.added += 1;
        if let Some(name) = whole_name(&pattern) {
            self.whole_names.entry(name).or_insert((self.added, value));
        } else if self.regexes.len() < REGEX_LIMIT {
            let regex = RegexBuilder::new(&format!("^(?:{pattern})"))
                .size_limit(REGEX_BYTES * 4)
                .dfa_size_limit(REGEX_BYTES)
                .build();
            self.regexes
                .push((regex.map_err(|why| unfit(&why))?, (self.added, value)));
        } else {
            return Err(Error::limit(format!(
                "`{INFO}` has over {REGEX_LIMIT} regular expressions"
            )));
        }
        Ok(())
    }

    fn find(&self, name: &str) -> Option<&T> {
        let by_regex = self
            .regexes
            .iter()
            .find(|(regex, _)| regex.is_match(name))
            .map(|(_, found)| found);
        self.whole_names
            .get(name)
            .into_iter()
            .chain(by_regex)
            .min_by_key(|(order, _)| *order)
            .map(|(_, value)| value)
    }
}

/// The one name that a pattern such as `^lm_head\.weight$` matches.
fn whole_name(pattern: &str) -> Option<String> {
    let escaped = pattern
        .strip_prefix('^')
        .unwrap_or(pattern)
        .strip_suffix('$')?;
    let is_plain = |part: &str| {
        part.chars()
            .all(|letter| letter.is_alphanumeric() || letter == '_')
    };
    escaped
        .split("\\.")
        .all(is_plain)
        .then(|| escaped.replace("\\.", "."))
}
