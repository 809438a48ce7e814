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
        let mut files = reslice::models()?;
        files.retain(|file| !file.types.is_empty());
        let row = |file: &ModelFile| {
            let forms: Vec<&str> = file.forms.keys().map(String::as_str).collect();
            [
                file.name.to_owned(),
                file.types.join(", "),
                forms.join(", "),
            ]
        };
        terminal.result(&files, || {
            table(
                ["file", "model types", "other forms"],
                files.iter().map(row),
            )
        })?;
        Ok(Answer::Yes)
    }
}
