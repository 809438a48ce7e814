//! Runs the stores' asynchronous clients for callers that block.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::runtime::{Builder, Handle};

const MAX_THREADS: usize = 8;

/// The threads that drive all connections of this process.
#[derive(Clone)]
pub(super) struct Runtime(pub(super) Handle);

impl Runtime {
    pub(super) fn shared() -> io::Result<Self> {
        // Threads do not survive a fork, so a child process starts its own.
        static SHARED: Mutex<Option<(u32, Runtime)>> = Mutex::new(None);
        let mut shared = super::lock(&SHARED);
        if let Some((_, runtime)) = shared
            .as_ref()
            .filter(|(process, _)| *process == std::process::id())
        {
            return Ok(runtime.clone());
        }
        let threads = thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_THREADS);
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("reslice-net")
            .enable_all()
            .build()?;
        let runtime = Self(Box::leak(Box::new(runtime)).handle().clone());
        *shared = Some((std::process::id(), runtime.clone()));
        Ok(runtime)
    }

    /// Waits for `future` on this thread. Unlike tokio's `block_on`, it does not panic within another runtime.
    pub(super) fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        let _entered = self.0.enter();
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut future = pin!(tokio::task::unconstrained(future));
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => return result,
                Poll::Pending => thread::park(),
            }
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
