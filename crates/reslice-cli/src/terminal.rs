//! Everything that is shown: results on stdout, and all else on stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use reslice::{Error, Notes, Options, Result};
use serde::Serialize;
use tracing::Level;

use crate::flags::GlobalFlags;

const BAR: &str =
    "{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

#[derive(Clone)]
pub(crate) struct Terminal {
    json: bool,
    quiet: bool,
    /// Draws itself only if stderr is a terminal.
    bar: ProgressBar,
}

impl Terminal {
    pub(crate) fn new(flags: &GlobalFlags) -> Self {
        match flags.verbose {
            0 => {}
            1 => crate::trace::start(Level::DEBUG),
            _ => crate::trace::start(Level::TRACE),
        }
        let target = if flags.quiet || flags.verbose > 0 {
            ProgressDrawTarget::hidden()
        } else {
            ProgressDrawTarget::stderr()
        };
        let style =
            ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            json: flags.json,
            quiet: flags.quiet,
            bar: ProgressBar::with_draw_target(None, target).with_style(style),
        }
    }

    /// Options that report to this terminal.
    pub(crate) fn options(&self, flags: &GlobalFlags, stop: Arc<AtomicBool>) -> Options {
        let terminal = self.clone();
        let bar = self.bar.clone();
        let mut options = Options::default();
        options.threads = flags.threads.map(Into::into);
        options.reads = flags.reads.map(Into::into);
        options.block_size = flags.block_size;
        options.no_mmap = flags.no_mmap;
        options.allow = flags.allow.clone();
        options.control.stop = stop;
        options.control.notes = Notes::with_listener(move |warning| terminal.warn(warning))
            .with_spelling(crate::flags::spell);
        options.control.progress = Some(Arc::new(move |done, total| {
            // One command may write many times, as `watch` does.
            if bar.is_finished() || bar.length() != Some(total) {
                bar.reset();
                bar.set_length(total);
            }
            bar.set_position(done);
        }));
        options
    }

    /// The command's result: `value` under `--json`, and else the lines of `text`.
    pub(crate) fn result(
        &self,
        value: &impl Serialize,
        text: impl FnOnce() -> Vec<String>,
    ) -> Result<()> {
        self.clear_progress();
        let mut out = io::BufWriter::new(io::stdout().lock());
        let written = if self.json {
            let json = serde_json::to_string(value).map_err(io::Error::from);
            json.and_then(|json| {
                writeln!(
                    out,
                    "{}",
                    escape_controls(&json, |c| format!("\\u{:04x}", u32::from(c)))
                )
            })
        } else {
            text()
                .iter()
                .try_for_each(|line| writeln!(out, "{}", printable(line)))
        };
        finish(written.and_then(|()| out.flush()))
    }

    /// Text of our own, such as a completion script.
    pub(crate) fn verbatim(&self, text: &[u8]) -> Result<()> {
        finish(
            io::stdout()
                .write_all(text)
                .and_then(|()| io::stdout().flush()),
        )
    }

    /// What was done, for a person. `-q` and `--json` leave it out.
    pub(crate) fn status(&self, text: impl Display) {
        if !self.quiet && !self.json {
            self.say("", text);
        }
    }

    /// What the user must do with the output, which `-q` shows too. `--json` has it in the result.
    pub(crate) fn instruct(&self, text: impl Display) {
        if !self.json {
            self.say("", text);
        }
    }

    /// Shown even under `-q`: a warning may be all that tells of a wrong choice.
    pub(crate) fn warn(&self, text: impl Display) {
        self.say("warning: ", text);
    }

    pub(crate) fn error(&self, text: impl Display) {
        self.say("error: ", text);
    }

    pub(crate) fn clear_progress(&self) {
        if self.bar.length().is_some() {
            self.bar.finish_and_clear();
        }
    }

    /// Lines after the first are indented, so that no name from a file can pass for a message of ours.
    fn say(&self, label: &str, text: impl Display) {
        let lines: Vec<_> = text.to_string().lines().map(printable).collect();
        let say = || writeln!(io::stderr(), "{label}{}", lines.join("\n  "));
        let _ = if self.bar.length().is_some() {
            self.bar.suspend(say)
        } else {
            say()
        };
    }
}

/// An error from before the flags are known, and so before there is a [`Terminal`].
pub(crate) fn show_early_error(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable_lines(text));
}

/// `text` without anything that a terminal would obey, but for its line breaks.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// A reader that has seen enough, such as `head`, is no failure.
fn finish(written: io::Result<()>) -> Result<()> {
    match written {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::Store(
            reslice::StoreError::io("write to", "standard output", cause),
        )),
        _ => Ok(()),
    }
}

/// `text` without anything that a terminal would obey: names come from files, and files from anywhere.
pub(crate) fn printable(text: &str) -> String {
    escape_controls(text, |c| c.escape_default().to_string())
}

fn escape_controls(text: &str, escape: fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            escaped.push_str(&escape(c))
        } else {
            escaped.push(c)
        }
    }
    escaped
}
