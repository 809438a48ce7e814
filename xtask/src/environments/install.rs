//! Makes an environment on first use, and keeps it from run to run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{NODE, TOOLS};
use crate::shell::{command, repository, succeed};

/// A folder of installed packages.
pub(crate) struct Environment {
    home: Home,
    name: &'static str,
    source: Source,
    /// The requirements files that pip adds, each with pip's flags.
    requirements: &'static [(&'static str, &'static str)],
}

pub(super) enum Home {
    /// `$PEERS`, or else `~/.cache/reslice-peers`, where the interop tests look too.
    Peers,
    /// `~/.cache/reslice-servers`.
    Servers,
}

impl Home {
    pub(super) fn folder(&self, name: &str) -> Result<PathBuf> {
        let in_cache = |root: &str| std::env::home_dir().map(|home| home.join(".cache").join(root));
        let root = match self {
            Self::Peers => std::env::var_os("PEERS")
                .map(PathBuf::from)
                .or_else(|| in_cache("reslice-peers")),
            Self::Servers => in_cache("reslice-servers"),
        };
        Ok(std::path::absolute(
            root.context("there is no home folder")?.join(name),
        )?)
    }
}

pub(super) enum Source {
    /// An empty venv of the machine's `python3`.
    Venv,
    /// An empty venv of another environment's Python.
    VenvOf(&'static Environment),
    /// Packages of conda-forge, with their dependencies.
    Conda(&'static [&'static str]),
    /// The files of one package of conda-forge, without its dependencies.
    CondaFiles(&'static str),
    Npm(&'static str),
}

impl Environment {
    pub(super) const fn new(home: Home, name: &'static str, source: Source) -> Self {
        Self {
            home,
            name,
            source,
            requirements: &[],
        }
    }

    pub(super) const fn with_pip(
        self,
        requirements: &'static [(&'static str, &'static str)],
    ) -> Self {
        Self {
            requirements,
            ..self
        }
    }

    /// Installs the environment, and gives the path of one of its programs.
    pub(crate) fn program(&self, name: &str) -> Result<PathBuf> {
        Ok(self.install()?.join("bin").join(name))
    }

    /// Installs what is missing, and gives the folder. Other threads and processes that want it wait.
    pub(crate) fn install(&self) -> Result<PathBuf> {
        let folder = self.home.folder(self.name)?;
        fs::create_dir_all(folder.parent().context("an environment has no parent")?)?;
        let lock = File::create(folder.with_added_extension("lock"))?;
        lock.lock()?;

        // An environment holds its own path, so it cannot be made elsewhere and renamed once it is whole.
        let unfinished = folder.with_added_extension("unfinished");
        if unfinished.exists() && folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        if !folder.exists() {
            File::create(&unfinished)?;
            succeed(&mut self.source.command(&folder)?)
                .with_context(|| format!("cannot install {}", self.name))?;
            fs::remove_file(&unfinished)?;
        }
        for (requirements, flags) in self.requirements {
            pip_install(&folder, requirements, flags)?;
        }
        Ok(folder)
    }
}

impl Source {
    /// The command that makes `folder`.
    fn command(&self, folder: &Path) -> Result<Command> {
        let conda = |verb: &str| {
            TOOLS.program("python").map(|python| {
                command(
                    python,
                    &format!("xtask/src/environments/conda_forge.py {verb}"),
                )
            })
        };
        let (mut make, packages) = match self {
            Self::Venv => (command("python3", "-m venv"), &[][..]),
            Self::VenvOf(other) => (command(other.program("python")?, "-m venv"), &[][..]),
            Self::Conda(packages) => (conda("create")?, *packages),
            Self::CondaFiles(package) => (conda("unpack")?, std::slice::from_ref(package)),
            Self::Npm(package) => {
                // npm's own first line would look for `node` on PATH.
                let mut npm = command(NODE.program("node")?, "");
                npm.arg(NODE.program("npm")?);
                npm.args([
                    "install",
                    "--ignore-scripts",
                    "--no-audit",
                    "--no-fund",
                    "--prefix",
                ]);
                (npm, std::slice::from_ref(package))
            }
        };
        make.arg(folder).args(packages);
        Ok(make)
    }
}

/// Installs a requirements file, unless this very text was installed before.
fn pip_install(folder: &Path, requirements: &str, flags: &str) -> Result<()> {
    let wanted = fs::read(repository().join(requirements))
        .with_context(|| format!("cannot read {requirements}"))?;
    let stamp = folder.join(format!("installed-{}", requirements.replace('/', "-")));
    if fs::read(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    let arguments = format!("-m pip install --quiet {flags} --requirement {requirements}");
    succeed(command(folder.join("bin/python"), &arguments).env("DS_BUILD_OPS", "0"))?;
    Ok(fs::write(stamp, wanted)?)
}
