//! What an output file is made from, as a digest. Files of one origin have the same bytes.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use reslice_core::{Location, OutputFile, Result, Segment};
use reslice_discovery::Save;
use reslice_plan::Plan;
use reslice_store::{Entry, Stat};
use sha2::{Digest as _, Sha256};

use crate::Options;
use crate::job::Job;
use crate::options::located;

/// The origins of one job's files.
pub(crate) struct Origins<'a> {
    job: &'a Job<'a>,
    /// What all of them share: the version of reslice, the options and the save.
    common: String,
    /// The digest of each source file, by its name as opened. Thousands of outputs may read the same sources.
    sources: Mutex<HashMap<String, String>>,
}

impl<'a> Origins<'a> {
    /// For an output that is made from `saves`, and goes to `target`.
    pub(crate) fn new(job: &'a Job<'a>, saves: &[Save], target: &Location) -> Result<Self> {
        let options = job.options;
        let mut digest = Digest::default();
        digest.add(env!("CARGO_PKG_VERSION"));
        digest.add(shaping_options(options));
        let Options {
            strategy,
            to_strategy,
            ds_config,
            name_map,
            rules,
            like,
            ..
        } = options;
        for path in [strategy, to_strategy, ds_config, name_map, rules, like] {
            if let Some(place) = located(path)? {
                digest.add_files(&place, target)?;
            }
        }
        if saves.is_empty() {
            // Nothing tells whether tensors in memory are those of another call.
            digest.add(unique());
        }
        // With --per-file an output depends on one file alone, and stays valid when more files appear.
        if !options.per_file {
            for save in saves {
                digest.add_files(&save.path, target)?;
            }
        }
        Ok(Self {
            job,
            common: digest.finish(),
            sources: Mutex::default(),
        })
    }

    /// The origin of `file`. This opens the sources that it needs, and reads none of their tensors.
    pub(crate) fn of(&self, file: &OutputFile) -> Result<String> {
        let mut digest = Digest::default();
        digest.add(&self.common);
        digest.add(&file.path);
        for segment in &file.segments {
            match segment {
                Segment::Literal(bytes) => digest.add(bytes),
                other => digest.add(other.byte_len().to_le_bytes()),
            }
        }
        // A replica that is read only to be compared has no part in the bytes.
        let plan = Plan::from_needed_ranks(vec![file.clone()], &self.job.options.control.stop)?;
        let mut sources = BTreeSet::new();
        for source in plan.sources().iter().filter_map(|source| source.location()) {
            sources.insert(self.of_source(&source)?);
        }
        for source in sources {
            digest.add(source);
        }
        Ok(digest.finish())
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

/// The options that can change the bytes of an output, as text.
///
/// An option counts unless it is cleared here, so forgetting a new one costs a comparison and never a wrong result.
pub(crate) fn shaping_options(options: &Options) -> String {
    let unset = Options::default();
    let shaping = Options {
        // These choose the save, which counts by its files.
        step: None,
        tag: None,
        matching: None,
        // These say who writes which file, when, and how fast.
        rank: None,
        part: None,
        force: false,
        skip_existing: false,
        once: false,
        every: None,
        interval: None,
        no_sync: false,
        threads: None,
        reads: None,
        block_size: None,
        no_mmap: false,
        control: unset.control.clone(),
        ..options.clone()
    };
    // Options that are not set are left out, so that the text stays the same when a release adds some.
    let unset = format!("{unset:#?}");
    let unset: BTreeSet<_> = unset.lines().collect();
    format!("{shaping:#?}")
        .lines()
        .filter(|line| !unset.contains(line))
        .collect()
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
            // A folder that this job has no use for may be closed to it.
            Some(_) => Location::new(place.store().clone(), place.path())
                .walk()
                .unwrap_or_else(|_| {
                    self.add(unique());
                    Vec::new()
                }),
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
