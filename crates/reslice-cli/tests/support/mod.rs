//! Runs the real binary in a scratch folder.
#![allow(
    dead_code,
    unreachable_pub,
    clippy::unwrap_used,
    reason = "each test file uses only some of this"
)]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use sha2::{Digest, Sha256};

/// The binary under test.
pub const BINARY: &str = env!("CARGO_BIN_EXE_reslice");

/// Far longer than any sound run takes.
pub const HANG: Duration = Duration::from_secs(120);

/// The root of the repository.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .canonicalize()
        .unwrap()
}

/// A folder of `tests/corpus`, such as `zero/stage3-bf16-w4`.
pub fn corpus(case: &str) -> PathBuf {
    repository().join("tests/corpus").join(case)
}

/// A temporary working folder.
pub struct Scratch(tempfile::TempDir);

/// How a call ended.
#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Scratch {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With a copy of a corpus case in it.
    pub fn of(case: &str) -> Self {
        let scratch = Self::empty();
        copy(&corpus(case), scratch.0.path());
        scratch
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, and the folders above it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Makes a torch zip one that was saved without CRCs, so that a test may edit its pickle.
    pub fn drop_crcs(&self, name: &str) {
        let mut bytes = self.read(name);
        for at in 0..bytes.len() {
            if bytes[at..].starts_with(b"PK\x01\x02") {
                bytes[at + 16..at + 20].fill(0);
            }
        }
        self.write(name, bytes);
    }

    /// reslice with these arguments, not yet started.
    pub fn command(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new(BINARY);
        command.args(args).current_dir(self.0.path());
        command
    }

    /// Runs reslice with the words of `line`.
    pub fn run(&self, line: &str) -> Outcome {
        outcome(&mut self.command(line.split_whitespace()))
    }

    /// Runs a line that must succeed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> Outcome {
        self.exits(0, line, &[])
    }

    /// Runs a line that must exit with 2, name all `words` on stderr, and change nothing.
    #[track_caller]
    pub fn refuses(&self, line: &str, words: &[&str]) -> Outcome {
        let before = self.snapshot("");
        let outcome = self.exits(2, line, words);
        assert_eq!(self.snapshot(""), before, "{line}");
        outcome
    }

    /// Runs a line that must exit with `status`, and name all `words` on stderr.
    #[track_caller]
    pub fn exits(&self, status: i32, line: &str, words: &[&str]) -> Outcome {
        let outcome = self.run(line);
        assert_eq!(
            outcome.status,
            Some(status),
            "{line}\n{}{}",
            outcome.stdout,
            outcome.stderr
        );
        for word in words {
            assert!(
                outcome.stderr.contains(word),
                "{line}: no {word:?} in\n{}",
                outcome.stderr
            );
        }
        outcome
    }

    /// The hash of every file under `folder`, hidden ones too, by relative path.
    pub fn snapshot(&self, folder: &str) -> BTreeMap<PathBuf, String> {
        let root = self.path(folder);
        let mut files = BTreeMap::new();
        let mut pending = vec![root.clone()];
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(
                    fs::read_dir(path)
                        .unwrap()
                        .map(|entry| entry.unwrap().path()),
                );
            } else if let Ok(bytes) = fs::read(&path) {
                files.insert(path.strip_prefix(&root).unwrap().to_owned(), hash(&bytes));
            }
        }
        files
    }

    /// The relative paths of all files under `folder`, sorted.
    pub fn files(&self, folder: &str) -> Vec<String> {
        self.snapshot(folder)
            .into_keys()
            .map(|path| path.display().to_string())
            .collect()
    }

    /// Each tensor of a safetensors file as `DTYPE [shape] hash`, the form of the corpus's expected files.
    pub fn digests(&self, file: impl AsRef<Path>) -> BTreeMap<String, String> {
        let bytes = fs::read(self.path(file)).unwrap();
        let (header, body) =
            bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
        let header: BTreeMap<String, serde_json::Value> = serde_json::from_slice(header).unwrap();
        let digest = |(name, entry): (String, serde_json::Value)| {
            let [start, end] =
                [0, 1].map(|side| entry["data_offsets"][side].as_u64().unwrap() as usize);
            (
                name,
                format!(
                    "{} {} {}",
                    entry["dtype"].as_str().unwrap(),
                    entry["shape"],
                    hash(&body[start..end])
                ),
            )
        };
        header
            .into_iter()
            .filter(|(name, _)| name != "__metadata__")
            .map(digest)
            .collect()
    }

    /// One of the corpus's expected files.
    pub fn expected(&self, file: &str) -> BTreeMap<String, String> {
        serde_json::from_slice(&self.read(file)).unwrap()
    }

    /// Writes a safetensors file of fp32 tensors.
    pub fn write_tensors(&self, name: &str, tensors: &[(&str, &[u64], &[f32])]) {
        let mut header = serde_json::Map::new();
        let mut body = Vec::new();
        for (name, shape, values) in tensors {
            let start = body.len();
            body.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            let entry = serde_json::json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, body.len()] });
            header.insert((*name).into(), entry);
        }
        let header = serde_json::to_vec(&header).unwrap();
        self.write(
            name,
            [&(header.len() as u64).to_le_bytes(), &header[..], &body].concat(),
        );
    }
}

impl Outcome {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Outcome {
        status: output.status.code(),
        stdout,
        stderr,
    }
}

/// Copies a file or a folder, and leaves the copy writable.
pub fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        fs::read_dir(from)
            .unwrap()
            .map(|entry| entry.unwrap())
            .for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
    } else {
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::write(
            to,
            fs::read(from).unwrap_or_else(|cause| panic!("{}: {cause}", from.display())),
        )
        .unwrap();
    }
}

fn hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
