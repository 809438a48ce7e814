//! Tells a live run's work folder from a dead one's without locks: by its process here, by its heartbeat elsewhere.

use std::path::Path;
use std::time::{Duration, SystemTime};

use tokio::task::JoinSet;

use super::{Hdfs, text};
use crate::local::system::{has_ended, machine};
use crate::{Claim, Folders, Result, Span, Store};

const HEARTBEAT: Duration = Duration::from_secs(30);
/// Far above the heartbeat, and above what the clocks of a cluster differ by.
const SILENCE: Duration = Duration::from_secs(900);
/// After this long, a run of the same job takes over. If it errs, the same output is still written once.
const MISSED_HEARTBEATS: Duration = Duration::from_secs(120);
const OWNER_LIMIT: u64 = 1024;

pub(super) fn claim(store: &Hdfs, lock: &Path) -> Result<Claim> {
    let owner = format!("{} {}", machine(), std::process::id());
    let sink = store.create(lock, owner.len() as u64, false)?;
    sink.write_at(0, owner.as_bytes())?;
    sink.finish()?;
    let client = store.client.clone();
    let lock = text(lock);
    let mut heartbeat = JoinSet::<()>::new();
    let beat = async move {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let now = SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_millis() as u64;
            // All ones leaves the access time alone, which a cluster may refuse to set.
            let _ = client.set_times(&lock, now, u64::MAX).await;
        }
    };
    heartbeat.spawn_on(beat, &store.runtime.0);
    Ok(Box::new(heartbeat))
}

pub(super) fn has_missed_heartbeats(store: &Hdfs, lock: &Path) -> bool {
    let Ok(Some(stat)) = store.stat(lock) else {
        return false;
    };
    let silence = stat.modified.and_then(|time| time.elapsed().ok());
    silence.is_some_and(|silence| silence > MISSED_HEARTBEATS)
}

pub(super) fn is_abandoned(store: &Hdfs, lock: &Path) -> Result<bool> {
    let is_old = |time: SystemTime| time.elapsed().is_ok_and(|age| age > SILENCE);
    let is_silent = |path| {
        Ok(store
            .stat(path)?
            .is_none_or(|stat| stat.modified.is_some_and(is_old)))
    };
    if is_silent(lock)? && is_silent(lock.parent().unwrap_or(lock))? {
        return Ok(true);
    }
    let file = Span::new(store.open(lock)?);
    let owner = String::from_utf8(file.slice(0, file.len().min(OWNER_LIMIT))?.read_all()?)
        .unwrap_or_default();
    let process = owner.strip_prefix(&format!("{} ", machine()));
    Ok(process.is_some_and(has_ended))
}
