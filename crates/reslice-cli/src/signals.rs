//! Ending cleanly when told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

/// The shell's status for death by signal N is this plus N.
const KILLED: u8 = 128;

pub(crate) struct Signals {
    stop: Arc<AtomicBool>,
    caught: Arc<AtomicUsize>,
}

impl Signals {
    /// A signal asks the job to stop and clear up. A second Ctrl-C does not wait for that.
    pub(crate) fn catch() -> Self {
        let signals = Self {
            stop: Arc::default(),
            caught: Arc::default(),
        };
        // Without a handler the job still runs, and the next run clears what a signal left.
        let _ = flag::register_conditional_default(SIGINT, signals.stop());
        for signal in [SIGINT, SIGTERM, SIGHUP]
            .into_iter()
            .filter(|&signal| signal != SIGHUP || !is_ignored(signal))
        {
            let _ = flag::register_usize(signal, signals.caught.clone(), signal as usize);
            let _ = flag::register(signal, signals.stop());
        }
        // With any handler, a write past the file size limit fails like one to a full disk, and does not kill.
        let _ = flag::register(SIGXFSZ, Arc::default());
        reslice::guard_mappings();
        signals
    }

    pub(crate) fn stop(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    /// The exit status of an interrupted job.
    pub(crate) fn status(&self) -> u8 {
        KILLED + self.caught.load(Ordering::Relaxed) as u8
    }
}

/// Whether the parent chose to have `signal` ignored, as `nohup` does.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with a null new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
