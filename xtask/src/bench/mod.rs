//! Benchmarks. Every figure is a ratio within one run, since seconds say more of the machine than of the code.

mod chart;
mod jobs;
mod scale;
mod size;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use clap::Args;

use self::jobs::{JOBS, Job};
use crate::environments::peer_folder;
use crate::measure::{Cache, Usage, bytes_under, warm_or_evict};
use crate::servers;
use crate::shell::{cargo, command, succeed, target};

const SUITES: [&str; 4] = ["scale", "size", "remote", "load-into"];

#[derive(Args)]
pub(crate) struct Bench {
    /// Jobs to run, or the suites `scale`, `size`, `remote` and `load-into` [default: all]
    names: Vec<String>,
    /// The size of the model
    #[arg(long, default_value_t = 1.0)]
    gib: f64,
    /// Each time is the best of this many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Start with the source out of the page cache and wait for the disk, against cp and sync
    #[arg(long)]
    cold: bool,
    /// Leave the frameworks' own tools out
    #[arg(long)]
    no_peers: bool,
    /// Time this binary, and build none
    #[arg(long, value_name = "PATH")]
    reslice: Option<PathBuf>,
    /// Also draw the results into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Where inputs and outputs are made, and removed again [default: the build folder]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
}

/// One job's figures.
struct Row {
    job: &'static str,
    ours: Usage,
    cp: f64,
    peer: Option<Usage>,
}

/// A scratch folder with at most one input in it.
struct Bed {
    folder: tempfile::TempDir,
    binary: PathBuf,
    made: String,
    runs: u32,
    cache: Cache,
}

impl Bench {
    pub(crate) fn run(self) -> Result<()> {
        let known: Vec<_> = JOBS.iter().map(|job| job.name).chain(SUITES).collect();
        if let Some(name) = self
            .names
            .iter()
            .find(|name| !known.contains(&name.as_str()))
        {
            bail!(
                "there is no job {name}; the choices are {}",
                known.join(", ")
            );
        }
        let is_wanted =
            |name: &str| self.names.is_empty() || self.names.iter().any(|wanted| wanted == name);
        succeed(&mut cargo("build --locked --package reslice-benches"))?;
        if self.reslice.is_none() {
            succeed(&mut cargo("build --release --locked --package reslice-cli"))?;
        }
        let binary = std::path::absolute(
            self.reslice
                .clone()
                .unwrap_or_else(|| target().join("release/reslice")),
        )?;
        let folder = tempfile::tempdir_in(std::path::absolute(
            self.scratch.clone().unwrap_or_else(target),
        )?)?;
        let mut bed = Bed {
            folder,
            binary,
            made: String::new(),
            runs: self.runs,
            cache: if self.cold { Cache::Cold } else { Cache::Warm },
        };

        let mut rows = Vec::new();
        for job in JOBS.iter().filter(|job| is_wanted(job.name)) {
            if rows.is_empty() {
                println!(
                    "| job | seconds | x cp | MiB | peer, x cp | peer, MiB |\n| --- | --: | --: | --: | --: | --: |"
                );
            }
            let row = self.race(&mut bed, job)?;
            let peer = row.peer.map_or("- | -".into(), |peer| {
                format!("{:.1} | {}", peer.seconds / row.cp, peer.peak_mib)
            });
            println!(
                "| {} | {:.2} | {:.2} | {} | {peer} |",
                job.name,
                row.ours.seconds,
                row.ours.seconds / row.cp,
                row.ours.peak_mib
            );
            rows.push(row);
        }
        if let Some(file) = &self.chart {
            fs::write(file, chart::draw(&rows))?;
        }
        if is_wanted("scale") {
            scale::run(&mut bed)?;
        }
        if is_wanted("size") {
            size::run(&mut bed, self.gib)?;
        }
        if is_wanted("remote") {
            bed.make(&format!("zero {}", self.gib))?;
            servers::bench(&bed.binary, &bed.path("src"))?;
        }
        if is_wanted("load-into") && !self.no_peers {
            let mut job = command(crate::checks::install_wheel()?, "");
            job.arg(crate::shell::repository().join("benches/load_into.py"));
            job.arg(bed.folder.path()).arg(self.gib.to_string());
            succeed(job.env("GLOO_SOCKET_IFNAME", "lo"))?;
        }
        Ok(())
    }

