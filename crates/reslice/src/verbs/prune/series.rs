//! Which saves one job wrote one after another. Only such a save makes an older one needless.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use reslice_conventions::scripts::{NumberedName, STEP_FILE};
use reslice_conventions::{StepName, decimal};

use super::survey::Surveyed;

type Pattern = LazyLock<Option<Regex>>;

/// The numbers in a name that change from save to save. Any other, such as a learning rate, tells experiments apart.
static COUNTER: Pattern = LazyLock::new(|| {
    let words = "epochs?|ep|steps?|iter|iteration|checkpoint|ckpt|chkpt|save|snapshot|samples|loss|acc|accuracy";
    Regex::new(&format!(r"(?i)({words})[^a-z0-9]*[0-9]+(\.[0-9]+)?")).ok()
});
/// A number as Lightning spells it: its key, and its fraction or exponent if it has one.
static KEYED: Pattern = LazyLock::new(|| {
    Regex::new(r"(\w*)=-?(?:[0-9]+((?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)|nan|inf)").ok()
});
/// The keys of counters.
static COUNTER_KEY: Pattern =
    LazyLock::new(|| Regex::new(r"(?i)(^|_)(epoch|step|iter|iteration|samples|tokens)s?$").ok());
/// The keys of metrics, as far as their words show it.
static METRIC_KEY: Pattern = LazyLock::new(|| {
    let words =
        "val|valid|validation|eval|test|train|loss|acc|accuracy|score|reward|wer|ppl|f1|auc";
    Regex::new(&format!("(?i)(^|_)({words})(_|$)")).ok()
});
/// The keys of the settings that experiments often differ in.
static SETTING_KEY: Pattern = LazyLock::new(|| {
    let words =
        "lr|rate|wd|decay|dropout|alpha|beta|gamma|lambda|momentum|temperature|ratio|frac|fraction";
    Regex::new(&format!("(?i)(^|_)({words})[0-9]?$")).ok()
});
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
        return without_counters_and_metrics(&name);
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

/// `fold=1-epoch=2-dice=0.8` gives `fold=1-epoch=-dice=`.
fn without_counters_and_metrics(name: &str) -> Option<String> {
    Some(take_apart(name)?.0)
}

/// The keys of the metrics in one of Lightning's names.
pub(super) fn metrics_in(name: &str) -> Vec<String> {
    take_apart(name).unwrap_or_default().1
}

/// Both of those. A number under an unknown key is a metric only if it has a fraction and comes after a counter.
fn take_apart(name: &str) -> Option<(String, Vec<String>)> {
    let [counter, metric, setting] =
        [&COUNTER_KEY, &METRIC_KEY, &SETTING_KEY].map(|it| it.as_ref());
    let (counter, metric, setting) = (counter?, metric?, setting?);
    let mut is_after_counter = false;
    let mut metrics = Vec::new();
    let shorten = |found: &Captures| {
        let key = &found[1];
        let is_whole = found.get(2).is_some_and(|fraction| fraction.is_empty());
        if counter.is_match(key) {
            is_after_counter = true;
        } else if !setting.is_match(key) && (metric.is_match(key) || is_after_counter && !is_whole)
        {
            metrics.push(key.to_owned());
        } else {
            return found[0].to_owned();
        }
        format!("{key}=")
    };
    let series = KEYED.as_ref()?.replace_all(name, shorten).into_owned();
    Some((series, metrics))
}

/// Its step, or else the epoch or the count in its name.
pub(super) fn number_of(surveyed: &Surveyed) -> Option<u64> {
    let in_name = || {
        let counter = COUNTER.as_ref()?.find(&surveyed.candidate.tag)?.as_str();
        decimal(counter.trim_start_matches(|letter: char| !letter.is_ascii_digit()))
    };
    surveyed.step.or_else(in_name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_keeps_the_numbers_that_tell_experiments_apart() {
        for (name, series) in [
            ("fold=1-epoch=2-dice=0.8.ckpt", "fold=1-epoch=-dice=.ckpt"),
            ("p=0.1-epoch=2-step=40-v1", "p=0.1-epoch=-step=-v1"),
            (
                "epoch=2-lr=1e-05-seed=3-mIoU=nan",
                "epoch=-lr=1e-05-seed=3-mIoU=",
            ),
            (
                "asr--val_wer=-0.5-epoch=0-consumed_samples=80.0",
                "asr--val_wer=-epoch=-consumed_samples=",
            ),
        ] {
            assert_eq!(
                super::without_counters_and_metrics(name).as_deref(),
                Some(series)
            );
        }
    }
}
