//! The text of an error or a warning, in which options stay values until a front end spells them.

use std::cell::RefCell;
use std::fmt::{self, Display};

use crate::{Error, Hint, Location, Setting};

/// How a front end writes an option: `force=True` in Python, and as a flag on the command line.
pub type Spelling = fn(&Hint) -> String;

/// Text, and the options that it refers to. [`message!`](crate::message!) makes one, and any string is one.
///
/// [`Display`] names the options as the fields of `reslice::Options`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Message {
    parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Part {
    Text(String),
    Hint(Hint),
}

impl Message {
    /// The text, with each option as `spelling` writes it.
    pub fn spelled(&self, spelling: Spelling) -> String {
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Text(words) => text.push_str(words),
                Part::Hint(hint) => text.push_str(&spelling(hint)),
            }
        }
        text
    }

    /// The options that it refers to, in order.
    pub fn hints(&self) -> impl Iterator<Item = &Hint> {
        self.parts.iter().filter_map(|part| match part {
            Part::Hint(hint) => Some(hint),
            Part::Text(_) => None,
        })
    }

    /// `messages` in a row, with `separator` between them.
    pub fn join(messages: impl IntoIterator<Item = impl Into<Self>>, separator: &str) -> Self {
        let mut joined = Self::default();
        for (index, message) in messages.into_iter().enumerate() {
            if index > 0 {
                joined.push_text(separator);
            }
            joined.append(message.into());
        }
        joined
    }

    fn append(&mut self, other: Self) {
        for part in other.parts {
            match part {
                Part::Text(text) => self.push_text(&text),
                hint => self.parts.push(hint),
            }
        }
    }

    fn push_text(&mut self, text: &str) {
        match self.parts.last_mut() {
            Some(Part::Text(last)) => last.push_str(text),
            _ => self.parts.push(Part::Text(text.into())),
        }
    }
}

impl Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelled(Hint::to_string))
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        let parts = vec![Part::Text(text)];
        Self { parts }
    }
}

impl From<Hint> for Message {
    fn from(hint: Hint) -> Self {
        let parts = vec![Part::Hint(hint)];
        Self { parts }
    }
}

impl From<Setting> for Message {
    fn from(setting: Setting) -> Self {
        Hint::from(setting).into()
    }
}

impl From<Error> for Message {
    fn from(error: Error) -> Self {
        error.message()
    }
}

impl From<&Error> for Message {
    fn from(error: &Error) -> Self {
        error.message()
    }
}

impl From<&Message> for Message {
    fn from(message: &Message) -> Self {
        message.clone()
    }
}

macro_rules! from_plain_text {
    ($($type:ty),*) => {
        $(impl From<$type> for Message {
            fn from(text: $type) -> Self {
                text.to_string().into()
            }
        })*
    };
}

from_plain_text!(&str, &String, Location, &Location, fmt::Arguments<'_>);

/// Like `format!`, but each `{}` takes an option, an error or another message, and keeps its options as values.
///
/// ```
/// use reslice_core::{Setting, message};
///
/// let format = "zero";
/// let advice = message!("{format} needs {}", Setting::State.to("all"));
/// assert_eq!(advice.to_string(), "zero needs `state = all`");
/// assert_eq!(advice.spelled(|hint| hint.setting.name().to_uppercase()), "zero needs STATE");
/// ```
#[macro_export]
macro_rules! message {
    ($text:literal $(, $part:expr)* $(,)?) => {{
        let builder = $crate::MessageBuilder::default();
        builder.write(format_args!($text $(, builder.part($part))*));
        builder.finish()
    }};
}

/// What [`message!`] expands to. The formatter visits text and arguments in order, and both end up here.
#[doc(hidden)]
#[derive(Default)]
pub struct MessageBuilder(RefCell<Message>);

impl MessageBuilder {
    pub fn part(&self, part: impl Into<Message>) -> impl Display {
        let part = part.into();
        fmt::from_fn(move |_| {
            self.0.borrow_mut().append(part.clone());
            Ok(())
        })
    }

    pub fn write(mut self: &Self, arguments: fmt::Arguments) {
        // Neither side of this write can fail.
        let _ = fmt::write(&mut self, arguments);
    }

    pub fn finish(&self) -> Message {
        self.0.take()
    }
}

impl fmt::Write for &MessageBuilder {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.borrow_mut().push_text(text);
        Ok(())
    }
}
