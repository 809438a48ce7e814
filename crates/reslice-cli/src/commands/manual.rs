//! `completions` and `man`, both made from the definition that `--help` comes from.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Arg, Args, Command};
use clap_complete::Shell;
use reslice::{Result, StoreError};

use super::Answer;
use crate::help;
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Completions {
    /// The shell
    shell: Shell,
}

#[derive(Args, Debug)]
pub(crate) struct Man {
    /// Write reslice.1 and a page for each command into this folder
    folder: Option<PathBuf>,
}

impl Completions {
    pub(crate) fn run(self, terminal: &Terminal) -> Result<Answer> {
        let mut script = Vec::new();
        clap_complete::generate(
            self.shell,
            &mut offering_dtypes(help::command()),
            "reslice",
            &mut script,
        );
        terminal.verbatim(&script).map(|()| Answer::Yes)
    }
}

/// `--dtype` takes many spellings, so its own parser lists none.
fn offering_dtypes(command: Command) -> Command {
    let offer = |arg: Arg| {
        if arg.get_id() == "dtype" {
            arg.value_parser(["fp32", "bf16", "fp16"])
        } else {
            arg
        }
    };
    command.mut_args(offer).mut_subcommands(offering_dtypes)
}

impl Man {
    pub(crate) fn run(self, terminal: &Terminal) -> Result<Answer> {
        let mut command = help::command().disable_help_subcommand(true);
        command.build();
        let made = match &self.folder {
            Some(folder) => fs::create_dir_all(folder)
                .and_then(|()| write_pages(&command, folder))
                .map(|()| String::new()),
            None => page(&command),
        };
        let failed = |cause| {
            StoreError::io(
                "write man pages to",
                self.folder.unwrap_or_default().display(),
                cause,
            )
        };
        terminal
            .verbatim(made.map_err(failed)?.as_bytes())
            .map(|()| Answer::Yes)
    }
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    fs::write(
        folder.join(clap_mangen::Man::new(command.clone()).get_filename()),
        page(command)?,
    )?;
    command
        .get_subcommands()
        .try_for_each(|inner| write_pages(inner, folder))
}

fn page(command: &Command) -> io::Result<String> {
    let mut page = Vec::new();
    clap_mangen::Man::new(command.clone()).render(&mut page)?;
    // Lines to be typed must not be filled or hyphenated.
    let retitled =
        |page: String, title| page.replace(&format!(".SH EXTRA\n{title}\n"), ".SH EXAMPLES\n.nf\n");
    Ok(["Examples:", "Example:"]
        .into_iter()
        .fold(String::from_utf8_lossy(&page).into_owned(), retitled))
}
