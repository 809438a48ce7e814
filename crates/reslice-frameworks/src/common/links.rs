//! Links among the files that are copied unread. A downloaded folder could otherwise put any of the user's files, such
//! as a private key, into an output that is then published.

use std::collections::HashMap;

use reslice_conventions::all;
use reslice_core::{Allow, Error, Extras, Location, Notes, Output, Result, Segment, SideFile};

/// Refuses an `output` that copies a side file of the source through a link that leads out of the save.
///
/// With [`Allow::Missing`] such a file is left out.
pub fn check_side_file_links(output: &mut Output, extras: &Extras, notes: &Notes) -> Result<()> {
    let side_files: HashMap<_, _> = extras
        .side_files
        .iter()
        .map(|file| (file.location.path(), file))
        .collect();
    for file in std::mem::take(&mut output.files) {
        let copied = match &file.segments[..] {
            [Segment::Copied(span)] => span.source().location(),
            _ => None,
        };
        if let Some(side_file) = copied.and_then(|location| side_files.get(location.path())) {
            let mut folders = folders_of(extras);
            folders.push(save_of(side_file));
            if !may_copy(&side_file.location, &folders, notes)? {
                continue;
            }
        }
        output.files.push(file);
    }
    Ok(())
}

/// The folder that the path of `file` is relative to.
fn save_of(file: &SideFile) -> Location {
    let mut folder = file.location.clone();
    for _ in file.path.split('/') {
        folder = folder.parent();
    }
    folder
}

/// The source's own folders. A `huggingface` folder lies within one of the others, unless it is itself a link out.
pub(crate) fn folders_of(extras: &Extras) -> Vec<Location> {
    let is_nested = |folder: &Location| {
        let is_listed = |parent: Location| {
            extras
                .asset_folders
                .iter()
                .any(|other| other.path() == parent.path())
        };
        let name = folder.name();
        all(|trainer| trainer.folders.assets).any(|assets| assets == name)
            && is_listed(folder.parent())
    };
    extras
        .asset_folders
        .iter()
        .filter(|folder| !is_nested(folder))
        .cloned()
        .collect()
}

/// Whether the content of `file` lies within one of `folders`, or in the hub cache that holds one of them.
///
/// A link that leads elsewhere is refused. With [`Allow::Missing`] it gives `false`, and the caller leaves it out.
pub(crate) fn may_copy(file: &Location, folders: &[Location], notes: &Notes) -> Result<bool> {
    let real = file.canonical();
    let holds = |folder: &Location| {
        let folder = folder.canonical();
        folder.contains(&real)
            || blob_folders(&folder)
                .iter()
                .any(|blobs| blobs.contains(&real))
    };
    if folders.iter().any(holds) {
        return Ok(true);
    }
    let fault = format!(
        "{file} is a link to {real}, outside its folder, and is not copied; if the output needs it, put the file \
         itself in place of the link"
    );
    notes.refuse(Allow::Missing, Error::incomplete(fault))?;
    Ok(false)
}

/// Where the files of `MODEL/snapshots/REVISION` really lie: in `MODEL/blobs`, or in the `blobs` that models share.
fn blob_folders(folder: &Location) -> Vec<Location> {
    let snapshots = folder
        .path()
        .ancestors()
        .skip(1)
        .filter(|path| path.ends_with("snapshots"));
    let mut found = Vec::new();
    for model in snapshots.filter_map(|path| path.parent()) {
        let model = Location::new(folder.store().clone(), model);
        if model.name().starts_with("models--") {
            found.push(model.parent().join("blobs"));
        }
        found.push(model.join("blobs"));
    }
    found
}
