//! Merges a ZeRO run from S3 over a slow and unreliable link, against copying it down first.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::minio::{BUCKET, Minio};
use super::proxy::{Proxy, Traffic};
use crate::environments::BOTO3;
use crate::measure::{Usage, bytes_under};
use crate::shell::succeed;

const DELAY: Duration = Duration::from_millis(30);
const DROP_EVERY: u64 = 25;
const MIB: f64 = (1 << 20) as f64;
const BUDGET_MIB: u64 = 128;

/// Prints the figures, and fails if an output is wrong or a bound on bytes or memory is missed.
pub(crate) fn bench(reslice: &Path, zero_run: &Path) -> Result<()> {
    let minio = Minio::start()?;
    let scratch = tempfile::tempdir_in(zero_run.parent().context("the run has no parent")?)?;
    let proxy = Proxy::start(minio.address(), DELAY, DROP_EVERY)?;
    let run = |arguments: &[&str]| {
        let mut command = Command::new(std::path::absolute(reslice)?);
        minio
            .configure(&mut command)
            .env("AWS_ENDPOINT_URL", proxy.endpoint())
            .current_dir(&scratch);
        measure(command.args(arguments).arg("-q"), &proxy)
    };
    copy_folder(
        &minio,
        &format!("http://{}", minio.address()),
        "up",
        zero_run,
        "run",
    )?;
    let source = format!("s3://{BUCKET}/run");
    let upload = format!("s3://{BUCKET}/merged/model.safetensors");

    let copy_seconds = copy_folder(
        &minio,
        &proxy.endpoint(),
        "down",
        &scratch.path().join("copy"),
        "run",
    )?;
    let run_bytes = bytes_under(zero_run)? as f64;
    let local = run(&["convert", "copy", "local.safetensors"])?;
    let merge = run(&["convert", &source, "remote.safetensors"])?;
    let both_ways = run(&["convert", &source, &upload])?;
    let inspect = run(&["inspect", &source])?;

    copy_folder(&minio, &proxy.endpoint(), "down", scratch.path(), "merged")?;
    for name in ["remote.safetensors", "model.safetensors"] {
        succeed(
            Command::new("cmp")
                .args(["local.safetensors", name])
                .current_dir(&scratch),
        )
        .context("a merge is wrong")?;
    }
    // The weights are stored as they are written, so the output's size is what has to be read.
    let needed = fs::metadata(scratch.path().join("local.safetensors"))?.len() as f64;
    println!(
        "A ZeRO run of {:.0} MiB in MinIO; {DELAY:?} a request, and 1 in {DROP_EVERY} is cut:",
        run_bytes / MIB
    );
    println!(
        "  {:<30} {:>6.2} s",
        "boto3, then a local merge",
        copy_seconds + local.seconds
    );
    merge.print("merge from S3", needed, "the bytes needed");
    both_ways.print("merge from S3 to S3", needed, "the bytes needed");
    inspect.print("inspect", run_bytes, "the run");
    for job in [&merge, &both_ways] {
        ensure!(
            job.traffic.bytes_down as f64 <= 1.1 * needed,
            "a merge read over 1.1 times what it needs"
        );
        ensure!(
            job.peak_mib <= BUDGET_MIB,
            "a merge took over {BUDGET_MIB} MiB"
        );
    }
    ensure!(
        (inspect.traffic.bytes_down as f64) < run_bytes / 100.0,
        "inspect read 1% of the run or more"
    );
    Ok(())
}

struct Measured {
    seconds: f64,
    peak_mib: u64,
    traffic: Traffic,
}

impl Measured {
    fn print(&self, job: &str, whole: f64, whole_name: &str) {
        let Traffic {
            requests,
            dropped,
            bytes_down,
        } = self.traffic;
        println!(
            "  {job:<30} {:>6.2} s, peak {:.0} MiB, read {:.2} MiB ({:.2}% of {whole_name}) in {requests} requests, {dropped} dropped",
            self.seconds,
            self.peak_mib,
            bytes_down as f64 / MIB,
            100.0 * bytes_down as f64 / whole,
        );
    }
}

fn measure(command: &mut Command, proxy: &Proxy) -> Result<Measured> {
    proxy.take_traffic();
    let Usage { seconds, peak_mib } = Usage::of(command)?;
    Ok(Measured {
        seconds,
        peak_mib,
        traffic: proxy.take_traffic(),
    })
}

/// Returns the seconds of the transfer alone, without Python's start.
fn copy_folder(
    minio: &Minio,
    endpoint: &str,
    direction: &str,
    folder: &Path,
    prefix: &str,
) -> Result<f64> {
    let mut command = Command::new(BOTO3.program("python")?);
    minio
        .configure(&mut command)
        .env("AWS_ENDPOINT_URL", endpoint)
        .stderr(Stdio::inherit());
    let output = command
        .args(["-c", include_str!("copy_folder.py"), direction])
        .arg(folder)
        .args([BUCKET, prefix])
        .output()?;
    ensure!(
        output.status.success(),
        "boto3 failed to copy {}",
        folder.display()
    );
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}
