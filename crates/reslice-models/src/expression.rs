//! The expressions of a model file, as they are written. [`Scope`](crate::scope::Scope) gives them values.

use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::{Environment, UndefinedBehavior, Value};
use serde::Deserialize;

/// A part of something that the config lacks is undefined too, and no error.
static LANGUAGE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut language = Environment::new();
    language.set_undefined_behavior(UndefinedBehavior::Chainable);
    language
});

/// A Jinja expression, such as `hidden_size // num_attention_heads`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Written")]
pub(crate) struct Expression {
    text: String,
    compiled: Arc<minijinja::Expression<'static, 'static>>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "an expression in quotes, a whole number, true or false"
)]
enum Written {
    Text(String),
    Number(i64),
    Switch(bool),
}

impl Expression {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let compiled = LANGUAGE
            .compile_expression_owned(text.to_owned())
            .map_err(|error| format!("{text:?} is no expression: {}", reason(&error)))?;
        Ok(Self {
            text: text.into(),
            compiled: Arc::new(compiled),
        })
    }

    /// Its value, where `names` gives that of each name.
    pub(crate) fn evaluate(&self, names: Value) -> Result<Value, String> {
        self.compiled
            .eval(names)
            .map_err(|error| format!("{self}: {}", reason(&error)))
    }
}

fn reason(error: &minijinja::Error) -> String {
    error
        .detail()
        .map_or_else(|| error.kind().to_string(), String::from)
}

impl TryFrom<Written> for Expression {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        match written {
            Written::Text(text) => Self::parse(&text),
            Written::Number(number) => Self::parse(&number.to_string()),
            Written::Switch(is_on) => Self::parse(&is_on.to_string()),
        }
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.text)
    }
}

impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A name that counts from 0, as in `n < num_hidden_layers`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Counter {
    pub(crate) name: Arc<str>,
    pub(crate) count: Expression,
}

impl TryFrom<String> for Counter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some((name, count)) = text.split_once('<') else {
            return Err(format!(
                "{text:?} is no counter such as \"n < num_hidden_layers\""
            ));
        };
        Ok(Self {
            name: name.trim().into(),
            count: Expression::parse(count.trim())?,
        })
    }
}
