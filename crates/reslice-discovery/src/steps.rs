//! The names that tell a step.

const PREFIXES: &[&str] = &["global_step_", "step-", "step_", "checkpoint-", "iter_"];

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
    /// What `name` says, if it is such a name.
    pub fn parse(name: &str) -> Option<Self> {
        if let Some(stem) = name.strip_suffix(".ckpt") {
            // Lightning adds `-v1` rather than overwrite, and users add metrics: `epoch=1-step=4-loss=0.3`.
            let step = stem
                .split('-')
                .find_map(|field| decimal(field.strip_prefix("step=")?));
            let is_lightnings =
                stem == "last" || stem.starts_with("last-v") || stem.contains("epoch=");
            return step
                .map(Self::Numbered)
                .or(is_lightnings.then_some(Self::Unnumbered));
        }
        let step = PREFIXES
            .iter()
            .find_map(|prefix| decimal(name.strip_prefix(prefix)?));
        step.map(Self::Numbered)
            .or((name == "release").then_some(Self::Release))
    }

    /// What a tag such as `global_step7` or `global_step7_universal` says. Unlike a step folder, a tag is loaded
    /// through the folder above it.
    pub fn of_tag(name: &str) -> Option<Self> {
        decimal(
            name.strip_suffix("_universal")
                .unwrap_or(name)
                .strip_prefix("global_step")?,
        )
        .map(Self::Numbered)
    }

    /// The step, if the name holds it.
    pub fn step(self) -> Option<u64> {
        if let Self::Numbered(step) = self {
            Some(step)
        } else {
            None
        }
    }
}

pub(crate) fn decimal(text: &str) -> Option<u64> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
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
