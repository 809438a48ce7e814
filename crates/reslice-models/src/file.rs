//! From the TOML of a model file to checked steps. `docs/models.md` describes the language.

use std::collections::BTreeMap;

use reslice_core::{Error, Result};
use reslice_plan::rules::Pattern;
use serde::Deserialize;
use serde_json::Value as Json;
use toml::Spanned;

use crate::architecture::{Architecture, TiedCopy};
use crate::size::{self, Size};

/// The largest model file, in bytes.
const SIZE_LIMIT: usize = 1 << 20;
/// The most steps of one file, and the most parts of one step.
const COUNT_LIMIT: usize = 1024;
/// The placeholder for the index of an unstacked tensor.
pub(crate) const INDEX: &str = "index";

/// One step, from the form in memory to the published one.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// Such as `mixtral.toml:12`.
    pub(crate) place: String,
    /// For each of these keys, the config must have one of the texts. An empty one stands for no value.
    conditions: BTreeMap<String, Vec<String>>,
    pub(crate) action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Rename {
        from: Pattern,
        to: Pattern,
        unless: Vec<Pattern>,
    },
    Unstack {
        from: Pattern,
        to: Pattern,
    },
    Unfuse(Fusion),
    Fuse(Fusion),
    /// Each pattern with the last two lengths of its tensors in memory.
    Transpose(Vec<(Pattern, [Size; 2])>),
    Interleave {
        from: Pattern,
        to: Pattern,
        groups: Size,
    },
    Include {
        file: String,
    },
    IncludePart {
        section: String,
    },
}

/// A tensor and its parts.
#[derive(Clone, Debug)]
pub(crate) struct Fusion {
    pub(crate) whole: Pattern,
    pub(crate) parts: Vec<Pattern>,
    pub(crate) dim: usize,
    pub(crate) sizes: Vec<Size>,
    pub(crate) groups: Size,
}

