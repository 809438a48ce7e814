//! `diff`.

use std::path::PathBuf;

use clap::Args;
use reslice::{Difference, Location, Options, Result};

use super::Answer;
use crate::flags::{Reading, format, place};
use crate::table::{counted, number, table};
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Diff {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    a: Location,
    /// Another
    #[arg(value_parser = place())]
    b: Location,
    /// Values differ only if |a - b| > atol + rtol * |b|
    #[arg(long, value_name = "X")]
    atol: Option<f64>,
    /// The tolerance relative to B's values
    #[arg(long, value_name = "X")]
    rtol: Option<f64>,
    /// The step of B
    #[arg(long, value_name = "N")]
    step_b: Option<u64>,
    /// The MindSpore strategy by which B is cut
    #[arg(long, value_name = "FILE_OR_FOLDER")]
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
        options.to = self.to;
        options.step_b = self.step_b;
        options.strategy_b = self.strategy_b;
        let diff = reslice::diff(&self.a, &self.b, &options)?;
        terminal.result(&diff, || text(&diff))?;
        Ok(diff.equal.into())
    }
}

fn text(diff: &reslice::Diff) -> Vec<String> {
    if diff.equal {
        return vec![format!("equal: {}", counted(diff.compared, "tensor"))];
    }
    let alone = |names: &[String], side: &str| {
        names
            .iter()
            .map(|name| [name.clone(), format!("only in {side}")])
            .collect::<Vec<_>>()
    };
    let rows = diff
        .differences
        .iter()
        .map(|difference| [difference.name.clone(), how(difference)]);
    let mut lines = table(
        ["tensor", "difference"],
        rows.chain(alone(&diff.only_in_a, &diff.a))
            .chain(alone(&diff.only_in_b, &diff.b)),
    );
    let differ = diff.differences.len();
    let alone = diff.only_in_a.len() + diff.only_in_b.len();
    lines.push(format!(
        "different: {differ} of {} in both, and {alone} on one side only",
        counted(diff.compared, "tensor")
    ));
    lines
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
