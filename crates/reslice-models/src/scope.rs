//! What the names in a model file's expressions stand for, for one config and one checkpoint.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use minijinja::Value;
use minijinja::value::{Object, Serde};
use reslice_core::{Checkpoint, Error, Result};
use reslice_plan::edit::subject;
use reslice_plan::rules::Pattern;
use serde_json::Value as Json;

use crate::Architecture;
use crate::expression::Expression;

/// How deep `[values]` may refer to each other.
const DEPTH_LIMIT: u8 = 24;
/// The most `[values]` that one expression may work out.
const WORK_LIMIT: u64 = 10_000;

/// Cheap to clone.
#[derive(Clone, Debug)]
pub(crate) struct Scope {
    shared: Arc<Shared>,
    counters: Vec<(Arc<str>, u64)>,
}

#[derive(Debug)]
struct Shared {
    values: HashMap<String, Expression>,
    /// The config over the defaults, and what the engine itself tells.
    facts: HashMap<String, Value>,
}

/// A scope during one evaluation.
#[derive(Debug)]
struct Frame {
    scope: Scope,
    depth: u8,
    evaluation: Arc<Evaluation>,
}

#[derive(Debug, Default)]
struct Evaluation {
    work: AtomicU64,
    /// The first error within a value. A look-up can only answer that there is none.
    fault: Mutex<Option<String>>,
}

impl Scope {
    /// `files` are a file and those that it includes, itself last.
    pub(crate) fn new(
        files: &[&Architecture],
        config: &Json,
        checkpoint: &Checkpoint,
        is_export: bool,
    ) -> Self {
        let mut values = HashMap::new();
        let mut facts = HashMap::new();
        let fact = |(key, value): (&String, &Json)| (key.clone(), Value::from(Serde(value)));
        for file in files {
            values.extend(file.values.clone());
            facts.extend(file.defaults.iter().map(fact));
        }
        facts.extend(config.as_object().into_iter().flatten().map(fact));
        facts.insert("is_export".into(), is_export.into());
        facts.insert("has".into(), has(checkpoint));
        Self {
            shared: Arc::new(Shared { values, facts }),
            counters: Vec::new(),
        }
    }

    /// The same scope, with one more counter.
    pub(crate) fn with(&self, counter: &Arc<str>, number: u64) -> Self {
        let mut scope = self.clone();
        scope.counters.push((counter.clone(), number));
        scope
    }

    pub(crate) fn value(&self, expression: &Expression) -> Result<Value> {
        self.evaluate(|frame| expression.evaluate(Value::from_object(frame)))
    }

    /// Whether a condition holds. One that is not there does.
    pub(crate) fn holds(&self, condition: Option<&Expression>) -> Result<bool> {
        match condition {
            Some(condition) => Ok(self.value(condition)?.is_true()),
            None => Ok(true),
        }
    }

    /// A length, or `None` if the config does not give it.
    pub(crate) fn length(&self, expression: &Expression) -> Option<u64> {
        u64::try_from(self.value(expression).ok()?.as_i64()?).ok()
    }

    /// A number above 0, which a step cannot do without.
    pub(crate) fn size(&self, expression: &Expression) -> Result<u64> {
        let size = self.length(expression).filter(|size| *size > 0);
        size.ok_or_else(|| {
            Error::mismatch(format!(
                "the model's config gives no number above 0 for {expression}"
            ))
        })
    }

    /// `text` with the value of each `{name}` in its place.
    pub(crate) fn fill(&self, text: &str) -> Result<String> {
        let mut filled = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('{')
            && let Some((name, after)) = after.split_once('}')
        {
            let value = self.evaluate(|frame| {
                frame
                    .look_up(name)
                    .ok_or_else(|| format!("{{{name}}} has no value"))
            })?;
            filled += before;
            filled += &value.to_string();
            rest = after;
        }
        Ok(filled + rest)
    }

    fn evaluate(&self, work: impl FnOnce(Frame) -> Result<Value, String>) -> Result<Value> {
        let evaluation = Arc::new(Evaluation::default());
        let result = work(Frame {
            scope: self.clone(),
            depth: 0,
            evaluation: evaluation.clone(),
        });
        let fault = evaluation
            .fault
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        let result = fault.map_or(result, Err);
        result.map_err(|why| Error::mismatch(format!("with the model's config, {why}")))
    }
}

impl Frame {
    fn look_up(&self, name: &str) -> Option<Value> {
        let Scope { shared, counters } = &self.scope;
        if let Some((_, number)) = counters.iter().rfind(|(own, _)| **own == *name) {
            return Some((*number).into());
        }
        let Some(expression) = shared.values.get(name) else {
            return shared.facts.get(name).cloned();
        };
        let work = self.evaluation.work.fetch_add(1, Ordering::Relaxed);
        let result = if self.depth >= DEPTH_LIMIT || work >= WORK_LIMIT {
            Err(format!(
                "the value {name} depends on itself, or on too many others"
            ))
        } else {
            let inner = Self {
                scope: self.scope.clone(),
                depth: self.depth + 1,
                evaluation: self.evaluation.clone(),
            };
            expression.evaluate(Value::from_object(inner))
        };
        result.map_err(|why| self.record(why)).ok()
    }

    fn record(&self, why: String) {
        let mut fault = self
            .evaluation
            .fault
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        fault.get_or_insert(why);
    }
}

impl Object for Frame {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.look_up(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.look_up(key)
    }
}

/// The function `has`, over the names that `checkpoint` has now.
fn has(checkpoint: &Checkpoint) -> Value {
    let names: HashSet<String> = checkpoint
        .entries
        .iter()
        .map(|entry| subject(entry).into())
        .collect();
    // A table asks the same for each expert of each layer.
    let answers = Mutex::new(HashMap::<String, bool>::new());
    Value::from_function(move |text: String| {
        if !text.contains(['*', '{']) {
            return names.contains(&text);
        }
        let search = |text: &String| {
            Pattern::new(text).is_ok_and(|pattern| names.iter().any(|name| pattern.is_match(name)))
        };
        let mut answers = answers.lock().unwrap_or_else(PoisonError::into_inner);
        *answers.entry(text).or_insert_with_key(search)
    })
}

/// The value at a path such as `text_config.hidden_size`, or null.
pub(crate) fn look_up<'a>(config: &'a Json, path: &str) -> &'a Json {
    path.split('.').fold(config, |section, key| &section[key])
}