    fn race(&self, bed: &mut Bed, job: &Job) -> Result<Row> {
        bed.make(&format!("{} {}", job.input, self.gib))?;
        let flag = if self.cold || !job.writes() {
            ""
        } else {
            "--no-sync"
        };
        let reslice = || command(&bed.binary, &format!("{} --quiet {flag}", job.arguments));
        let bytes = if job.is_measured_by_output() {
            // Only a run tells how much `cp` must copy.
            bed.once(reslice(), "src")?;
            bytes_under(&bed.path("out"))?
        } else {
            bytes_under(&bed.path("src"))?
        };
        bed.make_input(&format!("blob {bytes}"), "")?;
        let (ours, cp) = bed.against_cp(reslice, "blob")?;
        fs::remove_file(bed.path("blob"))?;
        let python = job
            .peer
            .filter(|_| !self.no_peers && !self.cold)
            .map(|environment| peer_folder(environment).map(|folder| folder.join("bin/python")));
        let peer = python
            .transpose()?
            .filter(|python| python.exists())
            .map(|python| bed.peer(&python, job.name))
            .transpose()?;
        Ok(Row {
            job: job.name,
            ours,
            cp,
            peer,
        })
    }
}

impl Bed {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn clear(&self, name: &str) -> Result<()> {
        if self.path(name).exists() {
            fs::remove_dir_all(self.path(name))?;
        }
        Ok(fs::create_dir(self.path(name))?)
    }

    /// Puts the input that `arguments` describe in `src`.
    fn make(&mut self, arguments: &str) -> Result<()> {
        if self.made != arguments {
            self.clear("src")?;
            self.clear("out")?;
            self.make_input(arguments, "src")?;
            self.made = arguments.into();
        }
        Ok(())
    }

    fn make_input(&self, arguments: &str, folder: &str) -> Result<Usage> {
        let mut make = command(target().join("debug/make-input"), arguments);
        Usage::of(
            make.env("RESLICE", &self.binary)
                .current_dir(self.path(folder)),
        )
    }

    /// Runs `command` in the scratch folder, with `out` empty.
    fn once(&self, mut command: Command, input: &str) -> Result<Usage> {
        warm_or_evict(&self.path(input), self.cache)?;
        // Last, so that the run writes to the memory that this frees. A virtual machine soon gives free memory back to
        // its host, and the first write to it is then several times slower.
        self.clear("out")?;
        Usage::of(command.current_dir(&self.folder))
    }

    /// The least time and the most memory of several runs.
    fn best(&self, command: impl Fn() -> Command, input: &str) -> Result<Usage> {
        let first = self.once(command(), input)?;
        (1..self.runs).try_fold(first, |best, _| Ok(best.best(self.once(command(), input)?)))
    }

    /// The best of `command`, and the best seconds of `cp` for `file`. They take turns, so a slow spell hits both.
    fn against_cp(&self, command: impl Fn() -> Command, file: &str) -> Result<(Usage, f64)> {
        let copy = format!("cp --reflink=never {file} out/copy");
        let line = if self.cache == Cache::Cold {
            format!("{copy} && sync out/copy")
        } else {
            format!("exec {copy}")
        };
        let both = || {
            anyhow::Ok((
                self.once(command(), "src")?,
                self.once(shell(&line), file)?.seconds,
            ))
        };
        (1..self.runs).try_fold(both()?, |best, _| {
            both().map(|(ours, cp)| (best.0.best(ours), best.1.min(cp)))
        })
    }

    /// The framework's own tool, by the time that it reports: without Python's start-up and imports.
    fn peer(&self, python: &Path, job: &str) -> Result<Usage> {
        let script = crate::shell::repository().join("benches/peers.py");
        let times = self.path("peer-seconds");
        fs::write(&times, "")?;
        let run = || {
            let mut peer = command(python, "");
            peer.arg(&script).arg(job).arg(&times);
            peer
        };
        // A peer takes many times as long, so the noise matters less.
        let first = self.once(run(), "src")?;
        let usage = first.best(self.once(run(), "src")?);
        let seconds = fs::read_to_string(&times)?
            .lines()
            .filter_map(|line| line.parse().ok())
            .reduce(f64::min);
        Ok(Usage {
            seconds: seconds.context("the peer reported no time")?,
            ..usage
        })
    }
}

fn shell(line: &str) -> Command {
    let mut shell = command("sh", "-c");
    shell.arg(line);
    shell
}
