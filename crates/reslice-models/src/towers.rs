//! Models within a model, such as the language model beside a vision encoder.

use std::collections::BTreeMap;

use reslice_core::{Checkpoint, Entry, Result};
use reslice_plan::edit::{self, subject};
use reslice_plan::rules::Pattern;
use serde::Deserialize;
use serde_json::Value as Json;

use crate::engine::Direction;
use crate::expression::Expression;
use crate::scope::{Scope, look_up};
use crate::{Architecture, built_in};

const PUBLISHED: &str = "published";

/// One `[[towers]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tower {
    section: String,
    file: Option<String>,
    when: Option<Expression>,
    /// For each form.
    prefixes: BTreeMap<String, Prefixes>,
}

/// From the start of a name in the tower's own file to the start that it has in the whole model.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Prefixes(BTreeMap<String, String>);

impl Tower {
    pub(crate) fn is_in_model(&self, scope: &Scope) -> Result<bool> {
        scope.holds(self.when.as_ref())
    }

    /// Its file and its config, if the model has this tower and a file is known for it.
    pub(crate) fn model<'a>(
        &self,
        config: &'a Json,
        scope: &Scope,
    ) -> Result<Option<(&'static Architecture, &'a Json)>> {
        if !self.is_in_model(scope)? {
            return Ok(None);
        }
        let section = look_up(config, &self.section);
        let Some(name) = &self.file else {
            return Ok(Architecture::for_config(section, None)?.map(|file| (file, section)));
        };
        // Older configs have the language model's settings at the top.
        let is_at_top = section.is_null() && self.section == "text_config";
        Ok(Some((
            built_in::named(name)?,
            if is_at_top { config } else { section },
        )))
    }

    pub(crate) fn published_prefixes(&self) -> Option<&Prefixes> {
        self.prefixes.get(PUBLISHED)
    }

    /// Its prefixes before the steps of `form`, and after them.
    pub(crate) fn prefixes_along(
        &self,
        form: &str,
        direction: Direction,
    ) -> Option<(&Prefixes, &Prefixes)> {
        let theirs = self.prefixes.get(form)?;
        let published = self.published_prefixes()?;
        Some(match direction {
            Direction::Forward => (theirs, published),
            Direction::Back => (published, theirs),
        })
    }
}

impl Prefixes {
    /// What the tower's own file calls the tensor `name` of the whole model, if that is the tower's.
    fn inner_name(&self, name: &str) -> Option<String> {
        let within = self.0.iter().filter(|(_, outer)| name.starts_with(*outer));
        let (inner, outer) = within.max_by_key(|(_, outer)| outer.len())?;
        Some(format!("{inner}{}", &name[outer.len()..]))
    }

    pub(crate) fn outer_name(&self, name: &str) -> String {
        let within = self.0.iter().filter(|(inner, _)| name.starts_with(*inner));
        match within.max_by_key(|(inner, _)| inner.len()) {
            Some((inner, outer)) => format!("{outer}{}", &name[inner.len()..]),
            None => name.into(),
        }
    }

    /// Leaves `checkpoint` the tower's tensors, under the tower's own names, and returns the others.
    pub(crate) fn keep_only_tower(&self, checkpoint: &mut Checkpoint) -> Vec<Entry> {
        let is_outside = |entry: &mut Entry| self.inner_name(subject(entry)).is_none();
        let outside = checkpoint.entries.extract_if(.., is_outside).collect();
        edit::rename_with(checkpoint, |name| self.inner_name(name));
        outside
    }

    /// Gives the tower's tensors the names that they have in the whole model.
    pub(crate) fn put_in_front(&self, checkpoint: &mut Checkpoint) {
        edit::rename_with(checkpoint, |name| Some(self.outer_name(name)));
    }

    /// Patterns for all of the tower's names in the whole model.
    pub(crate) fn patterns(&self) -> Result<Vec<Pattern>> {
        self.0
            .values()
            .map(|outer| Pattern::new(&format!("{outer}*")))
            .collect()
    }
}
