//! The time and memory of a process, and the state of the page cache that it starts in.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

/// The unit of `ru_maxrss`, in bytes.
const PEAK_UNIT: u64 = if cfg!(target_os = "macos") { 1 } else { 1024 };

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cache {
    Warm,
    Cold,
}

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) seconds: f64,
    /// The peak resident memory of the largest process.
    pub(crate) peak_mib: u64,
}

impl Usage {
    /// Runs `command` without its output, and fails with that if it does.
    pub(crate) fn of(command: &mut Command) -> Result<Self> {
        let mut log = tempfile::tempfile()?;
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.try_clone()?);
        let start = Instant::now();
        let id = command
            .spawn()
            .with_context(|| format!("cannot run {:?}", command.get_program()))?
            .id();
        let mut status = 0;
        // SAFETY: all zeros are a valid `rusage`, and both pointers outlive the call.
        let (waited, usage) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (
                libc::wait4(id as libc::pid_t, &mut status, 0, &mut usage),
                usage,
            )
        };
        let seconds = start.elapsed().as_secs_f64();
        ensure!(waited > 0, io::Error::last_os_error());
        if status != 0 {
            let mut said = String::new();
            log.rewind()?;
            log.read_to_string(&mut said)?;
            bail!(
                "{:?} {:?} failed:\n{said}",
                command.get_program(),
                command.get_args().collect::<Vec<_>>()
            );
        }
        Ok(Self {
            seconds,
            peak_mib: (usage.ru_maxrss as u64 * PEAK_UNIT).div_ceil(1 << 20),
        })
    }

    pub(crate) fn best(self, other: Self) -> Self {
        Self {
            seconds: self.seconds.min(other.seconds),
            peak_mib: self.peak_mib.max(other.peak_mib),
        }
    }
}

/// Leaves nothing waiting to be written, and the files under `path` all in the page cache or all out of it.
pub(crate) fn warm_or_evict(path: &Path, cache: Cache) -> Result<()> {
    rustix::fs::sync();
    for path in files_under(path)? {
        let mut file = File::open(path)?;
        // Evicted in both cases, so that every input is cached as reading leaves it, and not as its writer did.
        evict(&file)?;
        if cache == Cache::Warm {
            io::copy(
                &mut io::BufReader::with_capacity(1 << 17, &mut file),
                &mut io::sink(),
            )?;
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn evict(file: &File) -> Result<()> {
    Ok(rustix::fs::fadvise(
        file,
        0,
        None,
        rustix::fs::Advice::DontNeed,
    )?)
}

#[cfg(not(target_os = "linux"))]
fn evict(_: &File) -> Result<()> {
    bail!("the benchmarks need Linux, which can drop one file from the page cache")
}

pub(crate) fn bytes_under(path: &Path) -> Result<u64> {
    files_under(path)?
        .iter()
        .map(|file| Ok(file.metadata()?.len()))
        .sum()
}

fn files_under(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    Ok(fs::read_dir(path)?
        .map(|entry| files_under(&entry?.path()))
        .collect::<Result<Vec<_>>>()?
        .concat())
}
