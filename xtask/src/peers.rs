//! The Python environments: CPU builds of the real frameworks, and the linters.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{command, repository, succeed};

/// The environments are kept from run to run, in `$PEERS` or else under the home folder.
pub(crate) struct Peers {
    root: PathBuf,
}

impl Peers {
    pub(crate) fn locate() -> Result<Self> {
        let usual = || std::env::home_dir().map(|home| home.join(".cache/reslice-peers"));
        Ok(Self {
            root: std::env::var_os("PEERS")
                .map(PathBuf::from)
                .or_else(usual)
                .context("there is no home folder")?,
        })
    }

    /// The path of `program` in the environment `name`, which need not exist.
    pub(crate) fn program(&self, name: &str, program: &str) -> PathBuf {
        self.root.join(name).join("bin").join(program)
    }

    /// ruff, mypy and maturin.
    pub(crate) fn tool(&self, program: &str) -> Result<PathBuf> {
        self.venv("tools", Path::new("python3"))?;
        self.pip("tools", "xtask/requirements.txt", "")?;
        Ok(self.program("tools", program))
    }

    /// The interpreter with torch, DeepSpeed, Lightning, transformers, megatron-core, verl and Ray.
    pub(crate) fn torch(&self) -> Result<PathBuf> {
        let python = self.with_cpu_torch("torch", "python=3.11")?;
        self.pip(
            "torch",
            "tests/interop/requirements-torch.txt",
            "--no-build-isolation",
        )?;
        self.pip(
            "torch",
            "tests/interop/requirements-megatron.txt",
            "--no-build-isolation --no-deps",
        )?;
        self.pip("torch", "tests/interop/requirements-verl.txt", "--no-deps")?;
        self.pip("torch", "tests/interop/requirements-python.txt", "")?;
        Ok(python)
    }

    /// The interpreter with MindSpore, which needs an older numpy than torch's.
    pub(crate) fn mindspore(&self) -> Result<PathBuf> {
        self.venv("ms", &self.torch()?)?;
        self.pip("ms", "tests/interop/requirements-mindspore.txt", "")?;
        Ok(self.program("ms", "python"))
    }

    /// The interpreter with Megatron-LM's `load_checkpoint`, whose wheel needs a newer Python.
    pub(crate) fn megatron(&self) -> Result<PathBuf> {
        let python = self.with_cpu_torch("megatron", "python=3.12")?;
        self.pip(
            "megatron",
            "tests/interop/requirements-megatron-training.txt",
            "",
        )?;
        Ok(python)
    }

    /// llama.cpp's programs, and the `gguf` package beside torch.
    pub(crate) fn llama_cpp(&self) -> Result<()> {
        self.torch()?;
        self.pip("torch", "tests/interop/requirements-gguf.txt", "")?;
        if self.program("llama", "llama-debug").exists() {
            return Ok(());
        }
        self.conda("llama", &["llama.cpp=9222=cpu*"])
    }

    /// PyPI's torch for Linux brings gigabytes of CUDA; conda-forge has a build without.
    fn with_cpu_torch(&self, name: &str, python_version: &str) -> Result<PathBuf> {
        let python = self.program(name, "python");
        if !python.exists() {
            self.conda(name, &[python_version, "pytorch-cpu=2.13", "pip", "numpy"])?;
        }
        Ok(python)
    }

    fn conda(&self, name: &str, packages: &[&str]) -> Result<()> {
        let mut create = command(
            "micromamba",
            "create --yes --quiet --channel conda-forge --prefix",
        );
        succeed(create.arg(self.root.join(name)).args(packages))
            .context("the frameworks are installed with micromamba, which must be on PATH")
    }

    fn venv(&self, name: &str, python: &Path) -> Result<()> {
        if self.program(name, "pip").exists() {
            Ok(())
        } else {
            succeed(command(python, "-m venv").arg(self.root.join(name)))
        }
    }

    /// Installs a requirements file, unless this very text was installed before.
    fn pip(&self, name: &str, requirements: &str, flags: &str) -> Result<()> {
        let wanted = fs::read(repository().join(requirements))
            .with_context(|| format!("cannot read {requirements}"))?;
        let stamp = self
            .root
            .join(name)
            .join(format!("installed-{}", requirements.replace('/', "-")));
        if fs::read(&stamp).is_ok_and(|installed| installed == wanted) {
            return Ok(());
        }
        let arguments = format!("-m pip install --quiet {flags} --requirement {requirements}");
        succeed(command(self.program(name, "python"), &arguments).env("DS_BUILD_OPS", "0"))?;
        Ok(fs::write(stamp, wanted)?)
    }
}
