//! What a call runs with: threads that suit its stores, progress, a way to stop, and its notes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use reslice_core::{Error, Location, Notes, OutputFile, Result};
use reslice_discovery::fail_on_outage;
use reslice_exec::{Executor, Progress, Settings};
use reslice_plan::Plan;
use reslice_store::budget;

/// Large enough that a request costs little beside its bytes.
const REMOTE_BLOCK: u64 = 2 << 20;
/// A read holds its block, a read buffer a little larger than that, and the buffer of its connection.
const BYTES_OF_A_READ: u64 = REMOTE_BLOCK * 5 / 2;
const THREAD_LIMIT: usize = 1024;
const BLOCK_LIMIT: u64 = 1 << 30;

/// How the caller wants a call to run. What is `None` depends on the stores.
#[derive(Clone)]
pub(crate) struct Runtime {
    pub(crate) threads: Option<usize>,
    pub(crate) reads: Option<usize>,
    pub(crate) block_size: Option<u64>,
    /// The base of an adapter, which is read besides the places that a call names.
    pub(crate) base: Option<Location>,
    /// Whether local files may be mapped.
    pub(crate) map: bool,
    /// False for one rank, which opens only the files that it needs.
    pub(crate) compare_replicas: bool,
    /// The warnings and losses of this call alone.
    pub(crate) notes: Notes,
    pub(crate) progress: Option<Progress>,
    pub(crate) stop: Arc<AtomicBool>,
}

/// A call that is under way.
pub(crate) struct Context {
    pub(crate) executor: Executor,
    pub(crate) notes: Notes,
    pub(crate) stop: Arc<AtomicBool>,
    compare_replicas: bool,
}

impl Runtime {
    /// Runs `work` on threads that suit `places`. If it writes to one of them, that is the last.
    pub(crate) fn run<R: Send>(
        &self,
        places: &[&Location],
        work: impl FnOnce(&Context) -> Result<R> + Send,
    ) -> Result<R> {
        let context = self.start(places)?;
        context.executor.install(|| work(&context))
    }

    /// Starts threads that suit `places`.
    pub(crate) fn start(&self, places: &[&Location]) -> Result<Context> {
        let mut settings = Settings::default();
        let mut default_reads = 0;
        let mut stores = places
            .iter()
            .copied()
            .chain(&self.base)
            .map(Location::store);
        if stores.any(|store| store.is_remote()) {
            default_reads = remote_reads(places);
            settings.block_size = REMOTE_BLOCK;
        }
        let threads = self.threads.unwrap_or(settings.threads);
        let reads = self.reads.unwrap_or(default_reads);
        settings.threads = threads.max(reads).min(THREAD_LIMIT);
        if let Some(size) = self.block_size {
            settings.block_size = size.min(BLOCK_LIMIT);
        }
        settings.map = self.map;
        settings.compare_replicas = self.compare_replicas;
        settings.stop = self.stop.clone();
        settings.progress = self.progress.clone();
        settings.notes = self.notes.clone();
        Ok(Context {
            executor: Executor::new(settings)?,
            notes: self.notes.clone(),
            stop: self.stop.clone(),
            compare_replicas: self.compare_replicas,
        })
    }
}

/// As many requests in flight as the budget allows. A job that uploads nothing has the share of uploads too.
fn remote_reads(places: &[&Location]) -> usize {
    let mut bytes = budget::BLOCKS;
    if places
        .last()
        .is_some_and(|target| !target.store().is_remote())
    {
        bytes += budget::PARTS + budget::SMALL_OBJECTS;
    }
    (bytes / BYTES_OF_A_READ) as usize
}

impl Context {
    /// Works out which source bytes `files` need.
    pub(crate) fn plan(&self, files: Vec<OutputFile>) -> Result<Plan> {
        let plan = if self.compare_replicas {
            Plan::new(files, &self.stop)?
        } else {
            Plan::from_needed_ranks(files, &self.stop)?
        };
        tracing::debug!(files = plan.files.len(), "planned");
        Ok(plan)
    }

    /// The problems of a save, as a report gives them.
    pub(crate) fn spell_problems(&self, problems: &[Error]) -> Result<Vec<String>> {
        fail_on_outage(problems)?;
        Ok(problems
            .iter()
            .map(|problem| self.notes.spell(problem))
            .collect())
    }
}
