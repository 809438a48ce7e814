//! From a `[[steps.FORM]]` table to a checked step.

use std::collections::BTreeMap;

use reslice_core::{Error, Result};
use reslice_plan::rules::Pattern;
use serde::Deserialize;

use super::COUNT_LIMIT;
use crate::expression::Expression;

/// The placeholder for the index of an unstacked tensor.
pub(crate) const INDEX: &str = "index";
/// The placeholder for the number of a layer.
pub(crate) const LAYER: &str = "n";

/// One step towards the published form.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// Such as `mixtral.toml:12`.
    pub(crate) place: String,
    pub(crate) condition: Option<Expression>,
    pub(crate) action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Rename(Renaming),
    Renumber(Pair, Expression),
    Unstack(Pair),
    Stack(Pair),
    Unfuse(Fusion),
    Fuse(Fusion),
    /// With the number of heads.
    Interleave(Pair, Expression),
    Deinterleave(Pair, Expression),
    Transpose(Pair),
    /// Each pattern with the last two lengths of its tensors before the step.
    Orient(Vec<(Pattern, [Expression; 2])>),
    AddOne(Pair),
    Drop(Vec<Pattern>),
    Refuse {
        why: String,
        can_be_allowed: bool,
    },
    Warn {
        why: String,
    },
    Include {
        file: String,
        /// If it is another than the step's own.
        form: Option<String>,
    },
    IncludePart {
        section: String,
    },
}

/// The names before a step and after it.
#[derive(Clone, Debug)]
pub(crate) struct Pair {
    pub(crate) from: Pattern,
    pub(crate) to: Pattern,
}

#[derive(Clone, Debug)]
pub(crate) struct Renaming {
    pub(crate) pairs: Vec<Pair>,
    /// About the name on the side of `from`, in both directions.
    pub(crate) unless: Vec<Pattern>,
}

/// A tensor and its parts.
#[derive(Clone, Debug)]
pub(crate) struct Fusion {
    pub(crate) whole: Pattern,
    pub(crate) parts: Vec<Pattern>,
    pub(crate) dim: usize,
    pub(crate) sizes: Vec<Expression>,
    pub(crate) groups: Option<Expression>,
}

#[derive(Deserialize)]
pub(super) struct StepTable {
    when: Option<Expression>,
    #[serde(default)]
    within: [String; 2],
    #[serde(flatten)]
    action: ActionTable,
}

#[derive(Deserialize)]
#[serde(tag = "step", rename_all = "snake_case", deny_unknown_fields)]
enum ActionTable {
    Rename {
        from: Option<String>,
        to: Option<String>,
        #[serde(default)]
        names: BTreeMap<String, String>,
        #[serde(default)]
        unless: Vec<String>,
    },
    Renumber {
        from: String,
        to: String,
        offset: Expression,
    },
    Unstack {
        from: String,
        to: String,
    },
    Stack {
        from: String,
        to: String,
    },
    Unfuse {
        from: String,
        to: Vec<String>,
        dim: usize,
        sizes: Vec<Expression>,
        groups: Option<Expression>,
    },
    Fuse {
        from: Vec<String>,
        to: String,
        dim: usize,
        sizes: Vec<Expression>,
        groups: Option<Expression>,
    },
    Interleave {
        from: String,
        to: String,
        groups: Expression,
    },
    Deinterleave {
        from: String,
        to: String,
        groups: Expression,
    },
    Transpose {
        from: String,
        to: String,
    },
    Orient {
        shapes: BTreeMap<String, [Expression; 2]>,
    },
    AddOne {
        from: String,
        to: String,
    },
    Drop {
        names: Vec<String>,
    },
    Refuse {
        why: String,
        #[serde(default)]
        can_be_allowed: bool,
    },
    Warn {
        why: String,
    },
    Include {
        file: String,
        form: Option<String>,
    },
    IncludePart {
        section: String,
    },
}

impl StepTable {
    pub(super) fn check(self, place: &str) -> Result<Step> {
        let [before, after] = &self.within;
        let action = self.action.check(&Sides { before, after })?;
        Ok(Step {
            place: place.into(),
            condition: self.when,
            action,
        })
    }
}

