//! Lints and tests.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};

use crate::environments::{self, LLAMA_CPP, MEGATRON, MINDSPORE, TOOLS, TORCH};
use crate::shell::{cargo, command, repository, succeed, target};
use crate::{layers, servers};

pub(crate) fn all() -> Result<()> {
    // Downloads need little of the processor, so they run while cargo compiles.
    thread::scope(|scope| {
        let installing = scope.spawn(environments::install_for_tests);
        lint()?;
        succeed(&mut cargo("test --workspace --locked --no-run"))?;
        installing
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    succeed(&mut cargo("test --workspace --locked --no-fail-fast"))?;
    servers::run()?;
    let interpreter = install_wheel()?;
    python(&interpreter, &[])?;
    // A file stays in one process, since its tests share the checkpoints that a framework has saved.
    interop(
        &interpreter,
        &["--numprocesses=2".into(), "--dist=loadfile".into()],
    )
}

pub(crate) fn lint() -> Result<()> {
    layers::check()?;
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
    succeed(&mut command(TOOLS.program("ruff")?, "check"))?;
    succeed(&mut command(TOOLS.program("ruff")?, "format --check"))?;
    succeed(&mut command(TOOLS.program("mypy")?, "python"))
}

/// The wheel that maturin has left in `folder`.
pub(crate) fn wheel_in(folder: &Path) -> Result<PathBuf> {
    let mut files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    files
        .find(|file| file.extension().is_some_and(|end| end == "whl"))
        .context("maturin made no wheel")
}

/// Installs a fresh wheel beside both frameworks, and gives the interpreter that runs pytest.
pub(crate) fn install_wheel() -> Result<PathBuf> {
    let folder = target().join("xtask-wheel");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut build = command(
        TOOLS.program("maturin")?,
        "build --locked --profile dev --out",
    );
    succeed(build.arg(&folder))?;
    let wheel = wheel_in(&folder)?;
    for environment in [&TORCH, &MINDSPORE] {
        let python = environment.program("python")?;
        succeed(command(python, "-m pip install --quiet --force-reinstall --no-deps").arg(&wheel))?;
    }
    TORCH.program("python")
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
    MEGATRON.install()?;
    LLAMA_CPP.install()?;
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
