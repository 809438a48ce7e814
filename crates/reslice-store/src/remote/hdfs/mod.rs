//! HDFS, through a native client that needs no JVM.

mod claim;
mod file;
mod folders;
mod patience;
mod umask;

use std::fmt::{self, Debug};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use hdfs_native::client::FileStatus;
use hdfs_native::{Client, ClientBuilder, HdfsError};

use super::runtime::Runtime;
use super::{denial, failure, normalize};
use crate::{Entry, Error, Location, Permissions, Result, Source, Stat, Store, Writer};

const ATTEMPTS_SETTING: &str = "dfs.client.failover.max.attempts";
/// A name node's port in Hadoop's `HdfsClientConfigKeys.java`.
const DEFAULT_PORT: u16 = 8020;

/// `scheme` is `hdfs` or `viewfs`. An empty `host` means `fs.defaultFS` of Hadoop's configuration.
pub(crate) fn locate(scheme: &str, host: &str, path: &str) -> Result<Location> {
    let refused = |reason: String| Error::refused(format!("{scheme}://{host}{path}"), reason);
    let runtime = Runtime::shared().map_err(|cause| refused(cause.to_string()))?;
    let mut root = format!("{scheme}://{host}");
    let mut client = connect(&root, &runtime);
    // The client takes every host without a port for a name service, and fails if its configuration has no such one.
    let is_bare_host = scheme == "hdfs" && !host.is_empty() && !has_port(&root);
    if is_bare_host && matches!(client, Err(HdfsError::InvalidArgument(_))) {
        root = format!("{root}:{DEFAULT_PORT}");
        client = connect(&root, &runtime);
    }
    let client = client.map_err(|cause| {
        refused(format!(
            "{cause}; write hdfs://HOST:PORT/PATH, or set HADOOP_CONF_DIR to Hadoop's configuration"
        ))
    })?;
    let umask = umask::configured().map_err(refused)?;
    let store = Hdfs {
        root,
        umask,
        client,
        runtime,
        has_answered: Arc::default(),
    };
    Ok(Location::new(Arc::new(store), normalize(Path::new(path))))
}

fn has_port(root: &str) -> bool {
    root.rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

fn connect(root: &str, runtime: &Runtime) -> hdfs_native::Result<Client> {
    let mut builder = builder_for(root, runtime);
    if has_port(root) {
        // With one name node there is none to fail over to, and more attempts only delay the error.
        builder = builder.with_config([(ATTEMPTS_SETTING, "2")]);
    }
    runtime.wait(async { builder.build() })
}

fn builder_for(root: &str, runtime: &Runtime) -> ClientBuilder {
    let builder = ClientBuilder::new().with_io_runtime(runtime.0.clone());
    if root.ends_with("://") {
        builder
    } else {
        builder.with_url(root)
    }
}

#[derive(Clone)]
struct Hdfs {
    /// Such as `hdfs://node:8020`.
    root: String,
    umask: u32,
    client: Client,
    runtime: Runtime,
    has_answered: Arc<AtomicBool>,
}

impl Debug for Hdfs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.root)
    }
}

impl Hdfs {
    /// Waits for one call about `path`.
    fn call<T>(
        &self,
        action: &'static str,
        path: &Path,
        call: impl Future<Output = hdfs_native::Result<T>>,
    ) -> Result<T> {
        let result = self.runtime.wait(self.with_patience(path, call));
        self.has_answered.fetch_or(
            !matches!(result, Err(HdfsError::IOError(_))),
            Ordering::Relaxed,
        );
        result.map_err(|cause| explain(action, self.display(path), cause))
    }

    fn status(&self, path: &Path) -> Result<Option<FileStatus>> {
        match self.call("look at", path, self.client.get_file_info(&text(path))) {
            Err(Error::NotFound { .. }) => Ok(None),
            result => result.map(Some),
        }
    }
}

fn explain(action: &'static str, url: String, cause: HdfsError) -> Error {
    match cause {
        HdfsError::FileNotFound(_) => Error::NotFound { path: url },
        HdfsError::AlreadyExists(_) => Error::Exists { path: url },
        HdfsError::IOError(cause) => failure(action, &url, format!("cannot reach HDFS: {cause}")),
        HdfsError::RPCError(class, trace) | HdfsError::FatalRPCError(class, trace) => {
            let class = class.rsplit('.').next().unwrap_or_default();
            let message = trace.lines().next().unwrap_or_default();
            match class {
                "FileNotFoundException" => Error::NotFound { path: url },
                "FileAlreadyExistsException" => Error::Exists { path: url },
                _ if action == "look at" && message.contains("not a directory") => {
                    Error::NotFound { path: url }
                }
                "AccessControlException" => denial(action, &url, message.into()),
                _ => failure(action, &url, format!("{message} ({class})")),
            }
        }
        other => failure(
            action,
            &url,
            other.to_string().lines().next().unwrap_or_default(),
        ),
    }
}

fn text(path: &Path) -> String {
    normalize(path).to_string_lossy().into_owned()
}

fn stat_of(status: &FileStatus) -> Stat {
    let modified =
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(status.modification_time));
    Stat {
        is_folder: status.isdir,
        len: status.length as u64,
        modified,
        etag: None,
    }
}

impl Store for Hdfs {
    fn display(&self, path: &Path) -> String {
        format!("{}{}", self.root, path.display())
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        Ok(self.status(path)?.as_ref().map(stat_of))
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let folder = text(path);
        let found = self.call("list", path, self.client.list_status(&folder, false))?;
        if found.first().is_some_and(|status| status.path == folder) {
            return Err(Error::refused(
                self.display(path),
                "it is a file, but a folder is needed",
            ));
        }
        let name = |status: &FileStatus| {
            status
                .path
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .to_owned()
        };
        Ok(found
            .iter()
            .map(|status| Entry {
                name: name(status),
                stat: stat_of(status),
            })
            .collect())
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        file::open(self, path)
    }

    fn permissions(&self, path: &Path) -> Result<Option<Permissions>> {
        Ok(self.status(path)?.map(|status| Permissions {
            mode: u32::from(status.permission) & 0o777,
            group: format!("{} {}", self.root, status.group),
        }))
    }

    fn canonical(&self, path: &Path) -> PathBuf {
        normalize(path)
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn writer(&self) -> Option<Writer> {
        Some(Writer::Folders(Arc::new(self.clone())))
    }
}
