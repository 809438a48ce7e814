//! Lints and tests.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::peers::Peers;
use crate::shell::{cargo, command, repository, succeed, target};
use crate::{layers, servers};

pub(crate) fn all() -> Result<()> {
    lint()?;
    succeed(&mut cargo("test --workspace --locked --no-fail-fast"))?;
    servers::run()?;
    let interpreter = install_wheel()?;
    python(&interpreter, &[])?;
    interop(&interpreter, &[])
}

pub(crate) fn lint() -> Result<()> {
    layers::check()?;
    let peers = Peers::locate()?;
    succeed(&mut cargo("fmt --all --check"))?;
    succeed(&mut cargo("fmt --check --manifest-path fuzz/Cargo.toml"))?;
    succeed(&mut cargo(
        "clippy --workspace --all-targets --locked -- --deny warnings",
    ))?;
    succeed(
        cargo("clippy --manifest-path fuzz/Cargo.toml --target-dir")
            .arg(target())
            .args(["--", "--deny", "warnings"]),
    )?;
    succeed(cargo("doc --workspace --no-deps --locked").env("RUSTDOCFLAGS", "--deny warnings"))?;
    succeed(&mut command(peers.tool("ruff")?, "check"))?;
    succeed(&mut command(peers.tool("ruff")?, "format --check"))?;
    succeed(&mut command(peers.tool("mypy")?, "python"))
}

/// Builds the wheel with maturin's `flags`, and gives its path.
pub(crate) fn build_wheel(flags: &str) -> Result<PathBuf> {
    let folder = target().join("xtask-wheel");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    succeed(
        command(
            Peers::locate()?.tool("maturin")?,
            &format!("build --locked {flags} --out"),
        )
        .arg(&folder),
    )?;
    Ok(fs::read_dir(folder)?
        .next()
        .context("maturin made no wheel")??
        .path())
}

/// Installs a fresh wheel beside both frameworks, and gives the interpreter that runs pytest.
pub(crate) fn install_wheel() -> Result<PathBuf> {
    let peers = Peers::locate()?;
    let wheel = build_wheel("--profile dev")?;
    for python in [peers.torch()?, peers.mindspore()?] {
        succeed(command(python, "-m pip install --quiet --force-reinstall --no-deps").arg(&wheel))?;
    }
    peers.torch()
}

pub(crate) fn python(interpreter: &Path, pytest: &[OsString]) -> Result<()> {
    let words = [
        interpreter.into(),
        "-m".into(),
        "pytest".into(),
        repository().join("tests/python").into(),
    ];
    servers::hold(&[&words, pytest].concat())
}

pub(crate) fn interop(interpreter: &Path, pytest: &[OsString]) -> Result<()> {
    let peers = Peers::locate()?;
    peers.megatron()?;
    peers.llama_cpp()?;
    // Built as for the Rust tests, since other features would mean compiling the dependencies again.
    succeed(&mut cargo(
        "test --workspace --locked --test corpus --no-run",
    ))?;
    let mut tests = command(interpreter, "-m pytest tests/interop --durations 10");
    succeed(
        tests
            .args(pytest)
            .env("RESLICE", target().join("debug/reslice")),
    )
}
