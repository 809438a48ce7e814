//! Numbers and columns for people.

use std::fmt::Display;

use reslice::Rank;

use crate::terminal::printable;

/// One long cell does not push the columns of all other rows further than this.
const WIDEST: usize = 100;

/// `rows` under `heads`, in columns. A head that ends in `>` has its column flush right.
pub(crate) fn table<const N: usize>(
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let head = heads.map(|head| head.trim_end_matches('>').to_owned());
    let rows: Vec<_> = [head]
        .into_iter()
        .chain(rows.into_iter().map(|row| row.map(|cell| printable(&cell))))
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
            .min(WIDEST)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .zip(heads)
            .map(|((cell, width), head)| match head.ends_with('>') {
                true => format!("{cell:>width$}"),
                false => format!("{cell:<width$}"),
            });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub(crate) fn bytes(count: u64) -> String {
    indicatif::BinaryBytes(count).to_string()
}

/// `1 file`, `2 files`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Four significant digits.
pub(crate) fn number(value: f64) -> String {
    match value.abs() {
        size if size < 1e6 && value.fract() == 0.0 => format!("{value}"),
        size if (0.01..1e4).contains(&size) => {
            format!("{value:.*}", (3.0 - size.log10().floor()) as usize)
        }
        _ => format!("{value:.3e}"),
    }
}

/// Ascending ranks as runs: `0-3, 6`.
pub(crate) fn rank_runs(ranks: &[Rank]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    or_dash((!ranks.is_empty()).then(|| runs.collect::<Vec<_>>().join(", ")))
}
