//! Real S3 and HDFS servers on loopback, for the tests and benchmarks of the remote stores.

mod bench;
mod hdfs;
mod minio;
mod process;
mod proxy;

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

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
    with_both(&mut test("--no-fail-fast -- --ignored"))
}

/// Runs any command, such as pytest or a shell, with both servers up and named in its environment.
pub(crate) fn hold(command: &[OsString]) -> Result<()> {
    let (program, arguments) = command.split_first().context("give a command to run")?;
    with_both(Command::new(program).args(arguments))
}

fn with_both(command: &mut Command) -> Result<()> {
    let minio = Minio::start()?;
    let hdfs = Hdfs::start()?;
    let flaky = Proxy::start(minio.address(), std::time::Duration::ZERO, 7)?;
    minio
        .configure(command)
        .env("RESLICE_TEST_FLAKY_ENDPOINT", flaky.endpoint());
    succeed(hdfs.configure(command))
}
