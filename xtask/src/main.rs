//! The project's chores: `cargo xtask --help`.
#![allow(
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "this is a program for a terminal"
)]

mod bench;
mod checks;
mod environments;
mod layers;
mod measure;
mod servers;
mod shell;
mod ship;

use std::ffi::OsString;

use anyhow::Result;
use clap::Parser;

/// Each task installs what it needs under ~/.cache, from PyPI, conda-forge and npm.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Everything that CI runs: lint, the Rust tests, servers, python and interop
    Test,
    /// The rules between layers, rustfmt, clippy, rustdoc, ruff and mypy
    Lint,
    /// The tests of the Python package, from an installed wheel
    Python {
        /// Passed on to pytest
        #[arg(last = true)]
        pytest: Vec<OsString>,
    },
    /// The checks with real frameworks
    Interop {
        /// Passed on to pytest
        #[arg(last = true)]
        pytest: Vec<OsString>,
    },
    /// The tests with MinIO, Azurite and HDFS, or any command while they are up
    Servers {
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Time jobs against cp, and against the frameworks' own tools where those are installed
    Bench(bench::Bench),
    /// Build the static binary and the wheel into dist/, and try each outside the checkout
    Ship(ship::Ship),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test => checks::all(),
        Task::Lint => checks::lint(),
        Task::Python { pytest } => checks::python(&checks::install_wheel()?, &pytest),
        Task::Interop { pytest } => checks::interop(&checks::install_wheel()?, &pytest),
        Task::Servers { command } if command.is_empty() => servers::run(),
        Task::Servers { command } => servers::hold(&command),
        Task::Bench(bench) => bench.run(),
        Task::Ship(ship) => ship.run(),
    }
}
