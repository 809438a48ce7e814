//! Time limits, and trying again with back-off.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Bucket;
use super::fault::Fault;

/// How long a server may be silent, and how long its failures are retried, once it has answered.
const PATIENCE: Duration = Duration::from_secs(30);
/// The same two before that.
const FIRST_SILENCE: Duration = Duration::from_secs(5);
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// The failures of one request so far.
#[derive(Default)]
pub(super) struct Backoff {
    first_failure: Option<Instant>,
    pause: Duration,
}

impl Bucket {
    /// Makes a request that is quickly answered and safe to repeat.
    pub(super) async fn request<T, F>(&self, send: impl Fn() -> F) -> Result<T, Fault>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        self.request_within(None, send).await
    }

    /// The same, and with a `limit` for a request that takes long by its nature.
    pub(super) async fn request_within<T, F>(
        &self,
        limit: Option<Duration>,
        send: impl Fn() -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let mut backoff = Backoff::default();
        loop {
            match self.attempt(limit, send()).await {
                Ok(answer) => return Ok(answer),
                Err(fault) => self.pause_after(fault, &mut backoff).await?,
            }
        }
    }

    pub(super) async fn attempt<T>(
        &self,
        limit: Option<Duration>,
        future: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Fault> {
        let limit = limit.unwrap_or(if self.has_answered.load(Ordering::Relaxed) {
            PATIENCE
        } else {
            FIRST_SILENCE
        });
        let silent = |_| Fault::Transport(format!("no answer in {} seconds", limit.as_secs()));
        let result = tokio::time::timeout(limit, future)
            .await
            .map_err(silent)?
            .map_err(Fault::from);
        if result.as_ref().err().is_none_or(|fault| !fault.may_pass()) {
            self.has_answered.store(true, Ordering::Relaxed);
        }
        result
    }

    /// Waits before the next attempt, or gives `fault` back if there is to be none.
    pub(super) async fn pause_after(
        &self,
        fault: Fault,
        backoff: &mut Backoff,
    ) -> Result<(), Fault> {
        if !fault.may_pass() {
            return Err(fault);
        }
        // A busy server that says so is there, even if this is its first answer.
        let is_there =
            self.has_answered.load(Ordering::Relaxed) || matches!(fault.status(), Some(429 | 503));
        let patience = if is_there { PATIENCE } else { FIRST_PATIENCE };
        if backoff
            .first_failure
            .get_or_insert_with(Instant::now)
            .elapsed()
            > patience
        {
            // The requests that clean up after this one should not wait as long again.
            self.has_answered.store(false, Ordering::Relaxed);
            return Err(fault);
        }
        backoff.pause = (backoff.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        tracing::debug!(
            "trying again: {}",
            fault.explain(&self.name, &self.settings)
        );
        tokio::time::sleep(backoff.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        Ok(())
    }
}
