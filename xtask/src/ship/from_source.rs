//! Installs the last commit in each way that needs Rust, and tries each.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::VERSION;
use super::trial::Trial;
use crate::shell::{cargo, command, repository, succeed, target};

pub(super) fn try_each(trial: &Trial) -> Result<()> {
    let url = format!("file://{}", repository().display());
    let from_git = ["--locked", "--git", &url, "reslice-cli"];
    // In the checkout's own build folder, cargo would take the working tree's build for that of the commit.
    let build = trial.path("target");
    trial.command_line(&cargo_install(&trial.path("git"), &build, &from_git)?)?;
    trial.command_line(&from_packages(&trial.path("packages"), &build)?)?;
    trial.command_line(&pip_install(
        &trial.path("pip"),
        &build,
        &format!("git+{url}"),
    )?)
}

/// Unoptimised, since what is tried here is the packaging.
fn cargo_install(root: &Path, build: &Path, what: &[&str]) -> Result<PathBuf> {
    let mut install = cargo("install --debug --root");
    succeed(install.arg(root).args(what).arg("--target-dir").arg(build))?;
    Ok(root.join("bin/reslice"))
}

/// Unpacks the crates as a registry would serve them, and builds the command from those files alone.
fn from_packages(root: &Path, build: &Path) -> Result<PathBuf> {
    let unpublished = "--exclude xtask --exclude reslice-benches --exclude reslice-python";
    succeed(&mut cargo(&format!(
        "package --workspace --no-verify {unpublished}"
    )))?;
    fs::create_dir_all(root)?;
    let mut patches = String::from("[patch.crates-io]\n");
    for entry in fs::read_dir(target().join("package"))? {
        let path = entry?.path();
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(name) = file.strip_suffix(&format!("-{VERSION}.crate")) {
            succeed(command("tar", "-xmf").arg(&path).current_dir(root))?;
            patches += &format!(
                "{name} = {{ path = {:?} }}\n",
                root.join(format!("{name}-{VERSION}"))
            );
        }
    }
    let config = root.join("patches.toml");
    let package = root.join(format!("reslice-cli-{VERSION}"));
    fs::write(&config, patches)?;
    cargo_install(
        root,
        build,
        &[
            "--config",
            &config.to_string_lossy(),
            "--path",
            &package.to_string_lossy(),
        ],
    )
}

fn pip_install(root: &Path, build: &Path, what: &str) -> Result<PathBuf> {
    succeed(command("python3", "-m venv").arg(root))?;
    let mut install = command(root.join("bin/pip"), "install --quiet");
    succeed(
        install
            .arg(what)
            .current_dir(root)
            .env("CARGO_TARGET_DIR", build)
            .env("MATURIN_PEP517_ARGS", "--profile dev"),
    )?;
    Ok(root.join("bin/reslice"))
}
