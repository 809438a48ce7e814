//! Installs reslice in each way that users do, and runs the main job with each, outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::checks::build_wheel;
use crate::shell::{cargo, command, repository, succeed, target};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let url = format!("file://{}", repository().display());
    let binaries = [
        cargo_install(
            &scratch.join("git"),
            &["--locked", "--git", &url, "reslice-cli"],
        )?,
        from_packages(&scratch.join("packages"))?,
        pip_install(
            &scratch.join("wheel"),
            &build_wheel("--profile dev")?.to_string_lossy(),
        )?,
        pip_install(&scratch.join("pip"), &format!("git+{url}"))?,
    ];
    let mut merges = Vec::new();
    for (index, binary) in binaries.iter().enumerate() {
        let run = repository().join("tests/corpus/zero/trainer-stage3-w2/input");
        let model = scratch.join(format!("model{index}"));
        succeed(
            command(binary, "convert")
                .arg(run)
                .arg(&model)
                .current_dir(scratch),
        )?;
        merges.push(fs::read(model.join("model.safetensors"))?);
    }
    ensure!(
        merges.iter().all(|merge| *merge == merges[0]),
        "the installations merge to different bytes"
    );
    println!(
        "{} installations merge a ZeRO run to the same bytes",
        merges.len()
    );
    Ok(())
}

/// Unoptimised, and in the checkout's build folder: what is tried here is the packaging.
fn cargo_install(root: &Path, what: &[&str]) -> Result<PathBuf> {
    let mut install = cargo("install --debug --root");
    succeed(
        install
            .arg(root)
            .args(what)
            .arg("--target-dir")
            .arg(target()),
    )?;
    Ok(root.join("bin/reslice"))
}

/// Unpacks the crates as a registry would serve them, and builds the command from those files alone.
fn from_packages(root: &Path) -> Result<PathBuf> {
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
            succeed(
                command("tar", "--extract --touch --file")
                    .arg(&path)
                    .current_dir(root),
            )?;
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
        &[
            "--config",
            &config.to_string_lossy(),
            "--path",
            &package.to_string_lossy(),
        ],
    )
}

fn pip_install(root: &Path, what: &str) -> Result<PathBuf> {
    succeed(command("python3", "-m venv").arg(root))?;
    let mut install = command(root.join("bin/pip"), "install --quiet");
    succeed(
        install
            .arg(what)
            .current_dir(root)
            .env("CARGO_TARGET_DIR", target())
            .env("MATURIN_PEP517_ARGS", "--profile dev"),
    )?;
    Ok(root.join("bin/reslice"))
}
