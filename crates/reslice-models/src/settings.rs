//! Another framework's settings for a model, such as Megatron's `args`, from the model's config.

use std::collections::BTreeMap;

use reslice_core::{Checkpoint, Error, Result};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::Architecture;
use crate::engine::Direction;
use crate::expression::{Counter, Expression};
use crate::scope::Scope;

/// The most items in one setting.
const LIST_LIMIT: u64 = 1 << 16;

/// One key of `[settings.FORM]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "an expression, or a table with `each` and `value`"
)]
pub(crate) enum Setting {
    Single(Expression),
    List {
        when: Option<Expression>,
        each: Counter,
        value: Expression,
    },
}

impl Setting {
    fn value(&self, scope: &Scope) -> Result<Json> {
        match self {
            Self::Single(expression) => plain_value(expression, scope),
            Self::List { when, .. } if !scope.holds(when.as_ref())? => Ok(Json::Null),
            Self::List { each, value, .. } => {
                let count = scope.size(&each.count)?;
                if count > LIST_LIMIT {
                    return Err(Error::limit(format!(
                        "{} is {count}, over the limit of {LIST_LIMIT}",
                        each.count
                    )));
                }
                (0..count)
                    .map(|number| plain_value(value, &scope.with(&each.name, number)))
                    .collect()
            }
        }
    }
}

fn plain_value(expression: &Expression, scope: &Scope) -> Result<Json> {
    let value = scope.value(expression)?;
    if value.len().is_some_and(|length| length as u64 > LIST_LIMIT) {
        return Err(Error::limit(format!(
            "{expression} has over {LIST_LIMIT} items"
        )));
    }
    serde_json::to_value(value).map_err(|error| Error::invalid(format!("{expression}: {error}")))
}

impl Architecture {
    /// The settings of `form` for `checkpoint`, which is in the published form. Each has its value, or why `config`
    /// gives none. Those that do not apply are left out.
    pub fn settings(
        &self,
        form: &str,
        config: &Json,
        checkpoint: &Checkpoint,
    ) -> Result<BTreeMap<String, Result<Json>>> {
        let mut settings = self.settings_with_nulls(form, config, checkpoint, 0)?;
        settings.retain(|_, value| !matches!(value, Ok(Json::Null)));
        Ok(settings)
    }

    fn settings_with_nulls(
        &self,
        form: &str,
        config: &Json,
        checkpoint: &Checkpoint,
        depth: usize,
    ) -> Result<BTreeMap<String, Result<Json>>> {
        self.check_depth(depth)?;
        let files = self.lineage()?;
        let scope = Scope::new(&files, config, checkpoint, true);
        let mut settings = BTreeMap::new();
        for tower in files.iter().flat_map(|file| &file.towers) {
            if let Some((published, _)) = tower.prefixes_along(form, Direction::Back)
                && let Some((file, section)) = tower.model(config, &scope)?
            {
                let mut inner = checkpoint.clone();
                published.keep_only_tower(&mut inner);
                settings.extend(file.settings_with_nulls(form, section, &inner, depth + 1)?);
            }
        }
        for (name, setting) in files
            .iter()
            .filter_map(|file| file.settings.get(form))
            .flatten()
        {
            settings.insert(
                name.clone(),
                setting.value(&scope).map_err(|error| error.within(name)),
            );
        }
        Ok(settings)
    }
}
