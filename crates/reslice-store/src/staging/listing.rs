//! Finds the work folders in a folder, at a cost for each output that does not grow with the outputs beside it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::work::is_staging_name;
use crate::{Folders, Kind};

/// A listing serves one further search for each so many entries in it. A smaller folder is listed every time.
const ENTRIES_PER_SEARCH: usize = 64;
/// It then misses only what a run that was killed since has left, which the next listing finds.
const LIFETIME: Duration = Duration::from_secs(10);

/// That of the last large folder. `watch` writes thousands of outputs into one.
static LAST: Mutex<Option<Listing>> = Mutex::new(None);

struct Listing {
    home: PathBuf,
    names: Vec<OsString>,
    searches_left: usize,
    made: Instant,
}

/// The names of the work folders in `home`. One may be gone by now.
pub(super) fn work_folders(store: &dyn Folders, home: &Path) -> Vec<OsString> {
    let last = || LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(listing) = last().as_mut()
        && listing.home == home
        && listing.searches_left > 0
        && listing.made.elapsed() < LIFETIME
    {
        listing.searches_left -= 1;
        return listing.names.clone();
    }
    let children = store.children(home).unwrap_or_default();
    let searches_left = children.len() / ENTRIES_PER_SEARCH;
    let mut names = Vec::new();
    for (name, kind) in children {
        if kind == Kind::Folder && name.to_str().is_some_and(is_staging_name) {
            names.push(name);
        }
    }
    if searches_left > 0 {
        *last() = Some(Listing {
            home: home.to_owned(),
            names: names.clone(),
            searches_left,
            made: Instant::now(),
        });
    }
    names
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::{ENTRIES_PER_SEARCH, work_folders};
    use crate::{Location, Writer};

    #[test]
    fn a_large_folder_is_listed_again_only_after_some_searches() {
        let home = tempfile::tempdir().unwrap();
        for number in 0..ENTRIES_PER_SEARCH {
            fs::write(home.path().join(number.to_string()), "").unwrap();
        }
        let Some(Writer::Folders(store)) = Location::local("").store().writer() else {
            panic!("the local store has folders");
        };
        assert!(work_folders(&*store, home.path()).is_empty());
        fs::create_dir(home.path().join(".reslice-1.partial")).unwrap();
        assert!(work_folders(&*store, home.path()).is_empty());
        assert_eq!(work_folders(&*store, home.path()), [".reslice-1.partial"]);
    }
}
