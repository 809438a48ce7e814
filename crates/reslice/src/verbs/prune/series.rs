//! Which saves one job wrote one after another. Only such a save makes an older one needless.

use std::sync::LazyLock;

use regex::Regex;
use reslice_conventions::scripts::{NumberedName, STEP_FILE};
use reslice_conventions::{StepName, decimal};

use super::survey::Surveyed;

type Pattern = LazyLock<Option<Regex>>;

/// The numbers in a name that change from save to save. Any other, such as a learning rate, tells experiments apart.
static COUNTER: Pattern = LazyLock::new(|| {
    let words = "epochs?|ep|steps?|iter|iteration|checkpoint|ckpt|chkpt|save|snapshot|samples|loss|acc|accuracy";
    Regex::new(&format!(r"(?i)({words})[^a-z0-9]*[0-9]+(\.[0-9]+)?")).ok()
});
/// A metric as Lightning spells it.
static METRIC: Pattern =
    LazyLock::new(|| Regex::new(r"=-?([0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?|nan|inf)").ok());
/// The epoch and the step at the end of MindSpore's names.
static POSITION: Pattern = LazyLock::new(|| Regex::new(r"-[0-9]+_[0-9]+").ok());

/// What the names of its series share. `None` for a name that someone chose, such as `best` or `final`.
pub(super) fn series_of(surveyed: &Surveyed) -> Option<String> {
    let save = surveyed.save.as_ref()?;
    let name = surveyed.candidate.path.name();
    let without = |pattern: &Pattern, name: &str, with: &str| {
        Some(pattern.as_ref()?.replace_all(name, with).into_owned())
    };
    // A Universal checkpoint is someone's conversion.
    if name.to_lowercase().contains("best") || name.ends_with("_universal") {
        return None;
    }
    if !surveyed.is_folder && save.position.is_some() && !name.starts_with("epoch") {
        return without(&POSITION, &name, "");
    }
    if StepName::parse(&name).is_some() && name.contains('=') {
        return without(&METRIC, &name, "=");
    }
    // A bare number may be a job's id or a seed, unless the script has saved its step with it.
    if decimal::<u64>(&name).is_some() {
        let step_file = format!("{name}/{STEP_FILE}");
        let has_step = surveyed.parts.iter().any(|part| part.path == step_file);
        return has_step.then(String::new);
    }
    // The names of rank files and shards have other numbers than their tags.
    let name = match save.files.is_empty() || surveyed.is_folder {
        true => &name,
        false => &surveyed.candidate.tag,
    };
    NumberedName::parse(name).filter(NumberedName::names_a_save)?;
    without(&COUNTER, name, "$1")
}

/// Its step, or else the epoch or the count in its name.
pub(super) fn number_of(surveyed: &Surveyed) -> Option<u64> {
    let in_name = || {
        let counter = COUNTER.as_ref()?.find(&surveyed.candidate.tag)?.as_str();
        decimal(counter.trim_start_matches(|letter: char| !letter.is_ascii_digit()))
    };
    surveyed.step.or_else(in_name)
}
