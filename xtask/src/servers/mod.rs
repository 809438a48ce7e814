//! MinIO, Azurite and HDFS on loopback, for the tests and benchmarks of the remote stores.

mod azurite;
mod bench;
mod gcs;
mod hdfs;
mod minio;
mod process;
mod proxy;

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

use self::azurite::Azurite;
pub(crate) use self::bench::bench;
use self::hdfs::Hdfs;
pub(crate) use self::minio::Minio;
use self::proxy::Proxy;
use crate::shell::{cargo, succeed};

/// Runs the tests that need the servers.
pub(crate) fn run() -> Result<()> {
    let test = |rest: &str| {
        cargo(&format!(
            "test --workspace --test stores --test remote --test interruptions {rest}"
        ))
    };
    succeed(&mut test("--no-run"))?;
    with_servers(&mut test("--no-fail-fast -- --ignored"))
}

/// Runs any command, such as pytest or a shell, with the servers up and named in its environment.
pub(crate) fn hold(command: &[OsString]) -> Result<()> {
    let (program, arguments) = command.split_first().context("give a command to run")?;
    with_servers(Command::new(program).args(arguments))
}

fn with_servers(command: &mut Command) -> Result<()> {
    let minio = Minio::start()?;
    let hdfs = Hdfs::start()?;
    let azurite = Azurite::start()?;
    azurite.configure(command);
    gcs::configure(&minio, command)?;
    let flaky = Proxy::start(minio.address(), std::time::Duration::ZERO, 7)?;
    minio
        .configure(command)
        .env("RESLICE_TEST_FLAKY_ENDPOINT", flaky.endpoint());
    succeed(hdfs.configure(command))
}
