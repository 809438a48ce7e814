//! The checksums that a save records: one for each record of each `torch.save` zip.

use reslice_core::{Checksum, Location, Result, Span};
use reslice_discovery::{Folder, Save};

use super::check::{check_length, open_if_torch, saved_by_torch};
use super::data::Expected;
use super::index::{Index, Variant};
use super::integrity;
use super::metadata::{Content, Item};
use super::survey::{Form, Part, Survey};
use crate::common::per_rank::Sorted;
use crate::common::support::in_parallel;
use crate::{Audit, fsdp};

/// The checksums of every part of a save, and of the side files that a job resumes from.
pub(crate) fn audit(save: &Save) -> Audit {
    let (survey, rest) =
        match Survey::of_save(save).and_then(|survey| survey.rest().map(|rest| (survey, rest))) {
            Ok(found) => found,
            Err(problem) => {
                return Audit {
                    problems: vec![problem],
                    ..Audit::default()
                };
            }
        };
    let mut files: Vec<Location> = saved_by_torch(&Sorted::new(&rest.side_files));
    let parts = || survey.parts().chain(&rest.siblings);
    for Part { folder, .. } in parts().filter(|part| part.form == Form::RankFiles) {
        files.extend(
            folder
                .files()
                .filter(|name| fsdp::is_rank_file(name))
                .map(|name| folder.location.join(name)),
        );
    }
    let mut audit = Audit::of_files(&files, |file| checksums_in(file.open()?));
    for Part { folder, .. } in parts().filter(|part| part.form == Form::Dcp) {
        match Index::load(folder) {
            Ok(index) => audit_folder(folder, &index, &mut audit),
            Err(problem) => audit.problems.push(problem),
        }
    }
    audit
}

fn audit_folder(folder: &Folder, index: &Index, audit: &mut Audit) {
    if index.variant == Variant::Megatron {
        integrity::audit(&folder.location, audit);
    }
    // A file that is absent or short is one problem, however many items it holds.
    let mut is_whole = Vec::new();
    for (name, end) in &index.metadata.files {
        let problem = check_length(folder, name, *end).err();
        is_whole.push(problem.is_none());
        audit.problems.extend(problem);
    }
    let items = &index.metadata.items;
    for (item, found) in items.iter().zip(in_parallel(items, |item| {
        checksums_of(index, item, &is_whole)
    })) {
        let named = |it: Checksum| Checksum {
            subject: format!("{} of {}", it.subject, item.fqn),
            ..it
        };
        match found {
            Ok(checksums) => audit.checksums.extend(checksums.into_iter().map(named)),
            Err(problem) if item.is_tensor() => audit.problems.push(problem.in_tensor(&item.fqn)),
            Err(problem) => audit
                .problems
                .push(problem.within(format_args!("key {}", item.fqn))),
        }
    }
}

fn checksums_of(index: &Index, item: &Item, is_whole: &[bool]) -> Result<Vec<Checksum>> {
    let mut checksums = Vec::new();
    if let Content::Tensor(tensor) = &item.content {
        for (region, place) in tensor
            .chunks
            .iter()
            .filter(|(_, place)| is_whole[place.file])
        {
            let expected = Expected {
                fqn: &item.fqn,
                dtype: tensor.dtype,
                region,
            };
            if index.files.blob(place, expected)?.is_none() {
                checksums.extend(index.files.archive(place, expected)?.checksums());
            }
        }
    } else {
        for place in item.places().filter(|place| is_whole[place.file]) {
            checksums.extend(checksums_in(index.files.bytes_item(place)?)?);
        }
    }
    Ok(checksums)
}

fn checksums_in(span: Span) -> Result<Vec<Checksum>> {
    Ok(open_if_torch(span)?
        .map(|archive| archive.checksums())
        .unwrap_or_default())
}
