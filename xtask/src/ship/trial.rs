//! Tries an installation outside the checkout, with no Rust and no other program on PATH.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::build::OLDEST_GLIBC;
use crate::environments::SHIP;
use crate::shell::{command, repository, succeed};

/// A real ZeRO-3 run, with the digests of the tensors that its engine held.
const CASE: &str = "tests/corpus/zero/trainer-stage3-w2";

/// A scratch folder that has a copy of the run.
pub(super) struct Trial {
    folder: TempDir,
}

impl Trial {
    pub(super) fn new() -> Result<Self> {
        let trial = Self {
            folder: tempfile::tempdir()?,
        };
        succeed(command("cp", &format!("-R {CASE}/input")).arg(trial.path("run")))?;
        fs::create_dir(trial.path("no-programs"))?;
        Ok(trial)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(super) fn archive(&self, archive: &Path) -> Result<()> {
        succeed(
            command("tar", "-xzf")
                .arg(archive)
                .current_dir(&self.folder),
        )?;
        let binary = self.path("reslice");
        if cfg!(target_os = "linux") {
            succeed(script("linking.py static")?.arg(&binary))?;
        }
        self.command_line(&binary)
    }

    pub(super) fn wheel(&self, wheel: &Path) -> Result<()> {
        if cfg!(target_os = "linux") {
            succeed(script("linking.py manylinux")?.arg(wheel).arg(OLDEST_GLIBC))?;
        }
        let venv = self.path("wheel");
        succeed(command("python3", "-m venv").arg(&venv))?;
        let python = venv.join("bin/python");
        // pip keeps the user's variables, which may name a mirror or a proxy.
        let mut install = command(&python, "-m pip install --quiet --only-binary :all:");
        install.arg(wheel).current_dir(&self.folder);
        succeed(install.env("PATH", self.path("no-programs")))?;

        self.command_line(&venv.join("bin/reslice"))?;
        self.merge(self.bare(&python).args([
            "-c",
            "import reslice; reslice.convert('run', 'model.safetensors')",
        ]))
    }

    /// Runs the main job with the command `reslice`, and has it reach a store by name.
    pub(super) fn command_line(&self, reslice: &Path) -> Result<()> {
        self.merge(
            self.bare(reslice)
                .args(["convert", "run", "model.safetensors"]),
        )?;
        self.look_up_a_name(reslice)
    }

    /// Runs a job that merges `run` into `model.safetensors`, and checks each tensor.
    fn merge(&self, job: &mut Command) -> Result<()> {
        succeed(job)?;
        let mut check = script("merged.py")?;
        check.arg(self.path("model.safetensors"));
        succeed(check.arg(repository().join(CASE).join("model.json")))?;
        Ok(fs::remove_file(self.path("model.safetensors"))?)
    }

    /// Looking up a name is what static programs most often cannot do.
    fn look_up_a_name(&self, reslice: &Path) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let endpoint = format!("http://localhost:{}", listener.local_addr()?.port());
        let (sender, requests) = std::sync::mpsc::channel();
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let _ = sender.send(lines.take_while(|line| !line.is_empty()).count());
                let _ = write!(
                    client,
                    "HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                );
            }
        });
        let output = self
            .bare(reslice)
            .args(["inspect", "s3://bucket/run"])
            .env("AWS_ENDPOINT_URL", &endpoint)
            .envs([
                ("AWS_ACCESS_KEY_ID", "key"),
                ("AWS_SECRET_ACCESS_KEY", "secret"),
                ("AWS_REGION", "us-east-1"),
                ("AWS_EC2_METADATA_DISABLED", "true"),
            ])
            .output()?;
        ensure!(
            requests.try_recv().is_ok() && output.status.code() == Some(2),
            "{} did not reach {endpoint} and report its refusal: {output:?}",
            reslice.display()
        );
        Ok(())
    }

    /// `program` in the scratch folder, with none of the user's variables.
    fn bare(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.folder)
            .env_clear()
            .env("HOME", self.folder.path())
            .env("PATH", self.path("no-programs"));
        command
    }
}

/// One of the scripts beside this file, with its first arguments.
fn script(words: &str) -> Result<Command> {
    Ok(command(
        SHIP.program("python")?,
        &format!("xtask/src/ship/{words}"),
    ))
}
