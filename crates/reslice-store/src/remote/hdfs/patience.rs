//! Time limits, and the cause of a silence.

use std::io;
use std::path::Path;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hdfs_native::{HdfsError, Result};
use tokio::time::timeout;

use super::{ATTEMPTS_SETTING, Hdfs, builder_for, text};

/// How long a call may take, with the client's own retries and failover, once the cluster has answered.
const PATIENCE: Duration = Duration::from_secs(180);
/// The same before that, when silence is more likely a typing mistake.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// No pauses, and a turn for each name node: Hadoop advises five at most.
const PROBE_SETTINGS: [(&str, &str); 2] = [
    (ATTEMPTS_SETTING, "4"),
    ("dfs.client.failover.sleep.max.millis", "0"),
];

impl Hdfs {
    /// The result of a `call` about `path`, or why it gave none in time.
    pub(super) async fn with_patience<T>(
        &self,
        path: &Path,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut call = pin!(call);
        if !self.has_answered.load(Ordering::Relaxed) {
            if let Ok(result) = timeout(FIRST_PATIENCE, &mut call).await {
                return result;
            }
            self.probe(path, FIRST_PATIENCE).await?;
        }
        if let Ok(result) = timeout(PATIENCE, call).await {
            return result;
        }
        self.probe(path, PATIENCE).await?;
        Err(silence(PATIENCE))
    }

    /// Succeeds if a name node serves. The client keeps its failures to itself while it retries, so this asks anew.
    async fn probe(&self, path: &Path, waited: Duration) -> Result<()> {
        let client = builder_for(&self.root, &self.runtime)
            .with_config(PROBE_SETTINGS)
            .build()?;
        match timeout(PROBE_PATIENCE, client.get_file_info(&text(path))).await {
            Err(_) => Err(silence(waited)),
            Ok(Err(cause @ HdfsError::IOError(_))) => Err(cause),
            Ok(Err(cause)) if is_standby(&cause) => Err(cause),
            Ok(_) => Ok(()),
        }
    }
}

fn is_standby(cause: &HdfsError) -> bool {
    matches!(cause, HdfsError::RPCError(class, _) | HdfsError::FatalRPCError(class, _) if class.ends_with(".StandbyException"))
}

fn silence(waited: Duration) -> HdfsError {
    io::Error::other(format!("no answer in {} seconds", waited.as_secs())).into()
}
