//! `average`.

use std::num::NonZeroUsize;

use clap::Args;
use reslice::{Location, Options, Result};

use super::convert::{Writing, show};
use super::{Answer, plan};
use crate::flags::place;
use crate::table::counted;
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Average {
    /// Files or saves; with --last, one run's root
    #[arg(value_parser = place(), required = true)]
    src: Vec<Location>,
    /// Where to write
    #[arg(short, long, value_name = "DST", value_parser = place())]
    output: Location,
    /// Average the run's N newest complete saves, up to --step if given
    #[arg(long, value_name = "N")]
    last: Option<NonZeroUsize>,
    /// A weight for each source, such as 1,2,1 [default: all alike]
    ///
    /// With --last, the oldest save comes first.
    #[arg(
        long,
        value_name = "W,...",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    weights: Vec<f64>,
    /// Show what would be read and written, and write nothing
    #[arg(long)]
    plan: bool,
    #[command(flatten)]
    writing: Writing,
}

impl Average {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.writing.set(&mut options);
        options.last = self.last;
        options.weights = self.weights;
        if self.plan {
            let report = reslice::plan_average(&self.src, Some(&self.output), &options)?;
            terminal.result(&report, || plan::text(&report))?;
            return Ok(Answer::Yes);
        }
        let report = reslice::average(&self.src, &self.output, &options)?;
        let paths: Vec<_> = report.averaged.iter().map(|it| it.path.as_str()).collect();
        let saves = counted(paths.len(), "save");
        terminal.status(format!("averaged {saves}: {}", paths.join(", ")));
        show(terminal, &report)
    }
}
