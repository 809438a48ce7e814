//! What an output file is made from, as a digest. Files of one origin have the same bytes.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use reslice_core::{Location, Optional, OutputFile, Result, Segment};
use reslice_discovery::Save;
use reslice_plan::{Plan, in_parallel};
use reslice_store::{Entry, Source, Stat};
use sha2::{Digest as _, Sha256};

use super::Target;

/// The origins of one job's files.
pub(crate) struct Origins<'a> {
    stop: &'a AtomicBool,
    /// What all of them share: the version of reslice, the options and the save.
    common: String,
    /// The digest of each source file, by its name as opened. Thousands of outputs may read the same sources.
    sources: Mutex<HashMap<String, String>>,
}

impl<'a> Origins<'a> {
    /// For an output that is made from `saves`, and goes to `target`.
    pub(crate) fn new(target: Target<'a>, saves: &[Save]) -> Result<Self> {
        let request = target.request;
        let mut digest = Digest::default();
        digest.add(env!("CARGO_PKG_VERSION"));
        digest.add(&request.fingerprint);
        for place in request.inputs.iter().chain(&request.template) {
            digest.add_files(place, target.location)?;
        }
        if saves.is_empty() {
            // Nothing tells whether tensors in memory are those of another call.
            digest.add(unique());
        }
        // A file that is converted on its own depends on no other, and stays valid when more files appear.
        if !request.share.per_file {
            for save in saves {
                digest.add_files(&save.path, target.location)?;
            }
        }
        Ok(Self {
            stop: &target.context.stop,
            common: digest.finish(),
            sources: Mutex::default(),
        })
    }

    /// The origin of `file`. This opens the sources that it needs, and reads none of their tensors.
    pub(crate) fn of(&self, file: &OutputFile) -> Result<String> {
        let mut digest = Digest::default();
        digest.add(&self.common);
        digest.add_description(file);
        // A replica that is read only to be compared has no part in the bytes.
        let plan = Plan::from_needed_ranks(vec![file.clone()], self.stop)?;
        let mut sources = BTreeSet::new();
        for source in plan.sources().iter().filter_map(|source| source.location()) {
            sources.insert(self.of_source(&source)?);
        }
        for source in sources {
            digest.add(source);
        }
        Ok(digest.finish())
    }

    /// The origin of all files of `plan` together. This needs no planning of its own.
    pub(crate) fn of_whole(&self, plan: &Plan) -> Result<String> {
        let mut digest = Digest::default();
        digest.add(&self.common);
        for planned in &plan.files {
            digest.add_description(&planned.file);
        }
        let sources = in_parallel(&plan.sources(), |source| self.of_open_source(&**source));
        for source in sources.into_iter().collect::<Result<BTreeSet<_>>>()? {
            digest.add(source);
        }
        Ok(digest.finish())
    }

    fn of_open_source(&self, source: &dyn Source) -> Result<String> {
        let Some(file) = source.location() else {
            return Ok(unique());
        };
        match source.stat_when_opened() {
            // Another file may have taken its name since.
            Some(stat) => Ok(format!("{} {}", file.canonical(), stamp(&stat))),
            None => self.of_source(&file),
        }
    }

    fn of_source(&self, file: &Location) -> Result<String> {
        let sources = || self.sources.lock().unwrap_or_else(PoisonError::into_inner);
        let name = file.to_string();
        if let Some(known) = sources().get(&name) {
            return Ok(known.clone());
        }
        let mut digest = Digest::default();
        digest.add(file.canonical().to_string());
        // A file that was deleted after it was opened can still be read, but no longer be recognized.
        digest.add(file.stat()?.as_ref().map_or_else(unique, stamp));
        Ok(sources().entry(name).or_insert(digest.finish()).clone())
    }
}

/// Text that changes whenever the file is written to or replaced, and not when it is renamed.
pub(crate) fn stamp(stat: &Stat) -> String {
    if let Some(etag) = stat.etag {
        return format!("{}-{etag:08x}", stat.len);
    }
    match stat
        .modified
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
    {
        Some(time) => format!("{}-{}", stat.len, time.as_nanos()),
        None => unique(),
    }
}

/// Text that no other call gives, on any machine.
pub(crate) fn unique() -> String {
    // A forked child draws the same numbers as its parent.
    let number = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    format!("{number:016x}")
}

/// A hash of a list of byte strings.
#[derive(Default)]
pub(crate) struct Digest(Sha256);

impl Digest {
    pub(crate) fn add(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.0.update((bytes.len() as u64).to_le_bytes());
        self.0.update(bytes);
    }

    /// Adds the path of `file`, its literal bytes, and the sizes of its other segments.
    fn add_description(&mut self, file: &OutputFile) {
        self.add(&file.path);
        for segment in &file.segments {
            match segment {
                Segment::Literal(bytes) => self.add(bytes),
                other => self.add(other.byte_len().to_le_bytes()),
            }
        }
    }

    /// Adds the path and the stamp of each file at or under `place`, but for `target`, which may lie among them.
    fn add_files(&mut self, place: &Location, target: &Location) -> Result<()> {
        let place = place.canonical();
        let target = target.canonical();
        self.add(place.to_string());
        let files = match place.stat()? {
            // Such as the name of a preset.
            None => Vec::new(),
            Some(stat) if !stat.is_folder => vec![Entry {
                name: String::new(),
                stat,
            }],
            Some(_) => match place.walk().optional()? {
                Some(files) => files,
                // A folder that this job has no use for may be closed to it.
                None => {
                    self.add(unique());
                    Vec::new()
                }
            },
        };
        for file in files
            .iter()
            .filter(|file| !target.contains(&place.join(&file.name)))
        {
            self.add(&file.name);
            self.add(stamp(&file.stat));
        }
        Ok(())
    }

    /// The first 128 bits, in hexadecimal.
    pub(crate) fn finish(self) -> String {
        self.0.finalize()[..16]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
}
