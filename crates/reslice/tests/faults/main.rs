//! Whichever call of the store fails, the target is the old or the new, and never anything else.

mod bucket;
mod prune;
mod resume;
mod store;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use reslice::{Location, Options};
use reslice_store::{Layout, Staging, StagingOptions, is_staging_name};
use store::{Call, Disk, Fault, Faulty};

const DISKS: [Disk; 4] = [
    Disk::Ordinary,
    Disk::WithoutExchange,
    Disk::WithoutLinks,
    Disk::MountPoint,
];
const INDEX: &str = "model.safetensors.index.json";

/// Files by relative path.
type Files = BTreeMap<PathBuf, Vec<u8>>;

struct Case {
    target: &'static str,
    layout: Layout,
    /// The files before the job, each of which holds its own name.
    before: &'static [&'static str],
}

const NEW_FILE: Case = Case {
    target: "made/out.safetensors",
    layout: Layout::File,
    before: &[],
};
const NEW_FOLDER: Case = Case {
    target: "made/out",
    layout: Layout::Folder,
    before: &[],
};
const OLD_FILE: Case = Case {
    target: "out.safetensors",
    layout: Layout::File,
    before: &["out.safetensors"],
};
const OLD_FOLDER: Case = Case {
    target: "out",
    layout: Layout::Folder,
    before: &[
        "out/model-00001-of-00009.safetensors",
        "out/model.safetensors.index.json",
        "out/config.json",
        "out/logs/run.log",
    ],
};

impl Case {
    fn prepare(&self) -> tempfile::TempDir {
        let scene = tempfile::tempdir().expect("a folder");
        for name in self.before {
            let path = scene.path().join(name);
            fs::create_dir_all(path.parent().expect("a parent"))
                .and_then(|()| fs::write(path, name))
                .expect("write");
        }
        scene
    }

    fn run(&self, scene: &Path, store: &Faulty) -> reslice::Result<()> {
        let source =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus/hf/sharded/input");
        let mut options = Options::default();
        options.force = !self.before.is_empty();
        options.threads = Some(1);
        options.max_shard_size =
            (self.layout == Layout::Folder).then(|| "4KB".parse().expect("a size"));
        reslice::convert(
            &store.at(&source),
            Some(&store.at(&scene.join(self.target))),
            &options,
        )
        .map(drop)
    }

    fn old_and_new(&self) -> [Files; 2] {
        let scene = self.prepare();
        let old = visible(scene.path());
        self.run(scene.path(), &Faulty::new(Disk::Ordinary, Fault::None))
            .expect("a job without faults");
        let new = visible(scene.path());
        assert!(
            old != new
                && old
                    .keys()
                    .filter(|path| path.ends_with("run.log"))
                    .all(|log| new[log] == old[log])
        );
        [old, new]
    }

    /// Does what the next run does first: it clears up after a dead one.
    fn begin_again(&self, scene: &Path) {
        let options = StagingOptions {
            force: true,
            sync: false,
            is_replaceable: |_| true,
        };
        let files = [(
            if self.layout == Layout::File {
                ""
            } else {
                "file"
            }
            .to_owned(),
            0,
        )];
        Staging::begin(
            &Location::local(scene.join(self.target)),
            self.layout,
            &files,
            options,
        )
        .expect("the next run");
    }

    /// Runs the job with `fault(0)`, `fault(1)` and so on, until one is never reached.
    fn for_every_number(
        &self,
        disk: Disk,
        fault: impl Fn(usize) -> Fault,
        check: impl Fn(&Path, &Faulty, bool),
    ) {
        for number in 0.. {
            let scene = self.prepare();
            let store = Faulty::new(disk, fault(number));
            let result = self.run(scene.path(), &store);
            if !store.has_failed() {
                return assert!(number > 0 && result.is_ok(), "{store:?}: {result:?}");
            }
            check(scene.path(), &store, result.is_ok());
        }
    }

    fn survives_each_failure(&self, disk: Disk) {
        let [old, new] = self.old_and_new();
        for call in [
            Call::Read,
            Call::Write,
            Call::Sync,
            Call::Rename,
            Call::Remove,
        ] {
            self.for_every_number(
                disk,
                |number| Fault::Once(call, number),
                |scene, store, succeeded| {
                    let found = visible(scene);
                    assert!(
                        found == new || (found == old && !succeeded),
                        "{store:?}: {:?}",
                        found.keys()
                    );
                    assert!(!succeeded || call != Call::Sync, "{store:?} was ignored");
                    // Clearing up lists and removes, so it can fail itself. Then the next run does it.
                    if matches!(call, Call::Read | Call::Remove) {
                        self.begin_again(scene);
                        assert!(visible(scene) == found, "{store:?}");
                    } else {
                        assert!(
                            found == new || !scene.join("made").exists(),
                            "{store:?} left a folder"
                        );
                    }
                    assert!(!has_work_folder(scene), "{store:?} left a work folder");
                },
            );
        }
    }