impl ActionTable {
    fn check(self, sides: &Sides) -> Result<Action> {
        let Sides { before, after } = sides;
        Ok(match self {
            Self::Rename {
                from,
                to,
                mut names,
                unless,
            } => {
                match (from, to) {
                    (Some(from), Some(to)) if names.is_empty() => {
                        names = BTreeMap::from([(from, to)])
                    }
                    (None, None) if !names.is_empty() => {}
                    _ => {
                        return Err(Error::invalid(
                            "it needs either `from` and `to`, or `names`",
                        ));
                    }
                }
                let pairs = names.iter().map(|(from, to)| sides.pair(from, to));
                Action::Rename(Renaming {
                    pairs: pairs.collect::<Result<_>>()?,
                    unless: patterns(before, &unless)?,
                })
            }
            Self::Renumber { from, to, offset } => {
                let pair = sides.pair(&from, &to)?;
                if !pair.from.has(LAYER) {
                    return Err(Error::invalid(format!("its names need {{{LAYER}}}")));
                }
                Action::Renumber(pair, offset)
            }
            Self::Unstack { from, to } => {
                let pair = sides.unchecked(&from, &to)?;
                check_stack(&pair.from, &pair.to)?;
                Action::Unstack(pair)
            }
            Self::Stack { from, to } => {
                let pair = sides.unchecked(&from, &to)?;
                check_stack(&pair.to, &pair.from)?;
                Action::Stack(pair)
            }
            Self::Unfuse {
                from,
                to,
                dim,
                sizes,
                groups,
            } => {
                let whole = pattern(before, &from)?;
                let parts = patterns(after, &to)?;
                Action::Unfuse(checked(Fusion {
                    whole,
                    parts,
                    dim,
                    sizes,
                    groups,
                })?)
            }
            Self::Fuse {
                from,
                to,
                dim,
                sizes,
                groups,
            } => {
                let whole = pattern(after, &to)?;
                let parts = patterns(before, &from)?;
                Action::Fuse(checked(Fusion {
                    whole,
                    parts,
                    dim,
                    sizes,
                    groups,
                })?)
            }
            Self::Interleave { from, to, groups } => {
                Action::Interleave(sides.other_names(&from, &to)?, groups)
            }
            Self::Deinterleave { from, to, groups } => {
                Action::Deinterleave(sides.other_names(&from, &to)?, groups)
            }
            Self::Transpose { from, to } => Action::Transpose(sides.other_names(&from, &to)?),
            Self::AddOne { from, to } => Action::AddOne(sides.other_names(&from, &to)?),
            Self::Orient { shapes } => {
                let mut checked = Vec::new();
                for (name, lengths) in shapes {
                    checked.push((pattern(before, &name)?, lengths));
                }
                Action::Orient(checked)
            }
            Self::Drop { names } => Action::Drop(patterns(before, &names)?),
            Self::Refuse {
                why,
                can_be_allowed,
            } => Action::Refuse {
                why,
                can_be_allowed,
            },
            Self::Warn { why } => Action::Warn { why },
            Self::Include { file, form } => Action::Include { file, form },
            Self::IncludePart { section } => Action::IncludePart { section },
        })
    }
}

/// The prefixes of a step's names.
struct Sides<'a> {
    before: &'a str,
    after: &'a str,
}

impl Sides<'_> {
    fn unchecked(&self, from: &str, to: &str) -> Result<Pair> {
        Ok(Pair {
            from: pattern(self.before, from)?,
            to: pattern(self.after, to)?,
        })
    }

    fn pair(&self, from: &str, to: &str) -> Result<Pair> {
        let pair = self.unchecked(from, to)?;
        check_same_fields(&pair.from, &pair.to, "")?;
        Ok(pair)
    }

    /// For a step that leaves no trace but in the name.
    fn other_names(&self, from: &str, to: &str) -> Result<Pair> {
        let pair = self.pair(from, to)?;
        if pair.from == pair.to {
            return Err(Error::invalid(
                "`to` must be another name, since nothing else shows that the step was taken",
            ));
        }
        Ok(pair)
    }
}

fn pattern(prefix: &str, text: &str) -> Result<Pattern> {
    let pattern = Pattern::with_numbers(&format!("{prefix}{text}"), &[LAYER, INDEX])?;
    Ok(pattern.with_choice("kind", &["weight", "bias"]))
}

pub(super) fn patterns(prefix: &str, texts: &[String]) -> Result<Vec<Pattern>> {
    texts.iter().map(|text| pattern(prefix, text)).collect()
}

fn checked(fusion: Fusion) -> Result<Fusion> {
    let count = fusion.parts.len();
    if count != fusion.sizes.len() || !(1..=COUNT_LIMIT).contains(&count) {
        return Err(Error::invalid(format!(
            "it needs 1 to {COUNT_LIMIT} parts, and one of `sizes` for each"
        )));
    }
    for part in &fusion.parts {
        check_same_fields(&fusion.whole, part, "")?;
    }
    Ok(fusion)
}

fn check_stack(whole: &Pattern, part: &Pattern) -> Result<()> {
    if whole.has(INDEX) || !part.has(INDEX) {
        return Err(Error::invalid(format!(
            "\"{part}\" needs {{{INDEX}}}, and \"{whole}\" must not have it"
        )));
    }
    check_same_fields(whole, part, INDEX)
}

/// A step can be undone only if each name gives the other.
fn check_same_fields(a: &Pattern, b: &Pattern, except: &str) -> Result<()> {
    let sorted = |pattern: &Pattern| {
        let fields = pattern.fields().filter(|field| *field != except);
        let mut fields: Vec<String> = fields.map(String::from).collect();
        fields.sort_unstable();
        fields
    };
    let fields = sorted(a);
    if fields != sorted(b)
        || fields
            .array_windows()
            .any(|[first, second]| first == second)
    {
        return Err(Error::invalid(format!(
            "\"{a}\" and \"{b}\" must have the same placeholders, each once"
        )));
    }
    Ok(())
}
