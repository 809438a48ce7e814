//! A job that was killed at any call goes on where it was, and keeps only what is proven.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use reslice::{DType, Location, Options, Report};
use reslice_store::is_staging_name;

use crate::store::{Call, Disk, Fault, Faulty};
use crate::{DISKS, Files, has_work_folder, visible};

pub(crate) const SHARDS: usize = 3;
const TENSOR_BYTES: usize = 256 << 10;

/// A source of one tensor for each shard, and a folder for the output.
pub(crate) struct Scene {
    folder: tempfile::TempDir,
    source: PathBuf,
    pub(crate) options: Options,
}

impl Scene {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().expect("a folder");
        let mut header = serde_json::Map::new();
        let mut data = Vec::new();
        for number in 0..SHARDS {
            let entry = serde_json::json!({
                "dtype": "F32",
                "shape": [TENSOR_BYTES / 4],
                "data_offsets": [data.len(), data.len() + TENSOR_BYTES],
            });
            header.insert(format!("w{number}"), entry);
            data.resize(data.len() + TENSOR_BYTES, 0x40 + number as u8);
        }
        let header = serde_json::to_vec(&header).expect("JSON");
        let header_len = (header.len() as u64).to_le_bytes();
        let source = folder.path().join("in.safetensors");
        fs::write(&source, [&header_len[..], &header, &data].concat()).expect("write");
        fs::create_dir(folder.path().join("outputs")).expect("a folder");
        let mut options = Options::default();
        options.threads = Some(1);
        options.max_shard_size = Some("300KB".parse().expect("a size"));
        Self {
            folder,
            source,
            options,
        }
    }

    pub(crate) fn outputs(&self) -> PathBuf {
        self.folder.path().join("outputs")
    }

    pub(crate) fn run_to(&self, target: &Location) -> reslice::Result<Report> {
        reslice::convert(&Location::local(&self.source), Some(target), &self.options)
    }

    fn run(&self, store: &Faulty) -> reslice::Result<Report> {
        self.run_to(&store.at(&self.outputs().join("out")))
    }

    /// What a job that nothing interrupts writes now.
    pub(crate) fn expected(&self) -> Files {
        let other = tempfile::tempdir().expect("a folder");
        self.run_to(&Location::local(other.path().join("out")))
            .expect("a job without faults");
        visible(other.path())
    }

    /// Kills the job when it begins its last shard.
    fn kill_before_the_last_shard(&self) {
        let store = Faulty::new(Disk::Ordinary, Fault::KilledAt("model-00003-"));
        assert!(self.run(&store).is_err());
    }

    /// Runs the job to its end, checks the result, and returns how many files were kept.
    #[track_caller]
    fn finish(&self, store: &Faulty) -> usize {
        let report = self.run(store).expect("the second run");
        let expected = self.expected();
        assert!(visible(&self.outputs()) == expected);
        assert_eq!(report.files.len() + report.skipped.len(), expected.len());
        report.skipped.len()
    }

    fn work_folder(&self) -> PathBuf {
        let entries = fs::read_dir(self.outputs()).expect("list").flatten();
        let mut folders =
            entries.filter(|entry| is_staging_name(&entry.file_name().to_string_lossy()));
        folders.next().expect("a work folder").path()
    }

    /// Changes one byte of the source's first tensor.
    pub(crate) fn change_the_source(&self) {
        let len = self.source.metadata().expect("stat").len();
        overwrite(&self.source, len - (SHARDS * TENSOR_BYTES) as u64 + 1000);
    }
}

fn overwrite(path: &Path, offset: u64) {
    let file = File::options().write(true).open(path).expect("open");
    file.write_all_at(b"x", offset).expect("write");
    // The clock of a file system may be too coarse to tell this from the last write.
    file.set_modified(SystemTime::now() + Duration::from_secs(5))
        .expect("set the time");
}

fn sound() -> Faulty {
    Faulty::new(Disk::Ordinary, Fault::None)
}

#[test]
fn a_job_killed_at_any_call_goes_on_to_the_same_result() {
    for disk in DISKS {
        let mut counts = Vec::new();
        for number in 0.. {
            let mut scene = Scene::new();
            scene.options.force = true;
            let old = scene.outputs().join("out/model.safetensors");
            fs::create_dir(scene.outputs().join("out")).unwrap();
            fs::write(old, "old").unwrap();
            let store = Faulty::new(disk, Fault::Killed(number));
            let _ = scene.run(&store);
            if !store.has_failed() {
                break;
            }
            counts.push(scene.finish(&Faulty::new(disk, Fault::None)));
            assert!(!has_work_folder(&scene.outputs()), "{store:?}");
        }
        counts.dedup();
        // Once the commit has begun, no file is kept.
        assert_eq!(counts, [0, 1, 2, SHARDS, 0], "{disk:?}");
    }
}

