//! A model's folder in the hub cache, `models--ORG--NAME`, as a folder of assets.

use reslice_core::{Error, Location, Result, Setting, message};
use reslice_discovery::Folder;

/// The folder that has the files: `given`, or its snapshot if it is a model's folder in the hub cache.
///
/// That is the snapshot that `refs/main` names, or else the only one.
pub fn folder_of_assets(given: &Location) -> Result<Location> {
    let snapshots = given.join("snapshots");
    if !given.is_folder()? || !snapshots.is_folder()? {
        return Ok(given.clone());
    }
    let main = given.join("refs/main");
    if main.is_file()? {
        let snapshot = snapshots.inside(main.read_text()?.trim())?;
        if !snapshot.is_folder()? {
            return Err(Error::invalid(message!(
                "{}: {main} names {snapshot}, which is not there",
                Setting::Assets
            )));
        }
        return Ok(snapshot);
    }
    if !given.name().starts_with("models--") && !given.join("blobs").is_folder()? {
        return Ok(given.clone());
    }
    let listing = Folder::list(&snapshots)?;
    let revisions: Vec<&str> = listing.folders().collect();
    match revisions[..] {
        [only] => Ok(snapshots.join(only)),
        _ => Err(Error::invalid(message!(
            "{} has no refs/main to choose a snapshot by; give one of the folders in {snapshots}",
            Setting::Assets.to(given)
        ))),
    }
}
