//! `models`.

use clap::Args;
use reslice::{ModelFile, Result};

use super::Answer;
use crate::table::table;
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Models {
    /// Print the file of this name, or for this model_type
    name: Option<String>,
}

impl Models {
    pub(crate) fn run(self, terminal: &Terminal) -> Result<Answer> {
        if let Some(name) = &self.name {
            let file = reslice::model(name)?;
            terminal.result(&file, || file.text.lines().map(String::from).collect())?;
            return Ok(Answer::Yes);
        }
        let files = reslice::models()?;
        let row = |file: &ModelFile| [file.name.to_owned(), file.types.join(", ")];
        terminal.result(&files, || {
            table(["file", "model types"], files.iter().map(row))
        })?;
        Ok(Answer::Yes)
    }
}
