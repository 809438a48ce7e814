//! The checksums that a DCP folder records: one for each record of each item's `torch.save` zip.

use reslice_core::{Checksum, Result};
use reslice_discovery::Folder;

use super::check::check_length;
use super::data::Expected;
use super::index::{Index, Variant};
use super::integrity;
use super::metadata::{Content, Item};
use crate::Audit;
use crate::common::distributed::checksums_in;
use crate::common::support::in_parallel;

pub(super) fn audit(folder: &Folder, audit: &mut Audit) {
    let index = match Index::load(folder) {
        Ok(index) => index,
        Err(problem) => return audit.problems.push(problem),
    };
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
    let found = in_parallel(items, |item| checksums_of(&index, item, &is_whole));
    for (item, found) in items.iter().zip(found) {
        let fqn = &item.fqn;
        let named = |checksum: Checksum| Checksum {
            subject: format!("{} of {fqn}", checksum.subject),
            ..checksum
        };
        match found {
            Ok(checksums) => audit.checksums.extend(checksums.into_iter().map(named)),
            Err(problem) if item.is_tensor() => audit.problems.push(problem.in_tensor(fqn)),
            Err(problem) => audit.problems.push(problem.within(format!("key {fqn}"))),
        }
    }
}

fn checksums_of(index: &Index, item: &Item, is_whole: &[bool]) -> Result<Vec<Checksum>> {
    let mut checksums = Vec::new();
    let Content::Tensor(tensor) = &item.content else {
        for place in item.places().filter(|place| is_whole[place.file]) {
            checksums.extend(checksums_in(index.files.bytes_item(&place)?)?);
        }
        return Ok(checksums);
    };
    for (region, place) in tensor.chunks.iter() {
        let (region, place) = (&region, &place);
        let expected = Expected {
            fqn: &item.fqn,
            dtype: tensor.dtype,
            region,
        };
        if is_whole[place.file] && index.files.blob(place, expected)?.is_none() {
            checksums.extend(index.files.archive(place, expected)?.checksums());
        }
    }
    Ok(checksums)
}
