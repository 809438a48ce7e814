//! The frameworks, servers and tools that the tasks install for themselves, given only `python3`.

mod install;

use std::path::PathBuf;

use anyhow::Result;

pub(crate) use self::install::Environment;
use self::install::{Home, Source};

/// PyPI's torch for Linux brings gigabytes of CUDA; conda-forge has a build without.
const CPU_TORCH: &str = "pytorch-cpu=2.13";

/// ruff, mypy and maturin, and the conda client that makes the environments below.
pub(crate) static TOOLS: Environment = Environment::new(Home::Peers, "tools", Source::Venv)
    .with_pip(&[("xtask/requirements.txt", "")]);

/// What builds and checks the wheel that people download.
pub(crate) static SHIP: Environment = Environment::new(Home::Peers, "ship", Source::Venv)
    .with_pip(&[("xtask/requirements-ship.txt", "")]);

/// torch, DeepSpeed, Lightning, transformers, megatron-core, verl, Ray, `gguf` and pytest.
pub(crate) static TORCH: Environment = Environment::new(
    Home::Peers,
    "torch",
    Source::Conda(&["python=3.11", CPU_TORCH, "pip", "numpy"]),
)
.with_pip(&[
    (
        "tests/interop/requirements-torch.txt",
        "--no-build-isolation",
    ),
    (
        "tests/interop/requirements-megatron.txt",
        "--no-build-isolation --no-deps",
    ),
    ("tests/interop/requirements-verl.txt", "--no-deps"),
    ("tests/interop/requirements-python.txt", ""),
    ("tests/interop/requirements-gguf.txt", ""),
]);

/// MindSpore, which needs an older numpy than torch's.
pub(crate) static MINDSPORE: Environment =
    Environment::new(Home::Peers, "ms", Source::VenvOf(&TORCH))
        .with_pip(&[("tests/interop/requirements-mindspore.txt", "")]);

/// Megatron-LM's `load_checkpoint`, whose wheel needs a newer Python.
pub(crate) static MEGATRON: Environment = Environment::new(
    Home::Peers,
    "megatron",
    Source::Conda(&["python=3.12", CPU_TORCH, "pip", "numpy"]),
)
.with_pip(&[("tests/interop/requirements-megatron-training.txt", "")]);

pub(crate) static LLAMA_CPP: Environment = Environment::new(
    Home::Peers,
    "llama",
    Source::Conda(&["llama.cpp 9222.* cpu*"]),
);

pub(crate) static MINIO: Environment =
    Environment::new(Home::Servers, "minio", Source::Conda(&["minio-server"]));

/// It signs the requests that set up a bucket.
pub(crate) static CURL: Environment =
    Environment::new(Home::Servers, "curl", Source::Conda(&["curl>=8"]));

/// conda-forge has no Hadoop, but this release of PySpark carries its servers.
pub(crate) static PYSPARK: Environment =
    Environment::new(Home::Servers, "pyspark", Source::CondaFiles("pyspark=2.4"));

/// What runs those servers.
pub(crate) static JAVA: Environment =
    Environment::new(Home::Servers, "java", Source::Conda(&["openjdk=17"]));

pub(crate) static NODE: Environment =
    Environment::new(Home::Servers, "node", Source::Conda(&["nodejs=22"]));

pub(crate) static AZURITE: Environment = Environment::new(
    Home::Servers,
    "azurite-3.35.0",
    Source::Npm("azurite@3.35.0"),
);

/// What the benchmark of S3 is compared with.
pub(crate) static BOTO3: Environment =
    Environment::new(Home::Servers, "boto3", Source::Conda(&["python", "boto3"]));

/// Where the frameworks' environment `name` is, if it has been installed.
pub(crate) fn peer_folder(name: &str) -> Result<PathBuf> {
    Home::Peers.folder(name)
}

/// Installs all that the tests use, in the order in which they need it.
pub(crate) fn install_for_tests() -> Result<()> {
    let servers = [&MINIO, &PYSPARK, &JAVA, &AZURITE, &CURL];
    let frameworks = [&TORCH, &MINDSPORE, &MEGATRON, &LLAMA_CPP];
    for environment in servers.into_iter().chain(frameworks) {
        environment.install()?;
    }
    Ok(())
}
