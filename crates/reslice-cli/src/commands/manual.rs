//! `completions` and `man`, both made from the definition that `--help` comes from.

use std::path::PathBuf;

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use reslice::Result;

use super::Answer;
use crate::cli::Cli;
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
        clap_complete::generate(self.shell, &mut Cli::command(), "reslice", &mut script);
        terminal.verbatim(&script).map(|()| Answer::Yes)
    }
}

impl Man {
    pub(crate) fn run(self, terminal: &Terminal) -> Result<Answer> {
        let mut page = Vec::new();
        let made = match &self.folder {
            Some(folder) => {
                std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
            }
            None => clap_mangen::Man::new(Cli::command()).render(&mut page),
        };
        made.map_err(|cause| {
            reslice::StoreError::io("write man pages to", self.folder.unwrap_or_default().display(), cause)
        })?;
        terminal.verbatim(&page).map(|()| Answer::Yes)
    }
}
