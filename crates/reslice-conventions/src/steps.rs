//! The names that tell a step.

use crate::{CONVENTIONS, all, decimal};

/// What the name of a step folder says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepName {
    /// `global_step_5`, `epoch=1-step=5.ckpt` and the like.
    Numbered(u64),
    /// Lightning's `last.ckpt` or `epoch=1.ckpt`, whose step only its contents tell.
    Unnumbered,
    /// Megatron's `release`, from which a run starts.
    Release,
}

impl StepName {
    /// What `name` says, if some trainer names a save so.
    pub fn parse(name: &str) -> Option<Self> {
        let step = all(|trainer| trainer.saves.prefixes)
            .find_map(|prefix| decimal(name.strip_prefix(prefix)?));
        if let Some(step) = step {
            return Some(Self::Numbered(step));
        }
        let mut parsers = CONVENTIONS.iter().filter_map(|trainer| trainer.saves.parse);
        parsers.find_map(|parse| parse(name))
    }

    /// What one of DeepSpeed's tags says, such as `global_step7` or `global_step7_universal`. Unlike a step folder,
    /// a tag is loaded through the folder above it.
    pub fn of_tag(name: &str) -> Option<Self> {
        let name = name.strip_suffix("_universal").unwrap_or(name);
        decimal(name.strip_prefix("global_step")?).map(Self::Numbered)
    }

    /// The step, if the name holds it.
    pub fn step(self) -> Option<u64> {
        match self {
            Self::Numbered(step) => Some(step),
            Self::Unnumbered | Self::Release => None,
        }
    }
}

/// The name of a save at step `new`, for the `name` of one at step `old`: `iter_0000020` for `iter_0000001`.
///
/// A name without that number, such as `last.ckpt`, stays.
pub fn with_other_step(name: &str, old: u64, new: u64) -> String {
    let mut end = name.len();
    while let Some(last) = name[..end].rfind(|letter: char| letter.is_ascii_digit()) {
        let start = name[..last]
            .trim_end_matches(|letter: char| letter.is_ascii_digit())
            .len();
        let digits = &name[start..=last];
        if digits.parse() == Ok(old) {
            let width = if digits.starts_with('0') {
                digits.len()
            } else {
                0
            };
            return format!("{}{new:0width$}{}", &name[..start], &name[last + 1..]);
        }
        end = start;
    }
    name.into()
}

#[cfg(test)]
mod tests {
    use super::StepName::{self, *};

    #[test]
    fn only_whole_names_are_steps() {
        for (name, expected) in [
            ("global_step_0", Some(Numbered(0))),
            ("iter_0000020", Some(Numbered(20))),
            ("epoch=1-step=40-v1.ckpt", Some(Numbered(40))),
            ("last-v2.ckpt", Some(Unnumbered)),
            ("epoch=1-val_loss=0.20.ckpt", Some(Unnumbered)),
            ("release", Some(Release)),
            ("global_step_", None),
            ("global_step_70.tmp", None),
            ("tmp-checkpoint-5", None),
            ("step_+5", None),
        ] {
            assert_eq!(StepName::parse(name), expected, "{name}");
        }
    }
}
