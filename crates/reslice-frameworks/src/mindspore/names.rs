//! What the names of rank folders and checkpoint files say.

use std::ops::Range;

use reslice_core::Rank;

use crate::common::support::decimal;

/// Stands for the rank in a file's stem.
pub(super) const RANK: &str = "{rank}";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Format {
    Safetensors,
    Ckpt,
}

impl Format {
    pub(super) fn extension(self) -> &'static str {
        match self {
            Self::Safetensors => ".safetensors",
            Self::Ckpt => ".ckpt",
        }
    }
}

/// `PREFIX[-EPOCH_STEP[_breakpoint]][_partN].EXT`
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FileName {
    /// Without `_partN`.
    pub(super) stem: String,
    prefix_len: usize,
    /// The epoch, and the step within it.
    pub(super) position: Option<(u64, u64)>,
    pub(super) part: Option<u32>,
    pub(super) format: Format,
}

impl FileName {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let strip = |format: Format| Some((name.strip_suffix(format.extension())?, format));
        let (stem, format) = strip(Format::Ckpt).or_else(|| strip(Format::Safetensors))?;
        let part = stem
            .rsplit_once("_part")
            .and_then(|(stem, number)| Some((stem, Some(decimal(number)?))));
        let (stem, part) = part.unwrap_or((stem, None));
        let (prefix, position) =
            split_position(stem).map_or((stem, None), |(prefix, at)| (prefix, Some(at)));
        Some(Self {
            stem: stem.into(),
            prefix_len: prefix.len(),
            position,
            part,
            format,
        })
    }

    pub(super) fn prefix(&self) -> &str {
        &self.stem[..self.prefix_len]
    }

    /// What follows the prefix, such as `-11_2`.
    pub(super) fn ending(&self) -> &str {
        &self.stem[self.prefix_len..]
    }

    /// Whether the stem ends in `suffix`, from a `-` or `_` on: `1_2` is not `11_2`.
    pub(super) fn has_suffix(&self, suffix: &str) -> bool {
        let at_a_break = |rest: &str| {
            rest.is_empty() || rest.ends_with(['-', '_']) || suffix.starts_with(['-', '_'])
        };
        let with_part = self.part.map(|part| format!("{}_part{part}", self.stem));
        [Some(&self.stem), with_part.as_ref()]
            .into_iter()
            .flatten()
            .any(|stem| stem.strip_suffix(suffix).is_some_and(at_a_break))
    }

    /// The ways to read the prefix of `rank`'s file, likeliest first. For rank 1, `net_1` may be the name of every
    /// rank's file after a restart, or else `net_{rank}`.
    pub(super) fn patterns(&self, rank: Rank) -> Vec<String> {
        let prefix = self.prefix();
        let places: Vec<_> = numbers(prefix)
            .filter(|place| prefix[place.clone()] == rank.to_string())
            .collect();
        let replaced = |places: &[Range<usize>]| {
            let mut pattern = prefix.to_owned();
            for place in places.iter().rev() {
                pattern.replace_range(place.clone(), RANK);
            }
            pattern
        };
        let (declared, others): (Vec<_>, Vec<_>) = places
            .chunks(1)
            .partition(|one| says_rank(&prefix[..one[0].start]));
        let mut patterns: Vec<_> = declared
            .into_iter()
            .chain([&[][..]])
            .chain(others)
            .map(replaced)
            .collect();
        if places.len() > 1 {
            patterns.push(replaced(&places));
        }
        patterns
    }

    /// The rank in a name such as MindFormers' `llama_rank_3-1_4`.
    pub(super) fn declared_rank(&self) -> Option<Rank> {
        let prefix = self.prefix();
        numbers(prefix)
            .find(|place| says_rank(&prefix[..place.start]))
            .and_then(|place| decimal(&prefix[place]))
    }
}

pub(super) fn split_position(stem: &str) -> Option<(&str, (u64, u64))> {
    let (prefix, position) = stem
        .strip_suffix("_breakpoint")
        .unwrap_or(stem)
        .rsplit_once('-')?;
    let (epoch, step) = position.split_once('_')?;
    Some((prefix, (decimal(epoch)?, decimal(step)?)))
}

/// A later run in the same folder adds `_1`, `_2`, ... to its prefix.
pub(super) fn split_restart(prefix: &str) -> (&str, u64) {
    let split = prefix.rsplit_once('_').filter(|(base, _)| !says_rank(base));
    split
        .and_then(|(base, number)| Some((base, decimal(number)?)))
        .unwrap_or((prefix, 0))
}

/// The rank of a folder named `rank_N` or `rankN`.
pub(super) fn folder_rank(name: &str) -> Option<Rank> {
    let rest = name.strip_prefix("rank")?;
    let digits = rest.strip_prefix('_').unwrap_or(rest);
    decimal(digits).filter(|rank: &Rank| rank.to_string() == digits)
}

fn says_rank(before: &str) -> bool {
    before.ends_with("rank") || before.ends_with("rank_")
}

/// Where each run of digits lies.
fn numbers(text: &str) -> impl Iterator<Item = Range<usize>> {
    let runs = text
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let mut places = Vec::new();
    let mut start = 0;
    for run in runs {
        if run[0].is_ascii_digit() {
            places.push(start..start + run.len());
        }
        start += run.len();
    }
    places.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_taken_apart() {
        let name = FileName::parse("qwen2-7b_rank_2_2-11_4_breakpoint_part3.ckpt").unwrap();
        assert_eq!(
            (name.prefix(), name.position, name.part),
            ("qwen2-7b_rank_2_2", Some((11, 4)), Some(3))
        );
        assert_eq!(name.declared_rank(), Some(2));
        assert_eq!(
            split_restart(&name.patterns(2)[0]),
            ("qwen2-7b_rank_{rank}", 2)
        );
        assert_eq!(FileName::parse("net-11_2.tmp"), None);
    }

    #[test]
    fn a_suffix_starts_at_a_break() {
        let name = FileName::parse("net-11_2.safetensors").unwrap();
        let matches =
            ["11_2", "-11_2", "2", "net-11_2", "1_2", "11"].map(|suffix| name.has_suffix(suffix));
        assert_eq!(matches, [true, true, true, true, false, false]);
    }
}
