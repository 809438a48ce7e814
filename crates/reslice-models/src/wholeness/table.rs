//! The tensors that a model has, worked out from the `[[tensors]]` of its file and from its config.

use std::collections::BTreeMap;

use reslice_core::{Checkpoint, Error, Result};
use reslice_plan::rules::Pattern;
use serde::Deserialize;
use serde_json::Value as Json;

use crate::Architecture;
use crate::expression::{Counter, Expression};
use crate::scope::Scope;

/// The most tensors in a model, and the most rounds of all counters.
const TENSOR_LIMIT: u64 = 1 << 20;
const ROUND_LIMIT: u64 = 4 * TENSOR_LIMIT;

/// One `[[tensors]]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Table {
    each: Vec<Counter>,
    when: Option<Expression>,
    optional: Option<Expression>,
    prefix: String,
    shapes: BTreeMap<String, Vec<Expression>>,
    unlisted: Vec<String>,
}

/// A tensor of the published form.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listed {
    /// Its name.
    pub name: String,
    /// `None` for a length that the config does not give.
    pub shape: Vec<Option<u64>>,
    /// Whether a whole model may lack it.
    pub is_optional: bool,
}

/// All that the tables say.
#[derive(Default)]
pub(super) struct Inventory {
    pub(super) tensors: Vec<Listed>,
    pub(super) unlisted: Vec<Pattern>,
    rounds: u64,
}

impl Inventory {
    /// `None` if the file has no tables, or the config does not count the model's parts.
    pub(super) fn of(
        file: &Architecture,
        config: &Json,
        checkpoint: &Checkpoint,
        depth: usize,
    ) -> Result<Option<Self>> {
        file.check_depth(depth)?;
        let files = file.lineage()?;
        let scope = Scope::new(&files, config, checkpoint, false);
        let mut inventory = Self::default();
        for own in &files {
            for table in &own.tables {
                let is_counted = inventory
                    .add(table, &table.each, &scope)
                    .map_err(|error| error.within(&own.name))?;
                if !is_counted {
                    return Ok(None);
                }
            }
        }
        for tower in files.iter().flat_map(|file| &file.towers) {
            let Some(prefixes) = tower.published_prefixes() else {
                continue;
            };
            if !tower.is_in_model(&scope)? {
                continue;
            }
            let mut inner = Checkpoint {
                entries: checkpoint.entries.clone(),
                ..Checkpoint::default()
            };
            prefixes.keep_only_tower(&mut inner);
            let listed = match tower.model(config, &scope)? {
                Some((file, section)) => Self::of(file, section, &inner, depth + 1)?,
                None => None,
            };
            let Some(listed) = listed else {
                inventory.unlisted.extend(prefixes.patterns()?);
                continue;
            };
            for tensor in listed.tensors {
                inventory.tensors.push(Listed {
                    name: prefixes.outer_name(&tensor.name),
                    ..tensor
                });
            }
            for pattern in listed.unlisted {
                inventory
                    .unlisted
                    .push(Pattern::new(&prefixes.outer_name(&pattern.to_string()))?);
            }
        }
        Ok(Some(inventory).filter(|inventory| !inventory.tensors.is_empty()))
    }

    /// Adds the tensors of `table` for each value of `counters`. Returns whether the config gives their counts.
    fn add(&mut self, table: &Table, counters: &[Counter], scope: &Scope) -> Result<bool> {
        let Some((counter, inner)) = counters.split_first() else {
            self.add_once(table, scope)?;
            return Ok(true);
        };
        let Some(count) = scope.length(&counter.count) else {
            // A dense model need not count its experts.
            return Ok(inner.is_empty()
                && counters.len() < table.each.len()
                && !scope.holds(table.when.as_ref())?);
        };
        self.rounds = self.rounds.saturating_add(count);
        if self.rounds > ROUND_LIMIT || self.tensors.len() as u64 > TENSOR_LIMIT {
            return Err(Error::limit(format!(
                "{} is {count}, and a model may have up to {TENSOR_LIMIT} tensors",
                counter.count
            )));
        }
        for number in 0..count {
            if !self.add(table, inner, &scope.with(&counter.name, number))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add_once(&mut self, table: &Table, scope: &Scope) -> Result<()> {
        if !scope.holds(table.when.as_ref())? {
            return Ok(());
        }
        let prefix = scope.fill(&table.prefix)?;
        let is_optional = table.optional.is_some() && scope.holds(table.optional.as_ref())?;
        for (name, lengths) in &table.shapes {
            self.tensors.push(Listed {
                name: prefix.clone() + &scope.fill(name)?,
                shape: lengths.iter().map(|length| scope.length(length)).collect(),
                is_optional,
            });
        }
        for pattern in &table.unlisted {
            self.unlisted
                .push(Pattern::new(&(prefix.clone() + &scope.fill(pattern)?))?);
        }
        Ok(())
    }
}
