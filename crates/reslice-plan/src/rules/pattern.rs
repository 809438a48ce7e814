//! Patterns over tensor names, which also serve as templates for new names.

use std::fmt;

use reslice_core::{Error, Result};

/// The longest pattern, in bytes.
const LENGTH_LIMIT: usize = 1024;

/// Matches a whole name. `{word}` is any non-empty text and `*` any text; both cross dots, and take as little as
/// they can. A placeholder that is declared a number takes a whole run of digits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    text: String,
    tokens: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Literal(String),
    Number(String),
    /// One of a few words.
    Choice(String, &'static [&'static str]),
    /// Stars are fields too, named `*1`, `*2` and so on.
    Text(String),
}

/// What a pattern's placeholders stand for in one name.
#[derive(Clone, Debug, Default)]
pub struct Fields<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Fields<'a> {
    /// The text of one placeholder.
    pub fn get(&self, field: &str) -> Option<&'a str> {
        self.0
            .iter()
            .rev()
            .find(|(name, _)| *name == field)
            .map(|(_, text)| *text)
    }

    /// The same fields, with one set to `text`.
    pub fn with(mut self, field: &'a str, text: &'a str) -> Self {
        self.0.push((field, text));
        self
    }
}

impl Pattern {
    /// Parses a pattern.
    pub fn new(text: &str) -> Result<Self> {
        Self::with_numbers(text, &[])
    }

    /// Parses a pattern in which the placeholders `numbers` match digits only.
    pub fn with_numbers(text: &str, numbers: &[&str]) -> Result<Self> {
        if text.is_empty() || text.len() > LENGTH_LIMIT {
            return Err(Error::invalid(format!(
                "a pattern must have 1 to {LENGTH_LIMIT} bytes"
            )));
        }
        let bad = |why: &str| Error::invalid(format!("the pattern {text:?} {why}"));
        let mut tokens = Vec::new();
        let mut rest = text;
        let mut stars = 0;
        while !rest.is_empty() {
            if let Some(after) = rest.strip_prefix('*') {
                stars += 1;
                tokens.push(Token::Text(format!("*{stars}")));
                rest = after;
            } else if let Some(after) = rest.strip_prefix('{') {
                let (field, after) = after
                    .split_once('}')
                    .ok_or_else(|| bad("has a { that is not closed"))?;
                let field = field.trim();
                if field.is_empty() || !field.chars().all(|c| c.is_alphanumeric() || c == '_') {
                    return Err(bad("needs a word between { and }, such as {rest}"));
                }
                tokens.push(if numbers.contains(&field) {
                    Token::Number
                } else {
                    Token::Text
                }(field.into()));
                rest = after;
            } else {
                let (literal, after) = rest.split_at(rest.find(['*', '{']).unwrap_or(rest.len()));
                if literal.contains('}') {
                    return Err(bad("has a } that closes nothing"));
                }
                tokens.push(Token::Literal(literal.into()));
                rest = after;
            }
        }
        Ok(Self {
            text: text.into(),
            tokens,
        })
    }

