//! Whether a long result is shown whole, or summed up to fit a screen.

use std::io::{IsTerminal, stdout};

use clap::Args;
use terminal_size::{Height, terminal_size_of};

/// For a terminal that does not tell its size.
const USUAL_HEIGHT: usize = 24;
/// Even on a low screen, a table keeps this many rows.
const LEAST_ROWS: usize = 5;
/// The line that says how many rows are left out, and the shell's next prompt.
const LINES_BELOW: usize = 2;

#[derive(Args, Debug)]
pub(crate) struct ViewFlags {
    /// Fold the layers that are alike, as on a terminal, but leave no row out
    #[arg(long, conflicts_with = "full")]
    summary: bool,
    /// List every tensor, as in a pipe
    #[arg(long)]
    full: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum View {
    /// A row for each tensor. Scripts parse this.
    Full,
    Summary,
    /// A summary of at most this many lines.
    Screen(usize),
}

impl ViewFlags {
    pub(crate) fn view(&self) -> View {
        if self.summary {
            View::Summary
        } else if self.full || !stdout().is_terminal() {
            View::Full
        } else {
            let height = terminal_size_of(stdout()).map(|(_, Height(rows))| rows.into());
            View::Screen(height.unwrap_or(USUAL_HEIGHT))
        }
    }
}

impl View {
    /// Adds as much of `table`, whose first line is its head, as there is room for below `lines`.
    pub(crate) fn add_table(self, lines: &mut Vec<String>, mut table: Vec<String>) {
        if let Self::Screen(height) = self {
            let room = height.saturating_sub(lines.len() + LINES_BELOW);
            let room = room.max(1 + LEAST_ROWS);
            if table.len() > room + 1 {
                let left_out = table.len() - room;
                table.truncate(room);
                table.push(format!(
                    "and {left_out} more rows; --summary shows them, and --full every tensor"
                ));
            }
        }
        lines.extend(table);
    }
}

/// `label`, and `value` in the column after the labels.
pub(crate) fn fact(label: &str, value: impl std::fmt::Display) -> String {
    format!("{label:<12}{value}")
}

/// The first `most` of `items`, and how many more there are.
pub(crate) fn first_few(items: &[String], most: usize) -> String {
    let shown = items[..items.len().min(most)].join(", ");
    match items.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
