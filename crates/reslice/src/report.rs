//! What was written, or would be.

use reslice_core::{Location, LossKind, Notes, Rank};
use reslice_plan::FilePlan;
use serde::{Serialize, Serializer};

use crate::output::OutputPlan;

/// The result of `convert`, `reshard`, `average` or `plan`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The save that was read; with `per_file`, the first file; of an average, the last source.
    pub source: Option<String>,
    /// Its format.
    pub source_format: Option<&'static str>,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// With `merge_lora`: the save of the base model, unless the source holds the frozen weights.
    pub base: Option<String>,
    /// The sources of an average. Else empty.
    pub averaged: Vec<Averaged>,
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
    /// Whether every file of the output is there now. Other workers may not have written theirs yet.
    pub complete: bool,
    /// Bytes taken from source files.
    pub bytes_read: u64,
    /// Those of them that no checksum vouches for: the source has none, or the job reads under half of what it covers.
    pub bytes_unchecked: u64,
    /// Bytes in `files`.
    pub bytes_written: u64,
    /// The words to add to the command line of the Megatron job that loads the output. Empty for other formats.
    pub job_flags: Vec<String>,
    /// With another job's save as the template: the parts of the output that are the source's. Else empty.
    pub from_source: Vec<String>,
    /// And those that are the template's.
    pub from_template: Vec<String>,
    /// What the output lacks of the source, the most important first. Each is among the warnings too.
    pub losses: Vec<LossReport>,
    /// What the user may not expect.
    pub warnings: Vec<String>,
}

/// One source of an average.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Averaged {
    /// The save.
    pub path: String,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// Its weight, as given.
    pub weight: f64,
}

/// A part of the run that the output lacks.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LossReport {
    /// Which part. It is serialized as its [name](LossKind::name).
    #[serde(serialize_with = "kind_name")]
    pub kind: LossKind,
    /// Every key or file of the source that holds it. May be empty.
    pub names: Vec<String>,
    /// The warning about it, which shows only the first few names.
    pub message: String,
}

fn kind_name<S: Serializer>(kind: &LossKind, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(kind.name())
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
    pub(crate) fn new(planned: &OutputPlan, target: Option<&Location>) -> Self {
        let save = planned.saves.first();
        Self {
            source: save.map(|save| save.path.to_string()),
            source_format: save.map(|save| save.family),
            step: planned.step,
            base: planned.base.as_ref().map(Location::to_string),
            averaged: planned.averaged.clone(),
            destination: target.map(Location::to_string),
            format: planned.writer.name,
            tensors: planned.tensors,
            files: Vec::new(),
            skipped: Vec::new(),
            complete: false,
            bytes_read: 0,
            bytes_unchecked: 0,
            bytes_written: 0,
            job_flags: planned.output.job_flags(),
            from_source: planned.origins.source.clone(),
            from_template: planned.origins.template.clone(),
            losses: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, files: &[FilePlan]) {
        for plan in files {
            let file = FileReport {
                path: plan.file.path.clone(),
                bytes: plan.byte_len(),
                rank: plan.file.rank,
                source_ranks: plan.ranks.iter().copied().collect(),
                bytes_read: plan.bytes_read,
            };
            self.bytes_read = self.bytes_read.saturating_add(file.bytes_read);
            self.bytes_unchecked = self.bytes_unchecked.saturating_add(plan.bytes_unchecked);
            self.bytes_written = self.bytes_written.saturating_add(file.bytes);
            self.files.push(file);
        }
    }

    /// The same report, with the losses and the warnings of its call.
    pub(crate) fn with_notes(mut self, notes: &Notes) -> Self {
        for loss in notes.losses() {
            let message = notes.spell(loss.message());
            self.losses.push(LossReport {
                kind: loss.kind,
                names: loss.names,
                message,
            });
        }
        self.warnings = notes.warnings();
        self
    }
}
