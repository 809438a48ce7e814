//! The `reslice` command as a function, so that the Python package can offer it too.
//!
//! ```
//! assert_eq!(reslice_cli::run(["reslice", "latest", "a/run/that/has/not/begun"]), 1);
//! ```

mod cli;
mod commands;
mod flags;
mod fold;
mod help;
mod signals;
mod table;
mod terminal;
mod trace;
mod view;

use std::error::Error as _;
use std::ffi::OsString;

use clap::FromArgMatches;
use reslice::{Error, Location, StoreError};

use crate::cli::Cli;
use crate::commands::Answer;
use crate::signals::Signals;
pub use crate::terminal::printable_lines;
use crate::terminal::{Terminal, printable, show_early_error};

const COULD_NOT_RUN: u8 = 2;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
///
/// It prints, and it takes over the process's SIGINT, SIGTERM, SIGHUP and SIGBUS.
pub fn run(words: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let words: Vec<OsString> = words.into_iter().map(Into::into).collect();
    // The parser's errors quote their word, and so do many of ours, whichever flag it was given to.
    if let Err(error) = words.iter().try_for_each(Location::refuse_credentials) {
        show_early_error(&format!("error: {error}"));
        return COULD_NOT_RUN;
    }
    let cli = match parse(&words) {
        Ok(cli) => cli,
        Err(usage) => return show_usage(&usage, &words),
    };
    let terminal = Terminal::new(&cli.global);
    let signals = Signals::catch();
    let options = terminal.options(&cli.global, signals.stop());
    let result = cli.command.run(&terminal, options);
    terminal.clear_progress();
    match result {
        Ok(Answer::Yes) => 0,
        Ok(Answer::No) => 1,
        Err(error) => {
            terminal.error(error.message().spelled(flags::spell));
            if matches!(error, Error::Interrupted) {
                signals.status()
            } else {
                COULD_NOT_RUN
            }
        }
    }
}

fn parse(words: &[OsString]) -> Result<Cli, clap::Error> {
    let matches = help::command().try_get_matches_from(words)?;
    Cli::from_arg_matches(&matches)
}

/// Prints the help, the version or the parser's error, and returns the exit status.
fn show_usage(usage: &clap::Error, words: &[OsString]) -> u8 {
    // A URL also fails for its store's settings, with which `--help` cannot help.
    if let Some(cause) = usage.source()
        && cause.is::<StoreError>()
    {
        show_early_error(&format!("error: {}", printable(&cause.to_string())));
        return COULD_NOT_RUN;
    }
    let is_plain = |word: &OsString| printable(&word.to_string_lossy()) == word.to_string_lossy();
    if usage.use_stderr() && !words.iter().all(is_plain) {
        show_early_error(&usage.to_string());
    } else {
        let _ = usage.print();
    }
    if usage.use_stderr() { COULD_NOT_RUN } else { 0 }
}