#[test]
fn a_second_run_that_fails_or_is_killed_does_no_harm() {
    let faults: [fn(usize) -> Fault; 4] = [
        Fault::Killed,
        |number| Fault::Once(Call::Write, number),
        |number| Fault::Once(Call::Sync, number),
        |number| Fault::Once(Call::Rename, number),
    ];
    for fault in faults {
        for number in 0.. {
            let mut scene = Scene::new();
            scene.options.force = true;
            scene.kill_before_the_last_shard();
            let store = Faulty::new(Disk::Ordinary, fault(number));
            let _ = scene.run(&store);
            let found = visible(&scene.outputs());
            assert!(found.is_empty() || found == scene.expected(), "{store:?}");
            if !store.has_failed() {
                break;
            }
            scene.finish(&sound());
            assert!(!has_work_folder(&scene.outputs()), "{store:?}");
        }
    }
}

#[test]
fn nothing_is_kept_after_a_source_or_an_option_has_changed() {
    let changes: [fn(&mut Scene); 2] = [
        |scene| scene.change_the_source(),
        |scene| scene.options.dtype = Some(DType::BF16),
    ];
    for change in changes {
        let mut scene = Scene::new();
        scene.kill_before_the_last_shard();
        change(&mut scene);
        assert_eq!(scene.finish(&sound()), 0);
        assert!(!has_work_folder(&scene.outputs()));
    }
}

#[test]
fn a_staged_file_that_was_written_to_is_not_kept() {
    let scene = Scene::new();
    scene.kill_before_the_last_shard();
    let shard = "new/model-00001-of-00003.safetensors";
    overwrite(&scene.work_folder().join(shard), 1000);
    assert_eq!(scene.finish(&sound()), 1);
}

#[test]
fn damage_in_the_source_of_a_kept_file_is_refused() {
    let mut scene = Scene::new();
    let zip = scene.folder.path().join("in.pt");
    let source = Location::local(&scene.source);
    reslice::convert(&source, Some(&Location::local(&zip)), &Options::default()).unwrap();
    overwrite(&zip, TENSOR_BYTES as u64 / 2);
    scene.source = zip;
    scene.kill_before_the_last_shard();
    let store = sound();
    let error = scene.run(&store).unwrap_err();
    assert!(error.to_string().contains("damaged"), "{error}");
    let writes_of = |name: &str| {
        let is_of_it = |path: &Path| path.to_string_lossy().contains(name);
        let calls = store.calls().into_iter();
        calls
            .filter(|(call, path)| *call == Call::Write && is_of_it(path))
            .count()
    };
    assert_eq!(writes_of("model-00001-"), 1, "its one write is the link");
    assert_eq!(fs::read_dir(scene.outputs()).unwrap().count(), 0);
}

#[test]
fn a_file_that_was_not_synced_is_kept_only_within_its_boot() {
    for (store, kept) in [(sound(), 2), (sound().on_another_machine(), 0)] {
        let mut scene = Scene::new();
        scene.options.no_sync = true;
        scene.kill_before_the_last_shard();
        assert_eq!(scene.finish(&store), kept);
    }
}

/// Has the job wait after its first shard, until `store` has seen a call that `is_awaited` picks.
fn pause_until(scene: &mut Scene, store: &Faulty, is_awaited: fn(Call, &Path) -> bool) {
    let store = store.clone();
    scene.options.control.progress = Some(Arc::new(move |done, _| {
        let start = Instant::now();
        let has_come = || {
            store
                .calls()
                .iter()
                .any(|(call, path)| is_awaited(*call, path))
        };
        while done > TENSOR_BYTES as u64 && !has_come() {
            assert!(start.elapsed().as_secs() < 60, "the call never came");
            std::thread::sleep(Duration::from_millis(50));
        }
    }));
}

#[test]
fn another_machine_keeps_what_was_synced_and_leaves_the_owners_folder_alone() {
    let mut scene = Scene::new();
    let store = Faulty::new(Disk::Ordinary, Fault::KilledAt("model-00003-"));
    pause_until(&mut scene, &store, |_, path| {
        path.to_string_lossy().ends_with("-synced")
    });
    assert!(scene.run(&store).is_err());
    scene.options.control.progress = None;
    let work = scene.work_folder();
    let before = visible(&work);
    assert_eq!(scene.finish(&sound().on_another_machine()), 1);
    assert!(visible(&work) == before);
}

#[test]
fn a_sync_that_fails_beside_the_writing_fails_the_job() {
    let mut scene = Scene::new();
    let store = Faulty::new(Disk::Ordinary, Fault::Once(Call::Sync, 0));
    pause_until(&mut scene, &store, |call, _| call == Call::Sync);
    let error = scene.run(&store).unwrap_err();
    assert!(error.to_string().contains("injected"), "{error}");
    assert_eq!(fs::read_dir(scene.outputs()).unwrap().count(), 0);
}

#[test]
fn a_killed_worker_keeps_the_files_that_it_has_put_in_place() {
    let mut most_kept = 0;
    for number in 0.. {
        let mut scene = Scene::new();
        scene.options.part = "0/1".parse().ok();
        let store = Faulty::new(Disk::Ordinary, Fault::Killed(number));
        // A job outlives a failure to end its record, which a real kill would not let it.
        if scene.run(&store).is_ok() {
            assert!(store.has_failed() || scene.run(&sound()).is_err());
            break;
        }
        most_kept = most_kept.max(scene.finish(&sound()));
        let error = scene.run(&sound()).unwrap_err();
        assert!(error.to_string().contains("exists"), "{store:?}: {error}");
    }
    assert_eq!(most_kept, SHARDS);
}
