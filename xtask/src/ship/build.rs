//! The optimised binary and wheel for this machine's platform.
//!
//! They differ only in how they are linked, so the dependencies are compiled once for both.

use std::env::consts::{ARCH, OS};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::VERSION;
use crate::checks::wheel_in;
use crate::environments::SHIP;
use crate::shell::{cargo, command, repository, succeed, target};

/// The glibc of manylinux2014, which is the oldest that the wheel runs on.
pub(super) const OLDEST_GLIBC: &str = "2.17";

/// Packs the command with its licence. On Linux it is static; macOS allows no such thing.
pub(super) fn archive(dist: &Path) -> Result<PathBuf> {
    let mut build = cargo("rustc --release --locked --package reslice-cli --bin reslice");
    if cfg!(target_os = "linux") {
        build.args(["--", "-C", "target-feature=+crt-static"]);
    }
    succeed(&mut build)?;

    let archive = dist.join(format!("reslice-{VERSION}-{OS}-{ARCH}.tar.gz"));
    let mut tar = command("tar", "-czf");
    tar.arg(&archive);
    tar.arg("-C").arg(target().join("release")).arg("reslice");
    tar.arg("-C").arg(repository()).arg("LICENSE");
    succeed(&mut tar)?;
    Ok(archive)
}

pub(super) fn wheel(dist: &Path) -> Result<PathBuf> {
    let mut build = command(SHIP.program("maturin")?, "build --release --locked --out");
    build.arg(dist);
    if cfg!(target_os = "linux") {
        let tag = format!("manylinux_{}", OLDEST_GLIBC.replace('.', "_"));
        build.args(["--compatibility", &tag, "--auditwheel", "check"]);
        build.args(["--", "-C", &format!("linker={}", zig_linker()?.display())]);
        build.env("MATURIN", SHIP.program("maturin")?);
        build.env("CARGO_ZIGBUILD_PYTHON_PATH", SHIP.program("python")?);
    }
    succeed(&mut build)?;
    wheel_in(dist)
}

/// A script that links against an old glibc. `maturin --zig` does the same, but compiles every dependency again.
fn zig_linker() -> Result<PathBuf> {
    let script = target().join(format!("zig-glibc-{OLDEST_GLIBC}"));
    let line = format!(r#"exec "$MATURIN" zig cc -- -target {ARCH}-linux-gnu.{OLDEST_GLIBC} "$@""#);
    fs::write(&script, format!("#!/bin/sh\n{line}\n"))?;
    fs::set_permissions(&script, Permissions::from_mode(0o755))?;
    Ok(script)
}
