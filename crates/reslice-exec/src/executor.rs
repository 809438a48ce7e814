//! The threads, and how much each may hold.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reslice_core::{Allow, Error, Notes, Result};
use reslice_plan::in_parallel;
use reslice_store::Source;

use crate::fill::Filler;
use crate::tally::Tallies;

/// The most threads that a job takes unasked: beyond that, memory or the disk is the limit.
const DEFAULT_THREAD_LIMIT: usize = 8;
pub(crate) const DEFAULT_BLOCK: u64 = 1 << 20;
/// What the large blocks of all threads may take together.
const LARGE_BLOCK_BUDGET: u64 = 24 << 20;

/// Told the bytes done so far and the bytes in all, from any thread.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// How a job runs. None of this changes the bytes of its result.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// Blocks in work at a time.
    pub threads: usize,
    /// Bytes in a block.
    pub block_size: u64,
    /// Whether local files may be mapped.
    pub map: bool,
    /// Set it to end the job with [`Error::Interrupted`].
    pub stop: Arc<AtomicBool>,
    /// Called after each block.
    pub progress: Option<Progress>,
    /// Says which faults are allowed, and gets the warnings about those.
    pub notes: Notes,
    /// Whether a read into memory compares each replica with one other. For files, the plan decides that.
    pub compare_replicas: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let threads = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(DEFAULT_THREAD_LIMIT);
        Self {
            threads,
            block_size: DEFAULT_BLOCK,
            map: true,
            stop: Arc::default(),
            progress: None,
            notes: Notes::default(),
            compare_replicas: true,
        }
    }
}

/// A pool of threads that writes plans and scans tensors.
pub struct Executor {
    pub(crate) settings: Settings,
    pool: rayon::ThreadPool,
}

impl Executor {
    /// Starts the threads.
    pub fn new(mut settings: Settings) -> Result<Self> {
        settings.threads = settings.threads.max(1);
        settings.block_size = settings.block_size.max(1);
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(settings.threads)
            .stack_size(8 << 20)
            .build();
        let pool = pool.map_err(|cause| {
            Error::limit(format!(
                "cannot start {} threads: {cause}",
                settings.threads
            ))
        })?;
        Ok(Self { settings, pool })
    }

    /// Runs `work` so that its [parallel parts](reslice_plan::in_parallel) use these threads.
    pub fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.pool.install(work)
    }

    pub(crate) fn filler<'a>(&self, tallies: &'a Tallies) -> Filler<'a> {
        Filler::new(self.settings.block_size, self.settings.map, tallies)
    }

    /// Ends a job whose copying came to `copied`: no source may have changed, and the checksums that are due must hold.
    pub(crate) fn finish(
        &self,
        copied: Result<()>,
        tallies: &Tallies,
        sources: &[Arc<dyn Source>],
    ) -> Result<()> {
        let done = copied.and_then(|()| self.complete(tallies));
        // A source that changed is also the true cause of copies that differ, and of a checksum that fails.
        if !matches!(done, Err(Error::Interrupted | Error::Store(_))) {
            let checks = self.install(|| in_parallel(sources, |source| source.check_unchanged()));
            checks.into_iter().collect::<Result<(), _>>()?;
        }
        done?;
        self.refuse_damage(tallies)
    }

    pub(crate) fn large_block(&self) -> u64 {
        let block = self.settings.block_size;
        (LARGE_BLOCK_BUDGET / self.settings.threads as u64).clamp(block, block.saturating_mul(8))
    }

    /// Hands out `tasks` in order to all threads, each with a state of its own.
    ///
    /// After a failure no more are begun. The error is the earliest task's, so it does not depend on timing.
    pub(crate) fn run<T, S>(
        &self,
        tasks: impl Iterator<Item = T> + Send,
        state: impl Fn() -> S + Sync,
        work: impl Fn(&mut S, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let tasks = Mutex::new(tasks.enumerate());
        let failed = AtomicBool::new(false);
        let failures = self.pool.broadcast(|_| {
            let mut state = state();
            while !failed.load(Ordering::Relaxed) && !self.settings.stop.load(Ordering::Relaxed) {
                let (number, task) = lock(&tasks).next()?;
                if let Err(error) = work(&mut state, task) {
                    failed.store(true, Ordering::Relaxed);
                    return Some((number, error));
                }
            }
            Some((usize::MAX, Error::Interrupted))
        });
        let by_cause =
            |(number, error): &(usize, Error)| (matches!(error, Error::Interrupted), *number);
        failures
            .into_iter()
            .flatten()
            .min_by_key(by_cause)
            .map_or(Ok(()), |(_, error)| Err(error))
    }

    /// A function that counts bytes towards `total`, and reports them.
    pub(crate) fn meter(&self, total: u64) -> impl Fn(u64) + Sync {
        let done = AtomicU64::new(0);
        move |bytes| {
            if let Some(progress) = &self.settings.progress {
                progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);
            }
        }
    }
}

/// A cast to fp16 has turned a finite number of the tensor `name` into an infinity.
pub(crate) fn refuse_overflow(name: &str, notes: &Notes) -> Result<()> {
    let reason = "it has a value beyond 65504, which becomes infinite in fp16 (bf16 can hold it)";
    notes.refuse(Allow::Overflow, Error::unsupported(reason).in_tensor(name))
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The first `len` bytes of a buffer that is kept from block to block.
pub(crate) fn room(buffer: &mut Vec<u8>, len: u64) -> &mut [u8] {
    if (buffer.len() as u64) < len {
        *buffer = vec![0; len as usize];
    }
    &mut buffer[..len as usize]
}
