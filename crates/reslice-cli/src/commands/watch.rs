//! `watch`.

use std::num::NonZeroU64;

use clap::Args;
use reslice::{Error, Location, Options, Result, Watched};

use super::Answer;
use super::convert::summary;
use crate::flags::{Output, Reading, place};
use crate::table::counted;
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Watch {
    /// A run's root, which need not exist yet
    #[arg(value_parser = place())]
    root: Location,
    /// Where to write. With {step} in it each save is kept; else each replaces the last
    #[arg(value_parser = place())]
    dst: Location,
    /// Convert what is complete now, and exit
    #[arg(long)]
    once: bool,
    /// Only steps that are multiples of N
    #[arg(long, value_name = "N")]
    every: Option<NonZeroU64>,
    /// The time from one look at the run to the next [default: 2]
    #[arg(long, value_name = "SECONDS")]
    interval: Option<f64>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    output: Output,
}

impl Watch {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.reading.set(&mut options);
        self.output.set(&mut options);
        options.once = self.once;
        options.every = self.every;
        options.interval = self.interval;
        let mut failures = 0;
        reslice::watch(&self.root, &self.dst, &options, |event| {
            // Converting goes on even if nobody reads the results any more.
            let _ = terminal.result(event, Vec::new);
            match event {
                Watched::Converted(report) => terminal.status(summary(report)),
                Watched::Failed { source, error, .. } => {
                    terminal.warn(format_args!("{source} was not converted: {error}"));
                    failures += 1;
                }
                _ => {}
            }
        })?;
        if self.once && failures > 0 {
            let conversions = counted(failures, "conversion");
            return Err(Error::incomplete(format!("{conversions} failed")));
        }
        Ok(Answer::Yes)
    }
}
