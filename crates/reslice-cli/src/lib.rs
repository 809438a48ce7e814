//! The `reslice` command as a function, so that the Python package can offer it too.
//!
//! ```
//! assert_eq!(reslice_cli::run(["reslice", "latest", "a/run/that/has/not/begun"]), 1);
//! ```

mod cli;
mod commands;
mod flags;
mod signals;
mod table;
mod terminal;

use std::ffi::OsString;

use clap::Parser;
use reslice::Error;

use crate::cli::Cli;
use crate::commands::Answer;
use crate::signals::Signals;
use crate::terminal::Terminal;

const COULD_NOT_RUN: u8 = 2;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
///
/// It prints, and it takes over the process's SIGINT, SIGTERM, SIGHUP and SIGBUS.
pub fn run(words: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let cli = match Cli::try_parse_from(words) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { COULD_NOT_RUN } else { 0 };
        }
    };
    let (terminal, signals) = (Terminal::new(&cli.manners), Signals::catch());
    let result = cli.command.run(&terminal, terminal.options(&cli.manners, signals.stop()));
    terminal.clear_progress();
    match result {
        Ok(Answer::Yes) => 0,
        Ok(Answer::No) => 1,
        Err(error) => {
            terminal.error(&error);
            if matches!(error, Error::Interrupted) { signals.status() } else { COULD_NOT_RUN }
        }
    }
}
