//! What every call needs: threads, the edits, and a way from a path to a checkpoint.

use reslice_core::{Checkpoint, Error, Location, Notes, Optional, Result, State};
use reslice_discovery::{Contents, Family, Finder, Save, Selection};
use reslice_exec::{Executor, Settings};
use reslice_frameworks::{Framework, ReadOptions, Writer, frameworks};

use crate::Options;
use crate::edit::Edits;
use crate::options::located;

/// Enough requests in flight to fill a network card at 30 ms each.
const REMOTE_READS: usize = 32;
/// With a read buffer as large again, the blocks of all remote reads take 128 MiB.
const REMOTE_BLOCK: u64 = 2 << 20;
const THREAD_LIMIT: usize = 1024;

pub(crate) struct Job<'a> {
    pub(crate) options: &'a Options,
    pub(crate) executor: Executor,
    pub(crate) edits: Edits,
    notes: Notes,
    places: Vec<Location>,
}

/// Which tensors to read.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) state: State,
    /// Nobody asked for them by name, so what cannot be had is a warning.
    pub(crate) best_effort: bool,
}

impl<'a> Job<'a> {
    /// Runs `work` on threads that suit `places`.
    pub(crate) fn run<R: Send>(
        options: &Options,
        places: &[&Location],
        work: impl FnOnce(&Job) -> Result<R> + Send,
    ) -> Result<R> {
        // A report lists the warnings of its own job, also where the caller uses one `Options` for many.
        let mut own = options.clone();
        own.control.notes = options.control.notes.for_one_job();
        let job = Job::new(&own, places)?;
        job.executor.install(|| work(&job))
    }

    pub(crate) fn new(options: &'a Options, places: &[&Location]) -> Result<Self> {
        let (mut settings, is_remote) = (
            Settings::default(),
            places.iter().any(|place| place.store().is_remote()),
        );
        let reads = options.reads.or(is_remote.then_some(REMOTE_READS));
        settings.threads = options
            .threads
            .unwrap_or(settings.threads)
            .max(reads.unwrap_or(0))
            .min(THREAD_LIMIT);
        let block_size = options
            .block_size
            .map(|size| size.0.min(1 << 30))
            .or(is_remote.then_some(REMOTE_BLOCK));
        settings.block_size = block_size.unwrap_or(settings.block_size);
        settings.map = !options.no_mmap;
        // One rank opens only the files that it needs.
        settings.compare_replicas = options.rank.is_none();
        (settings.stop, settings.progress) = (
            options.control.stop.clone(),
            options.control.progress.clone(),
        );
        // What an earlier job met is no concern of this one.
        let places = places
            .iter()
            .map(|&place| place.clone())
            .inspect(|place| drop(place.take_outage()))
            .collect();
        let notes = options.control.notes.clone().allowing(&options.allow);
        settings.notes = notes.clone();
        Ok(Self {
            options,
            executor: Executor::new(settings)?,
            edits: Edits::load(options)?,
            notes,
            places,
        })
    }

    /// Fails if a store did, since a save or a side file may then have been taken for absent.
    pub(crate) fn check_stores(&self) -> Result<()> {
        self.places
            .iter()
            .find_map(Location::take_outage)
            .map_or(Ok(()), |outage| Err(outage.into()))
    }

    pub(crate) fn notes(&self) -> &Notes {
        &self.notes
    }

    /// The user's `--state`, or else `default`.
    pub(crate) fn wanted(&self, default: State) -> Wanted {
        Wanted {
            state: self.options.state.unwrap_or(default),
            best_effort: self.options.state.is_none(),
        }
    }

    /// Finds the save that the options ask for.
    pub(crate) fn finder(&self) -> Finder<'_> {
        let Options {
            step, tag, suffix, ..
        } = self.options;
        let mut selection = Selection::with_suffix(suffix.clone());
        (selection.step, selection.tag) = (*step, tag.clone());
        selection.only_tracked = self.options.only_tracked;
        self.finder_for(selection, self.notes().clone())
    }

    pub(crate) fn finder_for(&self, selection: Selection, notes: Notes) -> Finder<'_> {
        Finder::new(
            frameworks()
                .map(|framework| framework as &dyn Family)
                .collect(),
            selection,
            notes,
        )
        .with_contents(self)
    }

    /// The whole tensors of `save`, unedited.
    pub(crate) fn read(&self, save: &Save, wanted: Wanted) -> Result<Checkpoint> {
        self.check_source_options(save)?;
        self.read_noting(save, wanted, self.notes())
    }

    pub(crate) fn read_noting(
        &self,
        save: &Save,
        wanted: Wanted,
        notes: &Notes,
    ) -> Result<Checkpoint> {
        let (options, mut read) = (self.options, ReadOptions::default());
        (read.state, read.best_effort) = (wanted.state, wanted.best_effort);
        (read.rules, read.strategy) = (self.edits.rules().clone(), located(&options.strategy)?);
        (read.stage, read.exclude_frozen, read.per_file) =
            (options.stage, options.exclude_frozen, options.per_file);
        (read.rank, read.to_strategy) = (options.rank, located(&options.to_strategy)?);
        for (rank, path) in &options.source_files {
            read.source_files.push((*rank, Location::parse(path)?));
        }
        let mut checkpoint = framework_of(save)?.read(save, &read, notes)?;
        checkpoint.extras.format = save.family;
        checkpoint.extras.step = checkpoint.extras.step.or(save.step);
        tracing::debug!(path = %save.path, tensors = checkpoint.entries.len(), "read the headers");
        Ok(checkpoint)
    }

    /// `checkpoint` after the edits, for the output format `writer`.
    pub(crate) fn edit(
        &self,
        checkpoint: Checkpoint,
        writer: Option<&Writer>,
    ) -> Result<Checkpoint> {
        let checkpoint = self.edits.apply(checkpoint, writer, self.notes())?;
        checkpoint.check_names()?;
        Ok(checkpoint)
    }

    /// Reads `save` for a fact about it, and keeps quiet.
    pub(crate) fn peek(&self, save: &Save, state: State) -> Result<Checkpoint> {
        self.read_noting(
            save,
            Wanted {
                state,
                best_effort: true,
            },
            &self.notes.quiet(),
        )
    }
}

impl Contents for Job<'_> {
    fn step(&self, save: &Save) -> Result<Option<u64>> {
        let checkpoint = self.peek(save, State::Model).optional()?;
        Ok(checkpoint.and_then(|checkpoint| checkpoint.extras.step))
    }

    fn has_optimizer(&self, save: &Save) -> Result<Option<bool>> {
        let checkpoint = self.peek(save, State::All).optional()?;
        Ok(checkpoint.map(|it| it.entries.iter().any(|entry| entry.role.is_optimizer())))
    }
}

pub(crate) fn framework_of(save: &Save) -> Result<&'static dyn Framework> {
    let framework = framework_named(save.family);
    framework.ok_or_else(|| {
        Error::unsupported(format!("{} is in no format that can be read", save.path))
    })
}

pub(crate) fn framework_named(family: &str) -> Option<&'static dyn Framework> {
    frameworks().find(|framework| framework.name() == family)
}