    /// The same pattern, in which the placeholder `field` matches only one of `words`.
    pub fn with_choice(mut self, field: &str, words: &'static [&'static str]) -> Self {
        for token in &mut self.tokens {
            if matches!(token, Token::Text(own) if own == field) {
                *token = Token::Choice(field.into(), words);
            }
        }
        self
    }

    /// Whether it matches all of `name`.
    pub fn is_match(&self, name: &str) -> bool {
        self.captures(name).is_some()
    }

    /// What the placeholders stand for, if it matches all of `name`.
    pub fn captures<'a>(&'a self, name: &'a str) -> Option<Fields<'a>> {
        if matches!(self.tokens.last(), Some(Token::Literal(end)) if !name.ends_with(end.as_str()))
        {
            return None;
        }
        // Between two free fields lies a run of literals and numbers. The earliest place for each run leaves the
        // most room for the rest, so no choice is ever taken back.
        let mut fields = Fields::default();
        let mut runs = self
            .tokens
            .split(|token| matches!(token, Token::Text(_)))
            .peekable();
        let mut rest = match_run(runs.next()?, name, &mut fields)?;
        for token in &self.tokens {
            let Token::Text(field) = token else { continue };
            let run = runs.next()?;
            let is_last = runs.peek().is_none();
            let known = fields.0.len();
            let starts = rest
                .char_indices()
                .map(|(start, _)| start)
                .chain([rest.len()]);
            let (start, after) =
                starts
                    .skip(usize::from(!field.starts_with('*')))
                    .find_map(|start| {
                        fields.0.truncate(known);
                        let after = match_run(run, &rest[start..], &mut fields)?;
                        (!is_last || after.is_empty()).then_some((start, after))
                    })?;
            fields.0.push((field, &rest[..start]));
            rest = after;
        }
        rest.is_empty().then_some(fields)
    }

    /// The name in which each placeholder is replaced by its text in `fields`.
    pub fn fill(&self, fields: &Fields) -> String {
        let text = |token: &'_ Token| match token {
            Token::Literal(text) => text.clone(),
            Token::Number(field) | Token::Choice(field, _) | Token::Text(field) => {
                fields.get(field).unwrap_or_default().to_owned()
            }
        };
        self.tokens.iter().map(text).collect()
    }

    /// The names of its placeholders.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.tokens.iter().filter_map(|token| match token {
            Token::Literal(_) => None,
            Token::Number(field) | Token::Choice(field, _) | Token::Text(field) => {
                Some(field.as_str())
            }
        })
    }

    /// The free placeholder that it ends with, if it does.
    pub(crate) fn leaf(&self) -> Option<&str> {
        if let Some(Token::Text(field)) = self.tokens.last() {
            Some(field)
        } else {
            None
        }
    }

    /// Whether it has this placeholder.
    pub fn has(&self, field: &str) -> bool {
        self.fields().any(|own| own == field)
    }
}

/// What is left of `text` after `run`, if it starts so.
fn match_run<'a>(run: &'a [Token], mut text: &'a str, fields: &mut Fields<'a>) -> Option<&'a str> {
    for token in run {
        text = match token {
            Token::Literal(literal) => text.strip_prefix(literal.as_str())?,
            Token::Choice(field, words) => {
                let word = words.iter().find(|word| text.starts_with(**word))?;
                fields.0.push((field, word));
                &text[word.len()..]
            }
            Token::Number(field) | Token::Text(field) => {
                let digits = text.bytes().take_while(u8::is_ascii_digit).count();
                let (number, after) = Some(text.split_at(digits)).filter(|_| digits > 0)?;
                fields.0.push((field, number));
                after
            }
        };
    }
    Some(text)
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_as_a_lazy_regular_expression_does() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut matched = 0;
        for _ in 0..300 {
            let mut text = String::new();
            let mut expression = String::new();
            for index in 0..random.usize(1..6) {
                let (own, theirs) = match random.usize(..5) {
                    0 => ("*".to_owned(), "(.*?)"),
                    1 => (format!("{{f{index}}}"), "(.+?)"),
                    2 => (".".to_owned(), r"\."),
                    3 => ("é".to_owned(), "é"),
                    _ => ("a".to_owned(), "a"),
                };
                text += &own;
                expression += theirs;
            }
            let pattern = Pattern::new(&text).unwrap();
            let regex = regex::Regex::new(&format!("^{expression}$")).unwrap();
            for _ in 0..20 {
                let name: String = (0..random.usize(..7))
                    .map(|_| ['a', '.', 'é'][random.usize(..3)])
                    .collect();
                let ours = pattern
                    .captures(&name)
                    .map(|found| pattern.fields().map(|f| found.get(f)).collect());
                let theirs: Option<Vec<_>> = regex
                    .captures(&name)
                    .map(|found| found.iter().skip(1).map(|it| Some(it?.as_str())).collect());
                assert_eq!(ours, theirs, "{text} on {name}");
                matched += usize::from(theirs.is_some());
            }
        }
        assert!(matched > 500);
    }

    #[test]
    fn a_number_is_a_whole_run_of_digits() {
        let pattern = Pattern::with_numbers("{p}.{n}.{rest}", &["n"]).unwrap();
        let fields = pattern.captures("a.b2.12.c.3.w").unwrap();
        assert_eq!(
            ["p", "n", "rest"].map(|field| fields.get(field).unwrap()),
            ["a.b2", "12", "c.3.w"]
        );
        assert!(!pattern.is_match("a.1x.w"));
    }
}
