//! What was written, or would be.

use reslice_core::{Location, Rank};
use reslice_plan::FilePlan;
use serde::Serialize;

use crate::describe::Described;

/// The result of `convert`, `reshard` or `plan`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The save that was read; with `per_file`, the first file.
    pub source: Option<String>,
    /// Its format.
    pub source_format: Option<&'static str>,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// Where the output goes.
    pub destination: Option<String>,
    /// The output's format.
    pub format: &'static str,
    /// The number of whole tensors.
    pub tensors: usize,
    /// The files of this call: with `rank` or `part`, only its share.
    pub files: Vec<FileReport>,
    /// The files that were there already.
    pub skipped: Vec<String>,
    /// Whether every file of the output is there now. Other workers may still owe some.
    pub complete: bool,
    /// Bytes taken from source files.
    pub bytes_read: u64,
    /// Those of them that no checksum vouches for: the source has none, or the job reads under half of what it covers.
    pub bytes_unchecked: u64,
    /// Bytes in `files`.
    pub bytes_written: u64,
    /// The words to add to the command line of the Megatron job that loads the output. Empty for other formats.
    pub job_flags: Vec<String>,
    /// What the user may not expect.
    pub warnings: Vec<String>,
}

/// One output file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileReport {
    /// Its path within the destination; empty if the destination is this file.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// The destination rank that it belongs to.
    pub rank: Option<Rank>,
    /// The source ranks that it needs.
    pub source_ranks: Vec<Rank>,
    /// Bytes that it takes from source files.
    pub bytes_read: u64,
}

impl Report {
    pub(crate) fn new(described: &Described, target: Option<&Location>) -> Self {
        let save = described.saves.first();
        Self {
            source: save.map(|save| save.path.to_string()),
            source_format: save.map(|save| save.family),
            step: described.step,
            destination: target.map(Location::to_string),
            format: described.format,
            tensors: described.tensors,
            files: Vec::new(),
            skipped: Vec::new(),
            complete: false,
            bytes_read: 0,
            bytes_unchecked: 0,
            bytes_written: 0,
            job_flags: described.output.job_flags(),
            warnings: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, files: &[FilePlan]) {
        for plan in files {
            let (path, bytes, bytes_read) =
                (plan.file.path.clone(), plan.byte_len(), plan.bytes_read);
            self.bytes_read = self.bytes_read.saturating_add(bytes_read);
            self.bytes_unchecked = self.bytes_unchecked.saturating_add(plan.bytes_unchecked);
            self.bytes_written = self.bytes_written.saturating_add(bytes);
            let source_ranks = plan.ranks.iter().copied().collect();
            self.files.push(FileReport {
                path,
                bytes,
                rank: plan.file.rank,
                source_ranks,
                bytes_read,
            });
        }
    }
}
