//! `convert` and `reshard`.

use clap::Args;
use reslice::{Location, Options, Report, Result};

use super::Answer;
use crate::flags::{NewLayout, Output, Reading, Share, place};
use crate::table::{bytes, counted};
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Convert {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    src: Location,
    /// The file or folder to write
    ///
    /// Without it, a ZeRO save that Trainer did not write goes to SRC/converted.ckpt, and --per-file writes beside each
    /// input.
    #[arg(value_parser = place())]
    dst: Option<Location>,
    #[command(flatten)]
    writing: Writing,
}

#[derive(Args, Debug)]
pub(crate) struct Reshard {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    src: Location,
    /// The folder to write
    #[arg(value_parser = place())]
    dst: Location,
    #[command(flatten)]
    layout: NewLayout,
    #[command(flatten)]
    writing: Writing,
}

/// The flags of every command that describes an output.
#[derive(Args, Debug)]
pub(crate) struct Writing {
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    share: Share,
}

impl Writing {
    pub(crate) fn set(self, options: &mut Options) {
        self.reading.set(options);
        self.output.set(options);
        self.share.set(options);
    }
}

impl Convert {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.writing.set(&mut options);
        show(
            terminal,
            &reslice::convert(&self.src, self.dst.as_ref(), &options)?,
        )
    }
}

impl Reshard {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.layout.set(&mut options);
        self.writing.set(&mut options);
        show(terminal, &reslice::reshard(&self.src, &self.dst, &options)?)
    }
}

pub(crate) fn show(terminal: &Terminal, report: &Report) -> Result<Answer> {
    terminal.result(report, Vec::new)?;
    terminal.status(summary(report));
    if let Some(line) = job_flags(report) {
        terminal.instruct(line);
    }
    Ok(Answer::Yes)
}

/// The flags that the job needs, ready to be pasted into a shell.
pub(crate) fn job_flags(report: &Report) -> Option<String> {
    let words = shlex::Quoter::new()
        .allow_nul(true)
        .join(report.job_flags.iter().map(String::as_str))
        .ok()?;
    if words.is_empty() {
        return None;
    }
    Some(format!("start the job with: {words}"))
}

pub(crate) fn summary(report: &Report) -> String {
    let source = report.source.as_deref().unwrap_or_default();
    let destination = report.destination.as_deref().unwrap_or_default();
    let mut text = format!(
        "{source} -> {destination} ({}): {}, {} in {}",
        report.format,
        counted(report.tensors, "tensor"),
        bytes(report.bytes_written),
        counted(report.files.len(), "file"),
    );
    if !report.skipped.is_empty() {
        text += &format!(", and {} there already", report.skipped.len());
    }
    if !report.complete {
        text += "; other workers' files are still to come";
    }
    text
}
