//! `verify`.

use clap::Args;
use reslice::{Location, Options, Result};

use super::Answer;
use crate::flags::{Reading, place};
use crate::table::{bytes, counted};
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Verify {
    /// A file, a save, or a run's root, whose tracked or else newest save is checked
    #[arg(value_parser = place())]
    src: Location,
    #[command(flatten)]
    reading: Reading,
}

impl Verify {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.reading.set(&mut options);
        let found = reslice::verify(&self.src, &options)?;
        for problem in &found.problems {
            terminal.error(problem);
        }
        let verdict = if found.ok {
            "ok".into()
        } else {
            counted(found.problems.len(), "problem")
        };
        let tensors = counted(found.tensors, "tensor");
        let checksums = counted(found.checksums, "checksum");
        let line = format!(
            "{}: {verdict}; read {tensors} of {}, and {checksums}",
            found.path,
            bytes(found.bytes)
        );
        terminal.result(&found, || vec![line])?;
        Ok(found.ok.into())
    }
}
