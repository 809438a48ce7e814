//! Runs a server as a child that ends when it is dropped.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

const START_TIMEOUT: Duration = Duration::from_secs(180);

/// Keeps from `command` the user's own settings whose names start with `prefix`.
pub(super) fn forget_variables(command: &mut Command, prefix: &str) {
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with(prefix) {
            command.env_remove(name);
        }
    }
}

/// Different loopback addresses that nothing listens on.
pub(super) fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let mut addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)); N];
    let listeners = addresses.map(TcpListener::bind);
    for (address, listener) in addresses.iter_mut().zip(listeners) {
        *address = listener?.local_addr()?;
    }
    Ok(addresses)
}

pub(super) struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    pub(super) fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log)?;
        #[cfg(target_os = "linux")]
        // SAFETY: prctl is safe to call between fork and exec. It ends the server if this process is killed.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(command, || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        let child = command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file)
            .spawn();
        Ok(Self {
            child: child.with_context(|| format!("cannot run {:?}", command.get_program()))?,
            log: log.into(),
        })
    }

    /// Waits until `is_ready` holds. It is given the log so far.
    pub(super) fn wait_until(&mut self, is_ready: impl Fn(&str) -> bool) -> Result<()> {
        let start = Instant::now();
        loop {
            let has_ended = self.child.try_wait()?.is_some();
            let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
            if is_ready(&log) {
                return Ok(());
            }
            if has_ended || start.elapsed() > START_TIMEOUT {
                bail!("a server did not start; its log:\n{log}");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
