//! `diff`.

use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use reslice::{Difference, Location, Options, Result, Totals};

use super::Answer;
use crate::flags::{Reading, format, place};
use crate::table::{counted, number, or_dash, table};
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Diff {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    a: Location,
    /// The checkpoint to compare it with
    #[arg(value_parser = place())]
    b: Location,
    /// Values differ only if |a - b| > atol + rtol * |b|
    #[arg(long, value_name = "X")]
    atol: Option<f64>,
    /// The tolerance relative to B's values
    #[arg(long, value_name = "X")]
    rtol: Option<f64>,
    /// List only the N tensors that differ most, by |a - b| / |b|
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// The step of B
    #[arg(long, value_name = "N")]
    step_b: Option<u64>,
    /// B's MindSpore strategy: a file, or a folder of them
    #[arg(long, value_name = "PATH")]
    strategy_b: Option<PathBuf>,
    /// Also edit A as converting to this format would, such as hf's prefixes and presets
    #[arg(long, value_name = "FORMAT", value_parser = format())]
    to: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

impl Diff {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.reading.set(&mut options);
        options.atol = self.atol;
        options.rtol = self.rtol;
        options.top = self.top;
        options.to = self.to;
        options.step_b = self.step_b;
        options.strategy_b = self.strategy_b;
        let diff = reslice::diff(&self.a, &self.b, &options)?;
        terminal.result(&diff, || text(&diff, self.top))?;
        Ok(diff.equal.into())
    }
}

fn text(diff: &reslice::Diff, top: Option<usize>) -> Vec<String> {
    if diff.equal {
        return vec![format!("equal: {}", counted(diff.compared, "tensor"))];
    }
    let mut rows: Vec<_> = diff.differences.iter().map(row).collect();
    for (names, side) in [(&diff.only_in_a, &diff.a), (&diff.only_in_b, &diff.b)] {
        let shown = names.iter().take(top.unwrap_or(usize::MAX));
        rows.extend(shown.map(|name| {
            [
                name.clone(),
                "-".into(),
                "-".into(),
                format!("only in {side}"),
            ]
        }));
    }
    let mut lines = Vec::new();
    if !rows.is_empty() {
        lines = table(["tensor", "relative>", "cosine>", "difference"], rows);
    }
    if diff.totals.count > 0 {
        lines.push(in_all(&diff.totals));
    }
    lines.push(verdict(diff));
    lines
}

fn row(difference: &Difference) -> [String; 4] {
    [
        difference.name.clone(),
        or_dash(difference.relative_norm.map(number)),
        or_dash(difference.cosine.map(cosine)),
        how(difference),
    ]
}

/// Two saves of one run are so close that four digits would show 1.
fn cosine(value: f64) -> String {
    format!("{value:.6}")
}

fn in_all(totals: &Totals) -> String {
    let [count, elements] = [totals.count, totals.elements].map(HumanCount);
    let verb = if totals.count == 1 {
        "differs"
    } else {
        "differ"
    };
    let mut parts = vec![format!("{count} of {elements} elements {verb}")];
    parts.extend(
        totals
            .relative_norm
            .map(|size| format!("relative difference {}", number(size))),
    );
    parts.extend(
        totals
            .cosine
            .map(|value| format!("cosine {}", cosine(value))),
    );
    format!("in all: {}", parts.join(", "))
}

/// `different: 2 tensors differ, 36 tensors are equal, and 1 tensor is only in run`.
fn verdict(diff: &reslice::Diff) -> String {
    let differing = diff.totals.tensors;
    let kinds = [
        (differing, "differs", "differ", String::new()),
        (diff.compared - differing, "is", "are", " equal".into()),
        (
            diff.only_in_a.len(),
            "is",
            "are",
            format!(" only in {}", diff.a),
        ),
        (
            diff.only_in_b.len(),
            "is",
            "are",
            format!(" only in {}", diff.b),
        ),
    ];
    let mut clauses = Vec::new();
    for (count, singular, plural, rest) in kinds {
        if count > 0 {
            let verb = if count == 1 { singular } else { plural };
            clauses.push(format!("{} {verb}{rest}", counted(count, "tensor")));
        }
    }
    if let [_, .., last] = clauses.as_mut_slice() {
        last.insert_str(0, "and ");
    }
    format!("different: {}", clauses.join(", "))
}

fn how(difference: &Difference) -> String {
    let [dtype_a, dtype_b] = difference.dtypes;
    let [shape_a, shape_b] = &difference.shapes;
    let mut ways = Vec::new();
    if let Some(at) = &difference.at {
        let size = difference.max_abs.map_or("NaN or Inf".into(), number);
        let count = difference.count;
        let total: u64 = shape_a.iter().product();
        ways.push(format!(
            "up to {size} at {at:?}, in {count} of {total} elements"
        ));
    }
    if shape_a != shape_b {
        ways.push(format!("shape {shape_a:?} against {shape_b:?}"));
    }
    if dtype_a != dtype_b {
        ways.push(format!("dtype {dtype_a} against {dtype_b}"));
    }
    ways.join("; ")
}
