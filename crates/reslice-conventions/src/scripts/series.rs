//! Numbered names that no one trainer fixes, such as `checkpoint_7`, `epoch_3.pt` or `epoch-1_step-200`.

use crate::decimal;

const EPOCH_WORDS: [&str; 3] = ["epoch", "epochs", "ep"];
const STEP_WORDS: [&str; 5] = ["step", "steps", "iter", "iteration", "globalstep"];
/// These show a save too, but the number after them may only count the saves.
const SAVE_WORDS: [&str; 5] = ["checkpoint", "ckpt", "chkpt", "save", "snapshot"];
/// The number after one of these tells the pieces of one save apart.
const PIECE_WORDS: [&str; 8] = ["rank", "shard", "part", "of", "tp", "pp", "mp", "dp"];

/// A name with numbers in it.
///
/// ```
/// use reslice_conventions::scripts::NumberedName;
///
/// let early = NumberedName::parse("epoch-0_step-900").ok_or("no number")?;
/// let late = NumberedName::parse("epoch-1_step-80").ok_or("no number")?;
/// assert_eq!(early.series(), late.series());
/// assert!(early.order() < late.order());
/// # Ok::<(), &str>(())
/// ```
#[derive(Clone, Debug)]
pub struct NumberedName {
    series: String,
    /// Each with the word before it, in lower case.
    numbers: Vec<(String, u64)>,
}

impl NumberedName {
    /// `None` if `name` has no number.
    pub fn parse(name: &str) -> Option<Self> {
        let mut series = String::new();
        let mut numbers = Vec::new();
        let mut rest = name;
        while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
            let (text, from_digits) = rest.split_at(start);
            rest = from_digits.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = &from_digits[..from_digits.len() - rest.len()];
            let word = words(text).last().unwrap_or_default();
            numbers.push((word, decimal(digits)?));
            series += text;
            series.push('/');
        }
        series += rest;
        (!numbers.is_empty()).then_some(Self { series, numbers })
    }

    /// What all names of its series share.
    pub fn series(&self) -> &str {
        &self.series
    }

    /// Greater for a later name of the series. Epoch and step count before other numbers, such as a loss.
    pub fn order(&self) -> impl Ord + Clone + use<> {
        let all: Vec<u64> = self.numbers.iter().map(|(_, number)| *number).collect();
        let count = self.number_after(&SAVE_WORDS);
        (self.epoch(), self.step(), count, all)
    }

    /// The number that the name calls an epoch.
    pub fn epoch(&self) -> Option<u64> {
        self.number_after(&EPOCH_WORDS)
    }

    /// The number that the name calls a step. Beside an epoch, it may count within that.
    pub fn step(&self) -> Option<u64> {
        self.number_after(&STEP_WORDS)
    }

    /// Whether its words show one whole save of a run, and not a rank, a shard or a model's size.
    pub fn names_a_save(&self) -> bool {
        let counter = self.epoch().or(self.step());
        let counter = counter.or(self.number_after(&SAVE_WORDS));
        counter.is_some() && self.number_after(&PIECE_WORDS).is_none()
    }

    fn number_after(&self, words: &[&str]) -> Option<u64> {
        let mut numbers = self.numbers.iter();
        let (_, number) = numbers.find(|(word, _)| words.contains(&word.as_str()))?;
        Some(*number)
    }
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_ascii_alphabetic())
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
}

#[cfg(test)]
mod tests {
    use super::NumberedName;

    fn parse(name: &str) -> NumberedName {
        NumberedName::parse(name).unwrap()
    }

    #[test]
    fn the_epoch_counts_before_a_loss() {
        assert!(parse("loss=0.9-epoch=9").order() < parse("loss=0.2-epoch=10").order());
    }

    #[test]
    fn ranks_and_sizes_name_no_save() {
        for name in ["epoch_1_rank_0.pt", "llama-7b", "optimizer_0", "1_Pooling"] {
            assert!(!parse(name).names_a_save(), "{name}");
        }
        for name in ["checkpoint_7", "Epoch3.pth", "model_step_000500.pt"] {
            assert!(parse(name).names_a_save(), "{name}");
        }
    }
}
