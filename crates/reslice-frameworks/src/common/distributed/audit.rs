//! The checksums that a save records: one for each record of each `torch.save` zip.

use reslice_core::{Checksum, Result, Span};
use reslice_discovery::Save;

use super::check::{open_if_torch, saved_by_torch};
use super::survey::Survey;
use crate::Audit;
use crate::common::per_rank::Sorted;

/// The checksums of every part of a save, and of the side files that a job resumes from.
pub(crate) fn audit(save: &Save) -> Audit {
    audit_parts(save).unwrap_or_else(|problem| Audit {
        problems: vec![problem],
        ..Audit::default()
    })
}

fn audit_parts(save: &Save) -> Result<Audit> {
    let survey = Survey::of_save(save)?;
    let rest = survey.rest()?;
    let side_files = saved_by_torch(&Sorted::new(&rest.side_files));
    let mut audit = Audit::of_files(&side_files, |file| checksums_in(file.open()?));
    for part in survey.parts().chain(&rest.other_parts) {
        part.form.reader().audit(part, &mut audit);
    }
    Ok(audit)
}

/// The checksums of a file that `torch.save` may have written.
pub(crate) fn checksums_in(span: Span) -> Result<Vec<Checksum>> {
    Ok(match open_if_torch(span)? {
        Some(archive) => archive.checksums(),
        None => Vec::new(),
    })
}