    fn survives_being_killed(&self, disk: Disk) {
        let [old, new] = self.old_and_new();
        self.for_every_number(disk, Fault::Killed, |scene, store, _| {
            let found = visible(scene);
            if found != old && found != new {
                // Without a one-step swap a part of one of them can show, but never a mix, and never with its index.
                let is_part_of = |whole: &Files| {
                    found
                        .iter()
                        .all(|(path, bytes)| whole.get(path) == Some(bytes))
                };
                assert!(
                    disk != Disk::Ordinary && (is_part_of(&old) || is_part_of(&new)),
                    "{store:?}: {:?}",
                    found.keys()
                );
                assert!(
                    !found.keys().any(|path| path.ends_with(INDEX)),
                    "{store:?}: {:?}",
                    found.keys()
                );
            }
            self.begin_again(scene);
            assert!(
                [&old, &new].contains(&&visible(scene)) && !has_work_folder(scene),
                "{store:?} was not mended"
            );
        });
    }
}

fn visible(scene: &Path) -> Files {
    let files = Location::local(scene).walk().expect("walk").into_iter();
    files
        .map(|file| {
            (
                file.name.clone().into(),
                fs::read(scene.join(file.name)).expect("read"),
            )
        })
        .collect()
}

fn has_work_folder(folder: &Path) -> bool {
    let is_or_has = |entry: fs::DirEntry| {
        is_staging_name(&entry.file_name().to_string_lossy()) || has_work_folder(&entry.path())
    };
    fs::read_dir(folder).is_ok_and(|entries| entries.flatten().any(is_or_has))
}

#[test]
fn a_new_file_appears_whole_or_not_at_all() {
    NEW_FILE.survives_each_failure(Disk::Ordinary);
    NEW_FILE.survives_being_killed(Disk::Ordinary);
}

#[test]
fn a_new_folder_appears_whole_or_not_at_all() {
    NEW_FOLDER.survives_each_failure(Disk::Ordinary);
    NEW_FOLDER.survives_being_killed(Disk::Ordinary);
}

#[test]
fn a_replaced_file_is_the_old_or_the_new() {
    OLD_FILE.survives_each_failure(Disk::Ordinary);
    OLD_FILE.survives_being_killed(Disk::Ordinary);
}

#[test]
fn a_replaced_folder_is_the_old_or_the_new() {
    DISKS
        .into_iter()
        .for_each(|disk| OLD_FOLDER.survives_each_failure(disk));
}

#[test]
fn a_killed_replacement_of_a_folder_is_mended_by_the_next_run() {
    DISKS
        .into_iter()
        .for_each(|disk| OLD_FOLDER.survives_being_killed(disk));
}

#[test]
fn every_file_is_synced_before_it_shows_and_its_name_after() {
    for case in [NEW_FILE, NEW_FOLDER, OLD_FILE, OLD_FOLDER] {
        let scene = case.prepare();
        let store = Faulty::new(Disk::Ordinary, Fault::None);
        case.run(scene.path(), &store).unwrap();
        let calls = store.calls();
        let target = scene.path().canonicalize().unwrap().join(case.target);
        let shown = calls
            .iter()
            .rposition(|call| *call == (Call::Rename, target.clone()))
            .unwrap();
        let synced = |name: &std::ffi::OsStr| {
            calls[..shown]
                .iter()
                .any(|(call, path)| *call == Call::Sync && path.ends_with(name))
        };
        let written = Location::local(&target)
            .list()
            .unwrap_or_default()
            .into_iter()
            .map(|entry| entry.name);
        assert!(
            written
                .chain(["new".into()])
                .all(|name| synced(name.as_ref())),
            "{calls:?}"
        );
        assert!(calls[shown..].contains(&(Call::Sync, target.parent().unwrap().into())));
    }
}

#[test]
fn a_failed_read_never_makes_latest_choose_an_older_save() {
    let run =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus/zero/stage2-tags/input");
    let latest = |store: &Faulty| {
        reslice::latest(&store.at(&run), &Options::default()).map(|latest| latest.path)
    };
    let newest = latest(&Faulty::new(Disk::Ordinary, Fault::None)).unwrap();
    for number in 0.. {
        let store = Faulty::new(Disk::Ordinary, Fault::Once(Call::Read, number));
        match latest(&store) {
            Ok(path) => assert_eq!(path, newest, "{store:?}"),
            Err(error) => assert!(error.to_string().contains("injected"), "{store:?}: {error}"),
        }
        if !store.has_failed() {
            return assert!(number > 10);
        }
    }
}
