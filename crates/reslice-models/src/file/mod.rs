//! From the TOML of a model file to an [`Architecture`]. `docs/model-files.md` describes the language.

mod step;

use std::collections::BTreeMap;

use reslice_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value as Json};
use toml::Spanned;

use crate::architecture::{Architecture, Evidence, Outline};
use crate::expression::Expression;
use crate::settings::Setting;
use crate::ties::TiedCopy;
use crate::towers::Tower;
use crate::wholeness::Table;
pub(crate) use step::{Action, Fusion, INDEX, LAYER, Pair, Renaming, Step};
use step::{StepTable, patterns};

/// The largest model file, in bytes.
const SIZE_LIMIT: usize = 1 << 20;
/// The most steps of one file, and the most parts of one step.
const COUNT_LIMIT: usize = 1024;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    model: ModelTable,
    outline: Option<Outline>,
    #[serde(default)]
    defaults: Map<String, Json>,
    #[serde(default)]
    values: BTreeMap<String, Expression>,
    #[serde(default)]
    tensors: Vec<Table>,
    #[serde(default)]
    tied: Vec<TiedCopy>,
    #[serde(default)]
    towers: Vec<Tower>,
    #[serde(default)]
    steps: BTreeMap<String, Vec<Spanned<StepTable>>>,
    #[serde(default)]
    settings: BTreeMap<String, BTreeMap<String, Setting>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ModelTable {
    types: Vec<String>,
    include: Vec<String>,
    forms: BTreeMap<String, Evidence>,
    signs: Vec<String>,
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
        let mut message = error.message().trim_end().to_owned();
        if text
            .get(offset..)
            .and_then(|rest| rest.lines().next())
            .is_some_and(|line| line.contains(['“', '”', '‘', '’']))
        {
            message += "; use straight quotes, not curly ones";
        }
        Error::invalid(message).within(place(offset))
    })?;
    if file.steps.values().map(Vec::len).sum::<usize>() > COUNT_LIMIT {
        return Err(Error::limit(format!(
            "{name}: a model file may have at most {COUNT_LIMIT} steps"
        )));
    }
    let mut steps = BTreeMap::<String, Vec<Step>>::new();
    for (form, tables) in file.steps {
        for table in tables {
            let place = place(table.span().start);
            let step = table
                .into_inner()
                .check(&place)
                .map_err(|error| error.within(&place))?;
            steps.entry(form.clone()).or_default().push(step);
        }
    }
    Ok(Architecture {
        name: name.into(),
        model_types: file.model.types,
        includes: file.model.include,
        forms: file.model.forms,
        signs: patterns("", &file.model.signs).map_err(|error| error.within(name))?,
        outline: file.outline,
        defaults: file.defaults,
        values: file.values,
        tables: file.tensors,
        tied: file.tied,
        towers: file.towers,
        settings: file.settings,
        steps,
        text,
    })
}
