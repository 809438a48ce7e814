//! `plan`.

use clap::Args;
use reslice::{Location, Options, Report, Result};

use super::Answer;
use super::convert::{Writing, job_flags};
use crate::flags::{NewLayout, place};
use crate::table::{bytes, counted, or_dash, rank_runs, table};
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Plan {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    src: Location,
    /// Where it would be written; its name may decide the format
    #[arg(value_parser = place())]
    dst: Option<Location>,
    /// Show how this tensor comes from stored bytes
    #[arg(long, value_name = "NAME")]
    explain: Option<String>,
    #[command(flatten)]
    layout: NewLayout,
    #[command(flatten)]
    writing: Writing,
}

impl Plan {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.layout.set(&mut options);
        self.writing.set(&mut options);
        if let Some(name) = self.explain {
            let stack = reslice::explain(&self.src, self.dst.as_ref(), &name, &options)?;
            terminal.result(&serde_json::json!({ "name": name, "stack": stack }), || {
                [vec![name.clone()], stack.clone()].concat()
            })?;
        } else {
            let report = reslice::plan(&self.src, self.dst.as_ref(), &options)?;
            terminal.result(&report, || text(&report))?;
        }
        Ok(Answer::Yes)
    }
}

pub(super) fn text(report: &Report) -> Vec<String> {
    let rows = report.files.iter().map(|file| {
        let path = if file.path.is_empty() {
            or_dash(report.destination.as_ref())
        } else {
            file.path.clone()
        };
        [
            path,
            or_dash(file.rank),
            bytes(file.bytes),
            bytes(file.bytes_read),
            rank_runs(&file.source_ranks),
        ]
    });
    let mut lines = table(["file", "rank>", "writes>", "reads>", "source ranks"], rows);
    lines.push(format!(
        "{} as {}: reads {}, writes {} in {}",
        or_dash(report.source.as_ref()),
        report.format,
        bytes(report.bytes_read),
        bytes(report.bytes_written),
        counted(report.files.len(), "file"),
    ));
    if !report.averaged.is_empty() {
        lines.push("the mean of:".into());
        let sources = report.averaged.iter();
        lines.extend(sources.map(|source| format!("  {} x {}", source.weight, source.path)));
    }
    for (side, parts) in [
        ("source", &report.from_source),
        ("template", &report.from_template),
    ] {
        if !parts.is_empty() {
            lines.push(format!("from the {side}:"));
            lines.extend(parts.iter().map(|part| format!("  {part}")));
        }
    }
    lines.extend(job_flags(report));
    lines
}
