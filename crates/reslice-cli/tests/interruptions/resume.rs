//! After a real SIGKILL the same command keeps the finished shards, in each kind of store.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use reslice_store::{Location, is_staging_name};

use super::{RESLICE, finish, send, stop};

const SHARDS: usize = 8;
/// More than one part of an upload.
const SHARD_BYTES: usize = 6 << 20;

/// The bytes and the mode of each file, by its path.
type Files = BTreeMap<String, (Vec<u8>, Option<u32>)>;

/// A source of one tensor for each shard, and a folder for outputs.
struct Scene {
    folder: tempfile::TempDir,
    outputs: Location,
}

impl Scene {
    /// The outputs go to the store that `variable` names, or else to the local disk.
    fn new(variable: Option<&str>) -> Self {
        let folder = tempfile::tempdir().expect("a folder");
        let mut header = serde_json::Map::new();
        let mut data = Vec::new();
        for number in 0..SHARDS {
            let entry = serde_json::json!({
                "dtype": "U8",
                "shape": [SHARD_BYTES],
                "data_offsets": [data.len(), data.len() + SHARD_BYTES],
            });
            header.insert(format!("w{number}"), entry);
            data.extend_from_slice(&vec![number as u8 + 1; SHARD_BYTES]);
        }
        let header = serde_json::to_vec(&header).expect("JSON");
        let header_len = (header.len() as u64).to_le_bytes();
        let bytes = [&header_len[..], &header, &data].concat();
        fs::write(folder.path().join("in.safetensors"), bytes).expect("write");
        let root = match variable {
            Some(name) => {
                let url = std::env::var(name).expect("the servers: run `cargo xtask servers`");
                Location::parse(url).expect("a URL")
            }
            None => Location::local(folder.path()),
        };
        let outputs = root.join(format!("resume-{:x}", fastrand::u64(..)));
        Self { folder, outputs }
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(RESLICE);
        command.args(["convert", "in.safetensors"]);
        command.arg(self.outputs.join(name).to_string());
        command.args(["--max-shard-size=7MB", "--threads=1", "--reads=1", "--json"]);
        command.current_dir(&self.folder);
        command
    }

    /// Runs a job to its end, and returns how many files it kept.
    #[track_caller]
    fn run(&self, name: &str) -> usize {
        let output = self.command(name).output().expect("run");
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{said}");
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).expect("JSON");
        report["skipped"].as_array().expect("a list").len()
    }

    /// A scene, and a job in it that is stopped when it has finished some of its shards.
    fn midway(variable: Option<&str>) -> (Self, Child) {
        for _ in 0..50 {
            let scene = Self::new(variable);
            let mut command = scene.command("out");
            command.stdout(Stdio::null()).stderr(Stdio::piped());
            let mut job = command.spawn().expect("run");
            while scene.finished_shards() < 2 && job.try_wait().expect("wait").is_none() {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
            if job.try_wait().expect("wait").is_none() {
                stop(&job);
                if (2..SHARDS - 1).contains(&scene.finished_shards()) {
                    return (scene, job);
                }
            }
            let _ = job.kill().and_then(|()| job.wait());
        }
        panic!("no job was caught midway");
    }

    fn killed_midway(variable: Option<&str>) -> Self {
        let (scene, job) = Self::midway(variable);
        send(&job, libc::SIGKILL);
        assert_eq!(finish(job).0, None);
        assert!(scene.outputs.join("out").stat().expect("stat").is_none());
        scene
    }

    fn hidden_folders(&self) -> Vec<Location> {
        let entries = self.outputs.store().list(self.outputs.path());
        let names = entries.into_iter().flatten().map(|entry| entry.name);
        names
            .filter(|name| is_staging_name(name))
            .map(|name| self.outputs.join(name))
            .collect()
    }

    /// Counts the first receipt of each file, or the notes of uploads.
    fn finished_shards(&self) -> usize {
        let mut count = 0;
        for folder in self.hidden_folders() {
            let is_for_uploads = folder.name().contains("uploads");
            for file in folder.walk().unwrap_or_default() {
                let is_receipt =
                    file.name.starts_with("finished-") && !file.name.ends_with("synced");
                count += usize::from(is_for_uploads || is_receipt);
            }
        }
        count
    }

    fn files(&self, name: &str) -> Files {
        let folder = self.outputs.join(name);
        let mut files = Files::new();
        for entry in folder.walk().expect("walk") {
            let file = folder.join(&entry.name);
            let bytes = file.open().and_then(|file| file.read_all()).expect("read");
            let permissions = file.store().permissions(file.path()).expect("stat");
            files.insert(entry.name, (bytes, permissions.map(|it| it.mode)));
        }
        files
    }

    #[track_caller]
    fn assert_as_if_uninterrupted(&self) {
        assert!(self.hidden_folders().is_empty());
        assert_eq!(self.run("expected"), 0);
        assert!(self.files("out") == self.files("expected"));
    }
}

fn goes_on_after_sigkill(variable: Option<&str>) {
    let scene = Scene::killed_midway(variable);
    let kept = scene.run("out");
    assert!((2..SHARDS).contains(&kept), "{kept}");
    scene.assert_as_if_uninterrupted();
}

#[test]
fn a_job_goes_on_after_sigkill() {
    goes_on_after_sigkill(None);
}

#[test]
#[ignore = "needs MinIO: run `cargo xtask servers`"]
fn a_job_to_s3_goes_on_after_sigkill() {
    goes_on_after_sigkill(Some("RESLICE_TEST_S3"));
}

#[test]
#[ignore = "needs HDFS: run `cargo xtask servers`"]
fn a_job_to_hdfs_goes_on_after_sigkill() {
    goes_on_after_sigkill(Some("RESLICE_TEST_HDFS"));
}

#[test]
fn no_file_is_kept_that_is_more_public_than_the_source_is_now() {
    let scene = Scene::killed_midway(None);
    let source = scene.folder.path().join("in.safetensors");
    fs::set_permissions(source, fs::Permissions::from_mode(0o600)).unwrap();
    scene.run("out");
    scene.assert_as_if_uninterrupted();
    assert!(
        scene
            .files("out")
            .values()
            .all(|file| file.1 == Some(0o600))
    );
}

#[test]
fn sigterm_leaves_no_finished_shard() {
    let (scene, job) = Scene::midway(None);
    send(&job, libc::SIGTERM);
    assert_ne!(finish(job).0, Some(0));
    assert!(scene.outputs.stat().unwrap().is_none());
}

#[test]
fn a_live_run_of_the_same_job_loses_nothing() {
    let (scene, job) = Scene::midway(None);
    scene.run("out");
    fs::remove_dir_all(scene.outputs.join("out").path()).unwrap();
    assert_eq!(finish(job).0, Some(0));
    scene.assert_as_if_uninterrupted();
}
