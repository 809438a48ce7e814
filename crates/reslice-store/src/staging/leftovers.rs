//! Takes the finished files from the work folder of an earlier run of the same job.
//!
//! A finished file never changes again, so a hard link to it is safe even if that run is still alive, which a lock
//! cannot rule out for another machine. Without hard links the file is moved, and only from a run that is dead.

use std::collections::BTreeSet;
use std::path::Path;

use super::Manifest;
use super::receipts::{EarlierReceipts, Receipts, StagedFile};
use super::tree::under;
use super::work::{NEW, Work};
use crate::{Error, Kind, Permissions, Rename, Result};

/// A file that is made only to see which permissions it gets.
const PROBE: &str = "probe";

/// Brings into `work` the files that `job` finished in the `earlier` work folder, and adds their paths to `kept`.
///
/// That folder is then cleared, if its run is dead.
pub(super) fn take(
    earlier: &Path,
    job: &str,
    work: &Work,
    manifest: &Manifest,
    receipts: &Receipts,
    kept: &mut BTreeSet<String>,
) -> Result<()> {
    let store = &*work.store;
    let mut dead = work.take_over(earlier);
    // A run that only seemed dead then fails for lack of its folder, and cannot commit what is left of it.
    let may_move = dead.as_mut().is_some_and(|dead| dead.move_aside().is_ok());
    let earlier = dead.as_ref().map_or(earlier, Work::path);
    if !store.has_same_owner(earlier, work.path()) {
        return Ok(());
    }
    let earlier_receipts = match EarlierReceipts::read(store, earlier, job) {
        // Its run has begun to commit, or another has taken it over.
        Err(Error::NotFound { .. }) => return Ok(()),
        result => result?,
    };
    let permissions = permissions_of_new_files(work, manifest)?;
    for (path, &number) in &manifest.resumable {
        let from = under(&earlier.join(NEW), path);
        let to = under(&work.join(NEW), path);
        if kept.contains(path) || store.kind(&from)? != Some(Kind::File) {
            continue;
        }
        let has_come = store.link(&from, &to).is_ok()
            || (may_move && store.rename(&from, &to, Rename::NoReplace).is_ok());
        if !has_come {
            continue;
        }
        // It is judged only now, when no other run can put another file under its name.
        let file = StagedFile {
            number,
            location: manifest.locate(&to),
        };
        if earlier_receipts.prove(&file)?
            && manifest.target.store().permissions(&to)? == permissions
        {
            receipts.issue(&file)?;
            kept.insert(path.clone());
        } else {
            store.remove(&to, Kind::File)?;
        }
    }
    Ok(())
}

/// The umask, the group or the source's permissions may have changed since the earlier run.
fn permissions_of_new_files(work: &Work, manifest: &Manifest) -> Result<Option<Permissions>> {
    let probe = work.join(PROBE);
    work.store.create(&probe, 0, false)?.finish()?;
    manifest.keep_private(&*work.store, &probe)?;
    let permissions = manifest.target.store().permissions(&probe)?;
    work.store.remove(&probe, Kind::File)?;
    Ok(permissions)
}
