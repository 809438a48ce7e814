//! A DCP `.metadata`, beside the data files of a real save: check the save, and read it.
#![no_main]

use std::path::Path;
use std::sync::Arc;

use reslice_core::{Location, Notes, State};
use reslice_discovery::{Folder, Need, Selection};
use reslice_frameworks::{ReadOptions, frameworks};
use reslice_fuzz::{file, read_some};
use reslice_store::{Entry, Result, Source, Span, Stat, Store};

const SAVE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/corpus/dcp/fsdp2-adam/input"
);

/// The local disk, with the input in place of `.metadata`.
#[derive(Debug)]
struct Swapped(Span);

impl Store for Swapped {
    fn display(&self, path: &Path) -> String {
        path.display().to_string()
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        Location::local(path).stat()
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        Location::local(path).list()
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        assert!(path.starts_with(SAVE), "{path:?} is outside the save");
        let span = if path.ends_with(".metadata") {
            self.0.clone()
        } else {
            Location::local(path).open()?
        };
        Ok(span.source().clone())
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let dcp = frameworks()
        .find(|framework| framework.name() == "dcp")
        .unwrap();
    let folder = Folder::list(&Location::new(Arc::new(Swapped(file(bytes))), SAVE)).unwrap();
    let save = dcp
        .find(&folder, &Selection::default())
        .unwrap()
        .unwrap()
        .saves
        .remove(0);
    let mut options = ReadOptions::default();
    options.state = [State::Model, State::Optimizer, State::All][bytes.len() % 3];
    let Ok(checkpoint) = dcp.read(&save, &options, &Notes::default()) else {
        return;
    };
    let _ = dcp.check(&save, Need::Resume);
    read_some(checkpoint.entries.iter().take(4).map(|entry| &entry.tensor));
});
