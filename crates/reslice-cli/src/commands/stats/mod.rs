//! `stats`.

mod summary;

use clap::Args;
use reslice::{Location, Options, Result, TensorStats};

use super::Answer;
use crate::flags::{Reading, place};
use crate::table::{number, or_dash, table};
use crate::terminal::Terminal;
use crate::view::{View, ViewFlags};

/// The most files that are named for one tensor; `--json` has them all.
const HOLDERS_SHOWN: usize = 4;

#[derive(Args, Debug)]
pub(crate) struct Stats {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    src: Location,
    /// Find the run's first save with a NaN or an infinity
    ///
    /// It bisects the saves. --step or --tag names the last one to look at.
    #[arg(long)]
    first_bad: bool,
    #[command(flatten)]
    view: ViewFlags,
    #[command(flatten)]
    reading: Reading,
}

impl Stats {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.reading.set(&mut options);
        options.first_bad = self.first_bad;
        let stats = reslice::stats(&self.src, &options)?;
        terminal.result(&stats, || match (&stats.search, self.view.view()) {
            (Some(search), view) => summary::of_search(&stats, search, view),
            (None, View::Full) => text(&stats),
            (None, view) => summary::text(&stats, view),
        })?;
        let mut tensors = stats.tensors.iter();
        if !self.first_bad
            && let Some(first) = tensors.find(|tensor| tensor.nan + tensor.inf > 0)
        {
            terminal.error(format_args!(
                "{} holds numbers that are not finite, first in {}",
                stats.path, first.name
            ));
        }
        Ok(stats.ok.into())
    }
}

fn text(stats: &reslice::Stats) -> Vec<String> {
    let row = |tensor: &TensorStats| {
        let [min, max, mean] =
            [tensor.min, tensor.max, tensor.mean].map(|value| or_dash(value.map(number)));
        [
            tensor.name.clone(),
            tensor.dtype.into(),
            tensor.nan.to_string(),
            tensor.inf.to_string(),
            min,
            max,
            mean,
            number(tensor.norm),
        ]
    };
    let heads = [
        "tensor", "dtype", "NaN>", "Inf>", "min>", "max>", "mean>", "norm>",
    ];
    let mut lines = table(heads, stats.tensors.iter().map(row));
    lines.extend(stats.tensors.iter().flat_map(findings));
    lines
}

fn findings(tensor: &TensorStats) -> Vec<String> {
    let mut lines = Vec::new();
    for holder in tensor.holders.iter().take(HOLDERS_SHOWN) {
        let what = if tensor.all_zero {
            "all zero".into()
        } else {
            format!("{} NaN and {} Inf", holder.nan, holder.inf)
        };
        let rank = holder
            .rank
            .map(|rank| format!("on rank {rank}, "))
            .unwrap_or_default();
        lines.push(format!("{}: {what} {rank}in {}", tensor.name, holder.file));
    }
    if tensor.holders.len() > HOLDERS_SHOWN {
        lines.push(format!(
            "{}: and in {} more files",
            tensor.name,
            tensor.holders.len() - HOLDERS_SHOWN
        ));
    }
    lines
}
