//! The trace that `-v` prints.

use std::io::{self, Write};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::terminal::printable;

pub(crate) fn start(level: Level) {
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(Line::default);
    let ours = Targets::new().with_target("reslice", level);
    let _ = log
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .finish()
        .with(ours)
        .try_init();
}

/// One event, which goes to stderr as one line, with nothing in it that a terminal would obey.
#[derive(Default)]
struct Line(Vec<u8>);

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let text = String::from_utf8_lossy(&self.0);
        let _ = writeln!(io::stderr(), "{}", printable(text.trim_end_matches('\n')));
    }
}
