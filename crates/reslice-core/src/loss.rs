//! What an output lacks of its source.

use crate::{Message, message};

/// A warning names this many keys or files. [`Loss::names`] has them all.
const NAMES_SHOWN: usize = 6;

/// A part of a run that a writer could not carry.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// Which part.
    pub kind: LossKind,
    /// The source's keys or files that hold it. May be empty.
    pub names: Vec<String>,
    /// Why it is lost, and what the job can do about that.
    pub reason: Message,
}

/// The parts of a run, the one that matters most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LossKind {
    /// The optimizer's moments and masters.
    Optimizer,
    /// The step at which the job would resume.
    Step,
    /// The optimizer's groups, with their learning rates and other settings.
    Groups,
    /// The state of the learning-rate scheduler.
    Scheduler,
    /// The loss scale of fp16 training.
    LossScale,
    /// Where the job was in its data.
    DataPosition,
    /// The state of the random number generators.
    RandomState,
    /// Other values that the job saved.
    Values,
    /// Other files of the save.
    Files,
}

impl LossKind {
    /// What reports call it, such as `loss_scale`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Optimizer => "optimizer",
            Self::Step => "step",
            Self::Groups => "groups",
            Self::Scheduler => "scheduler",
            Self::LossScale => "loss_scale",
            Self::DataPosition => "data_position",
            Self::RandomState => "random_state",
            Self::Values => "values",
            Self::Files => "files",
        }
    }

    fn in_words(self) -> &'static str {
        match self {
            Self::Optimizer => "the optimizer's state",
            Self::Step => "the step",
            Self::Groups => "the optimizer's groups",
            Self::Scheduler => "the scheduler",
            Self::LossScale => "the loss scale",
            Self::DataPosition => "the position in the data",
            Self::RandomState => "the random state",
            Self::Values => "other values",
            Self::Files => "other files",
        }
    }
}

impl Loss {
    /// A loss that names no key or file.
    pub fn new(kind: LossKind, reason: impl Into<Message>) -> Self {
        Self {
            kind,
            names: Vec::new(),
            reason: reason.into(),
        }
    }

    /// The same loss, of these keys or files.
    pub fn of(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        Self { names, ..self }
    }

    /// The warning about it.
    pub fn message(&self) -> Message {
        let what = self.kind.in_words();
        let shown = self.names[..self.names.len().min(NAMES_SHOWN)].join(", ");
        let names = match self.names.len() {
            0 => String::new(),
            1..=NAMES_SHOWN => format!(" ({shown})"),
            count => format!(" ({shown} and {} more)", count - NAMES_SHOWN),
        };
        message!("not carried: {what}{names}: {}", &self.reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_has_room_for_only_the_first_few_names() {
        let loss = Loss::new(LossKind::Files, "no place").of("a b c d e f g h".split(' '));
        assert_eq!(loss.names.len(), 8);
        assert_eq!(
            loss.message().to_string(),
            "not carried: other files (a, b, c, d, e, f and 2 more): no place"
        );
    }
}