impl Step {
    pub(crate) fn applies_to(&self, config: &Json) -> bool {
        self.conditions.iter().all(|(key, texts)| {
            let found = size::look_up(config, key).as_str().unwrap_or_default();
            texts.iter().any(|text| text == found)
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    model: ModelTable,
    #[serde(default)]
    tied: Vec<TiedCopy>,
    #[serde(default)]
    memory: Vec<Spanned<StepTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ModelTable {
    types: Vec<String>,
    #[serde(default)]
    signs: Vec<String>,
}

#[derive(Deserialize)]
struct StepTable {
    #[serde(default)]
    when: BTreeMap<String, Vec<String>>,
    #[serde(flatten)]
    action: ActionTable,
}

#[derive(Deserialize)]
#[serde(tag = "step", rename_all = "snake_case", deny_unknown_fields)]
enum ActionTable {
    Rename {
        from: String,
        to: String,
        #[serde(default)]
        unless: Vec<String>,
    },
    Unstack {
        from: String,
        to: String,
    },
    Unfuse {
        from: String,
        to: Vec<String>,
        dim: usize,
        sizes: Vec<Size>,
        groups: Option<Size>,
    },
    Fuse {
        from: Vec<String>,
        to: String,
        dim: usize,
        sizes: Vec<Size>,
        groups: Option<Size>,
    },
    Transpose {
        shapes: BTreeMap<String, [Size; 2]>,
    },
    Interleave {
        from: String,
        to: String,
        groups: Size,
    },
    Include {
        file: String,
    },
    IncludePart {
        section: String,
    },
}

pub(crate) fn has_model_table(text: &str) -> bool {
    let without_comment = |line: &'_ str| {
        line.split('#')
            .next()
            .unwrap_or_default()
            .replace([' ', '\t'], "")
    };
    text.split(['\n', '\r'])
        .any(|line| without_comment(line) == "[model]")
}

pub(crate) fn parse(text: &str, name: &str) -> Result<Architecture> {
    if text.len() > SIZE_LIMIT {
        return Err(Error::limit(format!(
            "{name}: a model file may have at most {SIZE_LIMIT} bytes"
        )));
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let place = |offset: usize| {
        let line_ends = text.bytes().take(offset).filter(|&byte| byte == b'\n');
        format!("{name}:{}", line_ends.count() + 1)
    };
    let file: File = toml::from_str(&text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        Error::invalid(error.message().trim_end()).within(place(offset))
    })?;
    if file.memory.len() > COUNT_LIMIT {
        return Err(Error::limit(format!(
            "{name}: a model file may have at most {COUNT_LIMIT} steps"
        )));
    }
    let mut steps = Vec::new();
    for table in file.memory {
        let place = place(table.span().start);
        let StepTable { when, action } = table.into_inner();
        let action = check(action).map_err(|error| error.within(&place))?;
        steps.push(Step {
            place,
            conditions: when,
            action,
        });
    }
    Ok(Architecture {
        name: name.into(),
        model_types: file.model.types,
        signs: patterns(&file.model.signs).map_err(|error| error.within(name))?,
        tied: file.tied,
        steps,
        text,
    })
}

fn check(table: ActionTable) -> Result<Action> {
    Ok(match table {
        ActionTable::Rename { from, to, unless } => {
            let [from, to] = pair(&from, &to)?;
            Action::Rename {
                from,
                to,
                unless: patterns(&unless)?,
            }
        }
        ActionTable::Unstack { from, to } => {
            let from = Pattern::new(&from)?;
            let to = Pattern::with_numbers(&to, &[INDEX])?;
            if from.has(INDEX) || !to.has(INDEX) {
                return Err(Error::invalid(format!(
                    "`to` needs {{{INDEX}}}, and `from` must not have it"
                )));
            }
            check_same_fields(&from, &to)?;
            Action::Unstack { from, to }
        }
        ActionTable::Unfuse {
            from,
            to,
            dim,
            sizes,
            groups,
        } => Action::Unfuse(fusion(&from, &to, dim, sizes, groups)?),
        ActionTable::Fuse {
            from,
            to,
            dim,
            sizes,
            groups,
        } => Action::Fuse(fusion(&to, &from, dim, sizes, groups)?),
        ActionTable::Transpose { shapes } => {
            let mut checked = Vec::new();
            for (name, lengths) in shapes {
                checked.push((Pattern::new(&name)?, lengths));
            }
            Action::Transpose(checked)
        }
        ActionTable::Interleave { from, to, groups } => {
            if from == to {
                return Err(Error::invalid(
                    "`to` must be another name, since no shape shows the order of rows",
                ));
            }
            let [from, to] = pair(&from, &to)?;
            Action::Interleave { from, to, groups }
        }
        ActionTable::Include { file } => Action::Include { file },
        ActionTable::IncludePart { section } => Action::IncludePart { section },
    })
}

fn fusion(
    whole: &str,
    parts: &[String],
    dim: usize,
    sizes: Vec<Size>,
    groups: Option<Size>,
) -> Result<Fusion> {
    if parts.len() != sizes.len() || !(1..=COUNT_LIMIT).contains(&parts.len()) {
        return Err(Error::invalid(format!(
            "it needs 1 to {COUNT_LIMIT} parts, and one of `sizes` for each"
        )));
    }
    let whole = Pattern::new(whole)?;
    let parts = patterns(parts)?;
    for part in &parts {
        check_same_fields(&whole, part)?;
    }
    let groups = groups.unwrap_or(Size::Number(1));
    Ok(Fusion {
        whole,
        parts,
        dim,
        sizes,
        groups,
    })
}

fn patterns(texts: &[String]) -> Result<Vec<Pattern>> {
    texts.iter().map(|text| Pattern::new(text)).collect()
}

fn pair(from: &str, to: &str) -> Result<[Pattern; 2]> {
    let from = Pattern::new(from)?;
    let to = Pattern::new(to)?;
    check_same_fields(&from, &to)?;
    Ok([from, to])
}

/// A step can be undone only if each name gives the other.
fn check_same_fields(a: &Pattern, b: &Pattern) -> Result<()> {
    let sorted = |pattern: &Pattern| {
        let fields = pattern.fields().filter(|field| *field != INDEX);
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
